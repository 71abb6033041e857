"""A jaxpr as a flat list of ops, with calls inlined and dead code dropped."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from reshard import compat
from reshard.propagation.markers import Captured, captured_p

BARRIER = "optimization_barrier"

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "core_call": "call_jaxpr"}
_CALLS_WITH_DERIVATIVES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat2": "jaxpr",
}
_JAX_HINTS = ("sharding_constraint", "device_put")
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


@attrs.frozen(eq=False)
class Value:
    """An array at its whole shape. `constant` is its content, if the trace knows it."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_opaque(self) -> bool:
        """Whether it holds something other than numbers, such as random keys."""
        return self.dtype == jax.dtypes.float0 or jnp.issubdtype(self.dtype, jax.dtypes.extended)


@attrs.frozen(eq=False)
class Op:
    """One primitive. Control flow has `bodies`, which may read values from around them."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source_info: Any
    has_effects: bool = False
    bodies: tuple[Graph, ...] = ()

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def source(self) -> str:
        return source_info_util.summarize(self.source_info)

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.inputs, *(value for body in self.bodies for value in body.free))

    @property
    def keeps_layouts(self) -> bool:
        """Whether each result is the operand of the same number, in whatever layout that has."""
        return self.name == BARRIER

    @property
    def carried(self) -> int:
        """How many of a loop's first inputs and outputs pass from one turn to the next."""
        return compat.scan_counts(self.params)[1] if self.name == "scan" else len(self.inputs)

    def bind(self, *operands: Any, **changed: Any) -> list[Any]:
        """Apply the primitive, with some of its parameters changed."""
        params = self.primitive.get_bind_params(self.params | changed)
        results = self.primitive.bind(*operands, **params)
        return list(results) if self.primitive.multiple_results else [results]

    def run_bodies(self, operands: Sequence[Any], bodies: Sequence[Callable[..., Any]]) -> Any:
        """Apply control flow, with other functions in place of its bodies."""
        if self.name == "cond":
            return lax.switch(operands[0], bodies, *operands[1:])
        if self.name == "while":
            return lax.while_loop(lambda c: bodies[0](*c)[0], lambda c: bodies[1](*c), [*operands])
        count = self.carried

        def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = bodies[0](*carry, *rows)
            return results[:count], results[count:]

        settings = {key: self.params[key] for key in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(turn, [*operands[:count]], [*operands[count:]], **settings)
        return [*carry, *stacked]


@attrs.frozen(eq=False)
class Graph:
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    @functools.cached_property
    def free(self) -> tuple[Value, ...]:
        """The values that it reads from the graphs around it."""
        own = {*self.inputs, *(value for op in self.ops for value in op.outputs)}
        read = (*(value for op in self.ops for value in op.reads), *self.outputs)
        return tuple(dict.fromkeys(v for v in read if v not in own and v.constant is None))

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()


class Reader:
    """Turns jaxprs into graphs.

    Args:
        keep_derivatives: Leave custom derivatives and remat whole, so that they still apply.
        hoists: Make the JAX arrays that a jaxpr closes over free values, listed in `captured`.
    """

    def __init__(self, *, keep_derivatives: bool = False, hoists: bool = False) -> None:
        self.hoists = hoists
        self.calls = _CALLS if keep_derivatives else _CALLS | _CALLS_WITH_DERIVATIVES
        self.captured: dict[Value, Captured] = {}

    def graph(self, jaxpr: Any, outer: Sequence[Value] = (), source_info: Any = None) -> Graph:
        """Read a jaxpr whose first arguments are the given values of a graph around it."""
        inputs = tuple(map(_value, compat.opened(jaxpr)[0].invars[len(outer) :]))
        ops: list[Op] = []
        outputs = self.inline(jaxpr, [*outer, *inputs], ops, source_info)
        return Graph(inputs, _live(ops, outputs), tuple(outputs))

    def inline(
        self, jaxpr: Any, arguments: Sequence[Value], ops: list[Op], source_info: Any
    ) -> list[Value]:
        jaxpr, constants = compat.opened(jaxpr)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            if self.hoists and isinstance(constant, jax.Array):
                known[variable] = self._closed_over(variable, Captured(constant, None))
            else:
                known[variable] = _value(variable, constant)

        def read(atom: Any) -> Value:
            return _value(atom, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, [*map(read, eqn.invars)], ops, source_info)
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, eqn: Any, inputs: list[Value], ops: list[Op], at: Any) -> Sequence[Value]:
        name, params, source_info = eqn.primitive.name, eqn.params, at or eqn.source_info
        if name in self.calls:
            called = params[self.calls[name]]
            if params.get("differentiated") and params["prevent_cse"]:
                inputs = _behind_barrier(inputs, ops, source_info)
            # JAX's own functions are traced once, and remember the line that first called them.
            is_library = _JAX_FOLDER in (compat.opened(called)[0].debug_info.func_src_info or "")
            return self.inline(called, inputs, ops, source_info if is_library else at)
        if name in _JAX_HINTS:
            return inputs
        if eqn.primitive is captured_p:
            return [self._closed_over(eqn.outvars[0], params["tensor"])]
        outputs = tuple(map(_value, eqn.outvars))
        inputs, bodies = self._bodies(name, params, inputs, at)
        ops.append(
            Op(eqn.primitive, params, (*inputs,), outputs, source_info, bool(eqn.effects), bodies)
        )
        return outputs

    def _closed_over(self, variable: Any, array: Captured) -> Value:
        for value, known in self.captured.items():
            if known.storage is array.storage and known.spec == array.spec:
                return value
        self.captured[value := _value(variable)] = array
        return value

    def _bodies(
        self, name: str, params: dict[str, Any], inputs: list[Value], at: Any
    ) -> tuple[list[Value], tuple[Graph, ...]]:
        """Return the operands and bodies of control flow. A loop's constants are not operands."""
        if name == "scan":
            count = compat.scan_counts(params)[0]
            return inputs[count:], (self.graph(params["jaxpr"], inputs[:count], at),)
        if name == "while":
            first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test = self.graph(params["cond_jaxpr"], inputs[:first], at)
            # Under vmap the test has one result for each row, which only JAX's own loop takes.
            if not test.outputs[0].shape:
                return inputs[end:], (test, self.graph(params["body_jaxpr"], inputs[first:end], at))
        if name == "cond" and not params.get("branches_platforms"):
            return inputs, tuple(self.graph(branch, (), at) for branch in params["branches"])
        return inputs, ()


