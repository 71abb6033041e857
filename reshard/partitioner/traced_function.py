"""`TracedFunction`: a function of flat lists as a graph, with the arrays that it closes over."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs
from jax.extend.core import jaxprs_in_params
from jax.sharding import use_abstract_mesh

from reshard.devices.arrays import has_devices, is_traced
from reshard.devices.meshes import abstract_mesh
from reshard.hardware.options import Options
from reshard.ir.accumulation import with_wide_sums
from reshard.ir.arguments import Argument, Plain
from reshard.ir.markers import (
    WHOLE,
    SpmdSettings,
    note_layout,
    spmd_context,
)
from reshard.ir.reader import Reader
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.inferred_layouts import traced_with_layouts
from reshard.partitioner.plain_arguments import plain_argument
from reshard.rules.registry import registered
from reshard.storage.native import layout_of
from reshard.utils import compat


class TracedFunction:
    """What the function closes over comes last among the `arguments` and the inputs of `graph`."""

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Argument],
        strict: bool,
        options: Options,
        weak: Collection[int] = (),
    ) -> None:
        with spmd_context(SpmdSettings(strict, options, _mesh_of(arguments))):
            self._jaxpr = _traced_with_mesh(function, arguments, weak)
        self.weak_results = [getattr(x, "weak_type", False) for x in self._jaxpr.out_avals]
        reader = Reader(is_program=True, ruled={entry.primitive for entry in registered()})
        graph, captured = with_wide_sums(reader.graph(self._jaxpr), options), reader.captured
        self.graph = attrs.evolve(graph, inputs=(*graph.inputs, *captured))
        self.closure = [array.storage for array in captured.values()]
        closed = (array.spec or plain_argument(array.storage) for array in captured.values())
        self.arguments = [*arguments, *closed]

    def equations(self) -> Iterator[tuple[str, list[Any], int]]:
        """Yield each primitive as JAX traced it, with its operands' types and how often it runs."""

        def within(jaxpr: Any, times: int) -> Iterator[tuple[str, list[Any], int]]:
            for eqn in compat.opened(jaxpr)[0].eqns:
                yield eqn.primitive.name, [atom.aval for atom in eqn.invars], times
                turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
                for inner in jaxprs_in_params(eqn.params):
                    yield from within(inner, times * turns)

        return within(self._jaxpr, 1)

    def whole(self, *arrays: Any) -> list[Any]:
        """Run the function itself, with what it closes over as further arguments."""
        jaxpr, constants = compat.opened(self._jaxpr)
        count = len(jaxpr.invars)
        given = dict(zip(map(id, self.closure), arrays[count:], strict=True))
        constants = [given[id(c)] if is_traced(c) else c for c in constants]
        return compat.eval_jaxpr(jaxpr, constants, *arrays[:count])


def _traced_with_mesh(
    function: Callable[..., Sequence[Any]], arguments: Sequence[Argument], weak: Collection[int]
) -> Any:
    """As `traced_at`, but the code may name the axes of the arguments' mesh, and their layouts.

    Args:
        weak: The tensors among the arguments whose types are weak.
    """
    types = [Plain(a.shape, a.dtype, True) if n in weak else a for n, a in enumerate(arguments)]

    def noting(*arrays: Any) -> Sequence[Any]:
        for x, a in zip(arrays, arguments, strict=True):
            note_layout(x, a.dist_attr if isinstance(a, TensorSpec) else WHOLE)
        return function(*arrays)

    try:
        return traced_with_layouts(noting, types, arguments, spmd_context.value.options)
    except (RuntimeError, ValueError) as error:
        kind, mesh = compat.missing_mesh_type(error), spmd_context.value.mesh
        if kind is None or mesh is None:
            raise
    # Only now, since under a mesh JAX refuses arrays that the function closes over from others.
    with use_abstract_mesh(abstract_mesh(mesh, kind)):
        return traced_with_layouts(noting, types, arguments, spmd_context.value.options)


def _mesh_of(arguments: Sequence[Argument]) -> ProcessMesh | None:
    """Return the mesh of the first tensor, or else that of the first array which is cut."""
    meshes = (a.process_mesh for a in arguments if isinstance(a, TensorSpec))
    of_arrays = (
        layout_of(a.sharding, len(a.shape)).process_mesh
        for a in arguments
        if isinstance(a, Plain) and a.sharding and a.is_cut and has_devices(a.sharding)
    )
    return next(meshes, None) or next(of_arrays, None)
