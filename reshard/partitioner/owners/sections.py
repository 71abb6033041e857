"""Sections: the runs of whole-matrix work in a graph, such as one Newton-Schulz iteration.

A section is a connected set of matmuls and factorisations, with the ops between them. The ops
before and after it, such as the update of a momentum, work element by element on shards. They join
it only where fewer bytes then cross its border.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reshard.ir.graph import Graph, Op, Value
from reshard.partitioner.owners.matrices import (
    Origins,
    is_matrix,
    is_matrix_op,
    must_stay,
    ops_within,
)


class Section(NamedTuple):
    """Whole-matrix work that could run on one device.

    Attributes:
        graph: Its ops, after copies of those that prepare their operands.
        own: The ops that it replaces.
    """

    graph: Graph
    own: tuple[Op, ...]
    level: int


class Sections:
    """The sections of one graph, without those inside its loops and branches.

    Args:
        is_narrow: Let each section work on only one matrix and on what is made from it. That tells
            sections apart which a model, or a norm of all updates, would otherwise join into one.

    Attributes:
        levels: A number for each op, which never falls along the flow of data. It becomes odd at a
            matmul or a factorisation, and even again at an op that must stay where it is. So the
            sections of one level do not depend on each other.
    """

    def __init__(self, graph: Graph, is_narrow: bool) -> None:
        self._graph, self._origins = graph, Origins(graph)
        self._subjects: dict[Value, Value] = {}
        """In a narrow section, the matrix that each value is made from."""
        self._places = {op: place for place, op in enumerate(graph.ops)}
        self._heavy: set[Op] = set()
        self.levels: dict[Op, int] = {}
        self._value_levels: dict[Value, int] = {}
        self._readers: dict[Value, set[Op | None]] = collections.defaultdict(set)
        last_effect = 0
        for op in graph.ops:
            level = max((self._value_levels.get(value, 0) for value in op.reads), default=0)
            is_heavy = any(map(is_matrix_op, ops_within(op)))
            if op.has_effects:
                level = last_effect = max(level + level % 2, last_effect)
            elif (is_heavy or level % 2) and (
                must_stay(op) or (is_narrow and not self._has_one_subject(op, level | 1, is_heavy))
            ):
                level += level % 2
            elif is_heavy:
                level |= 1
                self._heavy.add(op)
            self.levels[op] = level
            self._value_levels.update(dict.fromkeys(op.outputs, level))
            for value in op.reads:
                self._readers[value].add(op)
        for value in graph.outputs:
            self._readers[value].add(None)

    def _has_one_subject(self, op: Op, level: int, is_heavy: bool) -> bool:
        """Whether an op begins the work on one matrix or goes on with it, which is then noted."""
        origins = self._origins
        inside = [value for value in op.reads if self._value_levels.get(value) == level]
        subjects = {self._subjects[value] for value in inside}
        if is_heavy:
            subjects.update(origins.root(v) for v in origins.matrices_read(op) if v not in inside)
        if len(subjects) != 1:
            return False
        self._subjects.update(dict.fromkeys(op.outputs, subjects.pop()))
        return True

    def __iter__(self) -> Iterator[Section]:
        for ops in self._connected():
            work = [inner for op in ops for inner in ops_within(op) if is_matrix_op(inner)]
            is_one_matmul = [op.name for op in work] == ["dot_general"]
            if not is_one_matmul and any(map(self._origins.needs_a_whole_matrix, work)):
                own = [*ops, *self._best_ending(ops)]
                yield Section(self._as_graph(own), (*own,), self.levels[ops[0]])

    def _connected(self) -> Iterator[list[Op]]:
        """Yield the ops that data flows between, or that multiply one matrix, in their order."""
        neighbours: dict[Op, list[Op]] = {op: [] for op in self._graph.ops if op in self._heavy}
        first_readers: dict[tuple[Value, int], Op] = {}
        for op in (op for op in reversed(self._graph.ops) if op in neighbours):
            level = self.levels[op]
            linked = [
                self._origins.producers[v] for v in op.reads if self._value_levels.get(v) == level
            ]
            for value in self._origins.matrices_read(op) if op in self._heavy else ():
                linked.append(first_readers.setdefault((self._origins.root(value), level), op))
            for other in linked:
                neighbours[op].append(other)
                neighbours.setdefault(other, []).append(op)
        while neighbours:
            found, waiting = [], [next(iter(neighbours))]
            while waiting:
                if (op := waiting.pop()) in neighbours:
                    found.append(op)
                    waiting += neighbours.pop(op)
            yield sorted(found, key=self._places.__getitem__)

    def _best_ending(self, ops: Sequence[Op]) -> list[Op]:
        """Return the ops after a section that leave its results smallest, such as a last sum."""
        following = self._following(ops)
        endings = [following[:count] for count in range(len(following) + 1)]
        return min(endings, key=lambda more: sum(map(_bytes, self._results([*ops, *more]))))

    def _following(self, ops: Sequence[Op]) -> list[Op]:
        """Return the ops that go on from a section's results, and need no further matrix."""
        origins, level = self._origins, self.levels[ops[0]]
        made = {value for op in ops for value in op.outputs}
        roots = {origins.root(value) for op in ops for value in origins.matrices_read(op)}

        def can_follow(op: Op) -> bool:
            others = [value for value in op.reads if value not in made]
            return (
                self.levels[op] == level
                and made.isdisjoint(op.outputs)
                and all(self._value_levels.get(value, 0) < level for value in others)
                and all(v in made or origins.root(v) in roots for v in origins.matrices_read(op))
                and all(
                    is_matrix(v) and any(v.size == x.size for x in op.reads) for v in op.outputs
                )
            )

        found, waiting = [], [*made]
        while waiting:
            for op in self._readers[waiting.pop()]:
                if op and can_follow(op):
                    found.append(op)
                    made.update(op.outputs)
                    waiting += op.outputs
        return sorted(found, key=self._places.__getitem__)

    def _results(self, ops: Sequence[Op]) -> list[Value]:
        inside = set(ops)
        return [v for op in ops for v in op.outputs if not inside.issuperset(self._readers[v])]

    def _as_graph(self, own: Sequence[Op]) -> Graph:
        """Return a section with the ops before it, so that `x` and `x.T` enter as one matrix."""
        origins, ops = self._origins, [*own]
        paths: dict[Value, list[list[Value]]] = collections.defaultdict(list)
        for value in _operands(own):
            paths[origins.root(value)].append(origins.path(value))
        for alike in paths.values():
            common = next(value for value in alike[0] if all(value in path for path in alike))
            below = (value for path in alike for value in path[: path.index(common)])
            ops += self._producers_of(below)
        while more := self._producers_of(origins.generated.intersection(_operands(ops))):
            ops += more
        ops = sorted(set(ops), key=self._places.__getitem__)
        return Graph(_operands(ops), (*ops,), (*self._results(own),))

    def _producers_of(self, values: Iterable[Value]) -> list[Op]:
        return [self._origins.producers[value] for value in values]


def _operands(ops: Sequence[Op]) -> tuple[Value, ...]:
    return Graph((), (*ops,), ()).free


def _bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize
