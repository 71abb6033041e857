"""`Transfer`: its checks on what it is given, and the way from trees to storage and back."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from reshard.agreement import Fact, check_hosts_agree, option_facts
from reshard.arrays import has_devices, is_key, memory_of, with_sharding
from reshard.devices import partition_spec
from reshard.flat_tree import FlatTree
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.leaves import Leaf, about, described
from reshard.options import Options, options_or_default
from reshard.planner.planning import context
from reshard.planner.tree_plan import TreePlan
from reshard.propagation.facts import code_facts, tensor_facts
from reshard.propagation.graph import Graph, Value
from reshard.storage import native
from reshard.storage.host import check_width, narrowed_dtype
from reshard.storage.places import Place, place_of_layout, sharding_at, spec_at
from reshard.tensor import DistTensor, handed, stored, take_over
from reshard.transfer.batches import Batch, batches_of, plan_of_batches
from reshard.transfer.jobs import jobs_of
from reshard.transfer.kinds import busiest_device
from reshard.transfer.running import Runner
from reshard.transfer.tracing import traced_transform

_SMALL_BYTES = 1 << 20


class Transfer:
    """A transform and a move of a whole tree, prepared once and run often.

    Args:
        sources: The tree that each call will get. Only its shapes, dtypes and layouts are kept, so
            `TensorSpec`s and `jax.ShapeDtypeStruct`s serve too, and planning needs no devices.
        targets: Where the result goes: one target for all, a matching tree, or `Rules`.
        transform: Ordinary JAX code from that tree to another, at whole shapes.
        options: How the moves are planned. `max_scratch_bytes` covers the transform too.
    """

    def __init__(
        self,
        sources: Any,
        targets: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        options: Options | None = None,
    ) -> None:
        self._options, self._context = options_or_default(options), context()
        self._sources = flat = FlatTree(sources, jax.ShapeDtypeStruct)
        if transform is None:
            self._results = FlatTree(sources, jax.ShapeDtypeStruct)
        else:
            self._graph, self._results = traced_transform(transform, flat)
        self._places = _checked_places(self._results, targets)
        self._targets = [
            about(name, spec_at, leaf.shape, leaf.dtype, place)
            for name, leaf, place in zip(
                self._results.names, self._results.described, self._places, strict=True
            )
        ]
        self._specs = [
            about(name, self._source_spec, leaf)
            for name, leaf in zip(flat.names, flat.described, strict=True)
        ]
        if transform is None:
            values = tuple(Value(spec.shape, spec.dtype) for spec in self._specs)
            self._graph = Graph(values, (), values)
        # Which sources are one array may change from call to call, and each way has its own plan.
        self._batches = functools.lru_cache(maxsize=4)(self._planned)
        self._runner = functools.lru_cache(maxsize=4)(self._built)
        self._firsts, self._has_failed = _firsts(flat.arrays), False
        self._batches(self._firsts)
        flat.forget_arrays()
        self._results.forget_arrays()

    @functools.cached_property
    def plan(self) -> TreePlan:
        """What a call does, as from `plan_tree`. Its tensors have the names of the results."""
        specs = [*(self._specs[n] for n in set(self._firsts)), *self._targets]
        by_mesh: collections.Counter[ProcessMesh] = collections.Counter()
        for spec in specs:
            by_mesh[spec.process_mesh] += spec.block_bytes
        data = busiest_device(by_mesh.items())
        return plan_of_batches(
            self._batches(self._firsts), self._results.names, data, self._options
        )

    def __call__(self, sources: Any, *, out: Any = None, donate: bool = False) -> Any:
        """Return the transformed tree at its targets, once it is complete there.

        Args:
            out: A tree like the result, whose memory is filled. Its DistTensors then hold the new
                values. Its JAX arrays are used up, so go on with those that are returned.
            donate: Free each source once it has been read for the last time.

        If a call fails part-way, the error's `tree` is `out` as it then stands, to be passed again.
        """
        flat = _matching(sources, self._sources, "sources")
        for name, leaf, own in zip(
            flat.names, flat.described, self._sources.described, strict=True
        ):
            if leaf is not own:
                about(name, self._check_source, leaf, own)
        arrays = [
            about(name, _concrete, x) for name, x in zip(flat.names, flat.arrays, strict=True)
        ]
        old = None if out is None else _matching(out, self._results, "out")
        results = [None] * len(self._targets) if old is None else self._lent(old, arrays)
        runner = self._runner(_firsts(flat.arrays))

        def source(number: int) -> Array:
            return self._storage(arrays[number], number)

        freeing = _Freeing(flat.arrays, runner) if donate else None
        try:
            runner.run(source, results, freeing)
        except BaseException as error:
            self._has_failed = True
            vars(error)["tree"] = self._rebuilt(results, old)
            error.add_note(
                "The transfer stopped part-way. This error's `tree` has each result as far as it "
                "got. If you gave `out`, pass that tree as `out` to the next call."
            )
            raise
        self._has_failed = False
        return self._rebuilt(results, old)

    def __repr__(self) -> str:
        return f"Transfer({len(self._specs)} sources, {len(self._targets)} results)"

    def _source_spec(self, leaf: Leaf) -> TensorSpec:
        """Data that lies nowhere yet is placed on the first target's mesh when its turn comes."""
        if leaf.place is not None:
            return spec_at(leaf.shape, leaf.dtype, leaf.place)
        mesh = self._places[0].layout.process_mesh if self._places else ProcessMesh([0])
        layout = replicated(mesh)
        if not is_key(leaf.dtype) and math.prod(leaf.shape) * leaf.dtype.itemsize > _SMALL_BYTES:
            layout = TensorDistAttr(mesh, [Shard(int(np.argmax(leaf.shape)))] * mesh.ndim)
        return spec_at(leaf.shape, leaf.dtype, place_of_layout(layout))

    def _planned(self, firsts: tuple[int, ...]) -> list[Batch]:
        places = [*(leaf.place for leaf in self._sources.described), *self._places]
        pairs = zip(places, [*self._specs, *self._targets], strict=True)
        fetched = [spec.block_bytes if place and place.host_memory else 0 for place, spec in pairs]
        names = self._results.names
        try:
            jobs = jobs_of(
                self._graph,
                self._specs,
                firsts,
                self._targets,
                names,
                fetched,
                self._options,
                self._context,
            )
        except RecursionError:
            raise ValueError(
                "The transform makes a result by a chain of several hundred ops, which is past the "
                "limit. Join many arrays with one jnp.stack or jnp.concatenate."
            ) from None
        return batches_of(jobs, self._options)

    def _built(self, firsts: tuple[int, ...]) -> Runner:
        specs, shardings = [*self._specs, *self._targets], []
        for name, leaf, spec, place in zip(
            self._results.names, self._results.described, self._targets, self._places, strict=True
        ):
            if place.sharding is not None and not has_devices(place.sharding):
                raise ValueError(
                    f"The target of {name!r} lies on an AbstractMesh, which only serves to plan."
                )
            about(name, check_width, spec.dtype)
            shardings.append(sharding_at(spec, leaf.dtype, place))
        check_hosts_agree((spec.process_mesh for spec in specs), lambda: self._facts(firsts))
        return Runner(self._batches(firsts), specs, shardings, self._options)

    def _facts(self, firsts: tuple[int, ...]) -> Iterator[Fact]:
        yield from tensor_facts("source", [*map(repr, self._sources.names)], self._specs)
        yield "which sources are one array", str([(n, f) for n, f in enumerate(firsts) if n != f])
        yield from tensor_facts("result", [*map(repr, self._results.names)], self._targets)
        yield from code_facts(self._graph, with_constants=True)
        yield from option_facts(self._options)

    def _check_source(self, leaf: Leaf, own: Leaf) -> None:
        if (
            self._source_spec(leaf) != self._source_spec(own)
            or leaf.dtype != own.dtype
            or leaf.host_memory != own.host_memory
        ):
            raise ValueError(
                f"It is {_words(leaf)}, but the transfer was prepared for {_words(own)}. Pass it "
                "as it was, or prepare another Transfer."
            )

    def _storage(self, x: Any, number: int) -> Array:
        if isinstance(x, Array) and described(x).place is not None:
            return (
                x
                if native.is_storage(x.sharding, x.dtype)
                else native.as_storage(x, self._specs[number])
            )
        if not isinstance(x, DistTensor):
            x = DistTensor(
                jax.random.key_data(x) if is_key(x.dtype) else x, self._specs[number].dist_attr
            )
        return stored(x)[0]

    def _lent(self, out: FlatTree, sources: Sequence[Any]) -> list[Any]:
        """Return the storage of each leaf of `out`, once it is sure that all can be filled."""
        users = {
            memory_of(_array_of(x)): f"the source {name!r}"
            for name, x in zip(self._sources.names, sources, strict=True)
        }
        storages: list[Array | None] = []
        for number, (name, x) in enumerate(zip(out.names, out.arrays, strict=True)):
            if self._has_failed and _is_freed(x):  # Its memory went with the failed call.
                storages.append(None)
                continue
            storage = about(name, self._storage_to_fill, x, number)
            if (other := users.get(memory := memory_of(storage))) and storage.size:
                raise ValueError(
                    f"Leaf {name!r} of out shares its memory with {other}. Give it a copy."
                )
            users[memory] = repr(name)
            storages.append(storage)
        return storages

    def _storage_to_fill(self, x: Any, number: int) -> Array:
        spec, place, dtype = (
            self._targets[number],
            self._places[number],
            self._results.described[number].dtype,
        )
        leaf = described(_concrete(x))
        # The storage of a fused or uneven layout may be given as a plain array.
        wanted = spec if isinstance(x, DistTensor) or place.sharding else _as_plain(spec)
        if (
            not leaf.place
            or spec_at(leaf.shape, leaf.dtype, leaf.place) != wanted
            or (leaf.dtype, leaf.host_memory) != (dtype, place.host_memory)
        ):
            result = Leaf(self._results.described[number].shape, dtype, place)
            raise ValueError(
                f"In out it is {_words(leaf)}, but the result is {_words(result)}. "
                "Pass what an earlier call returned."
            )
        storage = stored(x)[0] if isinstance(x, DistTensor) else x
        return (
            storage
            if native.is_storage(storage.sharding, storage.dtype)
            else native.as_storage(storage, spec)
        )

    def _rebuilt(self, storages: Sequence[Array | None], out: FlatTree | None) -> Any:
        leaves = []
        olds = out.arrays if out else [None] * len(storages)
        for x, old, spec, leaf, place in zip(
            storages, olds, self._targets, self._results.described, self._places, strict=True
        ):
            if x is None or x.is_deleted():
                leaves.append(old)
            elif isinstance(old, DistTensor):
                take_over(old, x, spec, place)
                leaves.append(old)
            elif old is not None and place.sharding is None:
                leaves.append(with_sharding(x, old.sharding))
            else:
                leaves.append(handed(x, spec, leaf.dtype, place))
        return self._results.rebuilt(leaves)


