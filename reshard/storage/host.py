"""Storage from NumPy values and back, one block at a time."""

from __future__ import annotations

from collections.abc import Callable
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
_ALIGNMENT = 64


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


def blank_shard(spec: TensorSpec, process: int) -> HostArray:
    """Return a block to fill, with zeros in its padding, aligned so that CPU devices adopt it."""
    memory = np.empty(spec.block_bytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    block = memory[start : start + spec.block_bytes].view(spec.dtype).reshape(spec.block_shape)
    for dim, length in enumerate(spec.local_shape(process)):
        block[(slice(None),) * dim + (slice(length, None),)] = 0
    return block


def storage_from_reader(spec: TensorSpec, read: Callable[[Box], HostArray]) -> Array:
    """Return storage for the value that `read` gives boxes of. Only local boxes are asked for."""
    blocks: dict[int, HostArray] = {}

    def shard_of(process: int) -> HostArray:
        position = position_of(spec.process_mesh, process)
        number = int(spec.geometry.block_numbers[position])
        if number not in blocks:
            is_value = not spec.geometry.term_numbers[
                position
            ] or spec.geometry.reduce_type not in (SUM, PROD)
            block = blocks[number] = blank_shard(spec, process)
            for whole, local in boxes(spec, process):
                block[local] = (
                    read(whole)
                    if is_value
                    else identity(spec.geometry.reduce_type or SUM, spec.dtype)
                )
        return blocks[number].reshape(spec.geometry.shard_shape)

    return storage_from_shards(spec, shard_of)


def value_of(storage: Array, spec: TensorSpec) -> HostArray:
    """Return the whole value of storage that has no Partial and every block in this process."""
    value = np.empty(spec.shape, spec.dtype)
    shards = {shard.device: shard.data for shard in storage.addressable_shards}
    holders = {
        int(spec.geometry.block_numbers[position_of(spec.process_mesh, process)]): (process, device)
        for process, device in local_devices(spec.process_mesh).items()
    }
    for process, device in holders.values():
        block = np.asarray(shards[device])
        for whole, local in boxes(spec, process):
            value[whole] = block[local]
    return value
