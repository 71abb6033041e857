"""Messages sorted into rounds, in each of which a process sends once and receives once."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import attrs
import numpy as np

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
