"""A transformed function's results: where `out_attrs` puts them, and the way back to a tree."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import keystr

from reshard.devices.arrays import has_devices, is_single_device, is_traced, with_sharding
from reshard.ir.arguments import Plain
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.storage.locations import Location, spec_at
from reshard.tensor import models
from reshard.tensor.dist_tensor import as_tensor, handed, is_tensor, wrap
from reshard.tensor.flat_tree import FlatTree, outline_of
from reshard.tensor.leaves import ARRAYS, NUMBERS, Leaf, about, is_target, location_for
from reshard.tensor.tree import reshard
from reshard.transforms.calls import CallSignature
from reshard.transforms.like import LeafMatcher, Like, path_of
from reshard.utils.units import counted

PLAIN = "a replicated jax.Array on whatever mesh the program runs on"
"""The target of a result that follows an argument which lies nowhere in particular."""


class Results(NamedTuple):
    """What a function returned, without the arrays.

    Attributes:
        flat: The tree, with a placeholder for each array.
        targets: For each array, a `Location`, a `TensorSpec`, bare placements, `PLAIN` or None.
        follows: For each array that is to lie as an argument does, the number of that argument.
    """

    flat: FlatTree
    targets: list[Any]
    dtypes: list[Any]
    follows: dict[int, int]

    def names(self) -> list[str]:
        return [keystr(self.flat.outline.paths[number]) or "0" for number in self.flat.numbers]

    def rebuilt(
        self, arrays: Sequence[Any], specs: Sequence[TensorSpec | None], call: CallSignature
    ) -> Any:
        """Return the tree, given storage with its spec, or else a plain array, for each leaf."""
        explicit_axes, leaves = dict(call.explicit_axes), []
        for x, spec, target, dtype in zip(arrays, specs, self.targets, self.dtypes, strict=True):
            if target is PLAIN and spec is None:
                leaves.append(_typed_as_arguments(x, call))
            elif type(target) is not Location:
                axes = explicit_axes.get(spec.process_mesh, ()) if spec and explicit_axes else ()
                leaves.append(x if spec is None else wrap(x, spec, axes))
            elif spec is None:
                leaves.append(reshard(x, target.sharding))
            else:
                leaves.append(handed(x, spec, dtype, target))
        return self.flat.rebuilt(leaves)


def _typed_as_arguments(x: Any, call: CallSignature) -> Any:
    """Return a replicated array on the mesh of the JAX arrays among the arguments, if it fits."""
    shardings = (a.sharding for a in call.arguments if isinstance(a, Plain))
    mesh = next(
        (s.mesh for s in shardings if isinstance(s, NamedSharding) and has_devices(s)), None
    )
    if mesh is None or not mesh.explicit_axes or is_traced(x):
        return x
    theirs = NamedSharding(mesh, PartitionSpec())
    return with_sharding(x, theirs) if x.sharding.device_set == theirs.device_set else x


def flat_results(
    results: Any, out_attrs: Any, call: CallSignature, are_blocks: bool = False
) -> tuple[list[Any], Results]:
    """Return the arrays that a function returned, and all else that is known of them."""
    flat, follows = _flattened(results, call), dict[int, int]()
    if isinstance(out_attrs, Rules):
        targets: list[Any] = [*flat.locations(out_attrs)]
    else:
        meshes = [a.process_mesh for a in call.arguments if isinstance(a, TensorSpec)]
        axis_names = {name for mesh in meshes for name in mesh.dim_names}
        is_one = isinstance(out_attrs, str) or is_target(out_attrs)
        wanted = [out_attrs] * len(flat.leaves) if is_one else flat.matched(out_attrs, axis_names)
        targets, follows = _followed(
            [wanted[number] for number in flat.numbers], out_attrs, flat, call
        )
        for number, (name, leaf) in enumerate(zip(flat.names, flat.described, strict=True)):
            targets[number] = about(name, _resolved, targets[number], leaf, call)
    for name, leaf, target in (
        () if are_blocks else zip(flat.names, flat.described, targets, strict=True)
    ):
        if isinstance(target, Location) and target.sharding is not None:
            about(name, spec_at, leaf.shape, leaf.dtype, target)
    arrays, dtypes = flat.arrays, [leaf.dtype for leaf in flat.described]
    flat.forget_arrays()
    return arrays, Results(flat, targets, dtypes, follows)


def names_only_shardings(out_attrs: Any) -> bool:
    """Whether `out_attrs` speaks only in JAX's terms, or of arguments."""
    if isinstance(out_attrs, Rules):
        return None not in out_attrs.shardings
    kinds = Sharding | PartitionSpec | Like | jax.Array | jax.ShapeDtypeStruct
    return all(isinstance(x, kinds) for x in jax.tree.leaves(out_attrs, is_tensor))


