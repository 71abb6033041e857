"""A program in words that are the same on every host that has the same program."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reshard.agreement import Fact
from reshard.layout.dist_attr import ByAxis, TensorDistAttr
from reshard.layout.placements import Placement
from reshard.layout.spec import TensorSpec
from reshard.propagation.graph import REGION, Graph, Value
from reshard.propagation.report.explanation import Explanation

_PRINT_ALIKE = (
    bool,
    int,
    float,
    str,
    np.generic,
    np.dtype,
    Placement,
    ByAxis,
    TensorDistAttr,
    type(None),
)


def tensor_facts(noun: str, names: Sequence[str], specs: Sequence[TensorSpec]) -> Iterator[Fact]:
    """Yield each tensor's dtype, shape and layout. Those without a name get their number."""
    for number, spec in enumerate(specs):
        name = names[number] if number < len(names) else f"number {number}"
        yield f"{noun} {name}", f"{spec.dtype}{list(spec.shape)} in {spec.dist_attr!r}"


def code_facts(graph: Graph, *, with_constants: bool) -> Iterator[Fact]:
    """Yield each op with its parameters, and with its operands numbered as they first appear."""
    numbers = {value: number for number, value in enumerate(graph.inputs)}

    def named(value: Value) -> str:
        kind = f"{value.dtype}{list(value.shape)}"
        if not with_constants or not isinstance(value.constant, np.ndarray) or value.is_opaque:
            return f"%{numbers.setdefault(value, len(numbers))}: {kind}"
        if value.size == 1:
            return f"{value.constant.item()}: {kind}"
        return f"constant {hashlib.sha256(value.constant.tobytes()).hexdigest()[:12]}: {kind}"

    for number, op in enumerate(graph.all_ops()):
        words = [*map(named, op.inputs)]
        words += [f"{key}={x}" for key, x in sorted(op.params.items()) if _prints_alike(x)]
        call = f"{op.name}({', '.join(words)}) -> {', '.join(map(named, op.outputs))}"
        yield f"operation {number} of the function", call
        if REGION in op.params:
            yield f"the shardings of operation {number}", _region_specs(op.params)
            # Per-device code may well hold a number that is its host's own.
            for subject, text in code_facts(op.params[REGION], with_constants=False):
                yield subject.replace("the function", f"operation {number} of the function"), text
    yield "what the function returns", ", ".join(map(named, graph.outputs))


def move_facts(explanation: Explanation) -> Iterator[Fact]:
    for number, move in enumerate(explanation.moves):
        yield f"move {number} of the program", str(move.plan.steps)


def _region_specs(params: dict[str, Any]) -> str:
    sides = ([spec.partitions for spec in params[side]] for side in ("in_specs", "out_specs"))
    return " -> ".join(map(str, sides))


def _prints_alike(x: Any) -> bool:
    """Whether its text holds nothing that is one process's own, such as an address."""
    return all(map(_prints_alike, x)) if isinstance(x, tuple) else isinstance(x, _PRINT_ALIKE)
