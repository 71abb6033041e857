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
