"""Arguments of which only the shapes are known, and the layouts that the user has decided."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from reshard.devices.arrays import is_key
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr, replicated
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.patterns import PatternIndex
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf, about, described
from reshard.transforms.calls import WeakSpec, flattened
from reshard.transforms.flat_function import parameters_of


class AbstractArguments:
    """The positional arguments of a function, on a mesh.

    Attributes:
        call: Has each array in the layout that `in_attrs` gives it, or else replicated.
        undecided: The numbers of the latter in `call`.
    """

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], in_attrs: Any, mesh: ProcessMesh
    ) -> None:
        self.mesh, self._flat = mesh, FlatTree(tuple(args), jax.ShapeDtypeStruct)
        targets = self._targets(parameters_of(f), in_attrs)
        rows = zip(self._flat.names, self._flat.described, targets, strict=True)
        specs = [about(name, self._spec, leaf, target) for name, leaf, target in rows]
        self.call, arrays, _ = flattened(self._flat.rebuilt(specs), {}, with_locations=True)
        specs = [x.spec if isinstance(x, WeakSpec) else x for x in specs]
        numbers = {id(x): number for number, x in enumerate(arrays)}
        self._numbers = [numbers.get(id(spec)) for spec in specs]
        self.undecided = {
            number
            for number, spec, target in zip(self._numbers, specs, targets, strict=True)
            if number is not None and target is None and isinstance(spec, TensorSpec)
        }

    def laid_out(self, texts: Sequence[str]) -> tuple[dict[str, TensorDistAttr], Any, Any]:
        """Given a layout for each array of `call`, return those of the arguments.

        They come in three forms: by their paths, as trees of layouts, and as trees of specs.
        """
        layouts = [TensorDistAttr(self.mesh, "R" if n is None else texts[n]) for n in self._numbers]
        flat, specs = self._flat, [*map(self._spec, self._flat.described, layouts)]
        by_path = dict(zip(flat.names, layouts, strict=True))
        return by_path, flat.rebuilt(layouts), flat.rebuilt(specs)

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
        """Random keys are whole on every device, and so stay plain arrays."""
        if is_key(leaf.dtype):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        target = getattr(target, "dist_attr", target)
        layout = replicated(self.mesh) if target is None else as_dist_attr(target, self.mesh)
        if layout.process_mesh != self.mesh:
            raise ValueError(
                f"in_attrs puts it on the mesh {describe_mesh(layout.process_mesh)}, but the "
                f"layouts are chosen on {describe_mesh(self.mesh)}. Pass the first as `mesh`."
            )
        return _spec_of(leaf, layout)


def with_plain_arrays_placed(
    args: tuple[Any, ...], layouts: Mapping[str, TensorDistAttr], place: Callable[..., list[Any]]
) -> tuple[Any, ...]:
    """Return the arguments, with what `place` makes of the arrays that have no layout yet."""
    flat = FlatTree(args, jax.ShapeDtypeStruct)
    plain = [
        number
        for number, (name, x) in enumerate(zip(flat.names, flat.arrays, strict=True))
        if name in layouts and not isinstance(x, DistTensor | TensorSpec) and not is_key(x.dtype)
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


def as_specs(arrays: Sequence[Any], layouts: Sequence[TensorDistAttr]) -> list[Any]:
    return [*map(_spec_of, map(described, arrays), layouts)]


def _spec_of(leaf: Leaf, layout: TensorDistAttr) -> TensorSpec | WeakSpec:
    spec = TensorSpec(leaf.shape, leaf.dtype, layout)
    return WeakSpec(spec) if leaf.is_weak else spec