def _value(atom: Any, constant: Any = None) -> Value:
    value = Value(tuple(atom.aval.shape), atom.aval.dtype)
    if constant is None:
        return value
    is_ready = value.is_opaque or isinstance(constant, jax.Array)
    return attrs.evolve(value, constant=constant if is_ready else np.asarray(constant, value.dtype))


def _behind_barrier(inputs: list[Value], ops: list[Op], source_info: Any) -> list[Value]:
    """Keep XLA from merging a rematerialised computation with its first run."""
    hidden = {v: Value(v.shape, v.dtype) for v in inputs if v.constant is None}
    ops.append(Op(lax.optimization_barrier_p, {}, (*hidden,), (*hidden.values(),), source_info))
    return [hidden.get(value, value) for value in inputs]


def _live(ops: Sequence[Op], outputs: Sequence[Value]) -> tuple[Op, ...]:
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if op.has_effects or needed.intersection(op.outputs):
            needed.update(op.reads)
            kept.append(op)
    return tuple(reversed(kept))


def evaluate(graph: Graph, arguments: Sequence[Any], outer: dict[Value, Any]) -> list[Any]:
    """Run a graph as it stands."""
    known = outer | dict(zip(graph.inputs, arguments, strict=True))

    def body(inner: Graph) -> Callable[..., list[Any]]:
        return lambda *operands: evaluate(inner, operands, known)

    for op in graph.ops:
        operands = [known.get(value, value.constant) for value in op.inputs]
        bodies = [*map(body, op.bodies)]
        results = op.run_bodies(operands, bodies) if bodies else op.bind(*operands)
        known.update(zip(op.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in graph.outputs]
