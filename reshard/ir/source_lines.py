"""Which line of the user's own code a traced op comes from."""

from __future__ import annotations

import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import CodeType
from typing import Any

import jax

from reshard.utils.caches import cached

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_MACHINERY = (JAX_FOLDER, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_JIT_FILE = os.path.join(JAX_FOLDER, "_src", "pjit.py")

_USER, _LIBRARY, _NOBODY = range(3)


@cached(4096)
def _owner(file: str) -> int:
    if file.startswith(_MACHINERY):
        return _NOBODY
    if _INSTALLED.intersection(file.split(os.sep)):
        return _LIBRARY
    return _NOBODY if file.startswith(_PYTHON) else _USER


def line_of(traceback: Any) -> str:
    """Return "file:line:column (function)" for the user's innermost frame, or else a library's."""
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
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
