"""`TreePlan`: one plan for many tensors."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs

from reshard.functions.edges import Edge
from reshard.functions.step import Move
from reshard.hardware.options import Options
from reshard.layout.bound import joint_lower_bound
from reshard.layout.spec import TensorSpec
from reshard.planner.limit import limit_seconds
from reshard.planner.plan import Plan, TensorPlan, plan_of
from reshard.planner.route import Route, busiest_inbox
from reshard.planner.waves import Wave


@attrs.frozen
class Bucket:
    """One collective, and the tensors that share it."""

    collective: str
    mesh_axes: tuple[str, ...]
    dtype: str
    tensors: tuple[str, ...]
    rounds: int
    received_bytes: int


@attrs.frozen(eq=False, repr=False)
class TreePlan(Plan):
    """The plan for a tree: each tensor's own by dotted path, and the buckets they share.

    `waves` lists the tensors that run as one program, in the order in which they run.
    """

    tensors: dict[str, TensorPlan]
    buckets: tuple[Bucket, ...]
    waves: tuple[tuple[str, ...], ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "tensors": {name: plan.to_dict() for name, plan in self.tensors.items()},
            "buckets": [attrs.asdict(bucket) for bucket in self.buckets],
            **Plan.to_dict(self),
        }


@attrs.frozen(eq=False, repr=False)
class TransferPlan(TreePlan):
    """The plan of a `Transfer`. If a result `qkv` takes a second move, its key is `qkv#2`.

    `asked` has the result that each key leads to. It is no part of the public interface.
    """

    asked: dict[str, tuple[str, TensorSpec]]


def tree_plan_of(
    names: Sequence[str],
    routes: Sequence[Route],
    options: Options,
    waves: Sequence[tuple[list[int], Wave]],
) -> TreePlan:
    """Return one plan for named routes that run in these waves. The names must differ."""
    plans = list(map(plan_of, routes))
    buckets = []
    for numbers, wave in waves:
        for stage in wave.stages:
            edges = {names[numbers[n]]: edge for n, edge in stage.members}
            if stage.members[0][1].cost.rounds:
                buckets.append(_bucket(edges, wave.routes[0].chunks))
    ends: collections.Counter[tuple[TensorSpec, TensorSpec]] = collections.Counter()
    for route, count in collections.Counter(routes).items():
        ends[route.source, route.result] += count
    scratch = max((wave.scratch_bytes for wave in {wave for _, wave in waves}), default=0)
    return TreePlan(
        steps=tuple(step for plan in plans for step in plan.steps),
        received_bytes=busiest_inbox(routes),
        lower_bound_bytes=joint_lower_bound(ends),
        cross_host_bytes=sum(plan.cross_host_bytes for plan in plans),
        scratch_bytes=scratch,
        peak_bytes=sum(route.data_bytes for route in routes) + scratch,
        seconds=sum(wave.seconds for _, wave in waves),
        limit_seconds=limit_seconds({Move(*pair, options): n for pair, n in ends.items()}),
        tensors=dict(zip(names, plans, strict=True)),
        buckets=tuple(buckets),
        waves=tuple(tuple(names[n] for n in numbers) for numbers, _ in waves),
    )


def _bucket(edges: dict[str, Edge], chunks: int) -> Bucket:
    first = next(iter(edges.values()))
    return Bucket(
        first.collective_name,
        first.mesh_axes,
        first.source.dtype.name,
        tuple(edges),
        first.cost.rounds * chunks,
        sum(edge.cost.received for edge in edges.values()) * chunks,
    )
