"""Cotangents of storage, which read as the gradient of the tensor's value.

JAX adds cotangents leaf by leaf, so a Partial one is stored in a form that adds: for sum, as
terms that add up to the gradient; for avg, max and min, as the gradient in every term.
A backward pass keeps to the same rules at its own ways in and out, so it can be differentiated too.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from reshard.collectives.reductions import AVG, MAX, PROD, SUM, divided
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import outside_set_mesh
from reshard.hardware.options import Options
from reshard.layout.changes import with_placement
from reshard.layout.dtypes import is_inexact
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.routing import SpecPairs, context
from reshard.runtime.prepared import PreparedMove, prepare
from reshard.storage.native import restored


@outside_set_mesh
def moved_under_trace(storages: Sequence[Array], moves: SpecPairs, options: Options) -> list[Array]:
    """Return the moved storages, with the planned moves back as their backward pass."""
    # A prod raises when a gradient reaches it, so it must not share a rule with the others.
    groups: dict[object, list[int]] = {}
    for number, (source, target) in enumerate(moves):
        through_prod = PROD in (source.geometry.reduce_type, target.geometry.reduce_type)
        groups.setdefault((is_inexact(source.dtype), through_prod), []).append(number)
    results = list(storages)
    for numbers in groups.values():
        some = tuple(moves[number] for number in numbers)
        names = tuple(f"tensor {number}, or its gradient" for number in numbers)
        prepared = prepare(names, some, options, context())
        moved = run_under_trace(prepared, [storages[number] for number in numbers])
        for number, result in zip(numbers, moved, strict=True):
            results[number] = lax.with_sharding_constraint(
                result, storage_sharding(moves[number][1])
            )
    return results


def run_under_trace(prepared: PreparedMove, storages: list[Array]) -> list[Array]:
    moves, options = [(route.source, route.result) for route in prepared.routes], prepared.options

    def run(storages: list[Array]) -> list[Array]:
        return prepared.run(_restored(storages, [source for source, _ in moves]))

    def backward(_: None, cotangents: list[Array]) -> tuple[list[Array]]:
        for move in moves:
            for spec in move:
                check_differentiable(spec)
        back = tuple((target, cotangent_spec(source)) for source, target in moves)
        results = moved_under_trace(_restored(cotangents, [t for t, _ in back]), back, options)
        return ([_stored(x, source) for x, (source, _) in zip(results, moves, strict=True)],)

    if not is_inexact(moves[0][0].dtype):
        return run(storages)
    move = jax.custom_vjp(run)
    move.defvjp(lambda storages: (move(storages), None), backward)
    return move(storages)


def _restored(leaves: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
    return [restored(leaf, spec) for leaf, spec in zip(leaves, specs, strict=True)]


def cotangent_spec(spec: TensorSpec) -> TensorSpec:
    """Return the layout whose blocks are those of a cotangent of `spec`."""
    if spec.geometry.reduce_type in (None, SUM):
        return spec
    return with_layout(spec, with_placement(spec.dist_attr, spec.geometry.partial_axes))


def check_differentiable(spec: TensorSpec) -> None:
    if spec.geometry.reduce_type is PROD:
        raise ValueError(
            f"Gradients cannot pass through the layout {spec.dist_attr}: the cotangents of a "
            "prod do not add. Keep it out of the differentiated function, or use stop_gradient."
        )


def _stored(gradient: Array, spec: TensorSpec) -> Array:
    """Return a gradient in the layout `cotangent_spec(spec)` as a cotangent of `spec`."""
    if spec.geometry.reduce_type in (None, SUM):
        return gradient
    return _value_of_terms(_in_every_term(gradient, spec), spec)


def _in_every_term(x: Array, spec: TensorSpec) -> Array:
    if x.shape == spec.geometry.storage_shape:
        return x
    return lax.with_sharding_constraint(
        jnp.broadcast_to(x, spec.geometry.storage_shape), storage_sharding(spec)
    )


def as_value_of_terms(terms: Array, spec: TensorSpec) -> Array:
    """Mark raw terms as a tensor's storage. Backward, each gets its share of the gradient."""
    return _value_of_terms(terms, spec) if spec.geometry.partial_axes else terms


def as_terms_of_value(storage: Array, spec: TensorSpec) -> Array:
    """Mark storage as raw terms. Backward, they count as if R to P had made them of the value."""
    return _terms_of_value(storage, spec) if spec.geometry.partial_axes else storage


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _value_of_terms(terms: Array, spec: TensorSpec) -> Array:
    return terms


def _shares(spec: TensorSpec, terms: Array, cotangent: Array) -> tuple[Array]:
    check_differentiable(spec)
    axes, cotangent = (
        tuple(range(len(spec.geometry.partial_axes))),
        _terms_of_value(cotangent, spec),
    )
    if spec.geometry.reduce_type is SUM:
        return (_in_every_term(cotangent.sum(axes), spec),)
    if spec.geometry.reduce_type is AVG:
        return (divided(cotangent, spec.geometry.terms),)
    extreme = terms.max(axes) if spec.geometry.reduce_type is MAX else terms.min(axes)
    wins = terms == extreme
    return (jnp.where(wins, cotangent / jnp.maximum(wins.sum(axes), 1).astype(terms.dtype), 0),)


_value_of_terms.defvjp(lambda terms, spec: (_value_of_terms(terms, spec), terms), _shares)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _terms_of_value(storage: Array, spec: TensorSpec) -> Array:
    return storage


def _gradient(spec: TensorSpec, _: None, cotangents: Array) -> tuple[Array]:
    check_differentiable(spec)
    axes = tuple(range(len(spec.geometry.partial_axes)))
    if spec.geometry.reduce_type is SUM:
        first = sum(lax.broadcasted_iota(jnp.int32, cotangents.shape, axis) for axis in axes) == 0
        return (_value_of_terms(jnp.where(first, cotangents, 0), spec),)
    return (_stored(cotangents.sum(axes), spec),)


_terms_of_value.defvjp(lambda storage, spec: (_terms_of_value(storage, spec), None), _gradient)