def follows_arguments(out_attrs: Any) -> bool:
    """Whether the results' locations depend on those of the arguments."""
    return any(isinstance(x, Like | PartitionSpec) for x in jax.tree.leaves(out_attrs, is_tensor))


def following(model: Leaf) -> Any:
    """Return the target of a result that is to lie as `model` does."""
    return (
        PLAIN
        if model.location is None or is_single_device(model.location.sharding)
        else model.location
    )


def _flattened(results: Any, call: CallSignature) -> FlatTree:
    """Numbers become arrays. The settings of a model and functions are handed back as they are."""
    structure: Any
    leaves, structure = jax.tree.flatten(results, is_tensor)
    outline, given = outline_of(structure), {id(leaf.value) for _, leaf in call.static}
    for number, x in enumerate(leaves):
        models.check_is_pytree(x)
        leaves[number] = x = as_tensor(x)
        is_setting = number in outline.settings and not isinstance(x, ARRAYS)
        if is_tensor(x) or is_setting:
            continue
        if isinstance(x, (*ARRAYS, *NUMBERS)):
            leaves[number] = jnp.asarray(x)
        elif not callable(x) and id(x) not in given:
            raise TypeError(f"The function returned {x!r}. Return only arrays, or pytrees of them.")
    ties = models.ties_of(models.nodes_in(results)) if outline.nodes else ()
    return FlatTree(models.tied(structure.unflatten(leaves), ties))


def _followed(
    targets: list[Any], out_attrs: Any, flat: FlatTree, call: CallSignature
) -> tuple[list[Any], dict[int, int]]:
    """Return the targets with each `like` replaced, and the arguments that those point to."""
    groups: dict[tuple[Like, Any], list[int]] = collections.defaultdict(list)
    starts = {keystr(p) for p, x in jax.tree.leaves_with_path(out_attrs) if isinstance(x, Like)}
    for number, target in enumerate(targets):
        if isinstance(target, Like):
            path = flat.outline.paths[flat.numbers[number]]
            depth = next((n for n in range(len(path) + 1) if keystr(path[:n]) in starts), 0)
            groups[target, path[:depth]].append(number)
    found, follows = list(targets), {}
    for (target, start), numbers in groups.items():
        by_path = call.arrays_of([target.argument], repr(target))
        arrays, namesakes = [*by_path.values()], LeafMatcher([path_of(p[2:]) for p in by_path])
        for position, number in enumerate(numbers):
            leaf, path = flat.described[number], flat.outline.paths[flat.numbers[number]]
            at = namesakes.find(path_of(path[len(start) :]))
            at = namesakes.find(path_of(path)) if at is None else at
            if at is None and len(numbers) == len(arrays):
                at = position
            model = None if at is None else call.leaves[arrays[at]]
            if at is not None and model and model.ndim == leaf.ndim:
                found[number], follows[number] = following(model), arrays[at]
            elif not leaf.ndim:
                found[number] = PLAIN
            else:
                raise ValueError(
                    f"Result {keystr(path) or 0} of shape {leaf.shape} is to lie {target!r}, but "
                    f"that argument has no array of {counted(leaf.ndim, 'dim')} at the same path. "
                    "Give this result a layout of its own, or None."
                )
    return found, follows


def _resolved(target: Any, leaf: Leaf, call: CallSignature) -> Any:
    """Return a target as a `Location` if it names a mesh."""
    has_tensors = any(isinstance(argument, TensorSpec) for argument in call.arguments)
    if isinstance(target, PartitionSpec) and not has_tensors and call.mesh:
        target = NamedSharding(call.mesh, target)
    if isinstance(
        target, TensorDistAttr | Sharding | jax.Array | jax.ShapeDtypeStruct
    ) or is_tensor(target):
        target = location_for(target, Leaf(leaf.shape, leaf.dtype, is_jax_array=True)) or PLAIN
    return target
