"""From a function to a jaxpr, and from that to a graph with calls inlined and no dead code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from reshard.devices.meshes import abstract_mesh
from reshard.devices.programs import per_device
from reshard.ir.arguments import Argument, Plain
from reshard.ir.dead_code import live_steps
from reshard.ir.decompositions import DECOMPOSITIONS, HIGH_CALLS
from reshard.ir.graph import CHECKPOINT, REGION, TRANSFER, Graph, Op, Value
from reshard.ir.markers import Captured, captured_p
from reshard.ir.offloading import transfer
from reshard.ir.scan_carries import with_plain_scans
from reshard.ir.sharding_hints import (
    ONLY_HINTS,
    Hint,
    hint_p,
    operand_hints,
    result_hints,
    without_hints,
)
from reshard.ir.source_lines import Source, has_no_own_lines, tracebacks_of
from reshard.layout.mesh import ProcessMesh
from reshard.utils import compat

_CALLS = {"jit": "jaxpr", **dict.fromkeys(compat.PLAIN_CALLS, "call_jaxpr")}
_CALLS_WITH_DERIVATIVES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat2": "jaxpr",
}


class _Caller(NamedTuple):
    """What the equations of a jaxpr inherit from the calls around it.

    Attributes:
        line: The traceback that stands for all of theirs, if there is one.
        scope: The named scopes that go before their own.
        is_backward: Whether they compute gradients.
        calls: The tracebacks of those calls, the innermost first.
    """

    line: Any = None
    scope: Any = source_info_util.new_name_stack()
    is_backward: bool = False
    calls: tuple[Any, ...] = ()

    def source_info(self, eqn: Any) -> Any:
        own = eqn.source_info
        line = own.traceback if self.line is None else self.line
        return Source(line, self.scope + own.name_stack, (own.traceback, *self.calls))

    def within(self, eqn: Any) -> _Caller:
        """Return what the jaxprs inside an equation inherit."""
        calls = eqn.source_info.traceback, *self.calls
        if not eqn.source_info.name_stack.stack:
            return _Caller(self.line, self.scope, self.is_backward, calls)
        names = str(eqn.source_info.name_stack)
        is_backward = self.is_backward or "transpose(" in names
        return _Caller(
            self.line,
            self.scope + eqn.source_info.name_stack,
            is_backward and "rematted_computation" not in names,
            calls,
        )


def _caller_at(op: Op) -> _Caller:
    source = op.source_info
    return _Caller(source.traceback, source.name_stack, calls=tracebacks_of(source))


class Reader:
    """Turns jaxprs into graphs.

    Args:
        keep_derivatives: Leave custom derivatives, remat and every primitive that has a
            definition whole, so that their own derivatives still apply.
        keep_control_flow: Leave loops and branches whole, as ops without bodies, and likewise the
            primitives with a definition that XLA may have a kernel for.
        is_program: Read a whole function under `spmd`. JAX's hints about layouts become ops, and
            the JAX arrays that it closes over become free values, listed in `captured`.
        ruled: The primitives that are not decomposed, since the user has given them rules.
    """

    def __init__(
        self,
        *,
        keep_derivatives: bool = False,
        keep_control_flow: bool = False,
        is_program: bool = False,
        ruled: Container[str] = (),
    ) -> None:
        self.is_program, self.keep_control_flow = is_program, keep_control_flow
        self.calls = _CALLS if keep_derivatives else _CALLS | _CALLS_WITH_DERIVATIVES
        definitions = (
            {} if keep_derivatives else HIGH_CALLS if keep_control_flow else DECOMPOSITIONS
        )
        self.definitions = {name: f for name, f in definitions.items() if name not in ruled}
        self.reads_all = not (keep_derivatives or keep_control_flow)
        self.captured: dict[Value, Captured] = {}

    def graph(self, jaxpr: Any) -> Graph:
        return self._graph(jaxpr, (), _Caller())

    def inline(
        self,
        function: Callable[[Any], Any],
        operand: Value,
        ops: list[Op],
        near: Op,
        mesh: ProcessMesh | None = None,
    ) -> Value:
        """Add the ops of `function(operand)` to `ops`, at the source line of `near`."""
        trace = functools.partial(traced_per_device, mesh=mesh) if mesh else traced_at
        jaxpr = trace(lambda x: [function(x)], [Plain(operand.shape, operand.dtype)])
        return self._inline(jaxpr, [operand], ops, _caller_at(near))[0]

    def inline_all(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Value],
        ops: list[Op],
        near: Op,
        results: Sequence[Value] = (),
    ) -> list[Value]:
        """As `inline`, with several operands and results. `results` are made as copies of those."""
        jaxpr = traced_at(function, [Plain(value.shape, value.dtype) for value in operands])
        made = self._inline(jaxpr, operands, ops, _caller_at(near))
        for old, new in zip(made, results, strict=False):
            ops.append(Op(lax.copy_p, {}, (old,), (new,), near.source_info))
        return made

    def _graph(self, jaxpr: Any, outer: Sequence[Value], caller: _Caller) -> Graph:
        """Read a jaxpr whose first arguments are the given values of a graph around it."""
        inputs = tuple(map(_value, compat.opened(jaxpr)[0].invars[len(outer) :]))
        ops: list[Op] = []
        outputs = self._inline(jaxpr, [*outer, *inputs], ops, caller)
        return Graph(inputs, tuple(live_steps(ops, outputs)), tuple(outputs))

    def _inline(
        self, jaxpr: Any, arguments: Sequence[Value], ops: list[Op], caller: _Caller
    ) -> list[Value]:
        jaxpr, constants = compat.opened(jaxpr)
        jaxpr = with_plain_scans(jaxpr) if self.reads_all else jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            if self.is_program and isinstance(constant, jax.Array):
                known[variable] = self._closed_over(variable, Captured(constant, None))
            else:
                known[variable] = _value(variable, constant)

        def read(atom: Any) -> Value:
            return _value(atom, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            source_info, inner = caller.source_info(eqn), caller.within(eqn)
            inputs = [*map(read, eqn.invars)]
            if self.is_program:
                inputs = _hinted(inputs, operand_hints(eqn), ops, source_info)
            results = self._equation(eqn, inputs, ops, source_info, inner)
            if self.is_program:
                results = _hinted(results, result_hints(eqn, inner.is_backward), ops, source_info)
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(
        self, eqn: Any, inputs: list[Value], ops: list[Op], source_info: Any, inner: _Caller
    ) -> list[Value]:
        name, params = eqn.primitive.name, without_hints(eqn.params)
        if name in self.calls:
            called = params[self.calls[name]]
            if params.get("differentiated") and params["prevent_cse"]:
                inputs = _behind_barrier(inputs, ops, source_info)
            if inner.line is None and has_no_own_lines(compat.opened(called)[0]):
                inner = inner._replace(line=source_info.traceback)
            if params.get("differentiated"):
                inner = inner._replace(scope=inner.scope.extend(CHECKPOINT))
            if name == "jit":
                inner = inner._replace(scope=inner.scope.extend(f"jit({params['name']})"))
            return self._inline(called, inputs, ops, inner)
        if name in self.definitions and (definition := self.definitions[name](eqn)):
            operands = [inputs[number] for number in definition.operands]
            return self._inline(definition.jaxpr, operands, ops, inner)
        if name in ONLY_HINTS:
            return inputs
        if name == TRANSFER:
            return _transferred(eqn, inputs, ops, source_info)
        if name == "shard_map" and self.reads_all:
            params[REGION] = Reader().graph(params["jaxpr"])
        if eqn.primitive is captured_p and self.is_program:
            return [self._closed_over(eqn.outvars[0], params["tensor"])]
        outputs = tuple(map(_value, eqn.outvars))
        # A body is traced inside its op, which brings the scopes around it.
        inputs, bodies = self._bodies(name, params, inputs, inner._replace(scope=_Caller().scope))
        effects = bool(eqn.effects)
        ops.append(
            Op(eqn.primitive, params, (*inputs,), outputs, source_info, effects, bodies, eqn.ctx)
        )
        return [*outputs]

    def _closed_over(self, variable: Any, array: Captured) -> Value:
        for value, known in self.captured.items():
            if known.storage is array.storage and known.spec == array.spec:
                return value
        self.captured[value := _value(variable)] = array
        return value

    def _bodies(
        self, name: str, params: dict[str, Any], inputs: list[Value], at: _Caller
    ) -> tuple[list[Value], tuple[Graph, ...]]:
        """Return the operands and bodies of control flow. A loop's constants are not operands."""
        if self.keep_control_flow:
            return inputs, ()
        if name == "scan":
            count = compat.scan_counts(params)[0]
            return inputs[count:], (self._graph(params["jaxpr"], inputs[:count], at),)
        if name == "while":
            first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test = self._graph(params["cond_jaxpr"], inputs[:first], at)
            # Under vmap the test has one result for each row, which only JAX's own loop takes.
            if not test.outputs[0].shape:
                return inputs[end:], (
                    test,
                    self._graph(params["body_jaxpr"], inputs[first:end], at),
                )
        if name == "cond":
            return inputs, tuple(self._graph(branch, (), at) for branch in params["branches"])
        return inputs, ()


