"""Factors: the dims of an op's tensors that must be cut alike for it to run block by block.

An op's tensors are numbered operands first, then results.
"""

from __future__ import annotations

import abc
import bisect
import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from reshard.layout.cuts import Cut, Piece, joined, subdivided, uncut
from reshard.layout.geometry import Chain
from reshard.layout.placements import Shard, shard_on
from reshard.layout.spec import TensorSpec
from reshard.utils.caches import cached

Slot: TypeAlias = tuple[int, int]
"""The number of a tensor, and one of its dims."""
Chains: TypeAlias = tuple[Chain, ...]
"""The cuts of each dim, with every `Shard` spelled for dim 0."""
Seed: TypeAlias = tuple[int, Chains]
"""The number of a tensor, and cuts that it has or is wanted in."""
Sizes: TypeAlias = tuple[int, ...]

_PLAIN = Shard(0)
_MOST_SECTIONS = 128
"""Past this, a fused layout costs more to compile than the move that it saves."""
_MOST_WHOLES = 32
"""How many cuts of a long dim are tried against its windows."""


@cached(8192)
def chains_of(spec: TensorSpec) -> Chains:
    return tuple(
        tuple((a, shard_on(shard, 0)) for a, shard in chain) for chain in spec.geometry.chains
    )


def axes_of(chains: Sequence[Chain]) -> frozenset[int]:
    return frozenset([axis for chain in chains for axis, _ in chain])


def without(chains: Sequence[Chain], axes: frozenset[int]) -> Chains:
    return tuple(tuple(link for link in chain if link[0] not in axes) for chain in chains)


def plainly(chain: Chain) -> Chain:
    return tuple((axis, _PLAIN) for axis, _ in chain)


def cut_by(length: int, chain: Chain, mesh: Sizes) -> Cut | None:
    """Return the pieces that `chain` makes of a length, or None if it does not fit that."""
    cut = uncut(length)
    with contextlib.suppress(ValueError):
        for axis, shard in chain:
            cut = subdivided(cut, shard, mesh[axis])
        return cut
    return None


@attrs.frozen(cache_hash=True)
class Factor(abc.ABC):
    slots: tuple[Slot, ...]

    @functools.cached_property
    def places(self) -> dict[int, list[tuple[int, int]]]:
        """For each tensor, the number of each of its slots with the dim that stands there."""
        found = collections.defaultdict(list)
        for place, (tensor, dim) in enumerate(self.slots):
            found[tensor].append((place, dim))
        return dict(found)

    def given(self, seeds: Sequence[Seed]) -> Iterator[tuple[int, Chain]]:
        """Yield each way in which the seeds cut a slot, after the number of that slot."""
        found = ((place, cuts[dim]) for tensor, cuts in seeds for place, dim in self.places[tensor])
        return (pair for pair in dict.fromkeys(found) if pair[1])

    @abc.abstractmethod
    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        """Yield ways to cut all slots that follow from, or come near to, some tensors' cuts."""


@attrs.frozen(cache_hash=True)
class Same(Factor):
    """Dims of one length that run together, as a letter of an einsum does."""

    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        chains = (cuts[dim] for tensor, cuts in seeds for _, dim in self.places[tensor])
        return ((chain,) * len(self.slots) for chain in dict.fromkeys(chains))


