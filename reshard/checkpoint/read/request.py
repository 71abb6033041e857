"""What a `load` asks of a checkpoint, checked in full before any device memory is taken."""

from __future__ import annotations

import collections
import difflib
import re
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from reshard.checkpoint.format.source import Source
from reshard.checkpoint.lazy.derived import DerivedTensor, transformed, with_floats_as
from reshard.checkpoint.leaves import (
    as_stored,
    can_be_read_as,
    flattened,
    is_jax_array,
    is_python_value,
    is_text,
)
from reshard.checkpoint.per_host import as_this_host_sees, own_leaves
from reshard.devices.arrays import is_key, is_single_device, is_weak
from reshard.devices.meshes import local_devices
from reshard.ir.graph import Graph
from reshard.layout import dtypes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import DType
from reshard.layout.rules import VALUE_SUFFIX, Rules
from reshard.layout.spec import TensorSpec
from reshard.storage.host import device_dtype, narrowed_dtype
from reshard.storage.locations import Location, spec_at
from reshard.tensor.dist_tensor import DistTensor, is_tensor
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf, about, is_target, location_for
from reshard.tensor.tied_leaves import first_appearances
from reshard.utils.units import counted

Readable: TypeAlias = Source | DerivedTensor
_TARGETS = (TensorDistAttr, Sharding, jax.ShapeDtypeStruct, DistTensor, jax.Array)


class Wanted(NamedTuple):
    """A tensor that goes to a location. Its dtype is that of random keys, if it is to be some."""

    spec: TensorSpec
    location: Location
    dtype: Any
    is_weak: bool


class Request(NamedTuple):
    """All by the names that the caller uses."""

    tensors: dict[str, Readable]
    placed: dict[str, Wanted]
    plain: dict[str, Any]
    """The other leaves of `like`, each of which comes back as the kind of thing it is."""
    like: FlatTree | None
    """The tree to return, unless that is a dict of the stored tensors."""
    sources: dict[str, Source]
    """What is read. Without a transform, there is one for each of `tensors`."""
    dtype: DType | None
    graph: Graph | None = None
    """The transform, with an input for each of `sources`."""
    own: Collection[str] = ()
    """The names whose values differ from host to host."""


def checked_request(
    stored: Mapping[str, Source],
    targets: Any,
    like: Any,
    dtype: Any = None,
    transform: Callable[[Any], Any] | None = None,
    partial: bool = False,
    per_host: str | None = None,
) -> Request:
    dtype = None if dtype is None else _float_dtype(dtype)
    if per_host is not None and (like is None or transform is not None):
        raise TypeError("per_host names a part of `like`. Give like=, and no transform.")
    if like is None and transform is None:
        locations = _locations(stored, targets)
        sources = {name: stored[name] for name in locations}
        tensors = {name: with_floats_as(tensor, dtype) for name, tensor in sources.items()}
        placed = {name: _wanted(tensors[name], location) for name, location in locations.items()}
        return Request(tensors, placed, {}, None, sources, dtype)

    traced = None if transform is None else transformed(stored, transform)
    flat = traced.result if traced and like is None else flattened(like)
    own = () if per_host is None else own_leaves(flat, per_host).keys()
    request = Request({}, {}, {}, flat, {}, dtype, traced.graph if traced else None, own)
    arrays: Mapping[str, Readable] = (
        traced.tensors if traced else as_this_host_sees(stored, per_host)
    )
    values: Mapping[str, Readable] = traced.tensors | traced.numbers if traced else arrays
    holder = "The transform's result" if traced else "The checkpoint"
    locations, used = _locations_of_like(flat, targets, own), set()
    firsts = first_appearances(map(id, flat.arrays))
    for number, name, leaf, first in zip(
        flat.numbers, flat.names, flat.arrays, firsts, strict=True
    ):
        offered = values if is_python_value(leaf) else arrays
        # Files of weights need not have a model's settings in text.
        if number in flat.outline.settings and is_text(leaf) and name not in offered:
            continue
        # The state of an NNX model has a tied variable only under its first name.
        is_tied = flat.ties and name.endswith(VALUE_SUFFIX) and not _spellings_in(offered, name)
        used.add(key := _key_in(offered, flat.names[first] if is_tied else name, holder))
        _add_leaf(request, name, leaf, offered[key], locations.get(name), holder)
    if like is not None and not partial:
        _check_nothing_is_skipped(like, flat, arrays.keys() - used, holder)
    for source in traced.sources if traced else ():
        request.sources[source.name] = source
        source.check_readable()
        if dtype is None or not _is_float(source.dtype):
            _check_exact_on_devices(source)
    return request


