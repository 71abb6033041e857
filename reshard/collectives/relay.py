"""A transport in which the receivers pass on what they get, as `layout/teams.py` arranges them."""

from __future__ import annotations

import functools
import math

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.base import Collective, Work
from reshard.collectives.permute import permute
from reshard.collectives.traffic import Sends
from reshard.collectives.transports import Permutes
from reshard.layout.cuts import Ints
from reshard.layout.teams import Teams

MAX_CHUNKS = 1024


@attrs.frozen
class Relay(Collective):
    """Plain `intra_host` rounds, and `inter_host` rounds that are passed down chains and in teams.

    An inter-host round returns a row for each member of a team: row `d` is what the member
    `d` ranks behind this one was sent.
    """

    intra_host: Permutes
    inter_host: Permutes
    teams: Teams

    name = "relayed ppermute"
    takes_any_shape = True

    def run(self, *parts: Array) -> list[Array]:
        plain = self.intra_host.round_count
        rounds = zip(parts[plain:], self.inter_host.rounds(), strict=True)
        relayed = [self._around_team(self._down_chain(x, *ends)) for x, ends in rounds]
        return [*self.intra_host.run(*parts[:plain]), *relayed]

    def work(self, itemsize: int, *elements: int) -> Work:
        plain, members = len(self.intra_host.message_groups), self.teams.members
        work = self.intra_host.work(itemsize, *elements[:plain])
        for pairs, count in zip(self.inter_host.message_groups, elements[plain:], strict=True):
            size, rounds = count * itemsize, pairs.round_count
            hops = self.teams.hops(pairs.senders, pairs.receivers)
            senders, receivers = map(np.concatenate, zip(*hops, strict=True))
            chunks = min(self._chunks(size, len(hops)), count)
            traffic = [
                Sends(senders, receivers, np.full(len(senders), size), rounds, len(hops), chunks)
            ]
            for ahead in self._members_ahead():
                traffic.append(
                    Sends(members.ravel(), ahead, np.full(len(ahead), rounds * size), rounds)
                )
            chained, shared = rounds * size * (len(hops) > 1), rounds * size * (self.teams.size - 1)
            work = work.then(Work(traffic, 2 * chained, chained + shared))
        return work

    def _chunks(self, size: int, hops: int) -> int:
        """Return how many chunks to pipeline. Each adds a latency, but fills the chain sooner."""
        topology = self.links.machine.topology
        filling = (hops - 1) * size / topology.host_bandwidth
        best = math.sqrt(filling / topology.latency) if topology.latency else 1
        return max(1, min(round(best), MAX_CHUNKS))

    def _down_chain(self, x: Array, senders: Ints, receivers: Ints) -> Array:
        """At tick `t`, the device that is `d` hops from the sender passes on chunk `t - d`."""
        hops = self.teams.hops(senders, receivers)
        if len(hops) == 1:
            return permute(x, senders, receivers, self.links)
        count = min(self._chunks(x.size * x.dtype.itemsize, len(hops)), x.size)
        # Each device has the hop by which it sends, and the one by which it receives.
        table = np.zeros((self.group.size, 2), np.int64)
        for hop, (before, after) in enumerate(hops):
            table[before, 0], table[after, 1] = hop, hop
        sends_by, receives_by = self.group.look_up(table)
        is_relay, flat, width = sends_by > 0, x.ravel(), -(-x.size // count)

        def tick(busy: slice, number: Array | int, got: Array) -> Array:
            # A start past the end steps back, at both ends alike.
            def chunk(of: Array, hop: Array) -> Array:
                start = (number - hop) * width
                return lax.dynamic_slice_in_dim(of, start, width, allow_negative_indices=False)

            before, after = map(np.concatenate, zip(*hops[busy], strict=True))
            outgoing = jnp.where(is_relay, chunk(got, sends_by), chunk(flat, sends_by))
            new = permute(outgoing, before, after, self.links)
            # What comes before a device's first chunk is overwritten by it, but not the reverse.
            new = jnp.where(number - receives_by < count, new, chunk(got, receives_by))
            start = (number - receives_by) * width
            return lax.dynamic_update_slice_in_dim(got, new, start, 0, allow_negative_indices=False)

        got, full = jnp.zeros_like(flat), range(len(hops) - 1, count)
        for number in range(count + len(hops) - 1):
            if number not in full:
                got = tick(slice(max(number - count + 1, 0), number + 1), number, got)
            elif number == full.start:
                got = lax.fori_loop(
                    full.start, full.stop, functools.partial(tick, slice(None)), got
                )
        return got.reshape(x.shape)

    def _around_team(self, x: Array) -> Array:
        members = self.teams.members.ravel()
        return jnp.stack(
            [x, *(permute(x, members, to, self.links) for to in self._members_ahead())]
        )

    def _members_ahead(self) -> list[Ints]:
        """Return, for each distance around a team, whom every member sends to."""
        return [np.roll(self.teams.members, -d, axis=1).ravel() for d in range(1, self.teams.size)]
