"""The way up from a value to its text and its picture.

`str` and a notebook ask the value itself, but drawing lies far above it. So the import is late.
"""

from types import ModuleType


def _views() -> ModuleType:
    from reshard import views

    return views


class Pictured:
    """A value that draws itself in a notebook."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return _views().html_of(self)


class Printed(Pictured):
    """A value that also draws itself in text."""

    __slots__ = ()

    def __str__(self) -> str:
        return _views().text_of(self)
