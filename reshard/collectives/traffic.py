"""Who sends how much to whom, as data. A collective's cost and its picture both follow from it."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from reshard.collectives.cost import FullCost
from reshard.collectives.group import Group
from reshard.hardware.links import Links
from reshard.layout.cuts import Ints
from reshard.utils.caches import cached


class Pattern(enum.Enum):
    DIRECT = "evenly from all other members"
    SHIFT = "from the member that is some ranks behind"
    ROUTED = "as the backend sees fit: host by host if it is hierarchical, or else around a ring"


class InGroups(NamedTuple):
    """One round in which every member of a group receives the same number of bytes."""

    group: Group
    received: int
    pattern: Pattern
    distance: int = 1
    turns: float = 1
    """How many times as long it takes between hosts, where the backend takes turns."""

    def cost(self, links: Links) -> FullCost:
        busiest, total = _inter_host_shares(self.group, self.pattern, self.distance, links)
        turns = self.turns if links.takes_turns else 1
        inter_host = busiest * self.received * turns, round(total * self.received)
        # In a ppermute, the whole mesh waits.
        participants = links.mesh.size if self.pattern is Pattern.SHIFT else self.group.size
        return link_cost(links, 1, self.received, participants, inter_host)


class Declared(NamedTuple):
    """Rounds of which only the totals are known. Every device counts as the busiest."""

    rounds: int
    received: int
    participants: int
    """How many devices wait for each other."""

    def cost(self, links: Links) -> FullCost:
        return link_cost(links, self.rounds, self.received, self.participants)


class Sends(NamedTuple):
    """Messages between mesh positions, which take some rounds."""

    senders: Ints
    receivers: Ints
    sizes: Ints
    rounds: int
    hops: int = 1
    chunks: int = 1
    """A round may be a pipeline, in which this many chunks follow each other over some hops."""

    def cost(self, links: Links) -> FullCost:
        inter_host_sizes = self.sizes * (links.hosts[self.senders] != links.hosts[self.receivers])
        received, sent = (int(at_end.max()) for at_end in self._at_both_ends(self.sizes, links))
        busiest = max(map(links.busiest, self._at_both_ends(inter_host_sizes, links)))
        most, inter_host = max(received, sent), (busiest, int(inter_host_sizes.sum()))
        cost = link_cost(links, self.rounds * self.hops, most, links.mesh.size, inter_host)
        # Only a round's first chunk waits at every hop. The last hop is idle until it gets there.
        following = self.rounds * (self.chunks - 1)
        return cost._replace(
            rounds=cost.rounds + following,
            received=received,
            total=int(self.sizes.sum()),
            waiting=cost.waiting + following * links.machine.topology.latency,
            sending=cost.sending * (1 + (self.hops - 1) / self.chunks),
        )

    def _at_both_ends(self, sizes: Ints, links: Links) -> list[NDArray[Any]]:
        return [np.bincount(end, sizes, links.mesh.size) for end in (self.receivers, self.senders)]


Traffic: TypeAlias = InGroups | Sends | Declared


def link_cost(
    links: Links, rounds: int, size: int, participants: int, inter_host: tuple[float, int] = (0, 0)
) -> FullCost:
    """Return the cost of sending `size` bytes to every device.

    `inter_host` has the bytes on the busiest link between hosts, and on all such links together.
    """
    busiest, total_inter_host = inter_host
    topology = links.machine.topology
    sending_inter_host = busiest / topology.host_bandwidth
    return FullCost(
        rounds=rounds,
        received=size,
        total=size * links.mesh.size,
        waiting=rounds * links.latency(busiest > 0, participants),
        sending=max(size / topology.bandwidth, sending_inter_host),
        sending_inter_host=sending_inter_host,
        total_inter_host=total_inter_host,
        contention=total_inter_host / (topology.host_bandwidth * links.devices_per_host),
    )


@cached(4096)
def _inter_host_shares(
    group: Group, pattern: Pattern, distance: int, links: Links
) -> tuple[float, float]:
    """Return what the busiest slow link and all of them carry, for each byte that a member gets."""
    if not links.spans_hosts:
        return 0, 0
    members = group.members
    hosts, shares = links.hosts[members], np.zeros(links.mesh.size)
    if pattern is Pattern.SHIFT or (
        pattern is Pattern.ROUTED and not links.machine.backend.is_hierarchical
    ):
        shares[members] = hosts != np.roll(hosts, distance, axis=1)
    else:
        group_and_host = np.arange(len(members))[:, None] * links.mesh.size + hosts
        _, which, counts = np.unique(group_and_host, return_inverse=True, return_counts=True)
        neighbours = counts[which].reshape(members.shape)
        sharing = neighbours if pattern is Pattern.ROUTED else 1
        shares[members] = (group.size - neighbours) / (group.size - 1) / sharing
    return links.busiest(shares), float(shares.sum())
