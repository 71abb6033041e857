"""Whole pytrees moved with one plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, Sharding

from reshard.arrays import has_devices, in_memory, is_key, unreduced_axes
from reshard.devices import outside_set_mesh
from reshard.flat_tree import FlatTree
from reshard.layout.spec import TensorSpec
from reshard.leaves import NUMBERS, Leaf, about
from reshard.options import Options, options_or_default
from reshard.planner.planning import Context, Ends, context, routes_of
from reshard.planner.tree_plan import TreePlan, tree_plan_of
from reshard.planner.waves import form_waves
from reshard.runtime.donation import Donation
from reshard.runtime.prepared import Handover, PreparedMove, prepare
from reshard.runtime.program import Program
from reshard.storage import gradients, native
from reshard.storage.host import check_width
from reshard.storage.places import Place, place_of_sharding, sharding_at, spec_at
from reshard.tensor import DistTensor, handed, stored, take_over
from reshard.ties import Ties, ties_among


def reshard(
    tree: Any, targets: Any, *, options: Options | None = None, donate: bool = False
) -> Any:
    """Return `tree` with every array where its target says.

    Args:
        tree: Any pytree. DistTensors and sharded JAX arrays are moved, other arrays are placed,
            and whatever is not an array passes through.
        targets: One target for all, a matching tree of them, or `Rules`. A layout gives a
            `DistTensor`, and a JAX sharding gives a `jax.Array` with just that sharding.
        options: How the moves are planned and combined.
        donate: Free each source as soon as it has moved. Arrays that are placed are kept.
            If the call fails part-way, each DistTensor of `tree` holds its value in the old
            layout or the new. JAX arrays may be freed, so the error's `tree` has all values.
    """
    if type(targets) is NamedSharding and not donate and _is_bare_array(tree):
        key = (
            tree.shape,
            tree.dtype,
            tree.sharding,
            targets,
            options and options_or_default(options),
        )
        if program := _only_program(*key, context()):
            return program(tree)[0]
    flat = _flattened(tree, targets)
    leaves, places, chosen = flat.described, flat.places(targets), options_or_default(options)
    move = _tree_move(flat.names, leaves, places, _ties(flat, places), chosen, context())
    return move.run(flat, donate)


def plan_tree(tree: Any, targets: Any, *, options: Options | None = None) -> TreePlan:
    """Return the plan that `reshard` would run. With `TensorSpec` leaves it needs no devices.

    Arrays that are placed, and the second of two tied ones, count as being in their target layout.
    """
    flat, chosen = _flattened(tree, targets, jax.ShapeDtypeStruct), options_or_default(options)
    places = flat.places(targets)
    tasks = _tasks(flat.names, flat.described, places, _ties(flat, places))
    names = [flat.names[task.number] for task in tasks]
    ends = tuple((task.source or task.target, task.target) for task in tasks)
    offloaded = {number for number, task in enumerate(tasks) if task.is_offloaded}
    routes = routes_of(names, ends, chosen, context())
    return tree_plan_of(names, routes, chosen, list(form_waves(routes, chosen, offloaded)))


def _flattened(tree: Any, targets: Any, *other_arrays: type) -> FlatTree:
    """As under `jax.device_put`, a number whose target is a sharding counts as an array."""
    flat = FlatTree(tree, *other_arrays)
    if len(flat.arrays) == len(flat.leaves):
        return flat
    numbers = [
        number
        for number, leaf in enumerate(flat.leaves)
        if type(leaf) in NUMBERS and number not in flat.outline.settings
    ]
    if numbers and any(
        isinstance(target, Sharding | jax.Device) for target in jax.tree.leaves(targets)
    ):
        wanted, leaves = flat.matched(targets), list(flat.leaves)
        for number in numbers:
            if isinstance(wanted[number], Sharding | jax.Device):
                leaves[number] = about(flat.outline.names[number], jnp.asarray, leaves[number])
        ties, flat = flat.ties, FlatTree(flat.structure.unflatten(leaves), *other_arrays)
        flat.ties = ties
    return flat


def _ties(flat: FlatTree, places: Sequence[Place | None]) -> Ties:
    """Return each array that appears again with the same target, and its first appearance."""
    if len(set(map(id, flat.arrays))) == len(flat.arrays):
        return ()
    pairs = zip(flat.arrays, places, strict=True)
    return ties_among((id(x), p) if isinstance(x, DistTensor | Array) else None for x, p in pairs)


class _Task(NamedTuple):
    """What becomes of one array.

    Attributes:
        source: How it lies, if it is moved. Otherwise it is placed, or it is a copy.
        copies: The array whose result it gets a copy of, if the two are tied.
    """

    number: int
    leaf: Leaf
    place: Place
    source: TensorSpec | None
    target: TensorSpec
    copies: int | None

    @property
    def is_offloaded(self) -> bool:
        return bool(self.place.host_memory or self.leaf.host_memory)


def _tasks(
    names: Sequence[str],
    leaves: Sequence[Leaf],
    places: Sequence[Place | None],
    ties: Ties,
) -> list[_Task]:
    tasks, firsts = [], dict(ties)
    for number, (name, leaf, place) in enumerate(zip(names, leaves, places, strict=True)):
        if place is None:
            continue
        target, source = about(name, spec_at, leaf.shape, leaf.dtype, place), None
        if leaf.place and _is_moved(leaf, leaf.place, place):
            source = about(name, spec_at, leaf.shape, leaf.dtype, leaf.place)
        if source not in (None, target) and number in firsts:
            tasks.append(_Task(number, leaf, place, None, target, firsts[number]))
        else:
            tasks.append(_Task(number, leaf, place, source, target, None))
    return tasks


def _is_moved(leaf: Leaf, old: Place, new: Place) -> bool:
    """An array on one device is placed, unless other hosts need it and expect what JAX does."""
    if leaf.is_weak and new.sharding is not None and not jax.distributed.is_initialized():
        return False  # Only JAX itself can keep a type weak.
    if old.sharding is None or old.sharding.num_devices > 1:
        return True
    return new.sharding is not None and jax.distributed.is_initialized()


class _TreeMove:
    """A prepared move, with the way from the leaves of a tree to its storages and back."""

    def __init__(
        self,
        names: tuple[str, ...],
        leaves: tuple[Leaf, ...],
        places: tuple[Place | None, ...],
        ties: Ties,
        options: Options,
        now: Context,
    ) -> None:
        tasks, self.options = _tasks(names, leaves, places, ties), options
        self.moved = [task for task in tasks if task.source]
        self.copied = [task for task in tasks if task.copies is not None]
        self.placed = [task for task in tasks if not task.source and task.copies is None]
        self.unchanged = [number for number, place in enumerate(places) if place is None]
        self.ends: Ends = tuple((task.source, task.target) for task in self.moved if task.source)
        self.names = tuple(names[task.number] for task in self.moved)
        self.now = now
        self.wide = [task for task in self.moved if task.target.dtype.itemsize >= 8]
        self.is_plain = [
            (_is_storage(task.leaf.place, task.leaf), _is_storage(task.place, task.leaf))
            for task in self.moved
        ]
        """For each moved array, whether the source and the result are JAX arrays of storage."""

    @functools.cached_property
    def prepared(self) -> PreparedMove:
        for name, task in zip(self.names, self.moved, strict=True):
            about(name, _check_has_devices, task.place)
        shardings = (sharding_at(t.target, t.leaf.dtype, t.place) for t in self.moved)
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
        for task in self.placed:
            results[task.number] = about(
                flat.names[task.number], _placed, arrays[task.number], task
            )
        if is_traced:
            sources = [_for_tracing(x, task) for x, task in zip(storages, self.moved, strict=True)]
            moved = gradients.moved_under_trace(sources, self.ends, self.options)
        elif donate:
            moved = self._donating(flat, storages)
        elif prepared.only_program and not prepared.is_long:
            moved = [*prepared.only_program(*storages)]
        else:
            moved = prepared.run(storages)

        rows = zip(self.moved, self.is_plain, storages, moved, strict=True)
        for task, (_, is_plain), old, new in rows:
            if is_plain and not is_traced:
                results[task.number] = new
            elif new is not old or task.place != task.leaf.place:
                results[task.number] = handed(new, task.target, task.leaf.dtype, task.place)
        for task in self.copied:
            assert task.copies is not None
            results[task.number] = _copy(results[task.copies], task)
        return flat.rebuilt(results)

    def _donating(self, flat: FlatTree, storages: list[Array]) -> list[Array]:
        for name, storage in zip(self.names, storages, strict=True):
            if storage.is_deleted():
                raise RuntimeError(f"Leaf {name!r} was donated and freed before this call.")
        donation = Donation(storages, [flat.arrays[number] for number in self.unchanged])
        try:
            return self.prepared.run(storages, donation)
        except BaseException as error:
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
        finally:
            # The storage of keys or of an unreduced array is another array than the source.
            for task, storage in zip(self.moved, storages, strict=True):
                source = flat.arrays[task.number]
                if isinstance(source, Array) and storage.is_deleted() and not source.is_deleted():
                    source.delete()


_tree_move = functools.lru_cache(maxsize=256)(_TreeMove)


def _is_bare_array(x: Any) -> bool:
    return isinstance(x, Array) and not native.is_traced(x) and not getattr(x, "weak_type", False)


@functools.lru_cache(maxsize=256)
def _only_program(
    shape: tuple[int, ...],
    dtype: Any,
    old: Sharding,
    new: Sharding,
    options: Options | None,
    now: Context,
) -> Program | None:
    """Return the program that does all for one array, if there is one. It skips the tree's code."""
    if not (native.is_storage(old, dtype) and native.is_storage(new, dtype)) or dtype.itemsize >= 8:
        return None
    source, place = place_of_sharding(old, len(shape)), place_of_sharding(new, len(shape))
    leaf = Leaf(shape, dtype, source, is_jax_array=True)
    move = _tree_move(("",), (leaf,), (place,), (), options_or_default(options), now)
    return None if move.prepared.is_long else move.prepared.only_program


