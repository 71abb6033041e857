"""What users register, with a handle by which each entry is taken out again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import attrs

Entry = TypeVar("Entry")
Snapshot = TypeVar("Snapshot")


@attrs.frozen(eq=False)
class Handle:
    """The handle of an entry. As a context manager, it removes the entry on exit."""

    _remove: Callable[[], None]

    def remove(self) -> None:
        """Take the entry out again. A second call does nothing."""
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Registrar(Generic[Entry, Snapshot]):
    """`current` is `snapshot(entries)`, oldest first. Every change makes a new one."""

    def __init__(self, snapshot: Callable[[tuple[Entry, ...]], Snapshot]) -> None:
        self._snapshot, self._lock = snapshot, threading.Lock()
        self._entries: dict[object, Entry] = {}
        self.current = snapshot(())

    def add(self, entry: Entry) -> Callable[[], None]:
        """Add an entry, and return the function that removes it."""
        key = object()
        self._update(lambda: self._entries.setdefault(key, entry))
        return lambda: self._update(lambda: self._entries.pop(key, None))

    def _update(self, change: Callable[[], Any]) -> None:
        with self._lock:
            change()
            self.current = self._snapshot(tuple(self._entries.values()))
