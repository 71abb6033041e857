"""What an op needs beside its operands and results: its bodies, and buffers of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.core import jaxprs_in_params

from reshard.hardware.backends import Backend
from reshard.hardware.options import Options
from reshard.ir.decompositions import DECOMPOSITIONS
from reshard.ir.graph import REGION
from reshard.ir.reader import Reader
from reshard.layout.dtypes import is_narrow_float
from reshard.layout.spec import TensorSpec
from reshard.partitioner.schedule.schedule import Schedule, as_it_stands
from reshard.partitioner.schedule.steps import Compute

_WITH_CODE = frozenset({"cond", "scan", "while", *DECOMPOSITIONS})
HASHES = frozenset({"random_bits", "threefry2x32"})
HASH_WORDS = 2
"""The 32-bit words of the state that the hash keeps for each element."""
_WORDS_ON_CPU = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], 1.25),
    **dict.fromkeys(HASHES, HASH_WORDS),
    **dict.fromkeys(["random_fold_in", "random_split"], 2 * HASH_WORDS),
    **dict.fromkeys(["eig", "eigh", "qr", "schur", "svd"], 2),
    "random_gamma": 40,
}
"""The ops that are loops or several passes there, with the words they take for each element."""


def unread_bodies(step: Compute, options: Options) -> Sequence[Schedule]:
    """Return the code inside an op that is run whole, as a `while` under `vmap` is."""
    op = step.op
    if op.name not in _WITH_CODE or not step.lacks_a_rule or not step.writes:
        return ()
    mesh = step.writes[0][1].process_mesh
    return [
        as_it_stands(Reader().graph(code), mesh, options) for code in jaxprs_in_params(op.params)
    ]


def workspace(step: Compute, backend: Backend) -> int:
    """Return the bytes that an op needs while it runs, if it is not fused."""
    op, (operands, results) = step.op, step.strategy
    size = step.rule.scratch(op, step.strategy) if step.rule.scratch else 0
    if not backend.loops_over_kernels or op.bodies or op.keeps_layouts or REGION in op.params:
        return size
    specs = (*operands, *results)
    # It computes on float32 copies of narrow floats. Readers mostly take a result as it is then.
    size += sum(wide_bytes(spec) for spec in specs if is_narrow_float(spec.dtype))
    size -= sum(spec.block_bytes for spec in results if is_narrow_float(spec.dtype))
    if op.name == "ragged_dot_general":
        # Each group gets a masked copy of the rows.
        rows = sum(map(wide_bytes, (operands[0], results[0])))
        return size + operands[2].shape[-1] * rows
    return size + int(_WORDS_ON_CPU.get(op.name, 0) * max(map(wide_bytes, specs), default=0))


def wide_bytes(spec: TensorSpec) -> int:
    """Return the size of a block whose elements are widened to at least 32 bits."""
    return math.prod(spec.block_shape) * max(spec.dtype.itemsize, 4)
