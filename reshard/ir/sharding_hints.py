"""Where a jaxpr speaks of layouts in JAX's own terms, such as `with_sharding_constraint`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Primitive
from jax.sharding import NamedSharding, Sharding

hint_p = Primitive("sharding_constraint")
"""Stands for a hint in a graph, until the mesh is known and it can become a pin."""

ONLY_HINTS = ("sharding_constraint", "reshard")
"""The primitives that do nothing else."""
_RESULT_SHARDINGS = ("sharding", "out_sharding")


class Hint(NamedTuple):
    sharding: Sharding
    is_loose: bool = False
    """Whether the mesh axes that it does not name may still cut any dim."""


def operand_hints(eqn: Any) -> Sequence[Hint | None]:
    return _stated(eqn.params["in_shardings"]) if eqn.primitive.name == "jit" else ()


def result_hints(eqn: Any, is_backward: bool) -> Sequence[Hint | None]:
    """Return a hint or None for each result of an equation, or nothing if there is no hint."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        return _stated(params["out_shardings"])
    if name == "device_put":
        return _stated(params["devices"])
    if name == "sharding_constraint":
        return [Hint(params["sharding"])]
    if name == "reshard":
        # JAX moves a gradient back to its primal's type, which for an argument is not its layout.
        # `constrain` pins the gradient where it pins the value, and so does this.
        sharding = eqn.invars[0].aval.sharding if is_backward else params["dst_sharding"]
        return [Hint(sharding)] if sharding.mesh.explicit_axes else []
    # JAX fills these in from types too, which know nothing of a DistTensor's cuts.
    stated = [params.get(key) for key in _RESULT_SHARDINGS]
    cut = [s for s in stated if isinstance(s, NamedSharding) and any(s.spec.partitions)]
    return (
        [Hint(cut[0], is_loose=True)] if cut and not is_backward and len(eqn.outvars) == 1 else []
    )


def without_hints(params: dict[str, Any]) -> dict[str, Any]:
    """Return a primitive's parameters such that it can run on a block."""
    stated = [key for key in _RESULT_SHARDINGS if isinstance(params.get(key), NamedSharding)]
    return params | dict.fromkeys(stated)


def _stated(shardings: Sequence[Any]) -> list[Hint | None]:
    return [Hint(s) if isinstance(s, Sharding) else None for s in shardings]
