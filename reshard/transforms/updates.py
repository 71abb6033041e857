"""The NNX variables that a function updates in place, as a training step usually does.

The function sees copies of them. What it leaves in those becomes a further result of its program,
and is written into the caller's variables after each call.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import keystr

from reshard import models
from reshard.tensor import is_tensor
from reshard.transforms.calls import Call


class Held(NamedTuple):
    """What a function's `(args, kwargs)` hold at one moment."""

    by_path: dict[Any, Any]
    structure: Any


def held_by(arguments: Any) -> Held:
    pairs, structure = jax.tree.flatten_with_path(arguments, is_tensor)
    return Held(dict(pairs), structure)


def updated(call: Call, before: Held, arguments: Any, results: Any) -> dict[int, Any]:
    """Return the new value of each array that a function has updated, by its number.

    A function that returns all that it changes is left as it is, and updates nothing.

    Args:
        before: What its `(args, kwargs)` held before it ran.
        arguments: The same `(args, kwargs)`, after it has run.
    """
    after, in_objects = held_by(arguments), _ids_within(arguments, models.NNX_OBJECT)
    found, variables, seen = {}, call.outline.variables, set()
    returned = _returned_variables(arguments, results)
    kept = _ids_within(results, models.NNX_OBJECT)
    for number, (path, at) in enumerate(zip(call.paths, call.numbers, strict=True)):
        old = before.by_path[path]
        new = after.by_path.get(path, old)
        # Tied variables were given one array, and are updated once.
        if new is old or id(old) in seen:
            continue
        seen.add(id(old))
        if at in variables:
            found[number] = new
        elif id(new) in in_objects and id(new) not in kept:
            raise ValueError(
                f"The function changes {_name(path)} in place, but that is no nnx.Variable, so the "
                "change would be lost. Make it one, or return the model."
            )
    if in_objects and after.structure != before.structure and not kept:
        added = (_name(path) for path in after.by_path if path not in before.by_path)
        warnings.warn(
            f"The function sets {next(added, 'an attribute of an argument')}, but only in a copy. "
            "Return the model to keep the change.",
            stacklevel=1,
        )
    new_values = set(map(id, found.values()))
    changed_variables = [
        id(variable)
        for variable in models.nodes_of(arguments, models.VARIABLE)
        if not new_values.isdisjoint(map(id, jax.tree.leaves(variable, is_tensor)))
    ]
    return {} if returned.issuperset(changed_variables) else found


def still_in_use(call: Call, before: Held, arguments: Any, returned: Sequence[Any]) -> set[int]:
    """Return the arrays that stay in the caller's variables, and so must not be donated."""
    after, variables, gone = (
        held_by(arguments).by_path,
        call.outline.variables,
        {*map(id, returned)},
    )
    return {
        number
        for number, (path, at) in enumerate(zip(call.paths, call.numbers, strict=True))
        if at in variables
        and after.get(path) is before.by_path[path]
        and id(after[path]) not in gone
    }


def _returned_variables(arguments: Any, results: Any) -> set[int]:
    """Return the ids of the variables in `results`. Those of a model count only within a model."""

    def within(tree: Any) -> set[int]:
        return set(map(id, models.nodes_of(tree, models.VARIABLE)))

    of_models = within(models.nodes_of(arguments, models.NNX_OBJECT))
    return within(models.nodes_of(results, models.NNX_OBJECT)) | (within(results) - of_models)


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
