"""A graph as nodes, each of which reads some values and writes others in layouts to be chosen.

Control flow leaves no trace but nodes that hand values into its bodies and out of them. So the ops
of a loop are chosen together with all others, and cost as many times as the loop has turns.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.ir.microbatches import accumulated, is_microbatch_loop
from reshard.layout.changes import without_trivial_axes
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.pins import pinned_spec
from reshard.rules.factors import axes_of, chains_of, without
from reshard.rules.rule import EVERY_TYPE, Rule, Strategy, einsum
from reshard.rules.strategies import laid

LayoutConstraint: TypeAlias = Callable[[TensorSpec], TensorSpec]
"""Returns the layout to take a value in, given one in which it is made."""


class Role(enum.Enum):
    ARGUMENT = "makes an argument"
    OP = "runs a primitive"
    PIN = "takes a value in the layout that the user asks for, as a result does"
    LINK = "hands a value on as it is, such as into a branch"
    BARRIER = "the same, for what a remat keeps until the backward pass"
    CARRY = "the same, from turn to turn of a loop"
    ROWS = "hands a scan's body one row of a stack"
    STACK = "stacks the rows that a scan's body returns"


@attrs.frozen(eq=False)
class Node:
    """Its strategies have an operand for each of `reads`, and a result for each of `writes`.

    Attributes:
        repeats: How often it runs.
        constraint: Gives the layouts that it takes and makes, in place of the rule.
    """

    role: Role
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    rule: Rule
    repeats: int = 1
    op: Op | None = None
    constraint: LayoutConstraint | None = None

    @property
    def given(self) -> list[tuple[Value, TensorSpec]]:
        """Its values with their layouts, if the user has decided those."""
        if (only := self.rule.only) is None:
            return []
        return [*zip((*self.reads, *self.writes), (*only.operands, *only.results), strict=True)]


class Loop(NamedTuple):
    carries: list[Node]
    body: list[Node | Loop]


def flattened(items: Sequence[Node | Loop]) -> Iterator[Node]:
    for item in items:
        yield from [item] if isinstance(item, Node) else flattened([*item.carries, *item.body])


class Nodes:
    """The nodes of a graph.

    Args:
        inputs: The layout of each argument, or None for one that is to be chosen.
        ends: The layout of each result, a function that gives it, or None for any.
        stacks: The arguments whose first dims are to stay whole.

    Attributes:
        repeats: How often a move of each value runs. A constant lies everywhere, and is missing.
    """

    def __init__(
        self,
        graph: Graph,
        mesh: ProcessMesh,
        rule_of: Callable[[Op], Rule],
        inputs: Sequence[TensorSpec | None],
        ends: Sequence[TensorSpec | LayoutConstraint | None],
        stacks: Collection[Value] = (),
    ) -> None:
        self.mesh, self._rule_of = mesh, rule_of
        self.repeats: dict[Value, int] = {}
        self.arguments = [
            _argument(v, spec, v in stacks) for v, spec in zip(graph.inputs, inputs, strict=True)
        ]
        self.results = {
            number: _pin((value,), (), end)
            for number, (value, end) in enumerate(zip(graph.outputs, ends, strict=True))
            if end is not None
        }
        self.items = [*self.arguments, *self._of_graph(graph, 1), *self.results.values()]

    def _of_graph(self, graph: Graph, repeats: int) -> Iterator[Node | Loop]:
        self.repeats.update(dict.fromkeys(graph.inputs, repeats))
        for op in graph.ops:
            self.repeats.update(dict.fromkeys(op.outputs, repeats))
            if op.bodies:
                yield from (self._of_cond if op.name == "cond" else self._of_loop)(op, repeats)
            elif op.keeps_layouts:
                for before, after in zip(op.inputs, op.outputs, strict=True):
                    yield _link(Role.BARRIER, [before], [after])
            elif op.primitive is pin_p:
                spec = without_trivial_axes(pinned_spec(op, self.mesh))
                free_dims = op.params.get("free_dims")
                yield _pin(
                    op.inputs,
                    op.outputs,
                    _PartialConstraint(spec, free_dims) if free_dims else spec,
                )
            else:
                yield Node(Role.OP, op.inputs, op.outputs, self._rule_of(op), repeats, op)

    def _of_cond(self, op: Op, repeats: int) -> Iterator[Node | Loop]:
        """Every device takes the same branch."""
        yield Node(Role.LINK, op.inputs[:1], (), Rule())
        for number, operand in enumerate(op.inputs[1:]):
            yield _link(Role.LINK, [operand], [body.inputs[number] for body in op.bodies])
        for body in op.bodies:
            yield from self._of_graph(body, repeats)
        for number, result in enumerate(op.outputs):
            yield _link(Role.LINK, [body.outputs[number] for body in op.bodies], [result])

    def _of_loop(self, op: Op, repeats: int) -> Iterator[Loop]:
        *tests, body = op.bodies
        count, inside = op.carried, repeats * max(op.turns, 1)
        carries = [
            _link(
                Role.CARRY,
                [op.inputs[number], body.outputs[number]],
                [op.outputs[number], *(graph.inputs[number] for graph in op.bodies)],
            )
            for number in range(count)
        ]
        rows = zip(op.inputs[count:], body.inputs[count:], strict=True)
        stacks = zip(body.outputs[count:], op.outputs[count:], strict=True)
        items = [
            *(_link(Role.ROWS, [stack], [row]) for stack, row in rows),
            *(item for graph in op.bodies for item in self._of_graph(graph, inside)),
            *(Node(Role.LINK, test.outputs, (), Rule()) for test in tests),
            *(_link(Role.STACK, [row], [stack]) for row, stack in stacks),
        ]
        # The gradients of all microbatches can share one reduction, after the loop.
        for value in accumulated(op) if is_microbatch_loop(op) else ():
            self.repeats[value] //= op.turns
        yield Loop(carries, items)


def _alike(reads: Sequence[Value], writes: Sequence[Value]) -> Rule:
    """Return the rule by which values lie alike, but for the first dim of a stack."""
    values = (*reads, *writes)
    if any(value.is_opaque or not value.size for value in values):
        return Rule()
    ndim = min(value.ndim for value in values)
    labels = ([None] * (value.ndim - ndim) + [*range(ndim)] for value in values)
    return Rule(einsum(*labels), linear=(tuple(range(len(reads))),), passes=EVERY_TYPE)


def _link(role: Role, reads: Sequence[Value], writes: Sequence[Value]) -> Node:
    return Node(role, (*reads,), (*writes,), _alike(reads, writes))


def _argument(value: Value, spec: TensorSpec | None, is_stack: bool) -> Node:
    rule = Rule(only=Strategy((), (spec,))) if spec else _alike((), [value])
    rule = attrs.evolve(rule, factors=rule.factors[1:]) if is_stack else rule
    return Node(Role.ARGUMENT, (), (value,), rule)


def _pin(
    reads: tuple[Value, ...], writes: tuple[Value, ...], end: TensorSpec | LayoutConstraint
) -> Node:
    if isinstance(end, TensorSpec):
        return Node(Role.PIN, reads, writes, Rule(only=Strategy((end,), (end,) * len(writes))))
    return Node(Role.PIN, reads, writes, Rule(), constraint=end)


@attrs.frozen
class _PartialConstraint:
    """A pin with unconstrained dims. They keep their cuts by the axes that it does not use."""

    pinned: TensorSpec
    free_dims: tuple[int, ...]

    def __call__(self, produced: TensorSpec) -> TensorSpec:
        geometry, chains = self.pinned.geometry, chains_of(self.pinned)
        kept = without(chains_of(produced), axes_of(chains) | {*geometry.partial_axes})
        both = tuple(kept[d] + c if d in self.free_dims else c for d, c in enumerate(chains))
        with contextlib.suppress(ValueError):
            return laid(self.pinned, both, geometry.partial_axes, geometry.reduce_type)
        return self.pinned
