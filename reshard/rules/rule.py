"""`Rule`: what a primitive allows, as data."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from reshard.hardware.machine import Machine
from reshard.ir.graph import Op
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec
from reshard.rules.factors import Factor, Same, Slot

SUMS = frozenset({ReduceType.SUM, ReduceType.AVG})
EVERY_TYPE = frozenset(ReduceType)
GIVEN_RULE = "spmd_rule"
"""The parameter in which an op brings a rule of its own, as per-device code does."""

Labels: TypeAlias = Iterable[Hashable | None]
"""A name for each dim of a tensor, or None for a dim that must be whole."""


class Scaling(enum.Enum):
    """What the operands outside a linear group do to the terms of a Partial."""

    PRODUCT = enum.auto()
    QUOTIENT = enum.auto()
    UNKNOWN = enum.auto()


class Strategy(NamedTuple):
    """Layouts in which an op can run block by block."""

    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]


class OpCollective(NamedTuple):
    """A collective that an op's own per-device code runs, such as a halo exchange."""

    collective: str
    axes: tuple[int, ...]
    received_bytes: int
    """What the busiest device receives each time."""
    repeats: int = 1


@attrs.frozen(cache_hash=True)
class Rule:
    """What an op allows. A dim that is in no factor must be whole.

    Attributes:
        factors: The dims that may be cut. A factor that no result has is reduced.
        reduce: The type of Partial that cutting a reduced factor leaves.
        masked: The operands whose padding along reduced factors is replaced first.
        mask_as: The reduction whose identity replaces it, if that is not `reduce`.
        addends: The operands that are added to the reduction, so only one device may count them.
        linear: Groups of operands. A Partial passes when exactly one group is Partial.
        passes: The types of Partial that may pass.
        scaling: How the other operands scale a Partial that passes, if they do.
        local: Makes result blocks of (op, strategy, *blocks), if the primitive alone does not.
        needs_machine: Whether `local` also takes the keyword `machine`, to pick its collectives.
        only: The one strategy of an op whose layouts the user has given, as to per-device code.
        calls: Lists the collectives that `local` runs, given (op, strategy).
        flops: Counts one device's operations, given (op, strategy), where the usual count is off.
        scratch: Counts the bytes that `local` needs beside operands and results, likewise.
    """

    factors: tuple[Factor, ...] = ()
    reduce: ReduceType | None = None
    masked: tuple[int, ...] = ()
    mask_as: ReduceType | None = None
    addends: tuple[int, ...] = ()
    linear: tuple[tuple[int, ...], ...] = ()
    passes: frozenset[ReduceType] = SUMS
    scaling: Scaling | None = None
    local: Callable[..., Sequence[Any]] | None = None
    needs_machine: bool = False
    only: Strategy | None = None
    calls: Callable[[Op, Strategy], Sequence[OpCollective]] | None = None
    flops: Callable[[Op, Strategy], int] | None = None
    scratch: Callable[[Op, Strategy], int] | None = None

    def run(self, op: Op, at: Strategy, blocks: Sequence[Any], machine: Machine) -> Sequence[Any]:
        """Return the result blocks of an op on one device."""
        if self.local is None:
            return op.bind(*blocks)
        return self.local(op, at, *blocks, **({"machine": machine} if self.needs_machine else {}))

    def reduced(self, operands: int) -> list[Factor]:
        return [f for f in self.factors if all(tensor < operands for tensor, _ in f.slots)]


def einsum(*tensors: Labels) -> tuple[Factor, ...]:
    """Return a factor for each label among those of the operands and then the results."""
    slots: dict[Hashable, list[Slot]] = collections.defaultdict(list)
    for number, labels in enumerate(tensors):
        for dim, label in enumerate(labels):
            if label is not None:
                slots[label].append((number, dim))
    return tuple(Same(tuple(found)) for found in slots.values())


def aligned(op: Op, whole: Iterable[int] = ()) -> tuple[Factor, ...]:
    """Return a factor for each dim but `whole`. Scalars and dims of length 1 are broadcast."""
    shape, skipped = op.outputs[0].shape, set(whole)
    return einsum(
        *(
            [d if n == shape[d] and d not in skipped else None for d, n in enumerate(value.shape)]
            for value in (*op.inputs, *op.outputs)
        )
    )


def together(op: Op, first: int = 0) -> tuple[tuple[int, ...], ...]:
    """Return the operands from `first` on as one linear group."""
    return (tuple(range(first, len(op.inputs))),)
