"""The element types of safetensors, by the codes that its headers use, such as `BF16`."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from reshard.layout import dtypes
from reshard.layout.dtypes import DType
from reshard.storage.host import HostArray

FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)
"""It takes a byte in NumPy. A file has two to a byte, the first in the low four bits."""

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F4": FLOAT4,
}

CODES = {dtype: code for code, dtype in DTYPES.items()}
FLOATS = {
    dtype.name: dtype
    for code, dtype in DTYPES.items()
    if dtypes.kind(dtype) == "float" and code not in ("F4", "F8_E8M0")
}
"""The types to cast to, by name. Left out are the two that serve only as parts of block formats."""

UNREADABLE_BITS = {"F6_E2M3": 6, "F6_E3M2": 6}
"""The width of each valid type that no DistTensor can have. Such tensors are only listed."""


def code_bits(code: str) -> int:
    return UNREADABLE_BITS.get(code) or dtypes.bits(DTYPES[code])


def file_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    """Return the size of an array in a file.

    >>> file_bytes((3, 2), FLOAT4)
    3
    """
    return math.prod(shape) * dtypes.bits(dtype) // 8


def cast(value: HostArray, dtype: DType) -> HostArray:
    """Return an array in another dtype. Floats round to the nearest, and ties to even, as in JAX.

    >>> cast(np.array([257, 259], np.float32), DTYPES["BF16"]).tolist()
    [256.0, 260.0]
    """
    if value.dtype == dtype:
        return value
    # JAX rounds float64 to 16 bits by way of float32. For a narrow float that way is exact, and
    # NumPy has no direct cast between some of them.
    is_to_half = dtypes.kind(dtype) == "float" and dtype.itemsize == 2
    with np.errstate(all="ignore"):
        if is_to_half or dtypes.is_narrow_float(value.dtype):
            value = value.astype(np.float32, copy=False)
        return value.astype(dtype, copy=False)


def check_cast(name: str, before: HostArray, after: HostArray) -> HostArray:
    """Return `after`, unless the cast to its dtype did more to a float than round it."""
    if before.dtype == after.dtype or dtypes.kind(after.dtype) != "float":
        return after
    with np.errstate(all="ignore"):
        if np.isfinite(np.float32("nan").astype(after.dtype)):  # Such a type saturates.
            is_lost = ~(abs(before.astype(np.float64)) <= float(ml_dtypes.finfo(after.dtype).max))
        elif np.isfinite(after).all():
            return after
        else:
            is_lost = (np.isinf(before) != np.isinf(after)) | (np.isnan(before) != np.isnan(after))
    if is_lost.any():
        raise ValueError(
            f"{name!r} has the value {float(before[is_lost].flat[0]):g}, which does not fit in "
            f"{after.dtype}. Use a dtype with a wider range, or clip the values in a transform of "
            "reshard.load."
        )
    return after


def packed(value: HostArray) -> HostArray:
    """Return the bytes that a file holds for an array.

    >>> packed(np.array([0.5, 6.0], FLOAT4)).tobytes().hex()
    '71'
    """
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    return (data[0::2] & 0xF) | (data[1::2] << 4) if value.dtype == FLOAT4 else data


def unpacked_float4(data: HostArray) -> HostArray:
    """Return the two elements of each byte."""
    return np.stack([data & 0xF, data >> 4], axis=-1).reshape(-1).view(FLOAT4)
