"""Software pipelining of a scan: a turn gathers for the next, and sums for the one before.

The first weights of a layer have nothing before them to hide behind, and its last gradients nothing
after them. So each turn hands the next a gathered weight, or the terms of a gradient. The first
gather runs before the loop, and the last sum after it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from reshard.ir.dead_code import live_steps
from reshard.ir.graph import BARRIER, CARRIED, Value
from reshard.partitioner.overlap.rewriting import on_blocks, on_copies, rebuilt, row_of
from reshard.partitioner.problem.work import SAME_BYTES
from reshard.partitioner.schedule.steps import Compute, Copy, ScheduledMove
from reshard.rules.strategies import whole

_LIGHT = SAME_BYTES | {BARRIER, "convert_element_type", "transpose"}
"""The ops that may stand between a row and its move. They go to the other turn with it."""


class Chain(NamedTuple):
    """A move, with the ops from a row of the stack `number` to it, or from it to such a row."""

    number: int
    computes: tuple[Compute, ...]
    move: ScheduledMove


class Rotated(NamedTuple):
    """The steps that take the place of a scan, and the values that their new ones stand for."""

    before: list[Compute]
    loop: Compute
    after: list[Compute]
    origins: dict[Value, Value]


def gather_chain(loop: Compute, move: ScheduledMove) -> Chain | None:
    """Return how a move's source comes from a row that the scan takes, if it does."""
    (body,), value, computes = loop.bodies, move.value, list[Compute]()
    writers = {v: compute for compute in body.computes for v in compute.op.outputs}
    while (writer := writers.get(value)) and _is_light(writer):
        computes.insert(0, writer)
        value = writer.op.inputs[0]
    rows = {v: n for n, (v, _) in enumerate(body.inputs) if n >= loop.op.carried}
    return (
        Chain(rows[value], (*computes,), move) if value in rows and not value.is_offloaded else None
    )


def sum_chain(loop: Compute, move: ScheduledMove) -> Chain | None:
    """Return how a move's value goes into one row that the scan stacks, if it goes nowhere else."""
    (body,), value, computes = loop.bodies, move.value, list[Compute]()
    while True:
        readers = [c for c in body.computes if any(v is value for v, _ in c.reads)]
        rows = [n for n, (v, _) in enumerate(body.outputs) if v is value]
        if len(readers) + len(rows) != 1 or value.is_offloaded:
            return None
        if rows:
            return Chain(rows[0], (*computes,), move) if rows[0] >= loop.op.carried else None
        if not _is_light(readers[0]):
            return None
        computes.append(readers[0])
        value = readers[0].op.outputs[0]


def _is_light(compute: Compute) -> bool:
    return compute.op.name in _LIGHT and len(compute.op.inputs) == 1


def rotated(loop: Compute, gathers: Collection[Chain], sums: Collection[Chain]) -> Rotated:
    """Return a scan in which some gathers run a turn earlier, and some sums a turn later."""
    rotation = _Rotation(loop)
    for chain in gathers:
        rotation.gather_earlier(chain)
    for chain in sums:
        rotation.sum_later(chain)
    return rotation.result()


class _Carry(NamedTuple):
    """A value as it enters the loop, enters a turn, leaves a turn and leaves the loop."""

    first: Copy
    taken: Copy
    given: Copy
    last: Copy


