"""Where process ids meet JAX's devices."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.sharding import (
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
)

from reshard.hardware.platforms import compile_only, devices
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.utils import compat
from reshard.utils.caches import cached
from reshard.utils.units import counted


@cached(256)
def jax_mesh(mesh: ProcessMesh) -> Mesh:
    known, needed = devices(), max(mesh.process_ids) + 1
    if needed > len(known):
        raise ValueError(
            f"The mesh names process {needed - 1}, but JAX has {counted(len(known), 'device')}. "
            f"Call reshard.simulate_devices({needed}) before JAX starts, or use a smaller mesh."
        )
    return Mesh(np.array(known, object)[mesh.mesh], mesh.dim_names)


def has_devices_for(mesh: ProcessMesh) -> bool:
    return max(mesh.process_ids) < len(devices())


def abstract_mesh(mesh: ProcessMesh, kind: AxisType = AxisType.Auto) -> AbstractMesh:
    """Return a mesh's axes, with the kind of its devices if JAX has them."""
    types = (kind,) * mesh.ndim
    if not has_devices_for(mesh):
        return AbstractMesh(mesh.shape, mesh.dim_names, types)
    return Mesh(jax_mesh(mesh).devices, mesh.dim_names, types).abstract_mesh


@cached(256)
def typed_mesh(mesh: ProcessMesh, explicit_axes: tuple[str, ...]) -> Mesh:
    """Return a mesh as the user's JAX code has it. Our own programs have only `Auto` axes."""
    types = [AxisType.Explicit if n in explicit_axes else AxisType.Auto for n in mesh.dim_names]
    return Mesh(jax_mesh(mesh).devices, mesh.dim_names, axis_types=tuple(types))


@cached(1)
def _process_ids() -> dict[Any, int]:
    return {device: number for number, device in enumerate(devices())}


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


@cached(4096)
def storage_sharding(spec: TensorSpec) -> NamedSharding:
    return NamedSharding(jax_mesh(spec.process_mesh), partition_spec(spec))


@cached(256)
def everywhere(mesh: ProcessMesh) -> NamedSharding:
    return NamedSharding(jax_mesh(mesh), PartitionSpec())


@cached(256)
def local_devices(mesh: ProcessMesh) -> dict[int, Any]:
    """Return the devices of a mesh that this Python process can reach, by process id."""
    pairs = zip(mesh.process_ids, jax_mesh(mesh).devices.flat, strict=True)
    return {i: d for i, d in pairs if compile_only or d.process_index == jax.process_index()}


@cached(1)
def one_device_per_host() -> ProcessMesh:
    hosts = [device.process_index for device in jax.devices()]
    return ProcessMesh(np.unique(hosts, return_index=True)[1], ["hosts"])


def mesh_that_is_set() -> Mesh:
    """Return the mesh of `jax.set_mesh`, which is empty if there is none."""
    with compat.eval_context():  # get_mesh refuses to answer inside a trace.
        return jax.sharding.get_mesh()
