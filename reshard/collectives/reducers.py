"""Collectives that reduce: each algorithm with its work, and the choice between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.base import Collective, Work
from reshard.collectives.group import Group, levels_of
from reshard.collectives.moves import AllGather, AllToAll, CirculantAllGather
from reshard.collectives.permute import permute_in, shift
from reshard.collectives.reductions import MAX, MIN, PROD, SUM, Reduction
from reshard.collectives.schedules import (
    Message,
    broadcast_rounds,
    chunk_count,
    circulant_rounds,
    reduce_rounds,
)
from reshard.collectives.traffic import InGroups, Pattern, Sends
from reshard.collectives.wire import from_bits, to_bits
from reshard.hardware.links import Links
from reshard.utils.caches import cached

_NATIVE = {SUM: lax.psum, MAX: lax.pmax, MIN: lax.pmin}


@attrs.frozen
class Reducer(Collective):
    reduction: Reduction

    reduces = True

    def coding(self, itemsize: int, elements: int) -> Work:
        """Return the work of encoding all rows of this many elements, and of decoding one."""
        wire = self.reduction.wire_itemsize
        before = self.rows * elements * wire * self.reduction.encodes
        after = elements * self.reduction.decodes
        return Work([], before + after * itemsize, before + after * wire)


@attrs.frozen
class ReduceScatter(Reducer):
    """Each member gets its own row, reduced: by `psum_scatter`, or else after an all-to-all."""

    takes_rows = True

    @property
    def swaps_rows(self) -> bool:
        return self.reduction.operator is not SUM or self.links.avoids_psum_scatter

    @property
    def name(self) -> str:
        return "all_to_all and reduce" if self.swaps_rows else "psum_scatter"

    def run(self, *parts: Array) -> list[Array]:
        terms = self.reduction.encode(parts[0])
        if self.swaps_rows:
            (rows,) = AllToAll(self.group, self.links).run(terms)
            total = functools.reduce(self.reduction.combine, jnp.unstack(rows))
        else:
            total = self.group.call(lax.psum_scatter, terms.reshape(-1), tiled=True)
        return [self.reduction.decode(total)]

    def work(self, itemsize: int, *elements: int) -> Work:
        size, wire = self.group.size, self.reduction.wire_itemsize
        coding, row = self.coding(itemsize, elements[0]), elements[0] * wire
        if self.swaps_rows:
            swap = AllToAll(self.group, self.links).work(wire, *elements)
            return coding.then(swap).then(Work([], (size + 1) * row, 2 * size * row))
        pattern = Pattern.ROUTED if self.links.machine.backend.is_hierarchical else Pattern.DIRECT
        traffic = InGroups(self.group, (size - 1) * row, pattern, turns=2)
        return coding.then(Work([traffic], self.own_copy(row)))


@attrs.frozen
class CirculantReduceScatter(Reducer):
    """Bruck's all-gather run backwards: a reduce-scatter in ceil(log2 p) rounds of `ppermute`."""

    name = "circulant reduce-scatter"
    takes_rows = True

    def run(self, *parts: Array) -> list[Array]:
        held = jnp.roll(self.reduction.encode(parts[0]), -self.group.rank(), axis=0)
        for skip, rows in reversed(circulant_rounds(self.group.size)):
            received = shift(self.group, held[skip : skip + rows], skip, self.links)
            held = jnp.concatenate([self.reduction.combine(held[:rows], received), held[rows:skip]])
        return [self.reduction.decode(held[0])]

    def work(self, itemsize: int, *elements: int) -> Work:
        size, row = self.group.size, elements[0] * self.reduction.wire_itemsize
        rounds = circulant_rounds(size)
        traffic = [InGroups(self.group, rows * row, Pattern.SHIFT, skip) for skip, rows in rounds]
        return self.coding(itemsize, elements[0]).then(
            Work(traffic, 4 * size * row, 4 * size * row)
        )