def _is_storage(place: Place | None, leaf: Leaf) -> bool:
    return bool(place and place.sharding and native.is_storage(place.sharding, leaf.dtype))


def _check_has_devices(place: Place) -> None:
    if place.sharding is not None and not has_devices(place.sharding):
        raise ValueError("Its target lies on an AbstractMesh. Give it a mesh of real devices.")


def _storage(x: Any, task: _Task) -> Array:
    if isinstance(x, DistTensor):
        return stored(x)[0]
    if not isinstance(x, Array):
        raise TypeError(f"{x!r} has no value to move. To see its plan, use plan_tree.")
    assert task.source is not None
    return native.as_storage(x, task.source)


def _for_tracing(storage: Array, task: _Task) -> Array:
    """Return storage as a traced move takes it: in device memory, and with `Auto` axes."""
    assert task.source is not None
    if native.is_traced(storage):
        return storage
    return in_memory(native.as_storage(storage, task.source), None)


def _placed(value: Any, task: _Task) -> Any:
    """Return data from the host, from one device or from a trace at its place."""
    sharding, dtype = task.place.sharding, task.leaf.dtype
    is_for_jax = isinstance(value, Array) and sharding is not None and not unreduced_axes(sharding)
    if sharding and is_for_jax and native.is_traced(value):
        return native.constrained(value, sharding)
    _check_has_devices(task.place)
    if sharding and is_for_jax and sharding.is_fully_addressable and not is_key(dtype):
        placed = native.copied_to(in_memory(value, None), sharding.with_memory_kind("device"))
        return in_memory(placed, task.place.host_memory)
    data = jax.random.key_data(value) if is_key(dtype) else value
    storage, spec = stored(DistTensor(data, task.target.dist_attr))
    return handed(storage, spec, dtype, task.place)


def _copy(result: Any, task: _Task) -> Any:
    """Return a tied array in memory of its own, so that the two can be donated together."""
    if any(map(native.is_traced, jax.tree.leaves(result))):
        return result
    is_tensor = isinstance(result, DistTensor)
    storage = stored(result)[0] if is_tensor else native.as_storage(result, task.target)
    if storage.sharding.addressable_devices:
        storage = outside_set_mesh(jax.device_put)(storage, storage.sharding, may_alias=False)
    return handed(storage, task.target, task.leaf.dtype, task.place)


def _rescued(source: Any, result: Array, task: _Task) -> Any:
    """Return the value of a source that a failed call has freed."""
    if isinstance(source, DistTensor):
        take_over(source, result, task.target, task.place)
        return source
    return handed(result, task.target, task.leaf.dtype, task.place)
