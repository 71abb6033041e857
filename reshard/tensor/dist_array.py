"""`DistArray`: the pytree leaf of a tensor whose storage is not its value.

Padded, permuted or stacked storage would give wrong results to whatever maps over a tree. So such a
tensor shows a leaf that has the shape of the value, and computes as the value does. To JAX's
transformations that leaf is a type of its own ("hijax"), which is lowered to the bare storage. It
therefore passes through `jit`, `grad` or `scan` without a move.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import hijax
from jax.sharding import NamedSharding

from reshard.devices.arrays import copy_of, in_memory, is_traced
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import outside_set_mesh
from reshard.ir.markers import pin
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.dtypes import DType, is_inexact
from reshard.layout.spec import TensorSpec
from reshard.partitioner.storage_form import stacked_spec
from reshard.rules.strategies import nearest_plain
from reshard.storage.host import HostArray
from reshard.storage.whole import whole_value
from reshard.tensor.operators import Operators, evaluated
from reshard.utils import compat


@attrs.frozen(repr=False)
class DistArrayType(hijax.HiType):
    """What JAX knows of a `DistArray`.

    Attributes:
        stack: The leading dims that `vmap` or `scan` has added, to the value and to the storage.
    """

    spec: TensorSpec
    stack: tuple[int, ...] = ()
    weak_type: bool = False
    memory_space: Any = jax.memory.Space.Device

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, *self.spec.shape)

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sharding(self) -> NamedSharding:
        return self.lo_ty()[0].sharding.update(spec=jax.P(*[None] * self.ndim))

    @property
    def mat(self) -> Any:
        """The manual axes along which it varies, which JAX asks of every type."""
        return self.lo_ty()[0].manual_axis_type

    def str_short(self, *_: Any, **__: Any) -> str:
        return f"DistArray({self.dtype}{list(self.shape)} as {self.spec.dist_attr})"

    def __repr__(self) -> str:
        """It ends up in JAX's error for a function that takes only plain arrays."""
        return f"{self.str_short()}, a DistTensor's leaf (run this code under reshard.spmd)"

    def lo_ty(self) -> list[Any]:
        shape = (*self.stack, *self.spec.geometry.storage_shape)
        kind = {"weak_type": self.weak_type, "memory_space": self.memory_space}
        return [compat.ShapedArray(shape, self.dtype, **kind)]

    def lower_val(self, array: DistArray) -> list[Any]:
        return [array.storage]

    def raise_val(self, storage: Any) -> DistArray:
        return DistArray(storage, self.spec)

    def to_tangent_aval(self) -> Any:
        return self if is_inexact(self.dtype) else compat.ShapedArray(self.shape, jax.dtypes.float0)

    def vspace_zero(self) -> Any:
        sharding = _stack_sharding(self.spec, len(self.stack))
        return sealed(jnp.zeros(self.lo_ty()[0].shape, self.dtype, device=sharding), self.spec)

    def vspace_add(self, first: Any, second: Any) -> Any:
        """Cotangents are stored in a form that adds: see `reshard.storage.gradients`."""
        return sealed(unsealed(first) + unsealed(second), self.spec)

    def inc_rank(self, size: Any, dim: Any) -> DistArrayType:
        return self if _is_unmapped(dim) else attrs.evolve(self, stack=(size, *self.stack))

    def dec_rank(self, size: Any, dim: Any) -> DistArrayType:
        if _is_unmapped(dim):
            return self
        if not self.stack:
            raise ValueError(
                f"vmap and scan cannot take apart a DistTensor in the layout {self.spec.dist_attr}."
                " Map over its dims inside reshard.spmd."
            )
        return attrs.evolve(self, stack=self.stack[1:])

    def leading_axis_spec(self) -> Any:
        return 0


