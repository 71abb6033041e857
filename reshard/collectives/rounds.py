"""Messages sorted into rounds, in each of which a process sends once and receives once."""

from collections import defaultdict
from collections.abc import Sequence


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
