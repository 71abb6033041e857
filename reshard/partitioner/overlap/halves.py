"""The rows of a batch in two halves, so that one computes while the other communicates.

Under tensor parallelism every matmul waits for the collective before it. But rows do not depend on
each other. A rule says which dims of an op run together, so halving a block is one more cut. Each
device halves its own block, and the moves follow from the halves as they did from the wholes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from jax import Array, lax

from reshard.ir.dead_code import live_steps
from reshard.ir.graph import Op, Value
from reshard.ir.markers import pin_p
from reshard.layout.dtypes import is_narrow_float
from reshard.layout.spec import TensorSpec
from reshard.partitioner.overlap.rewriting import on_blocks, on_copies, rebuilt
from reshard.partitioner.problem.dims import AlignedDims, ValueDim, running_together
from reshard.partitioner.problem.nodes import Node, Role
from reshard.partitioner.problem.work import is_reduction
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, Copy
from reshard.rules import arithmetic, shapes
from reshard.rules.factors import Regrouped, Same, chains_of, plainly
from reshard.rules.registry import rule_for
from reshard.rules.rule import Rule, aligned, einsum
from reshard.utils.caches import cached

_HALVED = frozenset({*arithmetic.RULES, *shapes.RULES, pin_p.name}) - {
    "iota",
    "tile",
    *arithmetic.EXTREMES,
}
"""The ops whose results do not depend on where in a block an element lies."""
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}
"""The parameters that repeat the length of a result's dims."""
_BYTES_OF_A_SUM = 16
"""For each element, two float32 terms are written and read."""


def can_be_halved(dim: int, *specs: TensorSpec) -> bool:
    """Whether the halves of blocks in these layouts hold the same rows."""
    chain, cut = chains_of(specs[0])[dim], specs[0].geometry.cuts[dim]
    is_even = chain == plainly(chain) and not cut.is_padded and cut.block and cut.block % 2 == 0
    return bool(is_even) and all(chains_of(spec)[dim] == chain for spec in specs)


def in_halves(schedule: Schedule, rows: ValueDim, count: int) -> Schedule:
    """Return a schedule with its first `count` ops halved along a dim and all that run with it."""
    dims, halver = _Rows(schedule.computes, rows), _Halver(schedule)
    for number, compute in enumerate(schedule.computes):
        halver.add(compute, dims.of_op(compute) if number < count else {})
    outputs = [*map(halver.whole, schedule.outputs)]
    computes = live_steps(halver.computes, [v for v, _ in outputs], _with_free_values)
    return rebuilt(schedule, computes, halver.origins, outputs=outputs)


def _with_free_values(compute: Compute) -> Op:
    return attrs.evolve(compute.op, inputs=tuple(value for value, _ in compute.reads))


def _rule(compute: Compute) -> Rule:
    return Rule(aligned(compute.op)) if compute.op.primitive is pin_p else compute.rule


