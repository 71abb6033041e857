"""Windows that slide along a cut dim. Each device fetches the halos that its windows reach."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.collectives.permute import permute_in
from reshard.collectives.wire import from_bits, to_bits
from reshard.hardware.links import links_of
from reshard.hardware.machine import Machine
from reshard.ir.graph import Op
from reshard.layout.cuts import Cut
from reshard.layout.spec import TensorSpec
from reshard.rules.factors import Chains, Factor, Seed, Sizes, Slot, cut_by, plainly
from reshard.rules.indices import group_along
from reshard.rules.rule import OpCollective, Rule, Strategy
from reshard.utils.caches import cached

_MOST_ROUNDS = 8
"""A cut is not offered if its halo exchange would take more rounds than this in one dim."""

Paddings: TypeAlias = Mapping[Slot, tuple[int, int]]
"""For each cut dim that windows slide along, the padding that the op gives its frame."""


class Slide(NamedTuple):
    """Window i covers `extent` places from `i * stride - low` on.

    The `length` elements stand at every `dilation`th place, from 0 on.
    """

    length: int
    windows: int
    extent: int = 1
    stride: int = 1
    low: int = 0
    dilation: int = 1

    @property
    def is_trivial(self) -> bool:
        return self == Slide(self.length, self.length)

    def read_by(self, windows: range) -> range:
        """Return the elements from the first to the last that some windows cover."""
        first = -((self.low - windows.start * self.stride) // self.dilation)
        last = ((windows.stop - 1) * self.stride - self.low + self.extent - 1) // self.dilation
        return range(max(first, 0), min(last + 1, self.length)) if windows else range(0)


class Frame(NamedTuple):
    """The stretch of a dim that each device works on. It may reach past both ends."""

    length: int
    starts: tuple[int, ...]
    needed: tuple[range, ...]
    """The indices in it that matter. The rest is filled."""


class Frames(NamedTuple):
    elements: Frame
    windows: Frame
    padding: tuple[int, int]


@attrs.frozen(cache_hash=True)
class Sliding(Factor):
    """Dims of elements, in the first `readings` slots, and dims with an entry for each window.

    A device computes the windows that it holds. Only cuts into unbroken ranges are offered.
    """

    slide: Slide
    readings: int = 1

    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        for place, chain in self.given(seeds):
            plain = plainly(chain)
            mixed = (chain, plain) if place < self.readings else (plain, chain)
            for first, second in dict.fromkeys([(chain, chain), mixed, (plain, plain)]):
                elements = cut_by(self.slide.length, first, mesh)
                windows = cut_by(self.slide.windows, second, mesh)
                if elements and windows and self._fits(elements, windows):
                    yield (first,) * self.readings + (second,) * (len(self.slots) - self.readings)

    def _fits(self, elements: Cut, windows: Cut) -> bool:
        if not is_in_order(elements) or not is_in_order(windows):
            return False
        pairs = zip((elements, windows), self.frames(elements, windows)[:2], strict=True)
        return all(len(_overlaps(*pair).keys() - {0}) <= _MOST_ROUNDS for pair in pairs)

    def frames(self, elements: Cut, windows: Cut) -> Frames:
        return _around_windows(self.slide, windows)


@attrs.frozen(cache_hash=True)
class Scattering(Sliding):
    """Windows that write to their elements. A device computes all that touch those it holds."""

    def frames(self, elements: Cut, windows: Cut) -> Frames:
        return _around_elements(self.slide, elements)


def is_in_order(cut: Cut) -> bool:
    """Whether each piece is one range, which follows that of the piece before."""
    return bool((np.diff(cut.runs[:, 1]) > 0).all())


def _spans(cut: Cut) -> tuple[range, ...]:
    return tuple(piece[0] if piece else range(0) for piece in cut.pieces)


@cached(1024)
def _around_windows(slide: Slide, windows: Cut) -> Frames:
    own, stride, dilation = _spans(windows), slide.stride, slide.dilation
    # All frames must meet the holes between elements alike, so some start a few windows early.
    period = dilation // math.gcd(dilation, stride)
    firsts = tuple(span.start - span.start % period for span in own)
    count = windows.block + max(span.start % period for span in own)
    covered, low = (count - 1) * stride + slide.extent, slide.low % dilation
    length = max((covered - 1 - low) // dilation + 1, 1)
    starts = tuple((first * stride - slide.low + low) // dilation for first in firsts)
    return Frames(
        Frame(length, starts, tuple(map(slide.read_by, own))),
        Frame(count, firsts, own),
        (low, covered - low - (length - 1) * dilation - 1),
    )


@cached(1024)
def _around_elements(slide: Slide, elements: Cut) -> Frames:
    own, stride, low = _spans(elements), slide.stride, slide.low
    firsts = tuple((span.start + low - slide.extent) // stride + 1 for span in own)
    stops = [-(-(span.stop + low) // stride) if span else 0 for span in own]
    needed = tuple(
        range(max(first, 0), min(stop, slide.windows))
        for first, stop in zip(firsts, stops, strict=True)
    )
    count = max([1, *(n.stop - first for n, first in zip(needed, firsts, strict=True) if n)])
    starts = tuple(first * stride - low for first in firsts)
    return Frames(
        Frame((count - 1) * stride + slide.extent, starts, tuple(map(slide.read_by, needed))),
        Frame(count, firsts, needed),
        (0, 0),
    )


@cached(1024)
def _overlaps(cut: Cut, frame: Frame) -> dict[int, dict[int, range]]:
    """Return, for each distance in ranks, what each device needs of the one that far ahead."""
    needed, held = (
        np.array([(span.start, span.stop) for span in spans]).T
        for spans in (frame.needed, _spans(cut))
    )
    starts, stops = np.maximum.outer(needed[0], held[0]), np.minimum.outer(needed[1], held[1])
    found: dict[int, dict[int, range]] = {}
    for rank, holder in np.argwhere(starts < stops).tolist():
        span = range(starts[rank, holder], stops[rank, holder])
        found.setdefault(holder - rank, {})[rank] = span
    return found


def _shifted(x: Array, dim: int, length: int, offsets: Mapping[int, int], group: Group) -> Array:
    """Return `length` places of `x` from this rank's offset on, with zeros past its ends.

    A rank without an offset gets anything.
    """
    least, most = min(offsets.values()), max(offsets.values())
    ends = [(0, 0, 0)] * x.ndim
    ends[dim] = -least, most + length - x.shape[dim], 0
    # One negative end may not take more than there is.
    x = lax.pad(x, np.zeros((), x.dtype), [(max(a, 0), max(b, 0), 0) for a, b, _ in ends])
    if least == most:
        return lax.slice_in_dim(x, max(least, 0), max(least, 0) + length, axis=dim)
    table = [offsets.get(rank, least) - min(least, 0) for rank in range(group.size)]
    return lax.dynamic_slice_in_dim(
        x, group.look_up(table), length, dim, allow_negative_indices=False
    )


def _framed(
    block: Array, spec: TensorSpec, dim: int, frame: Frame, fill: Any, machine: Machine
) -> Array:
    """Return this device's frame, made of its own block and of those of its neighbours."""
    group, cut = group_along(spec, dim), spec.geometry.cuts[dim]
    held, links = _spans(cut), links_of(spec.process_mesh, machine)
    shape = (*block.shape[:dim], frame.length, *block.shape[dim + 1 :])
    framed = jnp.full(shape, fill, block.dtype)
    for distance, spans in _overlaps(cut, frame).items():
        part, firsts = block, {rank: held[rank].start for rank in spans}
        if distance:
            firsts = {rank: span.start for rank, span in spans.items()}
            offsets = {
                r + distance: first - held[r + distance].start for r, first in firsts.items()
            }
            part = to_bits(_shifted(block, dim, max(map(len, spans.values())), offsets, group))
            ranks = np.array([*spans])
            part = from_bits(permute_in(group, part, ranks + distance, ranks, links), block.dtype)
        offsets = {rank: frame.starts[rank] - first for rank, first in firsts.items()}
        part = _shifted(part, dim, frame.length, offsets, group)
        bounds = np.zeros((group.size, 2), np.int64)
        for rank, span in spans.items():
            bounds[rank] = span.start - frame.starts[rank], span.stop - frame.starts[rank]
        if (bounds == (0, frame.length)).all():
            return part
        start, stop = group.look_up(bounds)
        places = lax.iota(start.dtype, frame.length)
        inside = lax.broadcast_in_dim((start <= places) & (places < stop), shape, [dim])
        framed = lax.select(inside, part, framed)
    return framed


