"""What one tensor's move needs, kept ready so that a repeated call does next to no work."""

from __future__ import annotations

import functools
from typing import NamedTuple

from reshard.functions import registry
from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options, options_or_default
from reshard.planner.planning import context, plan_move
from reshard.planner.program import Program, is_one_program, program_for
from reshard.planner.waves import Wave

_CAPACITY = 256


class Prepared(NamedTuple):
    target: TensorSpec
    options: Options
    wave: Wave | None
    """None if the tensor is already in its layout."""
    program: Program | None
    """The wave's program, if it needs just one."""


recent: dict[tuple[int, int, int], tuple[Prepared, object]] = {}
"""Moves by the ids of their arguments, which each entry keeps alive.

A collective leaves the processor's caches cold, and then merely hashing the arguments takes a
tenth as long as a small move.
"""


def prepare(
    source: TensorSpec, target: TensorDistAttr | Placements, options: Options | None
) -> Prepared:
    layout, now = as_dist_attr(target, source.process_mesh), context()
    move = _prepared(source, layout, options_or_default(options), now)
    # A list can change, and 64-bit data must be checked against jax_enable_x64 on every call.
    if isinstance(target, TensorDistAttr | str) and source.dtype.itemsize < 8:
        if len(recent) >= _CAPACITY:
            recent.clear()
        recent[id(source), id(target), id(options)] = move, (source, target, options)
        if context() != now:  # Another thread changed the registry meanwhile.
            recent.clear()
    return move


@functools.lru_cache(maxsize=_CAPACITY)
def _prepared(source: TensorSpec, layout: TensorDistAttr, options: Options, _: object) -> Prepared:
    target = with_layout(source, layout)
    if target == source:
        return Prepared(target, options, None, None)
    wave = Wave((plan_move(source, target, options),))
    program = program_for(wave, False) if is_one_program(wave) else None
    return Prepared(target, options, wave, program)


registry.on_change(_prepared.cache_clear)
registry.on_change(recent.clear)
