"""Sums of narrow floats that are taken in float32, and rounded once at the end.

Over a cut dim, each device makes one term of such a sum. In float16 a term can overflow although
the sum does not, and in any narrow type it would be rounded.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import numpy as np
from jax import lax

from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op, Value
from reshard.layout.dtypes import has_narrow_range, is_narrow_float

_MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_WIDE = np.dtype(np.float32)


def with_wide_sums(graph: Graph, options: Options) -> Graph:
    """Widen the sums of float16 and float8, and with `accumulate_dtype` those of bfloat16 too."""
    return attrs.evolve(graph, ops=tuple(new for op in graph.ops for new in _widened(op, options)))


def _widened(op: Op, options: Options) -> Iterator[Op]:
    if op.bodies:
        yield attrs.evolve(op, bodies=tuple(with_wide_sums(body, options) for body in op.bodies))
        return
    if op.name not in (*_MATMULS, "reduce_sum") or not _is_too_narrow(op.outputs[0], options):
        yield op
        return
    wide = attrs.evolve(op.outputs[0], dtype=_WIDE)
    if op.name in _MATMULS:
        params = op.params | {"preferred_element_type": _WIDE}
        yield attrs.evolve(op, params=params, outputs=(wide,))
    else:
        operand = attrs.evolve(op.inputs[0], dtype=_WIDE, constant=None)
        yield _cast(op, op.inputs[0], operand)
        yield attrs.evolve(op, inputs=(operand,), outputs=(wide,))
    yield _cast(op, wide, op.outputs[0])


def _is_too_narrow(value: Value, options: Options) -> bool:
    is_asked = options.accumulate_dtype is not None
    return has_narrow_range(value.dtype) or (is_asked and is_narrow_float(value.dtype))


def _cast(near: Op, old: Value, new: Value) -> Op:
    params = {"new_dtype": new.dtype, "weak_type": False, "sharding": None}
    primitive = lax.convert_element_type_p
    return attrs.evolve(near, primitive=primitive, params=params, inputs=(old,), outputs=(new,))
