"""Where to put the borders between stages, so that the slowest is as quick as it can be."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from reshard.hardware.machine import Machine
from reshard.ir.graph import Graph, Op
from reshard.layout.cuts import subdivided, uncut
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.partitioner.problem.work import is_matmul, work_seconds
from reshard.partitioner.recompute.segments import passing_bytes
from reshard.pipelines.dividing.division import loop_of
from reshard.pipelines.dividing.homes import TINY
from reshard.pipelines.stages import Layers, Residence
from reshard.rules.registry import rule_for
from reshard.rules.rule import Rule
from reshard.rules.strategies import blank_of

_ONE_DEVICE = ProcessMesh([0])
_PASSES = 3
"""The backward pass takes about twice as long as the forward pass."""
_EVEN_ENOUGH = 1.08
"""Uneven stages pad a stack and copy it, so even ones may be this much slower."""


@attrs.define
class Unit:
    """The work from the first read of some weights to that of the next, for one microbatch.

    Attributes:
        weights: The numbers of those arguments.
        layer: Its row in them, if they are stacks.
        entering: The bytes that a border before it has to pass.
        seconds: The time of its matmuls on one device, forwards and backwards.
    """

    weights: Sequence[int]
    layer: int | None
    entering: int
    seconds: float = 0


def units_of(graph: Graph, machine: Machine) -> list[Unit]:
    """Return the units of the model in the loop over microbatches, in order."""
    (body,) = (loop := loop_of(graph)).bodies
    roots = {value: {n} for n, value in enumerate(graph.inputs) if value.size > TINY}
    varying, ops = {*body.inputs}, list[Op]()
    for op in (*graph.ops[: graph.ops.index(loop)], *body.ops):
        if varying.isdisjoint(op.reads):
            sources = set[int]().union(*(roots.get(value, ()) for value in op.reads))
            roots.update((value, sources) for value in op.outputs if value.size > TINY)
        elif not op.is_backward:
            varying.update(op.outputs)
            ops.append(op)
    widths = passing_bytes(ops, lambda value: value.size * value.dtype.itemsize)
    units, seen, last = list[Unit](), set[int](), 0
    for place, op in enumerate(ops):
        rows = op.inputs[op.carried :] if op.name == "scan" and op.bodies else ()
        found = (n for value in rows for n in sorted(roots.get(value, ())))
        stacks = [
            n
            for n in dict.fromkeys(found)
            if n not in seen and graph.inputs[n].shape[:1] == (op.turns,)
        ]
        others = sorted(set[int]().union(*(roots.get(v, ()) for v in op.reads)) - seen - {*stacks})
        entering, seconds = min(widths[last + 1 : place + 1], default=0), _seconds(op, machine)
        if others:
            units.append(Unit(others, None, entering))
        if stacks:
            carried = sum(value.size * value.dtype.itemsize for value in op.inputs[: op.carried])
            units += (
                Unit(stacks, n, carried, seconds / op.turns)
                for n in range(op.turns)[:: -1 if op.params["reverse"] else 1]
            )
        elif units:
            units[-1].seconds += seconds
        last = place if stacks or others else last
        seen.update(stacks, others)
    return units


def _seconds(op: Op, machine: Machine) -> float:
    if op.bodies:
        return op.turns * sum(_seconds(one, machine) for body in op.bodies for one in body.ops)
    if not is_matmul(op, Rule()):
        return 0
    return _PASSES * work_seconds(
        op, rule_for(op), blank_of(op.inputs, op.outputs, _ONE_DEVICE), machine
    )


def best_borders(units: Sequence[Unit], chunks: int, seconds_per_byte: float) -> list[int] | None:
    """Return the first unit of each chunk, and the end. Each chunk gets some weights.

    Args:
        seconds_per_byte: What a byte costs that passes a border, in the units' seconds.
    """
    if len(units) < chunks:
        return None
    sums = np.array([0, *itertools.accumulate(unit.seconds for unit in units)])
    passing = np.array([0, *(2 * unit.entering * seconds_per_byte for unit in units[1:]), 0.0])
    # However slow the links are, the stages are there to share the model.
    passing *= min(sums[-1] / chunks / 4 / max(passing.max(), 1e-30), 1)
    costs = sums - sums[:, None] + passing + passing[:, None]
    costs[np.tril_indices(len(sums))] = np.inf
    # The sum of a high power is nearly the maximum, but it also evens out the other chunks.
    powers = (costs / max(sums[-1] + passing.max(), 1e-30)) ** 8
    least, choices = powers[0], []
    for _ in range(chunks - 1):
        choices.append((table := least[:, None] + powers).argmin(0))
        least = table.min(0)
    borders = [len(units)]
    for starts in choices[::-1]:
        borders.append(int(starts[borders[-1]]))
    best, even = [0, *borders[::-1]], even_borders(units, chunks)

    def slowest(found: Sequence[int]) -> float:
        return max(costs[start, end] for start, end in itertools.pairwise(found))

    return even if even and slowest(even) <= _EVEN_ENOUGH * slowest(best) else best


def even_borders(units: Sequence[Unit], chunks: int) -> list[int] | None:
    """Return the borders that give each chunk as many layers, if there is just one scan of them."""
    layers = [number for number, unit in enumerate(units) if unit.layer is not None]
    if not layers or len(layers) % chunks or len({units[n].layer for n in layers}) < len(layers):
        return None
    return [0, *layers[len(layers) // chunks :: len(layers) // chunks], len(units)]


def residences_of(
    units: Sequence[Unit], borders: Sequence[int], stages: int
) -> dict[int, Residence]:
    """Return where each weight lies, by its number among the arguments."""
    found: dict[int, Residence] = {}
    for chunk, (start, end) in enumerate(itertools.pairwise(borders)):
        for weights, group in itertools.groupby(units[start:end], lambda unit: unit.weights):
            rows = [unit.layer for unit in group if unit.layer is not None]
            for number in weights:
                earlier, own = found.get(number, Residence()).layers, chunk % stages
                layers = sorted([*earlier, Layers(min(rows), max(rows) + 1, own)]) if rows else []
                found[number] = Residence(None if rows else own, (*layers,))
    return found


def shard_of(layers: Sequence[Layers], stages: int) -> Shard | None:
    """Return the placement along `pp` that gives each stage these layers, if there is one."""
    length, rounds = layers[-1].stop, max(len(layers) // stages, 1)
    sizes = tuple(sum(b - a for a, b, stage in layers if stage == n) for n in range(stages))
    wanted = tuple(
        tuple(range(a, b) for a, b, stage in layers if stage == n) for n in range(stages)
    )
    for shard in Shard(0), Shard(0, split_factor=rounds), Shard(0, sizes=sizes):
        if (
            length % shard.split_factor == 0
            and subdivided(uncut(length), shard, stages).pieces == wanted
        ):
            return shard
    return None
