"""The sources of a transfer: what they were prepared as, and the checks on those of a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from reshard.devices.arrays import in_memory, is_key, is_traced
from reshard.devices.hosts.facts import Fact, value_facts
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.storage import native
from reshard.storage.host import narrowed_dtype
from reshard.storage.locations import location_of_layout, spec_at
from reshard.tensor.dist_tensor import DistTensor, placed
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf, about, described
from reshard.tensor.tied_leaves import first_appearances
from reshard.transfer.jobs import NamedSpec
from reshard.utils.units import quoted

_SMALL_BYTES = 1 << 20


class Sources:
    """The tree that each call must match.

    Args:
        mesh: Where data that lies nowhere yet is placed, when its turn comes.
        is_traced: Whether a transform has seen the leaves that are not arrays.
    """

    def __init__(self, flat: FlatTree, mesh: ProcessMesh, is_traced: bool) -> None:
        self.flat, self._mesh, self._is_traced = flat, mesh, is_traced
        pairs = zip(flat.names, flat.described, strict=True)
        self.specs = [about(name, self._spec, leaf) for name, leaf in pairs]

    def checked(self, tree: Any) -> FlatTree:
        """Return the sources of a call, if they are as prepared."""
        flat = matching(tree, self.flat, "sources")
        for number, (name, leaf) in enumerate(zip(flat.names, flat.described, strict=True)):
            about(name, self._check, flat.arrays[number], leaf, self.flat.described[number])
        if self._is_traced:
            self._check_settings(flat)
        return flat

    @property
    def named(self) -> list[NamedSpec]:
        rows = zip(self.flat.names, self.specs, self.flat.described, strict=True)
        return [NamedSpec(name, spec, bool(leaf.host_memory)) for name, spec, leaf in rows]

    def loaded(self, flat: FlatTree, number: int) -> Array:
        """Return the storage of one source of a call, in the memory of its devices."""
        return in_memory(self._storage(flat.arrays[number], number), None)

    def _storage(self, x: Any, number: int) -> Array:
        spec = self.specs[number]
        if isinstance(x, Array) and described(x).location is not None:
            return x if native.is_storage(x.sharding, x.dtype) else native.as_storage(x, spec)
        if isinstance(x, DistTensor):
            return x.storage
        return placed(jax.random.key_data(x) if is_key(x.dtype) else x, spec.dist_attr)[0]

    def _spec(self, leaf: Leaf) -> TensorSpec:
        if leaf.location is not None:
            return spec_at(leaf.shape, leaf.dtype, leaf.location)
        layout = replicated(self._mesh)
        if not is_key(leaf.dtype) and math.prod(leaf.shape) * leaf.dtype.itemsize > _SMALL_BYTES:
            longest = Shard(int(np.argmax(leaf.shape)))
            layout = TensorDistAttr(self._mesh, [longest] * self._mesh.ndim)
        return spec_at(leaf.shape, leaf.dtype, location_of_layout(layout))

    def _check(self, x: Any, leaf: Leaf, own: Leaf) -> None:
        check_has_value(x)
        if isinstance(x, np.ndarray | np.generic):
            narrowed_dtype(np.asarray(x))
        is_alike = (leaf.dtype, leaf.host_memory) == (own.dtype, own.host_memory)
        if leaf is not own and not (is_alike and self._spec(leaf) == self._spec(own)):
            raise ValueError(
                f"It is {in_words(leaf)}, but the transfer was prepared for {in_words(own)}. Pass "
                "it as it was, or prepare another."
            )

    def _check_settings(self, flat: FlatTree) -> None:
        """What is not an array has become a part of the transform's code."""
        is_same = flat.structure == self.flat.structure
        if is_same and len(flat.leaves) == len(flat.arrays):
            return
        given, own = (dict(zip(f.outline.names, f.leaves, strict=True)) for f in (flat, self.flat))
        for name in sorted({*given, *own} - {*flat.names}):
            if given.get(name) != own.get(name):
                leaf = f"Leaf {name!r}" if name else "The source"
                raise ValueError(
                    f"{leaf} is {given.get(name)!r:.60}, but the transform was traced with "
                    f"{own.get(name)!r:.60}. Make it an array if it changes from call to call."
                )
        if not is_same:
            raise ValueError(
                "The sources have other containers or static fields than those that the transform "
                "was traced with. Pass a tree like the first, or prepare another."
            )


def firsts_among(arrays: Sequence[Any]) -> tuple[int, ...]:
    """Return, for each array, the number of the first that is the same one. Specs never are."""
    return first_appearances(id(x) if isinstance(x, DistTensor | Array) else None for x in arrays)


def unplaced_facts(flat: FlatTree) -> list[Fact]:
    """Return the content of the sources that lie on no mesh, which all hosts must have alike."""
    rows = zip(flat.names, flat.arrays, flat.described, strict=True)
    return value_facts(
        (quoted(name, "the source"), x) for name, x, leaf in rows if not leaf.location
    )


def matching(tree: Any, prepared: FlatTree, noun: str) -> FlatTree:
    """Return a tree flattened, if its arrays have the names that the transfer was prepared for."""
    flat = FlatTree(tree)
    if flat.names == prepared.names:
        return flat
    given, own = set(flat.names), set(prepared.names)
    faults = [
        f"{words} {', '.join(map(repr, sorted(names)[:3]))}"
        for words, names in (("lacks", own - given), ("has the unknown", given - own))
        if names
    ]
    raise ValueError(
        f"The tree given as {noun} {' and '.join(faults) or 'is in another order'}. "
        "Pass a tree like the one that the transfer was prepared for, or prepare another."
    )


def array_of(x: Any) -> Any:
    return x.storage if isinstance(x, DistTensor) else x


def is_freed(x: Any) -> bool:
    return any(isinstance(array, Array) and array.is_deleted() for array in jax.tree.leaves(x))


def check_has_value(x: Any) -> None:
    (array,) = jax.tree.leaves(x)
    if is_traced(array) or isinstance(array, TensorSpec | jax.ShapeDtypeStruct):
        raise TypeError("The array has no value. Pass real arrays, outside jax.jit.")
    if isinstance(array, Array) and array.is_deleted():
        raise ValueError(
            "The array was freed by a donation, or by a push that failed. Use that call's result."
        )


def in_words(leaf: Leaf) -> str:
    kind = f"{leaf.dtype}{list(leaf.shape)}"
    if leaf.location is None:
        return f"{kind} on no mesh"
    layout, memory = leaf.location.layout, f" in {leaf.host_memory}" if leaf.host_memory else ""
    return f"{kind} as {layout} on {describe_mesh(layout.process_mesh)}{memory}"
