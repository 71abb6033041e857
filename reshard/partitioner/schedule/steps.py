"""The two kinds of step in a schedule: an op with its layouts, and a move."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import attrs
from jax.extend.core import Primitive

from reshard.hardware.options import Options
from reshard.ir.graph import Op, Value
from reshard.ir.markers import pin_p
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import TensorPlan, plan_move
from reshard.rules.registry import has_rule
from reshard.rules.rule import Rule, Strategy

if TYPE_CHECKING:
    from reshard.partitioner.schedule.schedule import Schedule

AFTER = "after"
after_p = Primitive(AFTER)
"""Stands for an op that hands on its first operand, but not before the second one is there."""

Copy: TypeAlias = tuple[Value, TensorSpec]
"""A value in one layout."""


@attrs.frozen(eq=False)
class Compute:
    """An op with its layouts.

    Attributes:
        reduced_for: The operands that are reduced here ahead of time, each with the pin that asks
            for the sum further on.
    """

    op: Op
    rule: Rule
    strategy: Strategy
    bodies: tuple[Schedule, ...] = ()
    reduced_for: Mapping[Value, Op] = attrs.field(factory=dict)

    @functools.cached_property
    def operands(self) -> list[Copy]:
        return [*zip(self.op.inputs, self.strategy.operands, strict=True)]

    @functools.cached_property
    def reads(self) -> list[Copy]:
        return [*self.operands, *(copy for body in self.bodies for copy in body.free)]

    @functools.cached_property
    def writes(self) -> list[Copy]:
        return [*zip(self.op.outputs, self.strategy.results, strict=True)]

    @property
    def lacks_a_rule(self) -> bool:
        op = self.op
        return not (
            has_rule(op) or op.bodies or op.keeps_layouts or op.primitive in (pin_p, after_p)
        )


@attrs.frozen(eq=False)
class ScheduledMove:
    """A copy made from another. `reader` needs it; None stands for the graph's results."""

    value: Value
    source: TensorSpec
    target: TensorSpec
    reader: Op | None = None
    need: int = 0
    """The place in the graph at which it is first read."""

    @property
    def reads(self) -> list[Copy]:
        return [(self.value, self.source)]

    @property
    def writes(self) -> list[Copy]:
        return [(self.value, self.target)]

    def plan(self, options: Options) -> TensorPlan:
        return plan_move(self.source, self.target, options)


ScheduleStep: TypeAlias = Compute | list[ScheduledMove]
"""An op, or moves that run together."""


class Tie(NamedTuple):
    """An optimization barrier at the start or the end of the window in which a collective runs.

    Attributes:
        copies: What passes through it. XLA runs no reader of these before any of their writers.
        sent: At the start, those of them that the collective sends.
    """

    copies: list[Copy]
    sent: Sequence[Copy]


def members_of(step: ScheduleStep) -> Sequence[Compute | ScheduledMove]:
    return [step] if isinstance(step, Compute) else step


def communicates(plan: TensorPlan) -> bool:
    return any(step.rounds or step.received_bytes for step in plan.steps)
