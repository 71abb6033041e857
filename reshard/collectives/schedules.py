"""Who sends which block to whom in the circulant-graph broadcast of Träff and MPICH."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from reshard.utils.caches import cached

MAX_CHUNKS = 32
"""Rounds are unrolled into the program, so a tiny chunk size must not make thousands."""


class Message(NamedTuple):
    sender: int
    receiver: int
    block: int
    """Which chunk of the payload it carries. The paper calls these blocks."""


@cached(256)
def skips(processes: int) -> tuple[int, ...]:
    """Return the distances of the ceil(log2 p) rounds, followed by p.

    >>> skips(17)
    (1, 2, 3, 5, 9, 17)
    """
    return (1,) if processes == 1 else (*skips((processes + 1) // 2), processes)


def circulant_rounds(processes: int) -> list[tuple[int, int]]:
    """Return, for each round of an all-gather, how far rows are sent and how many of them."""
    return [(skip, following - skip) for skip, following in itertools.pairwise(skips(processes))]


@cached(64)
def receive_table(processes: int) -> tuple[tuple[int, ...], ...]:
    """Return what each rank receives in each round of a phase, with rank 0 as the root.

    An entry from 0 up is a block of this phase; a negative one counts back into the last phase.
    """
    skip = skips(processes)
    rounds = len(skip) - 1
    base = [rounds]
    for level in range(rounds):
        base += [level, *base[1 : skip[level + 1] - skip[level]]]

    # Bit b of a mask says that some rank in a span has base block b.
    def bases_behind(rank: int, nearest: int, beyond: int) -> int:
        first = (rank - beyond + 1) % processes
        return sum(1 << block for block in set(twice[first : first + beyond - nearest]))

    twice, table = base * 2, []
    for rank in range(processes):
        missing, row = ((1 << rounds) - 1) & ~(1 << base[rank]), []
        for k in range(rounds):
            if skip[k] <= rank < skip[k + 1]:
                row.append(base[rank])
                continue
            offered = missing & bases_behind(rank, skip[k], skip[k + 1])
            offered = offered or missing & bases_behind(rank, skip[k + 1], skip[k + 1] + 1)
            block = offered.bit_length() - 1
            missing ^= 1 << block
            row.append(block - rounds)
        table.append(tuple(row))
    return tuple(table)


@cached(64)
def broadcast_rounds(processes: int, blocks: int) -> tuple[tuple[Message, ...], ...]:
    """Return the n - 1 + ceil(log2 p) rounds that bring n blocks from rank 0 to all others."""
    if processes == 1:
        return ()
    skip, table = skips(processes), receive_table(processes)
    per_phase = len(skip) - 1
    idle = (1 - blocks) % per_phase
    rounds = []
    for tick in range(idle, idle + blocks - 1 + per_phase):
        phase, k = divmod(tick, per_phase)
        due = ((rank, table[rank][k] + per_phase * phase - idle) for rank in range(1, processes))
        rounds.append(
            tuple(
                Message((rank - skip[k]) % processes, rank, min(block, blocks - 1))
                for rank, block in due
                if block >= 0
            )
        )
    return tuple(rounds)


def reduce_rounds(processes: int, blocks: int) -> tuple[tuple[Message, ...], ...]:
    """Return the broadcast run backwards, which leaves every block reduced on rank 0."""
    return tuple(
        tuple(Message(m.receiver, m.sender, m.block) for m in messages)
        for messages in reversed(broadcast_rounds(processes, blocks))
    )


def chunk_count(elements: int, itemsize: int, chunk_bytes: int) -> int:
    """Return how many chunks to pipeline. None splits an element, and 0 bytes means one."""
    if not chunk_bytes or not elements:
        return 1
    size = max(chunk_bytes // itemsize, math.ceil(elements / MAX_CHUNKS))
    return math.ceil(elements / size)
