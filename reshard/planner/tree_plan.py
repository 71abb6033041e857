"""`TreePlan`: one plan for many tensors."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import attrs

from reshard.drawing.page import Picture
from reshard.drawing.plans import Ranking, ranking, tree_picture
from reshard.drawing.terminal import ranking_text
from reshard.functions import registry
from reshard.layout.bound import joint_lower_bound
from reshard.layout.mesh import describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.planner.plan import Plan, Step, TensorPlan, busiest_inbox
from reshard.planner.planning import ScratchLimitError, context, plan_move
from reshard.planner.waves import Wave, form_waves
from reshard.units import format_bytes, format_table

_MOST_ROWS = 20


@attrs.frozen
class Bucket:
    """One collective, and the tensors that share it."""

    collective: str
    mesh_axes: tuple[str, ...]
    dtype: str
    tensors: tuple[str, ...]
    rounds: int
    received_bytes: int

    @property
    def _members(self) -> str:
        return self.tensors[0] + (f" and {len(self.tensors) - 1} more" if self.tensors[1:] else "")


@attrs.frozen(eq=False, repr=False)
class TreePlan(Plan):
    """The plan for a tree: each tensor's own by dotted path, and the buckets they share."""

    tensors: dict[str, TensorPlan]
    buckets: tuple[Bucket, ...]
    _waves: tuple[tuple[list[int], Wave], ...]
    _options: Options

    def to_dict(self) -> dict[str, Any]:
        return {
            "tensors": {name: plan.to_dict() for name, plan in self.tensors.items()},
            "buckets": [attrs.asdict(bucket) for bucket in self.buckets],
            **Plan.to_dict(self),
        }

    def _title(self) -> str:
        counts = (
            (len(self.tensors), "tensor"),
            (len(self.buckets), "bucket"),
            (len(self._waves), "wave"),
        )
        return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)

    def __str__(self) -> str:
        costliest = sorted(self.buckets, key=lambda bucket: -bucket.received_bytes)
        rows = [
            (b.collective, ",".join(b.mesh_axes), b.dtype, format_bytes(b.received_bytes))
            + (b._members,)
            for b in costliest[:_MOST_ROWS]
        ]
        header = ("collective", "axes", "dtype", "received", "tensors")
        body = format_table([header, *rows]) if rows else "  nothing moves"
        if rest := costliest[_MOST_ROWS:]:
            size = format_bytes(sum(bucket.received_bytes for bucket in rest))
            body += f"\n  ... and {len(rest)} smaller buckets, {size}"
        tensors = ranking_text(self._costliest(5))
        return "\n".join([self._title(), body, *tensors, self._totals()])

    def _picture(self) -> Picture:
        rows = [
            ((b._members, b.collective, ",".join(b.mesh_axes), b.dtype), b.received_bytes)
            for b in self.buckets
        ]
        buckets = ranking(("bucket", "collective", "axes", "dtype"), rows, 10)
        return tree_picture(self._title(), self._drawn, [self._costliest(10), buckets])

    def _costliest(self, count: int) -> Ranking:
        rows = []
        for name, plan in self.tensors.items():
            old, new = plan.source, plan.target
            move = f"{old.dist_attr} -> {new.dist_attr}"
            if old.process_mesh != new.process_mesh:
                move += f" on {describe_mesh(new.process_mesh)}"
            cells = name, f"{old.dtype}{list(old.shape)}", move
            rows.append(((*cells, format_bytes(plan.lower_bound_bytes)), plan.received_bytes))
        return ranking(("tensor", "type", "move", "lower bound"), rows, count)


def plan_moves(
    names: Sequence[str], moves: Sequence[tuple[TensorSpec, TensorSpec]], options: Options
) -> TreePlan:
    """Return one plan for named (source, target) pairs. The names must differ."""
    return _plan_moves(tuple(names), tuple(moves), options, context())


@functools.lru_cache(maxsize=64)
def _plan_moves(
    names: tuple[str, ...],
    moves: tuple[tuple[TensorSpec, TensorSpec], ...],
    options: Options,
    _: object,
) -> TreePlan:
    plans = _plan_each(names, moves, options)
    waves = tuple(form_waves(plans, options))
    steps = tuple(step for plan in plans for step in plan.steps)
    buckets, seconds = [], sum(step.seconds for step in steps)
    for numbers, wave in waves:
        for batch in wave.batches:
            first = batch.members[0][1]
            if first.rounds:
                buckets.append(_bucket([(names[numbers[n]], step) for n, step in batch.members]))
                seconds -= (len(batch.members) - 1) * first._edge.cost.waiting(options.topology)
    scratch = max((wave.scratch_bytes for _, wave in waves), default=0)
    return TreePlan(
        steps=steps,
        received_bytes=busiest_inbox(steps),
        lower_bound_bytes=joint_lower_bound(collections.Counter(moves)),
        cross_host_bytes=sum(plan.cross_host_bytes for plan in plans),
        scratch_bytes=scratch,
        peak_bytes=sum(plan._data_bytes for plan in plans) + scratch,
        seconds=seconds,
        tensors=dict(zip(names, plans, strict=True)),
        buckets=tuple(buckets),
        waves=waves,
        options=options,
    )


registry.on_change(_plan_moves.cache_clear)


def _plan_each(
    names: Sequence[str], moves: Sequence[tuple[TensorSpec, TensorSpec]], options: Options
) -> list[TensorPlan]:
    """Plan every tensor. A refusal names the least scratch that would do for all of them."""
    plans, refusals = {}, []
    for move, name in dict(zip(moves, names, strict=True)).items():
        try:
            plans[move] = plan_move(*move, options)
        except ScratchLimitError as error:
            refusals.append((error.least, name))
    if refusals:
        least, name = max(refusals)
        raise ScratchLimitError(repr(name), options.max_scratch_bytes or 0, least)
    return [plans[move] for move in moves]


def _bucket(members: list[tuple[str, Step]]) -> Bucket:
    first = members[0][1]
    return Bucket(
        first.collective,
        first.mesh_axes,
        first._edge.source.dtype.name,
        tuple(name for name, _ in members),
        first.rounds,
        sum(step.received_bytes for _, step in members),
    )
