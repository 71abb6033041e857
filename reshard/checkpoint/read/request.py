"""What a `load` asks of a checkpoint, checked in full before any device memory is taken."""

from __future__ import annotations

import collections
import contextlib
import difflib
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from reshard.checkpoint.format.source import Source
from reshard.checkpoint.lazy.derived import DerivedTensor, Transformed, transformed, with_floats_as
from reshard.checkpoint.leaves import (
    as_stored,
    can_be_read_as,
    flattened,
    is_jax_array,
    is_python_value,
    is_text,
    is_weak,
)
from reshard.checkpoint.per_host import as_this_host_sees, own_leaves
from reshard.devices.arrays import is_key, is_single_device
from reshard.devices.meshes import local_devices
from reshard.ir.graph import Graph
from reshard.layout import dtypes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import DType
from reshard.layout.rules import VALUE_SUFFIX, Rules
from reshard.layout.spec import TensorSpec
from reshard.storage.host import device_dtype
from reshard.storage.locations import Location, spec_at
from reshard.tensor.dist_tensor import DistTensor, is_tensor
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf, is_target, location_for
from reshard.tensor.tied_leaves import first_appearances
from reshard.utils.units import counted

Readable: TypeAlias = Source | DerivedTensor


class Wanted(NamedTuple):
    """A tensor that goes to a place. Its dtype is that of random keys, if it is to be some."""

    spec: TensorSpec
    place: Location
    dtype: Any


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
    if transform is not None:
        traced = transformed(stored, transform)
        return _request_of_transform(traced, targets, like, dtype, partial)
    if like is None:
        places = _places(stored, targets)
        sources = {name: stored[name] for name in places}
        tensors = {name: with_floats_as(tensor, dtype) for name, tensor in sources.items()}
        placed = {name: _wanted(tensors[name], place) for name, place in places.items()}
        return Request(tensors, placed, {}, None, sources, dtype)
    flat = flattened(like)
    own = () if per_host is None else own_leaves(flat, per_host).keys()
    stored, places = as_this_host_sees(stored, per_host), _places_of_like(flat, targets, own)
    request, used = Request({}, {}, {}, flat, {}, dtype, own=own), set()
    firsts = first_appearances(map(id, flat.arrays))
    for number, name, leaf, first in zip(
        flat.numbers, flat.names, flat.arrays, firsts, strict=True
    ):
        if _is_absent_setting(flat, number, stored):
            continue
        # The state of an NNX model has a tied variable only under its first name.
        is_tied = (
            flat.ties and name.endswith(VALUE_SUFFIX) and _spelled_as_in(stored, name) not in stored
        )
        stored_name = _spelled_as_in(stored, flat.names[first] if is_tied else name)
        used.add(stored_name)
        request.sources[name] = _find(stored, stored_name)
        _add_leaf(request, name, leaf, request.sources[name], places.get(name))
    if not partial:
        _check_nothing_is_skipped(like, flat, stored.keys() - used, "The checkpoint")
    return request


def _request_of_transform(
    traced: Transformed, targets: Any, like: Any, dtype: DType | None, partial: bool
) -> Request:
    flat = traced.result if like is None else flattened(like)
    places = _places_of_like(flat, targets)
    sources = {tensor.name: tensor for tensor in traced.sources}
    request = Request({}, {}, {}, flat, sources, dtype, traced.graph)
    for number, name, leaf in zip(flat.numbers, flat.names, flat.arrays, strict=True):
        results = traced.tensors | traced.numbers if is_python_value(leaf) else traced.tensors
        if not _is_absent_setting(flat, number, results):
            _add_leaf(request, name, leaf, _find_result(results, name), places.get(name))
    if like is not None and not partial:
        skipped = traced.tensors.keys() - {tensor.name for tensor in request.tensors.values()}
        _check_nothing_is_skipped(like, flat, skipped, "The transform's result")
    for source in traced.sources:
        if source.unreadable_type:
            raise ValueError(
                f"The transform uses {source.name!r}, which is {source.unreadable_type}, a valid "
                "type that reshard cannot read. Leave it out, or have it written in a wider type."
            )
        if dtype is None or not _is_float(source.dtype):
            _check_exact_on_devices(source)
    return request


