"""The moves into a program from other meshes, and out of it. They run as programs of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from reshard.devices.arrays import is_traced, regrouped, typed_as
from reshard.devices.meshes import storage_sharding
from reshard.hardware.options import Options
from reshard.layout.spec import TensorSpec
from reshard.partitioner.mesh_choice import same_data_on
from reshard.partitioner.schedule.steps import ScheduledMove
from reshard.planner.routing import context
from reshard.runtime.prepared import prepare
from reshard.storage.gradients import moved_under_trace


def only_relabels(source: TensorSpec, target: TensorSpec) -> bool:
    """Whether each device of the target holds its part of the storage already."""
    same = same_data_on(target.process_mesh, source)
    return same == target and source.geometry.shard_shape == target.geometry.shard_shape


def passed(
    arrays: Sequence[Any], moves: Mapping[int, ScheduledMove], options: Options
) -> list[Any]:
    """Return `arrays`, with those that `moves` numbers moved. They must be storage."""
    results, waiting = list(arrays), {}
    for number, move in moves.items():
        if not is_traced(x := arrays[number]) and only_relabels(move.source, move.target):
            results[number] = regrouped(x, x.shape, storage_sharding(move.target))
        else:
            waiting[number] = move.source, move.target
    if waiting:
        sources, ends = [arrays[number] for number in waiting], tuple(waiting.values())
        if any(map(is_traced, sources)):
            moved = moved_under_trace(sources, ends, options)
        else:
            names = tuple(f"array {number} of the program" for number in waiting)
            moved = prepare(names, ends, options, context()).run(sources)
        for number, result in zip(waiting, moved, strict=True):
            results[number] = result
    return [
        new if new is old else typed_as(old, new) for old, new in zip(arrays, results, strict=True)
    ]
