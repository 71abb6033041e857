"""How a value that has been pulled gets onto the server's devices, and in which layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
from jax import Array

from reshard.devices.arrays import storage_from_shards
from reshard.devices.meshes import jax_mesh, local_devices, partition_spec
from reshard.functions.step import Move
from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op, Value
from reshard.layout.changes import with_placement, without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import position_of
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.routing import PlanContext, route_of
from reshard.runtime.prepared import PreparedMove
from reshard.storage.host import HostArray
from reshard.transfer.remote.boxes import Part
from reshard.transfer.sides import local_strategies

SMALL_BYTES = 64 << 10
"""A block of up to this size is quicker to pull again than to get from another host."""


class Window(NamedTuple):
    """The same range of one dim in every device's block."""

    dim: int
    start: int
    length: int


class Landing:
    """Puts blocks of one shape on the devices of `spec`: its whole blocks, or a window of each.

    A host pulls a block once for all of its devices. Replicas on several hosts each pull a share,
    and gather the rest from each other, so the trainer sends each byte once.

    Attributes:
        plain: The spec of a tensor with even, plain cuts that has such blocks.
        pulled: The same tensor, as it lies before the replicas gather it.
        route: From the second to the first, if they differ.
        device_bytes: The most that a device holds for it.
    """

    def __init__(
        self, spec: TensorSpec, shape: tuple[int, ...], options: Options, now: PlanContext
    ) -> None:
        mesh, self.spec = spec.process_mesh, spec
        whole = [length * cut.count for length, cut in zip(shape, spec.geometry.cuts, strict=True)]
        self.plain = TensorSpec(whole, spec.dtype, TensorDistAttr(mesh, partition_spec(spec)))
        self.pulled, self.device_bytes, self.route = self.plain, self.plain.block_bytes, None
        if spec.block_bytes > SMALL_BYTES and _has_replicas_on_several_hosts(spec):
            cut = Shard(int(np.argmax(shape)), shard_order=mesh.ndim)
            placements = [cut if p.is_replicated() else p for p in self.plain.placements]
            self.pulled = with_layout(self.plain, TensorDistAttr(mesh, placements))
            unlimited = attrs.evolve(options, max_scratch_bytes=None)
            self.route = route_of(Move(self.pulled, self.plain, unlimited), now)
            self.device_bytes += self.pulled.block_bytes + self.route.scratch_bytes

    def parts(self, window: Window | None) -> dict[int, Part]:
        """Return what each local device takes from the trainer, by its process id."""
        mesh, geometry, parts = self.spec.process_mesh, self.spec.geometry, {}
        for process in local_devices(mesh):
            position, ranges = position_of(mesh, process), []
            pieces = [int(geometry.piece_numbers(dim)[position]) for dim in range(self.spec.ndim)]
            for dim, runs in enumerate(self.pulled.ranges(process)):
                (run,) = runs or [range(0)]
                shift = window.start if window and window.dim == dim else 0
                shift -= pieces[dim] * self.plain.block_shape[dim]
                ranges.append(range(run.start + shift, run.stop + shift))
            parts[process] = Part(tuple(pieces), tuple(ranges))
        return parts

    def blank(self) -> HostArray:
        return np.zeros(self.pulled.block_shape, self.spec.dtype)

    def storage(self, blocks: Mapping[int, HostArray]) -> Array:
        """Return the storage of `pulled`, given the part of each local device that has one."""
        return storage_from_shards(
            self.pulled, lambda process: blocks[process] if process in blocks else self.blank()
        )


class Gather:
    """Has the replicas of some landings gather their shares, in collectives that they share."""

    def __init__(self, landings: Sequence[Landing]) -> None:
        routes = {n: landing.route for n, landing in enumerate(landings) if landing.route}
        self._numbers = [*routes]
        options = next((route.options for route in routes.values()), None)
        self._move = PreparedMove([*routes.values()], options) if options else None

    def __call__(self, pulled: Sequence[Array]) -> list[Array]:
        """Return the storage of each landing's `plain`, given that of its `pulled`."""
        moved = self._move.runner.run([pulled[n] for n in self._numbers]) if self._move else []
        gathered = dict(zip(self._numbers, moved, strict=True))
        return [gathered.get(number, storage) for number, storage in enumerate(pulled)]


def _has_replicas_on_several_hosts(spec: TensorSpec) -> bool:
    hosts = [device.process_index for device in jax_mesh(spec.process_mesh).devices.flat]
    blocks = spec.geometry.block_numbers.tolist()
    return len(set(zip(blocks, hosts, strict=True))) > len(set(blocks))


def wanted_layouts(graph: Graph, targets: Sequence[TensorSpec]) -> dict[Value, TensorSpec]:
    """Return how each value should lie, so that the ops after it need no communication.

    A value that several results need lies as the first wants it. The others move it from there.
    """
    wanted: dict[Value, TensorSpec] = {}
    for value, target in zip(graph.outputs, targets, strict=True):
        reduced = with_placement(target.dist_attr, target.geometry.partial_axes)
        wanted.setdefault(value, with_layout(target, reduced))
    known: dict[object, Sequence[TensorSpec]] = {}
    for op in reversed(graph.ops):
        if (result := wanted.get(op.outputs[0])) is None:
            continue
        key = op.primitive, str(op.params), result, *((v.shape, v.dtype) for v in op.inputs)
        if key not in known:
            known[key] = _operand_layouts(op, result)
        for value, spec in zip(op.inputs, known[key], strict=True):
            wanted.setdefault(value, spec)
    return wanted


def _operand_layouts(op: Op, result: TensorSpec) -> Sequence[TensorSpec]:
    def size(specs: Sequence[TensorSpec]) -> int:
        return sum(int(np.prod(spec.block_shape)) for spec in specs)

    found = local_strategies(op, op.outputs[0], without_trivial_axes(result))
    best = min((strategy.operands for strategy in found), key=size, default=None)
    # An op across a cut would need its whole operands. They then land in even shares instead.
    if best is not None and size(best) <= 2 * size([result]):
        return best
    mesh = result.process_mesh
    return [
        TensorSpec(
            value.shape,
            value.dtype,
            TensorDistAttr(mesh, [Shard(int(np.argmax(value.shape)))] * mesh.ndim)
            if value.shape
            else replicated(mesh),
        )
        for value in op.inputs
    ]
