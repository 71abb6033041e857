"""The primitives by which a traced function speaks of layouts, and what is known of those."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Primitive

from reshard.hardware.options import Options
from reshard.layout.dist_attr import ByAxis, Placements, TensorDistAttr, as_placements
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Placement, Replicated, Shard, shard_on
from reshard.layout.spec import TensorSpec
from reshard.utils import compat

Target: TypeAlias = TensorDistAttr | ByAxis | tuple[Placement, ...]

# A move is reported at the user's line, not at the line of this package that it called.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

pin_p = Primitive("constrain")
captured_p = Primitive("captured")

# Part of the key of JAX's trace caches, since the same code traces differently inside and outside.
spmd_context = jax.make_user_context(None)
"""Holds the `SpmdSettings` of the function that is being traced, or None in per-device code."""
WHOLE = "a plain array"
"""Stands for the layout of an argument that is not a tensor."""
RECOMPUTED = "recomputed"

_noted: dict[int, tuple[weakref.ref[Any], Any]] = {}


class SpmdSettings(NamedTuple):
    strict: bool
    options: Options
    mesh: ProcessMesh | None
    """The mesh on which bare placements lie, if the arguments of the function name one."""


def is_inside_spmd() -> bool:
    return spmd_context.value is not None


def pin(
    x: Any,
    target: TensorDistAttr | Placements | ByAxis,
    *,
    is_result: bool = False,
    is_plain: bool = False,
) -> Array:
    """Return `x`, marked as lying in `target`. Outside `spmd` the mark does nothing.

    Args:
        is_result: Whether the function returns it.
        is_plain: Whether it is a replicated result that is handed back as a plain array.
    """
    layout = target if isinstance(target, TensorDistAttr) else as_placements(target)
    pinned = pin_p.bind(x, target=layout, is_result=is_result, is_plain=is_plain)
    if is_inside_spmd():
        note_layout(pinned, layout)
    return pinned


def placements_of(target: Target) -> tuple[Placement, ...]:
    return target if isinstance(target, tuple) else target.placements


def _with_placements(target: Target, placements: Sequence[Placement]) -> Target:
    if isinstance(target, tuple):
        return tuple(placements)
    return attrs.evolve(target, placements=tuple(placements))


def _transposed(cotangent: Array, *, target: Target, **_: bool) -> Array:
    """Each term of a Partial receives the whole gradient, so that axis is replicated."""
    whole = [Replicated() if p.is_partial() else p for p in placements_of(target)]
    return pin(cotangent, _with_placements(target, whole))


def with_leading_dim(target: Target) -> Target:
    """Return the same layout for a stack of tensors."""
    shifted = [
        shard_on(p, p.dim + (p.dim >= 0), p.shard_order) if isinstance(p, Shard) else p
        for p in placements_of(target)
    ]
    return _with_placements(target, shifted)


def _batched(x: Array, dim: int, *, target: Target, **_: bool) -> tuple[Array, int]:
    return pin(jax.numpy.moveaxis(x, dim, 0), with_leading_dim(target)), 0


pin_p.def_impl(lambda x, **_: jax.numpy.asarray(x))
pin_p.def_abstract_eval(lambda x, **_: x)
compat.define_identity_lowering(pin_p)
compat.define_derivatives(pin_p, _transposed)
compat.define_batching(pin_p, _batched)


@attrs.frozen(eq=False)
class Captured:
    """An array that a function closes over, with its spec if it is a distributed tensor."""

    storage: Array
    spec: TensorSpec | None


def captured(storage: Array, spec: TensorSpec) -> Array:
    """Return a closed-over tensor as a value of the function that `spmd` is tracing."""
    if isinstance(storage, compat.Tracer):
        raise ValueError(
            "A function under spmd closes over a traced DistTensor. Pass it as an argument."
        )
    return captured_p.bind(tensor=Captured(storage, spec))


captured_p.def_abstract_eval(
    lambda *, tensor: compat.ShapedArray(
        tensor.spec.shape, tensor.spec.dtype, weak_type=tensor.storage.weak_type
    )
)


def note_layout(x: Any, layout: Any) -> None:
    """Remember the layout of a traced array for as long as that lives."""
    if isinstance(x, compat.Tracer):
        key = id(x)
        _noted[key] = weakref.ref(x, lambda _: _noted.pop(key, None)), layout


def noted_layout(x: Any) -> Any:
    """Return the layout of an array, `WHOLE`, or None if it is not known."""
    while isinstance(x, compat.Tracer):
        if id(x) in _noted:
            return _noted[id(x)][1]
        x = compat.primal_of(x)
    return None if x is None else WHOLE
