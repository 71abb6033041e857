"""`Plan`: the steps of a move with their costs, as data that can be read before it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from reshard.functions.adapter import as_written
from reshard.functions.base import ReshardFunction
from reshard.functions.step import Move
from reshard.hardware.options import Options, options_or_default
from reshard.layout.bound import lower_bound
from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.limit import limit_seconds
from reshard.planner.peak import likely_scratch
from reshard.planner.route import Route
from reshard.planner.routing import context, route_of
from reshard.utils.caches import cached
from reshard.utils.display import Printed


@attrs.frozen(eq=False, repr=False)
class PlannedStep:
    """One function's part in a plan. Figures are for the busiest device, over all chunks.

    `collective` is "local" if nothing moves, and "custom" for a function with its own `apply`.
    """

    function: ReshardFunction
    source: TensorDistAttr
    target: TensorDistAttr
    collective: str
    mesh_axes: tuple[str, ...]
    rounds: int
    received_bytes: int
    seconds: float

    def __repr__(self) -> str:
        return f"Step({type(self.function).__name__}, {self.source} -> {self.target})"


@attrs.frozen(eq=False, repr=False)
class Plan(Printed):
    """What a move will do. Bytes and seconds are those of the busiest device.

    Attributes:
        steps: The steps, in order.
        received_bytes: The most that any device receives, padding included.
        lower_bound_bytes: What some device must receive under any plan.
        cross_host_bytes: What all devices together receive from other hosts.
        scratch_bytes: The most memory that a device may need beyond the source and the target.
        peak_bytes: The memory that it is likely to need, with the source and the target.
        seconds: The time, as modelled for the machine.
        limit_seconds: The time that the busiest link needs under any plan.
    """

    steps: tuple[PlannedStep, ...]
    received_bytes: int
    lower_bound_bytes: int
    cross_host_bytes: int
    scratch_bytes: int
    peak_bytes: int
    seconds: float
    limit_seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain data, ready for JSON."""
        return {field.name: getattr(self, field.name) for field in attrs.fields(Plan)[1:]}

    def __repr__(self) -> str:
        return str(self)


@attrs.frozen(eq=False, repr=False)
class TensorPlan(Plan):
    """The plan for one tensor. `route` is what runs, and is no part of the public interface."""

    route: Route

    @property
    def source(self) -> TensorSpec:
        return self.route.source

    @property
    def target(self) -> TensorSpec:
        return self.route.result

    @property
    def chunks(self) -> int:
        """How many times the steps run, each time on a slice of the tensor."""
        return self.route.chunks

    def to_dict(self) -> dict[str, Any]:
        steps = [
            {
                "function": type(step.function).__name__,
                "collective": step.collective,
                "mesh_axes": list(step.mesh_axes),
                "source": str(step.source),
                "target": str(step.target),
                "rounds": step.rounds,
                "received_bytes": step.received_bytes,
            }
            for step in self.steps
        ]
        return {
            "shape": list(self.source.shape),
            "dtype": self.source.dtype.name,
            "source": str(self.source.dist_attr),
            "target": str(self.target.dist_attr),
            "chunks": self.chunks,
            "steps": steps,
            **Plan.to_dict(self),
        }


def plan(
    shape: Sequence[int],
    dtype: Any,
    src: TensorDistAttr,
    dst: TensorDistAttr | Placements,
    *,
    options: Options | None = None,
) -> TensorPlan:
    """Return the plan that `DistTensor.reshard` would run. It needs no devices."""
    source = TensorSpec(shape, dtype, src)
    target = with_layout(source, as_dist_attr(dst, source.process_mesh))
    return plan_move(source, target, options_or_default(options))


def plan_move(source: TensorSpec, target: TensorSpec, options: Options) -> TensorPlan:
    return plan_of(route_of(Move(source, target, options), context()))


@cached(2048)
def plan_of(route: Route) -> TensorPlan:
    steps = tuple(
        PlannedStep(
            as_written(edge.function),
            (route.source if edge is route.edges[0] else edge.source).dist_attr,
            (route.result if edge is route.edges[-1] else edge.target).dist_attr,
            edge.collective_name,
            edge.mesh_axes,
            edge.cost.rounds * route.chunks,
            int(edge.inbox.max()) * route.chunks,
            cost.seconds(route.options.machine) * route.chunks,
        )
        for edge, cost in zip(route.edges, route.edge_costs, strict=True)
    )
    return TensorPlan(
        steps=steps,
        received_bytes=route.received_bytes,
        lower_bound_bytes=lower_bound(route.source, route.target).busiest,
        cross_host_bytes=route.cost.total_inter_host,
        scratch_bytes=route.scratch_bytes,
        peak_bytes=route.data_bytes + likely_scratch(route),
        seconds=route.seconds,
        limit_seconds=limit_seconds({Move(route.source, route.target, route.options): 1}),
        route=route,
    )
