"""`Collective`: one act of communication as a value, and several tensors sharing one."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.cost import FullCost, total_cost
from reshard.collectives.group import Group
from reshard.collectives.traffic import Traffic
from reshard.hardware.links import Links


class Work(NamedTuple):
    """What a collective does: its traffic in order, and the bytes that it copies and holds."""

    traffic: Sequence[Traffic]
    copied: int = 0
    scratch: int = 0
    """Beyond the payload and the result."""

    def then(self, other: Work) -> Work:
        traffic = [*self.traffic, *other.traffic]
        return Work(traffic, self.copied + other.copied, self.scratch + other.scratch)


@attrs.frozen
class Collective(abc.ABC):
    """Equal collectives on one dtype can share a call, whatever the shapes of their payloads.

    A payload is a list of arrays, called its parts. Most have one part.
    """

    group: Group
    links: Links

    reduces: ClassVar[bool] = False
    takes_rows: ClassVar[bool] = False
    """Whether a part has a leading dim with a row for each member."""
    takes_any_shape: ClassVar[bool] = False
    """Whether a lone payload keeps its shape. A copy that also flattens is several times slower."""
    can_be_shared: ClassVar[bool] = True
    knows_all_scratch: ClassVar[bool] = False
    """Whether its scratch includes what XLA takes to widen narrow floats."""
    is_merged_by_xla: ClassVar[bool] = False
    """Whether an accelerator's compiler makes one call of several, without copying them."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    def rows(self) -> int:
        return self.group.size if self.takes_rows else 1

    def own_copy(self, row: int) -> int:
        """Return the bytes that count as copied for a member's own row."""
        return row * self.links.machine.backend.copies_own_row

    @abc.abstractmethod
    def run(self, *parts: Array) -> Sequence[Array]:
        """Return a result for each part. Parts come flattened but for their rows."""

    @abc.abstractmethod
    def work(self, itemsize: int, *elements: int) -> Work:
        """Return the work for parts with this many elements, or this many in a row."""


@attrs.frozen
class Alone(Collective):
    """Any collective in a group of one, which at most adds or drops a leading dim of length 1."""

    added_dims: int

    name = "local"
    takes_any_shape = True

    def run(self, *parts: Array) -> list[Array]:
        return [x[None] if self.added_dims > 0 else x[0] if self.added_dims else x for x in parts]

    def work(self, itemsize: int, *elements: int) -> Work:
        return Work([])


@attrs.frozen
class CollectiveCall:
    """A collective with the size of its payload."""

    collective: Collective
    itemsize: int
    elements: tuple[int, ...]

    @functools.cached_property
    def work(self) -> Work:
        return self.collective.work(self.itemsize, *self.elements)

    @functools.cached_property
    def cost(self) -> FullCost:
        own = FullCost(copied=self.work.copied, scratch=self.work.scratch)
        return total_cost([own, *(one.cost(self.collective.links) for one in self.work.traffic)])


def cheapest(choices: Iterable[Collective], itemsize: int, elements: int) -> CollectiveCall:
    calls = (CollectiveCall(collective, itemsize, (elements,)) for collective in choices)
    return min(calls, key=lambda call: call.cost.score(call.collective.links.machine))


def run_together(
    collective: Collective, payloads: Sequence[Sequence[Array]]
) -> Sequence[Sequence[Array]]:
    """Run one collective for the payloads of several tensors, and return each one's result."""
    shapes = [[x.shape for x in payload] for payload in payloads]
    return separated(collective, collective.run(*concatenated(collective, payloads)), shapes)


def concatenated(collective: Collective, payloads: Sequence[Sequence[Array]]) -> Sequence[Array]:
    """Return the payloads of several tensors as one."""
    if len(payloads) == 1 and collective.takes_any_shape:
        return payloads[0]
    rows = int(collective.takes_rows)
    return [
        _joined([x.reshape(*x.shape[:rows], -1) for x in part], collective.links)
        for part in zip(*payloads, strict=True)
    ]


def separated(
    collective: Collective, joint: Sequence[Array], sent: Sequence[Sequence[tuple[int, ...]]]
) -> Sequence[Sequence[Array]]:
    """Return each tensor's share of a result. `sent` has the shapes of each one's payload."""
    if len(sent) == 1 and collective.takes_any_shape:
        return [joint]
    results = []
    for part, result in zip(zip(*sent, strict=True), joint, strict=True):
        shapes = [shape[int(collective.takes_rows) :] for shape in part]
        pieces = _pieces(result, list(map(math.prod, shapes)), collective.links)
        results.append([x.reshape(x.shape[:-1] + s) for x, s in zip(pieces, shapes, strict=True)])
    return list(zip(*results, strict=True))


def _joined(arrays: list[Array], links: Links) -> Array:
    """Return the arrays end to end along their last dim."""
    if len(arrays) > 64 and links.machine.backend.compiles_each_slice:
        # Equal runs share a kernel, where one long concatenation is compiled piece by piece.
        runs = [jnp.concatenate(arrays[n : n + 16], -1) for n in range(0, len(arrays), 16)]
        arrays = lax.optimization_barrier(runs)
    return jnp.concatenate(arrays, -1)


def _pieces(joint: Array, lengths: list[int], links: Links) -> list[Array]:
    """Return `joint` cut along its last dim."""
    repeats = len(lengths) >= 2 * len(set(lengths))
    if not repeats or joint.size >= 2**30 or not links.machine.backend.compiles_each_slice:
        return list(lax.split(joint, lengths, axis=joint.ndim - 1))
    # Slices that are told their start share a kernel. The remainder changes no start, but keeps
    # XLA from folding them.
    start, beyond = lax.optimization_barrier((np.int32(0), np.int32(joint.shape[-1] + 1)))
    pieces = []
    for length in lengths:
        pieces.append(
            lax.dynamic_slice_in_dim(joint, start, length, -1, allow_negative_indices=False)
        )
        start = lax.rem(start + length, beyond)
    return pieces
