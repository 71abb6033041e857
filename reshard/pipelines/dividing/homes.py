"""The stage of each op before and after the loop over microbatches.

An op runs where its largest operand lies. One whose large operands lie on every stage, or that has
none, has no home: it runs on each stage that reads its result.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs
from jax import lax

from reshard.ir.building import cloned, emit
from reshard.ir.graph import Op, Value
from reshard.ir.markers import pin_p
from reshard.layout.dist_attr import TensorDistAttr
from reshard.partitioner.recompute.segments import can_be_repeated
from reshard.pipelines.stages import Stages

TINY = 8
"""A value of no more elements is sent to whoever reads it, and decides nothing."""


def pinned_stage(op: Op, stages: Stages) -> int | None:
    """Return the stage to whose mesh `constrain` pins a value, if the op is that."""
    target = op.params["target"] if op.primitive is pin_p else None
    return stages.number_of(target.process_mesh) if isinstance(target, TensorDistAttr) else None


class Homes:
    """Takes ops in their order.

    Args:
        arguments: The stage of each that lies on one.

    Attributes:
        of: The stage that makes each value, unless every stage can.
        producers: The op that makes each value.
        weights: The argument that a value is made of, if it is as large as that or a part of it.
    """

    def __init__(
        self, stages: Stages, inputs: Sequence[Value], arguments: Mapping[Value, int]
    ) -> None:
        self._stages, self.of = stages, dict(arguments)
        self.producers: dict[Value, Op] = {}
        self.effects: list[tuple[Op, int]] = []
        self.weights = {value: value for value in inputs if value.size > TINY}
        self._terms: dict[Value, dict[int | None, Value]] = {}
        """For each sum of scalars, a term from each stage."""
        self._adding: dict[Value, Op] = {}

    def add_all(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.name == "add" and not op.outputs[0].ndim:
                self._add_terms(op)
                continue
            if op.primitive is lax.copy_p and (terms := self._terms.get(op.inputs[0])):
                self._terms[op.outputs[0]], self._adding[op.outputs[0]] = terms, op
                continue
            for value in op.reads:
                self.complete(value)
            if self._spans_stages(op):
                self.add_all([*_as_selection(op)])
            else:
                self._add(op)

    def complete(self, value: Value) -> None:
        """Add up the terms of a sum, such as the square of a global norm."""
        if value in self._terms and value not in self.producers:
            ops: list[Op] = []
            near, (*terms,) = self._adding[value], self._terms[value].values()
            total = emit(ops, near, lambda *xs: functools.reduce(lax.add, xs), *terms)
            for op in (*ops, Op(lax.copy_p, {}, (total,), (value,), near.source_info)):
                self._add(op)

    def _add_terms(self, op: Op) -> None:
        first, second = (self._terms.get(v) or {self.of.get(v): v} for v in op.inputs)
        terms = first | second
        for stage in (stage for stage in first if stage in second):
            terms[stage] = attrs.evolve(op.outputs[0])
            self._add(
                attrs.evolve(op, inputs=(first[stage], second[stage]), outputs=(terms[stage],))
            )
        self._terms[op.outputs[0]], self._adding[op.outputs[0]] = terms, op

    def _spans_stages(self, op: Op) -> bool:
        """Whether it is a branch on the weights of several stages, as in `optax.MultiSteps`."""
        homes = {self.of.get(value) for value in op.reads if value.size > TINY} - {None}
        return is_plain_branch(op) and len(homes) > 1

    def _add(self, op: Op) -> None:
        arrays = [value for value in op.reads if value.constant is None]
        at_home = [value for value in arrays if value in self.of]
        # Of two that are as large, a weight or its state stays, and the gradient comes to it.
        # The terms of a tied gradient meet on the earlier stage, which has the weight.
        lead = max(at_home, key=lambda v: (v.size, v in self.weights, -self.of[v]), default=None)
        is_large = any(value.size > TINY for value in (*arrays, *op.outputs))
        stage = self.of[lead] if lead and (lead.size > TINY or not is_large) else None
        if (pinned := pinned_stage(op, self._stages)) is not None:
            stage = pinned
        if stage is None and not can_be_repeated(op):
            stage = self.of[lead] if lead else 0
        self.producers.update(dict.fromkeys(op.outputs, op))
        if stage is not None:
            self.of.update(dict.fromkeys(op.outputs, stage))
            self.effects += [(op, stage)] * op.has_effects
        if source := max(
            (v for v in arrays if v in self.weights), key=lambda v: v.size, default=None
        ):
            self.weights.update((v, self.weights[source]) for v in op.outputs if v.size > TINY)


def is_plain_branch(op: Op) -> bool:
    is_branch = op.name == "cond" and bool(op.bodies) and not op.params.get("branches_platforms")
    return is_branch and not op.has_effects


def _as_selection(op: Op) -> Iterator[Op]:
    """Yield the ops of all branches of a `cond`, and those that pick among their results."""
    index, *operands = op.inputs
    results = []
    for body in op.bodies:
        names = dict(zip(body.inputs, operands, strict=True))
        yield from [cloned(inner, names) for inner in body.ops]
        results.append([names.get(value, value) for value in body.outputs])
    for value, *cases in zip(op.outputs, *results, strict=True):
        yield Op(lax.select_n_p, {}, (index, *cases), (value,), op.source_info)


def without_branches(ops: Sequence[Op], stacks: Collection[tuple[int, ...]]) -> Iterator[Op]:
    """Yield some ops, with a selection in place of each branch on an array of these shapes."""
    for op in ops:
        if is_plain_branch(op) and any(value.shape in stacks for value in op.reads):
            yield from without_branches([*_as_selection(op)], stacks)
        else:
            yield op
