"""The rule for grouped matmuls, as in a mixture of experts, and so for their gradients.

One dim of the left operand is ragged: it is made of groups, whose sizes are the third operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from reshard.functions.blocks import with_padding
from reshard.ir.graph import Op
from reshard.layout.spec import TensorSpec
from reshard.rules.arithmetic import matmul_labels, matmul_rule
from reshard.rules.indices import held_before, held_indices, translated
from reshard.rules.rule import Rule, Strategy, einsum

_GROUP = "group", 0


class _DimLabels(NamedTuple):
    """The labels of each tensor's dims."""

    left: Sequence[Hashable]
    right: Sequence[Hashable]
    sizes: Sequence[Hashable | None]
    result: Sequence[Hashable]
    ragged: Hashable


def _dims(op: Op) -> _DimLabels:
    numbers = op.params["ragged_dot_dimension_numbers"]
    left, right, result = matmul_labels(op, numbers.dot_dimension_numbers)
    kind, number = ragged = left[numbers.lhs_ragged_dimensions[0]]
    for dim in numbers.rhs_group_dimensions:
        result.remove(right[dim])
        right[dim] = _GROUP
    # The sizes may differ along the batch dims, and along those of its kind before the ragged one.
    leading = sorted(x for x in left if x[0] == "batch" != kind or (x[0] == kind and x[1] < number))
    sizes = [*(leading if op.inputs[2].ndim > 1 else ()), None]
    return _DimLabels(left, right, sizes, [_GROUP, *result] if kind == "sum" else result, ragged)


def _ragged_dot(op: Op) -> Rule:
    if op.params["group_offset"] is not None:
        return Rule()
    return matmul_rule(einsum(*_dims(op)[:4]), local=_block, flops=_flops, scratch=_scratch)


def _cut_groups(dims: _DimLabels, at: Strategy) -> tuple[TensorSpec, int] | None:
    """Return the tensor and the dim that have an entry for each group, if that dim is cut."""
    for labels, spec in (dims.right, at.operands[1]), (dims.result, at.results[0]):
        if _GROUP in labels and spec.geometry.chains[dim := labels.index(_GROUP)]:
            return spec, dim
    return None


def _block(op: Op, at: Strategy, left: Array, right: Array, sizes: Array) -> Sequence[Array]:
    dims, spec = _dims(op), at.operands[0]
    dim, groups = dims.left.index(dims.ragged), _cut_groups(dims, at)
    sizes = with_padding(sizes, at.operands[2])
    if not groups and not spec.geometry.chains[dim]:
        return op.bind(left, right, sizes)
    ends = held_before(spec, dim, jnp.cumsum(sizes.astype(np.int32), -1))
    sizes = jnp.diff(ends, prepend=0)
    if not groups:
        return op.bind(left, right, sizes)

    # The rows of this device's groups come first, and go back to their places afterwards.
    own = held_indices(*groups)
    starts, sizes = (jnp.take(x, own, -1, mode="fill", fill_value=0) for x in (ends - sizes, sizes))
    packed = jnp.cumsum(sizes, -1) - sizes

    def moved(x: Array, labels: Sequence[Hashable], old: Array, new: Array) -> Array:
        rows = jnp.arange(spec.block_shape[dim])
        sources, inside = translated(rows, *(t[..., None, :] for t in (new, old, sizes)))
        order = [labels.index(label) for label in (*dims.sizes[:-1], dims.ragged)]
        sources, inside = (
            jnp.moveaxis(jnp.expand_dims(t, range(t.ndim, x.ndim)), range(t.ndim), order)
            for t in (sources, inside)
        )
        taken = jnp.take_along_axis(x, sources, order[-1], mode="clip")
        return jnp.where(inside, taken, jnp.zeros((), x.dtype))

    left = moved(left, dims.left, starts, packed)
    if _GROUP in dims.result:
        return op.bind(left, moved(right, dims.right, starts, packed), sizes)
    return [moved(op.bind(left, right, sizes)[0], dims.result, packed, starts)]


def _flops(op: Op, at: Strategy) -> int:
    """Each row meets one group's matrix, and the groups are taken to be of one size."""
    dims, (left, right, _) = _dims(op), at.operands
    lengths = dict(
        zip((*dims.left, *dims.right), left.block_shape + right.block_shape, strict=True)
    )
    flops = 2 * math.prod(length for label, length in lengths.items() if label != _GROUP)
    if groups := _cut_groups(dims, at):
        spec, dim = groups
        return flops * spec.block_shape[dim] // spec.shape[dim]
    return flops


def _scratch(op: Op, at: Strategy) -> int:
    if not _cut_groups(dims := _dims(op), at):
        return 0
    other = at.operands[1] if _GROUP in dims.result else at.results[0]
    return at.operands[0].block_bytes + other.block_bytes


RULES: dict[str, Callable[[Op], Rule]] = {"ragged_dot_general": _ragged_dot}
