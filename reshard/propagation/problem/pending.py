"""When a pending sum that nobody asked for must be reduced before it is scaled.

In float16, the terms 3 and -2.5 times 32768 are inf and -inf, whose sum is NaN and not 16384. A
sum is *unasked* along the mesh axes on which an op left it Partial, such as a product over a cut
dim. Terms that the caller passed, or pinned as Partial, are scaled as they are.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from jax.extend.source_info_util import new_source_info

from reshard.layout.dtypes import is_inexact
from reshard.layout.mesh import ProcessMesh
from reshard.propagation.factors import axes_of
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.markers import pin_p, placements_of
from reshard.propagation.problem.magnitudes import Magnitudes
from reshard.propagation.problem.nodes import Node, Role
from reshard.propagation.rule import Rule, Scaling, Strategy

Axes: TypeAlias = frozenset[int]
Unasked: TypeAlias = Mapping[Value, Axes]
"""The axes along which values are unasked sums. A value that is missing is none."""

NO_AXES: Axes = frozenset()


def unasked_after(node: Node, at: Strategy, before: Sequence[Axes]) -> list[Axes]:
    """Return the axes along which each result is an unasked sum, given those of the operands."""
    if node.role is Role.PIN or node.rule.only:
        return [NO_AXES] * len(at.results)
    found: set[int] = set()
    for axes, spec in zip(before, at.operands, strict=True):
        found |= axes.intersection(spec.geometry.partial_axes) | axes_of(spec.geometry.chains)
    return [frozenset(found.intersection(spec.geometry.partial_axes)) for spec in at.results]


def unasked_sums(chosen: Mapping[Node, Strategy], given: Unasked) -> Unasked:
    """Return the unasked sums of a whole program, given those among its arguments."""
    found, has_grown = dict(given), True
    making = [(n, at) for n, at in chosen.items() if any(s.geometry.terms > 1 for s in at.results)]
    while has_grown:
        has_grown = False
        for node, at in making:
            before = [found.get(value, NO_AXES) for value in node.reads]
            for value, axes in zip(node.writes, unasked_after(node, at, before), strict=True):
                if not axes <= (known := found.get(value, NO_AXES)):
                    found[value], has_grown = known | axes, True
    return found


class Guard:
    """Knows which ops of one program may not scale the terms of an unasked sum.

    Args:
        strict: Whether a result that nothing pins counts as asked for in the layout it is made in.
        plain_results: The results that become plain arrays, which cannot be Partial.
    """

    def __init__(
        self,
        graph: Graph,
        rule_of: Callable[[Op], Rule],
        mesh: ProcessMesh,
        strict: bool,
        plain_results: Iterable[Value],
    ) -> None:
        self._graph, self._rule_of = graph, rule_of
        self._every_axis = frozenset(range(mesh.ndim))
        self._sources: dict[Value, list[Value]] = collections.defaultdict(list)
        self._needed: dict[Value, Axes] = collections.defaultdict(frozenset)
        self._pins: dict[Value, Op] = {}
        for op in graph.all_ops():
            for before, after in _flows(op, rule_of(op)):
                self._sources[after].append(before)
        pins = [op for op in graph.all_ops() if op.primitive is pin_p]
        for op in pins:
            placements = enumerate(placements_of(op.params["target"]))
            self._need(op.inputs[0], frozenset(a for a, p in placements if not p.is_partial()), op)
        for value in plain_results:
            pin = Op(pin_p, {"is_result": True}, (value,), (), new_source_info())
            self._need(value, self._every_axis, pin)
        for op in graph.all_ops():
            if op.primitive is not pin_p and not op.bodies:
                for value in op.inputs:
                    if not _passed_on(op, rule_of(op), value):
                        self._need(value, self._every_axis)
        for value in () if strict else graph.outputs:
            self._need(value, self._every_axis)

    @functools.cached_property
    def _magnitudes(self) -> Magnitudes:
        return Magnitudes(self._graph)

    def blocked_axes(self, op: Op, operand: int, unasked: Axes) -> Axes:
        """Return those of an operand's unasked axes that must be reduced before `op`."""
        if not unasked or self._is_safe(op, operand):
            return NO_AXES
        return unasked & NO_AXES.union(*(self._needed[value] for value in op.outputs))

    def needed_axes(self, value: Value) -> Axes:
        """Return the axes along which a sum of a value's terms is needed in the end."""
        return self._needed[value]

    def pin_after(self, op: Op) -> Op | None:
        """Return a pin that would have reduced the result of `op`, had its terms been scaled."""
        return next((self._pins[value] for value in op.outputs if value in self._pins), None)

    def _is_safe(self, op: Op, operand: int) -> bool:
        rule = self._rule_of(op)
        # Integers wrap around, which gives the same sum in any order.
        if rule.scaling is None or not is_inexact(op.inputs[operand].dtype):
            return True
        group = next((group for group in rule.linear if operand in group), ())
        factors = [value for number, value in enumerate(op.inputs) if number not in group]
        if rule.scaling is Scaling.PRODUCT:
            return all(self._magnitudes[value].most <= 1 for value in factors)
        if rule.scaling is Scaling.QUOTIENT:
            return all(self._magnitudes[value].least >= 1 for value in factors)
        return not any(is_inexact(value.dtype) for value in factors)

    def _need(self, value: Value, axes: Axes, pin: Op | None = None) -> None:
        """Note that the sum along `axes` is needed, of a value and all whose terms flow into it."""
        waiting = [value]
        while waiting:
            if not axes <= self._needed[value := waiting.pop()]:
                self._needed[value] |= axes
                if pin:
                    self._pins.setdefault(value, pin)
                waiting += self._sources[value]


def _flows(op: Op, rule: Rule) -> Iterator[tuple[Value, Value]]:
    """Yield each pair of values such that terms of the first can become terms of the second."""
    if op.bodies and op.name == "cond":
        for body in op.bodies:
            yield from zip(op.inputs[1:], body.inputs, strict=True)
            yield from zip(body.outputs, op.outputs, strict=True)
    elif op.bodies:
        yield from zip(op.bodies[-1].outputs, op.outputs, strict=True)
        for body in op.bodies:
            yield from zip(op.inputs, body.inputs, strict=True)
            yield from zip(op.bodies[-1].outputs[: op.carried], body.inputs, strict=False)
    elif op.primitive is not pin_p:
        for value in op.inputs:
            yield from ((value, result) for result in _passed_on(op, rule, value))


def _passed_on(op: Op, rule: Rule, value: Value) -> tuple[Value, ...]:
    """Return the results of `op` that can stay Partial when `value` is."""
    if op.keeps_layouts:
        return (op.outputs[op.inputs.index(value)],)
    is_linear = any(
        len(group) == len(op.inputs)
        or all(n in group for n, v in enumerate(op.inputs) if v is value)
        for group in rule.linear
    )
    return op.outputs if is_linear and value.dtype == op.outputs[0].dtype else ()
