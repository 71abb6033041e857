"""The part of a tree that is each host's own, such as the state of its data loader.

It is stored as a list with an entry for each host: `loader.position` as `loader.0.position`,
`loader.1.position` and so on.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from reshard.checkpoint.leaves import as_stored, is_number, shared_sharding
from reshard.layout.dtypes import as_dtype
from reshard.layout.spec import TensorSpec
from reshard.tensor.dist_tensor import DistTensor, is_tensor
from reshard.tensor.flat_tree import FlatTree
from reshard.utils.units import counted

Tensor = TypeVar("Tensor")


def is_under(name: str, part: str | None) -> bool:
    return part is not None and f"{name}.".startswith(f"{part}.")


def own_leaves(flat: FlatTree, part: str) -> dict[str, Any]:
    """Return the leaves under a dotted path by name, after checking that one host has them."""
    if not isinstance(part, str):
        raise TypeError(f"per_host takes a dotted path such as 'loader', got {part!r:.60}.")
    leaves = {n: x for n, x in zip(flat.names, flat.arrays, strict=True) if is_under(n, part)}
    if not leaves:
        raise ValueError(
            f"Got per_host={part!r}, but the tree has no leaf at or under that path. Its leaves "
            f"have names such as {list(flat.names[:3])}."
        )
    for name, leaf in leaves.items():
        if isinstance(leaf, DistTensor | TensorSpec) or shared_sharding(leaf):
            raise TypeError(
                f"{name!r} has a layout, so it cannot be a host's own. Move it out of {part!r}."
            )
    return leaves


def with_parts(tree: Any, part: str, messages: Iterable[str]) -> Any:
    """Return a tree with the list of all hosts' encoded parts in place of this host's."""
    entries = list(map(_decoded, messages))

    def is_the_part(path: Any) -> bool:
        return jax.tree_util.keystr(path, simple=True, separator=".") == part

    if not any(is_the_part(path[:n]) for path in _paths(tree) for n in range(len(path) + 1)):
        raise ValueError(f"per_host={part!r} ends inside a key of the tree. Name a whole subtree.")
    return jax.tree.map_with_path(
        lambda path, leaf: entries if is_the_part(path) else leaf,
        tree,
        is_leaf=lambda path, node: is_the_part(path) or is_tensor(node),
        is_leaf_takes_path=True,
    )


def as_this_host_sees(stored: Mapping[str, Tensor], part: str | None) -> Mapping[str, Tensor]:
    """Return stored tensors with this host's entry of the list in place of the list."""
    if part is None:
        return stored
    seen = {name: tensor for name, tensor in stored.items() if not is_under(name, part)}
    numbers = set()
    for name in stored.keys() - seen.keys():
        number, dot, rest = name[len(part) + 1 :].partition(".")
        numbers.add(number)
        if number == str(jax.process_index()):
            seen[part + dot + rest] = stored[name]
    if not numbers or numbers != set(map(str, range(len(numbers)))):
        raise ValueError(
            f"The checkpoint has no {part!r} for each host, so it was not saved with "
            f"per_host={part!r}. Leave that out."
        )
    if len(numbers) != jax.process_count():
        raise ValueError(
            f"The checkpoint has the {part!r} of {counted(len(numbers), 'host')}, but this job has "
            f"{jax.process_count()}. To share them out anew, leave out per_host, and give `like` a "
            f"list of {len(numbers)} there."
        )
    return seen


def _paths(tree: Any) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree, is_tensor)]


def encoded_part(flat: FlatTree, part: str) -> str:
    fields: dict[str, Any] = {}
    for name, leaf in own_leaves(flat, part).items():
        if not is_number(leaf) and not isinstance(leaf, str):
            array = np.asarray(as_stored(leaf))
            array = array.astype(as_dtype(array.dtype))
            leaf = array.dtype.name, array.shape, base64.b64encode(array.tobytes()).decode()
        fields[name[len(part) + 1 :]] = leaf
    return json.dumps(fields)


def _decoded(message: str) -> Any:
    leaves = json.loads(message)
    for name, leaf in leaves.items():
        if isinstance(leaf, list):
            dtype, shape, data = leaf
            leaves[name] = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return leaves.get("", leaves)
