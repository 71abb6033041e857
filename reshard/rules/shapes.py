"""Rules for ops that only rearrange elements, through which every type of Partial passes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from reshard.collectives.wire import from_bits, to_bits
from reshard.functions.blocks import with_padding
from reshard.hardware.machine import Machine
from reshard.ir.graph import Op
from reshard.rules.factors import Factor, Regrouped, Same, Windows
from reshard.rules.halos import Paddings, Slide, Sliding, on_frames, with_halos
from reshard.rules.indices import (
    held_indices,
    put_window,
    take_window,
    window_offsets,
    without_padding,
)
from reshard.rules.rule import EVERY_TYPE, Rule, Strategy, aligned, einsum, together


def _in_block_shape(op: Op, at: Strategy, *blocks: Array) -> Sequence[Array]:
    return op.bind(*blocks, shape=at.results[0].block_shape)


def _rearranging(op: Op, factors: Sequence[Factor], local: Any = None) -> Rule:
    return Rule(tuple(factors), linear=together(op), passes=EVERY_TYPE, local=local)


def _broadcast(op: Op) -> Rule:
    shape, pairs = op.outputs[0].shape, op.params["broadcast_dimensions"]
    labels = [d if n == shape[d] else None for d, n in zip(pairs, op.inputs[0].shape, strict=True)]
    return _rearranging(op, einsum(labels, range(len(shape))), _in_block_shape)


def _iota_block(op: Op, at: Strategy) -> Sequence[Array]:
    (spec,), dim = at.results, op.params["dimension"]
    if not spec.geometry.dim_axes[dim]:
        return _in_block_shape(op, at)
    indices = held_indices(spec, dim)
    return [lax.broadcast_in_dim(indices.astype(spec.dtype), spec.block_shape, [dim])]


def _reshape(op: Op) -> Rule:
    """Dims fall into groups that hold the same elements. Those of length 1 are in none."""
    shapes = op.inputs[0].shape, op.outputs[0].shape
    orders = op.params["dimensions"] or range(len(shapes[0])), range(len(shapes[1]))
    waiting = [[d for d in order if s[d] > 1] for s, order in zip(shapes, orders, strict=True)]
    factors: list[Factor] = []
    while waiting[0]:
        groups = [[side.pop(0)] for side in waiting]
        while True:
            before, after = (tuple(s[d] for d in g) for s, g in zip(shapes, groups, strict=True))
            if math.prod(before) == math.prod(after):
                break
            smaller = int(math.prod(after) < math.prod(before))
            groups[smaller].append(waiting[smaller].pop(0))
        slots = tuple((tensor, dim) for tensor, group in enumerate(groups) for dim in group)
        factors.append(Same(slots) if before == after else Regrouped(slots, before, after))
    return _rearranging(op, factors, _reshape_block)


def _reshape_block(op: Op, at: Strategy, block: Array) -> Sequence[Array]:
    specs = (*at.operands, *at.results)
    # Padding in any but the first dim of a group would come to lie between its elements.
    if any(
        specs[tensor].geometry.cuts[dim].is_padded and other == tensor
        for factor in _reshape(op).factors
        for (other, _), (tensor, dim) in itertools.pairwise(factor.slots)
    ):
        return without_padding(lambda shapes, x: op.bind(x, new_sizes=shapes[0]), at, [block])
    return op.bind(block, new_sizes=at.results[0].block_shape)


def _transpose(op: Op) -> Rule:
    return _rearranging(op, einsum(range(op.inputs[0].ndim), op.params["permutation"]))


def _with_new_dims(op: Op) -> Rule:
    """Squeeze, stack and unstack: some tensors have dims that the others lack."""
    extra = op.params["dimensions"] if op.name == "squeeze" else [op.params["axis"]]
    ndim = max(op.inputs[0].ndim, op.outputs[0].ndim)
    long = [None if dim in extra else dim for dim in range(ndim)]
    short = [label for label in long if label is not None]
    tensors = (*op.inputs, *op.outputs)
    return _rearranging(op, einsum(*(long if v.ndim == ndim else short for v in tensors)))


def _tile(op: Op) -> Rule:
    if op.inputs[0].ndim != op.outputs[0].ndim:
        return _rearranging(op, ())
    return _rearranging(op, aligned(op, [d for d, n in enumerate(op.params["reps"]) if n != 1]))


def _slice(op: Op) -> Rule:
    starts, stops = op.params["start_indices"], op.params["limit_indices"]
    factors: list[Factor] = []
    for dim, (length, count) in enumerate(
        zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    ):
        slots, window = ((0, dim), (1, dim)), range(starts[dim], stops[dim])
        if len(window) != count:
            slide = Slide(length, count, stride=op.params["strides"][dim], low=-starts[dim])
            factors.append(Sliding(slots, slide))
        else:
            factors.append(Same(slots) if count == length else Windows(slots, length, (window,)))
    return with_halos(_rearranging(op, factors, _slice_block))


def _slice_block(op: Op, at: Strategy, block: Array, *, machine: Machine) -> Sequence[Array]:
    def run(frames: list[Array], paddings: Paddings) -> list[Array]:
        (x,), spec = frames, at.operands[0]
        starts, stops = [*op.params["start_indices"]], [*op.params["limit_indices"]]
        for dim, length in enumerate(at.results[0].block_shape):
            if spec.geometry.dim_axes[dim]:
                x = x if (0, dim) in paddings else take_window(x, spec, dim, starts[dim], length)
                starts[dim], stops[dim] = 0, x.shape[dim]
        return op.bind(x, start_indices=(*starts,), limit_indices=(*stops,))

    return on_frames(_slice(op).factors, at, [block], [0], run, machine)


def _pad(op: Op) -> Rule:
    factors: list[Factor] = []
    for dim, (low, high, between) in enumerate(op.params["padding_config"]):
        slots, length, padded = (
            ((2, dim), (0, dim)),
            op.inputs[0].shape[dim],
            op.outputs[0].shape[dim],
        )
        if min(low, high) < 0 or between:
            slide = Slide(length, padded, low=int(low), dilation=int(between) + 1)
            factors.append(Sliding(slots[::-1], slide))
        else:
            window = Windows(slots, padded, (range(low, low + length),))
            factors.append(window if low or high else Same(slots))
    return with_halos(_rearranging(op, factors, _pad_block))


def _pad_block(
    op: Op, at: Strategy, block: Array, filler: Array, *, machine: Machine
) -> Sequence[Array]:
    def run(frames: list[Array], paddings: Paddings) -> list[Array]:
        x, (spec,), config = frames[0], at.results, [*op.params["padding_config"]]
        for dim, length in enumerate(spec.block_shape):
            start, _, between = config[dim]
            if (0, dim) in paddings:
                config[dim] = *paddings[0, dim], between
            elif spec.geometry.dim_axes[dim]:
                low, *others = set(window_offsets(spec, dim, start))
                if others:
                    blank = jnp.full((*x.shape[:dim], length, *x.shape[dim + 1 :]), filler)
                    x, low = put_window(blank, x, spec, dim, start), 0
                config[dim] = low, length - low - x.shape[dim], 0
        return op.bind(x, filler, padding_config=(*config,))

    block = with_padding(block, at.operands[0], filler)
    return on_frames(_pad(op).factors, at, [block, filler], [filler, filler], run, machine)


def _parts(op: Op) -> tuple[int, list[range]]:
    """Return the dim along which tensors are split or concatenated, and the range of each."""
    is_split = op.name == "split"
    dim = op.params["axis" if is_split else "dimension"]
    ends = itertools.accumulate(v.shape[dim] for v in (op.outputs if is_split else op.inputs))
    return dim, [range(*pair) for pair in itertools.pairwise([0, *ends])]


def _split_or_concatenate(op: Op) -> Rule:
    (dim, windows), count = _parts(op), len(op.inputs) + len(op.outputs)
    order = range(count) if op.name == "split" else [count - 1, *range(count - 1)]
    along = Windows(tuple((tensor, dim) for tensor in order), windows[-1].stop, tuple(windows))
    local = _split_block if op.name == "split" else _concatenate_blocks
    return _rearranging(op, (*aligned(op, [dim]), along), local)


def _split_block(op: Op, at: Strategy, block: Array) -> Sequence[Array]:
    dim, windows = _parts(op)
    return [
        take_window(block, at.operands[0], dim, window.start, part.block_shape[dim])
        for window, part in zip(windows, at.results, strict=True)
    ]


def _concatenate_blocks(op: Op, at: Strategy, *blocks: Array) -> Sequence[Array]:
    (dim, windows), (spec,) = _parts(op), at.results
    if not any(part.geometry.cuts[dim].is_padded for part in at.operands):
        return op.bind(*blocks)
    joined = to_bits(jnp.zeros(spec.block_shape, spec.dtype))
    # In rising order, so that each part overwrites the padding of the one before.
    for window, block in zip(windows, blocks, strict=True):
        joined = put_window(joined, to_bits(block), spec, dim, window.start)
    return [from_bits(joined, spec.dtype)]


RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys(["squeeze", "stack", "unstack"], _with_new_dims),
    **dict.fromkeys(["split", "concatenate"], _split_or_concatenate),
    "broadcast_in_dim": _broadcast,
    "iota": lambda op: Rule(aligned(op), local=_iota_block),
    "reshape": _reshape,
    "transpose": _transpose,
    "tile": _tile,
    "rev": lambda op: _rearranging(op, aligned(op, op.params["dimensions"])),
    "slice": _slice,
    "pad": _pad,
}
