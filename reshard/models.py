"""What the trees of Flax NNX and Equinox need beyond being pytrees. Neither is imported here."""

from __future__ import annotations

import sys
from typing import Any

import jax

from reshard.tensor import is_tensor
from reshard.ties import Ties, ties_among

VARIABLE = ("flax.nnx", "Variable")
NNX_OBJECT = ("flax.nnx", "Pytree")
EQUINOX_MODULE = ("equinox", "Module")


def _class(name: tuple[str, str]) -> Any:
    """Return a library's class. If the library is not loaded, nothing is an instance of it."""
    return getattr(sys.modules.get(name[0]), name[1], ())


def nodes_of(tree: Any, name: tuple[str, str]) -> list[Any]:
    """Return the outermost nodes of a tree that are instances of one of the classes above."""
    if not (kind := _class(name)):
        return []
    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, kind) or is_tensor(x))
    return [node for node in nodes if isinstance(node, kind)]


def ties_in(tree: Any) -> Ties:
    """Return the variables that a tree holds more than once, as a model with a tied head does."""
    return ties_among(map(id, nodes_of(tree, VARIABLE)))


def tied(tree: Any, ties: Ties) -> Any:
    """Return a rebuilt tree in which those variables are one object again."""
    if not ties:
        return tree
    variables, kind = nodes_of(tree, VARIABLE), _class(VARIABLE)
    firsts = {id(variables[number]): variables[first] for number, first in ties}
    return jax.tree.map(
        lambda x: firsts.get(id(x), x), tree, is_leaf=lambda x: isinstance(x, kind) or is_tensor(x)
    )


def assign(tree: Any, values: Any) -> None:
    """Set the variables of a tree to what those of another hold, if that has as many."""
    old, new = nodes_of(tree, VARIABLE), nodes_of(values, VARIABLE)
    if len(old) == len(new):
        for variable, value in zip(old, new, strict=True):
            variable.set_raw_value(value.get_raw_value())
