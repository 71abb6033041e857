"""The ops of a transform that are left to the server, as plain data.

The two jobs may run different versions of JAX, and no code passes between them. So the server can
be left only the ops in the table here. They widen, repeat or rearrange what has been sent.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.layout.dtypes import as_dtype
from reshard.transfer.expressions import Expression

VALUE, CONSTANT, CAST = "value", "constant", "convert_element_type"
_MOST_CONSTANT_ELEMENTS = 16

REARRANGING: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "broadcast_in_dim": (lax.broadcast_in_dim, ("shape", "broadcast_dimensions")),
    "concatenate": (lambda *xs: lax.concatenate(xs[:-1], xs[-1]), ("dimension",)),
    "copy": (jnp.copy, ()),
    "pad": (lax.pad, ("padding_config",)),
    "reshape": (lax.reshape, ("new_sizes", "dimensions")),
    "rev": (lax.rev, ("dimensions",)),
    "slice": (lax.slice, ("start_indices", "limit_indices", "strides")),
    "squeeze": (lax.squeeze, ("dimensions",)),
    "stack": (lambda *xs: jnp.stack(xs[:-1], xs[-1]), ("axis",)),
    "tile": (jnp.tile, ("reps",)),
    "transpose": (lax.transpose, ("permutation",)),
}
"""For each primitive, a function of its operands and then of the parameters that are named."""
_OPS = REARRANGING | {
    CAST: (lambda x, name: lax.convert_element_type(x, as_dtype(name)), ("new_dtype",)),
    **{name: (getattr(lax, name), ()) for name in ("add", "sub", "mul", "div")},
}


class Line(NamedTuple):
    """A line of a recipe: a value of the snapshot, a small constant, or an op on earlier lines."""

    kind: str
    operands: Sequence[int]
    params: Sequence[Any]


def can_be_a_line(node: Expression) -> bool:
    """Whether a server can make this from its operands."""
    if any(one.value.is_opaque for one in (node, *node.operands)):
        return False
    if node.op is None:
        return node.source is None and node.value.size <= _MOST_CONSTANT_ELEMENTS
    keeps_type = all(operand.value.dtype == node.value.dtype for operand in node.operands)
    return node.op.name == CAST or (node.op.name in _OPS and keeps_type)


def as_line(node: Expression, operands: Sequence[int]) -> Line:
    if node.op is None:
        data = np.asarray(node.value.constant, node.value.dtype)
        return Line(CONSTANT, (), [data.dtype.name, data.shape, data.tobytes().hex()])
    params = node.op.params
    return Line(node.op.name, operands, [_plain(params[key]) for key in _OPS[node.op.name][1]])


def _plain(param: Any) -> Any:
    if isinstance(param, np.dtype):
        return param.name
    return None if param is None else np.asarray(param, np.int64).tolist()


def _hashable(param: Any) -> Any:
    return tuple(map(_hashable, param)) if isinstance(param, list) else param


def followed(
    recipe: Sequence[Line], values: Sequence[Array], given: Mapping[int, Array]
) -> list[Any]:
    """Return the array of each line. Those of the lines in `given` are made already."""
    made: list[Any] = []
    for number, (kind, operands, params) in enumerate(recipe):
        if number in given:
            made.append(given[number])
        elif kind == VALUE:
            made.append(values[params[0]])
        elif kind == CONSTANT:
            dtype, shape, digits = params
            made.append(np.frombuffer(bytes.fromhex(digits), as_dtype(dtype)).reshape(shape))
        else:
            made.append(_OPS[kind][0](*(made[n] for n in operands), *_hashable(params)))
    return made
