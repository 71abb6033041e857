"""`NodeClass`: what equal nodes share, so that a model's layers are worked out only once."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Sequence

import attrs

from reshard.layout.changes import change_between
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel, calls_between, last_resort
from reshard.partitioner.problem.nodes import Node, Nodes, Role, flattened
from reshard.partitioner.problem.work import calls_of, flops_of, is_matmul, work_seconds
from reshard.rules.rule import GIVEN_RULE, Strategy
from reshard.rules.strategies import blank_of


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
    """

    def __init__(
        self, node: Node, blank: Strategy, repeats: Sequence[int], cost_model: CostModel
    ) -> None:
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
        seconds += work_seconds(node.op, node.rule, at, machine)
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
    found = {}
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
        )
        if (node_class := known.get(key)) is None:
            blank = blank_of(node.reads, node.writes, nodes.mesh)
            node_class = known[key] = NodeClass(node, blank, repeats, cost_model)
        found[node] = node_class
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
