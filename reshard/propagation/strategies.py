"""The ways to run an op that its rule allows and that nearby layouts suggest."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.layout.changes import with_cuts, with_placement
from reshard.layout.dist_attr import replicated
from reshard.layout.dtypes import is_inexact
from reshard.layout.geometry import Chain
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, ReduceType, shard_on
from reshard.layout.spec import TensorSpec, with_layout
from reshard.propagation.factors import Chains, Factor, Same, axes_of, plainly, without
from reshard.propagation.graph import Value
from reshard.propagation.rule import Rule, Strategy

_spec = functools.lru_cache(maxsize=8192)(TensorSpec)


def whole(value: Value, mesh: ProcessMesh) -> TensorSpec:
    """Return a value's replicated spec. An opaque value never has another, nor a true dtype."""
    return _spec(value.shape, np.uint32 if value.is_opaque else value.dtype, replicated(mesh))


@functools.lru_cache(maxsize=8192)
def laid(
    like: TensorSpec, chains: Chains, partial: tuple[int, ...] = (), kind: ReduceType | None = None
) -> TensorSpec:
    """Return the spec of the same tensor with these cuts and Partial axes."""
    cuts = [(a, shard_on(shard, dim)) for dim, chain in enumerate(chains) for a, shard in chain]
    layout = with_cuts(replicated(like.process_mesh), cuts)
    return with_layout(
        like, with_placement(layout, partial, Partial(kind)) if kind and partial else layout
    )


class Pending(NamedTuple):
    """A Partial that one operand has, and that may pass."""

    operand: int
    axes: tuple[int, ...]
    kind: ReduceType


@functools.lru_cache(maxsize=8192)
def strategies(
    rule: Rule,
    blank: Strategy,
    seeds: tuple[tuple[int, Chains], ...],
    pending: tuple[Pending, ...] = (),
) -> tuple[Strategy, ...]:
    """Return the ways to run an op. The replicated one, `blank`, is always among them.

    Args:
        seeds: Cuts that tensors have or are wanted in, each with the number of its tensor.
    """
    tensors, count = (*blank.operands, *blank.results), len(blank.operands)
    mesh, reduced = tensors[0].process_mesh.shape if tensors else (), rule.reduced(count)
    displaced = _displaced(rule, [seed for seed in seeds if seed[0] < count], tensors)
    options = [_options(factor, seeds, displaced, mesh) for factor in rule.factors]
    found: dict[Strategy, None] = {}
    for picks in _disjoint(options, frozenset()):
        chains: list[list[Chain]] = [[()] * spec.ndim for spec in tensors]
        summed: list[int] = []
        for factor, pick in zip(rule.factors, picks, strict=True):
            for (tensor, dim), chain in zip(factor.slots, pick, strict=True):
                chains[tensor][dim] = chain
            summed += axes_of(pick) if factor in reduced else ()
        busy = axes_of([chain for pick in picks for chain in pick])
        for kind, passing in _passings(rule, blank, pending, busy):
            if summed and kind not in (None, rule.reduce):
                continue
            partial = [[*summed] if n in rule.addends else [] for n in range(count)]
            partial += [[*summed, *passing] for _ in blank.results]
            for axis, group in passing.items():
                for number in group:
                    partial[number].append(axis)
            # A cut may not fit a length, nor a type of Partial a dtype.
            with contextlib.suppress(ValueError):
                specs = [
                    laid(spec, tuple(cuts), tuple(axes), kind or rule.reduce)
                    for spec, cuts, axes in zip(tensors, chains, partial, strict=True)
                ]
                found[Strategy(tuple(specs[:count]), tuple(specs[count:]))] = None
    return tuple(found)


def _displaced(
    rule: Rule, seeds: Sequence[tuple[int, Chains]], tensors: Sequence[TensorSpec]
) -> Chains:
    """Return the cuts of long dims that must be whole, which might cut another dim instead."""
    slots = {slot for factor in rule.factors for slot in factor.slots}
    return tuple(
        plainly(chain)
        for tensor, chains in seeds
        for dim, chain in enumerate(chains)
        if chain and (tensor, dim) not in slots and tensors[tensor].shape[dim] > 1
    )


def _options(
    factor: Factor, seeds: Sequence[tuple[int, Chains]], displaced: Chains, mesh: tuple[int, ...]
) -> list[Chains]:
    found: list[Chains] = []
    for tensor, cuts in seeds:
        axes = sorted(axes_of([cuts[dim] for number, dim in factor.slots if number == tensor]))
        for dropped in (c for n in range(len(axes)) for c in itertools.combinations(axes, n)):
            found += factor.spread(tensor, without(cuts, frozenset(dropped)), mesh)
    if isinstance(factor, Same):
        chains = [pick[0] for pick in found]
        balanced = [plainly(chain) for chain in chains if any(s.sizes for _, s in chain)]
        singles = dict.fromkeys([*chains, *balanced, *displaced])
        pairs = itertools.permutations(singles, 2)
        both = [a + b for a, b in pairs if not axes_of([a]) & axes_of([b])]
        found = [(chain,) * len(factor.slots) for chain in (*singles, *both)]
    return [*dict.fromkeys([*found, ((),) * len(factor.slots)])]


def _disjoint(options: Sequence[list[Chains]], used: frozenset[int]) -> Iterator[list[Chains]]:
    """Yield an option for each factor, such that no mesh axis serves two."""
    if not options:
        yield []
        return
    for pick in options[0]:
        if not used & axes_of(pick):
            for rest in _disjoint(options[1:], used | axes_of(pick)):
                yield [pick, *rest]


def _passings(
    rule: Rule, blank: Strategy, pending: Sequence[Pending], busy: frozenset[int]
) -> Iterator[tuple[ReduceType | None, dict[int, tuple[int, ...]]]]:
    """Yield a type of Partial, and for each axis on which it passes, the operands that have it."""
    for kind in dict.fromkeys(p.kind for p in pending if p.kind in rule.passes):
        dtype = blank.results[0].dtype
        if kind is ReduceType.AVG and not is_inexact(dtype):
            continue
        groups: dict[int, dict[tuple[int, ...] | None, None]] = {}
        for (operand, axes, _), group in itertools.product(
            (p for p in pending if p.kind is kind), rule.linear
        ):
            if operand in group and all(blank.operands[n].dtype == dtype for n in group):
                for axis in sorted(set(axes) - busy):
                    groups.setdefault(axis, {None: None})[group] = None
        for picks in itertools.product(*groups.values()):
            if passing := {axis: group for axis, group in zip(groups, picks, strict=True) if group}:
                yield kind, passing
    yield None, {}
