"""Groups: equal sections, whose matrices are put into one stack and shared out among owners."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.reader import Reader
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.owners.matrices import is_matrix
from reshard.partitioner.owners.sections import Section
from reshard.partitioner.owners.stacks import stack_dims
from reshard.rules.rule import GIVEN_RULE
from reshard.utils import compat

_LOOP_PARAMETERS = ("length", "reverse", "unroll", "branches_platforms")


class Group(NamedTuple):
    """Sections that do the same to matrices in the same layouts.

    Attributes:
        places: If the sections work on stacks, the stack's dim in each value of the first.
    """

    sections: Sequence[Section]
    places: Mapping[Value, int]

    @property
    def graph(self) -> Graph:
        return self.sections[0].graph

    @property
    def depth(self) -> int:
        """How many matrices each section works on."""
        result = self.graph.outputs[0]
        return result.shape[self.places[result]] if self.places else 1

    @property
    def size(self) -> int:
        """How many matrices all of them work on."""
        return len(self.sections) * self.depth

    def is_shared(self, number: int) -> bool:
        """Whether an operand is the same for all matrices, as a step count is."""
        value = self.graph.inputs[number]
        return value not in self.places and all(
            section.graph.inputs[number] is value for section in self.sections
        )

    def row_shape(self, value: Value) -> tuple[int, ...]:
        """Return the shape of what belongs to one matrix in a value of the first section."""
        return tuple(n for dim, n in enumerate(value.shape) if dim != self.places.get(value))


def groups_of(
    sections: Iterable[Section], layouts: Mapping[Value, TensorSpec], mesh: ProcessMesh
) -> Iterator[Group]:
    """Yield the groups that have more than one matrix."""
    alike: dict[Hashable, list[Section]] = collections.defaultdict(list)
    for section in sections:
        specs = (layouts[value] for value in section.graph.inputs if is_matrix(value))
        alike[section.level, _structure(section.graph, {}), *specs].append(section)
    for members in alike.values():
        found = _longest_stack(members[0], mesh)
        if any(layouts[v].geometry.chains[found[v]] for v in members[0].graph.inputs if v in found):
            # Stacks that are cut already, as experts are, cannot be joined without a move.
            groups = [Group([member], _longest_stack(member, mesh)) for member in members]
        else:
            groups = [Group(members, found)]
        yield from (group for group in groups if group.size > 1)


def _longest_stack(section: Section, mesh: ProcessMesh) -> dict[Value, int]:
    result = section.graph.outputs[0]
    found = stack_dims(section.graph, mesh)
    return max(found, key=lambda places: result.shape[places[result]], default={})


def _structure(graph: Graph, numbers: dict[Value, int]) -> Hashable:
    """Return a key that is equal for graphs that compute the same function."""

    def named(values: Sequence[Value]) -> Hashable:
        return tuple(
            (v.shape, v.dtype, numbers.setdefault(v, len(numbers)))
            if v.constant is None
            else _comparable(v.constant)
            for v in values
        )

    def described(op: Op) -> Hashable:
        names = _LOOP_PARAMETERS if op.bodies else sorted(op.params.keys() - {GIVEN_RULE})
        parameters = tuple(_comparable(op.params.get(name)) for name in names)
        operands, bodies = named(op.inputs), tuple(_structure(b, numbers) for b in op.bodies)
        carried = op.carried if op.bodies else 0
        return op.primitive, parameters, carried, operands, bodies, named(op.outputs)

    return named(graph.inputs), tuple(map(described, graph.ops)), named(graph.outputs)


def _comparable(x: Any) -> Hashable:
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype, x.tobytes()
    if isinstance(x, tuple | list):
        return tuple(map(_comparable, x))
    if hasattr(compat.opened(x)[0], "eqns"):
        return _structure(Reader(keep_control_flow=True).graph(x), {})
    try:
        hash(x)
    except TypeError:
        return id(x)
    return x
