"""A snapshot: the blocks of one version that this host keeps, and the programs that make them."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from reshard.devices.meshes import jax_mesh, storage_sharding
from reshard.layout.checks import integer, lengths
from reshard.layout.spec import TensorSpec
from reshard.storage.host import HostArray
from reshard.transfer.actions import TransferActions
from reshard.transfer.batches import Batch
from reshard.transfer.remote.channel import Message
from reshard.transfer.remote.data_link import MAX_OFFER_BYTES, Bytes
from reshard.transfer.remote.manifest import SnapshotValue
from reshard.utils.caches import cached
from reshard.utils.units import format_bytes


class Snapshot(NamedTuple):
    """One host's share of one version.

    Attributes:
        description: Its manifest, as it is sent.
        constants: The leaves that are numbers or strings.
        blocks: By the number of the value, and then that of the block.
    """

    description: Message
    constants: Mapping[str, Any]
    blocks: Mapping[tuple[int, int], HostArray]

    def packed(self, boxes: Sequence[Any]) -> Bytes:
        """Return some boxes end to end. Each is a value, a block, a start and a shape."""
        parts = [self._box(*box) for box in boxes]
        if not 0 < (size := sum(part.nbytes for part in parts)) <= MAX_OFFER_BYTES:
            raise ValueError(
                f"A request is for 1 byte to {format_bytes(MAX_OFFER_BYTES)}, got {size:,} bytes."
            )
        data, start = np.empty(size, np.uint8), 0
        for part in parts:
            np.ndarray(part.shape, part.dtype, data, start)[...] = part
            start += part.nbytes
        return data

    def _box(self, value: Any, block: Any, start: Any, shape: Any) -> HostArray:
        array = self.blocks.get((integer(value, "A value"), integer(block, "A block")))
        if array is None:
            raise ValueError(f"This host has no block {block} of value {value}.")
        start, shape = lengths(start, "a start"), lengths(shape, "a shape")
        if len(start) == len(shape) == array.ndim:
            part = box_of(array, start, shape)
            if part.shape == shape:
                return part
        raise ValueError(f"A block of shape {array.shape} has no box {shape} at {start}.")


def box_of(block: HostArray, start: Sequence[int], shape: Sequence[int]) -> HostArray:
    """Return a view of a box. Its elements are bare bytes, which NumPy copies quickest."""
    slices = (slice(first, first + length) for first, length in zip(start, shape, strict=True))
    index: Any = (*slices, ...)  # With the dots, a scalar gives a view too.
    return block.view(f"V{block.itemsize}")[index]


def with_owners(specs: Sequence[TensorSpec], hosts: Sequence[int]) -> Iterator[SnapshotValue]:
    """Give each block one owner. The hosts that hold replicas of it take turns, value by value."""
    turns: collections.Counter[TensorSpec] = collections.Counter()
    for spec in specs:
        yield _owned(spec, turns[spec] % len(hosts), tuple(hosts))
        turns[spec] += 1


@cached(1024)
def _owned(spec: TensorSpec, turn: int, hosts: tuple[int, ...]) -> SnapshotValue:
    holders: list[set[int]] = [set() for _ in range(math.prod(c.count for c in spec.geometry.cuts))]
    for device, block in _block_numbers(spec).items():
        holders[block].add(hosts.index(device.process_index))
    owners = (sorted(own)[(turn + block) % len(own)] for block, own in enumerate(holders))
    return SnapshotValue(spec, tuple(owners))


@cached(1024)
def _block_numbers(spec: TensorSpec) -> dict[Any, int]:
    devices = jax_mesh(spec.process_mesh).devices.flat
    return dict(zip(devices, spec.geometry.block_numbers.tolist(), strict=True))


class SnapshotMaker:
    """Runs the trainer's part of a transform, as a transfer whose results go to host memory.

    Args:
        host: The number of this host among the trainer's.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        sources: Sequence[TensorSpec],
        values: Sequence[SnapshotValue],
        host: int | None,
    ) -> None:
        specs = [value.spec for value in values]
        actions = TransferActions(batches, [*sources, *specs], [*map(storage_sharding, specs)])
        self._runner, self._values, self._host = actions.runner(has_out=True), values, host

    def blocks(self, load: Callable[[int], Array]) -> dict[tuple[int, int], HostArray]:
        """Return this host's blocks. A value leaves its devices as soon as it is made."""
        blocks: dict[tuple[int, int], HostArray] = {}

        def keep(numbers: Sequence[int], storages: Sequence[Array]) -> None:
            shards = {}
            for number, storage in zip(numbers, storages, strict=True):
                value = self._values[number]
                for shard in storage.addressable_shards if storage.size else ():
                    block = _block_numbers(value.spec)[shard.device]
                    if value.owners[block] == self._host:
                        shards[number, block] = shard.data
            blocks.update(jax.device_get(shards))

        self._runner.run([None] * len(self._values), keep, load)
        return blocks
