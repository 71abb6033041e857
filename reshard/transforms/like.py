"""`like`: results that lie as an argument does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
from jax.tree_util import GetAttrKey, keystr

from reshard.layout.checks import integer

LeafPath: TypeAlias = tuple[str, ...]


@attrs.frozen(repr=False)
class Like:
    argument: int

    def __repr__(self) -> str:
        return f"like({self.argument})"


def like(argument: int) -> Like:
    """Return an entry for `out_attrs`: these results lie as the positional argument of that number.

    Each leaf follows the argument's leaf at the same path, in its layout and as the same kind of
    array. So the results may be a part of the argument, such as a model's gradients.
    """
    return Like(integer(argument, "The number of an argument", 0))


def path_of(keys: Sequence[Any]) -> LeafPath:
    """Return a path in a form that is the same for a model and for a dict of its state."""
    is_variable = keys and keys[-1] == GetAttrKey("value")
    return tuple(keystr((key,), simple=True) for key in (keys[:-1] if is_variable else keys))


class LeafMatcher:
    """Finds the leaf of one tree that a leaf of another is named after.

    That is the leaf whose path it contains. Of several, the one that ends last and is longest wins.

    >>> LeafMatcher([("w",), ("mlp", "w")]).find(("0", "mu", "mlp", "w"))
    1
    """

    def __init__(self, paths: Sequence[LeafPath]) -> None:
        self._numbers = {path: number for number, path in enumerate(paths)}

    def find(self, path: LeafPath) -> int | None:
        parts = (path[start:end] for end in range(len(path), 0, -1) for start in range(end))
        return next((self._numbers[part] for part in (*parts, ()) if part in self._numbers), None)