class DistArray(Operators, Array):  # type: ignore[misc]
    """Its operators keep the layout. Most `jax.numpy` functions first make it a plain array."""

    __slots__ = ("spec", "storage")

    def __init__(self, storage: Any, spec: TensorSpec) -> None:
        self.storage, self.spec = storage, spec

    @property
    def aval(self) -> DistArrayType:
        return _type_of(self.storage, self.spec)

    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.spec.dtype)
    ndim = property(lambda self: self.aval.ndim)
    size = property(lambda self: self.aval.size)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    weak_type = property(lambda self: self.aval.weak_type)

    sharding = None  # type: ignore[assignment]
    """JAX would take it for the storage's in `lower`, and for the value's in `jnp.zeros_like`."""

    def numpy(self) -> HostArray:
        return whole_value(*self._storage())

    def __array__(self, dtype: Any = None, context: Any = None, copy: Any = None) -> HostArray:
        return np.asarray(self.numpy(), dtype)

    def block_until_ready(self) -> DistArray:
        self.storage.block_until_ready()
        return self

    def copy_to_host_async(self) -> None:
        self.storage.copy_to_host_async()

    def delete(self) -> None:
        self.storage.delete()

    def is_deleted(self) -> bool:
        return self.storage.is_deleted()

    def _refuse_shards(self, *_: Any) -> Any:
        raise TypeError(
            f"A tensor in the layout {self.spec.dist_attr} of shape {self.spec.shape} has no "
            "shards that JAX could describe. To save it, use reshard.save or reshard.orbax. For "
            "its raw blocks, use tensor.storage."
        )

    addressable_shards = global_shards = property(_refuse_shards)
    is_fully_addressable = is_fully_replicated = property(_refuse_shards)
    addressable_data = _refuse_shards  # type: ignore[assignment]
    committed = True

    def __copy__(self) -> DistArray:
        return DistArray(copy_of(self.storage), self.spec)

    def __deepcopy__(self, _: Any) -> DistArray:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return DistArray, (self.storage, self.spec)

    def __repr__(self) -> str:
        return self.aval.str_short()

    def _storage(self) -> tuple[Array, TensorSpec]:
        """Return the storage in device memory, as that of one tensor even if it is a stack."""
        storage, stack = self.storage, self.aval.stack
        storage = storage if is_traced(storage) else in_memory(storage, None)
        if not stack:
            return storage, self.spec
        terms = range(len(self.spec.geometry.partial_axes))
        spec = _whole_stack(self.spec, stack)
        storage = jnp.moveaxis(storage, [len(stack) + dim for dim in terms], terms)
        return jax.device_put(storage, storage_sharding(spec)), spec

    def _apply(
        self, function: Callable[..., Any], *others: Any, static: tuple[Any, ...] = ()
    ) -> Any:
        array, spec = evaluated(function, [*map(operand_of, (self, *others))], static)
        return array if spec is None or spec.geometry.is_plain else sealed(array, spec)


def is_dist_array(x: object) -> bool:
    """Whether this is a `DistArray`, or a tracer of one."""
    return type(x) is DistArray or (is_traced(x) and type(jax.typeof(x)) is DistArrayType)


def sealed(storage: Array, spec: TensorSpec) -> Any:
    """Return storage as a `DistArray`, or traced storage as a tracer of one."""
    if not is_traced(storage):
        return DistArray(storage, spec)
    return _Seal(jax.typeof(storage), _type_of(storage, spec))(storage)


def unsealed(array: Any) -> Array:
    """Return the storage of a `DistArray`, or of a tracer of one."""
    return array.storage if type(array) is DistArray else _Unseal(jax.typeof(array))(array)


def operand_of(x: Any) -> tuple[Any, TensorSpec | None]:
    """Return the storage and the spec of anything that has a layout, or else itself and None."""
    x = _opened(x) if is_dist_array(x) else x
    return x._storage() if isinstance(x, Operators) else (x, None)  # noqa: SLF001


def _opened(array: Any) -> DistArray:
    """JAX must never get the result for a tracer, since it would not see the tracer inside."""
    return DistArray(unsealed(array), jax.typeof(array).spec)


def _as_plain(array: Any) -> Array:
    """Return the value as a `jax.Array`. It keeps the cuts that JAX can express."""
    storage, spec = operand_of(array)
    assert spec is not None
    return evaluated(_pinned, [(storage, spec)], (nearest_plain(spec).dist_attr,))[0]


def _pinned(x: Array, layout: TensorDistAttr) -> Array:
    return pin(x, layout, is_result=True)


def _type_of(storage: Any, spec: TensorSpec) -> DistArrayType:
    own = jax.typeof(storage)
    stack = own.shape[: own.ndim - len(spec.geometry.storage_shape)]
    return DistArrayType(spec, stack, own.weak_type, own.memory_space)


def _whole_stack(spec: TensorSpec, stack: Sequence[int]) -> TensorSpec:
    return functools.reduce(stacked_spec, reversed(stack), spec)


