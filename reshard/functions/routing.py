"""The messages of an exchange, sorted into `ppermute` rounds."""

from __future__ import annotations

import functools
from typing import NamedTuple

import attrs
import jax
import numpy as np

from reshard.collectives.rounds import assign_rounds
from reshard.devices import hosts_of
from reshard.layout.cuts import Ints
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.layout.messages import Messages, list_messages
from reshard.layout.spec import TensorSpec
from reshard.options import Topology


class Batch(NamedTuple):
    """Messages that are padded to one shape."""

    shape: tuple[int, ...]
    members: Ints
    rounds: int


@attrs.frozen(eq=False)
class Routing:
    """The cost follows from the batches alone; rounds are only drawn up for a move that runs."""

    mesh: ProcessMesh
    messages: Messages
    batches: list[Batch]
    remote: Ints
    """The messages that travel."""
    sizes: Ints
    """Their bytes, padding included."""
    far: Ints
    """1 for those that cross between hosts."""
    lands_whole: bool
    """Whether one round delivers every new block as it is, so that none is put together."""

    def per_process(self, ends: Ints, sizes: Ints) -> Ints:
        totals = np.zeros(self.mesh.size, np.int64)
        np.add.at(totals, ends[self.remote], sizes)
        return totals

    @functools.cached_property
    def rounds(self) -> list[Batch]:
        rounds = []
        for batch in self.batches:
            ends = self.messages.sender[batch.members], self.messages.receiver[batch.members]
            numbers = np.array(assign_rounds(ends[0].tolist(), ends[1].tolist()))
            rounds += [
                Batch(batch.shape, batch.members[numbers == n], 1) for n in range(batch.rounds)
            ]
        return rounds

    @functools.cached_property
    def pairs(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        ends = np.column_stack([self.messages.sender, self.messages.receiver])
        return tuple(tuple(map(tuple, ends[r.members].tolist())) for r in self.rounds)


def route(source: TensorSpec, target: TensorSpec, topology: Topology) -> Routing:
    return _route(source, target, topology, jax.distributed.is_initialized())


@functools.lru_cache(maxsize=64)
def _route(source: TensorSpec, target: TensorSpec, topology: Topology, _: bool) -> Routing:
    mesh = union_mesh(source.process_mesh, target.process_mesh)
    hosts = hosts_of(mesh, topology)
    messages = list_messages(source, target, hosts)
    remote = np.flatnonzero(messages.sender != messages.receiver)
    # Padding is worth it where it takes less time than the rounds that it saves.
    round_elements = topology.latency * topology.bandwidth / source.dtype.itemsize
    batches = _batches(messages, remote, round_elements)
    sizes = np.zeros(len(messages.sender), np.int64)
    for batch in batches:
        sizes[batch.members] = np.prod(batch.shape, dtype=np.int64) * source.dtype.itemsize
    far = (hosts[messages.sender] != hosts[messages.receiver]).astype(np.int64)
    lands_whole = False
    if [(batch.shape, batch.rounds) for batch in batches] == [(target.block_shape, 1)]:
        # A process that holds its new block sends it to itself, unless that takes another round.
        everything = np.arange(len(messages.sender))
        alone = all(len(np.unique(end)) == len(everything) for end in messages[:2])
        if lands_whole := alone and bool((messages.shape == target.block_shape).all()):
            batches = [batches[0]._replace(members=everything)]
    return Routing(mesh, messages, batches, remote, sizes[remote], far[remote], lands_whole)


def _batches(messages: Messages, remote: Ints, round_elements: float) -> list[Batch]:
    def batch(members: Ints) -> Batch:
        ends = messages.sender[members], messages.receiver[members]
        rounds = max(int(np.bincount(end).max()) for end in ends)
        return Batch(tuple(messages.shape[members].max(axis=0).tolist()), members, rounds)

    def time(batch: Batch) -> float:
        return batch.rounds * (round_elements + float(np.prod(batch.shape)))

    if not len(remote):
        return []
    shapes = messages.shape[remote]
    if (shapes == shapes[0]).all():
        return [batch(remote)]
    order = np.lexsort((*shapes.T, -shapes.prod(axis=1)))
    borders = np.flatnonzero((np.diff(shapes[order], axis=0) != 0).any(axis=1)) + 1
    batches: list[Batch] = []
    for alike in map(batch, np.split(remote[order], borders)):
        if batches and round_elements:
            merged = batch(np.concatenate([batches[-1].members, alike.members]))
            if time(merged) <= time(batches[-1]) + time(alike):
                batches[-1] = merged
                continue
        batches.append(alike)
    return batches
