"""Whole pytrees moved with one plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr
from reshard.layout.placements import Placement
from reshard.layout.rules import Rules, layouts_by_rules
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options, options_or_default
from reshard.planner.planning import context, routes_of
from reshard.planner.tree_plan import TreePlan, tree_plan_of
from reshard.runtime.prepared import prepare
from reshard.storage import gradients, native
from reshard.tensor import DistTensor, adopted, moved_tensors, spec_of, storage_of, wrap

_ARRAYS = (DistTensor, TensorSpec, jax.Array, np.ndarray, np.generic)


def reshard(
    tree: Any, targets: Any, *, options: Options | None = None, donate: bool = False
) -> Any:
    """Return `tree` with every array as a `DistTensor` in its target layout.

    Args:
        tree: Any pytree. DistTensors and sharded JAX arrays are moved, other arrays are placed,
            and whatever is not an array passes through.
        targets: One layout for all, a matching tree of layouts, or `Rules`.
        options: How the moves are planned and combined.
        donate: Free each source as soon as it has moved. Arrays that are placed are kept.
            If the call fails part-way, each DistTensor of `tree` holds its value in the old
            layout or the new. JAX arrays may be freed, so the error's `tree` has all values.
    """
    flat, chosen = FlatTree(tree), options_or_default(options)
    leaves, layouts = list(map(adopted, flat.arrays)), flat.layouts(targets)
    numbers = [n for n, leaf in enumerate(leaves) if isinstance(leaf, DistTensor)]
    names, tensors = tuple(flat.names[n] for n in numbers), [leaves[n] for n in numbers]
    storages = [storage_of(tensor)[0] for tensor in tensors]
    ends = tuple(_move(flat.names[n], spec_of(leaves[n]), layouts[n]) for n in numbers)
    is_traced = any(map(native.is_traced, storages))
    prepared = prepare(names, ends, chosen, context())

    # Placing can still fail on bad input, so it comes before anything is donated.
    results = [
        leaf if isinstance(leaf, DistTensor) else _named(name, DistTensor, leaf, layout)
        for name, leaf, layout in zip(flat.names, leaves, layouts, strict=True)
    ]
    try:
        if is_traced:
            new = gradients.moved_under_trace(storages, ends, chosen)
            moved = [wrap(storage, target) for storage, (_, target) in zip(new, ends, strict=True)]
        else:
            moved = moved_tensors(prepared, tensors, donate)
    except BaseException as error:
        if donate and not is_traced:
            vars(error)["tree"] = flat.rebuilt(leaves)
            error.add_note(
                "No value is lost: this error's `tree` has each in its old layout or its new one."
            )
        raise
    for number, tensor in zip(numbers, moved, strict=True):
        results[number] = tensor
    return flat.rebuilt(results)


def plan_tree(tree: Any, targets: Any, *, options: Options | None = None) -> TreePlan:
    """Return the plan that `reshard` would run. With `TensorSpec` leaves it needs no devices.

    Arrays that are placed, not moved, count as being in their target layout.
    """
    flat, moves = FlatTree(tree, jax.ShapeDtypeStruct), []
    leaves = map(adopted, flat.arrays)
    for name, leaf, layout in zip(flat.names, leaves, flat.layouts(targets), strict=True):
        if isinstance(leaf, DistTensor):
            leaf = spec_of(leaf)
        elif not isinstance(leaf, TensorSpec):
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            lying = isinstance(leaf, jax.ShapeDtypeStruct) and native.spread_layout_of(leaf)
            leaf = _named(name, TensorSpec, leaf.shape, dtype, lying or layout)
        moves.append(_move(name, leaf, layout))
    chosen = options_or_default(options)
    return tree_plan_of(flat.names, routes_of(flat.names, tuple(moves), chosen, context()), chosen)


class FlatTree:
    """The arrays of a pytree with their dotted paths, and the way back to the tree."""

    structure: Any

    def __init__(self, tree: Any, *other_arrays: type) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree, lambda x: isinstance(x, DistTensor))
        kinds = (*_ARRAYS, *other_arrays)
        self.numbers = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, kinds)]
        self.arrays = [self.leaves[number] for number in self.numbers]
        paths = _paths(self.structure)
        self.names = [paths[number] for number in self.numbers]

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for number, array in zip(self.numbers, arrays, strict=True):
            leaves[number] = array
        return self.structure.unflatten(leaves)

    def layouts(self, targets: Any) -> list[TensorDistAttr]:
        """Return the layout that `targets` gives each array."""
        if isinstance(targets, Rules):
            return layouts_by_rules(targets, list(zip(self.names, self.arrays, strict=True)))
        if isinstance(targets, TensorDistAttr):
            return [targets] * len(self.arrays)
        wanted = self.matched(targets)
        return [
            _named(name, _layout, wanted[number], leaf)
            for name, number, leaf in zip(self.names, self.numbers, self.arrays, strict=True)
        ]

    def matched(self, targets: Any) -> list[Any]:
        """Return a target for each leaf. One target may stand for a whole subtree."""
        try:
            return self.structure.flatten_up_to(targets)
        except (ValueError, TypeError):
            pass
        prefix: Any
        found, prefix = jax.tree.flatten(targets, is_target)
        try:
            subtrees = prefix.flatten_up_to(self.structure.unflatten([0] * len(self.leaves)))
        except ValueError as error:
            raise ValueError(
                f"The targets do not match the tree: {error} "
                "Give one layout, a tree of the same structure, or Rules."
            ) from None
        return [t for t, sub in zip(found, subtrees, strict=True) for _ in jax.tree.leaves(sub)]


@functools.lru_cache(maxsize=64)
def _paths(structure: Any) -> list[str]:
    """Return each leaf's dotted path. Paths that would read the same are numbered apart."""
    skeleton = structure.unflatten([0] * structure.num_leaves)
    paths: dict[str, None] = {}
    for number, (path, _) in enumerate(jax.tree.leaves_with_path(skeleton)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        paths[f"{name}#{number}" if name in paths else name] = None
    return list(paths)


def is_target(x: Any) -> bool:
    listed = isinstance(x, list | tuple) and bool(x) and all(isinstance(p, Placement) for p in x)
    return x is None or listed or isinstance(x, DistTensor)


def _layout(target: Any, leaf: Any) -> TensorDistAttr:
    if isinstance(target, DistTensor | TensorSpec):
        return target.dist_attr
    if isinstance(target, TensorDistAttr):
        return target
    if target is None or not isinstance(leaf, DistTensor | TensorSpec):
        raise TypeError(f"Its target is {target!r}. Give it a TensorDistAttr(mesh, placements).")
    return as_dist_attr(target, leaf.process_mesh)


def _move(name: str, source: TensorSpec, layout: TensorDistAttr) -> tuple[TensorSpec, TensorSpec]:
    return source, _named(name, with_layout, source, layout)


def _named(name: str, function: Any, *arguments: Any) -> Any:
    """Call `function`, and name the leaf in what it raises about bad input."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Leaf {name!r}: {error}") from None
