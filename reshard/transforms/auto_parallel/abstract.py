"""Arguments of which only the shapes are known, and the layouts that the user has decided."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from reshard.devices.arrays import is_key, is_traced
from reshard.devices.meshes import everywhere, storage_sharding
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr, replicated
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.patterns import PatternIndex
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.partitioner.auto.records import type_of
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor
from reshard.tensor.flat_tree import FlatTree, numbered_apart
from reshard.tensor.leaves import NUMBERS, Leaf, about, described
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.calls import Static, WeakSpec, dotted_path, flattened
from reshard.transforms.flat_function import parameters_of


class AbstractArguments:
    """The positional arguments of a function, on a mesh.

    Attributes:
        call: Has each array in the layout that `in_attrs` gives it, or else replicated.
        undecided: The numbers of the latter in `call`.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        in_attrs: Any,
        mesh: ProcessMesh,
        is_plain: bool,
    ) -> None:
        self.mesh, self._flat = mesh, FlatTree(tuple(args), jax.ShapeDtypeStruct)
        self.parameters = parameters_of(f)
        targets = self._targets(self.parameters, in_attrs)
        rows = zip(self._flat.names, self._flat.described, targets, strict=True)
        specs = [about(name, self._spec, leaf, target) for name, leaf, target in rows]
        self.call, arrays, _ = flattened(self._flat.rebuilt(specs), {}, with_locations=True)
        specs = [x.spec if isinstance(x, WeakSpec) else x for x in specs]
        for name, spec in zip(self._flat.names, specs, strict=True):
            if is_plain and isinstance(spec, TensorSpec) and not spec.geometry.is_plain:
                raise ValueError(
                    f"in_attrs gives {name!r} of shape {spec.shape} the layout {spec.dist_attr}, "
                    "which JAX cannot express. Give another, or leave jax_compatible out."
                )
        numbers = {id(x): number for number, x in enumerate(arrays)}
        self._numbers = [numbers.get(id(spec)) for spec in specs]
        self.undecided = {
            number
            for number, spec, target in zip(self._numbers, specs, targets, strict=True)
            if number is not None and target is None and isinstance(spec, TensorSpec)
        }

    def types(self) -> dict[str, str]:
        """Return the type of each array of `call`, by its path. Equal paths are numbered apart."""
        names = numbered_apart(dotted_path(path, self.parameters) for path in self.call.paths)
        return dict(zip(names, map(type_of, self.call.arguments), strict=True))

    def laid_out(self, chosen: Chosen) -> tuple[dict[str, TensorDistAttr], Any, Any]:
        """Return the layouts that a plan gives the arguments.

        They come in three forms: by their paths, as trees of layouts, and as trees of specs.
        """
        flat, known = self._flat, chosen.layouts()
        layouts = [replicated(chosen.mesh) if n is None else known[n] for n in self._numbers]
        specs = [*map(_spec_of, flat.described, layouts)]
        by_path = dict(zip(flat.names, layouts, strict=True))
        trees = tuple(None if isinstance(x, Static) else x for x in flat.rebuilt(layouts))
        return by_path, trees, flat.rebuilt(specs)

    def shardings(self, chosen: Chosen) -> Any:
        """Return those layouts as trees of shardings."""
        by_path, _, _ = self.laid_out(chosen)
        flat, found = self._flat, list[Any]()
        for name, leaf in zip(flat.names, flat.described, strict=True):
            spec = TensorSpec(leaf.shape, "uint8", by_path[name])
            if not spec.geometry.is_plain:
                raise ValueError(
                    f"JAX cannot express the layout {spec.dist_attr} of {name!r}, whose shape is "
                    f"{spec.shape}. Pass jax_compatible=True to auto_parallel."
                )
            found.append(storage_sharding(spec))
        others = [everywhere(chosen.mesh) if isinstance(x, NUMBERS) else None for x in flat.leaves]
        leaves = dict(enumerate(others)) | dict(zip(flat.numbers, found, strict=True))
        return flat.structure.unflatten([*leaves.values()])

    def _targets(self, parameters: Sequence[str], in_attrs: Any) -> list[Any]:
        flat = self._flat
        if not isinstance(in_attrs, Rules):
            try:
                tree = tuple(in_attrs) if isinstance(in_attrs, list) else in_attrs
                wanted = flat.matched(tree, self.mesh.dim_names)
            except ValueError as error:
                raise ValueError(f"in_attrs does not fit args. {error}") from None
            return [wanted[number] for number in flat.numbers]
        patterns = in_attrs.patterns
        index, found = PatternIndex([pattern for pattern, _ in patterns]), []
        for name in flat.names:
            number, dot, rest = name.partition(".")
            path = (
                (parameters[int(number)] if int(number) < len(parameters) else number) + dot + rest
            )
            found.append(min(index.matches(path), default=None))
        if unused := [p for n, (p, _) in enumerate(patterns) if n not in found]:
            raise ValueError(
                f"In in_attrs, the pattern {unused[0]!r} decides no argument. Their paths begin "
                f"with the function's parameters: {', '.join(parameters)}."
            )
        return [None if number is None else patterns[number][1] for number in found]

    def _spec(self, leaf: Any, target: Any) -> Any:
        if is_key(leaf.dtype):
            return _spec_of(leaf, replicated(self.mesh))
        target = getattr(target, "dist_attr", target)
        layout = replicated(self.mesh) if target is None else as_dist_attr(target, self.mesh)
        if layout.process_mesh != self.mesh:
            raise ValueError(
                f"in_attrs puts it on the mesh {describe_mesh(layout.process_mesh)}, but the "
                f"layouts are chosen on {describe_mesh(self.mesh)}. Pass the first as `mesh`."
            )
        return _spec_of(leaf, layout)


