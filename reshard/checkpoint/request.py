"""What a `load` asks of a checkpoint, checked in full before any device memory is taken."""

from __future__ import annotations

import collections
import contextlib
import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding, SingleDeviceSharding

from reshard.arrays import is_key
from reshard.checkpoint.leaves import as_stored, flattened, is_jax_array, is_number
from reshard.checkpoint.stored import StoredTensor
from reshard.devices import local_devices
from reshard.flat_tree import FlatTree
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import DType
from reshard.layout.rules import VALUE_SUFFIX, Rules
from reshard.layout.spec import TensorSpec
from reshard.leaves import Leaf, is_target, place_for
from reshard.storage.host import check_width
from reshard.storage.places import Place, spec_at
from reshard.tensor import DistTensor


class Wanted(NamedTuple):
    """A tensor that goes to a place. Its dtype is that of random keys, if it is to be some."""

    spec: TensorSpec
    place: Place
    dtype: Any


class Request(NamedTuple):
    """All by the names that the caller uses."""

    tensors: dict[str, StoredTensor]
    placed: dict[str, Wanted]
    plain: dict[str, Any]
    """The other leaves of `like`, each of which comes back as the kind of thing it is."""
    like: FlatTree | None


def checked_request(stored: Mapping[str, StoredTensor], targets: Any, like: Any) -> Request:
    if like is None:
        places = _places(stored, targets)
        tensors = {name: stored[name] for name in places}
        return Request(tensors, {n: _wanted(stored[n], p) for n, p in places.items()}, {}, None)
    flat = flattened(like)
    request, places = Request({}, {}, {}, flat), _places_of_like(flat, targets)
    for name, leaf in zip(flat.names, flat.arrays, strict=True):
        tensor, array = _find(stored, name), as_stored(leaf)
        goes_to_devices = name in places or is_jax_array(leaf)
        fits = is_number(leaf) or _dtypes_match(tensor.dtype, array.dtype, goes_to_devices)
        if tensor.shape != array.shape or not fits:
            raise ValueError(
                f"{tensor.name!r} is {tensor.dtype} of shape {tensor.shape} in the checkpoint, but "
                f"{array.dtype} of shape {array.shape} in `like`. Make that leaf match."
            )
        request.tensors[name] = tensor
        if name in places:
            keys = leaf if is_key(leaf.dtype) else None
            request.placed[name] = _wanted(tensor, places[name], keys)
        else:
            request.plain[name] = leaf
            if goes_to_devices:
                _check_exact_on_devices(tensor)
    return request


def device_dtype(dtype: DType) -> DType:
    """Return what `dtype` becomes on a device: without `jax_enable_x64`, 64 bits become 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _places(stored: Mapping[str, StoredTensor], targets: Any) -> dict[str, Place]:
    """Return the place of each tensor that `targets` asks for."""
    if isinstance(targets, Rules | TensorDistAttr | Sharding):
        for tensor in stored.values():
            tensor.check_readable()
        # The dtypes do not count here, and an OrderedDict keeps the order of the checkpoint.
        shapes = {name: jax.ShapeDtypeStruct(x.shape, np.int32) for name, x in stored.items()}
        flat = FlatTree(collections.OrderedDict(shapes), jax.ShapeDtypeStruct)
        return dict(zip(stored, filter(None, flat.places(targets)), strict=True))
    places = {}
    for keys, target in jax.tree.leaves_with_path(targets, is_target):
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        if isinstance(
            target, TensorDistAttr | Sharding | jax.ShapeDtypeStruct | DistTensor | jax.Array
        ):
            tensor = _find(stored, name)
            with _about(tensor.name):
                places[tensor.name] = place_for(target, Leaf(tensor.shape, tensor.dtype))
        else:
            raise TypeError(
                f"Got {target!r:.60} as the target of {name or 'every tensor'!r}. Give Rules, a "
                "TensorDistAttr(mesh, placements) or a NamedSharding, or a dict of those."
            )
    return {name: place for name, place in places.items() if place}


def _places_of_like(flat: FlatTree, targets: Any) -> dict[str, Place]:
    """Return the place of each leaf that has one, or is given one.

    Numbers take no target. Random keys take one if it suits them, and otherwise stay as they are.
    """
    arrays = FlatTree(flat.rebuilt(flat.arrays), jax.ShapeDtypeStruct)
    places = {
        name: leaf.place
        for name, leaf in zip(arrays.names, arrays.described, strict=True)
        if leaf.place and not isinstance(leaf.place.sharding, SingleDeviceSharding)
    }
    if targets is None:
        return places
    try:
        found = arrays.places(targets)
    except (TypeError, ValueError):
        without_keys = [0 if is_key(x.dtype) else x for x in arrays.arrays]
        arrays = FlatTree(arrays.rebuilt(without_keys), jax.ShapeDtypeStruct)
        found = arrays.places(targets)
    return places | {name: p for name, p in zip(arrays.names, found, strict=True) if p}


def _wanted(tensor: StoredTensor, place: Place, keys: Any = None) -> Wanted:
    tensor.check_readable()
    dtype = device_dtype(tensor.dtype) if keys is None else keys.dtype
    with _about(tensor.name):
        spec = spec_at(tensor.shape if keys is None else keys.shape, dtype, place)
    local_devices(place.layout.process_mesh)
    _check_exact_on_devices(tensor)
    return Wanted(spec, place, dtype)


def _dtypes_match(stored: DType, wanted: DType, goes_to_devices: bool) -> bool:
    if goes_to_devices and stored.kind in "iu":
        return device_dtype(stored) == device_dtype(wanted)
    return stored == wanted


def _check_exact_on_devices(tensor: StoredTensor) -> None:
    """Refuse a 64-bit tensor of which JAX would change a value.

    Every host reads all of such integers, not just its own blocks, so all give the same answer.
    """
    dtype = device_dtype(tensor.dtype)
    if dtype == tensor.dtype:
        return
    if dtype.kind not in "iu":
        with _about(tensor.name):
            check_width(tensor.dtype)
    limits = np.iinfo(dtype)
    for part in tensor.parts():
        for extreme in (int(part.min()), int(part.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"Cannot load {tensor.name!r}: its {tensor.dtype} value {extreme} does not fit "
                    f"in {dtype}, to which JAX narrows it. Turn on jax_enable_x64 to keep 64 bits."
                )


def _find(stored: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    """Return the tensor of that name. A Flax variable's `.value` may be on either side only."""
    spellings = name, name.removesuffix(VALUE_SUFFIX), name + VALUE_SUFFIX
    name = next((spelling for spelling in spellings if spelling in stored), name)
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