def _check_nothing_is_skipped(like: Any, flat: FlatTree, skipped: set[str], holder: str) -> None:
    """Refuse skipped tensors that belong to a part of the tree, as a model's further layers do.

    They lie under one of its top-level names, or under one that only has another number.
    """
    children = jax.tree.leaves_with_path(like, lambda node: node is not like or is_tensor(node))
    tops = {jax.tree_util.keystr(path, simple=True).partition(".")[0] for path, _ in children}

    def unnumbered(name: str) -> str | None:
        top, dot, rest = name.removesuffix(VALUE_SUFFIX).partition(".")
        return re.sub("[0-9]+", "#", top) + dot + rest if dot or top.isdigit() else None

    series = set(map(unnumbered, flat.names)) - {None} if skipped else set()
    if lost := sorted(n for n in skipped if n.partition(".")[0] in tops or unnumbered(n) in series):
        raise ValueError(
            f"{holder} has {counted(len(lost), 'tensor')} that `like` lacks, such as "
            f"{', '.join(map(repr, lost[:3]))}. Give a tree of the model that was saved, or skip "
            "them with partial=True."
        )


def _add_leaf(
    request: Request, name: str, leaf: Any, found: Readable, location: Location | None, holder: str
) -> None:
    """Add a leaf of the tree to return, after checking that the tensor `found` for it fits."""
    if isinstance(found, Source):
        found.check_readable()
        request.sources[name] = found
    array, goes_to_devices = as_stored(leaf), location is not None or is_jax_array(leaf)
    if is_python_value(leaf):
        tensor, fits = found, can_be_read_as(leaf, found.shape, found.dtype)
    else:
        # A weak float stands for a Python number, which may have been stored with 64 bits.
        is_narrowed = is_weak(leaf) and device_dtype(found.dtype) == array.dtype
        dtype = array.dtype if is_narrowed and request.dtype is None else request.dtype
        is_cast = dtype is not None and _is_float(found.dtype) and _is_float(array.dtype)
        tensor = with_floats_as(found, dtype)
        fits = is_cast or _dtypes_match(found.dtype, array.dtype, goes_to_devices)
        fits = fits and found.shape == array.shape
    if not fits:
        wanted = type(leaf).__name__ if is_text(leaf) else f"{array.dtype} of shape {array.shape}"
        raise ValueError(
            f"{found.name!r} is {found.dtype} of shape {found.shape} in {holder.lower()}, but "
            f"{wanted} in `like`. Make that leaf match."
        )
    request.tensors[name] = tensor
    if location is not None:
        request.placed[name] = _wanted(tensor, location, leaf)
    else:
        request.plain[name] = leaf
        if goes_to_devices:
            _check_exact_on_devices(tensor)


def _float_dtype(given: Any) -> DType:
    dtype = dtypes.as_dtype(given)
    if not _is_float(dtype):
        raise ValueError(
            f"Got dtype={dtype}, but it casts floats to floats only, such as 'bfloat16'. For any "
            "other cast, give a transform."
        )
    if device_dtype(dtype) != dtype:
        raise ValueError(f"Got dtype={dtype}, which JAX has only with jax_enable_x64. Turn it on.")
    return dtype


def _is_float(dtype: DType) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.floating))


