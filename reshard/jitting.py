"""Small programs that are dropped again when they have not been used for long.

A `jax.jit` at the top of a module would keep a program for each of thousands of shapes, at about
1 MiB each. JAX drops the programs of a function only with the function itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array


def run_jitted(function: Callable[..., Array], x: Any, *static: Hashable) -> Array:
    """Return `function(x, *static)`, compiled for the type of `x`."""
    return _program(function, static, x.shape, x.dtype)(x)


@functools.lru_cache(maxsize=256)
def _program(
    function: Callable[..., Array], static: tuple[Hashable, ...], *type_of_x: Hashable
) -> Callable[[Any], Array]:
    return jax.jit(lambda x: function(x, *static))