class _Rows:
    """Which dim of each value holds the rows.

    Attention scores have two such dims. Their rows are those that the softmax does not reduce.
    """

    def __init__(self, computes: Sequence[Compute], seed: ValueDim) -> None:
        nodes = [Node(Role.OP, c.op.inputs, c.op.outputs, _rule(c), op=c.op) for c in computes]
        barriers = (c.op for c in computes if c.op.keeps_layouts)
        pairs = (pair for op in barriers for pair in zip(op.inputs, op.outputs, strict=True))
        nodes += [Node(Role.LINK, (a,), (b,), Rule(einsum(*[range(a.ndim)] * 2))) for a, b in pairs]
        self._all = AlignedDims(nodes)
        self._near = AlignedDims(n for n in nodes if not n.op or n.op.name != "dot_general")
        self._root = self._all.root(seed)
        reductions = (compute.op for compute in computes if is_reduction(compute.op))
        self._reduced = {
            self._near.root((op.inputs[0], dim)) for op in reductions for dim in op.params["axes"]
        }

    def of_value(self, value: Value) -> list[int]:
        dims = [dim for dim in range(value.ndim) if self._all.root((value, dim)) == self._root]
        return [d for d in dims if not dims[1:] or self._near.root((value, d)) not in self._reduced]

    def of_op(self, compute: Compute) -> dict[int, int]:
        """Return the dim to halve in each of an op's tensors, by its largest one with rows."""
        op, copies = compute.op, [*compute.operands, *compute.writes]
        with_rows = [(n, dims) for n, (v, _) in enumerate(copies) if (dims := self.of_value(v))]
        if op.name not in _HALVED or compute.rule.only or not with_rows:
            return {}
        if any(value.is_opaque or value.is_offloaded for value, _ in copies):
            return {}
        number, dims = max(with_rows, key=lambda pair: copies[pair[0]][0].size)
        for factor in _rule(compute).factors if len(dims) == 1 else ():
            slots = [*running_together(factor)]
            is_plain = all(copies[n][1].geometry.cuts[d].is_plain for n, d in factor.slots)
            if (number, dims[0]) in slots and isinstance(factor, Same | Regrouped) and is_plain:
                is_even = all(can_be_halved(dim, copies[n][1]) for n, dim in slots)
                is_kept = any(n >= len(op.inputs) for n, _ in slots)
                return dict(slots) if is_even and (is_kept or _can_add_halves(op)) else {}
        return {}


