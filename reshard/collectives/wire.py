"""Elements as the bits that travel.

XLA widens bfloat16 and float8 to move or copy them, which doubles the bytes and changes NaN
payloads. As unsigned integers they stay as they are.
"""

import numpy as np
from jax import Array, lax

from reshard.hardware.backends import Backend
from reshard.layout import dtypes
from reshard.layout.dtypes import DType


def travels_as_bits(dtype: DType) -> bool:
    return dtypes.bits(dtype) < 8 or (dtypes.is_narrow_float(dtype) and dtype != np.float16)


def is_converted(dtype: DType, as_bits: bool, backend: Backend) -> bool:
    """Return whether a step takes a pass over each block to change its type.

    An accelerator relabels whole bytes for free, and sums bfloat16 as it is.
    """
    if backend.widens_bfloat16 or dtypes.bits(dtype) < 8:
        return travels_as_bits(dtype)
    return travels_as_bits(dtype) and not as_bits and dtype.itemsize == 1


def to_bits(x: Array) -> Array:
    if not travels_as_bits(x.dtype):
        return x
    unsigned = lax.bitcast_convert_type(x, np.dtype(f"uint{dtypes.bits(x.dtype)}"))
    return unsigned.astype(f"uint{8 * x.dtype.itemsize}")


def from_bits(x: Array, dtype: DType) -> Array:
    if not travels_as_bits(dtype):
        return x
    return lax.bitcast_convert_type(x.astype(f"uint{dtypes.bits(dtype)}"), dtype)
