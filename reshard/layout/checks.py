"""Converters that turn a caller's numbers into clean values, or say what is wrong."""

import operator
from typing import Any

import numpy as np


def integer(value: Any, name: str, least: int | None = None) -> int:
    """Return `value` as an int of at least `least`. Bools and floats are refused."""
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}.")
    return number


def lengths(values: Any, name: str) -> tuple[int, ...]:
    """Return a sequence of non-negative integers as a tuple."""
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"{name} must be a sequence of integers such as (8, 4), got {values!r}.")
    return tuple(integer(value, f"Each entry of {name}", 0) for value in values)
