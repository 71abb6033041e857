"""Which further cuts are worth trying on the way to a goal."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from reshard.layout import dtypes
from reshard.layout.changes import with_cuts
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import Partial, ReduceType, Shard
from reshard.layout.spec import TensorSpec
from reshard.utils.caches import cached

_MOST_DIMS = 3


def pending_axes(spec: TensorSpec, goal: TensorDistAttr) -> tuple[int, ...]:
    """Return the Partial axes that have to be reduced before the goal."""
    if goal.process_mesh != spec.process_mesh:
        return spec.geometry.partial_axes
    kept = Partial(spec.geometry.reduce_type) if spec.geometry.reduce_type else None
    pending = tuple(axis for axis in spec.geometry.partial_axes if goal.placements[axis] != kept)
    return spec.geometry.partial_axes if pending and is_integer_average(spec) else pending


def is_integer_average(spec: TensorSpec) -> bool:
    """Whether this is an integer avg. It must truncate once, so its axes are reduced together."""
    return spec.geometry.reduce_type is ReduceType.AVG and not dtypes.is_inexact(spec.dtype)


def idle_axes(spec: TensorSpec) -> tuple[int, ...]:
    """Return the replicated axes that have several devices, and so could share some work."""
    return tuple(a for a in spec.geometry.replicated_axes if spec.process_mesh.shape[a] > 1)


def goal_cuts(spec: TensorSpec, goal: TensorSpec, axes: Sequence[int]) -> list[tuple[int, Shard]]:
    """Return the goal's next cuts after those of `spec`, for as long as `axes` make them."""
    cuts: list[tuple[int, Shard]] = []
    if goal.process_mesh == spec.process_mesh:
        for have, want in zip(spec.geometry.chains, goal.geometry.chains, strict=True):
            if want[: len(have)] == have:
                cuts += itertools.takewhile(lambda cut: cut[0] in axes, want[len(have) :])
    return cuts


def stray_axes(spec: TensorSpec, goal: TensorSpec) -> list[int]:
    """Return the axes that cut dims which the goal leaves whole."""
    sides = zip(spec.geometry.dim_axes, goal.geometry.dim_axes, strict=True)
    return [axis for have, want in sides if not want for axis in have]


def finer_layouts(
    spec: TensorSpec, other: TensorSpec, axes: Sequence[int]
) -> Iterator[TensorDistAttr]:
    """Yield layouts in which all of `axes` cut `spec` further: as in `other`, or on one dim."""
    if not axes:
        return
    wanted = goal_cuts(spec, other, axes)
    rest = [axis for axis in axes if axis not in dict(wanted)]
    if wanted and not rest:
        yield with_cuts(spec.dist_attr, wanted)
    for dim in useful_dims(spec, other):
        shard = plain_shard(dim)
        if wanted and rest:
            yield with_cuts(spec.dist_attr, [*wanted, *((axis, shard) for axis in rest)])
        yield with_cuts(spec.dist_attr, [(axis, shard) for axis in axes])


def useful_dims(spec: TensorSpec, other: TensorSpec) -> list[int]:
    """Return the few dims worth cutting: those that `other` cuts, and then the longest."""
    dims = sorted(
        range(spec.ndim), key=lambda d: (not other.geometry.chains[d], -spec.block_shape[d])
    )
    return sorted(dims[:_MOST_DIMS])


plain_shard = cached(64)(Shard)
