"""`Group`: the devices that take part in a collective together."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.hardware.links import Links
from reshard.layout.cuts import Ints
from reshard.layout.mesh import ProcessMesh, ranks_along


@attrs.frozen(cache_hash=True)
class Group:
    """The devices that differ only along `axes`. They are ranked with the first axis major.

    A mesh falls into many such groups, which all run a collective at once.
    """

    mesh: ProcessMesh
    axes: tuple[int, ...]
    listed: tuple[tuple[int, ...], ...] | None = None
    """The positions in each group, where the groups are smaller than `axes` would make them."""

    @functools.cached_property
    def size(self) -> int:
        if self.listed:
            return len(self.listed[0])
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.mesh.dim_names[axis] for axis in self.axes)

    @property
    def members(self) -> Ints:
        """The flat mesh positions of every such group, one row each, in rank order."""
        if self.listed:
            return np.array(self.listed)
        others = tuple(axis for axis in range(self.mesh.ndim) if axis not in self.axes)
        return np.argsort(ranks_along(self.mesh.shape, others + self.axes)).reshape(-1, self.size)

    def rank(self) -> Array:
        """Return this device's rank, inside `shard_map`."""
        if self.listed:
            return whole_mesh(self.mesh).look_up(np.argsort(self.members.ravel()) % self.size)
        return lax.axis_index(self.names) if self.axes else jnp.zeros((), jnp.int32)

    def look_up(self, table: object) -> Array:
        """Return this device's row of a table of integers that has one row for each rank."""
        return row_of(table, self.rank())

    def call(
        self, collective: Callable[..., Array], x: Array, *arguments: Any, **keywords: Any
    ) -> Array:
        """Run a collective of `jax.lax` in every group."""
        if self.listed:
            keywords["axis_index_groups"] = list(map(list, self.listed))
        return collective(
            x, self.mesh.dim_names if self.listed else self.names, *arguments, **keywords
        )


def whole_mesh(mesh: ProcessMesh) -> Group:
    return Group(mesh, tuple(range(mesh.ndim)))


def row_of(table: object, number: Array) -> Array:
    rows = np.asarray(table)
    dtype = np.int32 if np.abs(rows).max(initial=0) < 2**31 else np.int64
    return lax.dynamic_index_in_dim(
        jnp.asarray(rows, dtype), number, keepdims=False, allow_negative_indices=False
    )


class Levels(NamedTuple):
    """A group split by host, for a hierarchical collective.

    With ranks 0, 1 on one host and 2, 3 on another, `intra_host` is (0, 1) and (2, 3),
    `inter_host` is (0, 2) and (1, 3), and `ranks` is (0, 2, 1, 3).
    """

    intra_host: Group
    inter_host: Group
    ranks: tuple[int, ...]
    """The ranks in the whole group, by rank in `intra_host` and then by rank in `inter_host`."""


def levels_of(group: Group, links: Links) -> Levels | None:
    """Return the two levels, if all groups span hosts alike, with several members on each."""
    if not links.spans_hosts:
        return None
    members, hosts = group.members, links.hosts
    order = np.argsort(hosts[members[0]], kind="stable")
    per_host = int((hosts[members[0]] == hosts[members[0, 0]]).sum())
    if per_host in (1, group.size) or group.size % per_host:
        return None
    grid = members[:, order].reshape(len(members), -1, per_host)
    if np.ptp(hosts[grid], axis=2).any():
        return None

    def listed(rows: Ints) -> Group:
        return attrs.evolve(group, listed=tuple(map(tuple, rows.tolist())))

    intra_host = listed(grid.reshape(-1, per_host))
    inter_host = listed(grid.swapaxes(1, 2).reshape(-1, grid.shape[1]))
    return Levels(intra_host, inter_host, tuple(order.reshape(-1, per_host).T.ravel().tolist()))
