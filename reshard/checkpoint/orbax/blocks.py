"""Writing a tensor that no JAX array can stand for, from each host's own blocks.

Orbax keeps an array as a grid of equal chunks, and each host writes to a store of its own. A chunk
that two hosts wrote parts of would be lost. So the grid is made to fit every border of the layout.
"""

from __future__ import annotations

import asyncio
import collections
import math
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import DType
from reshard.layout.placements import Replicated, Shard
from reshard.layout.spec import Box, TensorSpec, boxes
from reshard.storage.host import HostArray, local_shards
from reshard.tensor.dist_tensor import DistTensor, spec_of, stored

MOST_SMALL_CHUNKS = 1024
SMALL_CHUNK_BYTES = 64 << 10


@attrs.frozen(eq=False)
class HostBlocks:
    """The boxes of a tensor's value that this host writes, in host memory."""

    shape: tuple[int, ...]
    dtype: DType
    chunk_shape: tuple[int, ...]
    boxes: list[tuple[Box, HostArray]]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in self.boxes)


def blocks_of(tensors: Sequence[DistTensor]) -> list[HostBlocks]:
    """Copy this host's share of tensors off the devices. Only a tensor that is cut anew moves."""
    # All other copies start at once, and those that need device memory follow one at a time.
    shares = {n: _share(x, n) for n, x in enumerate(tensors) if _fits_a_grid(spec_of(x))}
    return [
        _on_host(*shares.get(n) or _share(x.reshard(_regular_layout(spec_of(x))), n))
        for n, x in enumerate(tensors)
    ]


def _chunk_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(math.gcd(*cut.runs[:, 0].tolist()) or cut.length for cut in spec.geometry.cuts)


def _fits_a_grid(spec: TensorSpec) -> bool:
    """Whether blocks are parts of the value, and a grid that fits them is not too fine to write."""
    chunk = _chunk_shape(spec)
    count = math.prod(-(-length // step) for length, step in zip(spec.shape, chunk, strict=True))
    is_large = math.prod(chunk) * spec.dtype.itemsize >= SMALL_CHUNK_BYTES
    return not spec.geometry.partial_axes and (is_large or count <= MOST_SMALL_CHUNKS)


def _regular_layout(spec: TensorSpec) -> TensorDistAttr:
    """Return a layout that cuts the same dims into blocks of one size, and scatters any terms."""
    dims = {axis: p.dim for axis, p in enumerate(spec.placements) if isinstance(p, Shard)}
    if spec.ndim:
        dims |= dict.fromkeys(spec.geometry.partial_axes, int(np.argmax(spec.shape)))

    def cut(dim: int) -> Shard:
        count = spec.geometry.count([axis for axis in dims if dims[axis] == dim])
        return Shard(dim, unit=-(-spec.shape[dim] // count))

    axes = range(spec.process_mesh.ndim)
    placements = [cut(dims[axis]) if axis in dims else Replicated() for axis in axes]
    return TensorDistAttr(spec.process_mesh, placements)


def _share(tensor: DistTensor, turn: int) -> tuple[TensorSpec, dict[int, jax.Array]]:
    """Start to copy the blocks that this host writes, by process id. Replicas take turns."""
    storage, spec = stored(tensor)
    replicas = collections.defaultdict(list)
    numbers = spec.geometry.block_numbers.tolist()
    for process, number in zip(spec.process_mesh.process_ids, numbers, strict=True):
        replicas[number].append(process)
    writers = {holders[(turn + number) % len(holders)] for number, holders in replicas.items()}
    share = {p: shard for p, shard in local_shards(storage, spec).items() if p in writers}
    for block in share.values():
        block.copy_to_host_async()
    return spec, share


def _on_host(spec: TensorSpec, share: dict[int, jax.Array]) -> HostBlocks:
    blocks = {process: np.asarray(block) for process, block in share.items()}
    held = [(box, np.asarray(blocks[p][at])) for p in blocks for box, at in boxes(spec, p)]
    return HostBlocks(spec.shape, spec.dtype, _chunk_shape(spec), held)


class HostBlocksHandler(ocp.type_handlers.NumpyHandler):
    """Stores `HostBlocks` as Orbax stores a NumPy array, which it restores in any sharding."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        return [ocp.future.CommitFutureAwaitingContractedSignals(_write_all(values, infos))]


async def _write_all(tensors: Sequence[HostBlocks], infos: Sequence[Any]) -> None:
    transaction = ts.Transaction(atomic=True)
    await asyncio.gather(*(_write(*pair, transaction) for pair in zip(tensors, infos, strict=True)))
    await transaction.commit_async()


async def _write(tensor: HostBlocks, info: Any, transaction: ts.Transaction) -> None:
    await info.await_path_creation()
    host = jax.process_index()
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=tensor.shape,
        local_shape=tensor.chunk_shape,
        dtype=tensor.dtype,
        process_index=host,
    )
    store = await ts.open(
        spec,
        open=True,
        create=host == 0,
        assume_metadata=host != 0,
        context=info.ts_context,
        transaction=transaction,
    )
    for box, array in tensor.boxes:
        await store[box].write(array, can_reference_source_data_indefinitely=True)