def _locations(stored: Mapping[str, Source], targets: Any) -> dict[str, Location]:
    """Return the location of each tensor that `targets` asks for."""
    if isinstance(targets, Rules | TensorDistAttr | Sharding):
        for tensor in stored.values():
            tensor.check_readable()
        # The dtypes do not count here, and an OrderedDict keeps the order of the checkpoint.
        shapes = {name: jax.ShapeDtypeStruct(x.shape, np.int32) for name, x in stored.items()}
        flat = FlatTree(collections.OrderedDict(shapes), jax.ShapeDtypeStruct)
        return dict(zip(stored, filter(None, flat.locations(targets)), strict=True))
    locations = {}
    for keys, target in jax.tree.leaves_with_path(targets, is_target):
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        if not isinstance(target, _TARGETS):
            raise TypeError(
                f"Got {target!r:.60} as the target of {name or 'every tensor'!r}. Give Rules, a "
                "TensorDistAttr(mesh, placements) or a NamedSharding, or a dict of those."
            )
        tensor = stored[name := _key_in(stored, name, "The checkpoint")]
        tensor.check_readable()
        locations[name] = about(name, location_for, target, Leaf(tensor.shape, tensor.dtype))
    return {name: location for name, location in locations.items() if location}


def _locations_of_like(
    flat: FlatTree, targets: Any, own: Container[str] = ()
) -> dict[str, Location]:
    """Return the location of each leaf that has one, or is given one.

    Numbers, strings and a host's own leaves take no target. Random keys take one if it suits them,
    and otherwise stay as they are.
    """
    leaves = zip(flat.names, flat.arrays, strict=True)
    shared = [0 if is_text(leaf) or name in own else leaf for name, leaf in leaves]
    arrays = FlatTree(flat.rebuilt(shared), jax.ShapeDtypeStruct)
    locations = {
        name: leaf.location
        for name, leaf in zip(arrays.names, arrays.described, strict=True)
        if leaf.location and not is_single_device(leaf.location.sharding)
    }
    if targets is None:
        return locations
    try:
        found = arrays.locations(targets)
    except (TypeError, ValueError):
        without_keys = [0 if is_key(x.dtype) else x for x in arrays.arrays]
        arrays = FlatTree(arrays.rebuilt(without_keys), jax.ShapeDtypeStruct)
        found = arrays.locations(targets)
    return locations | {name: p for name, p in zip(arrays.names, found, strict=True) if p}


def _wanted(tensor: Readable, location: Location, leaf: Any = None) -> Wanted:
    shape, dtype = tensor.shape, device_dtype(tensor.dtype)
    if leaf is not None and is_key(leaf.dtype):
        shape, dtype = leaf.shape, leaf.dtype
    spec = about(tensor.name, spec_at, shape, dtype, location)
    local_devices(location.layout.process_mesh)
    _check_exact_on_devices(tensor)
    return Wanted(spec, location, dtype, is_weak(leaf) and dtype == leaf.dtype)


def _dtypes_match(stored: DType, wanted: DType, goes_to_devices: bool) -> bool:
    if goes_to_devices and stored.kind in "iu":
        return device_dtype(stored) == device_dtype(wanted)
    return stored == wanted


def _check_exact_on_devices(tensor: Readable) -> None:
    """Refuse a 64-bit tensor of which JAX would change a value.

    Every host reads all of such integers, not just its own blocks, so all give the same answer.
    """
    dtype = device_dtype(tensor.dtype)
    if dtype == tensor.dtype or isinstance(tensor, DerivedTensor):
        return
    if dtypes.is_inexact(dtype):
        raise ValueError(
            f"Cannot load {tensor.name!r}: JAX would narrow {tensor.dtype} to {dtype}. Turn on "
            "jax_enable_x64 to keep 64 bits, or cast floats with dtype='float32'."
        )
    for part in tensor.parts():
        about(tensor.name, narrowed_dtype, part)


def _key_in(tensors: Collection[str], name: str, holder: str) -> str:
    """Return the name under which `holder` has a tensor."""
    if spellings := _spellings_in(tensors, name):
        return spellings[0]
    nearest = difflib.get_close_matches(name, tensors, 3, cutoff=0)
    raise ValueError(
        f"{holder} has no tensor {name!r}; the nearest names are {nearest}. "
        "`reshard inspect` lists the stored ones."
    )


def _spellings_in(names: Container[str], name: str) -> list[str]:
    """Return a name as `names` has it. A Flax variable's `.value` may be on either side only."""
    return [n for n in (name, name.removesuffix(VALUE_SUFFIX), name + VALUE_SUFFIX) if n in names]
