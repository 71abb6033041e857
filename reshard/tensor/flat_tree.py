"""`FlatTree`: the array leaves of a pytree by name, and the target of each."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding
from jax.tree_util import FlattenedIndexKey

from reshard.layout.dist_attr import TensorDistAttr, on_explicit_axes
from reshard.layout.rules import Rules, choose_rules, misfit, warn_of_unused
from reshard.storage.locations import Location, spec_at
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor, as_tensor, is_tensor
from reshard.tensor.leaves import ARRAYS, Leaf, about, described, is_target, location_for
from reshard.tensor.tied_leaves import Ties
from reshard.utils.caches import cached


class Outline(NamedTuple):
    """What the structure of a tree says about each of its leaves.

    Attributes:
        names: The dotted paths. Those that would read the same are numbered apart.
        variables: The numbers of the leaves that NNX nodes hold, in an `nnx.Variable` or as a
            plain attribute. They can be updated in place.
        values: The names of those in an `nnx.Variable`.
        settings: Those of the leaves inside Equinox modules. Whatever is not an array there, a
            dropout rate for example, is a setting of the model.
        nodes: For each NNX node, in preorder, the numbers of the leaves within it.
    """

    paths: list[tuple[Any, ...]]
    names: list[str]
    variables: frozenset[int]
    values: frozenset[str]
    settings: frozenset[int]
    nodes: list[list[int]]

    def repeats(self, ties: Ties) -> dict[int, int]:
        """Return each leaf that only repeats one of a shared node, with the number of that one."""
        # An inner node comes later, and so has the last word on its leaves.
        return {
            leaf: original
            for number, first in ties
            for leaf, original in zip(self.nodes[number], self.nodes[first], strict=True)
        }


def numbered_apart(names: Iterable[str]) -> list[str]:
    """Return the names, with its position added to each that repeats an earlier one."""
    distinct: dict[str, None] = {}
    for number, name in enumerate(names):
        distinct[f"{name}#{number}" if name in distinct else name] = None
    return list(distinct)


@cached(64)
def outline_of(structure: Any) -> Outline:
    skeleton = structure.unflatten(range(structure.num_leaves))
    paths = [path for path, _ in jax.tree.leaves_with_path(skeleton)]
    names = numbered_apart(jax.tree_util.keystr(path, simple=True, separator=".") for path in paths)
    nodes = models.outermost(skeleton, models.VARIABLE, models.NNX_OBJECT)
    return Outline(
        paths,
        names,
        frozenset(jax.tree.leaves(nodes)),
        frozenset(names[n] for n in jax.tree.leaves(models.outermost(nodes, models.VARIABLE))),
        frozenset(jax.tree.leaves(models.outermost(skeleton, models.EQUINOX_MODULE))),
        [*map(jax.tree.leaves, models.nodes_in(nodes))],
    )


class FlatTree:
    """The arrays of a pytree with their dotted paths, and the way back to the tree."""

    structure: Any

    def __init__(self, tree: Any, *other_arrays: type) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree, is_tensor)
        self.leaves = [x if type(x) is DistTensor else as_tensor(x) for x in self.leaves]
        self.outline = outline_of(self.structure)
        self.ties = models.ties_of(models.nodes_in(tree)) if self.outline.nodes else ()
        kinds = (*ARRAYS, *other_arrays)
        self.numbers = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, kinds)]
        if len(self.numbers) < len(self.leaves):
            for leaf in self.leaves:
                models.check_is_pytree(leaf)
        self.arrays = [self.leaves[number] for number in self.numbers]
        self.names = tuple([self.outline.names[number] for number in self.numbers])

    @functools.cached_property
    def described(self) -> tuple[Leaf, ...]:
        try:
            # In a large tree of specs, a few objects stand for all leaves.
            distinct = {id(x): x for x in self.arrays}
            found = {key: described(x) for key, x in distinct.items()}
            return tuple([found[id(x)] for x in self.arrays])
        except (TypeError, ValueError):
            for name, array in zip(self.names, self.arrays, strict=True):
                about(name, described, array)
            raise

    def forget_arrays(self) -> None:
        """Let go of the arrays, for a tree that is kept only to be rebuilt."""
        self.arrays = []
        for number in self.numbers:
            self.leaves[number] = None

    def with_arrays(self, arrays: Sequence[Any]) -> FlatTree:
        """Return the same tree with other things in the place of its arrays."""
        other = copy.copy(self)
        vars(other).pop("described", None)
        other.arrays, other.leaves = [*arrays], [*self.leaves]
        for number, array in zip(self.numbers, arrays, strict=True):
            other.leaves[number] = array
        return other

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for number, array in zip(self.numbers, arrays, strict=True):
            leaves[number] = array
        return models.tied(self.structure.unflatten(leaves), self.ties)

    def locations(self, targets: Any) -> tuple[Location | None, ...]:
        """Return the location that `targets` gives each array, or None for one that is to stay."""
        if isinstance(targets, Rules):
            # Rules that differ only in their Explicit axes are equal, so those are in the key.
            axes = tuple([layout.process_mesh.explicit_axes for _, layout in targets.patterns])
            locations, warning = _by_rules(
                targets, axes, self.names, self.outline.values, self.described
            )
            warn_of_unused(warning)
            return locations
        wanted = self.matched(targets)
        return tuple(
            [
                about(name, location_for, wanted[number], leaf)
                for name, number, leaf in zip(self.names, self.numbers, self.described, strict=True)
            ]
        )

    def matched(self, targets: Any, axis_names: Collection[str] = ()) -> list[Any]:
        """Return a target for each leaf. One target may stand for a whole subtree.

        A dict that is no part of the tree is a target if its keys are axes of the tree's meshes,
        or among `axis_names`.
        """
        if isinstance(targets, TensorDistAttr | Sharding):
            return [targets] * len(self.leaves)
        try:
            return self.structure.flatten_up_to(targets)
        except (ValueError, TypeError):
            pass
        with contextlib.suppress(ValueError):
            return self._by_prefix(targets, is_target)
        meshes = {leaf.location.layout.process_mesh for leaf in self.described if leaf.location}
        axes = {*axis_names, *(name for mesh in meshes for name in mesh.dim_names)}

        def is_one(x: Any) -> bool:
            return is_target(x) or (isinstance(x, Mapping) and bool(x) and axes.issuperset(x))

        with contextlib.suppress(ValueError):
            return self._by_prefix(targets, is_one)
        return [*_by_path(self.structure.unflatten([0] * len(self.leaves)), targets, is_one, ())]

    def _by_prefix(self, targets: Any, is_leaf: Any) -> list[Any]:
        prefix: Any
        found, prefix = jax.tree.flatten(targets, is_leaf)
        subtrees = prefix.flatten_up_to(self.structure.unflatten([0] * len(self.leaves)))
        return [t for t, sub in zip(found, subtrees, strict=True) for _ in jax.tree.leaves(sub)]


def _by_path(
    tree: Any, targets: Any, is_one: Callable[[Any], bool], path: tuple[Any, ...]
) -> Iterator[Any]:
    """Yield a target for each leaf, from targets whose static fields may differ from the tree's.

    Two optimizers that are made alike differ in that way, since each has functions of its own.
    """

    def mismatch(fault: str, *keys: Any) -> ValueError:
        name = jax.tree_util.keystr((*path, *keys), simple=True, separator=".")
        return ValueError(
            f"The targets do not match the tree: {repr(name) if name else 'its root'} {fault}. "
            "Give one layout, a tree of the same structure, or Rules."
        )

    if is_one(targets) or jax.tree_util.all_leaves([targets]):
        yield from [targets] * len(jax.tree.leaves(tree))
        return
    if type(tree) is not type(targets):
        kind = "a leaf" if jax.tree_util.all_leaves([tree]) else f"of type {type(tree).__name__}"
        raise mismatch(f"is {kind}, but its targets are of type {type(targets).__name__}")
    (ours, structure), (theirs, other) = _one_level(tree), _one_level(targets)
    # Children without names of their own may be told apart by the static fields alone.
    if any(isinstance(key, FlattenedIndexKey) for key in ours) and structure != other:
        raise mismatch("has other static fields or children in the targets")
    for key, child in ours.items():
        if key in theirs:
            yield from _by_path(child, theirs[key], is_one, (*path, key))
        else:
            raise mismatch("has no target", key)
    for key in theirs:
        if key not in ours:
            raise mismatch("has a target, but is not in the tree", key)


def _one_level(tree: Any) -> tuple[dict[Any, Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(tree, lambda x: x is not tree)
    return {key: child for (key,), child in pairs}, structure


@cached(64)
def _by_rules(
    rules: Rules,
    explicit_axes: tuple[tuple[str, ...], ...],
    names: tuple[str, ...],
    variables: frozenset[str],
    leaves: tuple[Leaf, ...],
) -> tuple[tuple[Location | None, ...], str]:
    ndims = [(name, leaf.ndim) for name, leaf in zip(names, leaves, strict=True)]
    choices, warning = choose_rules(rules, ndims, variables)
    numbers = {pattern: number for number, (pattern, _) in enumerate(rules.patterns)}

    @functools.cache
    def location_by(pattern: str, layout: TensorDistAttr, leaf: Leaf) -> Location:
        number = numbers[pattern]
        target: Any = on_explicit_axes(layout, explicit_axes[number])
        if (sharding := rules.shardings[number]) is not None:
            is_uncut = layout != rules.patterns[number][1] or layout.is_replicated()
            target = sharding.update(spec=jax.P()) if is_uncut and not leaf.ndim else sharding
        location = location_for(target, leaf)
        assert location is not None
        spec_at(leaf.shape, leaf.dtype, location)
        return location

    locations = []
    for name, leaf, (pattern, layout) in zip(names, leaves, choices, strict=True):
        try:
            locations.append(location_by(pattern, layout, leaf))
        except (TypeError, ValueError) as error:
            raise misfit(error, pattern, name, leaf.shape) from None
    return tuple(locations), warning
