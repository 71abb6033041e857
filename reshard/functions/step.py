"""`Step`: what a reshard function does for one `Move`, as a pack, one collective and an unpack.

Keeping the collective apart from the code around it is what lets tensors share one, and what
lets the planner price and draw a step without running it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs
import numpy as np
from jax import Array

from reshard.collectives.base import Alone, Collective, CollectiveCall, cheapest, run_together
from reshard.collectives.cost import FullCost
from reshard.collectives.group import Group, whole_mesh
from reshard.collectives.moves import AllToAll, all_gathers
from reshard.collectives.reducers import all_reduces, reduce_scatters
from reshard.collectives.reductions import Reduction
from reshard.collectives.transports import Pairs, Permutes
from reshard.collectives.wire import from_bits, is_converted, to_bits
from reshard.hardware.links import Links, links_of
from reshard.hardware.machine import chip_of, wants_fewest_bytes
from reshard.hardware.options import Options
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import TensorSpec
from reshard.utils.units import counted

Axes: TypeAlias = Sequence[str | int]
Shape: TypeAlias = Sequence[int] | None


@attrs.frozen
class Move:
    """A change of layout that is to be made in one step. Its methods name a step's collective.

    Each takes the names or numbers of the mesh axes to run along, with the first one major, and
    the shape of what is sent, which by default is a source block. It picks the cheapest
    algorithm for the machine.
    """

    source: TensorSpec
    target: TensorSpec
    options: Options

    def all_gather(self, axes: Axes, shape: Shape = None) -> CollectiveCall:
        """Each device gets the arrays of all, stacked along a new first dim."""
        return self._cheapest(all_gathers, axes, shape, added_dims=1)

    def all_to_all(self, axes: Axes, shape: Shape = None) -> CollectiveCall:
        """Each device sends a stack with a row of `shape` for each, and gets one from each."""
        return self._cheapest(lambda *where: [AllToAll(*where)], axes, shape)

    def all_reduce(self, axes: Axes, shape: Shape = None) -> CollectiveCall:
        """Each device gets the arrays of all, reduced as the source's Partial says."""

        def choices(group: Group, links: Links) -> list[Collective]:
            how = self._reduction(group), self.options.all_reduce, self.options.chunk_bytes
            return all_reduces(group, links, *how)

        return self._cheapest(choices, axes, shape)

    def reduce_scatter(self, axes: Axes, shape: Shape = None) -> CollectiveCall:
        """Each device sends a stack with a row of `shape` for each, and gets its row, reduced."""

        def choices(group: Group, links: Links) -> list[Collective]:
            return reduce_scatters(group, links, self._reduction(group), self.options.all_reduce)

        return self._cheapest(choices, axes, shape, added_dims=-1)

    def permute(
        self, axes: Axes, pairs: Iterable[tuple[int, int]], shape: Shape = None
    ) -> CollectiveCall:
        """Arrays go along (sender, receiver) pairs of ranks. The other devices get zeros."""
        ends = np.array(list(pairs), np.int64).reshape(-1, 2).T

        def choices(group: Group, links: Links) -> list[Collective]:
            ranks = set(range(group.size))
            if not ends.size or any(len(ranks & set(end.tolist())) < len(end) for end in ends):
                raise ValueError(
                    f"Got the pairs {ends.T.tolist()}. Give at least one, of ranks below "
                    f"{group.size}, with no rank twice as a sender or twice as a receiver."
                )
            positions = (group.members[:, end].ravel() for end in ends)
            return [Permutes(group, links, (Pairs(*positions),))]

        return self._cheapest(choices, axes, shape)

    def _cheapest(
        self,
        choices: Callable[[Group, Links], Sequence[Collective]],
        axes: Axes,
        shape: Shape,
        added_dims: int = 0,
    ) -> CollectiveCall:
        links = links_in(self)
        group = Group(links.mesh, tuple(_axis_number(links.mesh.dim_names, a) for a in axes))
        if len(set(group.axes)) < len(group.axes):
            raise ValueError(f"The axes {list(axes)} name one twice. Give each once.")
        found = choices(group, links) if group.size > 1 else [Alone(group, links, added_dims)]
        elements = math.prod(self.source.block_shape if shape is None else shape)
        return cheapest(found, self.source.dtype.itemsize, elements)

    def _reduction(self, group: Group) -> Reduction:
        if not (reduce_type := self.source.geometry.reduce_type):
            raise ValueError(f"The layout {self.source.dist_attr} has no Partial to reduce.")
        return Reduction(reduce_type, self.source.dtype, group.size, self.options.accumulate_dtype)


def _axis_number(names: tuple[str, ...], axis: str | int) -> int:
    if axis not in names and axis not in range(len(names)):
        raise ValueError(f"The move runs on the mesh axes {names}, and {axis!r} is none of them.")
    return names.index(axis) if isinstance(axis, str) else axis