class _Freeing:
    """Frees each source after the last batch that reads it, or any array in the same memory."""

    def __init__(self, sources: Sequence[Any], runner: Runner) -> None:
        arrays = {
            n: _array_of(x) for n, x in enumerate(sources) if isinstance(x, DistTensor | Array)
        }
        lasts: dict[int, int] = {}
        for number, array in arrays.items():
            memory = memory_of(array)
            lasts[memory] = max(lasts.get(memory, 0), runner.last_reads.get(number, 0))
        self._by_batch: dict[int, list[Array]] = {}
        for array in arrays.values():
            self._by_batch.setdefault(lasts[memory_of(array)], []).append(array)

    def __call__(self, batch: int) -> None:
        for array in self._by_batch.get(batch, ()):
            if not array.is_deleted():
                array.delete()


def _checked_places(results: FlatTree, targets: Any) -> list[Place]:
    places = []
    for name, leaf, place in zip(
        results.names, results.described, results.places(targets), strict=True
    ):
        if (place := place or leaf.place) is None:
            raise TypeError(
                f"The result {name!r} has no target. Give it a layout or a NamedSharding."
            )
        places.append(place)
    return places


def _matching(tree: Any, prepared: FlatTree, noun: str) -> FlatTree:
    """Return a tree flattened, if its arrays have the names that the transfer was prepared for."""
    flat = FlatTree(tree)
    if flat.names != prepared.names:
        missing, extra = (
            sorted({*a} - {*b})[:3]
            for a, b in ((prepared.names, flat.names), (flat.names, prepared.names))
        )
        faults = [
            f"{words} {', '.join(map(repr, names))}"
            for words, names in (("lacks", missing), ("has the unknown", extra))
            if names
        ]
        raise ValueError(
            f"The tree given as {noun} {' and '.join(faults) or 'is in another order'}. "
            "Pass a tree like the one that the transfer was prepared for, or prepare another."
        )
    return flat


