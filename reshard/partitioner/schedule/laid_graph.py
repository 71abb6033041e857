"""`LaidGraph`: a graph with a layout for every value, which can still be rewritten."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from reshard.ir.graph import Graph, Op, Value
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.schedule.regather import Retention, gathering_again, of_one_layer
from reshard.partitioner.schedule.schedule import Schedule, scheduled
from reshard.partitioner.schedule.steps import Compute
from reshard.rules.factors import Chains, chains_of
from reshard.rules.rule import Rule, Strategy
from reshard.rules.strategies import laid, whole


@attrs.frozen(eq=False, slots=False)
class LaidGraph:
    """A rewrite works on a `copy`, whose tables it adds to.

    Attributes:
        ends: The layouts of the graph's results.
        layouts: The one in which each value is made.
        computes: The ops that have a strategy. The others are control flow, or hand values on.
        origins: For each value that a rewrite has added, the one that it stands for.
    """

    graph: Graph
    mesh: ProcessMesh
    cost_model: CostModel
    ends: Sequence[TensorSpec]
    layouts: dict[Value, TensorSpec]
    computes: dict[Op, Compute]
    origins: dict[Value, Value] = attrs.Factory(dict)

    def copy(self) -> LaidGraph:
        layouts, computes, origins = {**self.layouts}, {**self.computes}, {**self.origins}
        return attrs.evolve(self, layouts=layouts, computes=computes, origins=origins)

    def layout_of(self, value: Value) -> TensorSpec:
        return self.layouts.get(value) or whole(value, self.mesh)

    def stored_as(self, value: Value) -> TensorSpec:
        """Return the layout to keep a value in: its own, or for terms that of their sum."""
        return self._sums.get(value) or self.layout_of(value)

    @functools.cached_property
    def _sums(self) -> dict[Value, TensorSpec]:
        found: dict[Value, TensorSpec] = {}
        for op in self.graph.all_ops():
            for value, spec in self.computes[op].operands if op in self.computes else ():
                if self.layout_of(value).geometry.partial_axes and not spec.geometry.partial_axes:
                    found[value] = min(found.get(value, spec), spec, key=lambda s: s.block_bytes)
        return found

    def compute(self, op: Op) -> Compute:
        """Return the step of an op that has no bodies."""
        if known := self.computes.get(op):
            return known
        results = tuple(map(self.layout_of, op.outputs))
        return Compute(op, _NO_RULE, Strategy(results, results))

    def new_value(self, like: Value, layout: TensorSpec, **changes: Any) -> Value:
        """Return a value that stands for another, or for a stack or a row of it."""
        value = attrs.evolve(like, constant=None, **changes)
        self.layouts[value] = layout if value.shape == layout.shape else along(value, layout)
        self.origins[value] = self.origins.get(like, like)
        return value

    def renamed(self, op: Op, names: Mapping[Value, Value]) -> Op:
        """Return an op that reads other values, in its bodies too."""
        if names.keys().isdisjoint(op.reads):
            return op
        bodies = tuple(
            Graph(b.inputs, tuple(self.renamed(x, names) for x in b.ops), _named(b.outputs, names))
            for b in op.bodies
        )
        return self._like(op, inputs=_named(op.inputs, names), bodies=bodies)

    def cloned(self, op: Op, names: dict[Value, Value], source_info: Any = None) -> Op:
        """Return an op that reads by `names`, and makes values of its own, which it adds there."""

        def fresh(values: Sequence[Value]) -> tuple[Value, ...]:
            names.update((v, self.new_value(v, self.layout_of(v))) for v in values)
            return _named(values, names)

        def body_of(old: Graph) -> Graph:
            inputs, ops = fresh(old.inputs), tuple(self.cloned(one, names) for one in old.ops)
            return Graph(inputs, ops, _named(old.outputs, names))

        return self._like(
            op,
            inputs=_named(op.inputs, names),
            bodies=tuple(map(body_of, op.bodies)),
            outputs=fresh(op.outputs),
            source_info=source_info or op.source_info,
        )

    def _like(self, op: Op, **changes: Any) -> Op:
        new = attrs.evolve(op, **changes)
        if compute := self.computes.get(op):
            self.computes[new] = Compute(new, compute.rule, compute.strategy)
        return new

    def schedule(self, retention: Retention, kept: Collection[Value] = ()) -> Schedule:
        """Put the moves in. The gathered copies of `kept` are kept, whatever `retention` says."""

        def of_graph(graph: Graph, ends: Sequence[TensorSpec], rows: Sequence[Value]) -> Schedule:
            inputs, computes = [*map(self.layout_of, graph.inputs)], [*map(of_op, graph.ops)]
            if retention is not Retention.ALWAYS:
                left = {*kept, *(() if retention is Retention.BRIEFLY else graph.free)}
                left |= of_one_layer(graph, rows) if retention is Retention.BY_LAYER else set()
                computes = gathering_again(
                    computes, lambda v: None if v in left else self.layouts.get(v), graph.outputs
                )
            return scheduled(graph, inputs, computes, ends, self.cost_model)

        def of_op(op: Op) -> Compute:
            if not op.bodies:
                return self.compute(op)
            results, inside = (
                tuple(map(self.layout_of, side)) for side in (op.outputs, op.bodies[-1].inputs)
            )
            if op.name == "cond":
                at = Strategy((whole(op.inputs[0], self.mesh), *inside), results)
                return Compute(op, _NO_RULE, at, tuple(of_graph(b, results, ()) for b in op.bodies))
            *tests, body = op.bodies
            checks = [of_graph(test, [whole(test.outputs[0], self.mesh)], ()) for test in tests]
            turn = of_graph(body, [*map(along, body.outputs, results)], body.inputs[op.carried :])
            at = Strategy(tuple(map(along, op.inputs, inside)), results)
            return Compute(op, _NO_RULE, at, (*checks, turn))

        return attrs.evolve(of_graph(self.graph, self.ends, ()), origins=self.origins)


_NO_RULE = Rule()


def _named(values: Sequence[Value], names: Mapping[Value, Value]) -> tuple[Value, ...]:
    return tuple([names.get(value, value) for value in values])


def along(value: Value, other: TensorSpec) -> TensorSpec:
    """Return a value in the layout of another, of which it may be the stack or a row."""
    chains: Chains = ((), *chains_of(other))[other.ndim + 1 - value.ndim :]
    spec, geometry = whole(value, other.process_mesh), other.geometry
    return laid(spec, chains, geometry.partial_axes, geometry.reduce_type)
