"""A program runs on one mesh. This chooses it, and finds on it the layouts of other meshes."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from reshard.devices.arrays import has_devices
from reshard.layout.bound import source_positions
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.geometry import chains_in
from reshard.layout.mesh import ProcessMesh, ranks_along
from reshard.layout.placements import Placement, Replicated, Shard, shard_on
from reshard.layout.spec import TensorSpec, with_layout
from reshard.storage.native import layout_of
from reshard.utils.caches import cached


def best_mesh(specs: Sequence[TensorSpec]) -> ProcessMesh | None:
    """Return the mesh, of those that the tensors lie on, to which the fewest bytes must move."""
    counts = collections.Counter(specs)

    def moved_bytes(mesh: ProcessMesh) -> int:
        strangers = (spec for spec in counts if same_data_on(mesh, spec) is None)
        return sum(counts[s] * math.prod(s.shape) * s.dtype.itemsize for s in strangers)

    return min(dict.fromkeys(spec.process_mesh for spec in specs), key=moved_bytes, default=None)


@cached(4096)
def same_data_on(mesh: ProcessMesh, spec: TensorSpec) -> TensorSpec | None:
    """Return the spec on `mesh` that gives each device the block that it has, if there is one.

    >>> line = TensorSpec((8,), "float32", TensorDistAttr(ProcessMesh([0, 1, 2, 3]), "S0"))
    >>> print(same_data_on(ProcessMesh([[0, 1], [2, 3]]), line).dist_attr)
    S0,S0
    """
    if spec.process_mesh == mesh:
        return spec
    if spec.dist_attr.is_replicated() and {*mesh.process_ids} <= {*spec.process_mesh.process_ids}:
        return with_layout(spec, replicated(mesh))
    # A cut may not fit the axes that stand in for its own.
    with contextlib.suppress(ValueError):
        if layout := _translated(spec.dist_attr, spec.ndim, mesh):
            found = with_layout(spec, layout)
            cuts = zip(found.geometry.cuts, spec.geometry.cuts, strict=True)
            return found if all(new.pieces == old.pieces for new, old in cuts) else None
    return None


def nearest_on(mesh: ProcessMesh, spec: TensorSpec) -> TensorSpec:
    """Return the spec on `mesh` in which a tensor of another mesh comes or goes.

    If the data has to move, a tensor that is cut stays cut, so that no device holds all of it.
    """
    if same := same_data_on(mesh, spec):
        return same
    placements: list[Placement] = [Replicated()] * mesh.ndim
    if spec.process_mesh.shape == mesh.shape:
        placements = [p if p.is_shard() else Replicated() for p in spec.placements]
    elif dims := [dim for dim, cut in enumerate(spec.geometry.cuts) if cut.count > 1]:
        placements = [Shard(dims[0])] * mesh.ndim
    return with_layout(spec, TensorDistAttr(mesh, placements))


def layout_on(mesh: ProcessMesh, sharding: Sharding, ndim: int) -> TensorDistAttr | None:
    """Return the layout on `mesh` that gives each device the same block, if there is one."""
    layout = layout_of(sharding, ndim)
    own = layout.process_mesh
    if not has_devices(sharding):
        sizes = dict(zip(own.dim_names, own.shape, strict=True))
        if sizes == dict(zip(mesh.dim_names, mesh.shape, strict=True)):
            by_name = [mesh.dim_names.index(name) for name in own.dim_names]
            own = ProcessMesh(mesh.mesh.transpose(by_name), own.dim_names)
        elif own.size == mesh.size:
            own = ProcessMesh(mesh.mesh.reshape(own.shape), own.dim_names)
    return _translated(TensorDistAttr(own, layout.placements), ndim, mesh)


def _translated(layout: TensorDistAttr, ndim: int, mesh: ProcessMesh) -> TensorDistAttr | None:
    """Return the layout on `mesh` that gives each device the pieces of the same numbers."""
    own = layout.process_mesh
    if own == mesh:
        return TensorDistAttr(mesh, layout.placements)
    if set(own.process_ids) != set(mesh.process_ids):
        return None
    placements: list[Placement] = [Replicated()] * mesh.ndim
    for dim, chain in enumerate(chains_in(layout, ndim)):
        cuts = [shard for axis, shard in chain if own.shape[axis] > 1]
        if (axes := _same_numbering(own, tuple(axis for axis, _ in chain), mesh)) is None:
            return None
        for order, axis in enumerate(axes):
            placements[axis] = shard_on(cuts[min(order, len(cuts) - 1)], dim, order)
    partial = tuple(sorted(layout.partial_dims))
    if (axes := _same_numbering(own, partial, mesh)) is None:
        return None
    for axis in axes:
        placements[axis] = layout.placements[partial[0]]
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