class _Rotation:
    def __init__(self, loop: Compute) -> None:
        self._loop, (self._body,) = loop, loop.bodies
        self._before: list[Compute] = []
        self._after: list[Compute] = []
        self._early: list[Compute] = []
        self._late: list[Compute] = []
        self._carries: list[_Carry] = []
        self._renamed: dict[Copy, Copy] = {}
        self._summed: set[int] = set()
        self._origins: dict[Value, Value] = {}
        self._mesh = self._body.inputs[0][1].process_mesh
        turns, is_reverse = loop.op.turns, loop.op.params["reverse"]
        self._step = -1 if is_reverse else 1
        self._first, self._last = (turns - 1, 0) if is_reverse else (0, turns - 1)
        self._turn = self._index()
        self._turns = self._constant(np.arange(turns, dtype=np.int32))

    def gather_earlier(self, chain: Chain) -> None:
        """The last turn gathers its own row again, which nothing reads."""
        stack, row = self._loop.operands[chain.number], self._body.inputs[chain.number]

        def gathered(index: Copy, steps: list[Compute]) -> Copy:
            taken = self._new(row)
            steps.append(self._on_blocks(lax.dynamic_slice_p, row_of, [stack, index], taken))
            return self._replayed(chain.computes, taken[0], steps), chain.move.target

        first = gathered(self._constant(np.int32(self._first)), self._before)
        following = gathered(self._neighbour(self._step, self._late), self._late)
        (target,) = chain.move.writes
        self._renamed[target] = taken = self._new(target)
        self._carries.append(_Carry(first, taken, following, self._new(target)))

    def sum_later(self, chain: Chain) -> None:
        """The first turn sums zeros into its own row, which the second turn then overwrites."""
        (terms,), stack = chain.move.reads, self._loop.writes[chain.number]
        row = self._body.outputs[chain.number]

        def put(source: Copy, old: Copy, index: Copy, new: Copy, steps: list[Compute]) -> None:
            reads = [old, (self._replayed(chain.computes, source[0], steps), row[1]), index]
            steps.append(self._on_blocks(lax.dynamic_update_slice_p, _with_row, reads, new))

        held = _Carry(self._zeros(terms), self._new(terms), terms, self._new(terms))
        rows = _Carry(self._zeros(stack), *(self._new(stack) for _ in range(3)))
        previous = self._neighbour(-self._step, self._early)
        put(held.taken, rows.taken, previous, rows.given, self._early)
        put(held.last, rows.last, self._constant(np.int32(self._last)), stack, self._after)
        self._carries += [held, rows]
        self._summed.add(chain.number)

    def result(self) -> Rotated:
        loop, body, count = self._loop, self._body, self._loop.op.carried
        first, taken, given, last = zip(*self._carries, strict=True)

        def with_carries(
            copies: Sequence[Copy], more: Sequence[Copy], dropped: Collection[int] = ()
        ) -> list[Copy]:
            rows = (copy for n, copy in enumerate(copies) if n >= count and n not in dropped)
            return [*copies[:count], *more, *rows]

        computes = [*self._early, *map(self._with_gathered, body.computes), *self._late]
        outputs = with_carries(body.outputs, given, self._summed)
        computes = live_steps(computes, [value for value, _ in outputs], lambda c: c.op)
        inputs = [*with_carries(body.inputs, taken), self._turn]
        turn = rebuilt(body, computes, self._origins, inputs, outputs)
        reads = [*with_carries(loop.operands, first), self._turns]
        new = on_copies(loop, reads, with_carries(loop.writes, last, self._summed))
        op = attrs.evolve(new.op, params=new.op.params | {CARRIED: count + len(first)})
        return Rotated(
            self._before, attrs.evolve(new, op=op, bodies=(turn,)), self._after, dict(turn.origins)
        )

    def _with_gathered(self, compute: Compute) -> Compute:
        if self._renamed.keys().isdisjoint(compute.operands):
            return compute
        reads = [self._renamed.get(copy, copy) for copy in compute.operands]
        return on_copies(compute, reads, compute.writes)

    def _replayed(self, computes: Sequence[Compute], value: Value, steps: list[Compute]) -> Value:
        """Add a chain of ops for another operand, and return its result."""
        for compute in computes:
            result = self._new(compute.writes[0])
            steps.append(on_copies(compute, [(value, compute.strategy.operands[0])], [result]))
            value = result[0]
        return value

    def _neighbour(self, step: int, steps: list[Compute]) -> Copy:
        """Add the index of the row that is some steps from this turn's, if there is such a row."""
        index, last = self._index(), self._loop.op.turns - 1

        def code(turn: jax.Array) -> jax.Array:
            return jnp.clip(turn + step, 0, last)

        steps.append(self._on_blocks(lax.add_p, code, [self._turn], index))
        return index

    def _zeros(self, like: Copy) -> Copy:
        new, spec = self._new(like), like[1]
        code = functools.partial(jnp.zeros, spec.block_shape, spec.dtype)
        self._before.append(self._on_blocks(lax.broadcast_in_dim_p, code, [], new))
        return new

    def _new(self, like: Copy) -> Copy:
        self._origins[value := attrs.evolve(like[0])] = like[0]
        return value, like[1]

    def _index(self) -> Copy:
        return (value := Value((), np.dtype(np.int32))), whole(value, self._mesh)

    def _constant(self, content: Any) -> Copy:
        return (value := Value(content.shape, content.dtype, content)), whole(value, self._mesh)

    def _on_blocks(self, primitive: Any, code: Any, reads: Sequence[Copy], write: Copy) -> Compute:
        return on_blocks(primitive, code, reads, write, self._loop.op)


def _with_row(stack: jax.Array, row: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, row, index, 0, allow_negative_indices=False)
