"""Rules for pooling, and for the other ops that reduce windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from reshard.collectives.reductions import MAX, MIN, SUM, identity
from reshard.hardware.machine import Machine
from reshard.ir.graph import Op
from reshard.rules.factors import Factor, Same
from reshard.rules.halos import Paddings, Scattering, Slide, Sliding, on_frames, with_halos
from reshard.rules.rule import Rule, Strategy

_POOLS = {"reduce_window_sum": SUM, "reduce_window_max": MAX, "reduce_window_min": MIN}
_SCATTER, _GATHER = "select_and_scatter_add", "select_and_gather_add"


def _sides(op: Op) -> tuple[list[int], list[int]]:
    """Return the tensors that hold the elements, and those with an entry for each window."""
    if op.name == _SCATTER:
        return [1, 2], [0]
    count = len(op.inputs)
    # The second half of a general reduction's operands are its initial values.
    elements = range(count // 2 if op.name == "reduce_window" else count)
    return [*elements], [*range(count, count + len(op.outputs))]


def _factors(op: Op) -> tuple[Factor, ...]:
    (elements, windows), tensors = _sides(op), (*op.inputs, *op.outputs)
    params, ones = op.params, (1,) * op.outputs[0].ndim
    factors: list[Factor] = []
    for dim, (low, high) in enumerate(params["padding"]):
        slide = Slide(
            tensors[elements[0]].shape[dim],
            tensors[windows[0]].shape[dim],
            (params["window_dimensions"][dim] - 1) * params.get("window_dilation", ones)[dim] + 1,
            params["window_strides"][dim],
            low,
            params.get("base_dilation", ones)[dim],
        )
        slots = tuple((tensor, dim) for tensor in (*elements, *windows))
        if slide.is_trivial:
            factors.append(Same(slots))
        # Nothing is known to be neutral in a general reduction, so its windows may meet no padding.
        elif op.name != "reduce_window" or (max(low, high) <= 0 and slide.dilation == 1):
            kind = Scattering if op.name == _SCATTER else Sliding
            factors.append(kind(slots, slide, len(elements)))
    return tuple(factors)


def _fills(op: Op) -> list[Any]:
    if op.name in _POOLS:
        return [identity(_POOLS[op.name], op.inputs[0].dtype)]
    if op.name in (_SCATTER, _GATHER):
        kind = MAX if op.params["select_prim"] is lax.ge_p else MIN
        return [0, identity(kind, op.inputs[1].dtype)]
    return [0] * len(op.inputs)


def _windows(op: Op) -> Rule:
    linear = ((0,),) if op.name in ("reduce_window_sum", _SCATTER, _GATHER) else ()
    return with_halos(Rule(_factors(op), linear=linear, local=_windows_block, flops=_flops))


def _windows_block(op: Op, at: Strategy, *blocks: Array, machine: Machine) -> Sequence[Array]:
    def run(frames: list[Array], paddings: Paddings) -> list[Array]:
        ends = enumerate(op.params["padding"])
        return op.bind(*frames, padding=tuple(paddings.get((0, dim), own) for dim, own in ends))

    return on_frames(_factors(op), at, blocks, _fills(op), run, machine)


def _flops(op: Op, at: Strategy) -> int:
    windows = at.operands[0] if op.name == _SCATTER else at.results[0]
    return math.prod([*windows.block_shape, *op.params["window_dimensions"], len(at.results)])


RULES: dict[str, Callable[[Op], Rule]] = dict.fromkeys(
    [*_POOLS, "reduce_window", _SCATTER, _GATHER], _windows
)
