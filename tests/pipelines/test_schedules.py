"""The schedules have the idle time and hold the microbatches that their authors state."""

import itertools

import pytest

from reshard.pipelines.schedules import NAMES, TaskKind, Visit, orders_of

F, B, W = TaskKind.FORWARD, TaskKind.BACKWARD, TaskKind.WEIGHTS


def played(orders, chunks):
    """Return the time of some orders, each visit as early as it can be. A deadlock raises."""
    ends, free, waiting = {}, [0] * len(orders), [order[::-1] for order in orders]
    backward = 1 if any(visit.kind is W for visit in orders[0]) else 2
    while any(waiting):
        count = len(ends)
        for stage, own in enumerate(waiting):
            for kind, chunk, n in own[-1:]:
                turn = Visit(B, chunk + 1, n) if chunk + 1 < chunks else Visit(F, chunk, n)
                before = {F: chunk and Visit(F, chunk - 1, n), B: turn, W: Visit(B, chunk, n)}[kind]
                if not before or before in ends:
                    start = max(free[stage], ends.get(before, 0))
                    free[stage] = ends[own.pop()] = start + (backward if kind is B else 1)
        assert len(ends) > count
    return max(free)


@pytest.mark.parametrize(("stages", "count"), [(2, 4), (4, 8), (4, 16), (8, 32)])
def test_idle_time_and_microbatches_in_flight(stages, count):
    cases = [("gpipe", 1, 3, count), ("1f1b", 1, 3, stages), ("zero-bubble", 1, 1, stages)]
    for name, rounds, bubble, held in [*cases, ("interleaved", 2, 3, 3 * stages - 1)]:
        orders = orders_of(name, stages, rounds * stages, count)
        assert played(orders, rounds * stages) == 3 * rounds * count + bubble * (stages - 1)
        last = W if name == "zero-bubble" else B
        changes = ((v.kind is F) - (v.kind is last) for v in orders[0])
        assert max(itertools.accumulate(changes)) <= held


@pytest.mark.parametrize("name", NAMES)
def test_any_numbers_give_every_visit_once_without_a_deadlock(name):
    for stages, count, rounds in itertools.product(range(1, 6), range(1, 10), (1, 2, 3)):
        if rounds == 1 or name == "interleaved":
            orders = orders_of(name, stages, stages * rounds, count)
            assert played(orders, stages * rounds)
            kinds = 3 if name == "zero-bubble" else 2
            assert {len({*order}) for order in orders} == {kinds * rounds * count}
