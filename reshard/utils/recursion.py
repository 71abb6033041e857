"""Recursion that is deeper than Python's stack, as along a chain of thousands of ops."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
Recursion: TypeAlias = Generator[Any, Any, Result]
"""A call of a recursive function, which yields its own calls and is sent their results."""


def without_stack(call: Recursion[Result]) -> Result:
    """Return the result of a recursive generator, by a trampoline.

    >>> def depth(n):
    ...     return 1 + (yield depth(n - 1)) if n else 0
    >>> without_stack(depth(10_000))
    10000
    """
    stack: list[Recursion[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return result
