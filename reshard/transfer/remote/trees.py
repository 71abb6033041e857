"""The tree of the results: as plain data between the jobs, and in the server's own containers.

No class passes between the jobs. Dicts, lists and tuples arrive as they are, and any other
container as a dict. So each leaf keeps its dotted name, by which it finds its place in a model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from reshard.layout.rules import VALUE_SUFFIX
from reshard.tensor import models
from reshard.tensor.flat_tree import FlatTree

_SEQUENCES = {"list": list, "tuple": tuple}
_CONSTANTS = (bool, int, float, str)


def constants_of(flat: FlatTree) -> dict[str, Any]:
    """Return the numbers and strings among a tree's leaves, by name."""
    pairs = zip(flat.outline.names, flat.leaves, strict=True)
    return {name: leaf for name, leaf in pairs if type(leaf) in _CONSTANTS}


def tree_as_data(flat: FlatTree, arrays: Sequence[Any]) -> Any:
    """Return a tree with something else for each array. A leaf such as a function becomes None."""
    described = dict(zip(flat.numbers, arrays, strict=True))

    def as_data(node: Any) -> Any:
        if type(node) is int and node in described:
            return ["array", described[node]]
        if node is None or type(node) is int:
            leaf = None if node is None else flat.leaves[node]
            return ["constant", leaf if type(leaf) in _CONSTANTS else None]
        if type(node) in _SEQUENCES.values():
            return [type(node).__name__, [*map(as_data, node)]]
        if type(node) is dict and all(type(key) in (int, str) for key in node):
            return ["dict", [[key, as_data(child)] for key, child in node.items()]]
        children = jax.tree.leaves_with_path(node, lambda x: x is not node)
        return ["dict", [[jax.tree_util.keystr(k, simple=True), as_data(x)] for k, x in children]]

    return as_data(flat.structure.unflatten(range(len(flat.leaves))))


def tree_from_data(data: Any, array_of: Callable[[Any], Any]) -> Any:
    kind, content = data
    if kind == "array":
        return array_of(content)
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: tree_from_data(child, array_of) for key, child in content}
    return _SEQUENCES[kind](tree_from_data(child, array_of) for child in content)


def _key(name: str) -> str:
    """An NNX variable matches a bare array of its name."""
    return name.removesuffix(VALUE_SUFFIX)


def places_in(names: Sequence[str], results: Sequence[str]) -> list[int] | None:
    """Return where each result stands among some names, if all do."""
    places = {_key(name): number for number, name in enumerate(names)}
    found = [places[key] for key in map(_key, results) if key in places]
    return found if len(found) == len(results) else None


def check_same_names(names: Sequence[str], results: Sequence[str], noun: str) -> None:
    given, published = ({_key(name) for name in side} for side in (names, results))
    faults = [
        f"{words} {', '.join(map(repr, sorted(keys)[:3]))}"
        for words, keys in (("lacks", published - given), ("has the unknown", given - published))
        if keys
    ]
    if faults:
        raise ValueError(
            f"The tree given as {noun} {' and '.join(faults)}. Pass a tree with the names of the "
            "arrays that are published."
        )


class Containers:
    """A tree without its arrays. `places` has the number of the leaf that each result becomes."""

    def __init__(self, flat: FlatTree, places: Sequence[int]) -> None:
        self._structure, self._ties, self._places = flat.structure, flat.ties, places
        self._leaves = [*flat.leaves]
        for place in places:
            self._leaves[place] = None
        numbers = set(range(len(self._leaves))).difference(places)
        self._others = {_key(flat.outline.names[number]): number for number in numbers}

    def filled(self, results: Sequence[Any], constants: Mapping[str, Any]) -> Any:
        leaves = [*self._leaves]
        for place, result in zip(self._places, results, strict=True):
            leaves[place] = result
        for name, constant in constants.items():
            if _key(name) in self._others:
                leaves[self._others[_key(name)]] = constant
        return models.tied(self._structure.unflatten(leaves), self._ties)
