"""A stack of layers as a part for each stage, and every op on it as an op on each part.

A scan over the stack becomes a chain of scans. The stack's gradient and the optimizer's state are
cut alike, since their first dims run together with its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import jax.numpy as jnp
from jax import lax

from reshard.ir.building import NOWHERE, cloned_body, emit, renamed
from reshard.ir.graph import BARRIER, CARRIED, Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.ir.microbatches import is_microbatch_loop
from reshard.partitioner.problem.dims import AlignedDims
from reshard.partitioner.problem.nodes import Node, Role
from reshard.pipelines.stages import Layers
from reshard.rules import arithmetic, shapes
from reshard.rules.factors import Same
from reshard.rules.registry import rule_for
from reshard.rules.rule import Rule, aligned, einsum

_BY_PARTS = frozenset(
    {*arithmetic.RULES, *shapes.RULES, pin_p.name, "device_put", "dynamic_slice"}
) - {
    "iota",
    "tile",
    *arithmetic.EXTREMES,
}
"""The ops whose results do not depend on where in a dim an element lies."""
_LENGTHS = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}
"""The parameters that repeat the length of a result's dims."""
_COMBINED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["dot_general", "reduce_sum"], lax.add),
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
}
_MUCH = 1 << 18
"""So many elements are worth a warning, if an op needs them all on one stage."""


class Split(NamedTuple):
    """A dim, and the runs of layers that it is cut into."""

    dim: int
    layers: tuple[Layers, ...]


def _rule(op: Op) -> Rule:
    if op.name not in _BY_PARTS:
        return Rule()
    rule = Rule(aligned(op)) if op.primitive is pin_p or op.keeps_layouts else rule_for(op)
    kept = (
        f for f in rule.factors if op.name in _COMBINED or f not in rule.reduced(len(op.inputs))
    )
    return Rule(tuple(kept))


def layer_dims(graph: Graph) -> AlignedDims:
    """Return the dims that run together in a graph and in its loop over microbatches."""

    def alike(values: Sequence[Value], ndim: int) -> Node:
        return Node(Role.LINK, (*values,), (), Rule(einsum(*[range(ndim)] * len(values))))

    def nodes(ops: Sequence[Op]) -> Iterator[Node]:
        for op in ops:
            if is_microbatch_loop(op):
                (body,) = op.bodies
                sides = zip(op.inputs, body.inputs, body.outputs, op.outputs, strict=False)
                yield from (alike(values, values[0].ndim) for values in sides)
                yield from nodes(body.ops)
            elif op.name == "scan" and op.bodies:
                yield alike([*op.inputs[op.carried :], *op.outputs[op.carried :]], 1)
            elif op.name == BARRIER:
                yield from (
                    alike(two, two[0].ndim) for two in zip(op.inputs, op.outputs, strict=True)
                )
            else:
                yield Node(Role.OP, op.inputs, op.outputs, _rule(op))

    return AlignedDims(nodes(graph.ops), Same)


