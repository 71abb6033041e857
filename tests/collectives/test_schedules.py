import math
import random
from collections import Counter

import pytest

from reshard.collectives.schedules import broadcast_rounds, chunk_count, reduce_rounds, skips
from reshard.collectives.transports import assign_rounds


@pytest.mark.parametrize("p", range(1, 65))
def test_a_broadcast_brings_each_block_once_in_the_fewest_rounds(p):
    assert len(skips(p)) - 1 == math.ceil(math.log2(p))
    for n in range(1, 13):
        rounds = broadcast_rounds(p, n)
        assert len(rounds) == (n - 1 + math.ceil(math.log2(p)) if p > 1 else 0)
        held = {(0, block) for block in range(n)}
        for messages in rounds:
            senders, receivers = {m.sender for m in messages}, {m.receiver for m in messages}
            assert len(senders) == len(receivers) == len(messages)
            new = {(m.receiver, m.block) for m in messages}
            assert all((m.sender, m.block) in held for m in messages)
            assert not new & held
            held |= new
        assert len(held) == p * n


@pytest.mark.parametrize("p", range(1, 65))
def test_a_reduction_counts_each_term_once(p):
    for n in range(1, 13):
        terms = {(rank, block): [rank] for rank in range(p) for block in range(n)}
        for messages in reduce_rounds(p, n):
            for message, sent in [(m, terms[m.sender, m.block]) for m in messages]:
                key = message.receiver, message.block
                terms[key] = terms[key] + sent
        assert all(sorted(terms[0, block]) == list(range(p)) for block in range(n))


def test_chunk_counts_stay_sensible():
    assert [chunk_count(1000, 4, size) for size in (0, 1, 1000, 10**9)] == [1, 32, 4, 1]


@pytest.mark.parametrize("seed", range(20))
def test_messages_take_as_many_rounds_as_the_busiest_process_has(seed):
    rng = random.Random(seed)
    senders, receivers = ([rng.randrange(9) for _ in range(60)] for _ in range(2))
    rounds = assign_rounds(senders, receivers)
    assert max(rounds) + 1 == max(*Counter(senders).values(), *Counter(receivers).values())
    for ends in (senders, receivers):
        assert len(set(zip(ends, rounds, strict=True))) == len(rounds)
