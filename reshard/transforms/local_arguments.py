"""The layouts in which a function under `local_map` takes its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from reshard.devices.arrays import is_key
from reshard.ir.markers import WHOLE, captured, noted_layout, spmd_context
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr, as_layout
from reshard.layout.mesh import ProcessMesh
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.tensor.dist_tensor import DistTensor, is_tensor, spec_of, storage_of
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import about, is_target
from reshard.tensor.tree import reshard

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def meshes_in(tree: Any) -> list[ProcessMesh]:
    """Return the meshes of the tensors and layouts in a tree."""
    leaves = jax.tree.leaves(tree, is_tensor)
    layouts = (as_layout(x) if isinstance(x, jax.NamedSharding) else x for x in leaves)
    return [*dict.fromkeys(x.process_mesh for x in layouts if hasattr(x, "process_mesh"))]


def resharded(args: tuple[Any, ...], in_attrs: Any, others: Any) -> tuple[Any, ...]:
    """Return the positional arguments as `in_attrs` lays them out. `others` may name the mesh."""
    flat = FlatTree(args)
    tensors = [x for x in flat.arrays if is_tensor(x)]
    cut = [
        x.location.layout
        for x in flat.described
        if x.location and x.location.layout.process_mesh.size > 1
    ]
    layouts = _asked(flat, in_attrs, first_mesh([in_attrs, tensors, others, cut]))
    numbers = [number for number, layout in enumerate(layouts) if layout]
    moved = iter(reshard([flat.arrays[n] for n in numbers], [layouts[n] for n in numbers]))
    pairs = zip(flat.arrays, layouts, strict=True)
    return flat.rebuilt([next(moved) if layout else x for x, layout in pairs])


def with_specs(
    args: tuple[Any, ...], kwargs: dict[str, Any], in_attrs: Any, out_attrs: Any
) -> tuple[Arguments, dict[int, Any], ProcessMesh]:
    """Under `spmd`, return the arguments with a `TensorSpec` for each array that has blocks.

    With them come those arrays, by the `id` of their specs, and the mesh of bare placements.
    """
    flats = FlatTree(args), FlatTree(kwargs)
    known = [
        [x.dist_attr if isinstance(x, DistTensor) else noted_layout(x) for x in flat.arrays]
        for flat in flats
    ]
    mesh = spmd_context.value.mesh or first_mesh([in_attrs, known, out_attrs])
    values: dict[int, Any] = {}

    def taken(name: str, x: Any, layout: Any) -> Any:
        if layout is WHOLE or is_key(x.dtype):
            return x
        if layout is None:
            raise ValueError(
                f"Under spmd, argument {name} of local_map has no layout yet. Name one, as in "
                'local_map(f, out_attrs, in_attrs=("S0", "R")), or pass reshard.constrain(x, ...).'
            )
        value = captured(*storage_of(x)) if isinstance(x, DistTensor) else jax.numpy.asarray(x)
        spec = about(name, lambda: TensorSpec(value.shape, value.dtype, as_dist_attr(layout, mesh)))
        values[id(spec)] = value
        return spec

    asked = _asked(flats[0], in_attrs, mesh)
    known[0] = [new or old for new, old in zip(asked, known[0], strict=True)]
    args, kwargs = (
        flat.rebuilt([*map(taken, flat.names, flat.arrays, layouts)])
        for flat, layouts in zip(flats, known, strict=True)
    )
    return (args, kwargs), values, mesh


def first_mesh(trees: Sequence[Any]) -> ProcessMesh:
    if not (meshes := meshes_in(trees)):
        raise ValueError(
            "local_map needs a mesh. Pass a DistTensor, or a TensorDistAttr in in_attrs or "
            "out_attrs."
        )
    return meshes[0]


def _asked(flat: FlatTree, in_attrs: Any, mesh: ProcessMesh) -> list[TensorDistAttr | None]:
    """Return the layout that `in_attrs` gives each array, or None for one that it leaves."""
    if isinstance(in_attrs, Rules):
        targets = [location and location.layout for location in flat.locations(in_attrs)]
    elif is_target(in_attrs):
        targets = [in_attrs] * len(flat.arrays)
    else:
        tree = tuple(in_attrs) if isinstance(in_attrs, list) else in_attrs
        try:
            wanted = flat.matched(tree, mesh.dim_names)
        except ValueError as error:
            raise ValueError(f"in_attrs does not fit the positional arguments. {error}") from None
        targets = [wanted[number] for number in flat.numbers]

    def layout(x: Any, target: Any) -> TensorDistAttr | None:
        if target is None:
            return None
        found = spec_of(target).dist_attr if is_tensor(target) else as_dist_attr(target, mesh)
        if not is_key(x.dtype):
            return TensorSpec(x.shape, x.dtype, found).dist_attr
        if x.ndim and not found.is_replicated():
            raise ValueError("Random keys arrive whole. Give them R, and index them by axis_index.")
        return None

    rows = zip(flat.names, flat.arrays, targets, strict=True)
    return [about(name, layout, x, target) for name, x, target in rows]
