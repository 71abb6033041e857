"""The key under which a tensor's storage appears in the paths of a pytree."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import numpy as np
from jax.tree_util import FlattenedIndexKey, GetAttrKey

from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.geometry import geometry_of


@functools.lru_cache(maxsize=4096)
def storage_key(shape: tuple[int, ...], layout: TensorDistAttr) -> Any:
    """Return a key that is the same for two tensors only if their storage is in the same order.

    A library that saves leaves by path, as Orbax does, then refuses to restore fused or Partial
    storage into another arrangement. Storage that is the value, with any padding at the end of
    each dim, has the key that JAX gives by default.
    """
    geometry, parts = geometry_of(shape, layout), list[object]()
    for dim, cut in enumerate(geometry.cuts):
        if cut.is_plain:
            continue
        runs = []  # Where each run of indices starts in the storage, and in the value.
        for number, piece in enumerate(cut.pieces):
            starts = number * cut.block + np.cumsum([0, *map(len, piece)])
            runs += [(int(at), run.start) for at, run in zip(starts, piece, strict=False) if run]
        if any(stored != true for stored, true in runs):
            parts.append((dim, runs))
    if geometry.reduce_type:
        parts.append((geometry.reduce_type.value, geometry.storage_shape))
    if not parts:
        return FlattenedIndexKey(0)
    return GetAttrKey(f"arranged_as_{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}")
