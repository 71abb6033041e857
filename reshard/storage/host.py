"""Storage from NumPy values and back, one block at a time."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from reshard.collectives.reductions import PROD, SUM, identity
from reshard.devices.arrays import storage_from_shards
from reshard.devices.meshes import local_devices
from reshard.layout import dtypes
from reshard.layout.dtypes import DType
from reshard.layout.mesh import position_of
from reshard.layout.spec import Box, TensorSpec, boxes

HostArray: TypeAlias = NDArray[Any]
LARGE_BYTES = 1 << 20
_ALIGNMENT, _SKEW = 64, 8


def device_dtype(dtype: DType) -> DType:
    """Return what `dtype` becomes on a device: without `jax_enable_x64`, 64 bits become 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def narrowed_dtype(value: HostArray) -> DType:
    """Return the dtype that JAX gives `value`, unless an element would overflow in it."""
    dtype = device_dtype(dtypes.as_dtype(value.dtype))
    if dtype.itemsize == value.dtype.itemsize or not value.size:
        return dtype
    parts = [value.real, value.imag] if dtype.kind == "c" else [value]
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    for part in parts:
        finite = np.isfinite(part)
        for extreme in (part.min(initial=0, where=finite), part.max(initial=0, where=finite)):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"The {value.dtype} value {extreme} would overflow in {dtype}, to which JAX "
                    "narrows it. Turn on jax_enable_x64 to keep 64 bits."
                )
    return dtype


def check_width(dtype: DType) -> None:
    """Refuse a dtype that JAX would narrow silently."""
    narrow = device_dtype(dtype)
    if narrow != dtype:
        raise ValueError(
            f"JAX would narrow {dtype} to {narrow}. Turn on jax_enable_x64 to keep 64 bits, "
            f"or convert the data to {narrow} first."
        )


def empty_arrays(
    shape: tuple[int, ...], dtype: DType, count: int, is_adopted: bool = False
) -> list[HostArray]:
    """Return arrays to fill and then put on devices.

    Args:
        is_adopted: Align them so that a CPU device uses this very memory. That saves a copy, but
            the device does not own such a buffer, so a step could not reuse it as a donation.
    """
    if is_adopted and count > 1:  # Cut from one allocation, any of them would keep all alive.
        return [empty_arrays(shape, dtype, 1, is_adopted)[0] for _ in range(count)]
    nbytes = math.prod(shape) * dtype.itemsize
    step = nbytes + -nbytes % _ALIGNMENT
    size = count * step + _ALIGNMENT
    if sys.platform == "linux" and size > LARGE_BYTES and not is_adopted:
        # Faulting pages in one by one would be most of the cost of a load.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        memory = np.frombuffer(pages, np.uint8)
    else:
        memory = np.empty(size, np.uint8)
    first = ((0 if is_adopted else _SKEW) - memory.ctypes.data) % _ALIGNMENT
    return [np.ndarray(shape, dtype, memory, first + n * step) for n in range(count)]


def blank_blocks(
    spec: TensorSpec, processes: Sequence[int], is_adopted: bool
) -> dict[int, HostArray]:
    """Return a block to fill for each process, with zeros in its padding."""
    blocks = empty_arrays(spec.block_shape, spec.dtype, len(processes), is_adopted)
    for process, block in zip(processes, blocks, strict=True):
        for dim, length in enumerate(spec.local_shape(process)):
            block[(slice(None),) * dim + (slice(length, None),)] = 0
    return dict(zip(processes, blocks, strict=True))


def padded_blocks(
    spec: TensorSpec,
    processes: Iterable[int],
    fill: Callable[[dict[int, HostArray]], None],
    is_adopted: bool = False,
) -> dict[int, HostArray]:
    """Return those processes' blocks of a value. Equal blocks share an array.

    Args:
        fill: Writes the value into the blocks that it gets, by process id. It does not get the
            further terms of a sum or a product, which hold the identity.
    """
    terms, reduce_type = spec.geometry.term_numbers, spec.geometry.reduce_type or SUM
    keys = {}
    for process in processes:
        is_value = not terms[position_of(spec.process_mesh, process)] or reduce_type not in (
            SUM,
            PROD,
        )
        keys[process] = spec.ranges(process), is_value
    holders = {key: process for process, key in keys.items()}
    blocks = blank_blocks(spec, [*holders.values()], is_adopted)
    fill({process: blocks[process] for (_, is_value), process in holders.items() if is_value})
    for (_, is_value), process in holders.items():
        if not is_value:
            unpadded = tuple(map(slice, spec.local_shape(process)))
            blocks[process][unpadded] = identity(reduce_type, spec.dtype)
    return {process: blocks[holders[key]] for process, key in keys.items()}


def storage_from_reader(spec: TensorSpec, read: Callable[[Box], HostArray]) -> Array:
    """Return storage for the value that `read` gives boxes of. Only local boxes are asked for."""

    def fill(blocks: dict[int, HostArray]) -> None:
        for process, block in blocks.items():
            for whole, local in boxes(spec, process):
                block[local] = read(whole)

    blocks = padded_blocks(spec, local_devices(spec.process_mesh), fill, is_adopted=True)
    return storage_from_shards(spec, lambda p: blocks[p].reshape(spec.geometry.shard_shape))


def local_shards(storage: Array, spec: TensorSpec) -> dict[int, Array]:
    """Return the shards of storage that lie on this host, by process id."""
    shards = {shard.device: shard.data for shard in storage.addressable_shards}
    return {process: shards[device] for process, device in local_devices(spec.process_mesh).items()}


def value_of(storage: Array, spec: TensorSpec) -> HostArray:
    """Return the whole value of storage that has no Partial and every block in this process."""
    value, shards = np.empty(spec.shape, spec.dtype), local_shards(storage, spec)
    for process in {spec.ranges(process): process for process in shards}.values():
        block = np.asarray(shards[process])
        for whole, local in boxes(spec, process):
            value[whole] = block[local]
    return value
