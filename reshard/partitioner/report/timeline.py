"""The steps of a call on one clock: computing, communicating, the turns of loops, and memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import attrs

from reshard.drawing.timelines import Curve, Lane, Span, Timeline
from reshard.partitioner.memory.peak import MemoryUse
from reshard.partitioner.report.places import Place
from reshard.partitioner.report.timed_steps import ROUNDING, TimedStep, all_steps
from reshard.partitioner.schedule.steps import Compute, ScheduledMove, members_of

_COMPUTING, _EXPOSED, _HIDDEN = "computing", "exposed", "hidden"
_RECOMPUTING, _TURN = "recomputing", "turn of a loop"
_KINDS = {_COMPUTING: "#", _EXPOSED: "!", _HIDDEN: "~", _RECOMPUTING: "+", _TURN: "-"}

_MOST_TURNS, _MOST_STEPS = 80, 40_000
"""A loop that takes all of the time is drawn with at most so many turns, and so many steps."""
_LEAST_LABELLED = 0.02
"""A step that takes less than this share of the time has no room for a label."""


def timeline_of(steps: Sequence[TimedStep], memory: MemoryUse, is_reordered: bool) -> Timeline:
    """Return the timeline of a call. `is_reordered` says that the backend picks its own order."""
    levels = memory.levels({one for timed in all_steps(steps) for one in members_of(timed.step)})
    clock = _Clock(sum(timed.time.seconds for timed in steps), levels)
    clock.run(steps, 1)
    lanes = [Lane("computing", clock.computing), Lane("communicating", clock.communicating)]
    lanes += [Lane("loops", clock.turns)] * bool(clock.turns)
    notes = ["Short turns of a loop are drawn several as one."] * clock.has_folded
    notes += [
        "This backend runs ops as early as it can, so memory may rise and fall in another order."
    ] * is_reordered
    curve = Curve("memory", clock.points)
    return Timeline("The modelled time of a call", lanes, _KINDS, [curve], notes=notes)


@attrs.define
class _Collective:
    """One that has started, with the seconds that are still to pass behind computing."""

    start: float
    left: float
    exposed: float
    label: str


class _Clock:
    """Runs through the steps. A collective is hidden first, and then its rest is waited for."""

    def __init__(self, total: float, levels: Mapping[Compute | ScheduledMove | None, int]) -> None:
        self._total, self._levels, self._now = total, levels, 0.0
        self._running: _Collective | None = None
        self._kinds: dict[Compute, str] = {}
        self.computing: list[Span] = []
        self.communicating: list[Span] = []
        self.turns: list[Span] = []
        self.points = [(0.0, levels[None])]
        self.has_folded = False

    def run(self, steps: Sequence[TimedStep], stretch: float) -> None:
        """Add steps, each of which stands for `stretch` runs."""
        outer = self._running
        for timed in steps:
            time = timed.own_time
            if timed.time.communicating:
                self._finish()
            if (level := self._levels.get(members_of(timed.step)[0])) is not None:
                self.points.append((self._now, level))
            if time.computing:
                self._compute(timed, time.computing * stretch)
            if time.communicating:
                label = "+".join(dict.fromkeys(timed.collectives))
                exposed = time.communicating - time.hidden
                self._running = _Collective(
                    self._now, time.hidden * stretch, exposed * stretch, label
                )
                if not time.hidden:
                    self._finish()
            if timed.bodies and isinstance(timed.step, Compute):
                self._run_bodies(timed, timed.step.op.turns, stretch)
        if self._running is not outer:
            self._finish()

    def _run_bodies(self, timed: TimedStep, turns: int, stretch: float) -> None:
        """If there are too many turns to draw, each that is drawn stands for several in a row."""
        body = [inner for one in timed.bodies for inner in one]
        share = timed.time.seconds * stretch / (self._total or 1)
        most = share * min(_MOST_TURNS, _MOST_STEPS / (1 + sum(1 for _ in all_steps(body))))
        together = -(-turns // max(int(most), 1)) or 1
        self.has_folded |= together > 1 and share >= _LEAST_LABELLED
        for first, stop in itertools.pairwise([*range(0, turns, together), turns]):
            start = self._now
            for one in timed.bodies:
                self.run(one, stretch * (stop - first))
            if turns > 1 and all(op.turns == 1 for op in timed.around):
                label = str(first) if stop - first == 1 else f"{first}:{stop}"
                self.turns.append(Span(start, self._now, _TURN, label))

    def _compute(self, timed: TimedStep, seconds: float) -> None:
        kind, label = _COMPUTING, ""
        if isinstance(step := timed.step, Compute):
            place = Place(step.op, timed.around)
            if step not in self._kinds:
                self._kinds[step] = _RECOMPUTING if place.recomputed_by() else _COMPUTING
            kind = self._kinds[step]
            if seconds >= _LEAST_LABELLED * self._total:
                label = place.scope().rpartition("/")[2] or step.op.name
        if (running := self._running) and running.left <= seconds:
            behind, running.left = running.left, 0
            self._add(self.computing, behind, kind, label)
            self._finish()
            seconds -= behind
        elif running:
            running.left -= seconds
        self._add(self.computing, seconds, kind, label)

    def _finish(self) -> None:
        """End the collective that runs. If more is hidden than has passed, it began sooner."""
        if running := self._running:
            free = self.communicating[-1].end if self.communicating else 0
            start = max(running.start - running.left, free)
            if self._now > start:
                self.communicating.append(Span(start, self._now, _HIDDEN, running.label))
            self._add(self.communicating, running.exposed, _EXPOSED, running.label)
            self._running = None

    def _add(self, lane: list[Span], seconds: float, kind: str, label: str) -> None:
        """Let time pass. A span that only goes on with what the one before did is joined to it."""
        start, self._now = self._now, self._now + seconds
        if lane and lane[-1][1:] == (start, kind, label):
            lane[-1] = Span(lane[-1].start, self._now, kind, label)
        elif seconds > ROUNDING * self._total:
            lane.append(Span(start, self._now, kind, label))
