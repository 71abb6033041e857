"""Layouts and their geometry as the plain data that pictures are drawn from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from reshard.drawing import model
from reshard.drawing.elision import listed
from reshard.layout.cuts import Cut, section_lengths, subdivided, uncut
from reshard.layout.mesh import ProcessMesh, describe_mesh, ranks_along
from reshard.layout.placements import Partial, Placement, Shard
from reshard.layout.spec import TensorSpec
from reshard.utils.units import counted


def drawn_mesh(mesh: ProcessMesh) -> model.Grid:
    return model.Grid(mesh.mesh, mesh.dim_names, describe_mesh(mesh))


def drawn_spec(spec: TensorSpec) -> model.DrawnTensor:
    mesh, geometry = spec.process_mesh, spec.geometry
    dims = tuple(_drawn_dim(*dim, mesh) for dim in zip(geometry.cuts, geometry.chains, strict=True))
    layout = drawn_layout(mesh, spec.placements)
    return model.DrawnTensor(layout, spec.dtype.name, dims, spec.block_bytes)


def drawn_layout(mesh: ProcessMesh, placements: Sequence[Placement]) -> model.Layout:
    shards = [(axis, p) for axis, p in enumerate(placements) if isinstance(p, Shard)]
    cutting: dict[int, list[int]] = {}
    for axis, shard in sorted(shards, key=lambda item: item[1].shard_order):
        cutting.setdefault(shard.dim, []).append(axis)
    partial = {a: p.reduce_type.value for a, p in enumerate(placements) if isinstance(p, Partial)}

    def meaning(axis: int) -> str:
        placement, size = placements[axis], mesh.shape[axis]
        if isinstance(placement, Shard):
            chain = cutting[placement.dim]
            earlier = [mesh.dim_names[a] for a in chain[: chain.index(axis)]]
            return _cutting(placement, size, earlier)
        if axis in partial:
            return f"holds {counted(size, 'term')}, to be reduced by {partial[axis]}"
        return f"holds {counted(size, 'replica')} of the same data"

    return model.Layout(
        drawn_mesh(mesh),
        tuple(map(str, placements)),
        tuple(map(meaning, range(mesh.ndim))),
        {dim: ranks_along(mesh.shape, tuple(axes)) for dim, axes in cutting.items()},
        ranks_along(mesh.shape, tuple(partial)),
        next(iter(partial.values()), None),
    )


def _drawn_dim(cut: Cut, chain: Sequence[tuple[int, Shard]], mesh: ProcessMesh) -> model.Dim:
    """Describe a dim that the (mesh axis, cut) pairs of `chain` have cut, major first."""
    borders, coarse = set[int](), uncut(cut.length)
    for axis, shard in chain:
        # A minor axis sees its sections within each piece that the axes before it have left.
        for piece in coarse.pieces if shard.sections or shard.split_factor > 1 else ():
            offsets = np.array([0, *itertools.accumulate(map(len, piece))])
            ends = np.cumsum(section_lengths(shard, int(offsets[-1])))
            inside = ends[(ends > 0) & (ends < offsets[-1])]
            runs = np.searchsorted(offsets, inside, "right") - 1
            starts = np.array([run.start for run in piece])
            borders.update((starts[runs] + inside - offsets[runs]).tolist())
        coarse = subdivided(coarse, shard, mesh.shape[axis])
    return model.Dim(cut.length, cut.pieces, cut.runs[:, :2], np.fromiter(borders, np.int64))


def _cutting(shard: Shard, parts: int, earlier: Sequence[str]) -> str:
    what = f"dim {shard.dim}"
    if earlier:
        what = f"each {','.join(earlier)} part of {what}"
    if shard.sections:
        what = f"the sections {listed(shard.sections)} of {what}, each"
    elif shard.split_factor > 1:
        what = f"the {shard.split_factor} sections of {what}, each"
    sizes = f" of {listed(shard.sizes)}" if shard.sizes else ""
    units = f", at multiples of {shard.unit}" if shard.unit > 1 else ""
    return f"cuts {what} into {counted(parts, 'part')}{sizes}{units}"
