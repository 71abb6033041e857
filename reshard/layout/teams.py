"""Replicas that forward data to each other, so that it crosses each inter-host link only once.

A team is the replicas of one new block on one host. Each member receives a share of what the
team lacks, and passes it to the others. A chain is the teams of one block on hosts that have no
source data. It is a pipelined broadcast: the senders feed its head, and each team feeds the next.
"""

from __future__ import annotations

import functools
import itertools
import math

import attrs
import numpy as np

from reshard.layout.bound import source_positions
from reshard.layout.cuts import Ints, ranks_within
from reshard.layout.mesh import union_mesh
from reshard.layout.messages import Parts
from reshard.layout.spec import TensorSpec

MAX_TEAM, MAX_CHAIN = 16, 32
"""Every member and every hop adds rounds to the program. Past these, collectives do better."""


@attrs.frozen(cache_hash=True)
class Teams:
    """Teams of one size, as positions in the union of both meshes."""

    positions: int
    members: Ints = attrs.field(eq=lambda rows: (rows.shape, rows.tobytes()))
    """A row for each team. The teams of a chain follow each other."""
    depths: Ints = attrs.field(eq=lambda depths: depths.tobytes())
    """How far each team is from the head of its chain, in hops."""

    @property
    def size(self) -> int:
        return self.members.shape[1]

    @functools.cached_property
    def origins(self) -> Ints:
        """Entry `[d, p]` is the position that first received what `p` gets from `d` ranks back."""
        heads = self.members[np.arange(len(self.members)) - self.depths]
        origins = np.tile(np.arange(self.positions), (self.size, 1))
        for distance, row in enumerate(origins):
            row[self.members] = np.roll(heads, distance, axis=1)
        return origins

    def hops(self, senders: Ints, receivers: Ints) -> list[tuple[Ints, Ints]]:
        """Follow messages down their chains, and return the senders and receivers of each hop."""
        following = np.full(self.positions, -1)
        fed = np.flatnonzero(self.depths)
        following[self.members[fed - 1]] = self.members[fed]
        hops = []
        while len(senders):
            hops.append((senders, receivers))
            senders = receivers[following[receivers] >= 0]
            receivers = following[senders]
        return hops

    def shares(self, parts: Parts) -> Parts:
        """Return what the senders deliver, of parts that every member of a team needs.

        Parts are dealt out whole where that comes out even. Otherwise each is cut into slices:
        with 2 parts for 4 members, members 0 and 1 get half of the first part each.
        """
        rank = np.full(self.positions, -1)
        rank[self.members[self.depths == 0]] = np.arange(self.size)
        parts = parts.rows(rank[parts.receiver] >= 0)
        if self.size == 1:
            return parts
        counts = np.unique(np.bincount(parts.receiver))
        slices = math.lcm(*(self.size // math.gcd(self.size, int(count)) for count in counts))
        number = (rank[parts.receiver] - ranks_within(parts.receiver) * slices) % self.size
        if slices == 1 or not parts.shape.shape[1]:
            return parts.rows(number == 0)
        widths = -(-parts.shape // slices)
        dim = (widths * slices / parts.shape).max(axis=0).argmin()  # The least padding.
        skipped = np.zeros_like(widths)
        skipped[:, dim] = number * widths[:, dim]
        shape = parts.shape - skipped
        shape[:, dim] = np.minimum(shape[:, dim], widths[:, dim])
        cut = parts._replace(read=parts.read + skipped, write=parts.write + skipped, shape=shape)
        return cut.rows(shape[:, dim] > 0)


def possible_teams(source: TensorSpec, target: TensorSpec, hosts: Ints) -> list[Teams]:
    """Return the arrangements in which some replica passes data on."""
    union = union_mesh(source.process_mesh, target.process_mesh)
    position = source_positions(union, target.process_mesh)
    block, host = target.geometry.block_numbers, hosts[position]
    has_source = np.isin(host, hosts[: source.process_mesh.size])
    order = np.lexsort((host, has_source, block))
    on_hosts = np.unique(block * len(hosts) + host, return_counts=True)[1]
    sizes = {1} if np.ptp(on_hosts) or on_hosts[0] > MAX_TEAM else {1, int(on_hosts[0])}
    found = []
    for size, is_chained in itertools.product(sorted(sizes), (False, True)):
        firsts = order[::size]
        depths = ranks_within(block[firsts]) * ~has_source[firsts] * is_chained % MAX_CHAIN
        if depths.any() if is_chained else size > 1:
            found.append(Teams(union.size, position[order].reshape(-1, size), depths))
    return found
