"""Collectives that only move data, and in which every member has the same role."""

from __future__ import annotations

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.base import Collective, Work
from reshard.collectives.group import Group, levels_of
from reshard.collectives.permute import shift
from reshard.collectives.schedules import circulant_rounds
from reshard.collectives.traffic import InGroups, Pattern
from reshard.hardware.links import Links
from reshard.utils.caches import cached


@attrs.frozen
class AllGather(Collective):
    """Every member's payload, stacked in rank order."""

    name = "all_gather"
    takes_any_shape = is_merged_by_xla = True

    def run(self, *parts: Array) -> list[Array]:
        (x,) = parts
        if x.ndim <= 1:
            return [self.group.call(lax.all_gather, x)]
        # Stacked directly, the rows would take the layout of whatever transposes them next.
        return [self.group.call(lax.all_gather, x, tiled=True).reshape(self.group.size, *x.shape)]

    def work(self, itemsize: int, *elements: int) -> Work:
        size, row = self.group.size, elements[0] * itemsize
        turns = 1.5 if size == 2 else 1
        return Work(
            [InGroups(self.group, (size - 1) * row, Pattern.ROUTED, turns=turns)],
            self.own_copy(row),
        )


@attrs.frozen
class CirculantAllGather(Collective):
    """Bruck's all-gather, on a circulant graph: ceil(log2 p) rounds of `ppermute`."""

    name = "circulant all-gather"
    takes_any_shape = True

    def run(self, *parts: Array) -> list[Array]:
        held = parts[0][None]
        for skip, rows in circulant_rounds(self.group.size):
            held = jnp.concatenate([held, shift(self.group, held[:rows], -skip, self.links)])
        return [jnp.roll(held, self.group.rank(), axis=0)]

    def work(self, itemsize: int, *elements: int) -> Work:
        row = elements[0] * itemsize
        whole = self.group.size * row
        rounds = circulant_rounds(self.group.size)
        traffic = [InGroups(self.group, rows * row, Pattern.SHIFT, -skip) for skip, rows in rounds]
        return Work(traffic, 4 * whole, 2 * whole)


@attrs.frozen
class TwoLevelAllGather(Collective):
    """A hierarchical all-gather: inter-host and then intra-host, so a row enters a host once."""

    inter_host: Collective
    intra_host: Collective
    ranks: tuple[int, ...]
    """Whose rows arrive, in order."""

    name = "two-level all-gather"
    takes_any_shape = True

    def run(self, *parts: Array) -> list[Array]:
        (rows,) = self.intra_host.run(*self.inter_host.run(*parts))
        return [rows.reshape(self.group.size, *parts[0].shape)[np.argsort(self.ranks)]]

    def work(self, itemsize: int, *elements: int) -> Work:
        row, hosts = elements[0] * itemsize, self.inter_host.group.size
        both = self.inter_host.work(itemsize, *elements).then(
            self.intra_host.work(itemsize, hosts * elements[0])
        )
        return both.then(Work([], self.group.size * row, (self.group.size + hosts) * row))


@cached(1024)
def all_gathers(group: Group, links: Links) -> list[Collective]:
    """Return the all-gathers worth weighing, of which the cheapest is taken."""
    native = AllGather(group, links)
    if not links.spans_hosts or links.machine.backend.is_hierarchical:
        return [native]
    if levels := levels_of(group, links):
        intra_host = AllGather(levels.intra_host, links)
        return [native] + [
            TwoLevelAllGather(group, links, inter_host, intra_host, levels.ranks)
            for inter_host in all_gathers(levels.inter_host, links)
        ]
    return [native, CirculantAllGather(group, links)]


@attrs.frozen
class AllToAll(Collective):
    """Row j of member i becomes row i of member j."""

    name = "all_to_all"
    takes_rows = takes_any_shape = True

    def run(self, *parts: Array) -> list[Array]:
        return [self.group.call(lax.all_to_all, parts[0], 0, 0, tiled=True)]

    def work(self, itemsize: int, *elements: int) -> Work:
        others, row = self.group.size - 1, elements[0] * itemsize
        # The more hosts there are, the more of them can send while one waits for its turn.
        hosts = (
            len(np.unique(self.links.hosts[self.group.members[0]])) if self.links.spans_hosts else 1
        )
        turns = 1 + 1 / max(hosts - 1, 1)
        return Work(
            [InGroups(self.group, others * row, Pattern.DIRECT, turns=turns)], self.own_copy(row)
        )
