"""Compiling per-device code, and launching it so that its collectives cannot deadlock."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import (
    AbstractMesh,
    Mesh,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
)

from reshard.devices.compile_only import check_can_run
from reshard.devices.meshes import jax_mesh, local_devices, partition_spec
from reshard.hardware.platforms import compile_only
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.utils import compat
from reshard.utils.caches import cached

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def per_device(
    function: Callable[..., Any],
    mesh: ProcessMesh | Mesh | AbstractMesh,
    in_specs: Any,
    out_specs: Any,
) -> Callable[..., Any]:
    """Return code for one device as a function of whole arrays.

    Among the specs, a `TensorSpec` stands for its storage.
    """

    def split(spec: TensorSpec | PartitionSpec) -> PartitionSpec:
        return partition_spec(spec) if isinstance(spec, TensorSpec) else spec

    in_specs, out_specs = jax.tree.map(split, (in_specs, out_specs))
    mesh = jax_mesh(mesh) if isinstance(mesh, ProcessMesh) else mesh
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def run_jitted(function: Callable[..., Array], x: Any, *static: Hashable) -> Array:
    """Return `function(x, *static)`, compiled for the type of `x`.

    A `jax.jit` at the top of a module would keep a program for each of thousands of shapes, at
    about 1 MiB each. JAX drops the programs of a function only with the function itself.
    """
    return _program(function, static, x.shape, x.dtype)(x)


@cached(256)
def _program(
    function: Callable[..., Array], static: tuple[Hashable, ...], *type_of_x: Hashable
) -> Callable[[Any], Array]:
    return jax.jit(lambda x: function(x, *static))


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
        if compile_only and not any(
            isinstance(x, compat.Tracer) for x in jax.tree.leaves(arguments)
        ):
            check_can_run()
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


@cached(1)
def _program_on_all_local_devices() -> Callable[[], jax.Array]:
    """Return an empty program. On CPU, it ends after all earlier programs on several devices."""
    sharding = NamedSharding(Mesh(np.array(jax.local_devices()), "local"), PartitionSpec())
    return jax.jit(lambda: jnp.zeros(()), out_shardings=sharding)
