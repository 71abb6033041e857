"""Each result of a transform as an expression of its own, over the sources that it reads.

A pick is one index of a dim, such as a layer of a stack. Picks are pushed down to the sources, so
`(stack * 2)[3]` becomes `stack[3] * 2`. All layers then differ only in what they read.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.source_info_util import new_source_info

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.ir.slices import SLICES, slice_ranges
from reshard.layout import dtypes
from reshard.rules import registry
from reshard.rules.slicing import operand_dims, resized
from reshard.utils.recursion import Recursion, without_stack

Picks: TypeAlias = tuple[tuple[int, int], ...]
"""Dims in rising order, each with the one index that is kept of it."""

_LOOKUPS = {"gather": (16, 32), "dynamic_slice": (8, 16, 32, 64)}
"""The ops that read at computed indices, each with the widths of float that it reads as bits."""


@attrs.define(eq=False)
class Expression:
    """A value. Equal expressions are one object.

    Attributes:
        form: What makes it, whatever its operands: equal for the same op in two layers.
        op: One op of that form, if it is made by one, of which this is result number `output`.
        source: If it is read from a source, the number of that, with `picks` taken of it.
    """

    number: int
    value: Value
    form: Hashable
    operands: tuple[Expression, ...] = ()
    op: Op | None = None
    output: int = 0
    source: int | None = None
    picks: Picks = ()


class ExpressionBuilder:
    """Builds the nodes of a graph. `firsts` gives each input the first that is the same array."""

    def __init__(self, graph: Graph, firsts: Sequence[int]) -> None:
        self._sources = dict(zip(graph.inputs, firsts, strict=True))
        self._makers = {value: op for op in graph.ops for value in op.outputs}
        self._by_value: dict[tuple[Value, Picks], Expression] = {}
        self._by_content: dict[Hashable, Expression] = {}
        self._forms: dict[Hashable, int] = {}
        self._rule = functools.cache(registry.rule_for)

    def of(self, value: Value) -> Expression:
        return without_stack(self._of(value, ()))

    def _of(self, value: Value, picks: Picks) -> Recursion[Expression]:
        if (node := self._by_value.get((value, picks))) is not None:
            return node
        op = self._makers.get(value)
        if value in self._sources:
            form = "source", picked_dims(picks)
            node = self._node(_picked(value, picks), form, source=self._sources[value], picks=picks)
        elif op is None:
            node = self._constant(value, picks)
        elif op.primitive is pin_p:
            node = yield self._of(op.inputs[0], picks)
        elif op.name in SLICES:
            node = yield from self._part(op, value, picks)
        elif not picks:
            node = yield from self._applied(op, value, (), [()] * len(op.inputs))
        elif (passed := self._passed(op, picks)) is not None:
            node = yield from self._applied(op, value, picks, passed)
        else:
            node = self._sliced((yield self._of(value, ())), _bounds(value.shape, picks), op)
        self._by_value[value, picks] = node
        return node

    def _node(
        self,
        value: Value,
        form: Hashable,
        operands: tuple[Expression, ...] = (),
        op: Op | None = None,
        output: int = 0,
        source: int | None = None,
        picks: Picks = (),
    ) -> Expression:
        number = self._forms.setdefault((form, value.shape, value.dtype), len(self._forms))
        key = number, operands, source, picks
        if (node := self._by_content.get(key)) is None:
            node = self._by_content[key] = Expression(
                len(self._by_content), value, number, operands, op, output, source, picks
            )
        return node

    def _constant(self, value: Value, picks: Picks) -> Expression:
        if value.is_opaque:
            whole = self._node(value, id(value.constant))
            return self._sliced(whole, _bounds(value.shape, picks), None) if picks else whole
        data = np.asarray(value.constant)[tuple(slice(*b) for b in _bounds(value.shape, picks))]
        return self._node(Value(data.shape, value.dtype, np.asarray(data)), data.tobytes())

    def _passed(self, op: Op, picks: Picks) -> list[Picks] | None:
        """Return the picks of each operand that give these of the result, if an op allows that."""
        found: list[list[tuple[int, int]]] = [[] for _ in op.inputs]
        for dim, index in picks:
            if (dims := operand_dims(op, self._rule(op), dim)) is None:
                return None
            for pairs, its_dim in zip(found, dims, strict=True):
                pairs += [] if its_dim is None else [(its_dim, index)]
        return [tuple(sorted(pairs)) for pairs in found]

    def _applied(
        self, op: Op, value: Value, picks: Picks, passed: Sequence[Picks]
    ) -> Recursion[Expression]:
        operands = []
        for operand, its_picks in zip(op.inputs, passed, strict=True):
            operands.append((yield self._of(operand, its_picks)))
        output, value = op.outputs.index(value), _picked(value, picks)
        op = resized(op, value) if picks else op
        is_float = jnp.issubdtype(value.dtype, jnp.floating)
        if is_float and op.name in _LOOKUPS and dtypes.bits(value.dtype) in _LOOKUPS[op.name]:
            return self._gathered_as_bits(op, *operands)
        return self._result(op, tuple(operands), output)

    def _result(self, op: Op, operands: tuple[Expression, ...], output: int = 0) -> Expression:
        form = op.primitive, tuple(op.params.items()), output
        return self._node(op.outputs[output], form, operands, op=op, output=output)

    def _gathered_as_bits(self, op: Op, table: Expression, *indices: Expression) -> Expression:
        """Rows of a cut table are gathered by a sum with zeros, which would turn -0.0 into 0.0."""
        (result,), fill = op.outputs, op.params.get("fill_value")
        bits = np.dtype(f"uint{8 * result.dtype.itemsize}")

        def cast(node: Expression, dtype: Any) -> Expression:
            made = (Value(node.value.shape, dtype),)
            bitcast = Op(lax.bitcast_convert_type_p, {"new_dtype": dtype}, (), made, op.source_info)
            return self._result(bitcast, (node,))

        filled = (
            {} if fill is None else {"fill_value": np.array(fill, result.dtype).view(bits).item()}
        )
        gather = attrs.evolve(op, params=op.params | filled, outputs=(Value(result.shape, bits),))
        return cast(self._result(gather, (cast(table, bits), *indices)), result.dtype)

    def _part(self, op: Op, value: Value, picks: Picks) -> Recursion[Expression]:
        """Return one result of a slice, a split or an unstack, with all that it can as picks."""
        whole, ranges = op.inputs[0], slice_ranges(op, op.outputs.index(value))
        bounds = [(kept.start, kept.stop, kept.step) for kept in ranges]
        if op.name == "unstack":
            picks = tuple((dim + (dim >= op.params["axis"]), index) for dim, index in picks)
        for dim, index in picks:
            start = bounds[dim][0] + index * bounds[dim][2]
            bounds[dim] = start, start + 1, 1
        ones = [d for d, bound in enumerate(bounds) if len(range(*bound)) == 1 < whole.shape[d]]
        node = yield self._of(whole, tuple((dim, bounds[dim][0]) for dim in ones))
        node = self._sliced(node, [(0, 1, 1) if d in ones else b for d, b in enumerate(bounds)], op)
        if op.name != "unstack":
            return node
        axis, shape = op.params["axis"], node.value.shape
        result = Value(shape[:axis] + shape[axis + 1 :], value.dtype)
        return self._result(
            Op(lax.squeeze_p, {"dimensions": (axis,)}, (), (result,), op.source_info), (node,)
        )

    def _sliced(
        self, node: Expression, bounds: Sequence[tuple[int, int, int]], near: Op | None
    ) -> Expression:
        shape = tuple(len(range(*bound)) for bound in bounds)
        if shape == node.value.shape:
            return node
        starts, stops, strides = zip(*bounds, strict=True)
        params = {"start_indices": starts, "limit_indices": stops, "strides": strides}
        source_info = near.source_info if near else new_source_info()
        result = Value(shape, node.value.dtype)
        return self._result(Op(lax.slice_p, params, (), (result,), source_info), (node,))


def expressions_of(graph: Graph, firsts: Sequence[int]) -> list[Expression]:
    """Return the expression of each output. `firsts` says which inputs are one array."""
    return [*map(ExpressionBuilder(graph, firsts).of, graph.outputs)]


def picked_dims(picks: Picks) -> tuple[int, ...]:
    return tuple([dim for dim, _ in picks])


def _picked(value: Value, picks: Picks) -> Value:
    if not picks:
        return value
    return Value(tuple(len(range(*bound)) for bound in _bounds(value.shape, picks)), value.dtype)


def _bounds(shape: Sequence[int], picks: Picks) -> list[tuple[int, int, int]]:
    """Return the start, the stop and the step of each dim."""
    bounds = [(0, length, 1) for length in shape]
    for dim, index in picks:
        bounds[dim] = index, index + 1, 1
    return bounds


class Template(NamedTuple):
    """An expression without the names of what it reads. Equal layers have equal keys."""

    key: tuple[Hashable, ...]
    nodes: tuple[Expression, ...]
    """Those of one such expression, each after its operands."""
    inputs: tuple[Expression, ...]

    def graph(self) -> Graph:
        values = {node: attrs.evolve(node.value) for node in self.nodes}
        ops, given = [], set(self.inputs)
        for node in self.nodes:
            if node.op and node not in given:
                outputs = [attrs.evolve(value) for value in node.op.outputs]
                outputs[node.output] = values[node]
                operands = tuple(values[operand] for operand in node.operands)
                ops.append(attrs.evolve(node.op, inputs=operands, outputs=tuple(outputs)))
        inputs = tuple(values[node] for node in self.inputs)
        return Graph(inputs, tuple(ops), (values[self.nodes[-1]],))


def template_of(root: Expression, given: Mapping[Expression, object]) -> Template:
    """Return the template of an expression. Its inputs are sources, and the nodes in `given`."""
    numbers: dict[Expression, int] = {}
    key: list[Hashable] = []
    inputs: list[Expression] = []
    without_stack(_visit(root, given, numbers, key, inputs))
    return Template(tuple(key), tuple(numbers), tuple(inputs))


def _visit(
    node: Expression,
    given: Mapping[Expression, object],
    numbers: dict[Expression, int],
    key: list[Hashable],
    inputs: list[Expression],
) -> Recursion[None]:
    """As a closure this would be a cycle, which keeps all that it sees until a collection."""
    if node in given or node.source is not None:
        inputs.append(node)
        key.append((node.value.shape, node.value.dtype) if node in given else node.form)
    else:
        for operand in node.operands:
            if operand not in numbers:
                yield _visit(operand, given, numbers, key, inputs)
        key.append((node.form, *map(numbers.get, node.operands)))
    numbers[node] = len(numbers)
