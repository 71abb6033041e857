"""The manifest: all that a subscriber needs to know of a snapshot in order to plan its pull."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np

from reshard.devices.arrays import is_key
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import as_dtype
from reshard.layout.mesh import ProcessMesh, check_mesh_size
from reshard.layout.spec import TensorSpec
from reshard.tensor.flat_tree import FlatTree
from reshard.transfer.remote.channel import Message, encoded, reading
from reshard.transfer.remote.recipe import Line
from reshard.transfer.remote.trees import tree_as_data, tree_from_data

_KEY_IMPLEMENTATIONS = ("threefry2x32", "rbg", "unsafe_rbg")


@attrs.frozen(cache_hash=True)
class SnapshotValue:
    """How one value of a snapshot lies.

    Attributes:
        owners: For each block, the number of the one host of the trainer that keeps it.
    """

    spec: TensorSpec
    owners: tuple[int, ...]


class Manifest(NamedTuple):
    """The values of a snapshot, and how the results are made from them.

    Attributes:
        tree: The results, as `jax.ShapeDtypeStruct`s.
        results: The line of the recipe that is each array of that tree.
    """

    values: Sequence[SnapshotValue]
    recipe: Sequence[Line]
    tree: FlatTree
    results: Sequence[int]


def description_of(manifest: Manifest) -> Message:
    """Return a manifest as plain data, with the digest by which a subscriber knows it again."""
    data = _manifest_as_data(manifest)
    return {"manifest": data, "digest": hashlib.sha256(encoded(data)).hexdigest()}


def _manifest_as_data(manifest: Manifest) -> Message:
    """Equal layers lie alike, so each way to lie is written once."""
    kinds = {value: number for number, value in enumerate(dict.fromkeys(manifest.values))}
    pairs = zip(manifest.results, manifest.tree.described, strict=True)
    arrays = [[line, leaf.shape, _name_of(leaf.dtype), leaf.is_weak] for line, leaf in pairs]
    return {
        "kinds": [_value_as_data(value) for value in kinds],
        "values": [kinds[value] for value in manifest.values],
        "recipe": manifest.recipe,
        "tree": tree_as_data(manifest.tree, arrays),
    }


def manifest_in(description: Message) -> tuple[Manifest, str]:
    """Return the manifest that a publisher has sent, and its digest."""
    with reading("The publisher's manifest"):
        return _manifest_from_data(description["manifest"]), description["digest"]


def _manifest_from_data(data: Message) -> Manifest:
    lines: dict[int, int] = {}

    def array_of(fields: Sequence[Any]) -> jax.ShapeDtypeStruct:
        line, shape, name, is_weak = fields
        is_of_keys = name in _KEY_IMPLEMENTATIONS
        dtype = jax.random.key_dtype(name) if is_of_keys else as_dtype(name)
        array = jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
        lines[id(array)] = range(len(data["recipe"]))[line]
        return array

    kinds = [_value_from_data(*fields) for fields in data["kinds"]]
    tree = FlatTree(tree_from_data(data["tree"], array_of), jax.ShapeDtypeStruct)
    return Manifest(
        [kinds[number] for number in data["values"]],
        [Line(*fields) for fields in data["recipe"]],
        tree,
        [lines[id(array)] for array in tree.arrays],
    )


def _value_as_data(value: SnapshotValue) -> list[Any]:
    spec = value.spec
    return [spec.shape, spec.dtype.name, spec.process_mesh.shape, str(spec.dist_attr), value.owners]


def _value_from_data(
    shape: list[int], dtype: str, mesh_shape: list[int], placements: str, owners: list[int]
) -> SnapshotValue:
    check_mesh_size(size := math.prod(mesh_shape))
    layout = TensorDistAttr(ProcessMesh(np.arange(size).reshape(mesh_shape)), placements)
    return SnapshotValue(TensorSpec(shape, dtype, layout), tuple(owners))


def _name_of(dtype: Any) -> str:
    if not is_key(dtype):
        return dtype.name
    for name in _KEY_IMPLEMENTATIONS:
        if jax.random.key_dtype(name) == dtype:
            return name
    raise TypeError(f"Another job cannot make keys of {dtype}. Publish their jax.random.key_data.")
