"""Where process ids meet JAX's devices."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
)

from reshard import compat
from reshard.layout.checks import integer
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.units import counted

MAX_SIMULATED_DEVICES = 256
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def simulate_devices(count: int) -> None:
    """Make JAX use `count` CPU devices. Call it before anything touches a device.

    A call for no more devices than JAX has, or than were asked for before, does nothing.
    """
    count = integer(count, "The number of devices", 1)
    if count > MAX_SIMULATED_DEVICES:
        raise ValueError(
            f"{count} simulated devices are past the limit of {MAX_SIMULATED_DEVICES}, where "
            "collectives start to stall. Simulate fewer; planning needs no devices."
        )
    most = max(count, jax.config.jax_num_cpu_devices)  # type: ignore[attr-defined]
    try:
        # JAX accepts an unchanged value even after its backend has started, so change it first.
        jax.config.update("jax_num_cpu_devices", most + 1)
        jax.config.update("jax_num_cpu_devices", most)
    except RuntimeError:
        if jax.device_count() < count:
            raise RuntimeError(
                f"JAX has already started with {counted(jax.device_count(), 'device')}, so it "
                f"cannot have {count}. Call simulate_devices({count}) first, in a new process or "
                "kernel."
            ) from None
    else:
        jax.config.update("jax_platforms", "cpu")
        compat.allow_queued_collectives(most)


@functools.lru_cache(maxsize=256)
def jax_mesh(mesh: ProcessMesh) -> Mesh:
    devices, needed = jax.devices(), max(mesh.process_ids) + 1
    if needed > len(devices):
        raise ValueError(
            f"The mesh names process {needed - 1}, but JAX has {counted(len(devices), 'device')}. "
            f"Call reshard.simulate_devices({needed}) before JAX starts, or use a smaller mesh."
        )
    return Mesh(np.array(devices, object)[mesh.mesh], mesh.dim_names)


def has_devices_for(mesh: ProcessMesh) -> bool:
    return max(mesh.process_ids) < jax.device_count()


def abstract_mesh(mesh: ProcessMesh, kind: AxisType = AxisType.Auto) -> AbstractMesh:
    """Return a mesh's axes, with the kind of its devices if JAX has them."""
    types = (kind,) * mesh.ndim
    if not has_devices_for(mesh):
        return AbstractMesh(mesh.shape, mesh.dim_names, types)
    return Mesh(jax_mesh(mesh).devices, mesh.dim_names, types).abstract_mesh


@functools.lru_cache(maxsize=256)
def typed_mesh(mesh: ProcessMesh, explicit_axes: tuple[str, ...]) -> Mesh:
    """Return a mesh as the user's JAX code has it. Our own programs have only `Auto` axes."""
    types = [AxisType.Explicit if n in explicit_axes else AxisType.Auto for n in mesh.dim_names]
    return Mesh(jax_mesh(mesh).devices, mesh.dim_names, axis_types=tuple(types))


@functools.cache
def _process_ids() -> dict[Any, int]:
    return {device: number for number, device in enumerate(jax.devices())}


def process_id(device: Any) -> int:
    if device not in _process_ids():
        raise ValueError(
            f"{device!r} is not one of jax.devices(), which are those of JAX's default backend. "
            "Use jax.device_put to move arrays from one backend to another."
        )
    return _process_ids()[device]


def process_ids_of(mesh: Mesh | AbstractMesh) -> Any:
    """Return the array of a JAX mesh's process ids. Those of an abstract one count from 0."""
    if isinstance(mesh, AbstractMesh):
        return np.arange(mesh.size).reshape(mesh.axis_sizes)
    return np.vectorize(process_id)(mesh.devices)


def partition_spec(spec: TensorSpec) -> PartitionSpec:
    """Return how the storage of a tensor is split over its mesh's axes."""
    names = spec.process_mesh.dim_names
    dims = [(axis,) for axis in spec.geometry.partial_axes] + list(spec.geometry.dim_axes)
    return PartitionSpec(*(tuple(names[axis] for axis in axes) or None for axes in dims))


@functools.lru_cache(maxsize=4096)
def storage_sharding(spec: TensorSpec) -> NamedSharding:
    return NamedSharding(jax_mesh(spec.process_mesh), partition_spec(spec))


@functools.lru_cache(maxsize=256)
def everywhere(mesh: ProcessMesh) -> NamedSharding:
    return NamedSharding(jax_mesh(mesh), PartitionSpec())


@functools.lru_cache(maxsize=256)
def local_devices(mesh: ProcessMesh) -> dict[int, Any]:
    """Return the devices of a mesh that this Python process can reach, by process id."""
    pairs = zip(mesh.process_ids, jax_mesh(mesh).devices.flat, strict=True)
    return {i: device for i, device in pairs if device.process_index == jax.process_index()}


@functools.cache
def one_device_per_host() -> ProcessMesh:
    hosts = [device.process_index for device in jax.devices()]
    return ProcessMesh(np.unique(hosts, return_index=True)[1], ["hosts"])


def mesh_that_is_set() -> Mesh:
    """Return the mesh of `jax.set_mesh`, which is empty if there is none."""
    with compat.eval_context():  # get_mesh refuses to answer inside a trace.
        return jax.sharding.get_mesh()


def outside_set_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function` ignore `jax.set_mesh` and `jax.disable_jit`.

    Under the first, JAX refuses all other meshes. Under the second, it ignores `out_shardings`.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if get_abstract_mesh().empty and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*arguments, **keywords)
        with jax.disable_jit(False), contextlib.ExitStack() as stack:
            with compat.eval_context():  # set_mesh refuses to start inside a trace.
                stack.enter_context(jax.set_mesh(None))
            return function(*arguments, **keywords)

    return call


_LAUNCH = threading.RLock()
_launches = 0


def launches() -> int:
    """Return how many programs this host has launched that communicate."""
    return _launches


def launcher(program: Callable[..., Any], mesh: ProcessMesh) -> Callable[..., Any]:
    """Return `program`, made safe to call in a loop and from threads although it communicates."""
    is_cpu = jax_mesh(mesh).devices.flat[0].platform == "cpu"
    shares_host = is_cpu and jax.local_device_count() > 1
    # The CPU backend queues programs on one local device apart from those on several. If one
    # overtook another, they could wait for each other's threads, or take each other's messages.
    runs_alone = shares_host and len(local_devices(mesh)) == 1 < mesh.size
    wait = runs_alone or (shares_host and compat.CPU_COLLECTIVES_MUST_BLOCK)

    @outside_set_mesh
    def launch(*arguments: Any) -> Any:
        global _launches
        # Devices must see programs in one order, or their collectives wait for each other.
        with _LAUNCH:
            if runs_alone:
                with compat.eval_context():
                    _program_on_all_local_devices()().block_until_ready()
            _launches += 1
            results = program(*arguments)
        if wait:
            flat = type(results) is tuple and results and hasattr(results[0], "dtype")
            for result in (results if flat else jax.tree.leaves(results))[:1]:
                if not isinstance(result, compat.Tracer):
                    result.block_until_ready()
        return results

    return launch


@functools.cache
def _program_on_all_local_devices() -> Callable[[], jax.Array]:
    """Return an empty program. On CPU, it ends after all earlier programs on several devices."""
    sharding = NamedSharding(Mesh(np.array(jax.local_devices()), "local"), PartitionSpec())
    return jax.jit(lambda: jnp.zeros(()), out_shardings=sharding)
