"""`DistTensor`: a tensor whose blocks lie on the devices of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from reshard.devices import one_device_per_host
from reshard.display import Printed
from reshard.functions.base import ReshardFunction, moved_by
from reshard.functions.registry import current_registry
from reshard.functions.step import Move
from reshard.layout.changes import with_placement
from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr, replicated
from reshard.layout.dtypes import DType
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Placement
from reshard.layout.spec import TensorSpec, with_layout
from reshard.operators import Operators, evaluated
from reshard.options import Options, options_or_default
from reshard.planner.plan import plan_move
from reshard.planner.planning import context
from reshard.runtime.donation import Donation
from reshard.runtime.prepared import PreparedMove, prepare_one, prepare_step
from reshard.storage import gradients, host, native
from reshard.storage.blocks import block_of, storage_from_blocks


@jax.tree_util.register_pytree_node_class
class DistTensor(Operators, Printed):
    """A tensor laid out by a `TensorDistAttr`. It is a pytree with one array as its leaf.

    Args:
        value: The whole tensor: a NumPy or JAX array, or nested lists. It is copied, and 64-bit
            data is narrowed unless `jax_enable_x64` is on.
        dist_attr: Its layout. Each device receives only its own block.
    """

    __slots__ = ("__weakref__", "_checked", "_dist_attr", "_leaf", "_shape")
    _leaf: Any
    _shape: tuple[int, ...]
    _dist_attr: TensorDistAttr
    _checked: TensorSpec | None
    """The spec, once the leaf is known to fit it."""

    def __init__(self, value: Any, dist_attr: TensorDistAttr) -> None:
        self._hold(*_placed(value, dist_attr))

    @classmethod
    def from_local(
        cls,
        blocks: Mapping[int, Any],
        dist_attr: TensorDistAttr,
        shape: Sequence[int] | None = None,
    ) -> DistTensor:
        """Build a tensor from each process id's block, without padding.

        With several hosts, give `shape` and the blocks of this host's own devices.
        """
        return wrap(*storage_from_blocks(blocks, dist_attr, shape))

    @classmethod
    def from_jax(cls, array: Array) -> DistTensor:
        """Return a sharded JAX array as a tensor on the same devices, without a copy."""
        if not isinstance(array, Array) or native.is_traced(array):
            raise TypeError(
                f"from_jax reads the devices of a concrete jax.Array, got {type(array).__name__}. "
                "Use DistTensor(value, dist_attr), which also works under jax.jit."
            )
        layout = native.layout_of(array)
        if layout is None:
            raise ValueError(f"No layout matches {array.sharding}. Use a plain NamedSharding.")
        spec = TensorSpec(array.shape, array.dtype, layout)
        return wrap(native.restored(array, spec), spec)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> DType:
        return self._leaf.dtype

    @property
    def dist_attr(self) -> TensorDistAttr:
        return self._dist_attr

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._dist_attr.placements

    @property
    def process_mesh(self) -> ProcessMesh:
        return self._dist_attr.process_mesh

    def reshard(
        self,
        target: TensorDistAttr | Placements,
        *,
        options: Options | None = None,
        donate: bool = False,
    ) -> DistTensor:
        """Return the same value in another layout, or this very tensor if it is already there.

        Args:
            target: A layout on any mesh, or placements on this tensor's mesh.
            options: How the move is planned.
            donate: Free this tensor's memory, after which it cannot be used.
        """
        storage, source = self._storage()
        if not isinstance(target, (TensorDistAttr, str)):
            target = as_dist_attr(target, source.process_mesh)
        prepared = prepare_one(
            source, target, options and options_or_default(options), current_registry()
        )
        if prepared.only_program and not (donate or isinstance(storage, Tracer)):
            return wrap(prepared.only_program(storage)[0], prepared.routes[0].result)
        if native.is_traced(storage):
            route = prepared.routes[0]
            moved = gradients.moved_under_trace([storage], ((source, route.result),), route.options)
            return wrap(moved[0], route.result)
        return moved_tensors(prepared, [self], donate)[0]

    def local(self, process: int) -> Array:
        """Return a process's block, on its device and without padding."""
        return block_of(*self._storage(), process)

    def numpy(self) -> host.HostArray:
        """Return the whole value, with Partial reduced. With several hosts, all must call it."""
        storage, spec = self._storage()
        if native.is_traced(storage):
            raise TypeError(
                "A traced DistTensor has no value yet. Use to_jax() under jit or grad, or run "
                "jax.numpy code on it through reshard.spmd."
            )
        layout, must_agree = with_placement(spec.dist_attr, spec.geometry.partial_axes), False
        if jax.process_count() > 1:
            layout = replicated(one_device_per_host())
            # A value that every host holds already can be read by one of them alone.
            plan = plan_move(spec, with_layout(spec, layout), options_or_default(None))
            must_agree = bool(plan.received_bytes)
        with jax.core.eval_context():
            prepared = prepare_one(spec, layout, None, current_registry(), must_agree)
            return host.value_of(prepared.run([storage])[0], prepared.routes[0].result)

    def to_jax(self) -> Array:
        """Return the tensor as a sharded JAX array, without a copy."""
        storage, spec = self._storage()
        if not spec.geometry.is_plain:
            raise ValueError(
                f"JAX cannot express the layout {spec.dist_attr} of shape {spec.shape}: it has no "
                "Partial, uneven or fused shards. Reshard to an even layout first, such as "
                f"tensor.reshard('{replicated(spec.process_mesh)}'), or use numpy()."
            )
        return storage

    def block_until_ready(self) -> DistTensor:
        (self._leaf if self._checked else self._storage()[0]).block_until_ready()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> host.HostArray:
        if copy is False:
            raise ValueError("A DistTensor's blocks lie on devices; a NumPy array needs a copy.")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        dtype = getattr(self._leaf, "dtype", type(self._leaf).__name__)
        return f"DistTensor(shape={self._shape}, dtype={dtype}, dist_attr={self._dist_attr!r})"

    def tree_flatten(self) -> tuple[tuple[Any], tuple[tuple[int, ...], TensorDistAttr]]:
        return (self._leaf,), (self._shape, self._dist_attr)

    @classmethod
    def tree_unflatten(
        cls, layout: tuple[tuple[int, ...], TensorDistAttr], leaves: Sequence[Any]
    ) -> DistTensor:
        tensor = object.__new__(cls)
        (tensor._leaf,), (tensor._shape, tensor._dist_attr), tensor._checked = leaves, layout, None
        return tensor

    def _hold(self, storage: Array, spec: TensorSpec) -> None:
        """Become the tensor around storage that is known to fit `spec`."""
        self._leaf, self._checked = storage, spec
        self._shape, self._dist_attr = spec.shape, spec.dist_attr

    def _spec(self) -> TensorSpec:
        return self._checked or _spec(self._shape, self.dtype, self._dist_attr)

    def _storage(self) -> tuple[Array, TensorSpec]:
        """Return the leaf, checked and on its devices, with the spec that it stores."""
        leaf, spec = self._leaf, self._checked
        is_array = spec is not None or isinstance(leaf, Array)
        if is_array and not isinstance(leaf, Tracer) and leaf.is_deleted():
            raise RuntimeError(
                "This DistTensor was donated and freed. Use the result of that call."
            )
        if (spec or leaf).dtype.itemsize >= 8:
            host.check_width(leaf.dtype)
        if spec is None:
            spec = self._spec()
            self._hold(leaf := native.restored(leaf, spec), spec)
        return leaf, spec

    def _apply(
        self, function: Callable[..., Any], *others: Any, static: tuple[Any, ...] = ()
    ) -> Any:
        operands = [
            storage_of(x) if isinstance(x, DistTensor) else (x, None) for x in (self, *others)
        ]
        array, spec = evaluated(function, operands, static)
        return array if spec is None else wrap(array, spec)


