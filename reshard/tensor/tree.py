"""`reshard` and `plan_tree`: whole pytrees moved with one plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, Sharding

from reshard.devices.arrays import is_traced
from reshard.hardware.options import Options, options_or_default
from reshard.planner.routing import PlanContext, context, routes_of
from reshard.planner.tree_plan import TreePlan, tree_plan_of
from reshard.planner.waves import form_waves
from reshard.runtime.program import ArrayFunction
from reshard.storage import native
from reshard.storage.locations import Location, location_of_sharding
from reshard.tensor.dist_tensor import DistTensor
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import NUMBERS, Leaf, about
from reshard.tensor.tied_leaves import Ties, ties_among
from reshard.tensor.tree_move import leaf_moves, tree_move
from reshard.utils.caches import cached


def reshard(
    tree: Any, targets: Any, *, options: Options | None = None, donate: bool = False
) -> Any:
    """Return `tree` with every array where its target says.

    Args:
        tree: Any pytree. DistTensors and sharded JAX arrays are moved, other arrays are placed,
            and whatever is not an array passes through.
        targets: One target for all, a matching tree of them, or `Rules`. A layout gives a
            `DistTensor`, and a JAX sharding gives a `jax.Array` with just that sharding.
        options: How the moves are planned and combined.
        donate: Free each source as soon as it has moved. Arrays that are placed are kept.
            If the call fails part-way, each DistTensor of `tree` holds its value in the old
            layout or the new. JAX arrays may be freed, so the error's `tree` has all values.
    """
    if type(targets) is NamedSharding and not donate and _is_bare_array(tree):
        key = (
            tree.shape,
            tree.dtype,
            tree.sharding,
            targets,
            options and options_or_default(options),
        )
        if program := _only_program(*key, context()):
            return program(tree)[0]
    flat = _flattened(tree, targets)
    leaves, locations, chosen = flat.described, flat.locations(targets), options_or_default(options)
    move = tree_move(flat.names, leaves, locations, _ties(flat, locations), chosen, context())
    return move.run(flat, donate)


def plan_tree(tree: Any, targets: Any, *, options: Options | None = None) -> TreePlan:
    """Return the plan that `reshard` would run. With `TensorSpec` leaves it needs no devices.

    Arrays that are placed, and the second of two tied ones, count as being in their target layout.
    """
    flat, chosen = _flattened(tree, targets, jax.ShapeDtypeStruct), options_or_default(options)
    locations = flat.locations(targets)
    tasks = leaf_moves(flat.names, flat.described, locations, _ties(flat, locations))
    names = [flat.names[task.number] for task in tasks]
    ends = tuple((task.source or task.target, task.target) for task in tasks)
    offloaded = {number for number, task in enumerate(tasks) if task.is_offloaded}
    routes = routes_of(names, ends, chosen, context())
    return tree_plan_of(names, routes, chosen, list(form_waves(routes, chosen, offloaded)))


def _flattened(tree: Any, targets: Any, *other_arrays: type) -> FlatTree:
    """As under `jax.device_put`, a number whose target is a sharding counts as an array."""
    flat = FlatTree(tree, *other_arrays)
    if len(flat.arrays) == len(flat.leaves):
        return flat
    numbers = [
        number
        for number, leaf in enumerate(flat.leaves)
        if type(leaf) in NUMBERS and number not in flat.outline.settings
    ]
    if numbers and any(
        isinstance(target, Sharding | jax.Device) for target in jax.tree.leaves(targets)
    ):
        wanted, leaves = flat.matched(targets), list(flat.leaves)
        for number in numbers:
            if isinstance(wanted[number], Sharding | jax.Device):
                leaves[number] = about(flat.outline.names[number], jnp.asarray, leaves[number])
        ties, flat = flat.ties, FlatTree(flat.structure.unflatten(leaves), *other_arrays)
        flat.ties = ties
    return flat


def _ties(flat: FlatTree, locations: Sequence[Location | None]) -> Ties:
    """Return each array that appears again with the same target, and its first appearance."""
    if len(set(map(id, flat.arrays))) == len(flat.arrays):
        return ()
    pairs = zip(flat.arrays, locations, strict=True)
    return ties_among((id(x), p) if isinstance(x, DistTensor | Array) else None for x, p in pairs)


def _is_bare_array(x: Any) -> bool:
    return isinstance(x, Array) and not is_traced(x) and not getattr(x, "weak_type", False)


@cached(256)
def _only_program(
    shape: tuple[int, ...],
    dtype: Any,
    old: Sharding,
    new: Sharding,
    options: Options | None,
    now: PlanContext,
) -> ArrayFunction | None:
    """Return the program that does all for one array, if there is one. It skips the tree's code."""
    if not (native.is_storage(old, dtype) and native.is_storage(new, dtype)) or dtype.itemsize >= 8:
        return None
    source, location = location_of_sharding(old, len(shape)), location_of_sharding(new, len(shape))
    leaf = Leaf(shape, dtype, source, is_jax_array=True)
    move = tree_move(("",), (leaf,), (location,), (), options_or_default(options), now)
    return None if move.prepared.runner.is_long else move.prepared.only_program
