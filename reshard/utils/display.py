"""How a value prints and draws itself, without knowing how it is drawn.

`str` and a notebook ask the value itself. `reshard.views` registers the answer for each type here.
"""

import functools


@functools.singledispatch
def text_of(value: object) -> str:
    return repr(value)


@functools.singledispatch
def html_of(value: object) -> str | None:
    return None


class Pictured:
    """A value that draws itself in a notebook."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return html_of(self)


class Printed(Pictured):
    """A value that also draws itself in text."""

    __slots__ = ()

    def __str__(self) -> str:
        return text_of(self)
