"""Collectives that reduce: each algorithm with its cost, and the choice between them."""

from __future__ import annotations

import collections
import functools
import math

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives import circulant
from reshard.collectives.base import GroupCollective, Load
from reshard.collectives.group import Group
from reshard.collectives.reductions import MAX, MIN, PROD, SUM, Reduction
from reshard.collectives.schedules import broadcast_rounds, chunk_count, skips
from reshard.collectives.wire import from_bits, to_bits
from reshard.layout.cuts import Ints
from reshard.options import Options

_NATIVE = {SUM: lax.psum, MAX: lax.pmax, MIN: lax.pmin}


@attrs.frozen
class Reducer(GroupCollective):
    reduction: Reduction

    def _coding(self, encoded: int, decoded: int, itemsize: int) -> tuple[int, int]:
        """Return the bytes copied and held to encode and to decode this many elements."""
        wire = self.reduction.wire_itemsize
        before = encoded * wire * self.reduction.encodes
        held = before + decoded * wire * self.reduction.decodes
        return before + decoded * itemsize * self.reduction.decodes, held


@attrs.frozen
class ReduceScatter(Reducer):
    """Row `rank`, reduced over the group. JAX scatters only sums; the rest swap rows first."""

    takes_rows = True

    @property
    def name(self) -> str:
        return "psum_scatter" if self.reduction.operator is SUM else "all_to_all and reduce"

    def run(self, x: Array, part: int) -> Array:
        terms = self.reduction.encode(x)
        if self.reduction.operator is SUM:
            total = lax.psum_scatter(terms.reshape(-1), self.group.names, tiled=True)
        else:
            rows = lax.all_to_all(terms, self.group.names, 0, 0, tiled=True)
            total = functools.reduce(self.reduction.combine, jnp.unstack(rows))
        return self.reduction.decode(total)

    def load(self, elements: int, itemsize: int) -> Load:
        size, row = self.group.size, elements * self.reduction.wire_itemsize
        copied, held = self._coding(size * elements, elements, itemsize)
        if self.reduction.operator is SUM:
            return Load(1, (size - 1) * row, copied + row, held)
        return Load(1, (size - 1) * row, copied + (size + 2) * row, held + 2 * size * row)


@attrs.frozen
class CirculantReduceScatter(Reducer):
    """Row `rank`, reduced over the group in ceil(log2 p) rounds."""

    takes_rows = True

    @property
    def name(self) -> str:
        return "circulant reduce-scatter"

    @property
    def crowd(self) -> int:
        return self.group.mesh.size

    def run(self, x: Array, part: int) -> Array:
        terms = self.reduction.encode(x)
        total = circulant.reduce_scatter(terms, self.group, self.reduction.combine)
        return self.reduction.decode(total)

    def load(self, elements: int, itemsize: int) -> Load:
        size, row = self.group.size, elements * self.reduction.wire_itemsize
        copied, held = self._coding(size * elements, elements, itemsize)
        rounds = len(skips(size)) - 1
        return Load(rounds, (size - 1) * row, copied + 4 * size * row, held + 4 * size * row)

    def messages(self, elements: int, itemsize: int) -> Ints:
        return circulant.messages(self.group.size, elements * self.reduction.wire_itemsize, 1)


@attrs.frozen
class AllReduce(Reducer):
    """The payload, reduced over the group by JAX's own collective."""

    @property
    def name(self) -> str:
        return _NATIVE[self.reduction.operator].__name__

    def run(self, x: Array, part: int) -> Array:
        total = _NATIVE[self.reduction.operator](self.reduction.encode(x), self.group.names)
        return self.reduction.decode(total)

    def load(self, elements: int, itemsize: int) -> Load:
        size, wire = self.group.size, elements * self.reduction.wire_itemsize
        copied, held = self._coding(elements, elements, itemsize)
        return Load(1, round(2 * (size - 1) * wire / size), copied, held)


