"""Orbax checkpoints that hold a tensor's raw storage, as `StandardSave` of release 0.1 wrote them.

Storage may be padded, permuted or a stack of terms, so it opens only in the layout that it was
saved in. It lies one level below the tensor's path, under one of two keys:

- `arranged_as_` and a checksum of its order, which proves a layout right or wrong.
- `0`. Beside keys of the first kind, that means that the elements are in the value's order. In a
  checkpoint without any, it may stand for any order.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import orbax.checkpoint as ocp

from reshard.checkpoint.format.source import Source
from reshard.checkpoint.leaves import flattened
from reshard.devices.meshes import local_devices, storage_sharding
from reshard.layout.spec import Box, TensorSpec
from reshard.storage.host import HostArray, empty_arrays
from reshard.tensor.dist_tensor import DistTensor, spec_of

_ARRANGED = "arranged_as_"
_KEY = re.compile(rf"(.+)\.(0|{_ARRANGED}[0-9a-f]{{12}})", re.DOTALL)
_WAY_OUT = (
    "Restore it with the very layouts and meshes that it was saved from, and reshard it then."
)


@attrs.frozen
class RawStorage(Source):
    """A tensor in the layout of `spec`, whose blocks are the shards of a stored array."""

    storage: Source

    def blocks(self, target: TensorSpec, processes: Iterable[int]) -> dict[int, HostArray]:
        if target != self.spec:
            raise self._other_layout_error()
        shape, devices = self.storage.shape, local_devices(target.process_mesh)
        places = storage_sharding(target).devices_indices_map(shape)
        wanted = {process: places[devices[process]] for process in processes}
        shards = empty_arrays(target.geometry.shard_shape, target.dtype, len(wanted))
        self.storage.read_into([*zip(wanted.values(), shards, strict=True)])
        return dict(zip(wanted, shards, strict=True))

    def read_into(self, requests: Sequence[tuple[Box, HostArray]]) -> None:
        raise self._other_layout_error()

    def parts(self) -> Iterator[HostArray]:
        return self.storage.parts()

    def _other_layout_error(self) -> ValueError:
        return ValueError(f"The checkpoint has the raw storage of {self.name!r}. {_WAY_OUT}")


def with_raw_storage_as_tensors(
    arrays: Mapping[str, Source], like: Any, same_layouts: bool, metadata: Callable[[], Any]
) -> dict[str, Source]:
    """Return a checkpoint's arrays, with each that is the storage of a leaf under that leaf's name.

    Args:
        same_layouts: The caller's word that `like` has the layouts that were saved.
        metadata: Gives Orbax's metadata of the tree.
    """
    flat, found = flattened(like), dict(arrays)
    keys = {match[1]: match[2] for match in map(_KEY.fullmatch, arrays) if match}
    specs = {
        name: spec_of(leaf) if isinstance(leaf, DistTensor) else leaf
        for name, leaf in zip(flat.names, flat.arrays, strict=True)
        if name in keys and name not in arrays and isinstance(leaf, DistTensor | TensorSpec)
    }
    records_order = any(key.startswith(_ARRANGED) for key in keys.values())
    saved = ocp.tree.to_flat_dict(metadata().tree, sep=".") if specs else {}
    for name, spec in specs.items():
        storage, key = found.pop(f"{name}.{keys[name]}"), keys[name]
        fits = storage.shape == spec.geometry.storage_shape
        if records_order:
            fits = fits and key == _key_of(spec)
        else:
            fits = fits and _is_cut_as(saved[storage.name].sharding, spec)
        if not fits:
            raise ValueError(
                f"The checkpoint has the raw storage of {name!r}, and it is not that of shape "
                f"{spec.shape} in the layout {spec.dist_attr}, which `like` has. {_WAY_OUT}"
            )
        if not records_order and not same_layouts:
            raise ValueError(
                f"The checkpoint has the raw storage of {name!r}, and does not say in which order. "
                "Make sure that `like` has the very layouts that it was saved from, with any "
                "split, sections or Partial, and give same_layouts=True."
            )
        found[name] = RawStorage(
            name, TensorSpec(spec.shape, storage.dtype, spec.dist_attr), storage
        )
    return found


def _is_cut_as(sharding: Any, spec: TensorSpec) -> bool:
    """Whether storage was cut into as many pieces as that of `spec` is, as far as that is known."""
    if not isinstance(sharding, ocp.metadata.NamedShardingMetadata):
        return True
    sizes = dict(zip(sharding.axis_names, sharding.shape, strict=True))
    axes = [
        (names,) if isinstance(names, str) else names or () for names in sharding.partition_spec
    ]
    counts = [math.prod(sizes[name] for name in names) for names in axes]
    geometry = spec.geometry
    wanted = [geometry.count([axis]) for axis in geometry.partial_axes]
    wanted += [cut.count for cut in geometry.cuts]
    return counts + [1] * (len(wanted) - len(counts)) == wanted


def _key_of(spec: TensorSpec) -> str:
    """Return the key of storage in a layout. The checksum must stay as it was when it was saved."""
    geometry, parts = spec.geometry, list[object]()
    for dim, cut in enumerate(geometry.cuts):
        runs = []  # Where each run of indices starts in the storage, and in the value.
        for number, piece in enumerate(cut.pieces):
            starts = number * cut.block + np.cumsum([0, *map(len, piece)])
            runs += [(int(at), run.start) for at, run in zip(starts, piece, strict=False) if run]
        if any(stored != true for stored, true in runs):
            parts.append((dim, runs))
    if geometry.reduce_type:
        parts.append((geometry.reduce_type.value, geometry.storage_shape))
    return _ARRANGED + hashlib.sha256(repr(parts).encode()).hexdigest()[:12] if parts else "0"