@attrs.frozen
class TwoLevelReduceScatter(Reducer):
    """A hierarchical reduce-scatter: intra-host first, so that only a host's total leaves it."""

    intra_host: Collective
    inter_host: Collective
    ranks: tuple[int, ...]
    """The order in which `intra_host` takes the rows."""

    name = "two-level reduce-scatter"
    takes_rows = True

    def run(self, *parts: Array) -> list[Array]:
        terms = self.reduction.encode(parts[0][np.array(self.ranks)])
        (of_host,) = self.intra_host.run(terms.reshape(self.intra_host.group.size, -1))
        (total,) = self.inter_host.run(of_host.reshape(self.inter_host.group.size, -1))
        return [self.reduction.decode(total)]

    def work(self, itemsize: int, *elements: int) -> Work:
        size, hosts, (row,) = self.group.size, self.inter_host.group.size, elements
        wire = self.reduction.wire_dtype.itemsize
        words = row * self.reduction.wire_itemsize // wire
        ordering = Work([], size * row * itemsize, size * row * itemsize + hosts * words * wire)
        both = self.intra_host.work(wire, hosts * words).then(self.inter_host.work(wire, words))
        return self.coding(itemsize, row).then(ordering).then(both)


@attrs.frozen
class AllReduce(Reducer):
    """The payload, reduced over the group by JAX's own collective."""

    is_merged_by_xla = True

    @property
    def name(self) -> str:
        return _NATIVE[self.reduction.operator].__name__

    def run(self, *parts: Array) -> list[Array]:
        total = self.group.call(_NATIVE[self.reduction.operator], self.reduction.encode(parts[0]))
        return [self.reduction.decode(total)]

    def work(self, itemsize: int, *elements: int) -> Work:
        size, wire = self.group.size, elements[0] * self.reduction.wire_itemsize
        received = round(2 * (size - 1) * wire / size)
        traffic = InGroups(self.group, received, Pattern.ROUTED, is_all_reduce=True)
        return self.coding(itemsize, elements[0]).then(Work([traffic]))


@attrs.frozen
class ScatterGather(Collective):
    """Rabenseifner's all-reduce: a reduce-scatter and an all-gather. A member decodes one row."""

    name: str
    scatter: Collective
    gather: Collective

    reduces = True

    def run(self, *parts: Array) -> list[Array]:
        (x,) = parts
        (row,) = self.scatter.run(_as_rows(x, self.group.size))
        (rows,) = self.gather.run(to_bits(row))
        return [from_bits(rows.reshape(-1)[: x.size], x.dtype)]

    def work(self, itemsize: int, *elements: int) -> Work:
        row = math.ceil(elements[0] / self.group.size)
        padding = Work([], scratch=self.group.size * row * itemsize)
        return padding.then(self.scatter.work(itemsize, row)).then(self.gather.work(itemsize, row))


@attrs.frozen
class TwoLevelAllReduce(Reducer):
    """A hierarchical all-reduce: scatter in each host, all-reduce between hosts, and gather."""

    intra_host: Collective
    inter_host: Collective

    name = "two-level all-reduce"

    def run(self, *parts: Array) -> list[Array]:
        terms = self.reduction.encode(parts[0])
        (of_host,) = self.intra_host.run(_as_rows(terms, self.intra_host.group.size))
        (row,) = self.inter_host.run(of_host)
        (rows,) = AllGather(self.intra_host.group, self.links).run(to_bits(row))
        return [self.reduction.decode(from_bits(rows.reshape(-1)[: terms.size], terms.dtype))]

    def work(self, itemsize: int, *elements: int) -> Work:
        wire, size = self.reduction.wire_dtype.itemsize, elements[0] * self.reduction.wire_itemsize
        row = math.ceil(size / wire / self.intra_host.group.size)
        work = self.coding(itemsize, elements[0]).then(Work([], scratch=2 * size))
        gather = AllGather(self.intra_host.group, self.links)
        for collective in (self.intra_host, self.inter_host, gather):
            work = work.then(collective.work(wire, row))
        return work


