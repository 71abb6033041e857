"""The layouts and meshes that a function names: in `constrain`, `out_attrs` and JAX's shardings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
from jax.sharding import Sharding

from reshard.devices.arrays import has_devices
from reshard.ir.arguments import Argument, Plain
from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.ir.sharding_hints import hint_p
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.mesh_choice import nearest_on, same_data_on
from reshard.rules.strategies import whole
from reshard.storage.native import layout_of


def placed_results(graph: Graph) -> set[Value]:
    """Return the results that `out_attrs` gives a layout."""
    pins = (op for op in graph.ops if op.params.get("is_result"))
    return {op.outputs[0] for op in pins if not op.params.get("is_plain")}


def pinned_spec(op: Op, mesh: ProcessMesh) -> TensorSpec:
    """Return the spec that a pin asks for. Bare placements lie on `mesh`."""
    (value,) = op.inputs
    try:
        spec = with_layout(whole(value, mesh), as_dist_attr(op.params["target"], mesh))
        if value.is_opaque and not spec.dist_attr.is_replicated():
            raise ValueError(f"{value.dtype} is always replicated. Use R on every axis.")
    except ValueError as error:
        where = "In out_attrs" if op.params["is_result"] else f"At {op.source}"
        raise ValueError(f"{where}: {error}") from None
    return spec


def with_pins(graph: Graph, layout_of_pin: Callable[[Op], TensorDistAttr]) -> Graph:
    """Return the graph with a new layout for each pin, in its bodies too."""

    def changed(op: Op) -> Op:
        if op.primitive is pin_p:
            return attrs.evolve(op, params=op.params | {"target": layout_of_pin(op)})
        bodies = tuple(with_pins(body, layout_of_pin) for body in op.bodies)
        return attrs.evolve(op, bodies=bodies) if bodies else op

    return attrs.evolve(graph, ops=tuple(map(changed, graph.ops)))


def with_pins_on(
    mesh: ProcessMesh, graph: Graph, first_mesh: ProcessMesh, ignored: list[str]
) -> Graph:
    """Return the graph with each pin as a layout on the mesh that it runs on."""

    def on_mesh(op: Op) -> TensorDistAttr:
        spec = pinned_spec(op, first_mesh)
        nearest = nearest_on(mesh, spec)
        is_lost = not spec.dist_attr.is_replicated() and same_data_on(mesh, spec) is None
        if is_lost and not op.params["is_result"]:
            ignored.append(
                f"At {op.source}, constrain asks for {spec.dist_attr} on the mesh "
                f"{describe_mesh(spec.process_mesh)}. The program runs on {describe_mesh(mesh)}, "
                f"where it uses {nearest.dist_attr} instead."
            )
        return nearest.dist_attr

    return with_pins(graph, on_mesh)


def named_specs(graph: Graph, arguments: Sequence[Argument]) -> list[TensorSpec]:
    """Return the tensors, and the values that `constrain` and `out_attrs` put on a mesh."""
    pins = (op for op in graph.all_ops() if op.primitive is pin_p)
    return [a for a in arguments if isinstance(a, TensorSpec)] + [
        pinned_spec(op, target.process_mesh)
        for op in pins
        if isinstance(target := op.params["target"], TensorDistAttr)
    ]


def spread_arrays(graph: Graph, arguments: Sequence[Argument]) -> list[tuple[TensorSpec, Sharding]]:
    """Return the arguments that JAX's shardings cut, or else the values that those lay out."""
    pairs = zip(graph.inputs, arguments, strict=True)
    cut = [(v, a.sharding) for v, a in pairs if isinstance(a, Plain) and a.sharding and a.is_cut]
    hints = [
        (op.inputs[0], op.params["hint"].sharding)
        for op in graph.all_ops()
        if op.primitive is hint_p
    ]
    for found in (cut, hints):
        if real := [(v, s) for v, s in found if has_devices(s) and s.num_devices > 1]:
            layouts = [layout_of(sharding, value.ndim) for value, sharding in real]
            return [
                (with_layout(whole(value, layout.process_mesh), layout), sharding)
                for (value, sharding), layout in zip(real, layouts, strict=True)
            ]
    return []
