"""Tracing a function of flat arguments, and the keys under which the result is cached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import jax
from jax import Array

from reshard.devices import everywhere, jax_mesh
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.planner.planning import context
from reshard.propagation.rules.registry import registered
from reshard.storage.native import is_traced

Argument: TypeAlias = TensorSpec | jax.ShapeDtypeStruct
"""A distributed tensor, or a plain array."""


def plain_argument(x: Any) -> jax.ShapeDtypeStruct:
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def traced_at(function: Callable[..., Sequence[Any]], arguments: Sequence[Argument]) -> Any:
    """Return the closed jaxpr of `function`, with each tensor as a plain array of its shape."""
    shapes = [
        jax.ShapeDtypeStruct(a.shape, a.dtype) if isinstance(a, TensorSpec) else a
        for a in arguments
    ]
    # A new function each time, since JAX would remember a trace that holds stale tracers.
    return jax.make_jaxpr(lambda *xs: function(*xs))(*shapes)


def traced_per_device(
    function: Callable[..., Sequence[Any]], blocks: Sequence[Argument], mesh: ProcessMesh
) -> Any:
    """Return the closed jaxpr of per-device code, traced with the mesh's axis names bound."""
    found = []
    bound = jax.shard_map(
        lambda: found.append(traced_at(function, blocks)),
        mesh=jax_mesh(mesh),
        in_specs=(),
        out_specs=None,
        check_vma=False,
    )
    jax.eval_shape(bound)
    return found[0]


def one_mesh(meshes: Iterable[ProcessMesh]) -> ProcessMesh | None:
    """Return the mesh that all of these are, or None if there are none."""
    found = list(dict.fromkeys(meshes))
    if len(found) > 1:
        raise ValueError(
            f"One program runs on one mesh, but this one names {describe_mesh(found[0])} and "
            f"{describe_mesh(found[1])}. Move the tensors to one of them first, with "
            "tensor.reshard(TensorDistAttr(mesh, placements))."
        )
    return found[0] if found else None


def replicated_on(x: Any, mesh: ProcessMesh) -> Any:
    """Return a plain argument such that a program on `mesh` accepts it."""
    if isinstance(x, Array) and (is_traced(x) or x.sharding != everywhere(mesh)):
        return jax.device_put(x, everywhere(mesh))
    return x


class Traced(Protocol):
    @property
    def holds_tracers(self) -> bool: ...


Built = TypeVar("Built", bound=Traced)


class TraceCache(Generic[Built]):
    """Remembers what `build` makes, for as long as what a trace depends on stays the same."""

    def __init__(self, build: Callable[..., Built], size: int) -> None:
        self._built = functools.lru_cache(maxsize=size)(lambda _, *key: build(*key))

    def __call__(self, *key: Hashable) -> Built:
        settings = tuple(getattr(jax.config, name) for name in _SETTINGS)
        built = self._built((settings, context(), registered()), *key)
        if built.holds_tracers:
            self._built.cache_clear()
        return built


_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