def _firsts(arrays: Sequence[Any]) -> tuple[int, ...]:
    """Return, for each array, the number of the first that is the same one. Specs are never so."""
    seen: dict[int, int] = {}
    return tuple(
        seen.setdefault(id(x), n) if isinstance(x, DistTensor | Array) else n
        for n, x in enumerate(arrays)
    )


def _array_of(x: Any) -> Any:
    return stored(x)[0] if isinstance(x, DistTensor) else x


def _is_freed(x: Any) -> bool:
    return any(isinstance(array, Array) and array.is_deleted() for array in jax.tree.leaves(x))


def _concrete(x: Any) -> Any:
    if isinstance(x, TensorSpec) or any(map(native.is_traced, jax.tree.leaves(x))):
        raise TypeError("It has no value. Call a Transfer with real arrays, outside jax.jit.")
    if _is_freed(x):
        raise ValueError("It was donated and freed. Use the result of that call.")
    if isinstance(x, np.ndarray | np.generic):
        narrowed_dtype(np.asarray(x))
    return x


def _as_plain(spec: TensorSpec) -> TensorSpec:
    """Return the spec that a tensor's storage has as a plain array."""
    layout = TensorDistAttr(spec.process_mesh, partition_spec(spec))
    return TensorSpec(spec.geometry.storage_shape, spec.dtype, layout)


def _words(leaf: Leaf) -> str:
    kind = f"{leaf.dtype}{list(leaf.shape)}"
    if leaf.place is None:
        return f"{kind} on no mesh"
    layout, memory = leaf.place.layout, f" in {leaf.host_memory}" if leaf.host_memory else ""
    return f"{kind} as {layout} on {describe_mesh(layout.process_mesh)}{memory}"
