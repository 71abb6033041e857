"""The NNX variables that a function updates in place, as a training step usually does.

The function sees copies of them. What it leaves in those becomes a further result of its program,
and is written into the caller's variables after each call.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import keystr

from reshard import models
from reshard.tensor import is_tensor
from reshard.transforms.calls import Call


def held_by(arguments: Any) -> dict[Any, Any]:
    """Return what stands at each path of `(args, kwargs)`."""
    return dict(jax.tree.leaves_with_path(arguments, is_tensor))


def updated(call: Call, before: dict[Any, Any], arguments: Any, results: Any) -> dict[int, Any]:
    """Return the new value of each array that a function has updated and does not return.

    Args:
        before: What its `(args, kwargs)` held before it ran.
        arguments: The same `(args, kwargs)`, after it has run.
    """
    after, in_objects = held_by(arguments), _ids_within(arguments, models.NNX_OBJECT)
    returned = _ids_within(results, models.VARIABLE) | _ids_within(results, models.NNX_OBJECT)
    found, variables, seen = {}, call.outline.variables, set()
    for number, (path, at) in enumerate(zip(call.paths, call.numbers, strict=True)):
        old = before[path]
        new = after.get(path, old)
        # Tied variables were given one array, and are updated once.
        if new is old or id(new) in returned or id(old) in seen:
            continue
        seen.add(id(old))
        if at in variables:
            found[number] = new
        elif id(new) in in_objects:
            raise ValueError(
                f"The function changes {_name(path)} in place, but that is no nnx.Variable, so the "
                "change would be lost. Make it one, or return the model."
            )
    lost = in_objects - returned
    if added := [path for path, x in after.items() if path not in before and id(x) in lost]:
        warnings.warn(
            f"The function adds {_name(added[0])} to its argument, but only to a copy of it. "
            "Return the model, or that value, to keep it.",
            stacklevel=1,
        )
    return found


def write_back(call: Call, arguments: Any, values: dict[int, Any]) -> None:
    """Put new arrays, given by their numbers, into the variables of the caller's arguments."""
    numbers = call.numbers
    leaves = jax.tree.leaves(arguments, is_tensor)
    changed = set()
    for number, value in values.items():
        leaves[numbers[number]] = value
        changed.add(id(value))
    new = models.nodes_of(call.structure.unflatten(leaves), models.VARIABLE)
    for ours, theirs in zip(new, models.nodes_of(arguments, models.VARIABLE), strict=True):
        if not changed.isdisjoint(map(id, jax.tree.leaves(ours, is_tensor))):
            theirs.set_raw_value(ours.get_raw_value())


def _ids_within(tree: Any, kind: tuple[str, str]) -> set[int]:
    return set(map(id, jax.tree.leaves(models.nodes_of(tree, kind), is_tensor)))


def _name(path: Sequence[Any]) -> str:
    return f"argument {keystr(tuple(path[1:2]), simple=True)}{keystr(tuple(path[2:]))}"
