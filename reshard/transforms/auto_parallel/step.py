"""`Step`: the function that is planned, with what the user allows for it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import attrs

from reshard.hardware.options import Options
from reshard.ir.microbatches import with_count
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.traced_function import TracedFunction
from reshard.transforms.calls import CallSignature
from reshard.transforms.flat_function import FlatFunction

AXIS_NAMES = ("outer", "inner")


@attrs.frozen
class Step:
    """A function, and what the user allows for it.

    Attributes:
        is_plain: Whether arguments and results must lie as a `NamedSharding` can say.
        stages: The number of pipeline stages, unless that is to be chosen.
    """

    f: Callable[..., Any]
    out_attrs: Any
    donated: tuple[int, ...]
    static: tuple[int, ...]
    options: Options
    can_recompute: bool
    is_plain: bool
    stages: int | None


class SearchTask(NamedTuple):
    """A call on a mesh, with the numbers of the arguments whose layouts are to be chosen."""

    call: CallSignature
    mesh: ProcessMesh
    undecided: Collection[int] = ()


def traced(step: Step, task: SearchTask, count: int | None) -> tuple[FlatFunction, TracedFunction]:
    call, f = task.call, with_count(step.f, count)
    flat = FlatFunction(f, step.out_attrs, call, step.donated, task.undecided)
    return flat, TracedFunction(flat, call.arguments, False, step.options, call.weak)