def links_in(move: Move) -> Links:
    """Return the links of the mesh that a move runs on."""
    mesh = union_mesh(move.source.process_mesh, move.target.process_mesh)
    return links_of(mesh, move.options.machine)


def changing_group(move: Move) -> Group:
    """Return the group along the axes whose placement changes. Between meshes, that is all."""
    old, new = move.source, move.target
    if old.process_mesh != new.process_mesh:
        return whole_mesh(union_mesh(old.process_mesh, new.process_mesh))
    changed = (a for a, placement in enumerate(old.placements) if placement != new.placements[a])
    return Group(old.process_mesh, tuple(changed))


def send_block(block: Array) -> list[Array]:
    return [block]


def keep_received(received: Sequence[Array], block: Array) -> Array:
    return received[0]


@attrs.frozen(eq=False)
class Step:
    """One move as data. `pack` and `unpack` are per-device code, traced inside `jax.shard_map`.

    Args:
        collective: What one of the move's methods returned, or None if nothing is sent.
        pack: Takes the source block, and returns a list of the arrays to send.
        unpack: Takes the list of arrays that arrived and the source block, and returns the new
            block. Without a collective, it gets what was packed.
        copied_bytes: What `pack` and `unpack` write to memory.
        scratch_bytes: What they hold beyond the source block and the new one.
        as_bits: They only copy, so they may get bfloat16 and float8 as unsigned integers,
            which XLA moves without widening them.
    """

    collective: CollectiveCall | None = None
    pack: Callable[[Array], Sequence[Array]] = attrs.Factory(lambda: send_block)
    unpack: Callable[[Sequence[Array], Array], Array] = attrs.Factory(lambda: keep_received)
    copied_bytes: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    scratch_bytes: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    as_bits: bool = False

    def __attrs_post_init__(self) -> None:
        if self.as_bits and self.collective and self.collective.collective.reduces:
            raise ValueError("A step that reduces needs numbers, not bits. Leave as_bits off.")


def full_cost(step: Step, move: Move) -> FullCost:
    cost, dtype = step.collective.cost if step.collective else FullCost(), move.source.dtype
    scratch = cost.scratch + step.scratch_bytes
    is_complete = step.collective and step.collective.collective.knows_all_scratch
    machine = move.options.machine
    if is_converted(dtype, step.as_bits, machine.backend) and not is_complete:
        # Changing the type, or computing in a wider one, is a pass over each block.
        widening = 1 if step.as_bits else 4 // dtype.itemsize
        scratch += (move.source.block_bytes + move.target.block_bytes) * widening
    copied = cost.copied + step.copied_bytes
    if machine.backend.overlaps and cost.rounds > 1 and copied >= move.target.block_bytes:
        # What has arrived is put in its place during the next round.
        copied -= move.target.block_bytes * (cost.rounds - 1) // cost.rounds
    kernels = min(1 + cost.rounds, 2) * bool(copied) * (not wants_fewest_bytes(machine))
    waiting = cost.waiting + kernels * chip_of(machine).launch_seconds
    return cost._replace(copied=copied, scratch=scratch, waiting=waiting)


def run_steps(steps: Sequence[Step], blocks: Sequence[Array]) -> list[Array]:
    """Run steps that agree in their collective, dtype and `as_bits`, in one call."""
    first, dtype = steps[0], blocks[0].dtype
    if steps[1:] and all(map(_is_merged_by_xla, steps)):
        return [run_steps([step], [x])[0] for step, x in zip(steps, blocks, strict=True)]
    blocks = [to_bits(block) for block in blocks] if first.as_bits else blocks
    payloads: Sequence[Sequence[Array]] = [s.pack(x) for s, x in zip(steps, blocks, strict=True)]
    if first.collective:
        for step, payload in zip(steps, payloads, strict=True):
            _check_payload(step, payload, blocks[0])
        payloads = run_together(first.collective.collective, payloads)
    results = [s.unpack(p, x) for s, p, x in zip(steps, payloads, blocks, strict=True)]
    return [from_bits(result, dtype) for result in results] if first.as_bits else results


def _is_merged_by_xla(step: Step) -> bool:
    """A step that copies nothing gains nothing from a bucket that the compiler would make too."""
    if not step.collective or step.copied_bytes or step.collective.work.copied:
        return False
    collective = step.collective.collective
    return collective.is_merged_by_xla and collective.links.machine.backend.launches_kernels


def _check_payload(step: Step, payload: Sequence[Array], block: Array) -> None:
    """Refuse what the plan has not priced, or what a bucket would convert to another dtype."""
    assert step.collective
    sizes = {n * step.collective.collective.rows for n in step.collective.elements}
    if not isinstance(payload, Sequence) or {(x.dtype, x.size) for x in payload} != {
        (block.dtype, size) for size in sizes
    }:
        raise ValueError(
            f"A step's pack returned {payload}. Its collective takes a list with an array of "
            f"{block.dtype} that has {counted(min(sizes), 'element')}. "
            "Name another size by its `shape`."
        )
