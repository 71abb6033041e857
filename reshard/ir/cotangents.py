"""Which results of a function are gradients, and of which of its arguments.

A jaxpr does not record that. But JAX marks the ops of a backward pass in their names, and gives
each the source line of the forward op that it is the transpose of. A wrong match costs a move, and
never changes a value.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.microbatches import Uses, accumulators, is_microbatch_loop

_SCALING = ("convert_element_type", "div")


def gradients_among(
    graph: Graph, argument_paths: Sequence[str], result_paths: Sequence[str]
) -> dict[int, int]:
    """Return the number of each result that is a gradient, with the number of its argument."""
    ops, terms = [*graph.ops], dict[Value, Value]()
    for loop in filter(is_microbatch_loop, graph.ops):
        ops += loop.bodies[0].ops
        terms |= {loop.outputs[n]: term for n, _, term in accumulators(loop, Uses(loop.bodies[0]))}
    producers = {value: op for op in ops for value in op.outputs}
    sources = (_of_one_microbatch(value, producers, terms) for value in graph.outputs)
    made = {n: producers[v] for n, v in enumerate(sources) if v in producers and v.is_inexact}
    if not any(op.is_backward for op in made.values()):
        return {}
    by_type, by_ending = collections.defaultdict(list), collections.defaultdict(list)
    for number, (value, path) in enumerate(zip(graph.inputs, argument_paths, strict=False)):
        by_type[value.shape, value.dtype].append(number)
        for ending in _endings(path):
            by_ending[value.shape, value.dtype, ending].append(number)
    lines: dict[Value, set[str]] = {value: set() for value in graph.inputs}
    """Where the forward pass reads each argument."""
    for op in ops:
        for value in filter(lines.__contains__, op.reads):
            lines[value].update(() if op.is_backward else [op.source])

    found, taken = dict[int, int](), set[int]()
    for number, op in made.items():
        value = graph.outputs[number]
        endings = _endings(result_paths[number]) if number < len(result_paths) else []
        namesakes = (by_ending.get((value.shape, value.dtype, ending)) for ending in endings)
        candidates = next(filter(None, namesakes), [])
        if op.is_backward:
            candidates = candidates or by_type[value.shape, value.dtype]
        elif op.name != "broadcast_in_dim" or op.inputs[0].constant is None:
            continue  # The gradient of an argument that the loss does not read is plain zeros.
        read, ranks = _read_at_line(op, producers) if candidates[1:] else (), {}
        for n in candidates:
            # A forward op is gone if only the loss needed it. And the transpose of `x @ w` that
            # gives the gradient of `w` reads `x`, and not `w`.
            own = lines[argument := graph.inputs[n]]
            ranks[n] = op.source not in (own or [op.source]), argument in read, not own, n in taken
        if ranks:
            found[number] = min(ranks, key=ranks.__getitem__)
            taken.add(found[number])
    return found


def _of_one_microbatch(
    value: Value, producers: dict[Value, Op], terms: dict[Value, Value]
) -> Value:
    """Return the term that a value is the sum or the mean of, or else the value."""

    def unscaled(one: Value) -> Value:
        while (op := producers.get(one)) and op.name in _SCALING and not op.is_backward:
            one = op.inputs[0]
        return one

    return unscaled(terms[total]) if (total := unscaled(value)) in terms else value


def _endings(path: str) -> list[str]:
    """Return the ends of a dotted path that lack its first name, the longest first.

    >>> _endings("params.mlp.w")
    ['mlp.w', 'w']
    """
    names = path.split(".")
    return [".".join(names[start:]) for start in range(1, len(names))]


def _read_at_line(last: Op, producers: dict[Value, Op]) -> set[Value]:
    """Return what is read by an op, and by the backward ops of its line that lead up to it."""
    read, waiting = set[Value](), [last]
    while waiting:
        for value in set(waiting.pop().reads) - read:
            read.add(value)
            op = producers.get(value)
            if op and op.is_backward and op.source == last.source:
                waiting.append(op)
    return read
