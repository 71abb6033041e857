"""The shape of every built-in function: pack, one collective, unpack.

Keeping the collective apart from the code around it is what lets tensors share one.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array

from reshard.collectives.base import Collective, GroupCollective, run_together
from reshard.collectives.group import Group
from reshard.collectives.reductions import Reduction
from reshard.collectives.wire import from_bits, to_bits, travels_as_bits
from reshard.devices import hosts_of
from reshard.drawing.model import Groups, Pairs
from reshard.functions.base import Described, ReshardFunction, specs_of
from reshard.functions.cost import FullCost
from reshard.layout.changes import Change, change_between
from reshard.layout.cuts import Ints
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec
from reshard.options import Options, Topology


class Work(NamedTuple):
    """The bytes that a device writes around a collective, and holds beyond both blocks."""

    copied: int = 0
    scratch: int = 0


@attrs.frozen
class Move:
    source: TensorSpec
    target: TensorSpec
    options: Options

    @property
    def change(self) -> Change:
        return change_between(self.source, self.target)

    def group(self, axes: tuple[int, ...]) -> Group:
        return Group(self.source.process_mesh, axes)

    def reduction(self, group: Group) -> Reduction:
        assert self.source.geometry.reduce_type is not None
        accumulate = self.options.accumulate_dtype
        return Reduction(
            self.source.geometry.reduce_type, self.source.dtype, group.size, accumulate
        )

    def cheapest(self, choices: Sequence[GroupCollective], row: int) -> GroupCollective:
        return min(choices, key=lambda c: self.priced(c, row).score(self.options.topology))

    def priced(self, collective: GroupCollective, row: int, work: Work = Work()) -> FullCost:  # noqa: B008
        group, load = collective.group, collective.load(row, self.source.dtype.itemsize)
        return FullCost(
            load.rounds,
            load.received,
            load.scratch + work.scratch,
            host_bytes=round(load.received * far_shares(group, self.options.topology).max()),
            copied_bytes=load.copied + work.copied,
            total_bytes=load.received * group.mesh.size,
            crowd=collective.crowd,
        )


def far_shares(group: Group, topology: Topology) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    """Return, for each mesh position, the share of its partners that are on other hosts."""
    hosts = hosts_of(group.mesh, topology)
    if not hosts.any():
        return _NONE_FAR
    keys = np.empty_like(hosts)
    members = group.members
    keys[members] = np.arange(len(members))[:, None] * len(hosts) + hosts[members]
    _, which, near = np.unique(keys, return_inverse=True, return_counts=True)
    return (group.size - near[which]) / (group.size - 1)


_NONE_FAR = np.zeros(1)


class StagedFunction(ReshardFunction):
    """A function whose subclasses say which changes they make, and how."""

    _computes: ClassVar[bool] = False
    """Whether it needs the elements as numbers; the others handle only their bits."""

    @abc.abstractmethod
    def _makes(self, change: Change, source: TensorSpec) -> bool:
        """Whether this is the function's kind of change."""

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        """Return the collectives that would do; the cheapest is taken."""
        return ()

    def _row(self, move: Move) -> int:
        """Return the elements in one row of the payload."""
        return math.prod(move.source.block_shape)

    def _pack(self, block: Array, move: Move) -> list[Array]:
        return [block]

    @abc.abstractmethod
    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        """Return the new block. Without a collective, `received` is what was packed."""

    @abc.abstractmethod
    def _work(self, move: Move) -> Work: ...

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        source, target = specs_of(tensor, dist_attr)
        on_one_mesh = source.process_mesh == target.process_mesh
        return on_one_mesh and self._makes(change_between(source, target), source)

    def cost(self, spec: TensorSpec, dist_attr: TensorDistAttr, options: Options) -> FullCost:
        move = Move(*specs_of(spec, dist_attr), options)
        if 0 in spec.shape:
            return FullCost()
        cost = self._cost(move)
        if travels_as_bits(spec.dtype):
            # Changing the type, or computing in a wider one, is a pass over each block.
            extra = (move.source.block_bytes + move.target.block_bytes) * (
                4 // spec.dtype.itemsize if self._computes else 1
            )
            return attrs.evolve(cost, scratch_bytes=cost.scratch_bytes + extra)
        return cost

    def apply(
        self, block: Array, spec: TensorSpec, dist_attr: TensorDistAttr, options: Options
    ) -> Array:
        move = Move(*specs_of(spec, dist_attr), options)
        if 0 in spec.shape:
            return jnp.zeros(move.target.block_shape, spec.dtype)
        return apply_together([(self, move, block)])[0]

    def _cost(self, move: Move) -> FullCost:
        work, collective = self._work(move), self._collective(move)
        if isinstance(collective, GroupCollective):
            return move.priced(collective, self._row(move), work)
        return FullCost(0, 0, work.scratch, copied_bytes=work.copied)

    def _is_practical(self, move: Move) -> bool:
        """Whether the planner should weigh this move, which the function can make."""
        return True

    def _estimate(self, move: Move) -> FullCost | None:
        """Return a quick cost that is no higher than the true one, if the true one is slow."""
        return None

    def _collective(self, move: Move) -> Collective | None:
        choices = [c for c in self._collectives(move) if c.group.size > 1]
        if len(choices) > 1:
            return move.cheapest(choices, self._row(move))
        return choices[0] if choices else None

    def _describe(self, move: Move) -> tuple[str, tuple[str, ...]]:
        """Return the name of the collective and of the mesh axes that take part."""
        if collective := self._collective(move):
            return collective.name, collective.group.names
        change = move.change
        axes = {*change.joined_axes, *change.split_axes, *change.reduced, *change.deferred}
        return "local", move.group(tuple(sorted(axes))).names

    def _inbox(self, move: Move, received: int) -> tuple[Ints, int]:
        """Return the bytes for each position in the union mesh, and all that cross hosts."""
        inbox = np.full(move.source.process_mesh.size, received)
        collective = self._collective(move)
        far = far_shares(collective.group, move.options.topology) if collective else 0
        return inbox, round((inbox * far).sum())

    def _traffic(self, move: Move, received: int) -> Groups | Pairs | None:
        """Return who sends to whom. A collective that the backend routes is spread evenly."""
        collective = self._collective(move)
        if not isinstance(collective, GroupCollective):
            return None
        members = move.source.process_mesh.mesh.ravel()[collective.group.members]
        rows = collective.messages(self._row(move), move.source.dtype.itemsize)
        if rows is None:
            return Groups(members, round(received / (collective.group.size - 1)))
        senders, receivers = members[:, rows[:, 0]].ravel(), members[:, rows[:, 1]].ravel()
        return Pairs(senders, receivers, np.tile(rows[:, 2], len(members)))


def apply_together(jobs: Sequence[tuple[StagedFunction, Move, Array]]) -> list[Array]:
    """Run steps that share their collective and dtype, calling the collective once."""
    blocks = [block if function._computes else to_bits(block) for function, _, block in jobs]
    payloads = [f._pack(block, move) for (f, move, _), block in zip(jobs, blocks, strict=True)]
    if collective := jobs[0][0]._collective(jobs[0][1]):
        payloads = run_together(collective, payloads)
    results = []
    for (function, move, _), payload, block in zip(jobs, payloads, blocks, strict=True):
        result = function._unpack(payload, block, move)
        results.append(result if function._computes else from_bits(result, move.source.dtype))
    return results


def as_stock(function: ReshardFunction) -> StagedFunction | None:
    """Return the function if it costs and runs exactly as its stages say."""
    kind = type(function)
    unchanged = kind.apply is StagedFunction.apply and kind.cost is StagedFunction.cost
    return function if unchanged and isinstance(function, StagedFunction) else None
