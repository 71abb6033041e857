"""A transport in which the receivers pass on what they get, as `layout/teams.py` arranges them."""

from __future__ import annotations

import functools
import math

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.base import Collective, Work
from reshard.collectives.cost import FullCost
from reshard.collectives.permute import permute
from reshard.collectives.traffic import Sends, Traffic
from reshard.collectives.transports import Permutes
from reshard.layout.cuts import Ints
from reshard.layout.teams import Teams

MAX_CHUNKS = 1024


@attrs.frozen
class Relay(Collective):
    """The rounds of `near` are plain. Those of `far` go down each chain and around each team.

    The result of such a round has a row for each member of a team: row `d` is what the member
    `d` places behind this one was sent.
    """

    near: Permutes
    far: Permutes
    teams: Teams

    name = "relayed ppermute"
    takes_any_shape = True

    def run(self, *parts: Array) -> list[Array]:
        plain = sum(pairs.round_count for pairs in self.near.batches)
        rounds = zip(parts[plain:], self.far.rounds(), strict=True)
        relayed = [self._around_team(self._down_chain(x, *ends)) for x, ends in rounds]
        return [*self.near.run(*parts[:plain]), *relayed]

    def work(self, itemsize: int, *elements: int) -> Work:
        plain, members = len(self.near.batches), self.teams.members
        entering = self.far.sends(itemsize, *elements[plain:])
        hops = self.teams.hops(entering.senders, entering.receivers)
        senders, receivers, messages = map(np.concatenate, zip(*hops, strict=True))
        batches = [
            (p.round_count, n * itemsize)
            for p, n in zip(self.far.batches, elements[plain:], strict=True)
        ]
        ticks = sum(count * (self._chunks(size) + len(hops) - 1) for count, size in batches)
        traffic: list[Traffic] = [Sends(senders, receivers, entering.sizes[messages], ticks)]
        carried = sum(count * size for count, size in batches)
        for distance in range(1, self.teams.size):
            ahead = np.roll(members, -distance, axis=1).ravel()
            traffic.append(
                Sends(members.ravel(), ahead, np.full(members.size, carried), entering.rounds)
            )
        chained = carried * (len(hops) > 1)
        scratch = chained + carried * (self.teams.size - 1)
        return self.near.work(itemsize, *elements[:plain]).then(Work(traffic, 2 * chained, scratch))

    def cost(self, work: Work) -> FullCost:
        """Chunks follow each other closely, so only a round's first one waits at every hop."""
        cost, topology = Collective.cost(self, work), self.links.machine.topology
        chained = work.traffic[bool(self.near.batches)]
        assert isinstance(chained, Sends)
        rounds = sum(pairs.round_count for pairs in self.far.batches)
        following = chained.rounds - rounds * self.teams.depth
        filling = (
            chained.cost(self.links).sending * (self.teams.depth - 1) / (following / rounds + 1)
        )
        saved = following * (topology.host_latency - topology.latency)
        return cost._replace(waiting=cost.waiting - saved, sending=cost.sending + filling)

    def _chunks(self, size: int) -> int:
        """Return the count at which one more chunk costs as much as it saves in filling a chain."""
        topology = self.links.machine.topology
        filling = (self.teams.depth - 1) * size / topology.host_bandwidth
        best = math.sqrt(filling / topology.latency) if topology.latency else 1
        return max(1, min(round(best), MAX_CHUNKS))

    def _down_chain(self, x: Array, senders: Ints, receivers: Ints) -> Array:
        """At tick `t`, the device that is `d` hops from the sender passes on chunk `t - d`."""
        hops = self.teams.hops(senders, receivers)
        if len(hops) == 1:
            return permute(x, senders, receivers, self.links)
        count = min(self._chunks(x.size * x.dtype.itemsize), x.size)
        # Each device has the hop by which it sends, and the one by which it receives.
        table = np.zeros((self.group.size, 2), np.int64)
        for hop, (before, after, _) in enumerate(hops):
            table[before, 0], table[after, 1] = hop, hop
        sends_by, receives_by = self.group.look_up(table)
        is_relay, flat, width = sends_by > 0, x.ravel(), -(-x.size // count)

        def tick(busy: slice, number: Array | int, got: Array) -> Array:
            # A start past the end steps back, at both ends alike.
            def chunk(of: Array, hop: Array) -> Array:
                start = (number - hop) * width
                return lax.dynamic_slice_in_dim(of, start, width, allow_negative_indices=False)

            before, after, _ = map(np.concatenate, zip(*hops[busy], strict=True))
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
        members = self.teams.members
        aheads = (np.roll(members, -d, axis=1).ravel() for d in range(1, self.teams.size))
        return jnp.stack([x, *(permute(x, members.ravel(), to, self.links) for to in aheads)])
