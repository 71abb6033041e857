"""The least that a move can cost on a machine, whatever route it takes."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from reshard.collectives.cost import FullCost
from reshard.collectives.traffic import link_cost
from reshard.functions.step import Move, links_in
from reshard.hardware.links import Links
from reshard.layout.bound import link_bound, lower_bound, source_positions
from reshard.layout.cuts import Ints
from reshard.layout.messages import count_parts


def least_cost(move: Move, rounds: float = 0) -> FullCost:
    """Return a cost that no route beats, if it takes at least `rounds` rounds."""
    source, target, links = move.source, move.target, links_in(move)
    bound, inter_host = lower_bound(source, target), (0.0, 0)
    if links.spans_hosts:
        by_host = link_bound(source, target, links.hosts)
        inter_host = _busiest_host(by_host, links), int(by_host[0].sum())
    participants = count_parts(source, target)[0]
    cost = link_cost(links, bool(bound.busiest), bound.busiest, participants, inter_host)
    more = max(rounds - cost.rounds, 0)
    return cost._replace(
        copied=max(target.block_bytes - bound.busiest, 0) * links.machine.backend.copies_own_row,
        total=bound.total,
        waiting=cost.waiting + more * links.latency(False, links.mesh.size),
    )


def least_exchange_cost(move: Move, rounds: float) -> FullCost:
    """As `least_cost`, but for an exchange, whose rounds are slow if they leave the host.

    A device finds at most one part on each device of its host. It shares the receiving of the
    others with at most the replicas on that host.
    """
    cost, links = least_cost(move, rounds), links_in(move)
    inter_host_parts = count_parts(move.source, move.target)[0] - links.devices_per_host
    if inter_host_parts <= 0 or links.machine.ragged_all_to_all:
        return cost
    hosts = links.hosts[source_positions(links.mesh, move.target.process_mesh)]
    keys = move.target.geometry.block_numbers * links.mesh.size + hosts
    team = int(np.unique(keys, return_counts=True)[1].max())
    waiting = inter_host_parts / team * links.machine.topology.host_latency
    return cost._replace(waiting=max(cost.waiting, waiting))


def limit_seconds(moves: Mapping[Move, int]) -> float:
    """Return the time that the busiest link needs for the bytes that must pass through it.

    Each move is made some number of times.
    Both ends of a link count, and so do the links of single devices and of whole hosts.
    """
    by_device: dict[Links, Any] = collections.defaultdict(int)
    by_host: dict[Links, Any] = collections.defaultdict(int)
    for move, count in moves.items():
        links, ends = links_in(move), (move.source, move.target)
        by_device[links] += count * link_bound(*ends, np.arange(links.mesh.size))
        by_host[links] += count * link_bound(*ends, links.hosts)
    seconds = [0.0]
    for links, sizes in by_device.items():
        topology = links.machine.topology
        seconds.append(float(sizes.max()) / topology.bandwidth)
        seconds.append(_busiest_host(by_host[links], links) / topology.host_bandwidth)
    return max(seconds)


def _busiest_host(by_host: Ints, links: Links) -> float:
    """At best, what a host sends or receives is spread evenly over its devices."""
    return links.busiest((by_host.max(axis=0) / np.bincount(links.hosts))[links.hosts])
