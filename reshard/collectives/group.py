"""`Group`: the devices that differ only along some mesh axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.layout.cuts import Ints
from reshard.layout.mesh import ProcessMesh, ranks_along


@attrs.frozen(cache_hash=True)
class Group:
    """Members are ranked along `axes`, the first of which is major."""

    mesh: ProcessMesh
    axes: tuple[int, ...]

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.mesh.dim_names[axis] for axis in self.axes)

    @property
    def members(self) -> Ints:
        """The flat mesh positions of every such group, one row each, in rank order."""
        others = tuple(axis for axis in range(self.mesh.ndim) if axis not in self.axes)
        return np.argsort(ranks_along(self.mesh.shape, others + self.axes)).reshape(-1, self.size)

    def rank(self) -> Array:
        """Return this device's rank, inside `shard_map`."""
        return lax.axis_index(self.names) if self.axes else jnp.zeros((), jnp.int32)

    def look_up(self, table: object) -> Array:
        """Return this device's row of a table of integers that has one row for each rank."""
        rows = np.asarray(table)
        dtype = np.int32 if np.abs(rows).max(initial=0) < 2**31 else np.int64
        return lax.dynamic_index_in_dim(jnp.asarray(rows, dtype), self.rank(), keepdims=False)

    def permute(self, x: Array, pairs: Iterable[tuple[int, int]]) -> Array:
        """Send `x` along (sender, receiver) pairs of ranks. The others receive zeros."""
        # Unlike the other collectives, ppermute numbers a tuple of axes in mesh order.
        ordered = Group(self.mesh, tuple(sorted(self.axes)))
        number = ranks_along(self.mesh.shape, ordered.axes)[self.members[0]].tolist()
        return lax.ppermute(x, ordered.names, [(number[a], number[b]) for a, b in pairs])


def whole_mesh(mesh: ProcessMesh) -> Group:
    return Group(mesh, tuple(range(mesh.ndim)))
