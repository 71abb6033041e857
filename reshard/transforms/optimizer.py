"""`shard_optimizer`: an optax transformation under `spmd`, with state beside its parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
from jax.sharding import NamedSharding

from reshard.devices.arrays import is_traced
from reshard.devices.meshes import partition_spec
from reshard.ir.markers import is_inside_spmd
from reshard.layout.dist_attr import TensorDistAttr, resolved
from reshard.layout.placements import Replicated, Shard, shard_on
from reshard.layout.spec import TensorSpec
from reshard.storage.locations import Location, location_of_sharding
from reshard.tensor.dist_tensor import is_tensor
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import Leaf
from reshard.transforms.like import LeafMatcher, LeafPath, like, path_of
from reshard.transforms.results import PLAIN, following
from reshard.transforms.spmd import spmd


def shard_optimizer(tx: Any) -> Any:
    """Return an optax transformation like `tx`, for parameters that are DistTensors or sharded.

    It runs as one planned program. Its state and its updates lie as the parameters do, so
    `optax.apply_updates` moves nothing.
    """
    import optax

    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            "shard_optimizer takes an optax transformation, such as optax.adam(1e-3); "
            f"got {tx!r:.80}."
        )
    optimizer = _Optimizer(optax.with_extra_args_support(tx) if isinstance(tx, tuple) else tx)
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


class _Optimizer:
    def __init__(self, tx: Any) -> None:
        self._tx = tx
        self._parameters: dict[LeafPath, Leaf] = {}
        """As `init` last saw them. An `update` without them lays its results out so."""
        self._beside_parameters = spmd(self._update, (like(2), like(1)))
        self._to_targets = functools.lru_cache(maxsize=16)(self._program)

    def init(self, params: Any) -> Any:
        if is_inside_spmd():
            return self._tx.init(params)
        flat = FlatTree(params, jax.ShapeDtypeStruct)
        self._parameters = dict(zip(_paths(flat), flat.described, strict=True))
        if not any(leaf.location for leaf in flat.described):
            return self._tx.init(params)
        return spmd(self._tx.init, _state_targets(self._tx.init, flat))(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        leaves = jax.tree.leaves((updates, state, params), is_tensor)
        # Traced JAX arrays are values already, and only JAX knows how they lie.
        if is_inside_spmd() or (any(map(is_traced, leaves)) and not any(map(is_tensor, leaves))):
            return self._update(updates, state, params, **extra)
        if params is not None:
            return self._beside_parameters(updates, state, params, **extra)
        flat = FlatTree(updates)
        targets = tuple(map(self._target_of_update, _paths(flat), flat.described))
        tree = flat.structure, len(flat.leaves), tuple(flat.numbers)
        return self._to_targets(tree, targets)(updates, state, None, **extra)

    def _update(self, updates: Any, state: Any, params: Any, **extra: Any) -> Any:
        return self._tx.update(updates, state, params, **extra)

    def _program(self, tree: tuple[Any, int, tuple[int, ...]], targets: Sequence[Any]) -> Any:
        structure, count, numbers = tree
        by_number = dict(zip(numbers, targets, strict=True))
        return spmd(self._update, (structure.unflatten(map(by_number.get, range(count))), like(1)))

    def _target_of_update(self, path: LeafPath, gradient: Leaf) -> Any:
        if gradient.location is None:
            return following(gradient)
        parameter, mesh = self._parameters.get(path), gradient.location.layout.process_mesh
        location = parameter.location if parameter and parameter.shape == gradient.shape else None
        if location and location.layout.process_mesh == mesh:
            return location
        if not gradient.location.layout.is_partial():
            return following(gradient)
        return _location_by_dims(gradient, range(gradient.ndim), gradient.shape)


def _paths(flat: FlatTree) -> list[LeafPath]:
    return [path_of(flat.outline.paths[number]) for number in flat.numbers]


def _state_targets(init: Callable[[Any], Any], params: FlatTree) -> Any:
    """Return a target for each leaf of the state, from the parameter whose path it has.

    A factored moment lacks a dim of its parameter, and keeps the cuts of the others. To tell which
    dim of a square matrix that is, `init` is asked about one whose sides differ a little.
    """
    shapes = [leaf.shape for leaf in params.described]
    state = probe = _abstract_state(init, params, shapes)
    try:
        found = _abstract_state(init, params, distinct := [*map(_distinct, shapes)])
        if [len(x.shape) for x in found.arrays] == [len(x.shape) for x in state.arrays]:
            probe, shapes = found, distinct
    except (TypeError, ValueError):
        pass  # An optimizer may accept only some shapes. The first dim of equal length then serves.
    namesakes, targets = LeafMatcher(_paths(params)), list[Any]()
    for path, leaf, probed in zip(_paths(state), state.arrays, probe.arrays, strict=True):
        number = namesakes.find(path)
        if number is None or following(parameter := params.described[number]) is PLAIN:
            targets.append(PLAIN)
            continue
        if leaf.shape == parameter.shape:
            dims: Sequence[int | None] = range(parameter.ndim)
        else:
            dims = [probed.shape.index(n) if n in probed.shape else None for n in shapes[number]]
        is_own = leaf.ndim or not parameter.ndim
        targets.append(_location_by_dims(parameter, dims, leaf.shape) if is_own else PLAIN)
    return state.rebuilt(targets)


def _abstract_state(
    init: Callable[[Any], Any], params: FlatTree, shapes: Sequence[tuple[int, ...]]
) -> FlatTree:
    pairs = zip(shapes, params.described, strict=True)
    arrays = [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in pairs]
    return FlatTree(
        jax.eval_shape(lambda xs: init(params.rebuilt(xs)), arrays), jax.ShapeDtypeStruct
    )


def _distinct(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the nearest shape whose lengths all differ, and sort in the same order.

    >>> _distinct((8, 3, 8))
    (8, 3, 9)
    """
    lengths, least = list(shape), 0
    for dim in sorted(range(len(shape)), key=shape.__getitem__):
        lengths[dim] = max(shape[dim], least)
        least = lengths[dim] + 1
    return tuple(lengths)


def _location_by_dims(model: Leaf, dims: Sequence[int | None], shape: tuple[int, ...]) -> Location:
    """Return the location without Partial in which each dim of `model` that is kept keeps its cuts.

    Args:
        dims: For each dim of `model`, its number in `shape`, or None.
    """
    assert model.location is not None
    location, layout = model.location, resolved(model.location.layout, model.ndim)
    if shape == model.shape and not layout.is_partial():
        return location

    def kept(shard: Shard) -> Shard | Replicated:
        dim = dims[shard.dim]
        if dim is None or dims.index(dim) != shard.dim or shape[dim] != model.shape[shard.dim]:
            return Replicated()
        return shard_on(shard, dim, shard.shard_order)

    cuts = [kept(p) if isinstance(p, Shard) else Replicated() for p in layout.placements]
    layout = TensorDistAttr(layout.process_mesh, cuts)
    if not isinstance(location.sharding, NamedSharding):
        return attrs.evolve(location, layout=layout, sharding=None)
    spec = partition_spec(TensorSpec(shape, "float32", layout))
    return location_of_sharding(location.sharding.update(spec=spec), len(shape))
