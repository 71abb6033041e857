"""The difference between two layouts on one mesh, and small edits that make one from another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import attrs

from reshard.layout.dist_attr import TensorDistAttr, cached_layout
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Placement, Replicated, Shard, shard_on
from reshard.layout.spec import TensorSpec, with_layout
from reshard.utils.caches import cached

_REPLICATED = Replicated()


@attrs.frozen
class Change:
    """What happens to each mesh axis. Cuts that both layouts start a dim with are left out."""

    joined: tuple[tuple[int, ...], ...]
    """For each dim, the axes that stop cutting it, major first."""
    split: tuple[tuple[int, ...], ...]
    """For each dim, the axes that start cutting it, major first."""
    reduced: tuple[int, ...]
    """The axes that stop being Partial, or Partial of their old type."""
    deferred: tuple[int, ...]
    """The axes that become Partial, or Partial of a new type."""
    joined_axes: tuple[int, ...]
    split_axes: tuple[int, ...]

    @property
    def keeps_cuts(self) -> bool:
        return not self.joined_axes and not self.split_axes

    @property
    def keeps_terms(self) -> bool:
        return not self.reduced and not self.deferred


@cached(8192)
def change_between(source: TensorSpec, target: TensorSpec) -> Change:
    joined, split = [], []
    for dim, (old, new) in enumerate(
        zip(source.geometry.chains, target.geometry.chains, strict=True)
    ):
        kept = 0
        while kept < min(len(old), len(new)) and old[kept] == new[kept]:
            kept += 1
        joined.append(source.geometry.dim_axes[dim][kept:])
        split.append(target.geometry.dim_axes[dim][kept:])
    before, after = source.geometry.partial_axes, target.geometry.partial_axes
    if source.geometry.reduce_type is target.geometry.reduce_type:
        before, after = _without(before, after), _without(after, before)
    flat = itertools.chain.from_iterable
    return Change(tuple(joined), tuple(split), before, after, (*flat(joined),), (*flat(split),))


def _without(axes: tuple[int, ...], others: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in axes if axis not in others)


def with_cuts(layout: TensorDistAttr, cuts: Iterable[tuple[int, Shard]]) -> TensorDistAttr:
    """Return `layout` with each given axis making the last, finest cut of its dim, in turn."""
    mesh, placements = layout.process_mesh, list(layout.placements)
    for order, (axis, shard) in enumerate(cuts, start=len(placements)):
        placements[axis] = shard_on(shard, shard.dim, order)
    return cached_layout(mesh, mesh.explicit_axes, tuple(placements))


def with_placement(
    layout: TensorDistAttr, axes: Iterable[int], placement: Placement | None = None
) -> TensorDistAttr:
    """Return `layout` with `placement`, or else `Replicated`, on each of `axes`."""
    mesh, placements = layout.process_mesh, list(layout.placements)
    for axis in axes:
        placements[axis] = placement or _REPLICATED
    return cached_layout(mesh, mesh.explicit_axes, tuple(placements))


def with_axis_split(
    spec: TensorSpec, axis: int, size: int, word: str = "host"
) -> TensorSpec | None:
    """Return the same storage on a mesh in which an axis is two, of which the second has `size`.

    `S0` on 16 processes becomes `S0,S0` on 2x8. There is none where that would cut differently.
    The name of the first axis ends in `word`.
    """
    mesh, placements, names = spec.process_mesh, [*spec.placements], [*spec.process_mesh.dim_names]
    if placements[axis].is_partial() or mesh.shape[axis] % size or size in (1, mesh.shape[axis]):
        return None
    inner = placements[axis]
    if isinstance(inner, Shard) and inner.sections:
        parts = mesh.shape[axis] // size
        inner = attrs.evolve(inner, sections=tuple(length // parts for length in inner.sections))
    placements.insert(axis + 1, inner)
    names.insert(axis, f"{names[axis]}_{word}")
    try:
        ids = mesh.mesh.reshape(*mesh.shape[:axis], -1, size, *mesh.shape[axis + 1 :])
        found = with_layout(spec, TensorDistAttr(ProcessMesh(ids, names), placements))
    except ValueError:  # The name may be taken, and sections may not fit a second cut.
        return None
    is_same = all(
        a.pieces == b.pieces for a, b in zip(spec.geometry.cuts, found.geometry.cuts, strict=True)
    )
    return found if is_same else None


def without_trivial_axes(spec: TensorSpec) -> TensorSpec:
    """Return the spec of the same blocks, with `Replicated` on every mesh axis of size 1."""
    trivial = [axis for axis, size in enumerate(spec.process_mesh.shape) if size == 1]
    return with_layout(spec, with_placement(spec.dist_attr, trivial)) if trivial else spec
