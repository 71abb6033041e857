"""The versions that a trainer's host keeps: the newest, and a few that are still being pulled."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from reshard.transfer.remote.channel import VersionDroppedError
from reshard.transfer.remote.snapshot import Snapshot

MAX_OLD_VERSIONS = 2
STALL_SECONDS = 10.0
"""After this long without a request, a reader no longer protects its version from others."""


class _Hold(NamedTuple):
    version: int
    last_used: float


class Versions:
    """Any thread may call any method. A reader is any object that stands for one subscriber."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._snapshots: dict[int, Snapshot] = {}
        self._holds: dict[object, _Hold] = {}
        self._is_closed = False

    @property
    def kept(self) -> list[int]:
        """The versions in memory, in rising order."""
        with self._changed:
            return sorted(self._snapshots)

    def add(self, version: int, snapshot: Snapshot) -> None:
        with self._changed:
            self._snapshots[version] = snapshot
            self._drop_old()
            self._changed.notify_all()

    def hold(self, reader: object, least: int, seconds: float) -> tuple[int, Snapshot] | None:
        """Wait for a version from `least` on, and keep the newest for a reader until released."""
        with self._changed:
            self.release(reader)
            if not self._changed.wait_for(lambda: self._has(least), seconds):
                return None
            self._holds[reader] = _Hold(newest := self.kept[-1], time.monotonic())
            return newest, self._snapshots[newest]

    def held_by(self, reader: object) -> Snapshot:
        with self._changed:
            self._check_is_open()
            if reader not in self._holds:
                raise ValueError("No version is held. Ask for one first.")
            if (version := self._holds[reader].version) not in self._snapshots:
                raise VersionDroppedError(f"Version {version} was dropped while it was pulled.")
            self._holds[reader] = _Hold(version, time.monotonic())
            return self._snapshots[version]

    def release(self, reader: object) -> None:
        with self._changed:
            self._holds.pop(reader, None)
            self._drop_old()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._snapshots.clear()
            self._changed.notify_all()

    def _has(self, least: int) -> bool:
        self._check_is_open()
        return any(version >= least for version in self._snapshots)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise ConnectionError("The publisher has been closed.")

    def _drop_old(self) -> None:
        """Of too many, stalled pulls lose their version first, and then those that began last.

        The pull that began first always ends, so slow servers cannot starve each other.
        """
        now = time.monotonic()
        held = {hold.version for hold in self._holds.values()}
        active = {h.version for h in self._holds.values() if now - h.last_used < STALL_SECONDS}
        old = self.kept[:-1]
        wanted = sorted(held.intersection(old), key=lambda one: (one not in active, one))
        for version in set(old).difference(wanted[:MAX_OLD_VERSIONS]):
            del self._snapshots[version]
