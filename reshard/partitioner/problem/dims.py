"""Dims that run together through a whole program, as a model's batch or its heads do."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from reshard.ir.graph import Value
from reshard.layout.geometry import Chain
from reshard.partitioner.problem.nodes import Node
from reshard.rules.factors import Factor, Regrouped, Seed, chains_of, plainly

ValueDim: TypeAlias = tuple[Value, int]


class AlignedDims:
    """A union-find of the dims that run together, with the cuts that the user gave each set.

    Args:
        through: The kind of factor whose dims count as running together.
    """

    def __init__(self, nodes: Iterable[Node], through: type[Factor] = Factor) -> None:
        self._parents: dict[ValueDim, ValueDim] = {}
        given: list[tuple[ValueDim, Chain]] = []
        for node in nodes:
            values = (*node.reads, *node.writes)
            for factor in (factor for factor in node.rule.factors if isinstance(factor, through)):
                first, *others = ((values[tensor], dim) for tensor, dim in running_together(factor))
                for other in others:
                    self._join(first, other)
            for value, spec in node.given:
                given += [((value, dim), c) for dim, c in enumerate(chains_of(spec)) if c]
        self._chains: dict[ValueDim, dict[Chain, None]] = collections.defaultdict(dict)
        for dim, chain in given:
            self._chains[self.root(dim)][plainly(chain)] = None

    def seeds(self, node: Node) -> Iterator[Seed]:
        """Yield each such cut of each dim of a node's operands."""
        for number, value in enumerate(node.reads):
            for dim in range(value.ndim):
                for chain in self._chains.get(self.root((value, dim)), ()):
                    yield number, tuple(chain if d == dim else () for d in range(value.ndim))

    def root(self, dim: ValueDim) -> ValueDim:
        """Return the one dim that stands for all those that run together with this."""
        path = []
        while dim in self._parents:
            path.append(dim)
            dim = self._parents[dim]
        self._parents.update(dict.fromkeys(path, dim))
        return dim

    def _join(self, first: ValueDim, second: ValueDim) -> None:
        if (first := self.root(first)) != (second := self.root(second)):
            self._parents[second] = first


def running_together(factor: Factor) -> Iterable[tuple[int, int]]:
    """Where dims are regrouped, only the major ones of both sides are cut alike."""
    if isinstance(factor, Regrouped):
        return factor.slots[0], factor.slots[len(factor.before)]
    return factor.slots
