"""Which elements of its operand a result of `slice`, `split` or `unstack` is."""

from __future__ import annotations

from reshard.ir.graph import Op

SLICES = ("slice", "split", "unstack")


def slice_ranges(op: Op, number: int) -> list[range]:
    """Return the operand's indices in each dim. An `unstack` also drops the dim that it cuts."""
    params, ranges = op.params, [*map(range, op.inputs[0].shape)]
    if op.name == "slice":
        strides = params["strides"] or [1] * len(ranges)
        return [*map(range, params["start_indices"], params["limit_indices"], strides)]
    is_split = op.name == "split"
    start = sum(params["sizes"][:number]) if is_split else number
    ranges[params["axis"]] = range(start, start + (params["sizes"][number] if is_split else 1))
    return ranges
