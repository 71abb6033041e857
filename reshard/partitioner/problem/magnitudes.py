"""How small and how large the elements of a value can be, as far as constants tell."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from reshard.ir.graph import Graph, Op, Value

_SAME_ELEMENTS = frozenset(
    {"abs", "broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "stop_gradient"}
    | {"tile", "transpose"}
)


class Magnitude(NamedTuple):
    """Bounds on the absolute value of every element. By default, nothing is known."""

    least: float = 0
    most: float = math.inf


def magnitude_of(constant: object) -> Magnitude:
    """Return the bounds of a number or a NumPy array.

    >>> magnitude_of(np.array([0.5, -3]))
    Magnitude(least=0.5, most=3.0)
    """
    array = np.asarray(constant)
    sizes = np.abs(array if array.dtype.kind in "fc" else array.astype(float))
    if not sizes.size or np.isnan(sizes).any():
        return Magnitude()
    return Magnitude(float(sizes.min()), float(sizes.max()))


class Magnitudes:
    """The bounds of each value in a graph and in its bodies."""

    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, Magnitude] = {}
        for op in graph.all_ops():
            if found := self._after(op):
                self._known[op.outputs[0]] = found

    def __getitem__(self, value: Value) -> Magnitude:
        if value in self._known:
            return self._known[value]
        if isinstance(value.constant, np.ndarray) and not value.is_opaque:
            return self._known.setdefault(value, magnitude_of(value.constant))
        return Magnitude(0, 1) if value.dtype == np.bool_ else Magnitude()

    def _after(self, op: Op) -> Magnitude | None:
        if not op.inputs or op.inputs[0].is_opaque or any(v.is_opaque for v in op.outputs):
            return None
        if op.name in _SAME_ELEMENTS or (op.name == "neg" and op.inputs[0].dtype.kind != "u"):
            return self[op.inputs[0]]
        if op.name == "convert_element_type":
            least, most = self[op.inputs[0]]
            # An integer may wrap around, and a real number lacks the imaginary part.
            is_kept = op.inputs[0].dtype.kind != "c" and op.outputs[0].dtype.kind not in "biu"
            return Magnitude(least, most) if is_kept else None
        if op.name == "clamp":
            return Magnitude(most=max(self[op.inputs[0]].most, self[op.inputs[2]].most))
        floor = op.inputs[-1].constant
        if op.name == "max" and isinstance(floor, np.ndarray) and np.all(floor > 0):
            return Magnitude(least=self[op.inputs[1]].least)
        if op.name == "sqrt":
            return Magnitude(*map(math.sqrt, self[op.inputs[0]]))
        if op.name == "div" and self[op.inputs[1]].least:
            return Magnitude(most=self[op.inputs[0]].most / self[op.inputs[1]].least)
        return None
