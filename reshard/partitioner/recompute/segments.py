"""The residuals of a graph, and the segments of its forward pass that can recompute them.

A residual is a value that the forward pass makes and the backward pass reads. A segment's ops are
recomputed together, from values that are kept. In a scan, the body is one segment. Unrolled code
is cut into segments where few bytes pass, which is usually between its layers.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.ir.graph import BARRIER, CHECKPOINT, TRANSFER, Graph, Op, Value
from reshard.ir.microbatches import is_microbatch_loop
from reshard.partitioner.problem.work import is_matmul
from reshard.partitioner.schedule.laid_graph import LaidGraph

_NEVER = frozenset(
    {BARRIER, TRANSFER, "ffi_call", "pure_callback", "rng_uniform"}
    | {"approx_top_k", "argmax", "argmin", "sort", "top_k"}
)
"""The ops that need not give the same twice, and those in which rounding could change a choice."""
_LARGE_LOOP = 1 / 4
"""A scan with this share of the residuals recomputes turn by turn, and a smaller one as a whole."""


class Segment(NamedTuple):
    """Some ops of a forward pass, in order.

    Attributes:
        needed: The residuals among their results and operands.
        held: The values that stay in any case, so that it costs nothing to read them.
        copies: How many of each residual there are: one for each turn of a scan.
        repeats: How often its ops run.
        is_stacked: Whether a scan writes its residuals into stacks.
    """

    ops: Sequence[Op]
    needed: Sequence[Value]
    held: frozenset[Value]
    copies: int
    repeats: int
    is_stacked: bool


def can_be_repeated(op: Op) -> bool:
    ops = (op, *(inner for body in op.bodies for inner in body.all_ops()))
    return bool(op.outputs) and not any(one.has_effects or one.name in _NEVER for one in ops)


def loop_pairs(ops: Sequence[Op]) -> Iterator[tuple[Op, Op, dict[int, Value]]]:
    """Yield each forward scan with a backward scan that reads its stacks.

    With them comes, for some operands of the second, the value of which the first is the stack.
    """
    scans = [op for op in ops if op.name == "scan" and op.bodies]
    stacks = {
        stack: (op, row)
        for op in scans
        if not op.is_backward
        for stack, row in [*zip(op.outputs, op.bodies[0].outputs, strict=True)][op.carried :]
    }
    for backward in (op for op in scans if op.is_backward):
        rows: dict[Op, dict[int, Value]] = collections.defaultdict(dict)
        for number, stack in enumerate(backward.inputs):
            if number >= backward.carried and stack in stacks:
                rows[stacks[stack][0]][number] = stacks[stack][1]
        yield from ((forward, backward, found) for forward, found in rows.items())


def segments_of(laid: LaidGraph, in_flight: int = 1) -> list[Segment]:
    """Return the segments of a graph and of its bodies.

    Args:
        in_flight: How many microbatches have their residuals in memory at once.
    """

    def of_graph(graph: Graph, repeats: int, copies: int) -> Iterator[Segment]:
        for op in graph.ops:
            for body in () if op.is_backward else op.bodies:
                inside = in_flight if is_microbatch_loop(op) else copies
                yield from of_graph(body, repeats * op.turns, inside)
        backward = [op for op in graph.ops if op.is_backward]
        made = {v: op for op in graph.ops if not op.is_backward for v in op.outputs}
        sizes = {v: size(v) for op in backward for v in op.reads if v in made}
        held, total = (
            {*graph.inputs, *graph.free, *graph.outputs, *_pinned(backward)},
            sum(sizes.values()),
        )
        pairs = [*loop_pairs(graph.ops)]
        for forward, loop, rows in pairs:
            is_large = sum(sizes[loop.inputs[n]] for n in rows) >= _LARGE_LOOP * total
            is_only = sum(pair[0] is forward for pair in pairs) == 1
            if is_only and (is_large or not can_be_repeated(forward)):
                held.update(forward.outputs[forward.carried :])
                yield _of_loop(forward, loop, rows, repeats, copies)
        residuals = {value: n for value, n in sizes.items() if value not in held}
        yield from _of_ops(graph, laid, residuals, frozenset(held), repeats, copies)

    def size(value: Value) -> int:
        return 0 if value.is_offloaded else laid.stored_as(value).block_bytes

    return [segment for segment in of_graph(laid.graph, 1, 1) if segment.needed]


def _pinned(backward: Sequence[Op]) -> set[Value]:
    """Return what the user's `jax.checkpoint` keeps."""
    ops = (op for op in backward if op.name == BARRIER or CHECKPOINT in op.scope.split("/"))
    return {value for op in ops for value in op.reads}


