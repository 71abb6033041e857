"""`ChosenLayouts`: the layouts of every op, in a form that another trace or host can take up."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from reshard.ir.graph import Value
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import with_layout
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.problem.nodes import Node, Nodes, flattened
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.rules.rule import Strategy
from reshard.rules.strategies import whole


class ChosenLayouts(NamedTuple):
    """It holds only numbers and text.

    Attributes:
        code: Stands for the nodes that they were chosen for.
        layouts: Those of each node's operands and results. Without any, the quick solver chooses.
        starts, ends: Those of the function's arguments, and of its results.
        kept: The nodes whose results keep their gathered copies, by their numbers.
    """

    code: str
    layouts: list[list[str]]
    starts: list[str]
    ends: list[str]
    kept: list[int]

    def is_for(self, chooser: Chooser) -> bool:
        """Whether they were chosen for this code, with its arguments in these layouts."""
        given = [str(spec.dist_attr) for node in chooser.nodes.arguments for _, spec in node.given]
        return given == self.starts and _code(_inner(chooser.nodes)) == self.code

    def schedule(self, chooser: Chooser) -> Schedule | None:
        """Return the schedule with these layouts, if there are any and the code is the same."""
        nodes = _inner(chooser.nodes)
        if not self.layouts or _code(nodes) != self.code:
            return None
        attrs = {
            text: TensorDistAttr(chooser.mesh, text)
            for text in set().union(self.ends, *self.layouts)
        }
        chosen = {}
        for node, texts in zip(nodes, self.layouts, strict=True):
            pairs = zip((*node.reads, *node.writes), texts, strict=True)
            specs = tuple(with_layout(whole(v, chooser.mesh), attrs[text]) for v, text in pairs)
            count = len(node.reads)
            chosen[node] = node.rule.only or Strategy(specs[:count], specs[count:])
        ends = []
        for number, (value, text) in enumerate(zip(chooser.graph.outputs, self.ends, strict=True)):
            ends.append(spec := with_layout(whole(value, chooser.mesh), attrs[text]))
            if end := chooser.nodes.results.get(number):
                ends[-1] = end.constraint(spec) if end.constraint else end.given[0][1]
        kept = {value for number in self.kept for value in nodes[number].writes}
        return chooser.schedule(chosen, Retention.THROUGH_LOOPS, kept, ends)


def chosen_layouts(
    nodes: Nodes, chosen: Mapping[Node, Strategy], kept: Collection[Value], schedule: Schedule
) -> ChosenLayouts:
    inner = _inner(nodes)
    specs = [(*chosen[node].operands, *chosen[node].results) for node in inner]
    texts = {spec: str(spec.dist_attr) for spec in set().union(*specs)}
    return ChosenLayouts(
        _code(inner),
        [[texts[spec] for spec in row] for row in specs],
        [str(spec.dist_attr) for _, spec in schedule.inputs],
        [str(spec.dist_attr) for _, spec in schedule.outputs],
        [number for number, node in enumerate(inner) if any(v in kept for v in node.writes)],
    )


def _inner(nodes: Nodes) -> list[Node]:
    results = set(nodes.results.values())
    return [node for node in flattened(nodes.items) if node not in results]


def _code(nodes: list[Node]) -> str:
    """Return a digest of all that decides whether a strategy is right for each node."""
    digest, texts = hashlib.sha256(), {}
    for node in nodes:
        values = tuple([(value.shape, value.dtype) for value in (*node.reads, *node.writes)])
        key = values, node.op and (node.op.name, node.rule.factors, node.rule.reduce)
        if key not in texts:
            texts[key] = repr(key).encode()
        digest.update(texts[key])
    return digest.hexdigest()
