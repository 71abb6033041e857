"""Tracing a function of flat arguments, and the keys under which the result is cached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import jax
from jax.sharding import get_abstract_mesh, use_abstract_mesh

from reshard import compat
from reshard.arrays import has_devices
from reshard.devices import abstract_mesh
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.planner.planning import context
from reshard.propagation.arguments import Argument, Plain
from reshard.propagation.known_layouts import WHOLE, note_layout, tracing_on
from reshard.propagation.rules.registry import registered
from reshard.storage.native import layout_of


def traced_at(function: Callable[..., Sequence[Any]], arguments: Sequence[Argument]) -> Any:
    """Return the closed jaxpr of `function`, with each tensor as a plain array of its shape."""
    shapes = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=isinstance(a, Plain) and a.weak_type)
        for a in arguments
    ]
    # A new function each time, since JAX would remember a trace that holds stale tracers.
    return jax.make_jaxpr(lambda *xs: function(*xs))(*shapes)


def traced_with_mesh(
    function: Callable[..., Sequence[Any]], arguments: Sequence[Argument], weak: Collection[int]
) -> Any:
    """As `traced_at`, but the code may name the axes of the arguments' mesh, and their layouts.

    Args:
        weak: The tensors among the arguments whose types are weak.
    """
    mesh = _mesh_of(arguments)
    types = [Plain(a.shape, a.dtype, True) if n in weak else a for n, a in enumerate(arguments)]

    def noting(*arrays: Any) -> Sequence[Any]:
        for x, a in zip(arrays, arguments, strict=True):
            note_layout(x, a.dist_attr if isinstance(a, TensorSpec) else WHOLE)
        return function(*arrays)

    with tracing_on(mesh):
        try:
            return traced_at(noting, types)
        except (RuntimeError, ValueError) as error:
            kind = compat.missing_mesh_type(error)
            if kind is None or mesh is None:
                raise
        # Only now, since under a mesh JAX refuses arrays that the function closes over from others.
        with use_abstract_mesh(abstract_mesh(mesh, kind)):
            return traced_at(noting, types)


def _mesh_of(arguments: Sequence[Argument]) -> ProcessMesh | None:
    """Return the mesh of the first tensor, or else that of the first array which is cut."""
    meshes = (a.process_mesh for a in arguments if isinstance(a, TensorSpec))
    of_arrays = (
        layout_of(a.sharding, len(a.shape)).process_mesh
        for a in arguments
        if isinstance(a, Plain) and a.sharding and a.is_cut and has_devices(a.sharding)
    )
    return next(meshes, None) or next(of_arrays, None)


def traced_per_device(
    function: Callable[..., Sequence[Any]], blocks: Sequence[Argument], mesh: ProcessMesh
) -> Any:
    """Return the closed jaxpr of per-device code, traced with the mesh's axis names bound."""
    found = []
    bound = jax.shard_map(
        lambda: found.append(traced_at(function, blocks)),
        mesh=abstract_mesh(mesh),
        in_specs=(),
        out_specs=None,
        check_vma=False,
    )
    with compat.without_mesh():
        jax.eval_shape(bound)
    return found[0]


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
        built = self._built((settings, get_abstract_mesh(), context(), registered()), *key)
        if built.holds_tracers:
            self._built.cache_clear()
        return built


_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