def _cut_slots(factors: Sequence[Factor], at: Strategy) -> Iterator[tuple[Slot, Frame, Frames]]:
    """Yield each cut slot of the sliding factors, with its own frame and those of its factor."""
    specs = (*at.operands, *at.results)
    for factor in factors:
        tensor, dim = factor.slots[0]
        if isinstance(factor, Sliding) and specs[tensor].geometry.chains[dim]:
            ends = factor.slots[0], factor.slots[-1]
            frames = factor.frames(*(specs[tensor].geometry.cuts[dim] for tensor, dim in ends))
            for place, slot in enumerate(factor.slots):
                yield slot, frames.elements if place < factor.readings else frames.windows, frames


def needed_places(factors: Sequence[Factor], at: Strategy) -> dict[Slot, list[range]]:
    """Return, for each frame of an operand and each mesh position, the places that are no fill."""
    found = {}
    for (tensor, dim), frame, _ in _cut_slots(factors, at):
        if tensor < len(at.operands):
            pairs = zip(frame.needed, frame.starts, strict=True)
            spans = [range(span.start - start, span.stop - start) for span, start in pairs]
            pieces = at.operands[tensor].geometry.piece_numbers(dim)
            found[tensor, dim] = [spans[piece] for piece in pieces.tolist()]
    return found


