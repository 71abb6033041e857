"""What a program knows of its arguments, and how plain arrays get onto its mesh."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array
from jax.sharding import NamedSharding, Sharding

from reshard import compat
from reshard.layout.spec import TensorSpec
from reshard.storage.native import is_traced


class Plain(NamedTuple):
    """An argument that is not a distributed tensor.

    Attributes:
        sharding: How it is cut among devices, if it is.
        is_hidden: Whether a JAX transformation hides how it lies.
    """

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    sharding: Sharding | None = None
    is_hidden: bool = False


Argument: TypeAlias = TensorSpec | Plain


def plain_argument(x: Any) -> Plain:
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    sharding, is_hidden = None, False
    if not is_traced(x) or (x := compat.value_under(x)) is not None:
        sharding = getattr(x, "sharding", None)
    elif aval.sharding.mesh.explicit_axes:
        sharding = aval.sharding
    else:
        is_hidden = True
    cut = sharding if sharding and not sharding.is_fully_replicated else None
    return Plain(aval.shape, aval.dtype, aval.weak_type, cut, is_hidden)


def placed(x: Any, sharding: NamedSharding) -> Any:
    """Return a plain argument such that a program which wants it in `sharding` accepts it."""
    if not isinstance(x, Array):
        return x
    traced = is_traced(x)
    if not traced and x.sharding == sharding:
        return x
    # Across hosts, `device_put` gathers an uncommitted array to compare it, and `jit` does not.
    if not sharding.is_fully_addressable and not jax.typeof(x).sharding.mesh.explicit_axes:
        value = compat.value_under(x) if traced else x
        if not getattr(value, "committed", False):
            return x
    return jax.device_put(x, sharding)
