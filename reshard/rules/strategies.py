"""The ways to run an op that its rule allows and that nearby layouts suggest."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.ir.graph import Value
from reshard.layout.changes import with_cuts, with_placement
from reshard.layout.dist_attr import replicated
from reshard.layout.dtypes import is_inexact
from reshard.layout.geometry import Chain
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, ReduceType, shard_on
from reshard.layout.spec import TensorSpec, with_layout
from reshard.rules.factors import Chains, Factor, Same, Seed, axes_of, chains_of, plainly, without
from reshard.rules.rule import Rule, Strategy
from reshard.utils.caches import cached

FEW_AXES = 3
"""Up to this many mesh axes, every way to share them out is tried."""
_MOST_LEADERS = 8

_spec = cached(8192)(TensorSpec)


def whole(value: Value, mesh: ProcessMesh) -> TensorSpec:
    """Return a value's replicated spec. An opaque value never has another, nor a true dtype."""
    return _spec(value.shape, np.uint32 if value.is_opaque else value.dtype, replicated(mesh))


def blank_of(reads: Sequence[Value], writes: Sequence[Value], mesh: ProcessMesh) -> Strategy:
    """Return the strategy in which every device does all the work."""
    return Strategy(*(tuple(whole(value, mesh) for value in side) for side in (reads, writes)))


@cached(8192)
def laid(
    like: TensorSpec, chains: Chains, partial: tuple[int, ...] = (), kind: ReduceType | None = None
) -> TensorSpec:
    """Return the spec of the same tensor with these cuts and Partial axes."""
    cuts = [(a, shard_on(shard, dim)) for dim, chain in enumerate(chains) for a, shard in chain]
    layout = with_cuts(replicated(like.process_mesh), cuts)
    return with_layout(
        like, with_placement(layout, partial, Partial(kind)) if kind and partial else layout
    )


def settled(spec: TensorSpec) -> TensorSpec:
    """Return the layout with the same cuts and no Partial."""
    return laid(spec, chains_of(spec)) if spec.geometry.partial_axes else spec


def nearest_plain(spec: TensorSpec) -> TensorSpec:
    """Return the nearest layout that JAX can express: no Partial, and only even, plain cuts."""
    pairs = zip(chains_of(spec), spec.geometry.cuts, strict=True)
    return laid(spec, tuple(chain if cut.is_plain else () for chain, cut in pairs))


class Pending(NamedTuple):
    """A Partial that one operand has, and that may pass."""

    operand: int
    axes: tuple[int, ...]
    kind: ReduceType


@cached(8192)
def strategies(
    rule: Rule,
    blank: Strategy,
    seeds: tuple[Seed, ...],
    pending: tuple[Pending, ...] = (),
) -> tuple[Strategy, ...]:
    """Return the ways to run an op. Unless the rule has only one, `blank` is among them.

    Args:
        blank: The strategy in which every device runs all of the op.
        seeds: Cuts that tensors have or are wanted in, each with the number of its tensor.
    """
    if rule.only:
        return (rule.only,)
    tensors, count = (*blank.operands, *blank.results), len(blank.operands)
    mesh, reduced = tensors[0].process_mesh.shape if tensors else (), rule.reduced(count)
    displaced = _displaced(rule, [seed for seed in seeds if seed[0] < count], tensors)
    if sum(length > 1 for length in mesh) > FEW_AXES:
        ways: Iterable[list[Chains]] = _led_by_seeds(rule.factors, seeds, displaced, mesh)
    else:
        options = [_options(factor, seeds, displaced, mesh) for factor in rule.factors]
        ways = _disjoint(options)
    found: dict[Strategy, None] = {}
    is_reduced = [factor in reduced for factor in rule.factors]
    for picks in ways:
        chains: list[list[Chain]] = [[()] * spec.ndim for spec in tensors]
        summed: list[int] = []
        for factor, pick, is_summed in zip(rule.factors, picks, is_reduced, strict=True):
            for (tensor, dim), chain in zip(factor.slots, pick, strict=True):
                chains[tensor][dim] = chain
            summed += axes_of(pick) if is_summed else ()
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


def _displaced(rule: Rule, seeds: Sequence[Seed], tensors: Sequence[TensorSpec]) -> Chains:
    """Return the cuts of long dims that must be whole, which might cut another dim instead."""
    slots = {slot for factor in rule.factors for slot in factor.slots}
    return tuple(
        plainly(chain)
        for tensor, chains in seeds
        for dim, chain in enumerate(chains)
        if chain and (tensor, dim) not in slots and tensors[tensor].shape[dim] > 1
    )