class StackSplitter:
    """Rewrites the ops of a graph one by one.

    Args:
        stacks: The arguments and results that are cut, with their layers.

    Attributes:
        ops: The new ops.
        gathered: The ops that need a large stack in one piece.
    """

    def __init__(self, graph: Graph, stacks: Sequence[tuple[Value, tuple[Layers, ...]]]) -> None:
        self._dims = layer_dims(graph)
        self._layers = {self._dims.root((value, 0)): layers for value, layers in stacks[::-1]}
        self.ops: list[Op] = []
        self.gathered: list[Op] = []
        self._parts: dict[tuple[Value, Split], list[Value]] = {}
        self._made_as: dict[Value, Split] = {}
        self._wholes: dict[Value, Value] = {}
        self._near = NOWHERE

    def add_argument(
        self, value: Value, layers: tuple[Layers, ...], blocks: Sequence[Value]
    ) -> None:
        """Take a stack as a block on each stage, with that stage's layers one after another."""
        offsets, parts = [0] * len(blocks), []
        for start, stop, stage in layers:
            parts.append(
                self._rows(blocks[stage], 0, offsets[stage], offsets[stage] + stop - start)
            )
            offsets[stage] += stop - start
        self._remember(value, Split(0, layers), parts)

    def block(self, value: Value, layers: tuple[Layers, ...], stage: int, length: int) -> Value:
        """Return a stage's layers of a result one after another, padded to a length."""
        pairs = zip(layers, self.parts(value, Split(0, layers)), strict=True)
        own = [part for run, part in pairs if run.stage == stage]
        if missing := length - sum(part.shape[0] for part in own):
            own.append(self._emit(lambda: jnp.zeros((missing, *value.shape[1:]), value.dtype)))
        return self._joined(own, 0)

    def whole(self, value: Value) -> Value:
        if (split := self._made_as.get(value)) and value not in self._wholes:
            parts = self._parts[value, split]
            self._wholes[value] = self._joined(parts, split.dim)
            if parts[1:] and value.size >= _MUCH and self._near is not NOWHERE:
                self.gathered.append(self._near)
        return self._wholes.get(value, value)

    def parts(self, value: Value, split: Split) -> list[Value]:
        if (value, split) not in self._parts:
            runs = ((start, stop) for start, stop, _ in split.layers)
            self._parts[value, split] = [self._slice(value, split.dim, *run) for run in runs]
        return self._parts[value, split]

    def add_all(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self._near = op
            if not self._layers or not self._add_by_parts(op):
                self.ops.append(
                    renamed(op, {v: self.whole(v) for v in op.reads if v in self._made_as})
                )
        self._near = NOWHERE

    def _add_by_parts(self, op: Op) -> bool:
        if is_microbatch_loop(op):
            return self._add_loop(op)
        if op.name == "scan" and op.bodies:
            return self._add_scans(op)
        if op.name == BARRIER:
            return self._add_past_barrier(op)
        tensors = (*op.inputs, *op.outputs)
        cuts = [(n, split) for n, value in enumerate(tensors) if (split := self._split(value))]
        if not cuts or op.name not in _BY_PARTS:
            return False
        number, split = cuts[0]
        for factor in _rule(op).factors:
            if isinstance(factor, Same) and (number, split.dim) in factor.slots:
                return self._add_alike(op, dict(factor.slots), split.layers)
        if op.name == "reshape" and (number, split.dim) == (0, 0):
            return self._add_reshaped(op, split)
        if number < len(op.inputs) and self._add_selection(op, split):
            return True
        joined = self._split(op.outputs[0])
        return bool(joined and self._add_assembly(op, joined))

    def _split(self, value: Value) -> Split | None:
        """Return how a value is cut, or is to be."""
        if (known := self._made_as.get(value)) or value.is_opaque:
            return known
        found = (
            Split(d, self._layers.get(self._dims.root((value, d)), ())) for d in range(value.ndim)
        )
        return next((split for split in found if split.layers), None)

    def _add_alike(self, op: Op, dims: Mapping[int, int], layers: tuple[Layers, ...]) -> bool:
        """Run an op on each part. `dims` has the dim that is cut, by the number of the tensor."""
        count = len(op.inputs)
        operands = [
            self.parts(v, Split(dims[n], layers)) if n in dims else [self.whole(v)] * len(layers)
            for n, v in enumerate(op.inputs)
        ]
        made = []
        for number, (start, stop, _) in enumerate(layers):
            results = tuple(
                _part(v, dims.get(n), stop - start) for n, v in enumerate(op.outputs, count)
            )
            params = dict(op.params)
            if name := _LENGTHS.get(op.name):
                lengths = enumerate(params[name])
                params[name] = tuple(stop - start if d == dims[count] else n for d, n in lengths)
            inputs = tuple(parts[number] for parts in operands)
            self.ops.append(attrs.evolve(op, params=params, inputs=inputs, outputs=results))
            made.append(results)
        for n, (value, *parts) in enumerate(zip(op.outputs, *made, strict=True), count):
            if n in dims:
                self._remember(value, Split(dims[n], layers), parts)
            else:
                combine = functools.partial(self._emit, _COMBINED[op.name])
                self._define(value, functools.reduce(combine, parts))
        return True

    def _add_reshaped(self, op: Op, split: Split) -> bool:
        """Reshape each part, if the parts begin where rows of the result do."""
        (old,), (new,) = op.inputs, op.outputs
        if op.params["dimensions"] or not (new.ndim and new.size):
            return False
        before, after = old.shape[0], new.shape[0]
        if any(run.stop * after % before for run in split.layers):
            return False
        layers = tuple(
            Layers(a * after // before, b * after // before, stage) for a, b, stage in split.layers
        )
        shape = (-1, *new.shape[1:])
        parts = [self._emit(lambda x: x.reshape(shape), part) for part in self.parts(old, split)]
        self._remember(new, Split(0, layers), parts)
        return True

    def _add_selection(self, op: Op, split: Split) -> bool:
        """Take some layers of a stack, as an unrolled model does, from the parts that have them."""
        dim, stack = split.dim, op.inputs[0]
        if op.name in ("split", "unstack") and op.params["axis"] == dim:
            lengths = [v.shape[dim] if op.name == "split" else 1 for v in op.outputs]
            ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
            for value, (start, stop) in zip(op.outputs, ends, strict=True):
                self._define_rows(value, stack, split, start, stop, lambda x: x)
            return True
        if op.name == "slice" and {*(op.params["strides"] or [1])} == {1}:
            starts = [*op.params["start_indices"]]
        elif op.name == "dynamic_slice" and all(v.constant is not None for v in op.inputs[1:]):
            pairs = zip(op.inputs[1:], stack.shape, op.outputs[0].shape, strict=True)
            starts = [min(max(int(v.constant), 0), whole - n) for v, whole, n in pairs]
        else:
            return False
        runs = [slice(a, a + n) for a, n in zip(starts, op.outputs[0].shape, strict=True)]
        rows, runs[dim] = runs[dim], slice(None)
        self._define_rows(op.outputs[0], stack, split, rows.start, rows.stop, lambda x: x[*runs])
        return True

    def _define_rows(
        self,
        value: Value,
        stack: Value,
        split: Split,
        start: int,
        stop: int,
        then: Callable[..., Any],
    ) -> None:
        runs = [
            Layers(max(a, start), min(b, stop), s)
            for a, b, s in split.layers
            if a < stop and start < b
        ]
        parts = [self._emit(then, self._slice(stack, split.dim, a, b)) for a, b, _ in runs]
        if len(parts) > 1:
            layers = tuple(Layers(a - start, b - start, stage) for a, b, stage in runs)
            self._layers.setdefault(self._dims.root((value, split.dim)), layers)
            self._remember(value, Split(split.dim, layers), parts)
        else:
            code = functools.partial(jnp.reshape, shape=value.shape)
            self._define(
                value, self._emit(code, parts[0]) if parts else self._slice(stack, split.dim, 0, 0)
            )

    def _add_assembly(self, op: Op, split: Split) -> bool:
        """Put layers together part by part, as the gradient of an unrolled model does."""
        dim, (value,) = split.dim, op.outputs[:1]
        if op.name == "pad":
            config = [*op.params["padding_config"]]
            (low, high, between), config[dim] = config[dim], (0, 0, 0)
            if min(low, high) < 0 or between or any(map(any, config)):
                return False
            pieces, starts = op.inputs[:1], [low]
        elif (op.name, dim) in (
            ("concatenate", op.params.get("dimension")),
            ("stack", op.params.get("axis")),
        ):
            widen = functools.partial(jnp.expand_dims, axis=dim)
            pieces = tuple(
                v if v.ndim == value.ndim else self._emit(widen, self.whole(v)) for v in op.inputs
            )
            starts = [*itertools.accumulate((v.shape[dim] for v in pieces), initial=0)]
        else:
            return False
        parts = []
        for start, stop, _ in split.layers:
            spans = [
                (v, max(start - at, 0), min(stop - at, v.shape[dim]))
                for v, at in zip(pieces, starts, strict=False)
            ]
            own = [self._slice(v, dim, a, b) for v, a, b in spans if a < b]
            if op.name == "pad" and not own:
                shape = _part(value, dim, stop - start).shape
                own = [self._emit(functools.partial(jnp.full, shape), op.inputs[1])]
            elif op.name == "pad":
                before = max(low - start, 0)
                config[dim] = before, stop - start - before - own[0].shape[dim], 0
                own = [
                    self._emit(
                        functools.partial(lax.pad, padding_config=[*config]), own[0], op.inputs[1]
                    )
                ]
            parts.append(self._joined(own, dim))
        self._remember(value, split, parts)
        return True

    def _add_scans(self, op: Op) -> bool:
        count, found = (
            op.carried,
            map(self._split, (*op.inputs[op.carried :], *op.outputs[op.carried :])),
        )
        if (split := next((one for one in found if one and not one.dim), None)) is None:
            return False
        stacks = [self.parts(value, split) for value in op.inputs[count:]]
        carry, made = tuple(map(self.whole, op.inputs[:count])), {}
        wholes = {value: self.whole(value) for value in op.bodies[0].free}
        for number in range(len(split.layers))[:: -1 if op.params["reverse"] else 1]:
            turns = split.layers[number].stop - split.layers[number].start
            made[number] = [_part(value, 0, turns) for value in op.outputs[count:]]
            inputs = (*carry, *(parts[number] for parts in stacks))
            carry = tuple(map(attrs.evolve, op.outputs[:count]))
            self.ops.append(
                attrs.evolve(
                    op,
                    params=op.params | {"length": turns},
                    inputs=inputs,
                    outputs=(*carry, *made[number]),
                    bodies=(cloned_body(op.bodies[0], dict(wholes)),),
                )
            )
        for value, last in zip(op.outputs, carry, strict=False):
            self._define(value, last)
        for n, value in enumerate(op.outputs[count:]):
            self._remember(value, split, [made[number][n] for number in sorted(made)])
        return True

    def _add_past_barrier(self, op: Op) -> bool:
        """Stacks go around a barrier, which would hold the parts of all stages in one place."""
        pairs = [*zip(op.inputs, op.outputs, strict=True)]
        for old, new in pairs:
            if split := self._made_as.get(old):
                self._remember(new, split, self._parts[old, split])
        if rest := [pair for pair in pairs if pair[0] not in self._made_as]:
            self.ops.append(
                attrs.evolve(
                    op, inputs=tuple(a for a, _ in rest), outputs=tuple(b for _, b in rest)
                )
            )
        return True

    def _add_loop(self, op: Op) -> bool:
        (body,), count = op.bodies, op.carried
        splits = [*map(self._split, op.outputs[:count])]

        def taken(values: Sequence[Value]) -> Iterator[Value]:
            for value, split in zip(values, splits, strict=False):
                yield from self.parts(value, split) if split else [self.whole(value)]

        def given(values: Sequence[Value]) -> Iterator[Value]:
            for value, split in zip(values, splits, strict=False):
                if split:
                    parts = [_part(value, split.dim, b - a) for a, b, _ in split.layers]
                    self._remember(value, split, parts)
                yield from parts if split else [value]

        inputs = (*taken(op.inputs), *map(self.whole, op.inputs[count:]))
        outside, self.ops = (self.ops, dict(self._parts), dict(self._wholes)), []
        starts = (*given(body.inputs), *body.inputs[count:])
        self.add_all(body.ops)
        ends = (*taken(body.outputs),)
        turn = Graph(starts, (*self.ops,), ends)
        self.ops, self._parts, self._wholes = outside
        params, outputs = op.params | {CARRIED: len(ends)}, (*given(op.outputs),)
        self.ops.append(
            attrs.evolve(op, params=params, inputs=inputs, outputs=outputs, bodies=(turn,))
        )
        return True

    def _slice(self, value: Value, dim: int, start: int, stop: int) -> Value:
        split = self._made_as.get(value)
        if split is None or split.dim != dim or start == stop:
            return self._rows(self.whole(value), dim, start, stop)
        pairs = zip(split.layers, self._parts[value, split], strict=True)
        spans = [(part, max(start - a, 0), min(stop, b) - a) for (a, b, _), part in pairs]
        return self._joined([self._rows(part, dim, a, b) for part, a, b in spans if a < b], dim)

    def _rows(self, value: Value, dim: int, start: int, stop: int) -> Value:
        if stop - start == value.shape[dim]:
            return value
        return self._emit(lambda x: lax.slice_in_dim(x, start, stop, axis=dim), value)

    def _joined(self, parts: Sequence[Value], dim: int) -> Value:
        return self._emit(lambda *xs: lax.concatenate(xs, dim), *parts) if parts[1:] else parts[0]

    def _emit(self, code: Callable[..., Any], *operands: Value) -> Value:
        return emit(self.ops, self._near, code, *operands)

    def _define(self, value: Value, source: Value) -> None:
        self.ops.append(Op(lax.copy_p, {}, (source,), (value,), self._near.source_info))

    def _remember(self, value: Value, split: Split, parts: Sequence[Value]) -> None:
        self._made_as[value], self._parts[value, split] = split, [*parts]


def _part(value: Value, dim: int | None, length: int) -> Value:
    return attrs.evolve(
        value, shape=tuple(length if d == dim else n for d, n in enumerate(value.shape))
    )
