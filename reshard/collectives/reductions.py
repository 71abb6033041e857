"""What each reduce type means. Every algorithm encodes, combines and decodes through this."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from reshard.layout import dtypes
from reshard.layout.dtypes import DType
from reshard.layout.placements import ReduceType

SUM, AVG, MAX, MIN, PROD, ANY, ALL = ReduceType

_OPERATORS: dict[ReduceType, Callable[[Array, Array], Array]] = {
    SUM: jnp.add,
    MAX: jnp.maximum,
    MIN: jnp.minimum,
    PROD: jnp.multiply,
}


@attrs.frozen(cache_hash=True)
class Reduction:
    """`terms` arrays of `dtype` reduced to one, as a sum, max, min or prod of encoded terms."""

    reduce_type: ReduceType
    dtype: DType
    terms: int
    accumulate_dtype: DType | None = None

    @functools.cached_property
    def operator(self) -> ReduceType:
        if self.dtype == np.bool_:
            return MAX if self.reduce_type in (ANY, MAX) else MIN
        return SUM if self.reduce_type is AVG else self.reduce_type

    @functools.cached_property
    def wire_dtype(self) -> DType:
        kind, bits = dtypes.kind(self.dtype), dtypes.bits(self.dtype)
        if kind == "bool":
            return np.dtype(np.uint8)
        if self._is_keyed:
            return np.dtype(f"int{bits if bits > 8 else 32}")
        if kind == "int" and bits < 32 and self.reduce_type is AVG:
            return np.dtype(np.int32)
        if kind == "int" and bits < 8:
            return np.dtype(np.int8)
        widen = self.reduce_type is AVG or self.accumulate_dtype is not None
        widen = widen or dtypes.has_narrow_range(self.dtype)
        return np.dtype(np.float32) if widen and dtypes.is_narrow_float(self.dtype) else self.dtype

    @property
    def wire_itemsize(self) -> int:
        """The bytes that stand for one element."""
        return self.wire_dtype.itemsize * (2 if self._is_split else 1)

    @property
    def encodes(self) -> bool:
        return self.wire_dtype != self.dtype or self._is_split or self._headroom > 1

    @property
    def decodes(self) -> bool:
        return self.encodes or self.reduce_type is AVG

    @property
    def of_encoded(self) -> Reduction:
        """The reduction that combines terms which are encoded already, and leaves them so."""
        return Reduction(self.operator, self.wire_dtype, 1)

    @property
    def _is_keyed(self) -> bool:
        """pmax and pmin drop NaN, so floats are compared as integers that sort the same way."""
        return self.operator in (MAX, MIN) and dtypes.kind(self.dtype) == "float"

    @property
    def _is_split(self) -> bool:
        """Wide integers have no wider type to sum in, so they sum quotients and remainders."""
        wide = dtypes.kind(self.dtype) == "int" and dtypes.bits(self.dtype) >= 32
        return wide and self.reduce_type is AVG

    @property
    def _headroom(self) -> int:
        """The power of two that divides an average's terms, so that their sum cannot overflow."""
        is_tight = dtypes.is_inexact(self.dtype) and not dtypes.has_narrow_range(self.dtype)
        return 1 << (self.terms - 1).bit_length() if is_tight and self.reduce_type is AVG else 1

    def encode(self, x: Array) -> Array:
        """Return the terms to combine. Only the last dim may grow."""
        if self._is_keyed:
            x = x if dtypes.bits(self.dtype) > 8 else x.astype(np.float32)
            limits = np.iinfo(self.wire_dtype)
            nan = np.array(limits.max if self.operator is MAX else limits.min, self.wire_dtype)
            return jnp.where(x != x, nan, _mirrored(lax.bitcast_convert_type(x, self.wire_dtype)))
        if self._is_split:
            terms = np.array(self.terms, self.dtype)
            return jnp.concatenate([lax.div(x, terms), lax.rem(x, terms)], axis=-1)
        x = x.astype(self.wire_dtype)
        return divided(x, self._headroom) if self._headroom > 1 else x

    def combine(self, a: Array, b: Array) -> Array:
        return _OPERATORS[self.operator](a, b)

    def decode(self, y: Array) -> Array:
        """Return the result, given all terms combined. An average is divided here."""
        if self._is_keyed:
            source = self.dtype if dtypes.bits(self.dtype) > 8 else np.float32
            y = lax.bitcast_convert_type(_mirrored(y), source)
        elif self._is_split:
            quotients, remainders = jnp.split(y, 2, axis=-1)
            y = _integer_mean(quotients, remainders, self.terms)
        elif self.reduce_type is AVG and self.terms != self._headroom:
            y = divided(y, self.terms / self._headroom if self._headroom > 1 else self.terms)
        return y.astype(self.dtype)


def divided(x: Array, count: float) -> Array:
    """Return `x / count`, correctly rounded; integers are truncated toward zero."""
    if dtypes.kind(x.dtype) == "int":
        return lax.div(x, np.array(count, x.dtype))
    if dtypes.kind(x.dtype) == "complex":
        return lax.complex(divided(x.real, count), divided(x.imag, count))
    if math.frexp(count)[0] == 0.5:
        return x / count
    # XLA would multiply by a rounded reciprocal if it could see that the divisor is constant.
    quotient = x / jnp.where(x == x, np.array(count, x.dtype), np.array(1, x.dtype))
    if count >= 1:
        return quotient
    # An average of finite terms is finite, although its rounding may say otherwise.
    most = ml_dtypes.finfo(x.dtype).max
    return jnp.where(jnp.isinf(x), x, jnp.clip(quotient, -most, most))


def _mirrored(bits: Array) -> Array:
    """Turn sign-and-magnitude bits into integers of the same order, and back."""
    return jnp.where(bits < 0, bits ^ np.array(np.iinfo(bits.dtype).max, bits.dtype), bits)


def _integer_mean(quotients: Array, remainders: Array, terms: int) -> Array:
    count = np.array(terms, quotients.dtype)
    mean, left = quotients + lax.div(remainders, count), lax.rem(remainders, count)
    too_high, too_low = (mean > 0) & (left < 0), (mean < 0) & (left > 0)
    return mean - too_high.astype(mean.dtype) + too_low.astype(mean.dtype)


def identity(reduce_type: ReduceType, dtype: DType) -> np.ndarray[Any, Any]:
    """Return the term that changes nothing; for avg, the one that adds nothing."""
    if reduce_type in (SUM, AVG, ANY, PROD, ALL):
        return np.array(reduce_type in (PROD, ALL)).astype(dtype)
    if dtype == np.bool_:
        return np.array(reduce_type is MIN)
    if dtypes.kind(dtype) == "int":
        whole = ml_dtypes.iinfo(dtype)
        return np.array(whole.max if reduce_type is MIN else whole.min, dtype)
    infinity = np.array(np.inf if reduce_type is MIN else -np.inf).astype(dtype)
    if np.isinf(infinity):
        return infinity
    real = ml_dtypes.finfo(dtype)
    return np.array(real.max if reduce_type is MIN else real.min, dtype)


def as_terms(x: Array, reduce_type: ReduceType, rank: Array) -> Array:
    """Return the term of the member with this rank, such that all terms reduce to `x`."""
    if reduce_type not in (SUM, PROD):
        return x
    return lax.select(rank == 0, x, lax.full_like(x, identity(reduce_type, x.dtype)))
