"""The phase of each op in the loop over microbatches.

The model is a row of chunks, of which chunk `c` is on stage `c % p`. A microbatch passes them
forwards and then backwards, and each of those visits is a phase. An op runs in the first chunk that
has its weights and is no earlier than its operands. Its backward op runs in the same chunk.

An op that reads nothing but the batch, keys and constants, or that only casts or rearranges a
weight, has no phase. It runs wherever its result is read.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
from jax import lax

from reshard.ir.building import NOWHERE
from reshard.ir.graph import BARRIER, Graph, Op, Value
from reshard.partitioner.problem.work import is_matmul
from reshard.partitioner.recompute.segments import can_be_repeated, passing_bytes
from reshard.pipelines.dividing.homes import TINY, Homes, pinned_stage
from reshard.pipelines.schedules import TaskKind
from reshard.pipelines.stages import Stages
from reshard.rules.rule import Rule

_REMATTED = "rematted_computation"


class Phase(NamedTuple):
    kind: TaskKind
    chunk: int

    def order(self) -> tuple[int, ...]:
        """Return a key that puts the phases of one microbatch in order."""
        if self.kind is TaskKind.FORWARD:
            return 0, self.chunk
        return 1, -self.chunk, self.kind is TaskKind.WEIGHTS


class Phases:
    """Places the ops of the loop's body.

    Args:
        name_of: Returns the path of an argument.
        may_circle: Whether a microbatch may come back to a stage on its way forwards.

    Attributes:
        of: The phase of each op that has one.
        made_in: That of each value which such an op makes.
        varying: The values that differ from microbatch to microbatch.
        producers: The op that makes each value.
    """

    def __init__(
        self,
        body: Graph,
        stages: Stages,
        homes: Homes,
        name_of: Callable[[Value], str],
        may_circle: bool,
    ) -> None:
        self._stages, self._name_of, self._may_circle = stages, name_of, may_circle
        self.of: dict[Op, Phase] = {}
        self.made_in: dict[Value, Phase] = {}
        self.varying = {*body.inputs}
        self.producers = {value: op for op in body.ops for value in op.outputs}
        self._weights = {v: {v: None} for v in body.free if v in homes.weights and not v.is_opaque}
        """For each value that is made of weights alone, those weights."""
        self._homes = homes
        self._first_reads: dict[Value, int] = {}
        self._late: dict[Op, None] = {}
        self._late_values: set[Value] = set()
        self._fixed: dict[Op, None] = {}
        """The forward ops whose weights or pins decide their chunks."""
        for op in body.ops:
            self._add_forward(op)
        self._move_borders([*self.of])
        self.chunks = 1 + max((phase.chunk for phase in self.of.values()), default=0)
        self._present = self._presence(body.ops)
        for op in self._late:
            self.put(op, Phase(TaskKind.BACKWARD, self._backward_chunk(op)))

    def put(self, op: Op, phase: Phase) -> None:
        self.of[op] = phase
        self.made_in.update(dict.fromkeys(op.outputs, phase))
        self.producers.update(dict.fromkeys(op.outputs, op))
        self.varying.update(op.outputs)

    def stage_of(self, phase: Phase) -> int:
        return phase.chunk % len(self._stages)

    def _add_forward(self, op: Op) -> None:
        chunks = [self.made_in[value].chunk for value in op.reads if value in self.made_in]
        weights = {w: None for value in op.reads for w in self._weights.get(value, ())}
        # What a checkpoint recomputes without a barrier could run at any time.
        is_gradient = op.is_backward and _REMATTED not in op.scope
        if not self._late_values.isdisjoint(op.reads) or (is_gradient and chunks):
            self._late[op] = None
            self._late_values.update(op.outputs)
            return
        pinned, homes = pinned_stage(op, self._stages), {self._homes.of.get(w) for w in weights}
        is_varying = not self.varying.isdisjoint(op.reads)
        if not chunks and can_be_repeated(op) and pinned is None:
            is_heavy = bool(op.bodies) or is_matmul(op, Rule())
            is_summary = bool(homes - {None}) and all(value.size <= 1 for value in op.outputs)
            if not (is_varying and (weights or is_heavy)) and not is_summary:
                self.varying.update(op.outputs if is_varying else ())
                self._weights.update(dict.fromkeys(op.outputs if weights else (), weights))
                return
        chunk = max(chunks, default=0)
        for weight in sorted(weights, key=lambda w: self._homes.of.get(w, 0)):
            chunk = self._chunk_with(weight, chunk, op, is_varying)
        if pinned is not None:
            chunk = self._next_on(pinned, chunk, op, "a value is pinned to")
        if pinned is not None or (is_varying and homes - {None}):
            self._fixed[op] = None
        self.put(op, Phase(TaskKind.FORWARD, chunk))

    def _chunk_with(self, weight: Value, chunk: int, op: Op, is_in_the_model: bool) -> int:
        """Return the chunk in which to read a weight. One that is read again later is tied."""
        if (home := self._homes.of.get(weight)) is None:
            return chunk
        if weight in self._first_reads or not is_in_the_model:
            return max(chunk, self._first_reads.get(weight, home))
        subject = f"{self._name_of(self._homes.weights[weight])} is first read, and lies on"
        self._first_reads[weight] = chunk = self._next_on(home, chunk, op, subject)
        return chunk

    def _next_on(self, stage: int, chunk: int, op: Op, subject: str) -> int:
        count = len(self._stages)
        found = chunk + (stage - chunk) % count
        if found >= count and not self._may_circle:
            raise ValueError(
                f"The stages form a circle. At {op.source}, {subject} stage {stage}, but the "
                f"microbatch has been on stage {chunk} already. Lay the weights out in the order "
                "in which the model reads them, or use schedule='interleaved'."
            )
        return found

    def _move_borders(self, ops: Sequence[Op]) -> None:
        """Between the weights of two chunks, put the border where the fewest bytes pass."""
        widths = passing_bytes(ops, lambda value: value.size * value.dtype.itemsize)
        fixed = [place for place, op in enumerate(ops) if op in self._fixed]
        wanted: dict[Op, int] = {}
        for before, after in itertools.pairwise(fixed):
            if (chunk := self.of[ops[after]].chunk) > self.of[ops[before]].chunk:
                border = min(range(before + 1, after + 1), key=widths.__getitem__)
                wanted.update(dict.fromkeys(ops[border:after], chunk))
        latest: dict[Value, float] = collections.defaultdict(lambda: math.inf)
        bounds: dict[Op, float] = {}
        for op in reversed(ops):
            readers = min((latest[value] for value in op.outputs), default=math.inf)
            bounds[op] = self.of[op].chunk if op in self._fixed else readers
            latest.update((value, min(latest[value], bounds[op])) for value in op.reads)
        last_reads: dict[Value, int] = {}
        for op in ops:
            made = [value for value in op.reads if value in self.made_in]
            # An op whose operands have all gone on to a later chunk follows them.
            follows = min((last_reads.get(value, 0) for value in made), default=0)
            chunk = int(min(max(wanted.get(op, 0), follows), bounds[op]))
            chunk = max(chunk, self.of[op].chunk, *(self.made_in[value].chunk for value in made))
            self.put(op, Phase(TaskKind.FORWARD, chunk))
            last_reads.update(dict.fromkeys(made, chunk))

    def _presence(self, ops: Sequence[Op]) -> dict[Value, set[int]]:
        """Return the chunks in whose forward phases each value is made or read."""
        found: dict[Value, set[int]] = collections.defaultdict(set)
        for op in reversed([op for op in ops if op not in self._late]):
            chunks = (
                {self.of[op].chunk}
                if op in self.of
                else set().union(*(found[v] for v in op.outputs))
            )
            for value in (*op.reads, *op.outputs):
                found[value] |= chunks
        return found

    def _backward_chunk(self, op: Op) -> int:
        gradients = [self.made_in[value].chunk for value in op.reads if value in self._late_values]
        chunk = now = min(gradients, default=self.chunks - 1)
        if (pinned := pinned_stage(op, self._stages)) is not None and pinned <= now:
            return now - (now - pinned) % len(self._stages)
        for value in op.reads:
            if value not in self._late_values and value.size > TINY:
                known = self._present.get(value) or set().union(
                    *(self._present[weight] for weight in self._weights.get(value, ()))
                )
                chunk = min(chunk, max((one for one in known if one <= now), default=now))
        return chunk


def without_wide_barriers(body: Graph, homes: Homes) -> Graph:
    """Leave out each barrier on the weights of several stages, as in a checkpoint of all layers."""

    def rewritten(op: Op) -> list[Op]:
        if (
            op.name != BARRIER
            or len({homes.of[v] for v in op.inputs if v in homes.of and v.size > TINY}) < 2
        ):
            return [op]
        pairs = zip(op.inputs, op.outputs, strict=True)
        return [Op(lax.copy_p, {}, (old,), (new,), NOWHERE.source_info) for old, new in pairs]

    return attrs.evolve(body, ops=tuple(new for op in body.ops for new in rewritten(op)))
