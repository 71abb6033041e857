"""The loop of `microbatched` in a graph: how it is marked, and the sums that it carries."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from reshard.ir.graph import Graph, Op, Value
from reshard.layout.dtypes import is_inexact

LOOP = "microbatches"
"""The named scope of the loop."""
ADDITIONS = ("add", "add_any")
_OPEN = re.compile(r"batch_of_(\d+)_rows")
_REARRANGING = frozenset({"copy", "name", "neg", "reshape", "squeeze", "transpose"})

# Part of the key of JAX's trace caches, since the same code traces differently for each count.
chosen_count = jax.make_user_context(None)
"""Stands in for `count=None`. While it is set, even a single microbatch runs in a loop."""


def open_scope(rows: int) -> str:
    """Return the named scope of a batch whose number of microbatches is left open."""
    return f"batch_of_{rows}_rows"


def open_batches(graph: Graph) -> set[int]:
    """Return the rows of each batch whose number of microbatches is left open."""
    scopes = {op.scope for op in graph.all_ops()}
    return {int(rows) for scope in scopes for rows in _OPEN.findall(scope)}


def with_count(f: Callable[..., Any], count: int | None) -> Callable[..., Any]:
    """Return `f` with so many microbatches wherever it leaves their number open."""

    @functools.wraps(f, updated=())
    def counted(*args: Any, **kwargs: Any) -> Any:
        with chosen_count(count):
            return f(*args, **kwargs)

    return counted if count else f


def is_microbatch_loop(op: Op) -> bool:
    return op.name == "scan" and bool(op.bodies) and op.scope.rpartition("/")[2] == LOOP


class Uses:
    """The op that makes each value of a graph and of its bodies, and how often it is read."""

    def __init__(self, graph: Graph) -> None:
        ops = [*graph.all_ops()]
        self.producers = {value: op for op in ops for value in op.outputs}
        self.counts = collections.Counter(value for op in ops for value in op.inputs)
        for one in (graph, *(body for op in ops for body in op.bodies)):
            self.counts.update(one.outputs)

    def addends(self, value: Value) -> tuple[Value, ...]:
        """Return what a value is made of, if it would be the sum of its parts for any parts.

        Those are the operands of an addition, of a widening cast or of a rearrangement, and the row
        of a stack. None of them is read by anything else.
        """
        if (op := self.producers.get(value)) is None or not value.is_inexact:
            return ()
        found = op.inputs
        if op.name == "scan" and op.bodies and (number := op.outputs.index(value)) >= op.carried:
            found = (op.bodies[0].outputs[number],)
        elif op.name == "convert_element_type":
            old = op.inputs[0].dtype
            if not is_inexact(old) or old.itemsize > value.dtype.itemsize:
                return ()
        elif op.name not in (*ADDITIONS, *_REARRANGING) or any(v.size != value.size for v in found):
            return ()
        return found if all(self.counts[v] == 1 and v.constant is None for v in found) else ()


class Accumulator(NamedTuple):
    """A carry of a loop, to which each turn only adds a term."""

    number: int
    addition: Op
    term: Value


def accumulators(loop: Op, uses: Uses) -> Iterator[Accumulator]:
    (body,) = loop.bodies
    for number, (old, new) in enumerate(
        zip(body.inputs[: loop.carried], body.outputs, strict=False)
    ):
        op = uses.producers.get(new)
        is_added_to = op and op.name in ADDITIONS and op.inputs[0] is old
        if op and is_added_to and uses.counts[old] == uses.counts[new] == 1 and old.is_inexact:
            yield Accumulator(number, op, op.inputs[1])


def accumulated(loop: Op) -> Iterator[Value]:
    """Yield the values of a loop that go nowhere but into an accumulator."""
    uses = Uses(loop.bodies[0])
    waiting = [one.term for one in accumulators(loop, uses) if uses.counts[one.term] == 1]
    while waiting:
        if (value := waiting.pop()) in uses.producers:
            yield value
            waiting += uses.addends(value)
