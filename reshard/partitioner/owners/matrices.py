"""The matrices of a graph: which ops work on them whole, and where each comes from."""

from __future__ import annotations

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.rules.linear_algebra import MATRIX_OPS
from reshard.rules.rule import GIVEN_RULE

_LEAST_SIDE = 8
"""A narrower array, such as a table of coefficients, does not count as a matrix."""


def is_matrix(value: Value) -> bool:
    """Whether it is a matrix, or a stack of them."""
    return sum(length >= _LEAST_SIDE for length in value.shape) >= 2


def ops_within(op: Op) -> list[Op]:
    """Return an op and all those in its bodies."""
    return [op, *(inner for body in op.bodies for inner in body.all_ops())]


def is_matrix_op(op: Op) -> bool:
    """Whether it multiplies, factorises or solves with a matrix."""
    return (op.name == "dot_general" or op.name in MATRIX_OPS) and any(map(is_matrix, op.inputs))


def is_differentiated(op: Op) -> bool:
    """Whether it was traced under `jax.grad`, and so is part of a model and not of an optimizer."""
    return "jvp(" in str(op.source_info.name_stack)


def must_stay(op: Op) -> bool:
    """Whether it cannot be moved to an owner."""
    return any(
        inner.has_effects
        or inner.keeps_layouts
        or inner.primitive is pin_p
        or (GIVEN_RULE in inner.params and inner.name != "platform_index")
        or any(v.is_opaque or v.is_offloaded or not v.size for v in (*inner.inputs, *inner.outputs))
        or is_differentiated(inner)
        for inner in ops_within(op)
    )


class Origins:
    """Follows each matrix back through transposes, casts, scalings and the like.

    Attributes:
        producers: The op that makes each value.
        generated: The matrices that are made from no other, as `jnp.eye` is.
    """

    def __init__(self, graph: Graph) -> None:
        self.producers: dict[Value, Op] = {}
        self.generated: set[Value] = set()
        self._parents: dict[Value, Value] = {}
        for op in graph.all_ops():
            self.producers.update(dict.fromkeys(op.outputs, op))
            if op.bodies or len(op.outputs) != 1 or not is_matrix(result := op.outputs[0]):
                continue
            sources = self.matrices_read(op)
            if len(sources) > 1 or is_matrix_op(op) or must_stay(op):
                continue
            if not sources:
                self.generated.add(result)
            elif sources[0].size == result.size:
                self._parents[result] = sources[0]

    def matrices_read(self, op: Op) -> list[Value]:
        """Return the matrices that an op reads, but for generated and constant ones."""
        reads = dict.fromkeys(op.reads)
        return [v for v in reads if is_matrix(v) and v.constant is None and v not in self.generated]

    def path(self, value: Value) -> list[Value]:
        """Return a matrix, the one that it is made from, and so on."""
        found = [value]
        while found[-1] in self._parents:
            found.append(self._parents[found[-1]])
        return found

    def root(self, value: Value) -> Value:
        return self.path(value)[-1]

    def needs_a_whole_matrix(self, op: Op) -> bool:
        """Whether it factorises a matrix or multiplies one by itself, as `x @ x.T` does."""
        return is_matrix_op(op) and (
            op.name in MATRIX_OPS or self.root(op.inputs[0]) is self.root(op.inputs[1])
        )
