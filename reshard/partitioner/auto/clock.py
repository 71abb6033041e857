"""`Clock`: the time that a search has left."""

from __future__ import annotations

import time
from collections.abc import Callable

import attrs


class OutOfTime(Exception):
    """Ends a search at once. Whoever started it keeps what it has found."""


@attrs.define
class Clock:
    """A deadline on `time.monotonic()`.

    Attributes:
        on_step: Is called after each plan that is tried, to show progress.
        has_run_out: Whether anything has been left out for want of time.
    """

    end: float
    on_step: Callable[[], object] = lambda: None
    has_run_out: bool = False
    parent: Clock | None = None

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    def is_out(self, needed: float = 0) -> bool:
        """Return whether to leave out work of so many seconds, and remember it if so."""
        if self.left >= needed:
            return False
        clock: Clock | None = self
        while clock:
            clock.has_run_out, clock = True, clock.parent
        return True

    def add(self, seconds: float) -> None:
        self.end += seconds

    def check(self) -> None:
        if self.is_out():
            raise OutOfTime

    def share(self, part: float, reserve: float = 0) -> Clock:
        """Return a clock with a part of the time that is left, less some seconds."""
        return Clock(time.monotonic() + (self.left - reserve) * part, self.on_step, parent=self)
