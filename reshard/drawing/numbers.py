"""The values of a small tensor as aligned text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reshard.drawing.text import GAP, shown

MOST_ELEMENTS = 256
MOST_PER_DIM = 32
MOST_MATRICES = 12


def is_small(shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape is drawn with its numbers."""
    return (
        0 < math.prod(shape) <= MOST_ELEMENTS
        and max(shape[-2:], default=0) <= MOST_PER_DIM
        and math.prod(shape[:-2]) <= MOST_MATRICES
    )


def written(values: NDArray[Any]) -> NDArray[np.str_]:
    """Return each element as text, all of one width."""
    words = [_word(value) for value in values.ravel().tolist()]
    width = max(map(len, words), default=0)
    return np.array([word.rjust(width) for word in words], str).reshape(values.shape)


def lines_of(words: NDArray[np.str_], most: int = MOST_PER_DIM) -> list[str]:
    """Return a line for each row, and an empty one between the matrices of a higher rank.

    A line has at most `most` numbers.

    >>> lines_of(written(np.arange(12).reshape(2, 6)), 3)
    [' 0  1 ..  5', ' 6  7 .. 11']
    """
    if words.ndim > 2:
        return [line for part in words for line in ("", *lines_of(part, most))][1:]
    rows = np.atleast_2d(words)
    columns = shown(rows.shape[1], most)
    return [" ".join(GAP if n is None else row[n] for n in columns) for row in rows]


def lines_within(words: NDArray[np.str_], characters: int) -> list[str]:
    """Return lines with as many numbers as fit into `characters`, and at least two."""
    each, across = len(words.flat[0]) + 1, words.shape[-1] if words.ndim else 1
    if across * each - 1 <= characters:
        return lines_of(words)
    return lines_of(words, max((characters - len(GAP)) // each, 2))


def _word(value: bool | int | float | complex) -> str:
    if isinstance(value, bool):
        return "T" if value else "F"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and 1e3 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:.4g}" if isinstance(value, float) else f"{value:.3g}"
