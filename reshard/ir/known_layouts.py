"""What is known of layouts while a function is traced, before any has been chosen."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from reshard.devices import compat
from reshard.layout.mesh import ProcessMesh

WHOLE = "a plain array"
"""Stands for the layout of an argument that is not a tensor."""

# Part of the key of JAX's trace caches, since per-device code is traced for one mesh.
_mesh = jax.make_user_context(None)
_noted: dict[int, tuple[weakref.ref[Any], Any]] = {}


def traced_mesh() -> ProcessMesh | None:
    """Return the mesh on which bare placements lie, if the arguments of the function name one."""
    return _mesh.value


@contextlib.contextmanager
def tracing_on(mesh: ProcessMesh | None) -> Iterator[None]:
    with _mesh(mesh):
        yield


def note_layout(x: Any, layout: Any) -> None:
    """Remember the layout of a traced array for as long as that lives."""
    if isinstance(x, compat.Tracer):
        key = id(x)
        _noted[key] = weakref.ref(x, lambda _: _noted.pop(key, None)), layout


def noted_layout(x: Any) -> Any:
    """Return the layout of an array, `WHOLE`, or None if it is not known."""
    while isinstance(x, compat.Tracer):
        if id(x) in _noted:
            return _noted[id(x)][1]
        x = compat.primal_of(x)
    return None if x is None else WHOLE
