"""Meshes, layouts and tensors as the plain data that pictures are drawn from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from reshard.devices.arrays import is_traced
from reshard.devices.meshes import local_devices
from reshard.drawing import model
from reshard.drawing.numbers import is_small
from reshard.drawing.text import listed
from reshard.layout.cuts import Cut, section_lengths, subdivided, uncut
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, describe_mesh, ranks_along
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.tensor.dist_tensor import DistTensor, spec_of
from reshard.utils.units import counted

_MOST_TO_REDUCE = 32
"""The value of a Partial tensor takes a program, which compiles slowly for more processes."""


def drawn_mesh(mesh: ProcessMesh) -> model.Grid:
    return model.Grid(mesh.mesh, mesh.dim_names, describe_mesh(mesh))


def drawn_spec(spec: TensorSpec) -> model.DrawnTensor:
    mesh, geometry = spec.process_mesh, spec.geometry
    dims = tuple(_drawn_dim(*dim, mesh) for dim in zip(geometry.cuts, geometry.chains, strict=True))
    return model.DrawnTensor(drawn_layout(spec.dist_attr), spec.dtype.name, dims, spec.block_bytes)


def drawn_layout(layout: TensorDistAttr) -> model.Layout:
    mesh, placements = layout.process_mesh, layout.placements
    shards = [(axis, p) for axis, p in enumerate(placements) if isinstance(p, Shard)]
    cutting: dict[int, list[int]] = {}
    for axis, shard in sorted(shards, key=lambda item: item[1].shard_order):
        cutting.setdefault(shard.dim, []).append(axis)
    partial = layout.partial_status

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


def drawn_tensor(tensor: DistTensor) -> model.DrawnTensor | None:
    """Describe a tensor, unless `jax.tree.map` has put something other than an array in it."""
    try:
        spec = spec_of(tensor)
    except (AttributeError, TypeError, ValueError):
        return None
    slow = spec.geometry.partial_axes and spec.process_mesh.size > _MOST_TO_REDUCE
    wanted = is_small(spec.shape) and not slow
    # With several hosts a value takes a collective, which would hang if only one of them prints.
    if not wanted or not _is_readable(tensor) or jax.process_count() > 1:
        return drawn_spec(spec)
    shards = {shard.device: shard.data for shard in tensor.storage.addressable_shards}
    blocks = {}
    for process, device in local_devices(spec.process_mesh).items():
        padded = np.asarray(shards[device]).reshape(spec.block_shape)
        blocks[process] = np.asarray(padded[tuple(map(slice, spec.local_shape(process)))])
    return drawn_spec(spec)._replace(numbers=model.Numbers(tensor.numpy(), blocks))


def _is_readable(tensor: DistTensor) -> bool:
    (leaf,), _ = tensor.tree_flatten()
    concrete = isinstance(leaf, jax.Array) and not is_traced(leaf)
    return concrete and not leaf.is_deleted() and leaf.shape == tensor.shape
