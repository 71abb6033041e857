"""The results that programs left Partial although nobody asked, remembered while they live.

Each operator is a program of its own, so this is how `(x.T @ y) * k` knows that its terms are not
the caller's.
"""

from __future__ import annotations

import weakref

from jax import Array

_storages: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def remember_unasked(storage: Array) -> None:
    _storages[id(storage)] = storage


def is_unasked(storage: Array) -> bool:
    return id(storage) in _storages