def _can_add_halves(op: Op) -> bool:
    """Whether a sum over the rows can be taken half by half, with no further rounding."""
    if op.name == "reduce_sum":
        return not is_narrow_float(op.outputs[0].dtype)
    is_usual = not isinstance(op.params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return op.name == "dot_general" and is_usual and op.outputs[0].is_inexact


class _Halver:
    """Collects the new ops. Halves and wholes are made from each other where an op needs that."""

    def __init__(self, schedule: Schedule) -> None:
        self.computes: list[Compute] = []
        self.origins: dict[Value, Value] = {}
        self._made = dict([*schedule.inputs, *(c for one in schedule.computes for c in one.writes)])
        self._halves: dict[tuple[Value, int, TensorSpec | None], list[Value]] = {}
        self._halved_along: dict[Value, int] = {}
        self._only_halves: set[Value] = set()
        self._wholes: dict[Copy, Copy] = {}
        self._near = schedule.computes[0].op

    def add(self, compute: Compute, dims: dict[int, int]) -> None:
        self._near, count = compute.op, len(compute.operands)
        is_sum = dims and max(dims) < count
        if is_sum and not self._is_cheaper_in_halves(compute, dims):
            dims = {}
        if not dims:
            for value, _ in compute.reads[count:]:  # A body reads these by their old names.
                self._join(value)
            reads = [*map(self.whole, compute.operands)]
            same = reads == compute.operands
            self.computes.append(compute if same else on_copies(compute, reads, compute.writes))
            return
        operands = [
            self._halves_of(copy, dims[n]) if n in dims else [self.whole(copy)] * 2
            for n, copy in enumerate(compute.operands)
        ]
        if is_sum:
            self._add_sum(compute, operands)
            return
        results = [self._new_halves(copy, dims[n]) for n, copy in enumerate(compute.writes, count)]
        for n, (value, _) in enumerate(compute.writes, count):
            self._remember(value, dims[n], results[n - count])
            self._only_halves.add(value)
        for half in range(2):
            new = on_copies(compute, *([c[half] for c in side] for side in (operands, results)))
            if name := _SHAPES.get(new.op.name):
                lengths = [*new.op.params[name]]
                lengths[dims[count]] //= 2
                new = _with_params(new, **{name: (*lengths,)})
            self.computes.append(new)

    def _is_cheaper_in_halves(self, compute: Compute, dims: dict[int, int]) -> bool:
        """Whether adding two results moves fewer bytes than joining the operands would."""
        pairs = ((compute.operands[number], dim) for number, dim in dims.items())
        halved = (
            s
            for (v, s), dim in pairs
            if self._halved_along.get(v) == dim and v in self._only_halves
        )
        result = math.prod(compute.writes[0][1].block_shape)
        return 2 * sum(spec.block_bytes for spec in halved) > _BYTES_OF_A_SUM * result

    def whole(self, copy: Copy) -> Copy:
        """Return a copy in one piece. If it has to be moved, its halves are."""
        (value, spec), dim = copy, self._halved_along.get(copy[0])
        made = self._made.get(value, spec)
        if dim is None or spec == made or not can_be_halved(dim, made, spec):
            self._join(value)
            return copy
        if copy not in self._wholes:
            self._wholes[copy] = self._new(value, spec)
            self._add_join(self._halves_of(copy, dim), dim, self._wholes[copy])
        return self._wholes[copy]

    def _join(self, value: Value) -> None:
        if value in self._only_halves:
            self._only_halves.remove(value)
            copy, dim = (value, self._made[value]), self._halved_along[value]
            self._add_join(self._halves_of(copy, dim), dim, copy)

    def _add_join(self, halves: Sequence[Copy], dim: int, joined: Copy) -> None:
        def code(*blocks: Array) -> Array:
            return lax.concatenate(blocks, dim)

        self.computes.append(on_blocks(lax.concatenate_p, code, halves, joined, self._near))

    def _halves_of(self, copy: Copy, dim: int) -> list[Copy]:
        """A whole is cut as it is made, unless the move to this layout changes the rows."""
        value, spec = copy
        made = self._made.get(value)
        is_as_made = made is not None and can_be_halved(dim, made, spec)
        is_as_made &= self._halved_along.get(value, dim) == dim
        key = value, dim, None if is_as_made else spec
        if key not in self._halves:
            source = (value, made) if made and is_as_made else self.whole(copy)
            halves, length = self._new_halves(source, dim), source[1].block_shape[dim] // 2
            for start, half in zip((0, length), halves, strict=True):
                code = functools.partial(
                    lax.slice_in_dim, start_index=start, limit_index=start + length, axis=dim
                )
                self.computes.append(on_blocks(lax.slice_p, code, [source], half, self._near))
            self._halves[key] = [half for half, _ in halves]
            if is_as_made:
                self._halved_along[value] = dim
        return [(half, _like(spec, half)) for half in self._halves[key]]

    def _add_sum(self, compute: Compute, operands: list[list[Copy]]) -> None:
        """Narrow floats are added as float32 and then rounded once, as in one matmul."""
        ((value, spec),) = compute.writes
        is_narrow = is_narrow_float(value.dtype)
        wide = Value(value.shape, np.dtype(np.float32)) if is_narrow else value
        *terms, total = ((attrs.evolve(wide), _like(spec, wide)) for _ in range(3))
        for half, term in enumerate(terms):
            new = on_copies(compute, [copies[half] for copies in operands], [term])
            self.computes.append(
                _with_params(new, preferred_element_type=wide.dtype) if is_narrow else new
            )
        rounded = functools.partial(lax.convert_element_type, new_dtype=value.dtype)
        self.computes += [
            on_blocks(lax.add_p, lax.add, terms, total, compute.op),
            on_blocks(lax.convert_element_type_p, rounded, [total], (value, spec), compute.op),
        ]

    def _remember(self, value: Value, dim: int, halves: Sequence[Copy]) -> None:
        self._halves[value, dim, None] = [half for half, _ in halves]
        self._halved_along[value] = dim

    def _new_halves(self, copy: Copy, dim: int) -> list[Copy]:
        value, spec = copy
        shape = tuple(n // 2 if d == dim else n for d, n in enumerate(value.shape))
        return [self._new(value, spec, shape=shape) for _ in range(2)]

    def _new(self, origin: Value, spec: TensorSpec, **changes: Any) -> Copy:
        value = attrs.evolve(origin, constant=None, **changes)
        self.origins[value] = self.origins.get(origin, origin)
        return value, _like(spec, value)


def _like(spec: TensorSpec, value: Value) -> TensorSpec:
    return _spec(value.shape, value.dtype, spec.dist_attr)


_spec = cached(8192)(TensorSpec)


def _with_params(compute: Compute, **params: Any) -> Compute:
    op = attrs.evolve(compute.op, params=compute.op.params | params)
    return attrs.evolve(compute, op=op, rule=rule_for(op))