@attrs.frozen
class ScatterGather(Reducer):
    """An all-reduce as a reduce-scatter and an all-gather, which decodes only one row."""

    is_circulant: bool

    @property
    def name(self) -> str:
        return "circulant all-reduce" if self.is_circulant else "all_to_all and all_gather"

    @property
    def crowd(self) -> int:
        return self._scatter.crowd

    @property
    def _scatter(self) -> Reducer:
        kind = CirculantReduceScatter if self.is_circulant else ReduceScatter
        return kind(self.group, self.reduction)

    def run(self, x: Array, part: int) -> Array:
        row = to_bits(self._scatter.run(_as_rows(x, self.group.size), part))
        if self.is_circulant:
            rows = circulant.all_gather(row, self.group)
        else:
            rows = lax.all_gather(row, self.group.names)
        return from_bits(rows.reshape(-1)[: x.size], x.dtype)

    def load(self, elements: int, itemsize: int) -> Load:
        size = self.group.size
        row = math.ceil(elements / size)
        first, whole = self._scatter.load(row, itemsize), size * row * itemsize
        copied = first.copied + (4 * whole if self.is_circulant else row * itemsize)
        received = first.received + (size - 1) * row * itemsize
        return Load(2 * first.rounds, received, copied, first.scratch + whole)

    def messages(self, elements: int, itemsize: int) -> Ints | None:
        size = self.group.size
        row = math.ceil(elements / size)
        first = self._scatter.messages(row, itemsize)
        if first is None:
            return None
        return np.concatenate([first, circulant.messages(size, row * itemsize, -1)])


@attrs.frozen
class PipelinedAllReduce(Reducer):
    """An all-reduce as a reduction to rank 0 and a broadcast, both pipelined in chunks."""

    chunk_bytes: int

    @property
    def name(self) -> str:
        return "pipelined all-reduce"

    @property
    def crowd(self) -> int:
        return self.group.mesh.size

    def run(self, x: Array, part: int) -> Array:
        terms = self.reduction.encode(_as_rows(x, self._chunks(x.size)))
        total = self.reduction.decode(circulant.reduce(terms, self.group, self.reduction.combine))
        rows = circulant.broadcast(to_bits(total), self.group)
        return from_bits(rows.reshape(-1)[: x.size], x.dtype)

    def load(self, elements: int, itemsize: int) -> Load:
        count, wire = self._chunks(elements), self.reduction.wire_itemsize
        row, rounds = math.ceil(elements / count), broadcast_rounds(self.group.size, count)
        inbox: collections.Counter[int] = collections.Counter()
        for message in (message for messages in rounds for message in messages):
            inbox[message.sender] += row * wire
            inbox[message.receiver] += row * itemsize
        copied, held = self._coding(elements, elements, itemsize)
        copied += (count + 6 * len(rounds)) * row * wire
        return Load(
            2 * len(rounds), max(inbox.values()), copied, held + (2 * count + 3) * row * wire
        )

    def messages(self, elements: int, itemsize: int) -> Ints:
        count, wire = self._chunks(elements), self.reduction.wire_itemsize
        row, rounds = math.ceil(elements / count), broadcast_rounds(self.group.size, count)
        down = [(m.sender, m.receiver, row * itemsize) for sent in rounds for m in sent]
        return np.array([*((receiver, sender, row * wire) for sender, receiver, _ in down), *down])

    def _chunks(self, elements: int) -> int:
        return chunk_count(elements, self.reduction.wire_itemsize, self.chunk_bytes)


def all_reducers(group: Group, reduction: Reduction, options: Options) -> list[Reducer]:
    """Return the all-reduces that the options allow, of which the cheapest is taken."""
    native: Reducer = AllReduce(group, reduction)
    if reduction.operator is PROD:
        native = ScatterGather(group, reduction, is_circulant=False)
    ring = ScatterGather(group, reduction, is_circulant=True)
    # The pipelined one has more rounds and more bytes than the circulant, so auto never asks.
    choices: dict[str, list[Reducer]] = {
        "auto": [native, ring],
        "native": [native],
        "circulant": [ring],
        "pipelined": [PipelinedAllReduce(group, reduction, options.chunk_bytes)],
    }
    return choices[options.all_reduce]


def reduce_scatterers(group: Group, reduction: Reduction, options: Options) -> list[Reducer]:
    """Return the reduce-scatters that the options allow, of which the cheapest is taken."""
    native, ring = ReduceScatter(group, reduction), CirculantReduceScatter(group, reduction)
    if options.all_reduce == "circulant":
        return [ring]
    return [native, ring] if options.all_reduce == "auto" else [native]


def _as_rows(x: Array, count: int) -> Array:
    return jnp.pad(x, (0, -x.size % count)).reshape(count, -1)