@attrs.frozen
class PipelinedAllReduce(Reducer):
    """An all-reduce as a reduction to rank 0 and a broadcast, both pipelined in chunks."""

    chunk_bytes: int

    name = "pipelined all-reduce"

    def run(self, *parts: Array) -> list[Array]:
        (x,) = parts
        count, size = self._chunks(x.size), self.group.size
        terms = self.reduction.encode(_as_rows(x, count))
        total = self._sent(terms, reduce_rounds(size, count), self.reduction.combine)
        bits = to_bits(self.reduction.decode(total))
        rows = self._sent(bits, broadcast_rounds(size, count), lambda _, new: new)
        return [from_bits(rows.reshape(-1)[: x.size], x.dtype)]

    def work(self, itemsize: int, *elements: int) -> Work:
        count, wire = self._chunks(elements[0]), self.reduction.wire_itemsize
        row, rounds = math.ceil(elements[0] / count), broadcast_rounds(self.group.size, count)
        ranks = np.array([message[:2] for messages in rounds for message in messages])
        upper, lower = (self.group.members[:, column].ravel() for column in ranks.T)
        sizes = np.repeat([row * wire, row * itemsize], len(upper))
        sends = Sends(np.append(lower, upper), np.append(upper, lower), sizes, 2 * len(rounds))
        chunks = Work([sends], (count + 6 * len(rounds)) * row * wire, (2 * count + 3) * row * wire)
        return self.coding(itemsize, elements[0]).then(chunks)

    def _sent(
        self, rows: Array, rounds: Sequence[Sequence[Message]], merge: Callable[..., Array]
    ) -> Array:
        """Send rows as a schedule says. A row that arrives is merged with the receiver's own."""
        table = np.zeros((self.group.size, len(rounds), 3), np.int64)
        for number, messages in enumerate(rounds):
            for message in messages:
                table[message.sender, number, 0] = message.block
                table[message.receiver, number, 1:] = message.block, 1
        mine = self.group.look_up(table)
        for number, messages in enumerate(rounds):
            send, slot, receives = (mine[number, column] for column in range(3))
            senders, receivers, _ = np.array(messages).T
            outgoing = lax.dynamic_index_in_dim(rows, send)
            received = permute_in(self.group, outgoing, senders, receivers, self.links)
            old = lax.dynamic_index_in_dim(rows, slot)
            new = jnp.where(receives == 1, merge(old, received), old)
            rows = lax.dynamic_update_index_in_dim(rows, new, slot, 0)
        return rows

    def _chunks(self, elements: int) -> int:
        return chunk_count(elements, self.reduction.wire_itemsize, self.chunk_bytes)


@cached(1024)
def reduce_scatters(
    group: Group, links: Links, reduction: Reduction, algorithm: str
) -> list[Collective]:
    """Return the reduce-scatters that `Options.all_reduce` allows. The cheapest is taken."""
    ring = CirculantReduceScatter(group, links, reduction)
    at_once = ReduceScatter(group, links, reduction)
    # JAX cannot vmap an all-to-all among listed groups.
    native = ring if at_once.swaps_rows and group.listed else at_once
    if algorithm != "auto":
        return [ring if algorithm == "circulant" else native]
    choices: list[Collective] = [native, ring]
    if levels := levels_of(group, links):
        encoded = reduction.of_encoded
        (intra_host,) = reduce_scatters(levels.intra_host, links, encoded, "native")
        for inter_host in reduce_scatters(levels.inter_host, links, encoded, algorithm):
            choices.append(
                TwoLevelReduceScatter(group, links, reduction, intra_host, inter_host, levels.ranks)
            )
    return choices


@cached(1024)
def all_reduces(
    group: Group, links: Links, reduction: Reduction, algorithm: str, chunk_bytes: int
) -> list[Collective]:
    """Return the all-reduces that `Options.all_reduce` allows. The cheapest is taken."""
    if algorithm == "pipelined":  # It has more rounds and bytes than the others, so auto skips it.
        return [PipelinedAllReduce(group, links, reduction, chunk_bytes)]
    plain, ring, *_ = reduce_scatters(group, links, reduction, "auto")
    joined = functools.partial(ScatterGather, group, links)
    native: Collective = AllReduce(group, links, reduction)
    if reduction.operator is PROD:
        native = joined("all_to_all and all_gather", plain, AllGather(group, links))
    by_shifts = joined("circulant all-reduce", ring, CirculantAllGather(group, links))
    if algorithm != "auto":
        return [native if algorithm == "native" else by_shifts]
    choices = [native, by_shifts]
    if levels := levels_of(group, links):
        encoded = reduction.of_encoded
        (intra_host,) = reduce_scatters(levels.intra_host, links, encoded, "native")
        for inter_host in all_reduces(levels.inter_host, links, encoded, algorithm, chunk_bytes):
            choices.append(TwoLevelAllReduce(group, links, reduction, intra_host, inter_host))
    return choices


def _as_rows(x: Array, count: int) -> Array:
    return jnp.pad(x, (0, -x.size % count)).reshape(count, -1)
