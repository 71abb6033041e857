"""`Record`: decisions as numbers and text, which another trace, host or release can take up."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard.ir.graph import Value
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.auto.decisions import Decisions
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.problem.nodes import Node, Nodes, Role, flattened
from reshard.partitioner.recompute.rewriting import Recomputation
from reshard.partitioner.schedule.regather import Retention
from reshard.rules.factors import chains_of
from reshard.rules.rule import Rule, Strategy
from reshard.rules.strategies import Pending, blank_of, strategies, whole
from reshard.utils.caches import cached


class Operation(NamedTuple):
    """Nodes that are alike. Each tensor is its type, a space, and its layout.

    Attributes:
        at: Their numbers, in the order of the program.
    """

    op: str
    line: str
    reads: list[str]
    writes: list[str]
    at: list[int]


class Record(NamedTuple):
    """`Decisions`, with each value as its number among all that the nodes write.

    Attributes:
        results: The layout of each result of the graph.
        digest: Of the nodes' rules and layouts. While it holds, they are known to agree.
    """

    operations: list[Operation]
    results: list[str]
    retention: str
    kept: list[int]
    keeps_clones: bool
    recomputed: list[list[int]]
    offloaded: list[int]
    defers_all: bool
    digest: str

    def decisions(self, chooser: Chooser) -> tuple[Decisions, list[TensorSpec]] | None:
        """Return the decisions and the results' layouts, unless the graph or a pin is another."""
        nodes, mesh = _inner(chooser.nodes), chooser.mesh
        entries = {number: one for one in self.operations for number in one.at}
        if entries.keys() != {*range(len(nodes))} or len(self.results) != len(
            chooser.graph.outputs
        ):
            return None
        layout = functools.cache(functools.partial(TensorDistAttr, mesh))
        known: dict[tuple[int, Rule], Strategy] = {}
        chosen = {}
        for number, node in enumerate(nodes):
            entry = entries[number]
            tensors = [text.partition(" ") for text in (*entry.reads, *entry.writes)]
            values = (*node.reads, *node.writes)
            if entry.op != _name(node) or [t[0] for t in tensors] != [*map(type_of, values)]:
                return None
            if (at := known.get(key := (id(entry), node.rule))) is None:
                pairs = zip(values, tensors, strict=True)
                specs = tuple(with_layout(whole(v, mesh), layout(t[2])) for v, t in pairs)
                at = known[key] = Strategy(specs[: len(node.reads)], specs[len(node.reads) :])
            if node.role is Role.ARGUMENT and node.rule.only not in (None, at):
                return None
            chosen[node] = node.rule.only or at
        if _digest(nodes, self.operations) != self.digest and not all(
            map(_is_allowed, chosen.items())
        ):
            return None
        ends = []
        for number, (value, text) in enumerate(
            zip(chooser.graph.outputs, self.results, strict=True)
        ):
            ends.append(spec := with_layout(whole(value, mesh), layout(text)))
            if end := chooser.nodes.results.get(number):
                ends[-1] = end.constraint(spec) if end.constraint else end.given[0][1]
        written = dict(enumerate(value for node in nodes for value in node.writes))

        def named(numbers: Sequence[int]) -> tuple[Value, ...]:
            return tuple(written[number] for number in numbers if number in written)

        recomputation = Recomputation(
            tuple(map(named, self.recomputed)), frozenset(named(self.offloaded))
        )
        retention, kept = Retention[self.retention.upper()], named(self.kept)
        found = Decisions(
            chosen, retention, kept, self.keeps_clones, recomputation, self.defers_all
        )
        return found, ends


def record_of(chooser: Chooser, decisions: Decisions) -> Record:
    nodes, alike = _inner(chooser.nodes), dict[object, Operation]()
    for number, node in enumerate(nodes):
        at, line = decisions.chosen[node], os.path.basename(node.op.source) if node.op else ""
        types = tuple([(value.shape, value.dtype) for value in (*node.reads, *node.writes)])
        if (key := (_name(node), line, at, types)) not in alike:
            reads, writes = (
                [f"{type_of(value)} {spec.dist_attr}" for value, spec in zip(*side, strict=True)]
                for side in ((node.reads, at.operands), (node.writes, at.results))
            )
            alike[key] = Operation(_name(node), line, reads, writes, [])
        alike[key].at.append(number)
    numbers = {value: n for n, value in enumerate(v for node in nodes for v in node.writes)}
    groups, offloaded = decisions.recomputation
    operations = [*alike.values()]
    return Record(
        operations,
        [str(spec.dist_attr) for spec in chooser.laid_graph(decisions.chosen).ends],
        decisions.retention.name.lower(),
        sorted(numbers[value] for value in decisions.kept),
        decisions.keeps_clones,
        [[numbers[value] for value in group] for group in groups],
        sorted(numbers[value] for value in offloaded),
        decisions.defers_all,
        _digest(nodes, operations),
    )


def type_of(value: Any) -> str:
    """Return the dtype and the shape of anything that has both, without a space."""
    return _type_text(value.shape, value.dtype)


@cached(4096)
def _type_text(shape: tuple[int, ...], dtype: object) -> str:
    return f"{dtype}{list(shape)}".replace(" ", "")


def _name(node: Node) -> str:
    return node.op.name if node.op else f"({node.role.name.lower()})"


def _inner(nodes: Nodes) -> list[Node]:
    results = set(nodes.results.values())
    return [node for node in flattened(nodes.items) if node not in results]


def _digest(nodes: Sequence[Node], operations: Sequence[Operation]) -> str:
    digest, texts = hashlib.sha256(), dict[Rule, bytes]()
    for rule in (node.rule for node in nodes if node.op):
        if rule not in texts:
            texts[rule] = repr((rule.factors, rule.reduce, rule.linear)).encode()
        digest.update(texts[rule])
    digest.update(repr([one._replace(line="") for one in operations]).encode())
    return digest.hexdigest()


def _is_allowed(pair: tuple[Node, Strategy]) -> bool:
    """Whether a node gives the right values if it runs in some layouts."""
    node, at = pair
    specs = (*at.operands, *at.results)
    if node.role is Role.PIN or not specs:
        return len({*specs}) <= 1
    seeds = tuple((n, chains_of(spec)) for n, spec in enumerate(specs) if any(chains_of(spec)))
    pending = tuple(
        Pending(n, spec.geometry.partial_axes, kind)
        for n, spec in enumerate(at.operands)
        if (kind := spec.geometry.reduce_type)
    )
    blank = blank_of(node.reads, node.writes, specs[0].process_mesh)
    return at in strategies(node.rule, blank, seeds, pending)
