"""Which leaves a checkpoint may leave out: those that cannot hold state, such as `jax.nn.relu`."""

from __future__ import annotations

import functools
import gc
import inspect
import random
import types
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reshard.tensor.dist_tensor import DistTensor

_STATE = (jax.Array, np.ndarray, DistTensor, np.random.BitGenerator, random.Random)
_SHARED = (type, types.ModuleType, types.CodeType, types.FrameType)
"""Code, and what leads to all of the program. It belongs to no one object."""


def check_stateless(name: str, leaf: Any, is_setting: bool) -> None:
    """Refuse a leaf, unless it is a function or a model's setting, and holds no array."""
    subject = f"the leaf {name!r}, of type" if name else "an object of type"
    if not (is_setting or _is_function(leaf)):
        cause = "is no pytree, so whatever it holds would be left out"
    elif (state := _state_in(leaf)) is not None:
        cause = f"holds state of type {type(state).__name__}, which would be left out"
    else:
        return
    raise TypeError(
        f"A checkpoint holds arrays, numbers and strings, but the tree has {subject} "
        f"{type(leaf).__name__}. It {cause}. Put its state in the tree in its place, or register "
        "its class as a pytree."
    )


def _is_function(leaf: Any) -> bool:
    if isinstance(leaf, functools.partial):
        return _is_function(leaf.func)
    # jax.jit, jax.custom_jvp and their like make objects that name the function they wrap.
    if hasattr(leaf, "__wrapped__"):
        return _is_function(leaf.__wrapped__)
    return inspect.isroutine(leaf) or isinstance(leaf, type | np.ufunc | jnp.ufunc)


def _state_in(leaf: Any) -> Any:
    """Return an array or a random generator that an object leads to, or None."""
    waiting, seen = [leaf], {id(leaf): leaf}
    while waiting:
        if isinstance(thing := waiting.pop(), _STATE):
            return thing
        held = {id(x): x for x in _held_by(thing) if id(x) not in seen}
        seen |= held
        waiting += held.values()
    return None


def _held_by(thing: Any) -> Iterable[Any]:
    if isinstance(thing, _SHARED):
        return ()
    if isinstance(thing, types.FunctionType):  # Its globals are its module's.
        return thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
    if _is_function(thing) and hasattr(thing, "__wrapped__"):  # The rest of it may be a cache.
        return thing.__wrapped__, getattr(thing, "__dict__", None)
    of_class = (x for base in type(thing).__mro__ for x in vars(base).values())
    return *gc.get_referents(thing), *(x for x in of_class if isinstance(x, _STATE))