# The package's way into a tensor. They are functions so that they are no part of its public face.
hold, spec_of, storage_of = DistTensor._hold, DistTensor._spec, DistTensor._storage  # noqa: SLF001


def wrap(storage: Array, spec: TensorSpec) -> DistTensor:
    """Return a tensor around storage that is known to fit `spec`."""
    tensor = object.__new__(DistTensor)
    hold(tensor, storage, spec)
    return tensor


def adopted(value: Any) -> Any:
    """Return a JAX array that lies on several devices as a tensor, and anything else as it is."""
    if type(value) is DistTensor or not isinstance(value, Array) or native.is_traced(value):
        return value
    is_plain = not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    return DistTensor.from_jax(value) if is_plain and native.spread_layout_of(value) else value


_spec = functools.lru_cache(maxsize=4096)(TensorSpec)


def moved_tensors(
    prepared: PreparedMove, tensors: Sequence[DistTensor], donate: bool
) -> list[DistTensor]:
    """Run a move eagerly. If it fails, a tensor that it has freed takes on its new layout."""
    storages = [storage_of(tensor)[0] for tensor in tensors]
    donation = Donation(storages) if donate else None
    try:
        results = zip(
            tensors, storages, prepared.run(storages, donation), prepared.routes, strict=True
        )
        return [
            same if new is old else wrap(new, route.result) for same, old, new, route in results
        ]
    except BaseException:
        for number, result in donation.moved.items() if donation else ():
            if storages[number].is_deleted():
                hold(tensors[number], result, prepared.routes[number].result)
        raise


@moved_by.register
def _moved_by(tensor: DistTensor, function: ReshardFunction, move: Move) -> DistTensor:
    prepared, (storage, _) = prepare_step(function, move, context()), storage_of(tensor)
    if native.is_traced(storage):
        return wrap(gradients.run_under_trace(prepared, [storage])[0], move.target)
    return moved_tensors(prepared, [tensor], donate=False)[0]


def _placed(value: Any, dist_attr: TensorDistAttr) -> tuple[Array, TensorSpec]:
    """Return storage of its own for a whole value."""
    if not isinstance(value, Array | DistTensor):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
    if isinstance(value, Array) and not native.is_traced(value):
        TensorSpec(value.shape, value.dtype, dist_attr)
        value = adopted(value)
        if isinstance(value, Array) and jax.process_count() > 1:
            value = np.asarray(value)
    if isinstance(value, np.ndarray):
        spec = TensorSpec(value.shape, host.narrowed_dtype(value), dist_attr)
        return host.storage_from_reader(spec, value.__getitem__), spec
    spec = TensorSpec(value.shape, value.dtype, dist_attr)
    if isinstance(value, DistTensor):
        moved = value.reshard(dist_attr)
        return storage_of(moved)[0].copy() if moved is value else storage_of(moved)[0], spec
    whole = with_layout(spec, with_placement(spec.dist_attr, spec.geometry.partial_axes))
    return storage_of(wrap(native.storage_from_array(value, whole), whole).reshard(spec.dist_attr))