def _hinted(
    values: list[Value], hints: Sequence[Hint | None], ops: list[Op], source_info: Any
) -> list[Value]:
    found = [*values]
    for number, hint in enumerate(hints):
        if hint:
            found[number] = attrs.evolve(values[number], constant=None)
            ops.append(Op(hint_p, {"hint": hint}, (values[number],), (found[number],), source_info))
    return found


def _value(atom: Any, constant: Any = None) -> Value:
    is_offloaded = getattr(atom.aval, "memory_space", None) is jax.memory.Space.Host
    value = Value(tuple(atom.aval.shape), atom.aval.dtype, is_offloaded=is_offloaded)
    if constant is None:
        return value
    is_ready = value.is_opaque or isinstance(constant, jax.Array)
    return attrs.evolve(value, constant=constant if is_ready else np.asarray(constant, value.dtype))


def _transferred(eqn: Any, inputs: list[Value], ops: list[Op], source_info: Any) -> list[Value]:
    """Return the results of a `device_put`, with an op for each that changes its memory."""
    results = []
    for old, new in zip(inputs, map(_value, eqn.outvars), strict=True):
        if old.is_offloaded == new.is_offloaded:
            results.append(old)
            continue
        ops.append(transfer(old, new, source_info))
        results.append(new)
    return results


