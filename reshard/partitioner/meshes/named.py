"""The meshes that a function and its arguments name, of which it runs on one."""

from __future__ import annotations

from collections.abc import Sequence

from jax.sharding import Sharding

from reshard.devices.arrays import has_devices
from reshard.ir.arguments import Argument, Plain
from reshard.ir.graph import Graph
from reshard.ir.markers import pin_p
from reshard.ir.sharding_hints import hint_p
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.mesh_choice import best_mesh
from reshard.partitioner.pins import pinned_spec
from reshard.rules.strategies import whole
from reshard.storage.native import layout_of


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


def meshes_for(specs: Sequence[TensorSpec]) -> tuple[ProcessMesh, ProcessMesh] | None:
    """Return the mesh to run on, and the one that bare placements lie on."""
    return (mesh, specs[0].process_mesh) if (mesh := best_mesh(specs)) else None
