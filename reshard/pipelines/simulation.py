"""One order of all tasks and transfers, and its modelled times.

Every host issues its part in this order, so none can wait for another in a circle. A transfer for
which both stages stop is put where they come nearest to being free at the same time, and
whatever else is ready to pass between the two goes with it.
"""

from __future__ import annotations

import bisect
import collections
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from reshard.pipelines.memory import Event, Key
from reshard.pipelines.schedules import TaskKind
from reshard.pipelines.tasks import StageTask
from reshard.pipelines.transfers import StageTransfer


class Work(NamedTuple):
    """One run of a task or of a transfer."""

    what: StageTask | StageTransfer
    microbatch: int | None

    def events(self) -> Iterator[tuple[int, Event]]:
        """Yield each stage that takes part, with what it sees."""
        what, number = self
        if isinstance(what, StageTask):
            yield what.stage, Event(what.reads, what.writes, number, what)
        else:
            yield what.source, Event(what.reads, (), number)
            yield what.target, Event((), what.writes, number)


class Timed(NamedTuple):
    work: Work
    start: float
    end: float


def modelled_seconds(what: StageTask | StageTransfer) -> float:
    return what.seconds if isinstance(what, StageTask) else what.moves.seconds


def simulated(
    runs: Sequence[Sequence[Event]],
    transfers: Sequence[StageTransfer],
    microbatches: int,
    seconds: Callable[[StageTask | StageTransfer], float] = modelled_seconds,
) -> list[Timed]:
    """Return all work in one order, given the runs of each stage in theirs."""
    tasks = [[Work(run.task, run.microbatch) for run in own if run.task] for own in runs]
    sends = [
        Work(one, number)
        for one in transfers
        for number in (range(microbatches) if one.messages[0].is_in_loop else [None])
    ]
    waits = _waits(tasks, sends)
    ideal: dict[Work, Timed] = {}
    for work in _in_order(waits, lambda _: 0):
        start = max((ideal[other].end for other in waits[work]), default=0)
        ideal[work] = Timed(work, start, start + seconds(work.what))
    needs: dict[Work, float] = collections.defaultdict(lambda: math.inf)
    for work, others in waits.items():
        for other in others if isinstance(work.what, StageTask) else ():
            needs[other] = min(needs[other], ideal[work].start - seconds(other.what))
    starts, ends = (
        [[getattr(ideal[w], side) for w in own] for own in tasks] for side in ("start", "end")
    )

    def moment(work: Work) -> float:
        what, ready = work.what, ideal[work].start
        if isinstance(what, StageTask) or needs[work] == math.inf:
            return ready
        if what.is_direct:
            # It is issued with the task that makes it, so that the receiver asks for it in time.
            return max((ideal[other].start for other in waits[work]), default=ready)
        need, source = max(needs[work], ready), what.source
        running = bisect.bisect_left(starts[source], need) - 1
        if running < 0 or (end := ends[source][running]) <= need:
            return need
        begin = starts[source][running]
        return begin if begin >= ready and need - begin <= end - need else end

    def latest(work: Work) -> float:
        ready = ideal[work].start
        is_due = _stopped(work) and needs[work] < math.inf
        return max(needs[work], ready) if is_due else moment(work)

    ways = (moment, latest) if any(map(_stopped, sends)) else (moment,)
    orders = ([*_replayed(_in_order(waits, way), waits, seconds)] for way in ways)
    return min(orders, key=lambda order: max((one.end for one in order), default=0))


def _stopped(work: Work) -> frozenset[int]:
    """Return the stages that stop for a work, if it is a transfer of one microbatch."""
    what, number = work
    if isinstance(what, StageTask) or what.is_direct or number is None:
        return frozenset()
    return frozenset((what.source, what.target))


def _waits(tasks: Sequence[Sequence[Work]], sends: Sequence[Work]) -> dict[Work, list[Work]]:
    """Return what each work comes after."""
    waits: dict[Work, list[Work]] = {work: [] for work in itertools.chain(*tasks, sends)}
    writers: dict[tuple[int, Key], Work] = {}
    for work in waits:
        for stage, event in work.events():
            writers.update(((stage, key), work) for key in event.keys(event.writes))
    following: dict[Work | int, Work] = {}
    """For each task, and for the start of each stage, the next task after the loop."""
    for stage, own in enumerate(tasks):
        for before, after in itertools.pairwise(own):
            waits[after].append(before)
        earlier: list[Work | int] = [stage, *own]
        for previous, work in [*zip(earlier, own, strict=False)][::-1]:
            is_after = isinstance(work.what, StageTask) and work.what.key.kind is TaskKind.AFTER
            if (found := work if is_after else following.get(work)) is not None:
                following[previous] = found
    for work in waits:
        (stage, event), *_ = work.events()
        others = dict.fromkeys(
            filter(None, (writers.get((stage, key)) for key in event.keys(event.reads)))
        )
        if isinstance(work.what, StageTask):
            waits[work] += (other for other in others if isinstance(other.what, StageTransfer))
            continue
        waits[work] += others
        # After the loop, a task may take over the memory of whatever has been sent.
        last = max(
            (one for one in others if isinstance(one.what, StageTask)),
            key=tasks[stage].index,
            default=None,
        )
        if donor := following.get(stage if last is None else last):
            waits[donor].append(work)
    return waits


def _in_order(waits: dict[Work, list[Work]], moment: Callable[[Work], float]) -> list[Work]:
    """Return a topological order. The earliest goes first, and a transfer before a task."""
    numbers, followers = {work: n for n, work in enumerate(waits)}, collections.defaultdict(list)
    left = {work: len(others) for work, others in waits.items()}
    for work, others in waits.items():
        for other in others:
            followers[other].append(work)

    def entry(work: Work) -> tuple[float, bool, int, Work]:
        return moment(work), isinstance(work.what, StageTask), numbers[work], work

    ready, order = sorted(entry(work) for work, count in left.items() if not count), []
    while ready:
        order.append(work := heapq.heappop(ready)[-1])
        if stages := _stopped(work):
            ready = sorted(
                (-math.inf, *one[1:]) if _stopped(one[-1]) == stages else one for one in ready
            )
        for follower in followers[work]:
            left[follower] -= 1
            if not left[follower]:
                heapq.heappush(ready, entry(follower))
    assert len(order) == len(waits), "The tasks of a pipeline wait for each other in a circle."
    return order


def _replayed(
    order: Sequence[Work],
    waits: dict[Work, list[Work]],
    seconds: Callable[[StageTask | StageTransfer], float],
) -> Iterator[Timed]:
    free: dict[object, float] = collections.defaultdict(float)
    ends: dict[Work, float] = {}
    for work in order:
        what = work.what
        if isinstance(what, StageTask):
            busy: list[object] = [what.stage]
        else:
            busy = [(what.source, what.target)] if what.is_direct else [what.source, what.target]
        start = max(*map(free.__getitem__, busy), *map(ends.__getitem__, waits[work]), 0)
        ends[work] = start + seconds(what)
        free.update(dict.fromkeys(busy, ends[work]))
        yield Timed(work, start, ends[work])
