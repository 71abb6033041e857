"""How the parts of an exchange get to their receivers: senders, batches and a transport."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.collectives.base import Call, Collective
from reshard.collectives.group import whole_mesh
from reshard.collectives.relay import Relay
from reshard.collectives.rounds import Pairs
from reshard.collectives.transports import Permutes, RaggedAllToAll
from reshard.layout.cuts import Ints, ranks_within
from reshard.layout.messages import Parts, choose_senders, is_held, needed_parts
from reshard.layout.spec import TensorSpec
from reshard.layout.teams import Teams, possible_teams
from reshard.links import Links


class Batch(NamedTuple):
    """Messages that are padded to one shape. A message is a part with a sender."""

    shape: tuple[int, ...]
    parts: Parts
    pairs: Pairs
    teams: Teams | None = None
    """Those who pass these messages on."""


class Delivery(NamedTuple):
    kept: Parts
    """The parts that their receivers hold already."""
    batches: Sequence[Batch]
    call: Call | None


@functools.lru_cache(maxsize=64)
def cheapest_delivery(source: TensorSpec, target: TensorSpec, links: Links) -> Delivery:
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

    def delivery(kept: Parts, batches: list[Batch], transport: Collective) -> Delivery:
        elements = tuple(math.prod(batch.shape) for batch in batches)
        return Delivery(kept, batches, Call(transport, itemsize, elements))

    def batched(parts: Parts) -> list[Batch]:
        return _batches(parts, _senders(parts, source, kept, links), itemsize, links)

    def pairs(batches: list[Batch]) -> tuple[Pairs, ...]:
        return tuple(batch.pairs for batch in batches)

    direct = batched(lacking)
    if whole := _as_one_round(kept, direct, target):
        yield delivery(kept.rows(np.arange(0)), [whole], Permutes(*where, (whole.pairs,)))
    yield delivery(kept, direct, Permutes(*where, pairs(direct)))
    buffer = sum(batch.pairs.round_count * math.prod(batch.shape) for batch in direct)
    if links.machine.ragged_all_to_all and buffer < 2**31:
        yield delivery(kept, direct, RaggedAllToAll(*where, pairs(direct)))

    arrangements = possible_teams(source, target, links.hosts) if links.spans_hosts else []
    is_near = is_held(lacking, source.geometry.block_numbers, links.hosts)
    for teams in () if is_near.all() else arrangements:
        near = batched(lacking.rows(is_near))
        far = [b._replace(teams=teams) for b in batched(teams.shares(lacking.rows(~is_near)))]
        relay = Relay(*where, Permutes(*where, pairs(near)), Permutes(*where, pairs(far)), teams)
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


def _batches(parts: Parts, senders: Ints, itemsize: int, links: Links) -> list[Batch]:
    """Sort messages by shape, and pad them where that takes less time than the rounds it saves."""
    topology = links.machine.topology
    is_far = (links.hosts[senders] != links.hosts[parts.receiver]).any()
    near = topology.latency * topology.bandwidth
    round_bytes = topology.host_latency * topology.host_bandwidth if is_far else near

    def batch(members: Ints) -> Batch:
        shape = tuple(parts.shape[members].max(axis=0).tolist())
        return Batch(shape, parts.rows(members), Pairs(senders[members], parts.receiver[members]))

    def time(members: Ints) -> float:
        found = batch(members)
        return found.pairs.round_count * (round_bytes + math.prod(found.shape) * itemsize)

    if (parts.shape == parts.shape[:1]).all():
        return [batch(np.arange(len(senders)))] if len(senders) else []
    largest_first = np.lexsort((*parts.shape.T, -parts.shape.prod(axis=1)))
    borders = np.flatnonzero(np.diff(parts.shape[largest_first], axis=0).any(axis=1)) + 1
    first, *others = np.split(largest_first, borders)
    groups = [first]
    for alike in others:
        merged = np.append(groups[-1], alike)
        if round_bytes and time(merged) <= time(groups[-1]) + time(alike):
            groups[-1] = merged
        else:
            groups.append(alike)
    return list(map(batch, groups))


def _as_one_round(kept: Parts, batches: list[Batch], target: TensorSpec) -> Batch | None:
    """Return a round that delivers every new block as it is, so that none has to be put together.

    A device that holds its new block already sends it to itself.
    """
    first = batches[0]
    if len(batches) > 1 or first.shape != target.block_shape:
        return None
    parts = Parts(*map(np.concatenate, zip(first.parts, kept, strict=True)))
    pairs = Pairs(np.append(first.pairs.senders, kept.receiver), parts.receiver)
    return Batch(first.shape, parts, pairs) if pairs.round_count == 1 else None
