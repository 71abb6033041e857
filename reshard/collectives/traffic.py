"""Who sends how much to whom, as data. A collective's cost and its picture both follow from it."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from reshard.collectives.cost import FullCost
from reshard.collectives.group import Group
from reshard.hardware.chips import Kind
from reshard.hardware.links import Links
from reshard.hardware.machine import chip_of, wants_fewest_bytes
from reshard.hardware.torus import LinkLoad
from reshard.layout.cuts import Ints
from reshard.utils.caches import cached


class Pattern(enum.Enum):
    DIRECT = "evenly from all other members"
    SHIFT = "from the member that is some ranks behind"
    ROUTED = "as the backend sees fit: host by host if it is hierarchical, or else around a ring"


_KINDS = {Pattern.DIRECT: Kind.ALL_TO_ALL, Pattern.SHIFT: Kind.PERMUTE, Pattern.ROUTED: Kind.GATHER}


class InGroups(NamedTuple):
    """One round in which every member of a group receives the same number of bytes."""

    group: Group
    received: int
    pattern: Pattern
    distance: int = 1
    turns: float = 1
    """How many times as long it takes between hosts, where the backend takes turns."""
    is_all_reduce: bool = False

    @property
    def kind(self) -> Kind:
        return Kind.ALL_REDUCE if self.is_all_reduce else _KINDS[self.pattern]

    def cost(self, links: Links) -> FullCost:
        busiest, total = _inter_host_shares(self.group, self.pattern, self.distance, links)
        turns = self.turns if links.takes_turns else 1
        inter_host = busiest * self.received * turns, round(total * self.received)
        # In a ppermute, the whole mesh waits.
        participants = links.mesh.size if self.pattern is Pattern.SHIFT else self.group.size
        cost = link_cost(links, 1, self.received, participants, inter_host, self.kind)
        if not links.torus:
            return cost
        return _on_torus(cost, _torus_load(self.group, self.pattern, self.distance, links), links)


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
    kind: Kind = Kind.PERMUTE

    def cost(self, links: Links) -> FullCost:
        inter_host_sizes = self.sizes * (links.hosts[self.senders] != links.hosts[self.receivers])
        received, sent = (int(at_end.max()) for at_end in self._at_both_ends(self.sizes, links))
        busiest = max(map(links.busiest, self._at_both_ends(inter_host_sizes, links)))
        most, inter_host = max(received, sent), (busiest, int(inter_host_sizes.sum()))
        rounds = self.rounds * self.hops
        cost = link_cost(links, rounds, most, links.mesh.size, inter_host, self.kind)
        if links.torus:
            inside = self.senders, self.receivers, self.sizes - inter_host_sizes
            cost = _on_torus(cost, links.torus.between(*inside), links)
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
    links: Links,
    rounds: int,
    size: int,
    participants: int,
    inter_host: tuple[float, int] = (0, 0),
    kind: Kind | None = None,
) -> FullCost:
    """Return the cost of sending `size` bytes to every device.

    Args:
        inter_host: The bytes on the busiest link between hosts, and on all such links together.
        kind: The collective that sends them. Without one, links run at their peak.
    """
    busiest, total_inter_host = inter_host
    topology, chip = links.machine.topology, chip_of(links.machine)
    sending_inter_host = busiest / topology.host_bandwidth / chip.network_share
    at_peak = rounds * chip.curve(kind).at_peak(size / rounds) if chip.curves and rounds else size
    return FullCost(
        rounds=rounds,
        received=size,
        total=size * links.mesh.size,
        waiting=rounds * links.latency(busiest > 0, participants, kind),
        sending=max(at_peak / topology.bandwidth, sending_inter_host),
        sending_inter_host=sending_inter_host,
        total_inter_host=total_inter_host,
        contention=total_inter_host / (topology.host_bandwidth * links.devices_per_host),
    )


def _on_torus(cost: FullCost, load: LinkLoad, links: Links) -> FullCost:
    machine = links.machine
    hop = 0 if wants_fewest_bytes(machine) else chip_of(machine).hop_seconds or 0
    return cost._replace(
        waiting=cost.waiting + cost.rounds * load.hops * hop,
        sending=max(cost.sending, load.slowdown * cost.received / machine.topology.bandwidth),
    )


@cached(4096)
def _torus_load(group: Group, pattern: Pattern, distance: int, links: Links) -> LinkLoad:
    assert links.torus
    members = group.members
    if pattern is not Pattern.SHIFT:
        return links.torus.in_groups(members[0], pattern is Pattern.DIRECT)
    senders, receivers = np.roll(members, distance, axis=1).ravel(), members.ravel()
    return links.torus.between(
        senders, receivers, 1.0 * (links.hosts[senders] == links.hosts[receivers])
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
