"""A part of a report that is worked out only if somebody looks at it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Deferred(Generic[Value]):
    """Calls a function once, when its value is first asked for. A pickle holds the value.

    A search for layouts makes many reports, and reads only their totals.
    """

    __slots__ = ("_function", "_value")
    _value: Value

    def __init__(self, function: Callable[[], Value]) -> None:
        self._function: Callable[[], Value] | None = function

    def get(self) -> Value:
        if function := self._function:
            self._value, self._function = function(), None
        return self._value

    def __getstate__(self) -> Any:
        return None, {"_function": None, "_value": self.get()}
