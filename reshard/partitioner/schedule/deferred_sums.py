"""Gradients that stay Partial through a loop over microbatches, and are reduced once after it."""

from __future__ import annotations

import attrs

from reshard.ir.graph import Op, Value
from reshard.ir.microbatches import Accumulator, Uses, accumulators, is_microbatch_loop
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec
from reshard.partitioner.schedule.laid_graph import LaidGraph, along
from reshard.partitioner.schedule.steps import Compute
from reshard.rules.factors import chains_of
from reshard.rules.rule import Strategy
from reshard.rules.strategies import Pending, blank_of, settled, strategies


def with_sums_deferred(laid: LaidGraph, may_grow: bool) -> LaidGraph:
    """Return the graph with terms in its accumulators, or the very same if none can take them.

    Args:
        may_grow: Whether to do so also where the sum is cut more finely than its terms.
    """
    loops = [op for op in laid.graph.all_ops() if is_microbatch_loop(op) and op.turns > 1]
    if not loops:
        return laid
    new, uses = laid.copy(), Uses(laid.graph)
    changed = [
        _Deferral(new, uses).apply(loop, one, may_grow)
        for loop in loops
        for one in accumulators(loop, uses)
    ]
    return new if any(changed) else laid


class _Deferral:
    """The layouts and strategies that keep one accumulator Partial."""

    def __init__(self, laid: LaidGraph, uses: Uses) -> None:
        self._laid, self._uses = laid, uses
        self._layouts: dict[Value, TensorSpec] = {}
        self._strategies: dict[Op, Strategy] = {}

    def apply(self, loop: Op, accumulator: Accumulator, may_grow: bool) -> bool:
        laid, (number, addition, term) = self._laid, accumulator
        total = loop.outputs[number]
        spec, old = self._terms(term), laid.layout_of(total)
        if spec is None or spec == old or term.shape != total.shape:
            return False
        if spec.block_bytes > old.block_bytes and not may_grow:
            return False
        self._layouts |= dict.fromkeys([addition.inputs[0], *addition.outputs, total], spec)
        self._strategies[addition] = Strategy((spec, spec), (spec,))
        zeros = self._uses.producers.get(first := loop.inputs[number])
        if zeros and zeros.name == "broadcast_in_dim" and not zeros.inputs[0].ndim:
            self._layouts[first] = settled(spec)
            blank = blank_of(zeros.inputs, (), laid.mesh)
            self._strategies[zeros] = Strategy(blank.operands, (settled(spec),))
        laid.layouts.update(self._layouts)
        for op, at in self._strategies.items():
            laid.computes[op] = attrs.evolve(laid.compute(op), strategy=at, reduced_for={})
        return True

    def _terms(self, value: Value) -> TensorSpec | None:
        """Return the layout in which a value can be made as terms, with no reduction on the way."""
        own, op = self._laid.layout_of(value), self._uses.producers.get(value)
        specs = {self._terms(addend) for addend in self._uses.addends(value)}
        if len(specs) != 1 or (spec := specs.pop()) is None or op is None:
            return own if own.geometry.reduce_type is ReduceType.SUM else None
        if op.bodies:
            self._layouts[value] = along(value, spec)
        elif at := self._passing(self._laid.compute(op), spec):
            self._strategies[op], self._layouts[value] = at, at.results[0]
        return self._layouts.get(value)

    def _passing(self, compute: Compute, spec: TensorSpec) -> Strategy | None:
        op = compute.op
        if op.name not in ("reshape", "squeeze", "transpose"):
            return Strategy((spec,) * len(op.inputs), (along(op.outputs[0], spec),))
        found = strategies(
            compute.rule,
            blank_of(op.inputs, op.outputs, self._laid.mesh),
            ((0, chains_of(spec)),),
            (Pending(0, spec.geometry.partial_axes, ReduceType.SUM),),
        )
        return next((at for at in found if at.operands == (spec,)), None)