def _is_absent_setting(flat: FlatTree, number: int, names: Container[str]) -> bool:
    """Whether a leaf is a model's setting in text that files of weights need not have."""
    is_setting = number in flat.outline.settings and is_text(flat.leaves[number])
    return is_setting and flat.outline.names[number] not in names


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
    request: Request, name: str, leaf: Any, found: Readable, place: Location | None
) -> None:
    """Add a leaf of the tree to return, after checking that the tensor `found` for it fits."""
    array, goes_to_devices = as_stored(leaf), place is not None or is_jax_array(leaf)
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
        where = "the checkpoint" if request.graph is None else "the transform's result"
        raise ValueError(
            f"{found.name!r} is {found.dtype} of shape {found.shape} in {where}, but "
            f"{wanted} in `like`. Make that leaf match."
        )
    request.tensors[name] = tensor
    if place is not None:
        request.placed[name] = _wanted(tensor, place, leaf if is_key(leaf.dtype) else None)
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


def _places(stored: Mapping[str, Source], targets: Any) -> dict[str, Location]:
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
                places[tensor.name] = location_for(target, Leaf(tensor.shape, tensor.dtype))
        else:
            raise TypeError(
                f"Got {target!r:.60} as the target of {name or 'every tensor'!r}. Give Rules, a "
                "TensorDistAttr(mesh, placements) or a NamedSharding, or a dict of those."
            )
    return {name: place for name, place in places.items() if place}


def _places_of_like(flat: FlatTree, targets: Any, own: Container[str] = ()) -> dict[str, Location]:
    """Return the place of each leaf that has one, or is given one.

    Numbers, strings and a host's own leaves take no target. Random keys take one if it suits them,
    and otherwise stay as they are.
    """
    leaves = zip(flat.names, flat.arrays, strict=True)
    shared = [0 if is_text(leaf) or name in own else leaf for name, leaf in leaves]
    arrays = FlatTree(flat.rebuilt(shared), jax.ShapeDtypeStruct)
    places = {
        name: leaf.place
        for name, leaf in zip(arrays.names, arrays.described, strict=True)
        if leaf.place and not is_single_device(leaf.place.sharding)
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


def _wanted(tensor: Readable, place: Location, keys: Any = None) -> Wanted:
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


def _check_exact_on_devices(tensor: Readable) -> None:
    """Refuse a 64-bit tensor of which JAX would change a value.

    Every host reads all of such integers, not just its own blocks, so all give the same answer.
    """
    dtype = device_dtype(tensor.dtype)
    if dtype == tensor.dtype or isinstance(tensor, DerivedTensor):
        return
    if _is_float(dtype):
        raise ValueError(
            f"Cannot load {tensor.name!r}: JAX would narrow {tensor.dtype} to {dtype}. Turn on "
            f"jax_enable_x64 to keep 64 bits, or give dtype='{dtype}'."
        )
    limits = np.iinfo(dtype)
    for part in tensor.parts():
        for extreme in (int(part.min()), int(part.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"Cannot load {tensor.name!r}: its {tensor.dtype} value {extreme} does not fit "
                    f"in {dtype}, to which JAX narrows it. Turn on jax_enable_x64 to keep 64 bits."
                )


def _find(stored: Mapping[str, Source], name: str) -> Source:
    name = _spelled_as_in(stored, name)
    if name not in stored:
        nearest = difflib.get_close_matches(name, stored, 3, cutoff=0)
        raise ValueError(
            f"The checkpoint has no tensor {name!r}; the nearest names are {nearest}. "
            "`reshard inspect` lists them all."
        )
    stored[name].check_readable()
    return stored[name]


def _find_result(results: Mapping[str, DerivedTensor], name: str) -> DerivedTensor:
    name = _spelled_as_in(results, name)
    if name not in results:
        nearest = difflib.get_close_matches(name, results, 3, cutoff=0)
        raise ValueError(
            f"`like` has a leaf {name!r}, but the transform returns no array at that path; the "
            f"nearest paths are {nearest}."
        )
    return results[name]


def _spelled_as_in(names: Container[str], name: str) -> str:
    """Return a name as `names` has it. A Flax variable's `.value` may be on either side only."""
    spellings = name, name.removesuffix(VALUE_SUFFIX), name + VALUE_SUFFIX
    return next((spelling for spelling in spellings if spelling in names), name)


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load {name!r}: {error}") from None
