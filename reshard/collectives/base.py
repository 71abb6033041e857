"""`Collective`: one act of communication as a value, and several tensors sharing one."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.layout.cuts import Ints


class Load(NamedTuple):
    """What a collective asks of its busiest device, in bytes."""

    rounds: int
    received: int
    copied: int = 0
    scratch: int = 0
    """Beyond the payload and the result."""


@attrs.frozen
class Collective(abc.ABC):
    """Equal collectives on one dtype can share a call, whatever the shapes of their payloads."""

    group: Group

    takes_rows: ClassVar[bool] = False
    """Whether the payload has a leading dim with a row for each member."""
    takes_any_shape: ClassVar[bool] = False
    """Whether a lone payload keeps its shape. A copy that also flattens is several times slower."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def run(self, x: Array, part: int) -> Array:
        """Run on one part of a payload, flattened but for its rows. Most payloads have one."""


@attrs.frozen
class GroupCollective(Collective):
    """A collective in which every member has a part, so that its cost follows from a size."""

    @property
    def crowd(self) -> int:
        """How many devices wait for each other in a round. In a `ppermute`, the whole mesh does."""
        return self.group.size

    @abc.abstractmethod
    def load(self, elements: int, itemsize: int) -> Load:
        """Return the cost for this many elements in a row."""

    def messages(self, elements: int, itemsize: int) -> Ints | None:
        """Return rows of (sending rank, receiving rank, bytes), or None if the backend routes."""
        return None


def run_together(collective: Collective, payloads: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """Run one collective for the payloads of several tensors, and return each one's result."""
    if len(payloads) == 1 and collective.takes_any_shape:
        return [[collective.run(x, part) for part, x in enumerate(payloads[0])]]
    rows = int(collective.takes_rows)
    results: list[list[Array]] = [[] for _ in payloads]
    for part, arrays in enumerate(zip(*payloads, strict=True)):
        shapes = [x.shape[rows:] for x in arrays]
        flat = [x.reshape(*x.shape[:rows], -1) for x in arrays]
        joint = collective.run(jnp.concatenate(flat, axis=-1), part)
        pieces = _pieces(joint, list(map(math.prod, shapes)))
        for result, piece, shape in zip(results, pieces, shapes, strict=True):
            result.append(piece.reshape(piece.shape[:-1] + shape))
    return results


def _pieces(joint: Array, lengths: list[int]) -> list[Array]:
    """Return `joint` cut along its last dim."""
    repeats = len(lengths) >= 2 * len(set(lengths))
    if not repeats or joint.size >= 2**30 or jax.default_backend() != "cpu":
        return list(lax.split(joint, lengths, axis=joint.ndim - 1))
    # On CPU, each slice with a start of its own takes 20 ms to compile, while those that are told
    # their start share a kernel. The remainder changes no start, but keeps XLA from folding them.
    start, beyond = lax.optimization_barrier((np.int32(0), np.int32(joint.shape[-1] + 1)))
    pieces = []
    for length in lengths:
        pieces.append(
            lax.dynamic_slice_in_dim(joint, start, length, -1, allow_negative_indices=False)
        )
        start = lax.rem(start + length, beyond)
    return pieces
