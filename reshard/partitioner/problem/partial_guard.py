"""Where the terms of a Partial may go before they are reduced.

In float16, the terms 3 and -2.5 times 32768 are inf and -inf, whose sum is NaN and not 16384. So
terms pass an op only if it cannot make them overflow.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from jax.extend.source_info_util import new_source_info

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p, placements_of
from reshard.layout.dtypes import has_narrow_range, is_inexact
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Placement
from reshard.layout.spec import TensorSpec
from reshard.rules.registry import rule_for
from reshard.rules.rule import Rule, Scaling

_SAME_ELEMENTS = frozenset(
    {"abs", "broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "stop_gradient"}
    | {"tile", "transpose"}
)

AxisSet: TypeAlias = frozenset[int]
Partials: TypeAlias = frozenset[tuple[int, Placement]]
"""Mesh axes, each with its Partial placement."""

NO_AXES: AxisSet = frozenset()
_ADDING = frozenset(
    {"add", "add_any", "sub", "reduce_sum", "cumsum", "reduce_window_sum", "scatter-add"}
    | {"dot_general", "conv_general_dilated", "ragged_dot_general"}
)
_CAST = "convert_element_type"


class Magnitude(NamedTuple):
    """Bounds on the absolute value of every element. By default, nothing is known."""

    least: float = 0
    most: float = math.inf


def magnitude_of(constant: object) -> Magnitude:
    """Return the bounds of a number or a NumPy array.

    >>> magnitude_of(np.array([0.5, -3]))
    Magnitude(least=0.5, most=3.0)
    """
    array = np.asarray(constant)
    sizes = np.abs(array if array.dtype.kind in "fc" else array.astype(float))
    if not sizes.size or np.isnan(sizes).any():
        return Magnitude()
    return Magnitude(float(sizes.min()), float(sizes.max()))


class Magnitudes:
    """The bounds of each value in a graph and in its bodies."""

    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, Magnitude] = {}
        for op in graph.all_ops():
            if found := self._after(op):
                self._known[op.outputs[0]] = found

    def __getitem__(self, value: Value) -> Magnitude:
        if value in self._known:
            return self._known[value]
        if isinstance(value.constant, np.ndarray) and not value.is_opaque:
            return self._known.setdefault(value, magnitude_of(value.constant))
        return Magnitude(0, 1) if value.dtype == np.bool_ else Magnitude()

    def _after(self, op: Op) -> Magnitude | None:
        if not op.inputs or op.inputs[0].is_opaque or any(v.is_opaque for v in op.outputs):
            return None
        if op.name in _SAME_ELEMENTS or (op.name == "neg" and op.inputs[0].dtype.kind != "u"):
            return self[op.inputs[0]]
        if op.name == "convert_element_type":
            least, most = self[op.inputs[0]]
            # An integer may wrap around, and a real number lacks the imaginary part.
            is_kept = op.inputs[0].dtype.kind != "c" and op.outputs[0].dtype.kind not in "biu"
            return Magnitude(least, most) if is_kept else None
        if op.name == "clamp":
            return Magnitude(most=max(self[op.inputs[0]].most, self[op.inputs[2]].most))
        floor = op.inputs[-1].constant
        if op.name == "max" and isinstance(floor, np.ndarray) and np.all(floor > 0):
            return Magnitude(least=self[op.inputs[1]].least)
        if op.name == "sqrt":
            return Magnitude(*map(math.sqrt, self[op.inputs[0]]))
        if op.name == "div" and self[op.inputs[1]].least:
            return Magnitude(most=self[op.inputs[0]].most / self[op.inputs[1]].least)
        return None


class PartialGuard:
    """Knows which ops of one program let terms pass, and where their sums are needed."""

    def __init__(self, graph: Graph, mesh: ProcessMesh) -> None:
        self._graph, self._every_axis = graph, frozenset(range(mesh.ndim))
        self._ops = [*graph.all_ops()]
        self._pins = [op for op in self._ops if op.primitive is pin_p]
        self._rule_for = functools.cache(rule_for)
        self.rule_of = functools.cache(self._guarded_rule)

    def needed_axes(self, value: Value) -> AxisSet:
        """Return the axes along which a sum of a value's terms is needed in the end."""
        return self._needed.get(value, NO_AXES)

    def pin_after(self, op: Op, operand: Value) -> Op | None:
        """Return the pin that asks for an operand's sum, if it must be taken before `op`.

        That is so if the operand is only scaled or cast on its way to the pin, and goes nowhere
        else. Any other sum is one in the middle of the function, which nobody has asked for.
        """
        is_stopped = not _passed_on(op, self.rule_of(op), operand)
        return self._sole_pins.get(operand) if is_stopped else None

    def callers_terms(self, arguments: Sequence[TensorSpec]) -> dict[Value, Partials]:
        """Return the values that are reached by the terms of a Partial argument or pin."""
        starts = [
            *zip(self._graph.inputs, (spec.placements for spec in arguments), strict=True),
            *((op.outputs[0], placements_of(op.params["target"])) for op in self._pins),
        ]
        waiting = [(v, found) for v, placements in starts if (found := _partials(placements))]
        readers = _grouped(self._flows if waiting else ())
        return _spread(waiting, readers)

    def _guarded_rule(self, op: Op) -> Rule:
        rule = self._rule_for(op)
        safe = tuple(group for group in rule.linear if self._is_safe(op, rule, group))
        return rule if safe == rule.linear else attrs.evolve(rule, linear=safe)

    def _is_safe(self, op: Op, rule: Rule, group: Sequence[int]) -> bool:
        terms = op.inputs[group[0]]
        # Integers wrap around, which gives the same sum in any order.
        if not terms.is_inexact:
            return True
        if op.name in _ADDING and has_narrow_range(terms.dtype):
            return False
        factors = [value for number, value in enumerate(op.inputs) if number not in group]
        if rule.scaling is Scaling.PRODUCT:
            return all(self._magnitudes[value].most <= 1 for value in factors)
        if rule.scaling is Scaling.QUOTIENT:
            return all(self._magnitudes[value].least >= 1 for value in factors)
        return rule.scaling is None or not any(is_inexact(value.dtype) for value in factors)

    @functools.cached_property
    def _magnitudes(self) -> Magnitudes:
        return Magnitudes(self._graph)

    @functools.cached_property
    def _flows(self) -> list[tuple[Value, Value]]:
        return [pair for op in self._ops for pair in _flows(op, self.rule_of(op))]

    @functools.cached_property
    def _needed(self) -> dict[Value, AxisSet]:
        needs = [(value, self._every_axis) for value in self._graph.outputs]
        for op in self._ops:
            if op.primitive is pin_p:
                needs.append((op.inputs[0], reduced_axes(op, self._every_axis)))
            elif not op.bodies:
                stopped = (v for v in op.inputs if not _passed_on(op, self.rule_of(op), v))
                needs += [(value, self._every_axis) for value in stopped]
        return _spread(needs, _grouped((after, before) for before, after in self._flows))

    @functools.cached_property
    def _sole_pins(self) -> dict[Value, Op]:
        """The values whose only use is to be scaled, cast, added or rearranged, and then pinned."""
        graphs = [self._graph, *(body for op in self._ops for body in op.bodies)]
        uses = collections.Counter(value for op in self._ops for value in set(op.inputs))
        uses.update(value for graph in graphs for value in set(graph.outputs))
        # A scalar result is always reduced, as if it were pinned.
        scalar = Op(pin_p, {"is_result": True, "target": ()}, (), (), new_source_info())
        found = {value: scalar for value in self._graph.outputs if not value.ndim}
        for op in reversed(self._ops):
            if op.primitive is pin_p:
                found[op.inputs[0]] = op
            elif len(op.outputs) == 1 and (result := op.outputs[0]) in found and uses[result] == 1:
                rule = self._rule_for(op)
                if not rule.reduced(len(op.inputs)):
                    linear = (v for v in op.inputs if op.name == _CAST or _passed_on(op, rule, v))
                    found.update(dict.fromkeys(linear, found[result]))
        return {value: pin for value, pin in found.items() if uses[value] == 1}


def reduced_axes(pin: Op, axes: Iterable[int]) -> AxisSet:
    """Return those of some mesh axes along which a pin asks for no Partial."""
    return frozenset(axes) - {axis for axis, _ in _partials(placements_of(pin.params["target"]))}


def _partials(placements: Sequence[Placement]) -> Partials:
    return frozenset((axis, p) for axis, p in enumerate(placements) if p.is_partial())


def _grouped(pairs: Iterable[tuple[Value, Value]]) -> dict[Value, list[Value]]:
    groups = collections.defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _spread(
    marks: Iterable[tuple[Value, frozenset]], neighbours: dict[Value, list[Value]]
) -> dict[Value, frozenset]:
    """Return the marks of every value, once each has been handed on to all that it can reach."""
    found, waiting = dict[Value, frozenset](), [*marks]
    while waiting:
        value, new = waiting.pop()
        if not new <= (known := found.get(value, frozenset())):
            found[value] = known | new
            waiting += [(other, new) for other in neighbours.get(value, ())]
    return found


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