def with_plain_arrays_placed(
    args: tuple[Any, ...],
    layouts: Mapping[str, TensorDistAttr],
    place: Callable[..., list[Any]],
    keeps_arrays: bool,
) -> tuple[Any, ...]:
    """Return the arguments, with what `place` makes of the arrays that have no layout yet.

    Args:
        keeps_arrays: Leave the JAX arrays alone that lie as they should.
    """
    flat = FlatTree(args, jax.ShapeDtypeStruct)
    plain = [
        number
        for number, (name, x) in enumerate(zip(flat.names, flat.arrays, strict=True))
        if name in layouts
        and not isinstance(x, DistTensor | TensorSpec)
        and not is_key(x.dtype)
        and not (keeps_arrays and _lies_so(x, layouts[name]))
    ]
    if not plain:
        return args
    if place is not as_specs and flat.outline.variables.intersection(
        flat.numbers[n] for n in plain
    ):
        raise TypeError(
            "A model that is updated in place must be placed first. Call reshard.reshard on it, "
            "with its part of in_attrs."
        )
    arrays = [*flat.arrays]
    placed = place([arrays[n] for n in plain], [layouts[flat.names[n]] for n in plain])
    for number, x in zip(plain, placed, strict=True):
        arrays[number] = x
    rebuilt = flat.rebuilt(arrays)
    # The caller's own models must reach the function, which updates them in place.
    return rebuilt if place is as_specs else models.with_nodes_of(args, rebuilt)


def _lies_so(x: Any, layout: TensorDistAttr) -> bool:
    if not isinstance(x, jax.Array) or is_traced(x):
        return False
    spec = TensorSpec(x.shape, x.dtype, layout)
    return spec.geometry.is_plain and x.sharding.is_equivalent_to(storage_sharding(spec), x.ndim)


def as_specs(arrays: Sequence[Any], layouts: Sequence[TensorDistAttr]) -> list[Any]:
    return [*map(_spec_of, map(described, arrays), layouts)]


def _spec_of(leaf: Leaf, layout: TensorDistAttr) -> Any:
    """Random keys are whole on every device, and so stay plain arrays."""
    if is_key(leaf.dtype):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    spec = TensorSpec(leaf.shape, leaf.dtype, layout)
    return WeakSpec(spec) if leaf.is_weak else spec