def _of_loop(
    forward: Op, loop: Op, rows: Mapping[int, Value], repeats: int, copies: int
) -> Segment:
    (body,), (back,) = forward.bodies, loop.bodies
    pinned, turns = _pinned(back.ops), forward.turns
    held = {*body.inputs[forward.carried :], *body.free}
    held.update(row for number, row in rows.items() if back.inputs[number] in pinned)
    needed = [row for row in dict.fromkeys(rows.values()) if row.constant is None]
    return Segment(body.ops, needed, frozenset(held), turns * copies, turns * repeats, True)


def _of_ops(
    graph: Graph,
    laid: LaidGraph,
    residuals: Mapping[Value, int],
    held: frozenset[Value],
    repeats: int,
    copies: int,
) -> Iterator[Segment]:
    """Yield the segments of straight code, given the size of each residual."""
    places = {op: place for place, op in enumerate(graph.ops)}
    last = max((places[op] for op in graph.ops if residuals.keys() & op.outputs), default=-1)
    ops = [op for op in graph.ops[: last + 1] if not op.is_backward]
    weights = [sum(residuals.get(value, 0) for value in op.outputs) for op in ops]
    widths = passing_bytes(ops, lambda value: laid.stored_as(value).block_bytes)
    last_reads = {value: place for place, op in enumerate(ops) for value in op.reads}
    first_reads = {v: places[op] for op in graph.ops[::-1] if op.is_backward for v in op.reads}
    heavy = [
        *itertools.accumulate(
            bool(op.bodies) or is_matmul(op, laid.compute(op).rule) for op in graph.ops
        )
    ]
    for start, end in itertools.pairwise(_borders(weights, widths) if ops else ()):
        own = ops[start:end]
        made = {value for op in own for value in op.outputs}
        needed = [value for op in own for value in op.outputs if value in residuals]
        soonest = min((first_reads[value] for value in needed), default=0)
        # With no matmul before its backward pass, all that it dropped would be back at the peak.
        if needed and (copies > 1 or heavy[soonest - 1] > heavy[places[own[-1]]]):
            entering = {value for op in own for value in op.reads} - made
            leaving = {value for value in made if last_reads.get(value, 0) >= end}
            stays = frozenset(entering | leaving | (made & held))
            yield Segment(own, needed, stays, copies, repeats, False)


def passing_bytes(ops: Sequence[Op], size: Callable[[Value], int]) -> list[int]:
    """Return the bytes that pass from earlier ops to later ones, before each op and at the end.

    What is made of one weight or of constants alone does not count.
    """
    born: dict[Value, int] = {}
    changes, last_reads = [0] * (len(ops) + 1), dict[Value, int]()
    for place, op in enumerate(ops):
        last_reads.update(dict.fromkeys(op.reads, place))
        arrays = [value for value in op.reads if value.constant is None]
        if len(arrays) > 1 or any(value in born for value in arrays):
            born.update(dict.fromkeys(op.outputs, place))
    for value, place in born.items():
        if value in last_reads:
            changes[place + 1] += size(value)
            changes[last_reads[value] + 1] -= size(value)
    return [*itertools.accumulate(changes)]


def _borders(weights: Sequence[int], widths: Sequence[int]) -> list[int]:
    """Return the borders for which what passes them, plus the heaviest segment, is least."""
    sums, found = [0, *itertools.accumulate(weights)], list[tuple[float, list[int]]]()
    most = max(*weights, 1)
    for limit in (most * 2 ** (n / 2) for n in range(2 * (sums[-1] // most).bit_length() + 1)):
        costs, before = [0] * len(sums), [0] * len(sums)
        window = collections.deque([0])  # The possible starts of a segment, the cheapest first.
        for end in range(1, len(sums)):
            while sums[end] - sums[window[0]] > limit:
                window.popleft()
            before[end], costs[end] = window[0], costs[window[0]] + widths[end] + 1
            while window and costs[window[-1]] > costs[end]:
                window.pop()
            window.append(end)
        borders = [len(weights)]
        while borders[-1]:
            borders.append(before[borders[-1]])
        heaviest = max(sums[end] - sums[start] for end, start in itertools.pairwise(borders))
        found.append((costs[-1] + heaviest, borders[::-1]))
    return min(found, default=(math.inf, []))[1]