def on_frames(
    factors: Sequence[Factor],
    at: Strategy,
    blocks: Sequence[Array],
    fills: Sequence[Any],
    run: Callable[[list[Array], Paddings], Sequence[Array]],
    machine: Machine,
) -> list[Array]:
    """Return the result blocks of `run(operands, paddings)`, which sees frames in place of blocks.

    Args:
        fills: For each operand, what stands in its frames where no element is needed.
    """
    slots, operands, count = [*_cut_slots(factors, at)], [*blocks], len(blocks)
    for (tensor, dim), frame, _ in slots:
        if tensor < count:
            spec, fill = at.operands[tensor], fills[tensor]
            operands[tensor] = _framed(operands[tensor], spec, dim, frame, fill, machine)
    results = [*run(operands, {slot: frames.padding for slot, _, frames in slots})]
    for (tensor, dim), frame, _ in slots:
        if (number := tensor - count) >= 0:
            spec = at.results[number]
            spans = enumerate(_spans(spec.geometry.cuts[dim]))
            offsets = {rank: span.start - frame.starts[rank] for rank, span in spans if span}
            length, group = spec.block_shape[dim], group_along(spec, dim)
            results[number] = _shifted(results[number], dim, length, offsets, group)
    return results


def with_halos(rule: Rule) -> Rule:
    """Return a rule that runs `on_frames`, with its halo exchanges and its scratch memory."""
    rule = attrs.evolve(rule, needs_machine=True)
    if sliding := tuple(factor for factor in rule.factors if isinstance(factor, Sliding)):
        return attrs.evolve(rule, calls=_HaloExchanges(sliding), scratch=_Scratch(sliding))
    return rule


@attrs.frozen
class _HaloExchanges:
    factors: tuple[Sliding, ...]

    def __call__(self, op: Op, at: Strategy) -> list[OpCollective]:
        shapes, calls = [[*spec.block_shape] for spec in at.operands], []
        for (tensor, dim), frame, _ in _cut_slots(self.factors, at):
            if tensor < len(shapes):
                spec, shape = at.operands[tensor], shapes[tensor]
                row = math.prod(shape) // shape[dim] * spec.dtype.itemsize
                calls += [
                    OpCollective(
                        "ppermute", spec.geometry.dim_axes[dim], row * max(map(len, spans.values()))
                    )
                    for distance, spans in _overlaps(spec.geometry.cuts[dim], frame).items()
                    if distance
                ]
                shape[dim] = frame.length
        return calls


@attrs.frozen
class _Scratch:
    factors: tuple[Sliding, ...]

    def __call__(self, op: Op, at: Strategy) -> int:
        specs = [*itertools.chain(*at)]
        shapes = [[*spec.block_shape] for spec in specs]
        for (tensor, dim), frame, _ in _cut_slots(self.factors, at):
            shapes[tensor][dim] = frame.length
        pairs = zip(specs, shapes, strict=True)
        return sum(math.prod(n) * s.dtype.itemsize for s, n in pairs if (*n,) != s.block_shape)
