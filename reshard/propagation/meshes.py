"""JAX's shardings as layouts on the mesh of a program."""

from __future__ import annotations

import math

import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from reshard.layout.bound import source_positions
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.geometry import chains_in
from reshard.layout.mesh import ProcessMesh, ranks_along
from reshard.layout.placements import Partial, Placement, Replicated, Shard
from reshard.storage.native import mesh_of, placements_in, process_numbers


def own_layout(sharding: Sharding, ndim: int) -> TensorDistAttr:
    """Return a sharding as a layout on its own devices. Those of an abstract mesh count from 0."""
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names:
        return TensorDistAttr(mesh_of(sharding.mesh), placements_in(sharding))
    # Every cut divides a length that is the number of devices.
    boxes = sharding.devices_indices_map((sharding.num_devices,) * ndim)
    starts = {process_numbers()[d]: [part.start or 0 for part in box] for d, box in boxes.items()}
    ids = sorted(starts, key=lambda process: (starts[process], process))
    counts = [len(set(column)) for column in zip(*starts.values(), strict=True)]
    mesh = ProcessMesh(np.reshape(ids, (*counts, len(ids) // math.prod(counts))))
    return TensorDistAttr(mesh, [*map(Shard, range(ndim)), Replicated()])


def has_devices(sharding: Sharding) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def layout_on(mesh: ProcessMesh, sharding: Sharding, ndim: int) -> TensorDistAttr | None:
    """Return the layout on `mesh` that gives each device the same block, if there is one."""
    layout = own_layout(sharding, ndim)
    own = layout.process_mesh
    if not has_devices(sharding):
        sizes = dict(zip(own.dim_names, own.shape, strict=True))
        if sizes == dict(zip(mesh.dim_names, mesh.shape, strict=True)):
            by_name = [mesh.dim_names.index(name) for name in own.dim_names]
            own = ProcessMesh(mesh.mesh.transpose(by_name), own.dim_names)
        elif own.size == mesh.size:
            own = ProcessMesh(mesh.mesh.reshape(own.shape), own.dim_names)
    if own == mesh:
        return TensorDistAttr(mesh, layout.placements)
    if set(own.process_ids) != set(mesh.process_ids):
        return None
    groups = [[axis for axis, _ in chain] for chain in chains_in(layout, ndim)]
    placements: list[Placement] = [Replicated()] * mesh.ndim
    for dim, axes in enumerate([*groups, sorted(layout.partial_dims)]):
        found = _same_numbering(own, tuple(axes), mesh)
        if found is None:
            return None
        for order, axis in enumerate(found):
            placements[axis] = Shard(dim, shard_order=order) if dim < ndim else Partial()
    return TensorDistAttr(mesh, placements)


def _same_numbering(
    own: ProcessMesh, axes: tuple[int, ...], mesh: ProcessMesh
) -> tuple[int, ...] | None:
    """Return the axes of `mesh`, major first, that number the processes as `axes` of `own` do.

    >>> _same_numbering(ProcessMesh([0, 2, 1, 3]), (0,), ProcessMesh([[0, 1], [2, 3]]))
    (1, 0)
    """
    numbers = ranks_along(own.shape, axes)[source_positions(own, mesh)]
    grid = numbers.reshape(mesh.shape)
    steps = {a: np.take(grid, [1], a).flat[0] for a, length in enumerate(mesh.shape) if length > 1}
    found = tuple(sorted(filter(steps.get, steps), key=lambda axis: -steps[axis]))
    return found if np.array_equal(ranks_along(mesh.shape, found), numbers) else None


def unconstrained_dims(sharding: Sharding) -> tuple[int, ...]:
    parts = sharding.spec.partitions if isinstance(sharding, NamedSharding) else ()
    return tuple(dim for dim, part in enumerate(parts) if part is PartitionSpec.UNCONSTRAINED)