@attrs.frozen(cache_hash=True)
class Windows(Factor):
    """A long dim, in the first slot, and dims that are ranges of it: a slice, or what is joined."""

    length: int
    windows: tuple[range, ...]

    @functools.cached_property
    def _lengths(self) -> Sizes:
        return tuple(map(len, self.windows))

    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        wholes: list[Chain] = []
        for tensor, cuts in seeds:
            for place, dim in self.places[tensor]:
                if cuts[dim]:
                    wholes += self._around(place - 1, cuts[dim], mesh) if place else [cuts[dim]]
        # Each costs a look at every window, so their number must not grow with the windows'.
        fitting = ((w, cut) for w in dict.fromkeys(wholes) if (cut := cut_by(self.length, w, mesh)))
        for whole, cut in itertools.islice(fitting, _MOST_WHOLES):
            insides = (self._inside(window, whole, cut, mesh) for window in self.windows)
            if len(inner := [*itertools.takewhile(bool, insides)]) == len(self.windows):
                yield (whole, *inner)

    def _around(self, number: int, chain: Chain, mesh: Sizes) -> Iterator[Chain]:
        """Yield cuts of the long dim under which one window may keep its own."""
        window, (axis, shard) = self.windows[number], chain[0]
        yield plainly(chain)
        count, rest = divmod(self.length, len(window))
        if not rest and count <= _MOST_SECTIONS and not any(s.sections for _, s in chain):
            yield tuple((a, attrs.evolve(s, split_factor=s.split_factor * count)) for a, s in chain)
        elif len(chain) == 1 and 1 < len(self.windows) <= _MOST_SECTIONS:
            yield ((axis, Shard(0, sections=self._lengths, unit=shard.unit)),)
        if len(chain) == len(self.windows) == 1 and (cut := cut_by(len(window), chain, mesh)):
            sizes = cut.sizes.tolist()
            sizes[0] += window.start
            sizes[-1] += self.length - window.stop
            yield ((axis, Shard(0, sizes=tuple(sizes))),)

    def _inside(self, window: range, whole: Chain, cut: Cut, mesh: Sizes) -> Chain:
        """Return the cuts that give each device what it holds of a window, if any can say so."""
        pieces = tuple(_within(piece, window) for piece in cut.pieces)
        counts = [max(s.split_factor * len(window) // self.length, 1) for _, s in whole]
        spellings = [
            plainly(whole),
            tuple((axis, Shard(0, unit=shard.unit)) for axis, shard in whole),
            tuple(
                (axis, Shard(0, split_factor=count, unit=shard.unit))
                for (axis, shard), count in zip(whole, counts, strict=True)
            ),
        ]
        if len(whole) == 1:
            sizes = tuple(sum(map(len, piece)) for piece in pieces)
            for count in (1, counts[0]):
                shard = Shard(0, split_factor=count, sizes=tuple(n // count for n in sizes))
                spellings.append(((whole[0][0], shard),))
        for chain in spellings:
            if (found := cut_by(len(window), chain, mesh)) and found.pieces == pieces:
                return chain
        return ()


def _within(piece: Piece, window: range) -> Piece:
    start, stop = window.start, window.stop
    first = bisect.bisect_right(piece, start, key=lambda run: run.stop)
    runs = piece[first : bisect.bisect_left(piece, stop, key=lambda run: run.start)]
    return joined(range(max(r.start, start) - start, min(r.stop, stop) - start) for r in runs)


@attrs.frozen(cache_hash=True)
class Regrouped(Factor):
    """Dims of an operand, and dims of a result that hold the same elements in the same order.

    Both sides are compared as cuts of the flattened elements.
    """

    before: Sizes
    after: Sizes

    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        for tensor, cuts in seeds:
            if any(given := tuple(cuts[dim] for _, dim in self.places[tensor])):
                yield from self._near(given, tensor == self.slots[0][0], mesh)

    def _near(self, given: Chains, is_before: bool, mesh: Sizes) -> Iterator[Chains]:
        exact = [*self._matching(given, is_before, mesh)]
        yield from exact
        for side, shape in ((True, self.before), (False, self.after)) if not exact else ():
            major = (plainly(tuple(itertools.chain(*given))), *[()] * (len(shape) - 1))
            yield from self._matching(major, side, mesh)

    def _matching(self, given: Chains, is_before: bool, mesh: Sizes) -> Iterator[Chains]:
        shape, other = (self.before, self.after) if is_before else (self.after, self.before)
        if flat := _flattened(shape, given, mesh):
            for guess in _unflattened(other, flat[0], ((),) * len(other), 0, mesh):
                if (found := _flattened(other, guess, mesh)) and found[1] == flat[1]:
                    yield (*given, *guess) if is_before else (*guess, *given)
                    return


def _flattened(shape: Sizes, chains: Chains, mesh: Sizes) -> tuple[Chain, tuple[Piece, ...]] | None:
    """Return the cuts and pieces of the flattened dims, if a layout can express them."""
    flat: list[tuple[int, Shard]] = []
    outer, is_ragged = 1, False
    for dim, chain in enumerate(chains):
        cut, inner = cut_by(shape[dim], chain, mesh), math.prod(shape[dim + 1 :])
        if not cut or (chain and is_ragged):
            return None
        for axis, shard in chain:
            if outer * shard.split_factor > _MOST_SECTIONS:
                return None
            flat.append((axis, _scaled(shard, outer, inner)))
        outer, is_ragged = outer * cut.block, is_ragged or cut.is_padded
    whole = cut_by(math.prod(shape), tuple(flat), mesh)
    return (tuple(flat), whole.pieces) if whole else None


def _scaled(shard: Shard, outer: int, inner: int) -> Shard:
    if shard.sizes:
        sizes = tuple(n * inner for n in shard.sizes)
        return Shard(0, split_factor=shard.split_factor * outer, sizes=sizes)
    if shard.sections:
        return Shard(
            0, sections=tuple(n * inner for n in shard.sections) * outer, unit=shard.unit * inner
        )
    return Shard(0, split_factor=shard.split_factor * outer, unit=shard.unit * inner)


def _unflattened(
    shape: Sizes, flat: Chain, done: Chains, first: int, mesh: Sizes
) -> Iterator[Chains]:
    """Yield guesses at cuts of `shape` that flatten to `flat`, the plainest first."""
    if not flat:
        yield done
        return
    axis, shard = flat[0]
    guesses: list[tuple[int, Shard]] = []
    for dim in range(first, len(shape)):
        cuts = [cut_by(shape[d], done[d], mesh) for d in range(dim)]
        outer, inner = math.prod(cut.block for cut in cuts if cut), math.prod(shape[dim + 1 :])
        count = max(shard.split_factor // outer, 1)
        for unit in dict.fromkeys([1, max(shard.unit // inner, 1)]):
            guesses.append((dim, Shard(0, split_factor=count, unit=unit)))
            if shard.sections:
                sections = shard.sections[: max(len(shard.sections) // outer, 1)]
                guesses.append(
                    (dim, Shard(0, sections=tuple(n // inner for n in sections), unit=unit))
                )
        if shard.sizes:
            sizes = tuple(n // inner for n in shard.sizes)
            guesses.append((dim, Shard(0, split_factor=count, sizes=sizes)))
    for dim, guess in sorted(guesses, key=lambda item: item[1] != _PLAIN):
        chains = (*done[:dim], (*done[dim], (axis, guess)), *done[dim + 1 :])
        yield from _unflattened(shape, flat[1:], chains, dim, mesh)


@attrs.frozen(cache_hash=True)
class Grouped(Factor):
    """Dims that each hold the same `count` groups, end to end. A device takes whole groups."""

    count: int
    widths: Sizes
    """The length of one group in each slot."""

    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        for place, chain in self.given(seeds):
            narrowed = tuple((a, _narrowed(shard, self.widths[place])) for a, shard in chain)
            for groups in dict.fromkeys([narrowed, plainly(chain)]):
                if all(found := tuple(self._widened(groups, n, chain, mesh) for n in self.widths)):
                    yield found

    def _widened(self, groups: Chain, width: int, given: Chain, mesh: Sizes) -> Chain:
        """Return the cuts that give each device its groups of this width, if any can say so."""
        if not (cut := cut_by(self.count, groups, mesh)):
            return ()
        pieces = tuple(tuple(range(r.start * width, r.stop * width) for r in p) for p in cut.pieces)
        for chain in given, plainly(groups), tuple((a, _scaled(s, 1, width)) for a, s in groups):
            if (found := cut_by(self.count * width, chain, mesh)) and found.pieces == pieces:
                return chain
        return ()


def _narrowed(shard: Shard, width: int) -> Shard:
    """Return the cut of groups that `shard` makes, if it keeps groups of this width whole."""
    if any(n % width for n in shard.sizes or shard.sections or ()):
        return _PLAIN
    if shard.sizes:
        return attrs.evolve(shard, sizes=tuple(n // width for n in shard.sizes))
    sections = shard.sections and tuple(n // width for n in shard.sections)
    return attrs.evolve(shard, sections=sections, unit=max(shard.unit // width, 1))
