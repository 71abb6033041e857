"""Which moves can run behind matmuls, and how much of their time stays exposed all the same."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from reshard.hardware.machine import can_overlap
from reshard.ir.graph import Value
from reshard.partitioner.problem.choices import Choices
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.problem.nodes import Node, Nodes, Role, flattened
from reshard.partitioner.problem.work import is_matmul, work_seconds

_LEAST_EXPOSED = 1 / 8
"""A hidden move still takes memory, and takes links from others."""


def _is_matmul(node: Node) -> bool:
    return bool(node.op and is_matmul(node.op, node.rule))


def before_matmuls(nodes: Nodes) -> set[Value]:
    """Return the values that a matmul or the next turn of a loop waits for."""
    found: set[Value] = set()
    for node in reversed([*flattened(nodes.items)]):
        if _is_matmul(node) or not found.isdisjoint(node.writes):
            found.update(node.reads)
    for node in reversed([*flattened(nodes.items)]):  # A carry is listed before its loop's body.
        if not found.isdisjoint(node.writes):
            found.update(node.reads)
    return found


def hideable(nodes: Nodes) -> set[Value]:
    """Return the weights on their way to a matmul, and the gradients on their way from one."""
    needed, weights, gradients = before_matmuls(nodes), set[Value](), set[Value]()
    for node in flattened(nodes.items):
        is_light = len(node.reads) == 1 and node.role not in (Role.STACK, Role.CARRY)
        if node.role is Role.ARGUMENT or (is_light and node.reads[0] in weights):
            weights.update(node.writes)
        elif _is_matmul(node) or (is_light and node.reads[0] in gradients):
            gradients.update(node.writes)
    stacks = {node.reads[0] for node in flattened(nodes.items) if node.role is Role.ROWS}
    return (weights & needed) - stacks | (gradients - needed)


def exposed_repeats(
    nodes: Nodes, choices: Choices, picks: Sequence[int], cost_model: CostModel
) -> Mapping[Value, float] | None:
    """Return how often each value's moves count, given how much the matmuls of some picks hide.

    It is None if they hide less than half, or if nothing can be hidden.
    """
    if not can_overlap(machine := cost_model.options.machine):
        return None
    values = hideable(nodes)
    sending = sum(choices.price_of_moves(value, picks) for value in values)
    computing = sum(
        node.repeats * cost_model.of_work(work_seconds(node.op, node.rule, at, machine))
        for node, at in choices.chosen(picks).items()
        if node.op and _is_matmul(node)
    )
    if not sending or computing < sending / 2:
        return None
    # A power of two keeps the prices whole.
    share = 2.0 ** math.ceil(math.log2(max(1 - computing / sending, _LEAST_EXPOSED)))
    return {v: times * share if v in values else times for v, times in nodes.repeats.items()}
