"""Under `spmd`, the way from a whole value to its storage and back, neither of which moves data.

Storage has padding, and a leading dim for each Partial axis. So it is evenly cut, and JAX's
`shard_map` can hand out its blocks. The gradients are those of `reshard.storage.gradients`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from reshard.collectives.reductions import AVG, MAX, SUM, divided
from reshard.devices.meshes import partition_spec
from reshard.ir.graph import Op
from reshard.ir.markers import placements_of, with_leading_dim
from reshard.layout.changes import with_placement, without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import Partial, Placement, Replicated
from reshard.layout.spec import TensorSpec, with_layout
from reshard.rules.rule import Rule, Strategy
from reshard.storage.gradients import check_differentiable
from reshard.utils import compat

to_storage_p = Primitive("local_map_argument")
to_value_p = Primitive("local_map_result")


def to_storage(value: Array, spec: TensorSpec) -> Array:
    """Return the storage of a value in some layout. Its padding may hold anything."""
    return to_storage_p.bind(value, spec=spec)


def to_value(storage: Array, spec: TensorSpec) -> Array:
    return to_value_p.bind(storage, spec=spec)


def storage_rule(op: Op) -> Rule:
    """Return the rule of either primitive."""
    spec = op.params["spec"]
    even = TensorDistAttr(spec.process_mesh, partition_spec(spec))
    storage = TensorSpec(spec.geometry.storage_shape, spec.dtype, even)
    ends = [(without_trivial_axes(end),) for end in (spec, storage)]
    return Rule(only=Strategy(*(ends if op.primitive is to_storage_p else ends[::-1])), local=_same)


def _same(_: Op, at: Strategy, block: Array) -> Sequence[Array]:
    return [block.reshape(at.results[0].block_shape)]


def _with_terms_as(spec: TensorSpec, placement: Placement) -> TensorSpec:
    return with_layout(spec, with_placement(spec.dist_attr, spec.geometry.partial_axes, placement))


def _term_dims(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(range(len(spec.geometry.partial_axes)))


def _in_every_term(value: Array, spec: TensorSpec) -> Array:
    storage = to_storage(value, _with_terms_as(spec, Replicated()))
    return jnp.broadcast_to(storage, spec.geometry.storage_shape)


def _storage_tangent(tangent: Array, _: Array, *, spec: TensorSpec) -> Array:
    check_differentiable(spec)
    is_sum = spec.geometry.reduce_type in (None, SUM)
    return to_storage(tangent, spec) if is_sum else _in_every_term(tangent, spec)


def _storage_transposed(cotangent: Array, *, spec: TensorSpec) -> Array:
    """The terms of a sum count as if the first were the value, and the others zero."""
    for dim in _term_dims(spec):
        is_first = lax.broadcasted_iota(jnp.int32, cotangent.shape, dim) == 0
        cotangent = jnp.where(is_first, cotangent, 0)
    return to_value(cotangent, spec)


def _value_tangent(tangent: Array, terms: Array, *, spec: TensorSpec) -> Array:
    check_differentiable(spec)
    kind, dims = spec.geometry.reduce_type, _term_dims(spec)
    if kind in (None, SUM, AVG):
        return to_value(tangent, spec)
    wins = terms == (terms.max(dims) if kind is MAX else terms.min(dims))
    shares = jnp.where(wins, tangent / jnp.maximum(wins.sum(dims), 1).astype(terms.dtype), 0)
    return to_value(shares, _with_terms_as(spec, Partial(SUM)))


def _value_transposed(cotangent: Array, *, spec: TensorSpec) -> Array:
    shares = _in_every_term(cotangent, spec)
    return divided(shares, spec.geometry.terms) if spec.geometry.reduce_type is AVG else shares


def stacked_spec(spec: TensorSpec, count: int) -> TensorSpec:
    """Return the spec of so many tensors, stacked along a new dim 0."""
    layout = TensorDistAttr(spec.process_mesh, placements_of(with_leading_dim(spec.placements)))
    return TensorSpec((count, *spec.shape), spec.dtype, layout)


def _storage_batched(values: Array, dim: int, *, spec: TensorSpec) -> tuple[Array, int]:
    storage = to_storage(jnp.moveaxis(values, dim, 0), stacked_spec(spec, values.shape[dim]))
    return storage, len(_term_dims(spec))


def _value_batched(storage: Array, dim: int, *, spec: TensorSpec) -> tuple[Array, int]:
    stack = jnp.moveaxis(storage, dim, len(_term_dims(spec)))
    return to_value(stack, stacked_spec(spec, storage.shape[dim])), 0


def _check_plain(*, spec: TensorSpec) -> None:
    if not spec.geometry.is_plain:
        raise ValueError(
            f"local_map takes or returns a tensor of shape {spec.shape} in layout "
            f"{spec.dist_attr}, in a function that spmd cannot partition. Call explain to see why."
        )


def _typed(shape: Sequence[int], like: Any) -> Any:
    return compat.ShapedArray(tuple(shape), like.dtype)


to_storage_p.def_abstract_eval(lambda x, *, spec: _typed(spec.geometry.storage_shape, x))
to_value_p.def_abstract_eval(lambda x, *, spec: _typed(spec.shape, x))
compat.define_derivatives(to_storage_p, _storage_transposed, _storage_tangent)
compat.define_derivatives(to_value_p, _value_transposed, _value_tangent)
compat.define_batching(to_storage_p, _storage_batched)
compat.define_batching(to_value_p, _value_batched)
compat.define_identity_lowering(to_storage_p, _check_plain)
compat.define_identity_lowering(to_value_p, _check_plain)
