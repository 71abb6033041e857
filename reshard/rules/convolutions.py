"""The rule for convolutions, and so for their gradients, which are convolutions too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from reshard.collectives.group import whole_mesh
from reshard.functions.blocks import with_padding
from reshard.hardware.machine import Machine
from reshard.ir.graph import Op
from reshard.rules.arithmetic import matmul_rule
from reshard.rules.factors import Factor, Grouped, Same, Slot
from reshard.rules.halos import Paddings, Slide, Sliding, needed_places, on_frames, with_halos
from reshard.rules.indices import by_rank
from reshard.rules.rule import Rule, Strategy

_COUNTS = ("batch_group_count", "feature_group_count")
"""In the order of the image's dims that they divide."""


def _channels(op: Op) -> Iterator[Factor]:
    image, kernel, result = op.params["dimension_numbers"]
    made = (1, kernel[0]), (2, result[1])
    ungrouped = ((0, image[0]), (2, result[0])), ((0, image[1]), (1, kernel[1]))
    for name, slots in zip(_COUNTS, ungrouped, strict=True):
        if (count := op.params[name]) == 1:
            yield Same(slots)
        else:
            grouped, tensors = (slots[0], *made), (*op.inputs, *op.outputs)
            yield Grouped(grouped, count, tuple(tensors[t].shape[d] // count for t, d in grouped))
    if all(op.params[name] == 1 for name in _COUNTS):
        yield Same(made)


def _spatial(op: Op) -> Iterator[Factor]:
    """The image is cut with the longer of the result and the kernel.

    In a kernel's gradient, the kernel's part is played by the long gradient of the result. Its
    entries are then the windows, and each device sums over those that it holds.
    """
    params, tensors = op.params, (*op.inputs, *op.outputs)
    for number, dims in enumerate(zip(*(d[2:] for d in params["dimension_numbers"]), strict=True)):
        length, taps, places = (value.shape[dim] for value, dim in zip(tensors, dims, strict=True))
        sides = [(places, params["window_strides"][number]), (taps, params["rhs_dilation"][number])]
        tensor = 1 if taps > places else 2
        (windows, stride), (count, step) = sides[::-1] if tensor == 1 else sides
        low, dilation = params["padding"][number][0], params["lhs_dilation"][number]
        slide = Slide(length, windows, (count - 1) * step + 1, stride, low, dilation)
        slots = (0, dims[0]), (tensor, dims[tensor])
        yield Same(slots) if slide.is_trivial else Sliding(slots, slide)


def _convolution(op: Op) -> Rule:
    return with_halos(matmul_rule((*_channels(op), *_spatial(op)), local=_convolution_block))


def _convolution_block(op: Op, at: Strategy, *blocks: Array, machine: Machine) -> Sequence[Array]:
    dims, (image, _) = op.params["dimension_numbers"][0], at.operands
    counts = {
        name: op.params[name] * image.block_shape[dim] // image.shape[dim]
        for name, dim in zip(_COUNTS, dims, strict=False)
        if op.params[name] > 1
    }
    if counts:
        # XLA may keep groups apart by multiplying with zeros, which would spread a NaN.
        blocks = tuple(map(with_padding, blocks, at.operands))

    factors = [*_spatial(op)]
    # Zeros that stand for no entry of the kernel would turn an infinity in the image into NaN.
    # Those for the image's padding do that on one device too, unless XLA skips its padding there.
    skips_padding = _skips_padding(op)
    needed = {s: spans for s, spans in needed_places(factors, at).items() if s[0] or skips_padding}
    variants = [*zip(*needed.values(), strict=True)] or [()]

    def run(frames: list[Array], paddings: Paddings) -> list[Array]:
        ends = zip(dims[2:], op.params["padding"], strict=True)
        padding = [paddings.get((0, dim), own) for dim, own in ends]

        def convolve(spans: Sequence[range], *frames: Array) -> list[Array]:
            return _without_fill(op, frames, dict(zip(needed, spans, strict=True)), padding, counts)

        return by_rank(whole_mesh(image.process_mesh), variants, convolve, *frames)

    return on_frames(factors, at, blocks, [0, 0], run, machine)


def _skips_padding(op: Op) -> bool:
    """Whether XLA may leave an image's padding out of the sums, and not multiply by its zeros.

    It does for holes, crops, wide types and very long or short windows.
    """
    (image, kernel), params = op.inputs, op.params
    dims = (spec[2:] for spec in params["dimension_numbers"][:2])
    sides = zip(
        *dims, params["padding"], params["lhs_dilation"], params["rhs_dilation"], strict=True
    )
    for of_image, of_kernel, padding, dilation, step in sides:
        extent = (kernel.shape[of_kernel] - 1) * step + 1
        if dilation > 1 or not 0 <= min(padding) <= max(padding) < extent <= image.shape[of_image]:
            return True
    return image.dtype.itemsize > 4


def _without_fill(
    op: Op,
    frames: Sequence[Array],
    spans: Mapping[Slot, range],
    padding: Sequence[tuple[int, int]],
    counts: Mapping[str, int],
) -> list[Array]:
    """Convolve only some places of the frames. The padding changes so that none of them shifts."""
    if not all(spans.values()):
        whole = functools.partial(op.bind, padding=(*padding,), **counts)
        return [jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(whole, *frames)]
    frames, padding = [*frames], [*padding]
    for (tensor, dim), span in spans.items():
        number = op.params["dimension_numbers"][tensor].index(dim) - 2
        step = -op.params["rhs_dilation"][number] if tensor else op.params["lhs_dilation"][number]
        (low, high), after = padding[number], frames[tensor].shape[dim] - span.stop
        padding[number] = low + step * span.start, high + step * after
        frames[tensor] = lax.slice_in_dim(frames[tensor], span.start, span.stop, axis=dim)
    return op.bind(*frames, padding=(*padding,), **counts)


RULES: dict[str, Callable[[Op], Rule]] = {"conv_general_dilated": _convolution}
