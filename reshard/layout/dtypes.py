"""Which element types can be laid out, and which reductions each can have."""

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from reshard.layout.placements import ReduceType
from reshard.utils.caches import cached

DTypeKind: TypeAlias = Literal["bool", "int", "float", "complex"]
DType: TypeAlias = np.dtype[Any]

_ARITHMETIC = (ReduceType.SUM, ReduceType.AVG, ReduceType.PROD)
_ORDERED = (ReduceType.MAX, ReduceType.MIN)
_REDUCE_TYPES: dict[DTypeKind, tuple[ReduceType, ...]] = {
    "bool": (ReduceType.ANY, ReduceType.ALL, ReduceType.PROD, *_ORDERED),
    "int": _ARITHMETIC + _ORDERED,
    "float": _ARITHMETIC + _ORDERED,
    "complex": _ARITHMETIC,
}


def as_dtype(value: Any) -> DType:
    """Return `value` as a NumPy dtype that collectives carry correctly."""
    try:
        dtype = np.dtype(value).newbyteorder("=") if value is not None else None
    except (TypeError, SyntaxError):
        dtype = None
    if dtype is None:
        hint = "jax.random.key_data(key)" if "key" in str(value) else "a name such as 'float32'"
        raise TypeError(f"{value!r} is not a dtype that can be laid out. Use {hint}.")
    if bits(dtype) not in (4, 8, 16, 32, 64) and dtype != np.complex128:
        raise TypeError(f"Collectives cannot carry {dtype}. Convert it to a common number type.")
    return np.dtype(dtype.type)


@cached(256)
def kind(dtype: DType) -> DTypeKind:
    if dtype.kind == "b":
        return "bool"
    if dtype.name.startswith(("int", "uint")):
        return "int"
    if dtype.name.startswith(("float", "bfloat")):
        return "float"
    if dtype.kind == "c":
        return "complex"
    raise TypeError(f"A tensor holds numbers or bools, not {dtype}. Convert it first.")


@cached(256)
def bits(dtype: DType) -> int:
    """Return the width of one element; NumPy stores the narrowest ones in a whole byte."""
    if kind(dtype) == "int":
        return int(ml_dtypes.iinfo(dtype).bits)
    return int(ml_dtypes.finfo(dtype).bits) if kind(dtype) == "float" else 8 * dtype.itemsize


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in ("float", "complex")


def is_narrow_float(dtype: DType) -> bool:
    """Whether this is a float of under 32 bits, for which every rounding is felt."""
    return kind(dtype) == "float" and bits(dtype) < 32


def has_narrow_range(dtype: DType) -> bool:
    """Whether this is a float that overflows long before float32 does, as float16 does at 65504."""
    return kind(dtype) == "float" and ml_dtypes.finfo(dtype).maxexp < 128


@cached(256)
def check_reduce_type(dtype: DType, reduce_type: ReduceType) -> None:
    has_zero = np.zeros(()).astype(dtype) == 0  # float8_e8m0fnu has only powers of two.
    allowed = _REDUCE_TYPES[kind(dtype)] if has_zero else _ORDERED
    if reduce_type not in allowed:
        raise ValueError(
            f"A tensor of {dtype} cannot be Partial({reduce_type.value!r}). "
            f"Use one of {', '.join(allowed)}, or convert the dtype."
        )
