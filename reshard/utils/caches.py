"""Every cache that outlives a call is made here, so that one call can clear them all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result", covariant=True)


class Cache(Protocol[Result]):
    @property
    def __wrapped__(self) -> Callable[..., Result]: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Result: ...
    def cache_clear(self) -> None: ...


class _AllCaches:
    def __init__(self) -> None:
        self.members: list[Cache[Any]] = []

    def cache_clear(self) -> None:
        """Drop all plans and programs, except those that a `Transfer` or a function owns."""
        for cache in self.members:
            cache.cache_clear()


ALL_CACHES = _AllCaches()


def cached(size: int) -> Callable[[Callable[..., Result]], Cache[Result]]:
    """Return a decorator that keeps the `size` results of a function that were used last."""

    def decorate(function: Callable[..., Result]) -> Cache[Result]:
        ALL_CACHES.members.append(cache := functools.lru_cache(maxsize=size)(function))
        return cache

    return decorate
