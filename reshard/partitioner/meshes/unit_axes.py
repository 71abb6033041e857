"""Mesh axes of size 1, on which every placement holds the same block.

The solver takes them all as replicated, so they cost it nothing. Afterwards their placements are
carried from the arguments to the results, so that `x + 1` comes back in the layout of `x`.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from reshard.ir.graph import Value
from reshard.ir.markers import pin_p
from reshard.layout.dist_attr import as_dist_attr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import ReduceType, Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute
from reshard.rules.factors import Same, chains_of
from reshard.rules.strategies import laid


class _UnitCut(NamedTuple):
    dim: int
    shard: Shard
    place: int
    """How many cuts of the dim come before it."""


_Marks: TypeAlias = Mapping[int, _UnitCut | ReduceType]
"""What each axis of size 1 does to a value, unless it replicates it."""


def unit_axes(mesh: ProcessMesh) -> list[int]:
    return [axis for axis, length in enumerate(mesh.shape) if length == 1]


def results_with_unit_axes(schedule: Schedule, arguments: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return the layouts of a schedule's results, given its arguments' true layouts."""
    specs = [spec for _, spec in schedule.outputs]
    if not specs or not unit_axes(specs[0].process_mesh):
        return specs
    marks = _carried(schedule, [*map(_marks_of, arguments)], collections.defaultdict(dict))
    return [*map(_marked, specs, marks)]


def _marks_of(spec: TensorSpec) -> _Marks:
    marks: dict[int, _UnitCut | ReduceType] = {**spec.dist_attr.partial_status}
    for dim, chain in enumerate(chains_of(spec)):
        marks |= {axis: _UnitCut(dim, shard, n) for n, (axis, shard) in enumerate(chain)}
    return {axis: marks[axis] for axis in unit_axes(spec.process_mesh) if axis in marks}


def _marked(spec: TensorSpec, marks: _Marks) -> TensorSpec:
    chains = [[*chain] for chain in chains_of(spec)]
    cuts = {axis: mark for axis, mark in marks.items() if isinstance(mark, _UnitCut)}
    for axis, cut in sorted(cuts.items(), key=lambda item: item[1].place):
        chains[cut.dim].insert(cut.place, (axis, cut.shard))
    kinds = [mark for mark in marks.values() if isinstance(mark, ReduceType)]
    kind = spec.geometry.reduce_type or next(iter(kinds), None)
    partial = (*spec.geometry.partial_axes, *(a for a, mark in marks.items() if mark is kind))
    # A cut may not fit a length, nor a type of Partial a dtype.
    with contextlib.suppress(ValueError):
        return laid(spec, tuple(map(tuple, chains)), partial, kind)
    return spec


def _carried(
    schedule: Schedule, inputs: Sequence[_Marks], known: dict[Value, _Marks]
) -> list[_Marks]:
    known.update(zip((value for value, _ in schedule.inputs), inputs, strict=True))
    for compute in schedule.computes:
        op, operands = compute.op, [known[value] for value in compute.op.inputs]
        if op.primitive is pin_p:
            spec = compute.strategy.results[0]
            layout = as_dist_attr(op.params["target"], spec.process_mesh)
            results = [_marks_of(with_layout(spec, layout))]
        elif op.keeps_layouts:
            results = operands
        elif op.bodies and op.name == "cond":
            results = _carried(compute.bodies[0], operands[1:], known)
        elif op.bodies:
            rows = [_shifted(marks, -1) for marks in operands[op.carried :]]
            ends = _carried(compute.bodies[-1], operands[: op.carried] + rows, known)
            results = [{**ends[n], **operands[n]} for n in range(op.carried)]
            results += [_shifted(marks, 1) for marks in ends[op.carried :]]
        else:
            results = _through_rule(compute, operands)
        known.update(zip(op.outputs, results, strict=True))
    return [known[value] for value, _ in schedule.outputs]


def _shifted(marks: _Marks, dims: int) -> _Marks:
    """Return the marks of a stack's rows (-1), or of the stack of some rows (1)."""
    return {
        axis: mark._replace(dim=mark.dim + dims) if isinstance(mark, _UnitCut) else mark
        for axis, mark in marks.items()
        if not isinstance(mark, _UnitCut) or mark.dim + dims >= 0
    }


def _through_rule(compute: Compute, operands: Sequence[_Marks]) -> list[_Marks]:
    """Each axis follows the first operand whose mark the rule allows."""
    op, rule, count = compute.op, compute.rule, len(operands)
    factors = {slot: factor for factor in rule.factors for slot in factor.slots}
    linear = {number for group in rule.linear for number in group}
    results: list[dict[int, _UnitCut | ReduceType]] = [{} for _ in op.outputs]
    settled: set[int] = set()
    for number, marks in enumerate(operands):
        for axis, mark in marks.items():
            if axis in settled:
                continue
            if isinstance(mark, ReduceType):
                is_same_dtype = all(v.dtype == op.inputs[number].dtype for v in op.outputs)
                if number in linear and mark in rule.passes and is_same_dtype:
                    settled.add(axis)
                    for result in results:
                        result[axis] = mark
            elif factor := factors.get((number, mark.dim)):
                settled.add(axis)
                shard = mark.shard if isinstance(factor, Same) else Shard(0)
                for tensor, result in enumerate(results, count):
                    if tensor in factor.places:
                        result[axis] = _UnitCut(factor.places[tensor][0][1], shard, mark.place)
                    elif rule.reduce not in (None, ReduceType.PROD):
                        # No gradient would pass through a Partial("prod").
                        result[axis] = ReduceType(rule.reduce)
    return [*results]