def _stack_sharding(spec: TensorSpec, dims: int) -> NamedSharding:
    own = storage_sharding(spec)
    return own.update(spec=jax.P(*[None] * dims, *own.spec))


def _is_unmapped(dim: int | None) -> bool:
    if dim:
        raise ValueError(
            f"vmap maps an uneven, fused or Partial DistTensor only along dim 0, got {dim}."
        )
    return dim is None


class _Identity(compat.HighPrimitive):
    """A primitive that changes only the type, so every transformation applies it again."""

    def __init__(self, old: Any, new: Any) -> None:
        self.in_avals, self.out_aval, self.params = (old,), new, {"old": old, "new": new}
        super().__init__()

    def forward(self, x: Any) -> Any:
        raise NotImplementedError

    def backward(self, x: Any) -> Any:
        raise NotImplementedError

    def vjp_fwd(self, _: Any, x: Any) -> tuple[Any, None]:
        return self(x), None

    def vjp_bwd_retval(self, _: None, cotangent: Any) -> tuple[Any]:
        return (self.backward(hijax.instantiate_zeros(cotangent)),)

    def jvp(self, primals: Any, tangents: Any) -> tuple[Any, Any]:
        return self(*primals), self.forward(hijax.instantiate_zeros(*tangents))

    def transpose(self, cotangent: Any, accumulator: Any) -> None:
        accumulator.accum(*self.vjp_bwd_retval(None, cotangent))


class _Seal(_Identity):
    def expand(self, storage: Array) -> DistArray:
        return DistArray(storage, self.out_aval.spec)

    def forward(self, storage: Array) -> Any:
        return sealed(storage, self.out_aval.spec)

    def backward(self, array: Any) -> Array:
        return unsealed(array)

    def batch(self, _: Any, operands: Any, dims: Any) -> tuple[Any, int | None]:
        (storage,), (dim,) = operands, dims
        if dim is None:
            return self(storage), None
        return self.forward(jnp.moveaxis(storage, dim, 0)), 0


class _Unseal(_Identity):
    def __init__(self, old: DistArrayType) -> None:
        super().__init__(old, old.lo_ty()[0])

    def expand(self, array: DistArray) -> Array:
        storage, own = array.storage, self.in_avals[0]
        # Ahead of time, this is all that tells the compiler how such an argument lies.
        if is_traced(storage) and not own.stack and own.memory_space is jax.memory.Space.Device:
            return _constrained(storage, storage_sharding(own.spec))
        return storage

    def forward(self, array: Any) -> Array:
        return unsealed(array)

    def backward(self, storage: Array) -> Any:
        return sealed(storage, self.in_avals[0].spec)

    def batch(self, _: Any, operands: Any, dims: Any) -> tuple[Any, int | None]:
        return unsealed(*operands), dims[0]


_constrained = outside_set_mesh(jax.lax.with_sharding_constraint)

_OTHER_METHODS = """
    all any argmax argmin argsort at clip conj conjugate copy cumprod cumsum diagonal dot flatten
    imag mT prod ravel real repeat round sort squeeze std swapaxes take tolist trace transpose var
    view
"""
"""Those of JAX's arrays that `Operators` lacks. They work on the value as a plain array."""


def _add_methods() -> None:
    """A tracer looks its methods up in its type, and its operators there as `_add` and so on."""

    def forward(name: str, convert: Callable[[Any], Any], is_property: bool) -> Any:
        if is_property:
            return lambda array: getattr(convert(array), name)
        return lambda array, *args, **kwargs: getattr(convert(array), name)(*args, **kwargs)

    for name in [*_OTHER_METHODS.split(), *vars(Operators)]:
        is_own, is_property = hasattr(Operators, name), name in ("T", "at", "imag", "mT", "real")
        method = forward(name, _opened if is_own else _as_plain, is_property)
        if not is_own:
            setattr(DistArray, name, property(method) if is_property else method)
        if not name.startswith("_"):
            kind = hijax.aval_property if is_property else hijax.aval_method
            setattr(DistArrayType, name, kind(method))
        elif name.startswith("__") and callable(getattr(Operators, name)):
            setattr(DistArrayType, f"_{name.strip('_')}", staticmethod(method))
    DistArrayType.__jax_array__ = hijax.aval_method(_as_plain)  # type: ignore[attr-defined]


_add_methods()
compat.let_act_as_arrays(DistArrayType)
hijax.register_hitype(DistArray, lambda array: array.aval)
