"""`DistTensor`: a tensor whose blocks lie on the devices of a mesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding, get_abstract_mesh
from jax.tree_util import FlattenedIndexKey, GetAttrKey

from reshard.devices.arrays import host_memory_of, in_memory, is_traced, typed_as, with_sharding
from reshard.devices.compile_only import check_can_run
from reshard.functions.base import ReshardFunction, moved_by
from reshard.functions.registry import current_registry
from reshard.functions.step import Move
from reshard.hardware.options import Options, options_or_default
from reshard.ir.markers import is_inside_spmd
from reshard.layout.changes import with_placement
from reshard.layout.dist_attr import (
    Placements,
    TensorDistAttr,
    as_dist_attr,
    as_layout,
    on_explicit_axes,
    replicated,
)
from reshard.layout.dtypes import DType
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Placement
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.routing import context
from reshard.runtime.donation import Donation
from reshard.runtime.prepared import Handover, prepare, prepare_one, prepare_step
from reshard.storage import gradients, host, native
from reshard.storage.blocks import block_of, storage_from_blocks
from reshard.storage.locations import (
    Location,
    location_of_layout,
    location_of_sharding,
    sharding_at,
    spec_at,
)
from reshard.storage.replicas import check_same_values
from reshard.storage.whole import whole_value
from reshard.tensor.dist_array import DistArray, is_dist_array, operand_of, sealed, unsealed
from reshard.tensor.operators import Operators, evaluated
from reshard.utils import compat
from reshard.utils.caches import cached
from reshard.utils.display import Printed

_AuxData: TypeAlias = tuple[tuple[int, ...], TensorDistAttr, bool]
_Tracer = compat.Tracer
_PLAIN_KEY, _WHOLE_KEY = FlattenedIndexKey(0), GetAttrKey("whole")
"""They differ so that no library which saves leaves by path takes stored blocks for a value."""


@jax.tree_util.register_pytree_with_keys_class
class DistTensor(Operators, Printed):
    """A tensor laid out by a `TensorDistAttr`. It is a pytree whose one leaf reads as its value.

    Args:
        value: The whole tensor: a NumPy or JAX array, or nested lists. It is copied, and 64-bit
            data is narrowed unless `jax_enable_x64` is on.
        dist_attr: Its layout. Each device receives only its own block.
    """

    __slots__ = (
        "__weakref__",
        "_checked",
        "_dist_attr",
        "_fault",
        "_host_memory",
        "_is_plain",
        "_leaf",
        "_shape",
        "_sharding",
    )
    _leaf: Any
    """The storage if it is checked, and otherwise what the pytree was last given."""
    _shape: tuple[int, ...]
    _dist_attr: TensorDistAttr
    _checked: TensorSpec | None
    """The spec, once the leaf is known to fit it."""
    _is_plain: bool
    """Whether the storage is the value, so that it can serve as the pytree's leaf."""
    _fault: str | None
    """Why the storage was freed, if not by a donation."""
    _host_memory: str | None
    """The kind of memory that the checked leaf is offloaded to."""
    _sharding: Sharding | None
    """The sharding of the array that it was made from, which `to_jax` gives back."""

    def __init__(self, value: Any, dist_attr: TensorDistAttr | NamedSharding) -> None:
        layout = as_layout(dist_attr)
        self._hold(*_placed_alike(value, layout), layout.process_mesh.explicit_axes)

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
        layout = as_layout(dist_attr) if isinstance(dist_attr, NamedSharding) else dist_attr
        return wrap(*storage_from_blocks(blocks, layout, shape), layout.process_mesh.explicit_axes)

    @classmethod
    def from_jax(cls, array: Array) -> DistTensor:
        """Return a sharded JAX array as a tensor in the same memory.

        An `unreduced` array becomes a Partial, and is the only kind that is copied.
        """
        if not isinstance(array, Array) or is_traced(array):
            raise TypeError(
                f"from_jax reads the devices of a concrete jax.Array, got {type(array).__name__}. "
                "Use DistTensor(value, dist_attr), which also works under jax.jit."
            )
        location = location_of_sharding(array.sharding, array.ndim)
        spec = _spec(array.shape, array.dtype, location.layout)
        named = array.sharding if isinstance(array.sharding, NamedSharding) else None
        tensor = object.__new__(cls)
        hold(
            tensor,
            native.as_storage(array, spec),
            spec,
            location.explicit_axes,
            location.host_memory,
            named,
        )
        return tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the whole value, as for a JAX array. Replicas and padding do not count."""
        return self.size * self.dtype.itemsize

    @property
    def dtype(self) -> DType:
        return self._leaf.dtype

    @property
    def weak_type(self) -> bool:
        """Whether its dtype gives way to that of other operands, as a Python number's does."""
        return getattr(self._leaf, "weak_type", False)

    @property
    def dist_attr(self) -> TensorDistAttr:
        return self._dist_attr

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._dist_attr.placements

    @property
    def process_mesh(self) -> ProcessMesh:
        return self._dist_attr.process_mesh

    @property
    def storage(self) -> Array:
        """All blocks as one JAX array, without a copy: padded, in device order, and as terms."""
        return self._stored()[0]

    def reshard(
        self,
        target: TensorDistAttr | Placements | Sharding,
        *,
        options: Options | None = None,
        donate: bool = False,
    ) -> Any:
        """Return the same value in another layout, in memory of its own unless it is donated.

        Args:
            target: A layout on any mesh, or placements on this tensor's mesh. A JAX sharding
                gives a `jax.Array`.
            options: How the move is planned.
            donate: Free this tensor's memory, after which it cannot be used.
        """
        storage, source = self._stored()
        if isinstance(target, str):
            explicit_axes = self._dist_attr.process_mesh.explicit_axes
        elif isinstance(target, Sharding):
            return self._moved_to(location_of_sharding(target, self.ndim), options, donate)
        else:
            target = as_dist_attr(target, self._dist_attr.process_mesh)
            explicit_axes = target.process_mesh.explicit_axes
        if not (donate or self._host_memory or isinstance(storage, _Tracer) or storage.weak_type):
            chosen = options and options_or_default(options)
            prepared = prepare_one(source, target, chosen, current_registry())
            if prepared.only_program:
                result = prepared.routes[0].result
                return wrap(prepared.only_program(storage)[0], result, explicit_axes)
        layout = as_dist_attr(target, self._dist_attr.process_mesh)
        return self._moved_to(location_of_layout(layout, self._host_memory), options, donate)

    def _moved_to(self, location: Location, options: Options | None, donate: bool) -> Any:
        storage, source = self._stored()
        target, chosen = spec_at(self._shape, source.dtype, location), options_or_default(options)
        if is_traced(storage):
            (moved,) = gradients.moved_under_trace([storage], ((source, target),), chosen)
            return handed(typed_as(storage, moved), target, source.dtype, location)
        offloaded = frozenset([0] if self._host_memory or location.host_memory else [])
        handover = Handover((sharding_at(target, source.dtype, location),), offloaded)
        prepared = prepare(("",), ((source, target),), chosen, context(), handover)
        donation = Donation([storage]) if donate else None
        try:
            (moved,) = prepared.run([storage], donation)
            is_there = moved is storage and location == self._location()
            return (
                self
                if is_there
                else handed(typed_as(storage, moved), target, source.dtype, location)
            )
        except BaseException:
            if donation and storage.is_deleted():
                self._take_over(typed_as(storage, donation.moved[0]), target, location)
            raise

    def local(self, process: int) -> Array:
        """Return a process's block, on its device and without padding."""
        return block_of(*self._storage(), process)

    def numpy(self) -> host.HostArray:
        """Return the whole value, with Partial reduced. All hosts call it, unless each has it."""
        return whole_value(*self._storage())

    def to_jax(self) -> Array:
        """Return the tensor as a sharded JAX array, without a copy.

        Its axes are `Explicit` if those of the tensor's mesh are, or those of `jax.set_mesh`.
        """
        storage, spec = self._stored()
        if self._sharding is not None:
            return native.as_array(storage, spec, self._sharding, spec.dtype)
        if not spec.geometry.is_plain:
            raise ValueError(
                f"JAX cannot express the layout {spec.dist_attr} of shape {spec.shape}: it has no "
                "Partial, uneven or fused shards. Reshard to an even layout first, such as "
                f"tensor.reshard('{replicated(spec.process_mesh)}'), or use numpy()."
            )
        mesh, ambient = self.process_mesh, get_abstract_mesh()
        # jit cannot tell equal meshes apart, so a traced tensor's may be that of an earlier call.
        explicit_axes = () if is_traced(storage) else mesh.explicit_axes
        if (ambient.axis_names, ambient.axis_sizes) == (mesh.dim_names, mesh.shape):
            explicit_axes = explicit_axes or ambient.explicit_axes
        if not explicit_axes:
            return storage
        sharding = native.sharding_of(spec, explicit_axes, self._host_memory)
        return (jax.device_put if is_traced(storage) else with_sharding)(storage, sharding)

    def block_until_ready(self) -> DistTensor:
        (self._leaf if self._checked else self._stored()[0]).block_until_ready()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> host.HostArray:
        if copy is False:
            raise ValueError("A DistTensor's blocks lie on devices; a NumPy array needs a copy.")
        return np.asarray(self.numpy(), dtype)

    @property
    def __jax_array__(self) -> Callable[[], Array]:
        """It lets `jax.numpy` take a scalar, such as a loss. A larger tensor needs `spmd`."""
        if self._shape or not self._is_plain:
            raise AttributeError("__jax_array__")
        return self.to_jax

    def __repr__(self) -> str:
        dtype = getattr(self._leaf, "dtype", type(self._leaf).__name__)
        return f"DistTensor(shape={self._shape}, dtype={dtype}, dist_attr={self._dist_attr!r})"

    def tree_flatten(self) -> tuple[tuple[Any], _AuxData]:
        is_bare = self._checked is not None and not self._is_plain
        leaf = sealed(self._leaf, self._spec()) if is_bare else self._leaf
        return (leaf,), (self._shape, self._dist_attr, self._is_plain)

    def tree_flatten_with_keys(self) -> tuple[Any, _AuxData]:
        (leaf,), static = self.tree_flatten()
        return ((_PLAIN_KEY if self._is_plain else _WHOLE_KEY, leaf),), static

    @classmethod
    def tree_unflatten(cls, layout: _AuxData, leaves: Sequence[Any]) -> DistTensor:
        tensor = object.__new__(cls)
        (tensor._leaf,), (tensor._shape, tensor._dist_attr, tensor._is_plain) = leaves, layout
        tensor._checked = tensor._host_memory = tensor._sharding = tensor._fault = None
        # JAX's loops need a leaf of the same type in every turn, so a value is laid out at once.
        if not tensor._is_plain and tensor._holds_a_value_to_lay_out():
            tensor._stored()
        return tensor

    def _holds_a_value_to_lay_out(self) -> bool:
        leaf = self._leaf
        if not isinstance(leaf, Array | _Tracer) or leaf.shape != self._shape or is_inside_spmd():
            return False
        try:
            spec = self._spec()
        except (TypeError, ValueError):
            return False  # Such as a mask of a sum's elements. It can still be read as a leaf.
        return not is_dist_array(leaf) or jax.typeof(leaf).spec != spec

    def _hold(
        self,
        storage: Array,
        spec: TensorSpec,
        explicit_axes: tuple[str, ...] = (),
        host_memory: str | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        """Become the tensor around storage that is known to fit `spec`."""
        self._leaf, self._checked, self._shape = storage, spec, spec.shape
        self._dist_attr = on_explicit_axes(spec.dist_attr, explicit_axes)
        self._host_memory, self._sharding, self._fault = host_memory, sharding, None
        self._is_plain = spec.geometry.is_plain

    def _take_over(self, moved: Array, spec: TensorSpec, location: Location) -> None:
        """Become what this tensor was moved to, since a call that freed it has failed."""
        self._hold(
            native.as_storage(moved, spec), spec, location.explicit_axes, location.host_memory
        )

    def _spoil(self, fault: str) -> None:
        """Free the storage, which no longer holds the value. Any use raises `fault`."""
        storage = unsealed(self._leaf) if is_dist_array(self._leaf) else self._leaf
        if not storage.is_deleted():
            storage.delete()
        self._fault = fault

    def _spec(self) -> TensorSpec:
        return self._checked or _spec(self._shape, self.dtype, self._dist_attr)

    def _location(self) -> Location:
        return location_of_layout(
            self._dist_attr, self._host_memory if self._checked else _host_memory(self._leaf)
        )

    def _is_whole(self) -> bool:
        return self._leaf is not None

    def _storage(self) -> tuple[Array, TensorSpec]:
        storage, spec = self._stored()
        return in_memory(storage, None) if self._host_memory else storage, spec

    def _stored(self) -> tuple[Array, TensorSpec]:
        """Return the storage, checked and on its devices, with its spec. It may be offloaded."""
        leaf, spec = self._leaf, self._checked
        is_array = spec is not None or isinstance(leaf, Array)
        if is_array and not isinstance(leaf, _Tracer) and leaf.is_deleted():
            raise RuntimeError(
                self._fault or "This DistTensor was donated and freed. Use the result of that call."
            )
        if (spec or leaf).dtype.itemsize >= 8:
            host.check_width(leaf.dtype)
        if spec is not None:
            return leaf, spec
        storage = _storage_of_leaf(leaf, spec := self._spec())
        # The trace that is running may end before the one that this tensor belongs to.
        if not is_traced(storage) or (is_traced(leaf) and not is_dist_array(leaf)):
            self._hold(storage, spec, self.process_mesh.explicit_axes, _host_memory(storage))
        return storage, spec

    def _apply(
        self, function: Callable[..., Any], *others: Any, static: tuple[Any, ...] = ()
    ) -> Any:
        array, spec = evaluated(function, [*map(operand_of, (self, *others))], static)
        return array if spec is None else wrap(array, spec, self.process_mesh.explicit_axes)


# The package's way into a tensor. They are functions so that they are no part of its public face.
hold, take_over, _is_whole = DistTensor._hold, DistTensor._take_over, DistTensor._is_whole  # noqa: SLF001
spec_of, location_of = DistTensor._spec, DistTensor._location  # noqa: SLF001
storage_of, stored, spoil = DistTensor._storage, DistTensor._stored, DistTensor._spoil  # noqa: SLF001


def is_tensor(x: object) -> bool:
    """Whether this is a tensor with its leaf, which a filter such as Equinox's may take out."""
    return isinstance(x, DistTensor) and _is_whole(x)


def as_tensor(x: Any) -> Any:
    """Return a tensor's leaf as a tensor again, and anything else as it is."""
    if not is_dist_array(x):
        return x
    storage, spec = operand_of(x)
    assert spec is not None
    return wrap(storage, spec)


def wrap(
    storage: Array,
    spec: TensorSpec,
    explicit_axes: tuple[str, ...] = (),
    host_memory: str | None = None,
) -> DistTensor:
    """Return a tensor around storage that is known to fit `spec`."""
    tensor = object.__new__(DistTensor)
    hold(tensor, storage, spec, explicit_axes, host_memory)
    return tensor


def handed(storage: Array, spec: TensorSpec, dtype: Any, location: Location) -> Any:
    """Return storage in the layout of `location` as the tensor or JAX array that it asks for."""
    if location.sharding is not None:
        return native.as_array(storage, spec, location.sharding, dtype)
    if not location.host_memory or is_traced(storage):
        return wrap(storage, spec, location.explicit_axes)
    return wrap(
        in_memory(storage, location.host_memory), spec, location.explicit_axes, location.host_memory
    )


def _storage_of_leaf(leaf: Any, spec: TensorSpec) -> Array:
    """Return the storage for a pytree leaf, which holds the value in whatever form."""
    if leaf.shape != spec.shape:
        raise ValueError(
            f"A DistTensor of shape {spec.shape} holds a leaf of shape {leaf.shape}. jax.tree.map "
            "keeps a tensor's shape and layout: use reshard.spmd for what changes the shape."
        )
    if is_dist_array(leaf) and jax.typeof(leaf).spec == spec:
        return native.restored(unsealed(leaf), spec)
    if spec.geometry.is_plain and not (is_dist_array(leaf) or isinstance(leaf, DistTensor)):
        return native.restored(leaf, spec)
    return _placed_alike(leaf, spec.dist_attr)[0]


def _host_memory(leaf: Any) -> str | None:
    leaf = leaf.storage if type(leaf) is DistArray else leaf
    is_concrete = isinstance(leaf, Array) and not is_traced(leaf)
    return host_memory_of(leaf.sharding) if is_concrete else None


_spec = cached(4096)(TensorSpec)


@moved_by.register
def _moved_by(tensor: DistTensor, function: ReshardFunction, move: Move) -> DistTensor:
    prepared, (storage, _) = prepare_step(function, move, context()), storage_of(tensor)
    run = functools.partial(gradients.run_under_trace, prepared)
    (moved,) = (run if is_traced(storage) else prepared.run)([storage])
    return wrap(typed_as(storage, moved), move.target, tensor.process_mesh.explicit_axes)


def _placed_alike(value: Any, dist_attr: TensorDistAttr) -> tuple[Array, TensorSpec]:
    """As `placed`, for any kind of value. Hosts check that their copies of it are equal."""
    array = as_tensor(value)
    if not isinstance(array, Array | DistTensor):
        try:
            array = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
    if not isinstance(array, DistTensor):
        check_same_values([dist_attr], [""], [array])
    storage, spec = placed(array, dist_attr)
    return typed_as(value, storage), spec


def placed(value: Any, dist_attr: TensorDistAttr) -> tuple[Array, TensorSpec]:
    """Return storage of its own for a tensor, or for a whole NumPy or JAX array."""
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if isinstance(value, Array) and not is_traced(value):
        _spec(value.shape, value.dtype, dist_attr)
        check_can_run()
        if value.sharding.num_devices > 1:
            value = DistTensor.from_jax(value)
        elif jax.process_count() > 1:
            value = jax.device_get(value)
        else:
            value = in_memory(value, None)
    if isinstance(value, np.ndarray):
        spec = _spec(value.shape, host.narrowed_dtype(value), dist_attr)
        return host.storage_from_reader(spec, value.__getitem__), spec
    spec = _spec(value.shape, value.dtype, dist_attr)
    if isinstance(value, DistTensor):
        return storage_of(value.reshard(dist_attr))[0], spec
    whole = with_layout(spec, with_placement(spec.dist_attr, spec.geometry.partial_axes))
    tensor = wrap(native.storage_from_array(value, whole), whole)
    return storage_of(tensor if whole == spec else tensor.reshard(spec.dist_attr))
