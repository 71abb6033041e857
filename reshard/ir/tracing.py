"""Tracing a function of flat arguments, and the keys under which the result is cached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from reshard.devices import compat
from reshard.devices.meshes import abstract_mesh
from reshard.devices.programs import per_device
from reshard.ir.arguments import Argument, Plain
from reshard.layout.mesh import ProcessMesh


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
