"""Under `jax_scan3`, a scan keeps its carry in references. This makes it a plain scan again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from reshard.utils import compat


class _JaxprView(NamedTuple):
    """As much of a jaxpr as `Reader` looks at."""

    constvars: Sequence[Any]
    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]
    is_high: bool = False


def with_plain_scans(jaxpr: Any) -> Any:
    """Return an open jaxpr with every such scan rewritten, but for those in nested jaxprs."""
    if not jaxpr.is_high or not any(map(compat.high_scan, jaxpr.eqns)):
        return jaxpr
    return _rewritten(jaxpr, jaxpr.invars, {}) or jaxpr


def _rewritten(jaxpr: Any, inputs: Sequence[Any], carried: dict[Any, Any]) -> _JaxprView | None:
    """Return the code without references, or None if it uses one otherwise than as a carry.

    Args:
        carried: What some references hold at first. What they hold at last is returned first.
    """
    held, eqns = dict(carried), []
    aliases: dict[Any, Any] = {}

    def read(atom: Any) -> Any:
        return aliases.get(atom, atom) if isinstance(atom, core.Var) else atom

    def is_held(atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in held

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [*map(read, eqn.invars)]
        if name == "new_ref":
            held[eqn.outvars[0]] = operands[0]
        elif name in ("get", "swap") and is_held(operands[0]) and _is_whole(eqn):
            aliases[eqn.outvars[0]] = held[operands[0]]
            if name == "swap":
                held[operands[0]] = operands[1]
        elif compat.high_scan(eqn):
            if not (scan := _plain_scan(eqn, operands, [*map(is_held, operands)], held)):
                return None
            eqns.append(scan)
        elif any(map(is_held, operands)):
            return None
        else:
            eqns.append(eqn.replace(invars=operands))
    outputs = [*(held[reference] for reference in carried), *map(read, jaxpr.outvars)]
    return _JaxprView(jaxpr.constvars, inputs, eqns, outputs)


def _is_whole(eqn: Any) -> bool:
    """Whether a read or a write has no index."""
    return not eqn.params["tree"].children()


def _plain_scan(eqn: Any, operands: list[Any], is_held: list[bool], held: dict[Any, Any]) -> Any:
    """Return the scan that carries the operands which are references, and update `held`."""
    params = compat.high_scan(eqn)
    assert params
    body, is_stack = compat.opened(params["jaxpr"])[0], params["extensives"]
    numbers = range(len(operands))
    constants = [n for n in numbers if not is_held[n] and not is_stack[n]]
    carry, stacks = [n for n in numbers if is_held[n]], [n for n in numbers if is_stack[n]]
    first = {body.invars[n]: core.Var(body.invars[n].aval.inner_aval) for n in carry}
    inputs = [first.get(body.invars[n], body.invars[n]) for n in (*constants, *carry, *stacks)]
    if {*carry} & {*stacks} or not (code := _rewritten(body, inputs, first)):
        return None
    given = [held[operands[n]] if is_held[n] else operands[n] for n in constants + carry + stacks]
    last = [core.Var(variable.aval) for variable in first.values()]
    held.update(zip((operands[n] for n in carry), last, strict=True))
    settings = {key: params[key] for key in ("length", "reverse", "unroll")}
    return eqn.replace(
        primitive=lax.scan_p,
        params={"jaxpr": code, "num_consts": len(constants), "num_carry": len(carry), **settings},
        invars=given,
        outvars=[*last, *eqn.outvars],
        effects={effect for inner in code.eqns for effect in inner.effects},
    )
