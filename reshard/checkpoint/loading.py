"""`load`: safetensors files to tensors in any layout."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reshard.arrays import is_key
from reshard.checkpoint.comparing import check_same_load
from reshard.checkpoint.hosts import loading_hosts
from reshard.checkpoint.leaves import committed_sharding, is_jax_array, is_number
from reshard.checkpoint.opening import open_checkpoint
from reshard.checkpoint.overwrites import Watch, retried
from reshard.checkpoint.request import Request, Tensor, Wanted, checked_request
from reshard.devices import local_devices, storage_sharding
from reshard.layout.paths import local_path
from reshard.layout.rules import Rules
from reshard.layout.spec import Box, TensorSpec
from reshard.progress import progress_bar
from reshard.storage.host import HostArray, device_dtype
from reshard.tensor import handed

_READERS = 4
_READ_AHEAD_BYTES = 1 << 30


def load(
    path: str | os.PathLike[str],
    targets: Any = None,
    *,
    like: Any = None,
    source: Rules | None = None,
    dtype: Any = None,
    transform: Callable[[dict[str, jax.Array]], Any] | None = None,
) -> Any:
    """Return a checkpoint as a dict of DistTensors. Each host reads only its devices' blocks.

    If a save replaces the checkpoint meanwhile, the load starts again. With several hosts, all
    that have a device in the layouts must call it, and an error on one is raised on all.

    Args:
        path: A `.safetensors` file, a Hugging Face index, or a folder with either or with
            per-rank files.
        targets: `Rules`, one layout for all, or a dict of layouts for just the tensors it names.
            A JAX sharding in place of a layout gives a `jax.Array`.
        like: Return this tree instead, with each leaf read from the tensor of its dotted path.
            A leaf comes back as the kind of thing it is and in its layout, unless `targets`,
            which is then as for `reshard`, gives another.
        source: How per-rank files are cut, if another tool wrote them.
        dtype: Cast every array of floats to this type, after `transform` if there is one.
        transform: JAX code that takes the tensors as a dict by name, and returns the tree to load.
            `targets`, which is then as for `reshard`, or `like` describes that tree. It runs block
            by block, and only what the blocks depend on is read.
    """
    if targets is None and like is None:
        raise TypeError(
            "load needs to know the layouts. Give targets, such as Rules, or like=tree."
        )
    hosts = loading_hosts(targets, like)
    hosts.check_agree([("the call", "load")])

    def prepare() -> tuple[Watch, Request]:
        watch = Watch(local_path(path))
        stored = open_checkpoint(path, source).tensors
        return watch, checked_request(stored, targets, like, dtype, transform)

    def attempt() -> Any:
        watch, request = hosts.each(prepare)
        if hosts.are_several:
            # A host that opened an earlier save than the others finds it replaced by now.
            hosts.each(watch.check)
            check_same_load(hosts, watch.path, request)
        return hosts.each(_read, request)

    return retried(attempt, path)


def _read(request: Request) -> Any:
    loaded = _read_tensors(request.tensors, request.placed)
    if request.like is None:
        return loaded
    loaded |= {name: _read_plain(request.tensors[name], x) for name, x in request.plain.items()}
    return request.like.rebuilt([loaded[name] for name in request.like.names])


def _read_tensors(stored: Mapping[str, Tensor], wanted: Mapping[str, Wanted]) -> dict[str, Any]:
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
                processes = local_devices(spec.process_mesh)
                reading[pool.submit(stored[name].blocks, spec, processes)] = name
            for done in wait(reading, return_when=FIRST_COMPLETED).done:
                spec, place, dtype = wanted[name := reading.pop(done)]
                # Copies that were only queued would all hold their host memory at once.
                storage = _storage(spec, done.result())
                loaded[name] = handed(storage, spec, dtype, place).block_until_ready()
                bar.update(sizes[name])
    return {name: loaded[name] for name in specs}


def _storage(spec: TensorSpec, blocks: Mapping[int, HostArray]) -> jax.Array:
    """Return blocks by process id as storage, in one transfer for all devices."""
    sharding, shape = storage_sharding(spec), spec.geometry.storage_shape
    places = sharding.addressable_devices_indices_map(shape)
    shards = {
        tuple(s.start or 0 for s in places[device] or ()): blocks[process].reshape(
            spec.geometry.shard_shape
        )
        for process, device in local_devices(spec.process_mesh).items()
    }
    return jax.make_array_from_callback(
        shape, sharding, lambda place: shards[tuple(s.start or 0 for s in place or ())], spec.dtype
    )


def _read_plain(tensor: Tensor, leaf: Any) -> Any:
    """Return a tensor as the same kind of thing as `leaf`, which is not a DistTensor."""
    if is_number(leaf):
        return tensor.read().item()
    if not is_jax_array(leaf):
        return tensor.read() if isinstance(leaf, np.ndarray) else tensor.read()[()]
    dtype = device_dtype(tensor.dtype)

    def read(box: Box | None = None) -> HostArray:
        return tensor.read(box).astype(dtype, copy=False)

    array: jax.Array
    if sharding := committed_sharding(leaf):
        array = jax.make_array_from_callback(tensor.shape, sharding, read, dtype)
    else:
        array = jnp.asarray(read())
    return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf.dtype) else array
