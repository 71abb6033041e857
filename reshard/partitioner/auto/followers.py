"""Which nodes have a choice of their own. The others are cheap, and follow a neighbour."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reshard.ir.graph import Value
from reshard.partitioner.problem.nodes import Node, Role
from reshard.partitioner.problem.work import VIEWS, is_matmul, is_reduction

_ADDITIONS = ("add", "add_any", "sub")


class Lead(NamedTuple):
    """A tensor of one node lies as a tensor of another does. Operands are numbered first."""

    own: int
    node: Node
    other: int


class Followers:
    """Matmuls, arguments and carries choose, and so does the first op to need a matmul's sum.

    Any other op follows its largest operand. But a broadcast has nothing to follow in its new dims,
    so it follows its reader, and so does whatever is made only of such values.

    Args:
        returned: For each result that lies as an argument does, that argument.

    Attributes:
        leads: What each node follows. A node comes after the one that it follows.
        leaders: For each of those nodes, the node with a choice that it follows in the end.
        terms: The values that may be Partial.
    """

    def __init__(self, nodes: Sequence[Node], returned: Mapping[Value, Value]) -> None:
        self.leads: dict[Node, Lead] = {}
        self.terms: set[Value] = set()
        self._small_terms: set[Value] = set()
        self._spread: set[Value] = set()
        self._producers: dict[Value, tuple[Node, int]] = {}
        self._ages: dict[Value, int] = {}
        spreading: list[Node] = []
        readers: dict[Value, tuple[Node, int]] = {}
        for age, node in enumerate(nodes):
            if node.role is Role.PIN and node.writes and node.writes[0] in returned:
                self.leads[node] = Lead(0, *self._producers[returned[node.writes[0]]])
            elif self._chooses(node):
                pass
            elif (number := self._leading_operand(node)) is None:
                spreading.append(node)
                self._spread.update(node.writes)
            else:
                self.leads[node] = Lead(number, *self._producers[node.reads[number]])
            self._note_terms(node)
            for number, value in enumerate(node.reads):
                readers.setdefault(value, (node, number))
            for number, value in enumerate(node.writes, len(node.reads)):
                self._producers[value], self._ages[value] = (node, number), age
        for node in reversed(spreading):
            numbers = enumerate(node.writes, len(node.reads))
            if lead := next((Lead(n, *readers[v]) for n, v in numbers if v in readers), None):
                self.leads[node] = lead
        self.leaders: dict[Node, Node] = {}
        for node, lead in self.leads.items():
            self.leaders[node] = self.leaders.get(lead.node, lead.node)

    def adds_terms(self, node: Node) -> bool:
        """Whether it adds values that may all be Partial, so that one reduction can serve them."""
        return bool(node.op and node.op.name in _ADDITIONS and self.terms.issuperset(node.reads))

    def _chooses(self, node: Node) -> bool:
        op, rule = node.op, node.rule
        if node.role in (Role.ARGUMENT, Role.CARRY) or not node.writes or rule.only:
            return True
        if op and (is_matmul(op, rule) or rule.calls or op.name.startswith(("gather", "scatter"))):
            return True
        if is_view(node):
            return False
        needs_a_sum = any(v in self.terms and v not in self._small_terms for v in node.reads)
        return needs_a_sum or self.adds_terms(node) or not (rule.factors or node.constraint)

    def _leading_operand(self, node: Node) -> int | None:
        """Return the newest of the largest operands, unless the node is to follow its reader."""
        largest = max((value.size for value in node.reads), default=0)
        if node.op and largest < node.writes[0].size and node.op.name not in _JOINS:
            return None
        found = [
            number
            for number, value in enumerate(node.reads)
            if value.size == largest and value in self._producers and value not in self._spread
        ]
        return max(found, key=lambda number: self._ages[node.reads[number]], default=None)

    def _note_terms(self, node: Node) -> None:
        """The sum of a reduction is small, and so there is no need to choose how it is cut."""
        if node.rule.only:
            pairs = zip(node.writes, node.rule.only.results, strict=True)
            self.terms.update(value for value, spec in pairs if spec.geometry.partial_axes)
        elif self.adds_terms(node) or (is_view(node) and self.terms.intersection(node.reads)):
            self.terms.update(node.writes)
            if self._small_terms.issuperset(node.reads):
                self._small_terms.update(node.writes)
        elif node.op and node.rule.reduce and node.rule.reduced(len(node.reads)):
            self.terms.update(node.writes)
            if is_reduction(node.op):
                self._small_terms.update(node.writes)


_JOINS = ("concatenate", "pad", "stack")


def is_view(node: Node) -> bool:
    """Whether it only rearranges its one operand, so that terms pass it safely and at no cost."""
    is_same_size = len(node.reads) == 1 and [v.size for v in node.writes] == [node.reads[0].size]
    return bool(node.op and node.op.name in VIEWS and is_same_size and not node.rule.only)
