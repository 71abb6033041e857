"""What a `load` asks of a checkpoint, checked in full before any device memory is taken."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from reshard.checkpoint.leaves import flattened, is_jax_array, is_key, is_number
from reshard.checkpoint.stored import StoredTensor
from reshard.devices import local_devices
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import DType
from reshard.layout.rules import Rules, layouts_by_rules
from reshard.layout.spec import TensorSpec, with_layout
from reshard.storage.host import check_width
from reshard.tensor import DistTensor
from reshard.tree import FlatTree


class Request(NamedTuple):
    specs: dict[str, TensorSpec]
    """The tensors that become DistTensors."""
    plain: dict[str, Any]
    """The other leaves of `like`, each of which comes back as the kind of thing it is."""
    like: FlatTree | None


def checked_request(stored: Mapping[str, StoredTensor], targets: Any, like: Any) -> Request:
    if like is None:
        return Request(_specs(stored, _layouts(stored, targets)), {}, None)
    flat, leaves = flattened(like)
    tensors = [_find(stored, name) for name in flat.names]
    layouts, plain = _layouts_of_like(flat, leaves, targets), {}
    for tensor, leaf, array in zip(tensors, leaves, flat.arrays, strict=True):
        goes_to_devices = tensor.name in layouts or is_jax_array(leaf)
        fits = is_number(leaf) or _dtypes_match(tensor.dtype, array.dtype, goes_to_devices)
        if tensor.shape != array.shape or not fits:
            raise ValueError(
                f"{tensor.name!r} is {tensor.dtype} of shape {tensor.shape} in the checkpoint, but "
                f"{array.dtype} of shape {array.shape} in `like`. Make that leaf match."
            )
        if tensor.name not in layouts:
            plain[tensor.name] = leaf
            if goes_to_devices:
                _check_exact_on_devices(tensor)
    return Request(_specs(stored, layouts), plain, flat)


def device_dtype(dtype: DType) -> DType:
    """Return what `dtype` becomes on a device: without `jax_enable_x64`, 64 bits become 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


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


def _layouts_of_like(flat: FlatTree, leaves: list[Any], targets: Any) -> dict[str, TensorDistAttr]:
    if targets is None:
        named = zip(flat.names, leaves, strict=True)
        return {name: x.dist_attr for name, x in named if isinstance(x, DistTensor | TensorSpec)}
    # Numbers and random keys take no layout, so the targets need not cover them.
    pairs = zip(leaves, flat.arrays, strict=True)
    arrays = FlatTree(flat.rebuilt([0 if is_number(x) or is_key(x) else a for x, a in pairs]))
    return dict(zip(arrays.names, arrays.layouts(targets), strict=True))


def _specs(
    stored: Mapping[str, StoredTensor], layouts: Mapping[str, TensorDistAttr]
) -> dict[str, TensorSpec]:
    specs = {}
    for name, layout in layouts.items():
        tensor = stored[name]
        tensor.check_readable()
        with _about(name):
            spec = with_layout(tensor.spec, layout)
        local_devices(layout.process_mesh)
        _check_exact_on_devices(tensor)
        dtype = device_dtype(spec.dtype)
        specs[name] = spec if dtype == spec.dtype else TensorSpec(spec.shape, dtype, layout)
    return specs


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