def _behind_barrier(inputs: list[Value], ops: list[Op], source_info: Any) -> list[Value]:
    """Keep XLA from merging a rematerialised computation with its first run."""
    hidden = {v: attrs.evolve(v) for v in inputs if v.constant is None}
    ops.append(Op(lax.optimization_barrier_p, {}, (*hidden,), (*hidden.values(),), source_info))
    return [hidden.get(value, value) for value in inputs]


def traced_at(function: Callable[..., Sequence[Any]], arguments: Sequence[Argument]) -> Any:
    """Return the closed jaxpr of `function`, with each tensor as a plain array of its shape."""
    shapes = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=isinstance(a, Plain) and a.weak_type)
        for a in arguments
    ]
    # A new function each time, since JAX would remember a trace that holds stale tracers.
    return jax.make_jaxpr(lambda *xs: function(*xs))(*shapes)


def traced_per_device(
    function: Callable[..., Sequence[Any]], blocks: Sequence[Argument], mesh: ProcessMesh
) -> Any:
    """Return the closed jaxpr of per-device code, traced with the mesh's axis names bound."""
    found = []
    bound = per_device(
        lambda: found.append(traced_at(function, blocks)), abstract_mesh(mesh), (), None
    )
    with compat.without_mesh():
        jax.eval_shape(bound)
    return found[0]
