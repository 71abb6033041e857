"""`NodeClass`: what equal nodes share, so that a model's layers are worked out only once."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Hashable, Sequence

import attrs

from reshard.hardware.machine import stream_rate
from reshard.ir.graph import Value
from reshard.layout.changes import change_between
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel, calls_between, last_resort
from reshard.partitioner.problem.nodes import Node, Nodes, Role, flattened
from reshard.partitioner.problem.work import (
    VIEWS,
    calls_of,
    flops_of,
    is_matmul,
    is_reduction,
    work_seconds,
)
from reshard.rules.arithmetic import NONLINEAR
from reshard.rules.rule import GIVEN_RULE, Strategy
from reshard.rules.strategies import blank_of

_ELEMENTWISE = frozenset(
    {*NONLINEAR.split(), "add", "add_any", "convert_element_type", "div", "max", "min", "mul"}
    | {"neg", "select_n", "sub"}
)
_BYTES_TO_ACCUMULATE = 16
"""For each element, a float32 term is written and read, and so is the sum."""
_FUSED = 1 / 8
"""An op inside a chain costs a little all the same, since a move next to it would end the chain."""


class AllowedMoves(enum.Enum):
    """Which moves of an operand cost their plain price. The others are a last resort."""

    NOTHING = enum.auto()
    SUMS = enum.auto()
    ANYTHING = enum.auto()

    def price(self, cost_model: CostModel, source: TensorSpec, target: TensorSpec) -> float:
        price = cost_model(source, target)
        if self is AllowedMoves.ANYTHING or not calls_between(source, target):
            return price
        is_sum = self is AllowedMoves.SUMS and not change_between(source, target).joined_axes
        return price if is_sum else last_resort(price)


class NodeClass:
    """Nodes with equal rules, parameters, shapes and repeats.

    Attributes:
        repeats: How often each operand is made, and so how often a move of it runs.
        passes: How many passes over its largest block an op is charged, unless it is a matmul.

    Args:
        is_accumulated: Whether its result goes into a sum over microbatches.
    """

    def __init__(
        self,
        node: Node,
        blank: Strategy,
        repeats: Sequence[int],
        cost_model: CostModel,
        passes: float = 1,
        is_accumulated: bool = False,
    ) -> None:
        self.passes, self._is_accumulated = passes, is_accumulated
        self.node, self.blank, self.repeats, self._cost_model = node, blank, repeats, cost_model
        self.is_matmul = bool(node.op and is_matmul(node.op, node.rule))
        self.cost = functools.cache(self._cost)

    def flops(self, at: Strategy) -> int:
        """Return one device's operations, if the node is a matmul."""
        op = self.node.op
        return flops_of(op, self.node.rule, at) if op and self.is_matmul else 0

    def _cost(self, at: Strategy, strict: bool) -> float:
        node, specs = self.node, (*at.operands, *at.results)
        machine = self._cost_model.options.machine
        # Of strategies that take equal time, the one with the smallest blocks wins.
        seconds = sum(spec.block_bytes for spec in specs) / machine.memory_bandwidth / 64
        if node.op is None:
            return self._cost_model.of_work(seconds)
        seconds += work_seconds(node.op, node.rule, at, machine) * self.passes
        if self._is_accumulated and at.results[0].geometry.partial_axes:
            # Its terms stay as they are until after the loop, however the sum is then cut.
            terms = math.prod(at.results[0].block_shape)
            seconds += terms * _BYTES_TO_ACCUMULATE / stream_rate(machine)
        calls = calls_of(node.op, node.rule, at)
        communication = sum(self._cost_model.of_call(call, specs[0].process_mesh) for call in calls)
        if communication and strict and GIVEN_RULE not in node.op.params:
            communication = last_resort(communication)
        return node.repeats * self._cost_model.of_work(seconds) + node.repeats * communication


@attrs.frozen(eq=False)
class Candidates:
    """The strategies to choose among for the nodes of a class, the likeliest first."""

    node_class: NodeClass
    strategies: tuple[Strategy, ...]
    asked: tuple[AllowedMoves, ...]


def node_classes(nodes: Nodes, cost_model: CostModel) -> dict[Node, NodeClass]:
    known: dict[Hashable, NodeClass] = {}
    found, is_fusing = {}, cost_model.options.machine.backend.launches_kernels
    passes = _passes(nodes) if is_fusing else {}
    for node in flattened(nodes.items):
        repeats = tuple([nodes.repeats.get(value, 0) for value in node.reads])
        shapes = tuple([(value.shape, value.dtype) for value in (*node.reads, *node.writes)])
        key = (
            node.role,
            node.rule,
            node.constraint,
            node.repeats,
            repeats,
            shapes,
            _parameters(node),
            passes.get(node, 1),
            not nodes.accumulated.isdisjoint(node.writes),
        )
        if (node_class := known.get(key)) is None:
            blank = blank_of(node.reads, node.writes, nodes.mesh)
            node_class = known[key] = NodeClass(node, blank, repeats, cost_model, *key[-2:])
        found[node] = node_class
    return found


def _passes(nodes: Nodes) -> dict[Node, float]:
    """Charge a fused chain of elementwise ops once: to its last op, for a read and a write."""
    stored: set[Value] = set()
    found = {}
    for node in reversed([*flattened(nodes.items)]):
        name = node.op.name if node.op else ""
        if name in _ELEMENTWISE:
            found[node] = _FUSED if stored.isdisjoint(node.writes) else 2
        elif name in VIEWS:
            stored.update(() if stored.isdisjoint(node.writes) else node.reads)
        elif not (node.op and is_reduction(node.op)):
            stored.update(node.reads)
        elif tuple(node.op.params["axes"]) == (node.reads[0].ndim - 1,):
            found[node] = _FUSED  # As in a norm or a softmax.
    return found


def _parameters(node: Node) -> Hashable:
    """Return what else an op's cost depends on."""
    if node.op is None or node.role is not Role.OP:
        return None
    if not (node.rule.calls or is_matmul(node.op, node.rule)):
        return node.op.primitive
    try:
        hash(found := (node.op.primitive, *node.op.params.items()))
    except TypeError:
        return node.op
    return found
