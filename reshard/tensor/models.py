"""What the trees of Flax NNX and Equinox need beyond being pytrees. Neither is imported here.

An NNX model is a graph. Its *nodes*, the objects and the variables, have an identity: they may be
shared, and are changed in place. As a pytree, it has a copy of a shared node at each of its paths.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import jax

from reshard.devices.arrays import is_traced
from reshard.tensor.dist_tensor import is_tensor
from reshard.tensor.tied_leaves import Ties, ties_among
from reshard.utils.caches import cached

VARIABLE = ("flax.nnx", "Variable")
NNX_OBJECT = ("flax.nnx", "Pytree")
EQUINOX_MODULE = ("equinox", "Module")


@cached(4096)
def _is_subclass(kind: type, *names: tuple[str, str]) -> bool:
    """If a library is not loaded, nothing is derived from its classes."""
    return any(issubclass(kind, getattr(sys.modules.get(m), name, ())) for m, name in names)


@cached(4096)
def _is_node_type(kind: type) -> bool:
    return _is_subclass(kind, VARIABLE, NNX_OBJECT)


def is_node(x: Any) -> bool:
    kind: type = type(x)
    return _is_node_type(kind)


def is_variable(x: Any) -> bool:
    kind: type = type(x)
    return _is_subclass(kind, VARIABLE)


def outermost(tree: Any, *names: tuple[str, str]) -> list[Any]:
    """Return the outermost parts of a tree that are instances of some of the classes above."""
    if not any(module in sys.modules for module, _ in names):
        return []

    def is_wanted(x: Any) -> bool:
        kind: type = type(x)
        return _is_subclass(kind, *names)

    return [*filter(is_wanted, jax.tree.leaves(tree, lambda x: is_wanted(x) or is_tensor(x)))]


def nodes_in(tree: Any) -> list[Any]:
    """Return the NNX nodes of a tree in preorder. A shared one appears once for each path."""
    nodes = []

    def visit(x: Any) -> bool:
        kind: type = type(x)
        if _is_node_type(kind):
            nodes.append(x)
            return False
        return is_tensor(x)

    jax.tree.leaves(tree, visit)
    return nodes


def children_of(tree: Any) -> tuple[list[Any], Any]:
    """Flatten a node or a container, as far as the next nodes."""
    return jax.tree.flatten(tree, lambda x: x is not tree and (is_node(x) or is_tensor(x)))


def ties_of(nodes: Sequence[Any]) -> Ties:
    """Return the nodes that appear more than once, as a tied head or a shared layer does."""
    return ties_among(map(id, nodes)) if len(set(map(id, nodes))) < len(nodes) else ()


def tied(tree: Any, ties: Ties) -> Any:
    """Return a rebuilt tree in which those nodes are one object again."""
    if not ties:
        return tree
    nodes = nodes_in(tree)
    firsts = {id(nodes[number]): nodes[first] for number, first in ties}
    root: Any = [tree]
    for parent in (root, *nodes):
        if id(parent) in firsts or (is_variable(parent) and _is_array(parent.get_raw_value())):
            continue
        children, structure = children_of(parent)
        if not firsts.keys().isdisjoint(map(id, children)):
            new = structure.unflatten([firsts.get(id(x), x) for x in children])
            if parent is root:
                root = new
            else:
                overwrite(parent, new)
    return root[0]


def overwrite(node: Any, other: Any) -> None:
    """Give a node all that another of its type holds, in place."""
    if is_variable(node):
        node.update_from_state(other)
        return
    attributes = vars(node)
    for name in attributes.keys() - vars(other).keys():
        del attributes[name]
    attributes.update(vars(other))


def with_nodes_of(original: Any, tree: Any) -> Any:
    """Return a rebuilt tree with the nodes of the original in place of their copies."""
    return jax.tree.map(
        lambda old, new: old if is_node(old) else new,
        original,
        tree,
        is_leaf=lambda x: is_node(x) or is_tensor(x),
    )


def assign(tree: Any, values: Any) -> None:
    """Give the NNX nodes of a tree the arrays that another has at the same paths."""
    old, new = outermost(tree, VARIABLE), outermost(values, VARIABLE)
    if len(old) == len(new):
        for variable, value in zip(old, new, strict=True):
            variable.set_raw_value(value.get_raw_value())
    if len(jax.tree.leaves(values, is_tensor)) == len(jax.tree.leaves(new, is_tensor)):
        return  # No array is a plain attribute.
    old, new = ([x for x in nodes_in(side) if not is_variable(x)] for side in (tree, values))
    for node, other in zip(old, new, strict=True) if len(old) == len(new) else ():
        (ours, structure), (theirs, _) = children_of(node), children_of(other)
        if len(ours) == len(theirs) and any(map(_is_array, theirs)):
            pairs = zip(ours, theirs, strict=True)
            overwrite(node, structure.unflatten([y if _is_array(y) else x for x, y in pairs]))


def _is_array(x: Any) -> bool:
    return is_tensor(x) or isinstance(x, jax.Array)


def mark_tracers_as_data(tree: Any) -> None:
    """Make each traced attribute a child of its object, as an array would be outside a trace.

    Flax may take a new attribute for static if it is a tracer, which would then leak.
    """
    for node in nodes_in(tree) if NNX_OBJECT[0] in sys.modules else ():
        if is_variable(node) or not any(map(is_traced, vars(node).values())):
            continue
        children = jax.tree.leaves_with_path(node, is_tensor)
        names = {jax.tree_util.keystr(path[:1], simple=True) for path, _ in children}
        for name, x in [*vars(node).items()]:
            if is_traced(x) and name not in names:
                setattr(node, name, sys.modules[NNX_OBJECT[0]].data(x))


def check_is_pytree(leaf: Any) -> None:
    """Refuse an NNX object that JAX takes for a leaf, since its arrays would be passed over."""
    if is_node(leaf):
        raise TypeError(
            f"{type(leaf).__name__} is an NNX object with pytree=False, so its arrays cannot be "
            "reached. Make it a pytree, or use nnx.split and nnx.merge to hand over its state."
        )
