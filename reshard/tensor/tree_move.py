"""`TreeMove`: what becomes of each array of a tree, and the call that does it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from reshard.devices.arrays import (
    copy_of,
    has_devices,
    in_memory,
    is_key,
    is_traced,
    typed_as,
    unreduced_axes,
)
from reshard.hardware.options import Options
from reshard.layout.spec import TensorSpec
from reshard.planner.routing import PlanContext, SpecPairs
from reshard.runtime.donation import Donation
from reshard.runtime.prepared import Handover, PreparedMove, prepare
from reshard.storage import gradients, native
from reshard.storage.host import check_width
from reshard.storage.locations import Location, sharding_at, spec_at
from reshard.storage.replicas import check_same_values
from reshard.tensor.dist_tensor import DistTensor, handed, placed, stored, take_over
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf, about
from reshard.tensor.tied_leaves import Ties
from reshard.utils import compat
from reshard.utils.caches import cached
from reshard.utils.units import quoted


class LeafMove(NamedTuple):
    """What becomes of one array.

    Attributes:
        source: How it lies, if it is moved. Otherwise it is placed, or it is a copy.
        copies: The array whose result it gets a copy of, if the two are tied.
    """

    number: int
    leaf: Leaf
    location: Location
    source: TensorSpec | None
    target: TensorSpec
    copies: int | None

    @property
    def is_offloaded(self) -> bool:
        return bool(self.location.host_memory or self.leaf.host_memory)


def leaf_moves(
    names: Sequence[str],
    leaves: Sequence[Leaf],
    locations: Sequence[Location | None],
    ties: Ties,
) -> list[LeafMove]:
    tasks, firsts = [], dict(ties)
    for number, (name, leaf, location) in enumerate(zip(names, leaves, locations, strict=True)):
        if location is None:
            continue
        target, source = about(name, spec_at, leaf.shape, leaf.dtype, location), None
        if leaf.location and _is_moved(leaf.location, location):
            source = about(name, spec_at, leaf.shape, leaf.dtype, leaf.location)
        if source not in (None, target) and number in firsts:
            tasks.append(LeafMove(number, leaf, location, None, target, firsts[number]))
        else:
            tasks.append(LeafMove(number, leaf, location, source, target, None))
    return tasks


def _is_moved(old: Location, new: Location) -> bool:
    """An array on one device is placed, unless other hosts need it and expect what JAX does."""
    if old.sharding is None or old.sharding.num_devices > 1:
        return True
    return new.sharding is not None and jax.distributed.is_initialized()


class TreeMove:
    """A prepared move, with the way from the leaves of a tree to its storages and back."""

    def __init__(
        self,
        names: tuple[str, ...],
        leaves: tuple[Leaf, ...],
        locations: tuple[Location | None, ...],
        ties: Ties,
        options: Options,
        now: PlanContext,
    ) -> None:
        tasks, self.options = leaf_moves(names, leaves, locations, ties), options
        self.moved = [task for task in tasks if task.source]
        self.copied = [task for task in tasks if task.copies is not None]
        self.placed = [task for task in tasks if not task.source and task.copies is None]
        self.unchanged = [number for number, location in enumerate(locations) if location is None]
        self.ends: SpecPairs = tuple(
            (task.source, task.target) for task in self.moved if task.source
        )
        self.names = tuple(names[task.number] for task in self.moved)
        self.now = now
        self.wide = [task for task in self.moved if task.target.dtype.itemsize >= 8]
        self.is_plain = [
            (_is_storage(task.leaf.location, task.leaf), _is_storage(task.location, task.leaf))
            for task in self.moved
        ]
        """For each moved array, whether the source and the result are JAX arrays of storage."""

    @functools.cached_property
    def prepared(self) -> PreparedMove:
        for name, task in zip(self.names, self.moved, strict=True):
            about(name, _check_has_devices, task.location)
        shardings = (sharding_at(t.target, t.leaf.dtype, t.location) for t in self.moved)
        offloaded = frozenset(n for n, task in enumerate(self.moved) if task.is_offloaded)
        handover = Handover(tuple(shardings), offloaded)
        return prepare(self.names, self.ends, self.options, self.now, handover)

    def run(self, flat: FlatTree, donate: bool) -> Any:
        arrays = flat.arrays
        for task in self.wide:
            check_width(task.target.dtype)
        storages = [
            arrays[task.number] if is_plain else _storage(arrays[task.number], task)
            for task, (is_plain, _) in zip(self.moved, self.is_plain, strict=True)
        ]
        is_traced = any(map(native.is_traced, storages))
        prepared = self.prepared

        # Placing can still fail on bad input, so it comes before anything is donated.
        results = list(arrays)
        if self.placed:
            layouts = [task.target.dist_attr for task in self.placed]
            names, values = ([x[task.number] for task in self.placed] for x in (flat.names, arrays))
            check_same_values(layouts, names, values)
        for task in self.placed:
            results[task.number] = about(
                flat.names[task.number], _placed, arrays[task.number], task
            )
        if is_traced:
            sources = [_for_tracing(x, task) for x, task in zip(storages, self.moved, strict=True)]
            moved = gradients.moved_under_trace(sources, self.ends, self.options)
        elif donate:
            return self._donating(flat, storages, results)
        elif prepared.only_program and not prepared.runner.is_long:
            moved = [*prepared.only_program(*storages)]
        else:
            moved = prepared.run(storages)
        return self._rebuilt(flat, results, storages, moved, is_traced)

    def _rebuilt(
        self,
        flat: FlatTree,
        results: list[Any],
        storages: Sequence[Array],
        moved: Sequence[Array],
        is_traced: bool = False,
    ) -> Any:
        """Return the tree, with the moved and the tied arrays added to those in `results`."""
        rows = zip(self.moved, self.is_plain, storages, moved, strict=True)
        for task, (_, is_plain), old, new in rows:
            new = typed_as(old, new) if task.leaf.is_weak else new
            if is_plain and not is_traced:
                results[task.number] = new
            elif new is not old or task.location != task.leaf.location:
                results[task.number] = handed(new, task.target, task.leaf.dtype, task.location)
        for task in self.copied:
            assert task.copies is not None
            results[task.number] = _copy(results[task.copies], task)
        return flat.rebuilt(results)

    def _donating(self, flat: FlatTree, storages: list[Array], results: list[Any]) -> Any:
        for name, storage in zip(self.names, storages, strict=True):
            if storage.is_deleted():
                raise RuntimeError(f"An earlier call has donated and freed {quoted(name)}.")
        donation = Donation(storages, [flat.arrays[number] for number in self.unchanged])
        try:
            moved = self.prepared.run(storages, donation)
            self._free_other_forms(flat, storages)
            return self._rebuilt(flat, results, storages, moved)
        except BaseException as error:
            self._free_other_forms(flat, storages)
            values = list(flat.arrays)
            for number, result in donation.moved.items():
                if storages[number].is_deleted():
                    task = self.moved[number]
                    values[task.number] = _rescued(values[task.number], result, task)
            for task in self.copied:
                assert task.copies is not None
                values[task.number] = values[task.copies]
            vars(error)["tree"] = flat.rebuilt(values)
            error.add_note(
                "No value is lost: this error's `tree` has each in its old layout or its new one."
            )
            raise

    def _free_other_forms(self, flat: FlatTree, storages: list[Array]) -> None:
        """The storage of keys or of an unreduced array is another array than the source."""
        for task, storage in zip(self.moved, storages, strict=True):
            source = flat.arrays[task.number]
            if isinstance(source, Array) and storage.is_deleted() and not source.is_deleted():
                source.delete()


tree_move = cached(256)(TreeMove)


def _is_storage(location: Location | None, leaf: Leaf) -> bool:
    return bool(location and location.sharding and native.is_storage(location.sharding, leaf.dtype))


def _check_has_devices(location: Location) -> None:
    if location.sharding is not None and not has_devices(location.sharding):
        raise ValueError("Its target lies on an AbstractMesh. Give it a mesh of real devices.")


def _storage(x: Any, task: LeafMove) -> Array:
    if isinstance(x, DistTensor):
        return stored(x)[0]
    if not isinstance(x, Array):
        raise TypeError(f"{x!r} has no value to move. To see its plan, use plan_tree.")
    assert task.source is not None
    return native.as_storage(x, task.source)


def _for_tracing(storage: Array, task: LeafMove) -> Array:
    """Return storage as a traced move takes it: in device memory, and with `Auto` axes."""
    assert task.source is not None
    if is_traced(storage):
        return storage
    return in_memory(native.as_storage(storage, task.source), None)


def _placed(value: Any, task: LeafMove) -> Any:
    """Return data from the host, from one device or from a trace at its location."""
    sharding, dtype = task.location.sharding, task.leaf.dtype
    is_for_jax = isinstance(value, Array) and sharding is not None and not unreduced_axes(sharding)
    if sharding and is_for_jax and is_traced(value):
        return native.constrained(value, sharding)
    _check_has_devices(task.location)
    if sharding and is_for_jax and sharding.is_fully_addressable and not is_key(dtype):
        copy = native.copied_to(in_memory(value, None), sharding.with_memory_kind("device"))
        return in_memory(copy, task.location.host_memory)
    data = jax.random.key_data(value) if is_key(dtype) else value
    storage, spec = placed(data, task.target.dist_attr)
    return handed(typed_as(value, storage), spec, dtype, task.location)


def _copy(result: Any, task: LeafMove) -> Any:
    """Return a tied array in memory of its own, so that the two can be donated together."""
    storage = result.storage if isinstance(result, DistTensor) else result
    if is_traced(storage):
        return result
    storage = storage if isinstance(result, DistTensor) else native.as_storage(result, task.target)
    return handed(typed_as(storage, copy_of(storage)), task.target, task.leaf.dtype, task.location)


def _rescued(source: Any, result: Array, task: LeafMove) -> Any:
    """Return the value of a source that a failed call has freed."""
    result = compat.weakly_typed(result) if task.leaf.is_weak else result
    if isinstance(source, DistTensor):
        take_over(source, result, task.target, task.location)
        return source
    return handed(result, task.target, task.leaf.dtype, task.location)