def _options(
    factor: Factor, seeds: Sequence[Seed], displaced: Chains, mesh: tuple[int, ...]
) -> list[Chains]:
    thinned: list[Seed] = []
    for tensor, cuts in seeds:
        axes = sorted(axes_of([cuts[dim] for _, dim in factor.places.get(tensor, ())]))
        for dropped in (c for n in range(len(axes)) for c in itertools.combinations(axes, n)):
            thinned.append((tensor, without(cuts, frozenset(dropped))))
    found = [*factor.spread(thinned, mesh)]
    if isinstance(factor, Same):
        chains = [pick[0] for pick in found]
        balanced = [plainly(chain) for chain in chains if any(s.sizes for _, s in chain)]
        singles = dict.fromkeys([*chains, *balanced, *displaced])
        pairs = itertools.permutations(singles, 2)
        both = [a + b for a, b in pairs if not axes_of([a]) & axes_of([b])]
        found = [(chain,) * len(factor.slots) for chain in (*singles, *both)]
    return [*dict.fromkeys([*found, ((),) * len(factor.slots)])]


def _disjoint(options: Sequence[list[Chains]]) -> list[list[Chains]]:
    """Return each way to take an option for every factor, such that no mesh axis serves two."""
    ways: list[tuple[list[Chains], frozenset[int]]] = [([], frozenset())]
    for picks in options:
        pairs = [(pick, axes_of(pick)) for pick in picks]
        ways = [
            ([*way, pick], used | axes)
            for way, used in ways
            for pick, axes in pairs
            if used.isdisjoint(axes)
        ]
    return [way for way, _ in ways]


def _led_by_seeds(
    factors: Sequence[Factor], seeds: Sequence[Seed], displaced: Chains, mesh: tuple[int, ...]
) -> Iterator[list[Chains]]:
    """Yield a few options for each factor, where there are too many axes to try them all.

    One seed leads and keeps its cuts. The axes that it leaves go to no other seed, or to the
    others in turn, with one of them first.
    """
    # Of many operands that lie alike, as in a concatenation, only the first two are tried.
    alike: dict[Chains, list[Seed]] = {}
    for seed in seeds:
        alike.setdefault(seed[1], []).append(seed)
    leaders = [seed for group in alike.values() for seed in group[:2]][:_MOST_LEADERS]
    blank: list[Chains] = [((),) * len(factor.slots) for factor in factors]
    found: dict[tuple[Chains, ...], None] = {}
    for leader in leaders:
        alone = _with_seed(factors, blank, leader, mesh)
        found[(*alone,)] = None
        for second in leaders:
            picks = _with_seed(factors, alone, second, mesh)
            found[(*picks,)] = None
            for other in leaders:
                picks = _with_seed(factors, picks, other, mesh)
            found[(*picks,)] = None
    for picks in [*map(list, found), blank]:
        used = axes_of([chain for pick in picks for chain in pick])
        for chain in filter(None, without([*dict.fromkeys(displaced)][:_MOST_LEADERS], used)):
            for number, factor in enumerate(factors):
                if isinstance(factor, Same):
                    finer = tuple(old + chain for old in picks[number])
                    found[(*picks[:number], finer, *picks[number + 1 :])] = None
    return map(list, {**found, (*blank,): None})


def _with_seed(
    factors: Sequence[Factor], picks: list[Chains], seed: Seed, mesh: tuple[int, ...]
) -> list[Chains]:
    """Return `picks` with as many of a seed's cuts added as the factors and free axes allow."""
    tensor, cuts = seed
    cuts = without(cuts, axes_of([chain for pick in picks for chain in pick]))
    found = [*picks]
    for number, factor in enumerate(factors):
        if tensor in factor.places and (isinstance(factor, Same) or not any(picks[number])):
            for more in itertools.islice(factor.spread([(tensor, cuts)], mesh), 1):
                found[number] = tuple(a + b for a, b in zip(picks[number], more, strict=True))
    return found


def _passings(
    rule: Rule, blank: Strategy, pending: Sequence[Pending], busy: frozenset[int]
) -> Iterator[tuple[ReduceType | None, dict[int, tuple[int, ...]]]]:
    """Yield a type of Partial, and for each axis on which it passes, the operands that have it."""
    for kind in dict.fromkeys(p.kind for p in pending if rule.linear and p.kind in rule.passes):
        dtype = blank.results[0].dtype
        if kind is ReduceType.AVG and not is_inexact(dtype):
            continue
        members = [
            set(group) if all(blank.operands[n].dtype == dtype for n in group) else set()
            for group in rule.linear
        ]
        # For each axis, the numbers of the groups through which it may pass, or None for none.
        choices: dict[int, dict[int | None, None]] = {}
        for operand, axes, _ in (p for p in pending if p.kind is kind):
            for number in (n for n, group in enumerate(members) if operand in group):
                for axis in sorted(set(axes) - busy):
                    choices.setdefault(axis, {None: None})[number] = None
        ways: Iterable[Sequence[int | None]] = itertools.product(*choices.values())
        if len(choices) > FEW_AXES:
            # Every axis passes that can, and one group has the first claim on each.
            ways = [
                [n if n in c else [*c][-1] for c in choices.values()] for n in range(len(members))
            ]
        for picks in ways:
            pairs = zip(choices, picks, strict=True)
            if passing := {axis: rule.linear[n] for axis, n in pairs if n is not None}:
                yield kind, passing
    yield None, {}
