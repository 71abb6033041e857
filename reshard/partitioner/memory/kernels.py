"""A schedule as XLA will run it: kernels that read buffers and write new ones.

A step that is fused writes no buffer of its own. What it reads is read by each kernel it is in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import attrs
from jax import lax

from reshard.ir.graph import BARRIER, REGION, Op, Value
from reshard.layout.spec import TensorSpec
from reshard.partitioner.memory.fusion import (
    HASH_WORDS,
    HASHES,
    Fusion,
    FusionKind,
    unread_bodies,
    workspace,
)
from reshard.partitioner.problem.work import WRITES_A_PART, stored_bytes
from reshard.partitioner.schedule.schedule import Schedule, as_it_stands
from reshard.partitioner.schedule.steps import (
    AFTER,
    Compute,
    Copy,
    ScheduledMove,
    ScheduleStep,
    Tie,
    members_of,
)
from reshard.rules.randomness import is_drawn_whole
from reshard.rules.rule import Rule, Strategy


@attrs.define(eq=False)
class Buffer:
    """Some bytes on a device. `op` makes them, unless they are an argument."""

    size: int
    value: Value | None = None
    spec: TensorSpec | None = None
    op: Op | None = None


@attrs.define(eq=False)
class Kernel:
    """One pass over some buffers.

    Attributes:
        scratch: What it needs only while it runs.
        in_place: The reads that it may overwrite, if nothing needs them later.
        bodies: What runs inside it, one at a time.
        is_fused: Whether it is made of elementwise ops and reductions.
        step: The step of the schedule at which it runs.
    """

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    scratch: int = 0
    in_place: Sequence[Buffer] = ()
    bodies: Sequence[Kernels] = ()
    is_fused: bool = False
    step: ScheduleStep | Tie | None = None


@attrs.frozen
class _Made:
    """The buffers behind a copy: its own if it is stored, or else those that it is fused from."""

    buffers: tuple[Buffer, ...] = ()
    is_stored: bool = False


class Kernels:
    """The kernels of a schedule, in its order.

    Args:
        carried: For a loop's body, how many inputs and outputs are not rows of a stack.
    """

    def __init__(self, schedule: Schedule, carried: int | None = None) -> None:
        self._options, self._producers = schedule.options, dict[Copy, Op | None]()
        self.kernels: list[Kernel] = []
        self.is_turn = carried is not None
        self.inputs = [self._buffer(copy, None) for copy in schedule.inputs]
        self._made = {copy: _Made((self._buffer(copy, None),), True) for copy in schedule.free}
        for number, (copy, buffer) in enumerate(zip(schedule.inputs, self.inputs, strict=True)):
            self._made[copy] = _Made((buffer,), carried is None or number < carried)
        parts = [*_inlined(schedule)]
        steps = [part for part, _ in parts]
        self._sent: list[Copy] = []
        self._tied = 0
        members = [one for step in steps if not isinstance(step, Tie) for one in members_of(step)]
        self._fusion = Fusion(members, schedule, carried)
        marked = 0
        for part, whole in parts:
            if isinstance(part, Tie):
                self._add_tie(part)
            else:
                self._add(part)
            while marked < len(self.kernels):
                self.kernels[marked].step, marked = whole, marked + 1
        self.outputs = [self._store(copy) for copy in schedule.outputs[:carried]]
        # A row is written straight into its stack. One that is handed on as it is needs none.
        sources = {copy: number for number, copy in enumerate(schedule.inputs)}
        self.handed_on: dict[int, int] = {}
        for number, copy in enumerate(schedule.outputs[len(self.outputs) :], len(self.outputs)):
            if (source := sources.get(self._fusion.origin(copy), -1)) >= len(self.outputs):
                self.handed_on[number] = source
            else:
                self.kernels.append(Kernel(self._buffers([copy]), ()))

    def _add(self, step: ScheduleStep) -> None:
        first, *_ = members = members_of(step)
        op = step.op if isinstance(step, Compute) else None
        way, writes = self._fusion.ways[first], [copy for one in members for copy in one.writes]
        reads = [copy for one in members for copy in one.reads]
        for number, copy in enumerate(writes):
            self._producers[copy] = op or self._producers.get(reads[number])
        is_barrier = bool(op and op.name in (BARRIER, AFTER))
        if way is FusionKind.ALIAS or is_barrier or self._is_folded(step):
            self._add_aliases(reads, writes, is_barrier)
        elif way in (FusionKind.CHEAP, FusionKind.COSTLY):
            self._add_derived(writes, self._buffers(reads))
            if self._fusion.adds_to_a_scatter(first):
                self._store(writes[0])
        elif op and op.name in HASHES and not is_drawn_whole(op):
            self._add_hash(reads, writes)
        elif members[1:]:
            self._add_shared_collective(reads, writes)
        else:
            self._add_kernel(first)

    def _add_tie(self, tie: Tie) -> None:
        """What a collective sends is needed until its window closes.

        XLA may put a kernel off until the tie, if nothing else waits for it.
        """
        tied, recent = [*map(self._store, [*tie.copies, *self._sent])], self.kernels[self._tied :]
        unread = {*tied} - {buffer for kernel in recent for buffer in kernel.reads}
        late = (kernel for kernel in recent if kernel.is_fused and unread & {*kernel.writes})
        self.kernels.append(Kernel([*tied, *(b for kernel in late for b in kernel.reads)], ()))
        self._sent, self._tied = [*tie.sent], len(self.kernels)

    def _is_folded(self, step: ScheduleStep) -> bool:
        """A matmul reads a matrix transposed at no cost."""
        if not isinstance(step, Compute) or step.op.name != "transpose":
            return False
        is_matrix = step.op.inputs[0].ndim == 2 and step.writes[0] in self._fusion.stored
        return is_matrix and self._made.get(step.reads[0], _Made()).is_stored

    def _add_aliases(self, reads: list[Copy], writes: list[Copy], is_barrier: bool) -> None:
        found = [self._made.get(copy, _Made()) for copy in reads]
        if is_barrier:
            # Whatever reads past a barrier waits for all that went into it.
            self.kernels.append(Kernel(self._buffers(reads), [gate := Buffer(0)]))
            found = [_Made((*made.buffers, gate), made.is_stored) for made in found]
        self._made.update(zip(writes, found, strict=False))

    def _add_hash(self, reads: list[Copy], writes: list[Copy]) -> None:
        """A loop turns counters into its state, and the readers work out the bits from that."""
        word = self._buffer(writes[0], self._producers[writes[0]])
        word.size = 4 * math.prod(writes[0][1].block_shape)
        counters, state = ([attrs.evolve(word) for _ in range(HASH_WORDS)] for _ in range(2))
        loop = Kernel([*counters, *self._buffers(reads)], state, HASH_WORDS * word.size, counters)
        self.kernels += [Kernel((), counters), loop]
        self._add_derived(writes, tuple(state))

    def _add_derived(self, writes: list[Copy], buffers: tuple[Buffer, ...]) -> None:
        self._made.update(dict.fromkeys(writes, _Made(buffers)))
        for copy in writes:
            if copy in self._fusion.stored:
                self._store(copy)

    def _add_shared_collective(self, reads: list[Copy], writes: list[Copy]) -> None:
        """Its operands are packed into one buffer, and its results are slices of another."""
        sent, received = (Buffer(sum(s.block_bytes for _, s in side)) for side in (reads, writes))
        self.kernels += [Kernel(self._buffers(reads), [sent]), Kernel([sent], [received])]
        self._add_derived(writes, (received,))

    def _add_kernel(self, step: Compute | ScheduledMove) -> None:
        reads, writes = step.reads, step.writes
        for copy in self._fusion.transposed_stacks(step) if isinstance(step, Compute) else ():
            stack = self._buffer(copy, self._producers[copy])
            self.kernels.append(Kernel(self._buffers([copy]), [stack]))
            self._made[copy] = _Made((stack,), True)
        taken = [self._taken(step, number) for number in range(len(reads))]
        made = [self._buffer(copy, self._producers[copy]) for copy in writes]
        kernel = Kernel([*itertools.chain(*taken)], made)
        kernel.is_fused = self._fusion.ways[step] is FusionKind.FUSING
        if isinstance(step, ScheduledMove):
            own = step.source.block_bytes + step.target.block_bytes
            kernel.scratch = step.plan(self._options).peak_bytes - own
        elif step.bodies:
            self._add_bodies(step, kernel)
        elif step.op.name in WRITES_A_PART:
            kernel.reads = [table := self._store(reads[0]), *self._buffers(reads)]
            kernel.in_place = [table]
        elif bodies := unread_bodies(step, self._options):
            # A turn's results lie beside those of the turn before, until one of the two is chosen.
            kernel.bodies = [*map(Kernels, bodies)]
            kernel.scratch = sum(buffer.size for buffer in kernel.writes)
        elif self._fusion.ways[step] is FusionKind.ALONE:
            kernel.scratch = workspace(step, self._options.machine.backend)
        self.kernels.append(kernel)
        self._made.update(
            (c, _Made((b,), True)) for c, b in zip(writes, kernel.writes, strict=True)
        )

    def _taken(self, step: Compute | ScheduledMove, number: int) -> tuple[Buffer, ...]:
        """Return the buffers by which a kernel reads one of its operands."""
        copy = step.reads[number]
        if self._fusion.is_rearranged(step, number):
            buffer = self._buffer(copy, self._producers.get(copy))
            self.kernels.append(Kernel(self._buffers([copy]), [buffer]))
            return (buffer,)
        if self._fusion.ways[step] is FusionKind.ALONE:
            self._store(copy)
        return self._buffers([copy])

    def _add_bodies(self, step: Compute, kernel: Kernel) -> None:
        if step.op.name == "cond":
            kernel.bodies = [*map(Kernels, step.bodies)]
            return
        count = step.op.carried
        kernel.bodies = [*map(Kernels, step.bodies[:-1]), body := Kernels(step.bodies[-1], count)]
        for number in body.handed_on:
            kernel.writes[number].size = 0
        # A stack is made of zeros before the loop, which then fills it.
        blanks = [attrs.evolve(buffer) for buffer in kernel.writes[count:]]
        self.kernels += [Kernel((), [blank]) for blank in blanks]
        kernel.reads = [*kernel.reads, *blanks]
        kernel.in_place = [*map(self._store, step.operands[:count]), *blanks]

    def _buffer(self, copy: Copy, op: Op | None) -> Buffer:
        value, spec = copy
        size = 0 if value.is_offloaded else stored_bytes(spec, self._options.machine)
        return Buffer(size, value, spec, op)

    def _buffers(self, copies: Iterable[Copy]) -> tuple[Buffer, ...]:
        made = (self._made[copy] for copy in copies if copy in self._made)
        return (*dict.fromkeys(buffer for one in made for buffer in one.buffers),)

    def _store(self, copy: Copy) -> Buffer:
        """Return the buffer of a copy, and add the kernel that writes it if there is none yet."""
        made = self._made.get(copy, _Made())
        if not made.is_stored:
            buffer = self._buffer(copy, self._producers.get(copy))
            if copy in self._fusion.narrowed:
                buffer.size = buffer.size * 2 // max(copy[1].dtype.itemsize, 2)
            sole = (b for b in made.buffers if (b.value, b.spec) not in self._fusion.in_tuples)
            alike = [b for b in sole if b.spec and b.spec.block_shape == copy[1].block_shape]
            self.kernels.append(Kernel(made.buffers, [buffer], in_place=alike, is_fused=True))
            made = self._made[copy] = _Made((buffer,), True)
        return made.buffers[0]


def _inlined(schedule: Schedule) -> Iterator[tuple[ScheduleStep | Tie, ScheduleStep | Tie]]:
    """Yield the steps, with those of per-device code in its place, and the step that each is in."""
    for step in schedule.steps_and_ties:
        if not isinstance(step, Compute) or REGION not in step.op.params or not step.writes:
            yield step, step
            continue
        mesh = step.writes[0][1].process_mesh
        inner = as_it_stands(step.op.params[REGION], mesh, schedule.options)
        parts: list[ScheduleStep | Tie] = [
            *(_alias(a, b, step.op) for a, b in zip(step.reads, inner.inputs, strict=True)),
            *(part for part, _ in _inlined(inner)),
            *(_alias(a, b, step.op) for a, b in zip(inner.outputs, step.writes, strict=True)),
        ]
        yield from ((part, step) for part in parts)


def _alias(old: Copy, new: Copy, at: Op) -> Compute:
    op = Op(lax.copy_p, {}, (old[0],), (new[0],), at.source_info)
    return Compute(op, Rule(), Strategy((old[1],), (new[1],)))
