"""Carrying out a `Request`: each tensor from its source to its devices, or to a plain value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from reshard.checkpoint.leaves import (
    as_python_value,
    committed_sharding,
    is_jax_array,
    is_python_value,
)
from reshard.checkpoint.read.request import Readable, Request, Wanted
from reshard.devices.arrays import is_key, typed_as
from reshard.devices.compile_only import check_can_run
from reshard.devices.meshes import local_devices, storage_sharding
from reshard.devices.programs import outside_set_mesh
from reshard.layout.spec import Box, TensorSpec
from reshard.storage.host import HostArray, device_dtype, empty_arrays
from reshard.tensor.dist_tensor import handed
from reshard.utils import compat
from reshard.utils.progress import progress_bar

_READERS = 4
_READ_AHEAD_BYTES = 1 << 30


@outside_set_mesh
@jax.transfer_guard("allow")
def read(request: Request) -> Any:
    if request.placed:
        check_can_run()
    loaded = _read_tensors(request.tensors, request.placed)
    if request.like is None:
        return loaded
    loaded |= {name: _read_plain(request.tensors[name], x) for name, x in request.plain.items()}
    leaves = zip(request.like.names, request.like.arrays, strict=True)
    return request.like.rebuilt([loaded.get(name, leaf) for name, leaf in leaves])


def _read_tensors(sources: Mapping[str, Readable], wanted: Mapping[str, Wanted]) -> dict[str, Any]:
    """Read a few tensors ahead while the earlier ones go to their devices."""
    specs = {name: one.spec for name, one in wanted.items()}
    sizes = {name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in specs.items()}
    # The largest go first, so that no reader is left working alone at the end.
    waiting = sorted(specs, key=sizes.__getitem__)
    reading: dict[Future[dict[int, HostArray]], str] = {}
    loaded = {}

    def has_room() -> bool:
        ahead = sum(sizes[name] for name in reading.values())
        return len(reading) < 2 * _READERS and ahead < _READ_AHEAD_BYTES

    with ThreadPoolExecutor(_READERS) as pool, progress_bar(sum(sizes.values()), "load") as bar:
        while waiting or reading:
            while waiting and has_room():
                spec = specs[name := waiting.pop()]
                blocks = jax.transfer_guard("allow")(sources[name].blocks)
                reading[pool.submit(blocks, spec, local_devices(spec.process_mesh))] = name
            for done in wait(reading, return_when=FIRST_COMPLETED).done:
                spec, location, dtype, is_weak = wanted[name := reading.pop(done)]
                storage = _storage(spec, done.result())
                storage = compat.weakly_typed(storage) if is_weak else storage
                # Copies that were only queued would all hold their host memory at once.
                loaded[name] = handed(storage, spec, dtype, location).block_until_ready()
                bar.update(sizes[name])
    return {name: loaded[name] for name in specs}


def _storage(spec: TensorSpec, blocks: Mapping[int, HostArray]) -> jax.Array:
    """Return blocks by process id as storage, in one transfer for all devices."""
    sharding, shape = storage_sharding(spec), spec.geometry.storage_shape
    locations = sharding.addressable_devices_indices_map(shape)
    shards = {
        tuple(s.start or 0 for s in locations[device] or ()): blocks[process].reshape(
            spec.geometry.shard_shape
        )
        for process, device in local_devices(spec.process_mesh).items()
    }
    return jax.make_array_from_callback(
        shape,
        sharding,
        lambda location: shards[tuple(s.start or 0 for s in location or ())],
        spec.dtype,
    )


def _read_plain(tensor: Readable, leaf: Any) -> Any:
    """Return a tensor as the same kind of thing as `leaf`, which is not a DistTensor."""
    if is_python_value(leaf):
        return as_python_value(tensor.name, tensor.read(), leaf)
    if not is_jax_array(leaf):
        return tensor.read() if isinstance(leaf, np.ndarray) else tensor.read()[()]
    dtype = device_dtype(tensor.dtype)

    def block(box: Box | None = None) -> HostArray:
        value = tensor.read(box)
        (copy,) = empty_arrays(value.shape, dtype, 1)
        copy[...] = value
        return copy

    array: jax.Array
    if sharding := committed_sharding(leaf):
        array = jax.make_array_from_callback(tensor.shape, sharding, block, dtype)
    else:
        array = jax.device_put(block())
    if is_key(leaf.dtype):
        return jax.random.wrap_key_data(array, dtype=leaf.dtype)
    return typed_as(leaf, array) if dtype == leaf.dtype else array
