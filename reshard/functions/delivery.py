"""How the parts of an exchange get to their receivers: senders, message groups and a transport."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.collectives.base import Collective, CollectiveCall
from reshard.collectives.group import whole_mesh
from reshard.collectives.relay import Relay
from reshard.collectives.transports import Pairs, Permutes, RaggedAllToAll
from reshard.hardware.links import Links
from reshard.layout.cuts import Ints, ranks_within
from reshard.layout.messages import (
    Parts,
    by_shape,
    choose_senders,
    count_parts,
    is_held,
    needed_parts,
)
from reshard.layout.spec import TensorSpec
from reshard.layout.teams import Teams, possible_teams
from reshard.utils.caches import cached

_MOST_CACHED_PARTS = 1 << 15
"""A delivery takes about 100 bytes for each part, and most are weighed once and never run."""


class MessageGroup(NamedTuple):
    """Messages that are padded to one shape. A message is a part with a sender."""

    shape: tuple[int, ...]
    parts: Parts
    pairs: Pairs
    teams: Teams | None = None
    """Those who pass these messages on."""

    @property
    def buffer_size(self) -> int:
        """The elements that a device sends in all rounds, padding included."""
        return self.pairs.round_count * math.prod(self.shape)


class Delivery(NamedTuple):
    kept: Parts
    """The parts that their receivers hold already."""
    message_groups: Sequence[MessageGroup]
    call: CollectiveCall | None

    @property
    def keeps_some(self) -> bool:
        """Whether a device takes a part from its own block, beside others that it receives."""
        rounds = (group.pairs for group in self.message_groups if group.pairs.round_count > 1)
        return len(self.kept.receiver) > 0 or any((p.senders == p.receivers).any() for p in rounds)


def cheapest_delivery(source: TensorSpec, target: TensorSpec, links: Links) -> Delivery:
    is_small = count_parts(source, target)[1] <= _MOST_CACHED_PARTS
    return (_cheapest if is_small else _cheapest.__wrapped__)(source, target, links)


@cached(64)
def _cheapest(source: TensorSpec, target: TensorSpec, links: Links) -> Delivery:
    parts = needed_parts(source, target)
    is_kept = is_held(parts, source.geometry.block_numbers, np.arange(links.mesh.size))
    if is_kept.all():
        return Delivery(parts, (), None)
    choices = _deliveries(source, target, links, parts.rows(is_kept), parts.rows(~is_kept))
    return min(
        choices, key=lambda choice: choice.call.cost.score(links.machine) if choice.call else ()
    )


def _deliveries(
    source: TensorSpec, target: TensorSpec, links: Links, kept: Parts, lacking: Parts
) -> Iterator[Delivery]:
    """Yield the direct deliveries, and then those in which receivers pass parts on."""
    where, itemsize = (whole_mesh(links.mesh), links), source.dtype.itemsize

    def delivery(kept: Parts, groups: list[MessageGroup], collective: Collective) -> Delivery:
        elements = tuple(math.prod(messages.shape) for messages in groups)
        return Delivery(kept, groups, CollectiveCall(collective, itemsize, elements))

    def grouped(parts: Parts) -> list[MessageGroup]:
        return _message_groups(parts, _senders(parts, source, kept, links), itemsize, links)

    def transport(groups: list[MessageGroup], kind: type[Permutes] = Permutes) -> Permutes:
        return kind(*where, tuple(messages.pairs for messages in groups))

    direct = grouped(lacking)
    if whole := _in_full_rounds(kept, direct, target, links):
        yield delivery(kept.rows(np.arange(0)), [whole], transport([whole]))
    yield delivery(kept, direct, transport(direct))
    buffer = sum(messages.buffer_size for messages in direct)
    if links.machine.ragged_all_to_all and buffer < 2**31:
        yield delivery(kept, direct, transport(direct, RaggedAllToAll))

    arrangements = possible_teams(source, target, links.hosts) if links.spans_hosts else []
    is_intra_host = is_held(lacking, source.geometry.block_numbers, links.hosts)
    if is_intra_host.all() or not arrangements:
        return
    intra_host, remote = grouped(lacking.rows(is_intra_host)), lacking.rows(~is_intra_host)
    for teams in arrangements:
        inter_host = [g._replace(teams=teams) for g in grouped(teams.shares(remote))]
        relay = Relay(*where, transport(intra_host), transport(inter_host), teams)
        yield delivery(kept, intra_host + inter_host, relay)


def _senders(parts: Parts, source: TensorSpec, kept: Parts, links: Links) -> Ints:
    """Deal parts out among the replicas of their block, on the receiver's host if it has one."""
    holds, hosts = source.geometry.block_numbers, links.hosts
    # Replicas that keep nothing have the least to do, and go first. Then the hosts take turns.
    by_host = np.lexsort((hosts[: len(holds)], holds))
    turn = np.empty_like(by_host)
    turn[by_host] = ranks_within((holds * len(hosts) + hosts[: len(holds)])[by_host])
    preference = np.isin(np.arange(len(holds)), kept.receiver) * len(holds) + turn
    senders, is_intra_host = np.empty_like(parts.receiver), is_held(parts, holds, hosts)
    for which, pools in ((is_intra_host, hosts), (~is_intra_host, 0 * hosts)):
        senders[which] = choose_senders(parts.rows(which), holds, pools, preference)
    return senders


