"""A program in words that are the same on every host that has the same program."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from reshard.devices.arrays import is_traced
from reshard.devices.hosts.facts import Fact, content_of
from reshard.ir.graph import REGION, Graph, Op, Value
from reshard.ir.reader import Reader
from reshard.layout.dist_attr import ByAxis, TensorDistAttr
from reshard.layout.placements import Placement
from reshard.utils import compat

_PRINT_ALIKE = (
    bool,
    int,
    float,
    str,
    complex,
    enum.Enum,
    np.generic,
    np.dtype,
    Placement,
    ByAxis,
    TensorDistAttr,
    type(None),
)


def code_facts(
    graph: Graph, *, with_constants: bool, title: str = "the function"
) -> Iterator[Fact]:
    """Yield each op with its parameters and inner code. Operands are numbered as they appear."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}

    def named(value: Value) -> str:
        kind, constant = f"{value.dtype}{list(value.shape)}", value.constant
        is_array = isinstance(constant, jax.Array) and not is_traced(constant)
        is_known = constant.is_fully_addressable if is_array else isinstance(constant, np.ndarray)
        if with_constants and is_known and value.dtype != jax.dtypes.float0:
            return f"{content_of(constant)}: {kind}"
        return f"%{numbers.setdefault(value, len(numbers))}: {kind}"

    for number, op in enumerate(graph.all_ops()):
        subject, words = f"operation {number} of {title}", [*map(named, op.inputs)]
        words += [f"{key}={x}" for key, x in sorted(op.params.items()) if _prints_alike(x)]
        yield subject, f"{op.name}({', '.join(words)}) -> {', '.join(map(named, op.outputs))}"
        for body in op.bodies:
            yield f"what a body of {subject} returns", ", ".join(map(named, body.outputs))
        if REGION in op.params:
            yield f"the shardings of operation {number}", _region_specs(op.params)
            # Per-device code may well hold a number that is its host's own.
            yield from code_facts(op.params[REGION], with_constants=False, title=subject)
        elif not op.bodies:
            for inner in _inner_code(op):
                yield from code_facts(inner, with_constants=with_constants, title=subject)
    yield f"what {title} returns", ", ".join(map(named, graph.outputs))


def _inner_code(op: Op) -> Iterator[Graph]:
    """Yield the code among an op's parameters, such as that of a loop which is left whole."""
    for _, parameter in sorted(op.params.items()):
        for code in parameter if isinstance(parameter, tuple) else [parameter]:
            if hasattr(compat.opened(code)[0], "eqns"):
                yield Reader(keep_control_flow=True).graph(code)


def _region_specs(params: dict[str, Any]) -> str:
    sides = ([spec.partitions for spec in params[side]] for side in ("in_specs", "out_specs"))
    return " -> ".join(map(str, sides))


def _prints_alike(x: Any) -> bool:
    """Whether its text holds nothing that is one process's own, such as an address."""
    return (
        all(map(_prints_alike, x)) if isinstance(x, tuple | list) else isinstance(x, _PRINT_ALIKE)
    )
