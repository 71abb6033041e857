"""`load`: safetensors files to tensors in any layout."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reshard.checkpoint.leaves import flattened, is_key, is_number
from reshard.checkpoint.opening import open_checkpoint
from reshard.checkpoint.stored import StoredTensor
from reshard.devices import local_devices, storage_sharding
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.rules import Rules, layouts_by_rules
from reshard.layout.spec import TensorSpec, with_layout
from reshard.progress import progress_bar
from reshard.storage.host import HostArray, check_width
from reshard.tensor import DistTensor, wrap
from reshard.tree import FlatTree

_READERS = 4
_READ_AHEAD_BYTES = 1 << 30


def load(
    path: str | os.PathLike[str],
    targets: Any = None,
    *,
    like: Any = None,
    source: Rules | None = None,
) -> Any:
    """Return a checkpoint as a dict of DistTensors. Each host reads only its devices' blocks.

    Args:
        path: A `.safetensors` file, a Hugging Face index, or a folder with either or with
            per-rank files.
        targets: `Rules`, one layout for all, or a dict of layouts for just the tensors it names.
        like: Return this tree instead, with each leaf read from the tensor of its dotted path.
            A leaf comes back as the kind of thing it is and in its layout, unless `targets`,
            which is then as for `reshard`, gives another.
        source: How per-rank files are cut, if another tool wrote them.
    """
    if targets is None and like is None:
        raise TypeError(
            "load needs to know the layouts. Give targets, such as Rules, or like=tree."
        )
    stored = open_checkpoint(path, source).tensors
    if like is not None:
        return _load_like(stored, like, targets)
    return _load_all(stored, _layouts(stored, targets))


def _layouts(stored: Mapping[str, StoredTensor], targets: Any) -> dict[str, TensorDistAttr]:
    if isinstance(targets, Rules):
        return dict(zip(stored, layouts_by_rules(targets, stored.items()), strict=True))
    if isinstance(targets, TensorDistAttr):
        return dict.fromkeys(stored, targets)
    layouts = {}
    for keys, target in jax.tree.leaves_with_path(targets, lambda x: x is None):
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        if not isinstance(target, TensorDistAttr):
            raise TypeError(
                f"Got {target!r:.60} as the target of {name or 'every tensor'!r}. Give Rules, a "
                "TensorDistAttr(mesh, placements), or a dict of those layouts."
            )
        layouts[_find(stored, name).name] = target
    return layouts


def _load_like(stored: Mapping[str, StoredTensor], like: Any, targets: Any) -> Any:
    flat, leaves = flattened(like)
    named = dict(zip(flat.names, leaves, strict=True))
    for (name, leaf), array in zip(named.items(), flat.arrays, strict=True):
        tensor = _find(stored, name)
        if tensor.shape != array.shape or (tensor.dtype != array.dtype and not is_number(leaf)):
            raise ValueError(
                f"{name!r} is {tensor.dtype} of shape {tensor.shape} in the checkpoint, but "
                f"{array.dtype} of shape {array.shape} in `like`. Make that leaf match."
            )
    if targets is None:
        layouts = {
            n: x.dist_attr for n, x in named.items() if isinstance(x, DistTensor | TensorSpec)
        }
    else:
        # Numbers and random keys take no layout, so the targets need not cover them.
        pairs = zip(leaves, flat.arrays, strict=True)
        arrays = FlatTree(flat.rebuilt([0 if is_number(x) or is_key(x) else a for x, a in pairs]))
        layouts = dict(zip(arrays.names, arrays.layouts(targets), strict=True))
    loaded = _load_all(stored, layouts)
    return flat.rebuilt(
        [loaded[n] if n in loaded else _load_plain(stored[n], leaf) for n, leaf in named.items()]
    )


def _load_all(
    stored: Mapping[str, StoredTensor], layouts: Mapping[str, TensorDistAttr]
) -> dict[str, DistTensor]:
    """Check every tensor, then read a few ahead while the earlier ones go to their devices."""
    specs = {}
    for name, layout in layouts.items():
        stored[name].check_readable()
        with _about(name):
            specs[name] = with_layout(stored[name].spec, layout)
            check_width(specs[name].dtype)
        local_devices(layout.process_mesh)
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
                spec = specs[name := reading.pop(done)]
                # Copies that were only queued would all hold their host memory at once.
                loaded[name] = wrap(_storage(spec, done.result()).block_until_ready(), spec)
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


def _load_plain(tensor: StoredTensor, leaf: Any) -> Any:
    """Return a tensor as the same kind of thing as `leaf`, which is not a DistTensor."""
    if is_number(leaf):
        return tensor.read().item()
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return tensor.read() if isinstance(leaf, np.ndarray) else tensor.read()[()]
    with _about(tensor.name):
        check_width(tensor.dtype)
    # An array that was free to follow its operands to any device must stay so.
    if leaf.sharding is None or not getattr(leaf, "committed", True):
        array = jnp.asarray(tensor.read())
    else:
        array = jax.make_array_from_callback(tensor.shape, leaf.sharding, tensor.read, tensor.dtype)
    dtype: Any = leaf.dtype
    return jax.random.wrap_key_data(array, dtype=dtype) if is_key(leaf) else array


def _find(stored: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    if name not in stored:
        nearest = difflib.get_close_matches(name, stored, 3, cutoff=0)
        raise ValueError(
            f"The checkpoint has no tensor {name!r}; the nearest names are {nearest}. "
            "`reshard inspect` lists them all."
        )
    stored[name].check_readable()
    return stored[name]


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load {name!r}: {error}") from None
