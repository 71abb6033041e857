"""Fitting text into the room that there is, by wrapping it or by leaving out its middle."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from reshard.drawing.model import Ints

GAP = ".."
NO_BREAK = "\N{NO-BREAK SPACE}"
_UNITS = "[KMGT]iB|B|[um]?s|[kMGTP]?FLOP|rounds?|pairs?|alike|more"
_BESIDE_A_NUMBER = re.compile(rf"(?<=\d) (?=(?:{_UNITS})\b)|(?<=\(processes) ")
_AFTER_PUNCTUATION = re.compile(r"(?<=[,_/])|(?<=[.:])(?!\d+\b(?![._]))|(?<=\w)(?=[(\[])")


def columns_of(line: str) -> int:
    """Return how many columns a line takes in a monospaced font. A Chinese character takes two."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line)


def with_units_attached(text: str) -> str:
    r"""Return text in which no line can end between a number and its unit.

    >>> with_units_attached("sends 4 MiB in 2 us")
    'sends 4\xa0MiB in 2\xa0us'
    """
    return _BESIDE_A_NUMBER.sub(NO_BREAK, text)


def fragments_of(word: str) -> list[str]:
    """Return the fragments that a long name is best broken into.

    >>> fragments_of("layers.0.up_proj"), fragments_of("all_gather(dp,tp)")
    (['layers.', '0.', 'up_', 'proj'], ['all_', 'gather', '(dp,', 'tp)'])
    """
    return [fragment for fragment in _AFTER_PUNCTUATION.split(word) if fragment]


def wrapped(text: str, most: int) -> list[str]:
    """Return lines of at most `most` columns. Only a word that no line can hold is broken.

    >>> wrapped("each sends 512 KiB", 14), wrapped("on data=2,model=4", 12)
    (['each sends', '512 KiB'], ['on data=2,', 'model=4'])
    """
    lines = [""]
    for word in with_units_attached(text).split(" "):
        space = " "
        for fragment in _fitting_fragments(word, most):
            if lines[-1] and columns_of(lines[-1] + space + fragment) > most:
                lines.append("")
            lines[-1] += space + fragment if lines[-1] else fragment
            space = ""
    return [line.replace(NO_BREAK, " ") for line in lines]


def _fitting_fragments(word: str, most: int) -> list[str]:
    if columns_of(word) <= most:
        return [word]
    return [part for p in fragments_of(word) for part in ([p] if columns_of(p) <= most else p)]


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
