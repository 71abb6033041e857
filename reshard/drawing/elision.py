"""Leaving out the middle of what is too long to show."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.drawing.model import Ints

GAP = ".."


def shown(count: int, most: int, kept: int | None = None) -> list[int | None]:
    """Return which of `count` items to show: all, or past `most` just `kept` around a None.

    >>> shown(3, 4), shown(100, 8, 3)
    ([0, 1, 2], [0, 1, None, 99])
    """
    if count <= most:
        return list(range(count))
    return [*range((kept or most) - 1), None, count - 1]


def listed(items: Sequence[object] | Ints, separator: str = ",", most: int = 4) -> str:
    """Join items, or past `most` the first two and the last.

    >>> listed(range(4)), listed(range(0, 64, 8), "+")
    ('0,1,2,3', '0+8+..+56')
    """
    return separator.join(GAP if n is None else str(items[n]) for n in shown(len(items), most, 3))


def clipped(text: str, most: int) -> str:
    """Return `text` on one line of at most `most` characters, keeping both of its ends."""
    line, tail = " ".join(text.split()), most // 2 - 1
    return line if len(line) <= most else line[: most - tail - len(GAP)] + GAP + line[-tail:]
