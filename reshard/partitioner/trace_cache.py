"""`TraceCache`: what is built from a trace, kept for as long as the trace would be the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

import jax
from jax.sharding import get_abstract_mesh

from reshard.planner.routing import context
from reshard.rules.registry import registered


class _FromTrace(Protocol):
    @property
    def holds_tracers(self) -> bool: ...


Built = TypeVar("Built", bound=_FromTrace)


class TraceCache(Generic[Built]):
    """Remembers what `build` makes, for as long as what a trace depends on stays the same."""

    def __init__(self, build: Callable[..., Built], size: int) -> None:
        self._built = functools.lru_cache(maxsize=size)(lambda _, *key: build(*key))

    def __call__(self, *key: Hashable) -> Built:
        settings = tuple(getattr(jax.config, name) for name in _SETTINGS)
        built = self._built((settings, get_abstract_mesh(), context(), registered()), *key)
        if built.holds_tracers:
            self._built.cache_clear()
        return built


_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
