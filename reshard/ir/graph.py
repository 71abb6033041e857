"""A function as a flat list of ops."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from reshard.ir.source_lines import line_of
from reshard.utils import compat

BARRIER = "optimization_barrier"
TRANSFER = "device_put"
"""In a graph, it only takes a value from one kind of memory to another."""
REGION = "region"
"""The parameter in which a `shard_map` holds its per-device code, as a graph of blocks."""
CHECKPOINT = "checkpoint"
"""The scope of the backward pass of a `jax.checkpoint`, with all that it recomputes."""
CARRIED = "carried"
"""The parameter that counts a scan's carries, if they are not those that JAX traced."""


@attrs.frozen(eq=False)
class Value:
    """An array at its whole shape. `constant` is its content, if the trace knows it."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    is_offloaded: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def is_opaque(self) -> bool:
        """Whether it holds something other than numbers, such as random keys."""
        return self.dtype == jax.dtypes.float0 or jnp.issubdtype(self.dtype, jax.dtypes.extended)


@attrs.frozen(eq=False)
class Op:
    """One primitive. Control flow has `bodies`, which may read values from around them.

    Attributes:
        context: The settings of JAX under which it was traced.
    """

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source_info: Any
    has_effects: bool = False
    bodies: tuple[Graph, ...] = ()
    context: Any = None

    @property
    def name(self) -> str:
        return self.primitive.name

    @functools.cached_property
    def source(self) -> str:
        """The line of the user's code that it comes from."""
        return line_of(self.source_info.traceback)

    @functools.cached_property
    def scope(self) -> str:
        """Its named scopes and JAX's transformations, inside the graph that it is in."""
        return str(self.source_info.name_stack)

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to the backward pass of a gradient."""
        return "transpose(" in self.scope

    @property
    def reads(self) -> tuple[Value, ...]:
        return (*self.inputs, *(value for body in self.bodies for value in body.free))

    @property
    def keeps_layouts(self) -> bool:
        """Whether each result is the operand of the same number, in whatever layout that has."""
        return self.name in (BARRIER, TRANSFER)

    @property
    def carried(self) -> int:
        """How many of a loop's first inputs and outputs pass from one turn to the next."""
        if self.name != "scan":
            return len(self.inputs)
        return (
            self.params[CARRIED] if CARRIED in self.params else compat.scan_counts(self.params)[1]
        )

    @property
    def turns(self) -> int:
        """How often its bodies run. A `while` counts as one turn, since nothing tells more."""
        return self.params["length"] if self.name == "scan" else 1

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """Give whatever is traced inside this op's source line, named scopes and settings."""
        scope = source_info_util.current_name_stack() + self.source_info.name_stack
        with (
            source_info_util.user_context(self.source_info.traceback, name_stack=scope),
            compat.settings_of(self.context) if self.context else contextlib.nullcontext(),
        ):
            yield

    def bind(self, *operands: Any, **changed: Any) -> list[Any]:
        """Apply the primitive, with some of its parameters changed."""
        params = self.primitive.get_bind_params(self.params | changed)
        results = self.primitive.bind(*operands, **params)
        return list(results) if self.primitive.multiple_results else [results]

    def run_bodies(self, operands: Sequence[Any], bodies: Sequence[Callable[..., Any]]) -> Any:
        """Apply control flow, with other functions in place of its bodies."""
        if platforms := self.params.get("branches_platforms"):
            pairs = zip(platforms, bodies, strict=True)
            named = {name: body for names, body in pairs for name in names or ["default"]}
            return lax.platform_dependent(*operands[1:], **named)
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


def evaluate(graph: Graph, arguments: Sequence[Any], outer: dict[Value, Any]) -> list[Any]:
    """Run a graph as it stands."""
    known = outer | dict(zip(graph.inputs, arguments, strict=True))

    def body(inner: Graph) -> Callable[..., list[Any]]:
        return lambda *operands: evaluate(inner, operands, known)

    for op in graph.ops:
        operands = [known.get(value, value.constant) for value in op.inputs]
        bodies = [*map(body, op.bodies)]
        with op.as_traced():
            results = op.run_bodies(operands, bodies) if bodies else op.bind(*operands)
        known.update(zip(op.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in graph.outputs]
