"""Messages between any two devices, sorted into rounds and sent. A payload has a part for each.

In a round, a device sends at most one message and receives at most one.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.base import Collective, Work
from reshard.collectives.permute import permute
from reshard.collectives.traffic import Sends
from reshard.hardware.chips import Kind
from reshard.layout.cuts import Ints


@attrs.frozen(cache_hash=True)
class Pairs:
    """The sender and the receiver of some messages of one size."""

    senders: Ints = attrs.field(eq=lambda positions: positions.tobytes())
    receivers: Ints = attrs.field(eq=lambda positions: positions.tobytes())

    @functools.cached_property
    def round_count(self) -> int:
        """A cost needs only this, so rounds are drawn up just for a move that runs."""
        return max(int(np.bincount(end).max()) for end in (self.senders, self.receivers))

    @functools.cached_property
    def rounds(self) -> list[Ints]:
        """The numbers of the messages in each round."""
        # Messages whose ends differ in the same bits never share an end. Where that makes few
        # enough rounds, it also puts a message and its answer into the same one.
        kinds, numbers = np.unique(self.senders ^ self.receivers, return_inverse=True)
        if len(kinds) > self.round_count:
            numbers = np.array(assign_rounds(self.senders.tolist(), self.receivers.tolist()))
        return [np.flatnonzero(numbers == number) for number in range(self.round_count)]


@attrs.frozen
class Permutes(Collective):
    """One `ppermute` for each round. `work` takes the size of a message of each group."""

    message_groups: tuple[Pairs, ...]

    name = "ppermute"
    takes_any_shape = True

    def rounds(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the senders and the receivers of each round."""
        for pairs in self.message_groups:
            yield from ((pairs.senders[n], pairs.receivers[n]) for n in pairs.rounds)

    def run(self, *parts: Array) -> list[Array]:
        return [permute(x, *ends, self.links) for x, ends in zip(parts, self.rounds(), strict=True)]

    def work(self, itemsize: int, *elements: int) -> Work:
        return Work([self.sends(itemsize, *elements)] if self.message_groups else [])

    @property
    def round_count(self) -> int:
        return sum(pairs.round_count for pairs in self.message_groups)

    def sends(self, itemsize: int, *elements: int) -> Sends:
        groups = self.message_groups
        senders = np.concatenate([pairs.senders for pairs in groups])
        receivers = np.concatenate([pairs.receivers for pairs in groups])
        sizes = itemsize * np.repeat(elements, [len(pairs.senders) for pairs in groups])
        travels = senders != receivers
        return Sends(senders[travels], receivers[travels], sizes[travels], self.round_count)


@attrs.frozen
class RaggedAllToAll(Permutes):
    """All rounds as one `ragged_all_to_all`. A round has one place in both ends' buffers."""

    name = "ragged_all_to_all"

    def run(self, *parts: Array) -> list[Array]:
        devices, sizes = self.group.size, np.array([x.size for x in parts])
        # For each device and round: whom it sends to and who sends to it, or `devices` for nobody.
        peers = np.full((devices, 2, len(parts)), devices)
        for number, (senders, receivers) in enumerate(self.rounds()):
            peers[senders, 0, number], peers[receivers, 1, number] = receivers, senders
        to, from_ = self.group.look_up(peers)

        def by_peer(peer: Array, values: Ints) -> Array:
            return jnp.zeros(devices, peer.dtype).at[peer].set(values, mode="drop")

        outgoing, offsets = jnp.concatenate([x.ravel() for x in parts]), sizes.cumsum() - sizes
        incoming = lax.ragged_all_to_all(
            outgoing,
            jnp.zeros_like(outgoing),
            input_offsets=by_peer(to, offsets),
            send_sizes=by_peer(to, sizes),
            output_offsets=by_peer(to, offsets),
            recv_sizes=by_peer(from_, sizes),
            axis_name=self.group.names,
        )
        pieces = lax.split(incoming, sizes.tolist())
        return [piece.reshape(x.shape) for piece, x in zip(pieces, parts, strict=True)]

    def work(self, itemsize: int, *elements: int) -> Work:
        rounds = (pairs.round_count for pairs in self.message_groups)
        buffer = itemsize * sum(count * size for count, size in zip(rounds, elements, strict=True))
        # The result is zeroed first. The second round stands for reading the offsets on the host.
        sends = self.sends(itemsize, *elements)._replace(rounds=2, kind=Kind.ALL_TO_ALL)
        return Work([sends], buffer, 2 * buffer)


def assign_rounds(senders: Sequence[int], receivers: Sequence[int]) -> list[int]:
    """Return a round for each message, using as many as the busiest process has messages.

    This is König's edge colouring of a bipartite graph.

    >>> assign_rounds([0, 0, 1], [1, 2, 2])
    [0, 1, 0]
    """
    ends = [(sender, ~receiver) for sender, receiver in zip(senders, receivers, strict=True)]
    rounds = [0] * len(ends)
    booked: dict[int, dict[int, int]] = defaultdict(dict)
    taken: dict[int, int] = defaultdict(int)

    def book(message: int, number: int) -> None:
        rounds[message] = number
        for end in ends[message]:
            booked[end][number] = message
            taken[end] |= 1 << number

    def cancel(message: int) -> None:
        for end in ends[message]:
            del booked[end][rounds[message]]
            taken[end] &= ~(1 << rounds[message])

    used = 0
    for message, (sender, receiver) in enumerate(ends):
        number = _lowest_clear_bit(taken[sender] | taken[receiver])
        used = max(used, len(booked[sender]) + 1, len(booked[receiver]) + 1)
        if number >= used:
            # Each end has a free round, but not the same. Swapping the two along the path
            # that alternates between them frees the sender's round at the receiver.
            number, other = (_lowest_clear_bit(taken[end]) for end in (sender, receiver))
            path, at, wanted = [], receiver, number
            while wanted in booked[at]:
                path.append(booked[at][wanted])
                at, wanted = sum(ends[path[-1]]) - at, number + other - wanted
            for earlier in path:
                cancel(earlier)
            for earlier in path:
                book(earlier, number + other - rounds[earlier])
        book(message, number)
    return rounds


def _lowest_clear_bit(mask: int) -> int:
    return (~mask & (mask + 1)).bit_length() - 1
