"""Where in a model an op is: in which module or named scope, and whether it runs a second time."""

from __future__ import annotations

import inspect
import itertools
import os
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from jax.extend import source_info_util

from reshard.ir.graph import CHECKPOINT, Op
from reshard.ir.markers import RECOMPUTED
from reshard.ir.microbatches import LOOP
from reshard.ir.source_lines import callers_of, line_of, tracebacks_of

_SCOPE = type(source_info_util.new_name_stack("scope").stack[0])
"""The other entries of a name stack are transforms, such as `jvp`."""
_REMATTED = "rematted_computation"
_EINSUM = r"[A-Za-z., ]*->[A-Za-z. ]*|[A-Za-z.]*( ?, ?[A-Za-z.]*)+"
_AUTOMATIC = re.compile(
    rf"jit\(.*\)|{_EINSUM}|{_REMATTED}|{RECOMPUTED}|{CHECKPOINT}|{LOOP}|batch_of_\d+_rows"
)
"""The scopes that JAX or this package open, and that name no part of a model."""
_TRANSFORMS = f"{os.sep}transforms{os.sep}"


class Location(NamedTuple):
    """A place in words."""

    line: str = ""
    scope: str = ""


class Place(NamedTuple):
    """An op, and the loops and branches around it, the outermost first."""

    op: Op
    around: tuple[Op, ...] = ()

    def location(self) -> Location:
        return Location(self.line(), self.scope())

    def line(self) -> str:
        """Return the user's innermost line, also if that is outside a library's loop or `remat`."""
        return line_of(*tracebacks_of(self.op.source_info))

    def scope(self) -> str:
        """Return its named scopes, such as "Model/block_0/up". Flax linen opens one per module.

        Where those do not name every module, the classes that are being called follow. Without
        such, the innermost function does, if that is a library's.
        """
        scopes = [name for op in self._ops() for name in _scopes(op)]
        scopes = [name for name in scopes if not _AUTOMATIC.fullmatch(name)]
        callers = [*callers_of(self.op.source_info)]
        classes = [name for caller in reversed(callers) if (name := _module_class(*caller))]
        # Equinox opens scopes such as "eqx.nn.Linear", which say no more than the classes do.
        scopes = [name for name in scopes if not name.endswith(tuple(f".{c}" for c in classes))]
        if len(scopes) >= len(classes) > 0:
            return "/".join(scopes)
        inner = "/".join(classes) or _library_function(callers)
        return ": ".join(filter(None, ["/".join(scopes), inner]))

    def recomputed_by(self) -> str:
        """Return who has the op run a second time: "auto_parallel", "jax.checkpoint", or nobody."""
        stacks = [op.source_info.name_stack.stack for op in self._ops()]
        if any(stack and stack[-1].name == RECOMPUTED for stack in stacks):
            return "auto_parallel"
        return "jax.checkpoint" * any(one.name == _REMATTED for stack in stacks for one in stack)

    def _ops(self) -> tuple[Op, ...]:
        return (*self.around, self.op)


def _scopes(op: Op) -> Iterator[str]:
    """Yield each once. In a `checkpoint`'s backward pass, JAX repeats those around it."""
    before: list[str] = []
    entries = op.source_info.name_stack.stack
    for is_scope, run in itertools.groupby(entries, lambda entry: isinstance(entry, _SCOPE)):
        if is_scope:
            names = [entry.name for entry in run]
            repeated = next(
                n for n in range(len(before), -1, -1) if names[:n] == before[len(before) - n :]
            )
            before += names[repeated:]
            yield from names[repeated:]


def _module_class(code: CodeType, is_library: bool) -> str:
    """Return the class of a `__call__`, unless it is a library's wrapper around other code."""
    owner, _, name = code.co_qualname.rpartition(".")
    owner = owner.rpartition(".")[2]
    if name != "__call__" or owner == "<locals>":
        return ""
    takes_anything = code.co_argcount <= 1 and code.co_flags & inspect.CO_VARARGS
    is_wrapper = takes_anything or owner.startswith("_") or _TRANSFORMS in code.co_filename
    return "" if is_library and is_wrapper else owner


def _library_function(callers: list[tuple[CodeType, bool]]) -> str:
    """Return the innermost function that has a name, unless the user's own code is further in."""
    for code, _ in itertools.takewhile(lambda caller: caller[1], callers):
        if names := [name for name in code.co_qualname.split(".") if not name.startswith("<")]:
            return ".".join(names)
    return ""
