"""The paths of arguments and results, for the values that are made of them or for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reshard.ir.graph import Value
from reshard.partitioner.problem.work import is_matmul
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import AFTER


def names_of(
    schedule: Schedule, arguments: Sequence[str], results: Sequence[str]
) -> dict[Value, str]:
    """Return a name for each value that has one.

    A weight keeps its path when it is cast, transposed or taken from a stack. A value of the size
    of the result that it goes into, as a gradient is, is "for" that result.
    """
    found = {value: name for (value, _), name in zip(schedule.inputs, arguments, strict=False)}
    links = [*_links(schedule)]
    for before, after, is_the_same in links:
        if is_the_same and before in found:
            found.setdefault(after, found[before])
    ends = {value: name for (value, _), name in zip(schedule.outputs, results, strict=False)}
    for before, after, _ in reversed(links):
        if after in ends:
            ends[before] = min(ends.get(before, ends[after]), ends[after], key=len)
    return {value: f"for {name}" for value, name in ends.items() if value.ndim and name} | found


def _links(schedule: Schedule) -> Iterator[tuple[Value, Value, bool]]:
    """Yield values and those of their size that they go into, and whether nothing else does."""
    for compute in schedule.computes:
        op = compute.op
        for body in compute.bodies:
            passed = op.inputs[op.name == "cond" :]
            for number, (value, _) in enumerate(body.inputs):
                yield passed[number], value, op.name == "cond" or number >= op.carried
            yield from _links(body)
        if op.bodies:
            pairs = zip(compute.bodies[-1].outputs, op.outputs, strict=True)
            yield from ((value, result, False) for (value, _), result in pairs)
        elif op.keeps_layouts or op.name == AFTER:
            yield from ((a, b, True) for a, b in zip(op.inputs, op.outputs, strict=False))
        elif not is_matmul(op, compute.rule):
            pairs_of_op = ((v, result) for result in op.outputs for v in op.inputs)
            yield from ((a, b, len(op.inputs) == 1) for a, b in pairs_of_op if a.size == b.size)
