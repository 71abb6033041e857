"""The arguments and results of a transformed function, as flat lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.tree_util import keystr

from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import Placement
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.propagation.arguments import Argument, plain_argument
from reshard.tensor import DistTensor, spec_of, storage_of, wrap
from reshard.tree import FlatTree, is_target

_PLAIN = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, bool, int, float, complex)


def is_tensor(x: object) -> bool:
    return isinstance(x, DistTensor)


@attrs.frozen
class Call:
    """What a trace depends on. Leaves that are not arrays or numbers are part of it as they are."""

    structure: Any
    arguments: tuple[Argument, ...]
    static: tuple[tuple[int, Any], ...]

    def arrays_of(self, argnums: Sequence[int]) -> tuple[int, ...]:
        """Return the numbers of the arrays within some of the positional arguments."""
        args = self.rebuilt(range(len(self.arguments)))[0]
        if missing := [n for n in argnums if n not in range(len(args))]:
            raise ValueError(f"donate_argnums names {missing}, but got {len(args)} arguments.")
        leaves = jax.tree.leaves([args[n] for n in argnums])
        return tuple(leaf for leaf in leaves if isinstance(leaf, int))

    def names(self) -> list[str]:
        """Return the path of each array, such as `0['w']` for a key of the first argument."""
        static = {number for number, _ in self.static}
        # A path starts with 0 for `args` or 1 for `kwargs`.
        paths = [path[1:] for n, path in enumerate(_paths(self.structure)) if n not in static]
        return [keystr(path[:1], simple=True) + keystr(path[1:]) for path in paths]

    def rebuilt(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(arrays)
        for number, leaf in self.static:
            leaves.insert(number, leaf)
        return self.structure.unflatten(leaves)


def _paths(structure: Any) -> list[Any]:
    skeleton = structure.unflatten([0] * structure.num_leaves)
    return [path for path, _ in jax.tree.leaves_with_path(skeleton)]


def result_names(structure: Any) -> list[str]:
    return [keystr(path) or "0" for path in _paths(structure)]


def flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
    """Return a call, and its arrays: the storage of each DistTensor, and the plain ones."""
    leaves, structure = jax.tree.flatten((args, kwargs), is_tensor)
    pairs: list[tuple[Any, Argument]] = []
    static = []
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, DistTensor):
            pairs.append(storage_of(leaf))
        elif isinstance(leaf, TensorSpec):
            pairs.append((leaf, leaf))
        elif isinstance(leaf, _PLAIN):
            pairs.append((leaf, plain_argument(leaf)))
        elif type(leaf).__hash__ is None:
            raise TypeError(
                f"An argument of type {type(leaf).__name__} is neither an array nor hashable. "
                "Close over it, or register it as a pytree."
            )
        else:
            static.append((number, leaf))
    return Call(structure, tuple(a for _, a in pairs), tuple(static)), [x for x, _ in pairs]


def flat_results(results: Any, out_attrs: Any) -> tuple[list[Any], list[Any], Any]:
    """Return the leaves of a function's results, the entry of `out_attrs` for each, and a tree."""
    flat = FlatTree(jax.tree.map(_as_array, results, is_leaf=is_tensor))
    targets: list[Any]
    if isinstance(out_attrs, Rules):
        targets = [*flat.layouts(out_attrs)]
    elif isinstance(out_attrs, TensorDistAttr | TensorSpec | Placement | str) or is_target(
        out_attrs
    ):
        targets = [out_attrs] * len(flat.leaves)
    else:
        targets = flat.matched(out_attrs)
    return flat.leaves, [spec_of(t) if is_tensor(t) else t for t in targets], flat.structure


def _as_array(x: Any) -> Any:
    if not is_tensor(x) and not isinstance(x, _PLAIN):
        raise TypeError(f"The function returned {x!r}. Return only arrays, or pytrees of them.")
    return x if is_tensor(x) else jax.numpy.asarray(x)


def wrapped(structure: Any, arrays: Sequence[Any], specs: Sequence[TensorSpec | None]) -> Any:
    pairs = zip(arrays, specs, strict=True)
    return structure.unflatten([x if spec is None else wrap(x, spec) for x, spec in pairs])
