"""How the parts of an exchange get to their receivers: senders, batches and a transport."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.collectives.base import Collective, CollectiveCall
from reshard.collectives.group import whole_mesh
from reshard.collectives.relay import Relay
from reshard.collectives.rounds import Pairs
from reshard.collectives.transports import Permutes, RaggedAllToAll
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


class Delivery(NamedTuple):
    kept: Parts
    """The parts that their receivers hold already."""
    batches: Sequence[MessageGroup]
    call: CollectiveCall | None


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

    def delivery(kept: Parts, batches: list[MessageGroup], collective: Collective) -> Delivery:
        elements = tuple(math.prod(batch.shape) for batch in batches)
        return Delivery(kept, batches, CollectiveCall(collective, itemsize, elements))

    def batched(parts: Parts) -> list[MessageGroup]:
        return _batches(parts, _senders(parts, source, kept, links), itemsize, links)

    def transport(batches: list[MessageGroup], kind: type[Permutes] = Permutes) -> Permutes:
        return kind(*where, tuple(batch.pairs for batch in batches))

    direct = batched(lacking)
    if whole := _as_one_round(kept, direct, target):
        yield delivery(kept.rows(np.arange(0)), [whole], transport([whole]))
    yield delivery(kept, direct, transport(direct))
    buffer = sum(batch.pairs.round_count * math.prod(batch.shape) for batch in direct)
    if links.machine.ragged_all_to_all and buffer < 2**31:
        yield delivery(kept, direct, transport(direct, RaggedAllToAll))

    arrangements = possible_teams(source, target, links.hosts) if links.spans_hosts else []
    is_near = is_held(lacking, source.geometry.block_numbers, links.hosts)
    if is_near.all() or not arrangements:
        return
    near, distant = batched(lacking.rows(is_near)), lacking.rows(~is_near)
    for teams in arrangements:
        far = [b._replace(teams=teams) for b in batched(teams.shares(distant))]
        relay = Relay(*where, transport(near), transport(far), teams)
        yield delivery(kept, near + far, relay)


def _senders(parts: Parts, source: TensorSpec, kept: Parts, links: Links) -> Ints:
    """Deal parts out among the replicas of their block, on the receiver's host if it has one."""
    holds, hosts = source.geometry.block_numbers, links.hosts
    # Replicas that keep nothing have the least to do, and go first. Then the hosts take turns.
    by_host = np.lexsort((hosts[: len(holds)], holds))
    turn = np.empty_like(by_host)
    turn[by_host] = ranks_within((holds * len(hosts) + hosts[: len(holds)])[by_host])
    preference = np.isin(np.arange(len(holds)), kept.receiver) * len(holds) + turn
    senders, is_near = np.empty_like(parts.receiver), is_held(parts, holds, hosts)
    for which, pools in ((is_near, hosts), (~is_near, 0 * hosts)):
        senders[which] = choose_senders(parts.rows(which), holds, pools, preference)
    return senders


class _Bundle(NamedTuple):
    """Messages that may become a batch."""

    shape: Ints
    numbers: list[Ints]
    loads: Ints
    """Two rows: how many of them each position sends, and how many it receives."""

    def merged(self, other: _Bundle) -> _Bundle:
        shape = np.maximum(self.shape, other.shape)
        return _Bundle(shape, self.numbers + other.numbers, self.loads + other.loads)


def _batches(parts: Parts, senders: Ints, itemsize: int, links: Links) -> list[MessageGroup]:
    """Sort messages by shape, and pad them where that takes less time than the rounds it saves."""
    if not len(senders):
        return []
    topology = links.machine.topology
    is_far = (links.hosts[senders] != links.hosts[parts.receiver]).any()
    near = topology.latency * topology.bandwidth
    round_bytes = topology.host_latency * topology.host_bandwidth if is_far else near

    def time(bundle: _Bundle) -> float:
        return int(bundle.loads.max()) * (round_bytes + int(bundle.shape.prod()) * itemsize)

    bundles: list[_Bundle] = []
    for shape, numbers in by_shape(parts):
        ends = senders[numbers], parts.receiver[numbers]
        loads = np.array([np.bincount(end, minlength=links.mesh.size) for end in ends])
        bundle = _Bundle(shape, [numbers], loads)
        if bundles and round_bytes:
            merged = bundles[-1].merged(bundle)
            if time(merged) <= time(bundles[-1]) + time(bundle):
                bundles[-1] = merged
                continue
        bundles.append(bundle)
    batches = []
    for bundle in bundles:
        members = parts.rows(numbers := np.concatenate(bundle.numbers))
        pairs = Pairs(senders[numbers], members.receiver)
        batches.append(MessageGroup(tuple(bundle.shape.tolist()), members, pairs))
    return batches


def _as_one_round(
    kept: Parts, batches: list[MessageGroup], target: TensorSpec
) -> MessageGroup | None:
    """Return a round that delivers every new block as it is, so that none has to be put together.

    A device that holds its new block already sends it to itself.
    """
    first = batches[0]
    if len(batches) > 1 or first.shape != target.block_shape:
        return None
    parts = Parts(*map(np.concatenate, zip(first.parts, kept, strict=True)))
    pairs = Pairs(np.append(first.pairs.senders, kept.receiver), parts.receiver)
    return MessageGroup(first.shape, parts, pairs) if pairs.round_count == 1 else None