class _Draft(NamedTuple):
    """A message group that may still be merged with the next."""

    shape: Ints
    numbers: list[Ints]
    loads: Ints
    """Two rows: how many of them each position sends, and how many it receives."""

    def merged(self, other: _Draft) -> _Draft:
        shape = np.maximum(self.shape, other.shape)
        return _Draft(shape, self.numbers + other.numbers, self.loads + other.loads)


def _message_groups(parts: Parts, senders: Ints, itemsize: int, links: Links) -> list[MessageGroup]:
    """Sort messages by shape, and pad them where that takes less time than the rounds it saves."""
    if not len(senders):
        return []
    topology = links.machine.topology
    is_inter_host = (links.hosts[senders] != links.hosts[parts.receiver]).any()
    # A round's latency, as the bytes that its link would carry in that time.
    round_bytes = (
        topology.host_latency * topology.host_bandwidth
        if is_inter_host
        else topology.latency * topology.bandwidth
    )

    def time(draft: _Draft) -> float:
        return int(draft.loads.max()) * (round_bytes + int(draft.shape.prod()) * itemsize)

    drafts: list[_Draft] = []
    for shape, numbers in by_shape(parts):
        ends = senders[numbers], parts.receiver[numbers]
        loads = np.array([np.bincount(end, minlength=links.mesh.size) for end in ends])
        draft = _Draft(shape, [numbers], loads)
        if drafts and round_bytes:
            merged = drafts[-1].merged(draft)
            if time(merged) <= time(drafts[-1]) + time(draft):
                drafts[-1] = merged
                continue
        drafts.append(draft)
    message_groups = []
    for draft in drafts:
        members = parts.rows(numbers := np.concatenate(draft.numbers))
        pairs = Pairs(senders[numbers], members.receiver)
        message_groups.append(MessageGroup(tuple(draft.shape.tolist()), members, pairs))
    return message_groups


def _in_full_rounds(
    kept: Parts, message_groups: list[MessageGroup], target: TensorSpec, links: Links
) -> MessageGroup | None:
    """Return rounds in which a device that would be idle sends itself the part that it keeps.

    Then no write has to be masked. A single round delivers every new block as it is, so that none
    has to be put together. On CPU only that pays.
    """
    first, backend = message_groups[0], links.machine.backend
    if len(message_groups) > 1:
        return None
    is_tiled = backend.launches_kernels and len(kept.shape) and (kept.shape == first.shape).all()
    if first.shape != target.block_shape and not is_tiled:
        return None
    parts = Parts(*map(np.concatenate, zip(first.parts, kept, strict=True)))
    pairs = Pairs(np.append(first.pairs.senders, kept.receiver), parts.receiver)
    rounds = first.pairs.round_count if is_tiled else 1
    return MessageGroup(first.shape, parts, pairs) if pairs.round_count == rounds else None
