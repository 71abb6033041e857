"""The results of a transfer: where they go, the memory that `out` lends them, and their tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.sharding import Sharding

from reshard.devices.arrays import has_devices, memory_of, with_sharding
from reshard.devices.meshes import partition_spec
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec
from reshard.storage import native
from reshard.storage.host import check_width
from reshard.storage.locations import Location, sharding_at, spec_at
from reshard.tensor.dist_tensor import DistTensor, handed, spoil, take_over
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf, about, described
from reshard.transfer.jobs import NamedSpec
from reshard.transfer.sources import array_of, check_has_value, in_words, is_freed, matching
from reshard.utils import compat
from reshard.utils.units import quoted


class Result(NamedTuple):
    name: str
    leaf: Leaf
    location: Location
    spec: TensorSpec

    @property
    def named(self) -> NamedSpec:
        return NamedSpec(self.name, self.spec, bool(self.location.host_memory))

    def sharding(self) -> Sharding:
        """Return the sharding in which its storage is made."""
        if self.location.sharding is not None and not has_devices(self.location.sharding):
            raise ValueError("Its target lies on an AbstractMesh, which only serves to plan.")
        check_width(self.spec.dtype)
        return sharding_at(self.spec, self.leaf.dtype, self.location)

    def storage_in(self, x: Any, after_failure: bool) -> Array | None:
        """Return the storage of its leaf in `out`, unless a failed call has freed that.

        The storage of a DistTensor may be given bare.
        """
        is_gone = is_freed(x) and (after_failure or isinstance(x, DistTensor))
        if not is_gone:
            check_has_value(x)
        leaf, is_bare = described(x), not isinstance(x, DistTensor) and not self.location.sharding
        spec = spec_at(leaf.shape, leaf.dtype, leaf.location) if leaf.location else None
        is_alike = (leaf.dtype, leaf.host_memory) == (self.leaf.dtype, self.location.host_memory)
        if not is_alike or spec != (_as_plain(self.spec) if is_bare else self.spec):
            result = Leaf(self.leaf.shape, self.leaf.dtype, self.location)
            raise ValueError(
                f"In out it is {in_words(leaf)}, but the result is {in_words(result)}. "
                "Pass what an earlier call returned."
            )
        if is_gone:
            return None
        array = array_of(x)
        is_storage = native.is_storage(array.sharding, array.dtype)
        return array if is_storage else native.as_storage(array, self.spec)

    def handed(self, storage: Array, old: Any) -> Any:
        """Return it as the kind of thing that it is in `out`, or else that its target asks for."""
        storage = compat.weakly_typed(storage) if self.leaf.is_weak else storage
        if isinstance(old, DistTensor):
            take_over(old, storage, self.spec, self.location)
            return old
        if old is not None and self.location.sharding is None:
            return with_sharding(storage, old.sharding)
        return handed(storage, self.spec, self.leaf.dtype, self.location)


def spoiled(storage: Array | None, old: Any) -> Any:
    """Free a leaf of `out` and what a failed call has made for it, and return that leaf."""
    if isinstance(old, DistTensor):
        spoil(old, "A push into this DistTensor failed part-way. Push into it again to repair it.")
    for array in (storage, old):
        if isinstance(array, Array) and not array.is_deleted():
            array.delete()
    return old


def results_of(flat: FlatTree, targets: Any) -> list[Result]:
    results = []
    for name, leaf, given in zip(flat.names, flat.described, flat.locations(targets), strict=True):
        if (location := given or leaf.location) is None:
            what = quoted(name, "the result")
            raise TypeError(f"There is no target for {what}. Give it a layout or a sharding.")
        results.append(
            Result(name, leaf, location, about(name, spec_at, leaf.shape, leaf.dtype, location))
        )
    return results


def leaves_of_out(out: Any, prepared: FlatTree) -> list[Any]:
    """Return the leaf of `out` that each result is to fill. The second of two tied ones is None."""
    flat, seen, leaves = matching(out, prepared, "out"), set(), []
    for number, x in zip(flat.numbers, flat.arrays, strict=True):
        is_tied = prepared.ties and number in flat.outline.variables and id(x) in seen
        leaves.append(None if is_tied else x)
        seen.add(id(x))
    return leaves


def lent_storages(
    results: Sequence[Result], out: Sequence[Any], sources: FlatTree, after_failure: bool
) -> list[Any]:
    """Return the storage of each leaf of `out`, once it is sure that all can be filled."""
    pairs = zip(sources.names, sources.arrays, strict=True)
    users = {
        memory_of(array_of(x)): f"the source {name!r}" if name else "the source"
        for name, x in pairs
    }
    storages = [
        x if x is None else about(r.name, r.storage_in, x, after_failure)
        for r, x in zip(results, out, strict=True)
    ]
    for result, storage in zip(results, storages, strict=True):
        if storage is not None and storage.size:
            if other := users.get(memory := memory_of(storage)):
                leaf = f"Leaf {result.name!r} of out" if result.name else "out"
                raise ValueError(f"{leaf} shares its memory with {other}. Give it a copy.")
            users[memory] = repr(result.name)
    return storages


def _as_plain(spec: TensorSpec) -> TensorSpec:
    """Return the spec that a tensor's storage has as a plain array."""
    layout = TensorDistAttr(spec.process_mesh, partition_spec(spec))
    return TensorSpec(spec.geometry.storage_shape, spec.dtype, layout)
