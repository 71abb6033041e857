"""Tied leaves: one object that a tree holds in several places, as a tied output head is."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeAlias

Ties: TypeAlias = tuple[tuple[int, int], ...]
"""The number of each repeated appearance, with that of its first."""


def first_appearances(keys: Iterable[Hashable]) -> tuple[int, ...]:
    """Return, for each key, the number of the first that is equal to it. None equals nothing.

    >>> first_appearances(["a", None, "a", None])
    (0, 1, 0, 3)
    """
    firsts: dict[Hashable, int] = {}
    return tuple([n if key is None else firsts.setdefault(key, n) for n, key in enumerate(keys)])


def ties_among(keys: Iterable[Hashable]) -> Ties:
    """Return the keys that appear again.

    >>> ties_among(["a", "b", "a"])
    ((2, 0),)
    """
    return tuple((n, first) for n, first in enumerate(first_appearances(keys)) if n != first)
