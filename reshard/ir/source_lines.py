"""Where a traced op comes from: which line of the user's own code, and by way of which calls."""

from __future__ import annotations

import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import jax

from reshard.utils.caches import cached

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_MACHINERY = (JAX_FOLDER, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_JIT_FILE = os.path.join(JAX_FOLDER, "_src", "pjit.py")

_USER, _LIBRARY, _NOBODY = range(3)


class Source(NamedTuple):
    """JAX's `SourceInfo`, for an op of which the calls around it are known too.

    Attributes:
        traceback: The one that names its line.
        tracebacks: Its own, and then that of each call or loop around it. JAX ends a traceback
            where the trace of such a call begins, so it takes all of them to reach the top.
    """

    traceback: Any
    name_stack: Any
    tracebacks: tuple[Any, ...]

    def replace(self, **changes: Any) -> Source:
        return self._replace(**changes)


def tracebacks_of(source_info: Any) -> tuple[Any, ...]:
    return source_info.tracebacks if isinstance(source_info, Source) else (source_info.traceback,)


def callers_of(source_info: Any) -> Iterator[tuple[CodeType, bool]]:
    """Yield the functions that made an op, innermost first, and whether each is a library's."""
    for traceback in filter(None, tracebacks_of(source_info)):
        for code in traceback.raw_frames()[0]:
            if (owner := _owner(code.co_filename)) != _NOBODY:
                yield code, owner == _LIBRARY


@cached(4096)
def _owner(file: str) -> int:
    if file.startswith(_MACHINERY):
        return _NOBODY
    if _INSTALLED.intersection(file.split(os.sep)):
        return _LIBRARY
    return _NOBODY if file.startswith(_PYTHON) else _USER


def line_of(*tracebacks: Any) -> str:
    """Return "file:line:column (function)" for the user's innermost frame, or else a library's."""
    found_in = (zip(*one.raw_frames(), strict=True) for one in tracebacks if one)
    frames = itertools.chain.from_iterable(found_in)
    found = min(frames, key=lambda frame: _owner(frame[0].co_filename), default=None)
    return _described(*found) if found and _owner(found[0].co_filename) != _NOBODY else ""


def _described(code: CodeType, offset: int) -> str:
    line, _, column, _ = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    place = f"{line}:{column}" if column else line or code.co_firstlineno
    return f"{_cell_or_file(code.co_filename)}:{place} ({code.co_qualname})"


def _cell_or_file(file: str) -> str:
    """IPython compiles each cell under the name of a temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(file) if shell else None
    return label[1] if label else file


def has_no_own_lines(jaxpr: Any) -> bool:
    """Whether a called jaxpr is a library's, whose ops belong to the line that calls it.

    Such a function is traced once, and its ops remember the line that first called it.
    """
    file = (jaxpr.debug_info.func_src_info or "").partition(" at ")[2].rpartition(":")[0]
    if file.startswith(JAX_FOLDER):
        return True
    return _owner(file) == _LIBRARY and not any(map(_is_called_back, jaxpr.eqns))


def _is_called_back(eqn: Any) -> bool:
    """Whether the user's code made an equation, within the innermost `jit` of a library."""
    traceback = eqn.source_info.traceback
    files: Iterable[str] = (c.co_filename for c in traceback.raw_frames()[0]) if traceback else ()
    files = itertools.dropwhile(lambda file: _owner(file) == _NOBODY, files)
    return _USER in map(_owner, itertools.takewhile(_JIT_FILE.__ne__, files))
