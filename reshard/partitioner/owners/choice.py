"""Which groups of matrices get owners: those that then take less time and move fewer bytes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from reshard.ir.dead_code import live_steps
from reshard.ir.graph import Graph, Op, Value
from reshard.layout.geometry import Chain
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.memory.peak import peak_of
from reshard.partitioner.owners.groups import Group, groups_of
from reshard.partitioner.owners.matrices import Origins, is_differentiated, is_matrix_op, ops_within
from reshard.partitioner.owners.rewriting import owned_ops, owned_spec
from reshard.partitioner.owners.sections import Sections
from reshard.partitioner.problem.cost_model import calls_between
from reshard.partitioner.problem.nodes import LayoutConstraint
from reshard.partitioner.problem.work import calls_of
from reshard.partitioner.schedule.schedule import Schedule
from reshard.rules.factors import axes_of, chains_of
from reshard.rules.strategies import FEW_AXES, laid, settled, whole


def quickest_with_owners(plain: Chooser, donated: Collection[int]) -> Schedule:
    """Return the schedule of the quick solver, with owners if those gain and fit the memory."""
    chooser = _with_owners(plain)
    if chooser is None or chooser.solution.price >= plain.solution.price:
        return plain.quickest(donated)
    owned = chooser.quickest(donated)
    if (peak := peak_of(owned, donated).size) <= owned.options.machine.memory_bytes:
        return owned
    on_shards = plain.quickest(donated)
    return owned if peak <= peak_of(on_shards, donated).size else on_shards


def _with_owners(plain: Chooser) -> Chooser | None:
    """Return a chooser for the graph in which some groups have owners, if any gains by that."""
    graph = plain.graph
    if plain.strict or not any(map(is_matrix_op, work := [*_outside_model(graph)])):
        return None
    if not any(map(Origins(graph).needs_a_whole_matrix, work)):
        return None
    if (rewritten := _Rewriter(plain).rewritten(graph)) is graph:
        return None
    inputs = [spec for node in plain.nodes.arguments for _, spec in node.given]
    return _chooser_like(plain, rewritten, inputs, plain.ends)


def _outside_model(graph: Graph) -> Iterator[Op]:
    """Yield the matmuls and factorisations that are not differentiated."""
    for op in graph.ops:
        if (op.bodies or is_matrix_op(op)) and not is_differentiated(op):
            yield op
            for body in op.bodies:
                yield from _outside_model(body)


def _chooser_like(
    other: Chooser,
    graph: Graph,
    inputs: Sequence[TensorSpec],
    ends: Sequence[TensorSpec | LayoutConstraint | None],
) -> Chooser:
    return Chooser(graph, other.mesh, other.cost_model.options, inputs, ends)


class _Cost(NamedTuple):
    price: float
    received_bytes: int


class _Rewriter:
    def __init__(self, plain: Chooser) -> None:
        self._plain, self._mesh = plain, plain.mesh
        self._layouts = plain.solution.naturals

    def rewritten(self, graph: Graph) -> Graph:
        """Return the graph with one op for each group that gets owners, or else the very same."""
        tried: set[tuple[Op, ...]] = set()
        for is_narrow in (False, True):
            sections = Sections(graph, is_narrow)
            found = [section for section in sections if section.own not in tried]
            groups = [*groups_of(found, self._layouts, self._mesh)]
            graph = self._with_groups_replaced(graph, groups, sections.levels)
            tried.update(section.own for group in groups for section in group.sections)
        ops = (*map(self._inside, graph.ops),)
        return graph if ops == graph.ops else attrs.evolve(graph, ops=ops)

    def _with_groups_replaced(
        self, graph: Graph, groups: Sequence[Group], levels: Mapping[Op, int]
    ) -> Graph:
        ranks: dict[Op, float] = {**levels}
        for group in groups:
            if owners := self._best_owners(group):
                # A group comes before the other ops of its level, which may read its results.
                rank = group.sections[0].level - 0.5
                ranks.update(dict.fromkeys(owned_ops(group, owners, self._mesh), rank))
                for op in (op for section in group.sections for op in section.own):
                    del ranks[op]
        if ranks == levels:
            return graph
        ops = sorted(ranks, key=ranks.__getitem__)
        return attrs.evolve(graph, ops=(*live_steps(ops, graph.outputs),))

    def _inside(self, op: Op) -> Op:
        """A whole optimizer may lie in a branch or in a loop over steps."""
        if not op.bodies or is_differentiated(op) or not any(map(is_matrix_op, ops_within(op))):
            return op
        bodies = (*map(self.rewritten, op.bodies),)
        return op if bodies == op.bodies else attrs.evolve(op, bodies=bodies)

    def _best_owners(self, group: Group) -> Chain:
        """Return the mesh axes to share the matrices out over, or none if that gains nothing."""
        graph, count = group.graph, len(group.sections)
        inputs = [self._layouts[value] for value in graph.inputs]
        if all(s.dist_attr.is_replicated() or group.is_shared(n) for n, s in enumerate(inputs)):
            return ()
        ends = [self._end_of(value, inputs) for value in graph.outputs]
        on_shards = _chooser_like(self._plain, graph, inputs, ends)
        best: Chain = ()
        least = count * on_shards.solution.price
        most_bytes = count * _received_bytes(on_shards.quickest())
        sides = ([whole(v, self._mesh) for v in side] for side in (graph.inputs, graph.outputs))
        each = _chooser_like(self._plain, graph, *sides).solution.price / group.depth
        for owners in self._possible_owners(group, inputs):
            # A stack that is cut already may not allow a finer cut.
            with contextlib.suppress(ValueError):
                price, received = self._cost(group, owners, [*inputs, *ends], each)
                if price < least and received < most_bytes:
                    best, least = owners, price
        return best

    def _end_of(self, result: Value, inputs: Sequence[TensorSpec]) -> TensorSpec:
        """An update is likely to be needed in the layout of its gradient."""
        alike = (chains_of(spec) for spec in inputs if spec.shape == result.shape)
        spec = settled(self._layouts[result])
        return laid(spec, next(alike, chains_of(spec)))

    def _possible_owners(self, group: Group, inputs: Sequence[TensorSpec]) -> Iterator[Chain]:
        pairs = zip(group.graph.inputs, inputs, strict=True)
        cuts = (chains_of(spec)[group.places[v]] for v, spec in pairs if v in group.places)
        kept: Chain = max(cuts, key=len, default=())
        free = [a for a, n in enumerate(self._mesh.shape) if n > 1 and a not in axes_of([kept])]
        if len(free) > FEW_AXES:
            cutting = axes_of([chain for spec in inputs for chain in chains_of(spec)])
            subsets = [(*free,), tuple(axis for axis in free if axis in cutting)]
        else:
            subsets = [c for n in range(len(free) + 1) for c in itertools.combinations(free, n)]
        chains = ((*kept, *((axis, Shard(0)) for axis in axes)) for axes in subsets)
        return filter(None, chains)

    def _cost(self, group: Group, owners: Chain, specs: Sequence[TensorSpec], each: float) -> _Cost:
        """Return the cost of the work and of the moves, with the padding that uneven shares need.

        Args:
            specs: The layouts of the first section's operands and results.
            each: The price of the work on one matrix.
        """
        graph, mesh = group.graph, self._mesh
        rows = owned_spec(Value((group.size,), "int8"), owners, mesh)
        (share,) = rows.block_shape
        length = share * rows.geometry.count([axis for axis, _ in owners])
        moves = []
        for number, value in enumerate((*graph.inputs, *graph.outputs)):
            spec, is_operand = specs[number], number < len(graph.inputs)
            if is_operand and group.is_shared(number):
                moves.append((spec, whole(value, mesh)))
                continue
            stack, chains = (
                Value((length, *group.row_shape(value)), value.dtype),
                [*chains_of(spec)],
            )
            first = chains.pop(group.places[value]) if value in group.places else ()
            terms = spec.geometry.partial_axes, spec.geometry.reduce_type
            pair = (
                laid(whole(stack, mesh), (first, *chains), *terms),
                owned_spec(stack, owners, mesh),
            )
            moves.append(pair if is_operand else (pair[1], pair[0]))
        price = share * each + sum(itertools.starmap(self._plain.cost_model, moves))
        return _Cost(price, sum(c.received_bytes for move in moves for c in calls_between(*move)))


def _received_bytes(schedule: Schedule) -> int:
    calls = [call for move in schedule.moves for call in calls_between(move.source, move.target)]
    calls += [call for c in schedule.computes for call in calls_of(c.op, c.rule, c.strategy)]
    inner = (c.op.turns * _received_bytes(body) for c in schedule.computes for body in c.bodies)
    return sum(call.received_bytes * call.repeats for call in calls) + sum(inner)
