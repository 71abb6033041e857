"""Collectives that only move data."""

from __future__ import annotations

import attrs
from jax import Array, lax

from reshard.collectives.base import Collective, GroupCollective, Load


@attrs.frozen
class AllGather(GroupCollective):
    """Every member's payload, stacked in rank order."""

    takes_any_shape = True

    @property
    def name(self) -> str:
        return "all_gather"

    def run(self, x: Array, part: int) -> Array:
        if x.ndim == 1:
            return lax.all_gather(x, self.group.names)
        # Stacked directly, the rows would take the layout of whatever transposes them next.
        return lax.all_gather(x, self.group.names, tiled=True).reshape(self.group.size, *x.shape)

    def load(self, elements: int, itemsize: int) -> Load:
        return Load(1, (self.group.size - 1) * elements * itemsize, elements * itemsize)


@attrs.frozen
class AllToAll(GroupCollective):
    """Row j of member i becomes row i of member j."""

    takes_rows = takes_any_shape = True

    @property
    def name(self) -> str:
        return "all_to_all"

    def run(self, x: Array, part: int) -> Array:
        return lax.all_to_all(x, self.group.names, 0, 0, tiled=True)

    def load(self, elements: int, itemsize: int) -> Load:
        return Load(1, (self.group.size - 1) * elements * itemsize, elements * itemsize)


@attrs.frozen
class Permutes(Collective):
    """One `ppermute` for each part of the payload, along that round's pairs of ranks."""

    rounds: tuple[tuple[tuple[int, int], ...], ...]

    takes_any_shape = True

    @property
    def name(self) -> str:
        return "ppermute"

    def run(self, x: Array, part: int) -> Array:
        return self.group.permute(x, self.rounds[part])
