"""What a function changes in the NNX models that it is given, carried back as `nnx.jit` does.

The function is traced on copies of the nodes, which are compared before and after. The arrays that
are new become outputs of its program, and the rest is replayed on the caller's nodes in each call.
Flax's own update contexts would split and merge the whole graph in every call, and would take
DistTensors apart.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from reshard.tensor import models
from reshard.tensor.dist_tensor import is_tensor
from reshard.tensor.leaves import ARRAYS, NUMBERS
from reshard.transforms.calls import CallSignature
from reshard.transforms.results import Results, following

KeyPath: TypeAlias = tuple[Any, ...]
ChildSlot: TypeAlias = tuple[int, int]
"""Where a leaf is held: the `id` of its node, and its position among that node's children."""


class ChildSource(enum.IntEnum):
    """Where a child of a node comes from, after a call."""

    OUTPUT = 0
    GIVEN_NODE = 1
    NEW_NODE = 2
    OLD_CHILD = 3
    CONSTANT = 4


class Contents(NamedTuple):
    """What a node holds after a call. Each child is a source, and an index into that."""

    structure: Any
    children: list[tuple[ChildSource, int]]


class Updates(NamedTuple):
    """The way from a program's outputs to the caller's updated nodes and the function's result.

    Attributes:
        values: The given variables that only get a new array, each with the number of that output.
        changed: The other given nodes that change.
        created: The new nodes, each after those that it holds.
        returned: A list with the function's result in it.
    """

    values: dict[int, int]
    changed: dict[int, Contents]
    created: list[Contents]
    constants: list[Any]
    returned: Contents

    def applied(self, nodes: Sequence[Any], outputs: Mapping[int, Any]) -> Any:
        """Update the nodes of a call's arguments in place, and return the function's result."""
        created: list[Any] = []

        def built(contents: Contents, old: Sequence[Any] = ()) -> Any:
            sources = outputs, nodes, created, old, self.constants
            return contents.structure.unflatten([sources[s][n] for s, n in contents.children])

        for contents in self.created:
            created.append(built(contents))
        for number, output in self.values.items():
            nodes[number].set_raw_value(outputs[output])
        for number, contents in self.changed.items():
            models.overwrite(nodes[number], built(contents, models.children_of(nodes[number])[0]))
        return built(self.returned)[0]


class ReturnedArray(NamedTuple):
    """An array that the program must return.

    Attributes:
        follows: The number of the argument that it is to lie as.
        result: Its number among the arrays that the function returns, if it is one of them.
        path: Its path among the arguments, if it has one.
    """

    array: Any
    target: Any
    follows: int | None
    result: int | None
    path: KeyPath = ()


class _Given(NamedTuple):
    """A node among the arguments, as it was before the function ran."""

    number: int
    path: KeyPath
    children: list[Any]
    structure: Any


class Recorder:
    """Notes what `(args, kwargs)` hold before a function runs, to find its updates afterwards.

    Attributes:
        outputs: The arrays that the function returns, or leaves in the nodes.
    """

    def __init__(self, call: CallSignature, arguments: Any) -> None:
        self._call, self._nodes = call, models.nodes_in(arguments)
        self._numbers = {id(x): n for n, x in reversed([*enumerate(self._nodes)])}
        self._given: dict[int, _Given] = {}
        self._note(arguments, ())
        leaves = jax.tree.leaves(arguments, is_tensor)
        self._arrays = [leaves[number] for number in call.numbers]
        self._by_path = call.by_path
        self._asked: dict[ChildSlot, ReturnedArray | None] = {}
        self._new: dict[int, int] = {}
        self._created: list[Contents] = []
        self._constants: list[Any] = []
        self._kept: set[int] = set()
        self.outputs: list[ReturnedArray] = []

    def updates(self, returned: Any, arrays: Sequence[Any], results: Results) -> Updates:
        """Compare the nodes with what they were, given what the function has returned."""
        root, by_leaf = [returned], {at: n for n, at in enumerate(results.flat.numbers)}
        for at, slot in enumerate(_slots(root)):
            if (n := by_leaf.get(at)) is None:
                self._asked[slot] = None
            elif not (first := self._asked.get(slot)) or first.target is None:
                target, follows = results.targets[n], results.follows.get(n)
                self._asked[slot] = ReturnedArray(arrays[n], target, follows, n)
        result, values, changed = self._contents(root, None), {}, {}
        for given in self._given.values():
            node = self._nodes[given.number]
            contents = self._contents(node, given.path)
            if contents.structure != given.structure:
                changed[given.number] = contents
            elif _is_new_value(node, contents):
                values[given.number] = contents.children[0][1]
            elif contents.children != [self._unchanged(*x) for x in enumerate(given.children)]:
                changed[given.number] = contents
        return Updates(values, changed, self._created, self._constants, result)

    def still_held(self) -> set[int]:
        """Return the arguments that stay in the caller's nodes, and so must not be donated."""
        return {number for number, x in enumerate(self._arrays) if id(x) in self._kept}

    def _note(self, parent: Any, path: KeyPath) -> None:
        children, structure = models.children_of(parent)
        if models.is_node(parent):
            self._given[id(parent)] = _Given(self._numbers[id(parent)], path, children, structure)
        for keys, child in zip(_paths(structure), children, strict=True):
            if models.is_node(child) and id(child) not in self._given:
                self._note(child, path + keys)

    def _unchanged(self, position: int, child: Any) -> tuple[ChildSource, int]:
        if models.is_node(child):
            return ChildSource.GIVEN_NODE, self._numbers[id(child)]
        return ChildSource.OLD_CHILD, position

    def _contents(self, parent: Any, path: KeyPath | None) -> Contents:
        children, structure = models.children_of(parent)
        given, found = self._given.get(id(parent)), []
        old = {keys: n for n, keys in enumerate(_paths(given.structure))} if given else {}
        for position, (keys, child) in enumerate(zip(_paths(structure), children, strict=True)):
            at = None if path is None else path + keys
            if models.is_node(child):
                found.append(self._node(child, at))
                continue
            output = self._output(child, (id(parent), position), at)
            is_old = given and keys in old and given.children[old[keys]] is child
            if is_old and not (output and self._is_moved(child, output)):
                self._kept.add(id(child))
                found.append((ChildSource.OLD_CHILD, old[keys]))
            elif output:
                found.append((ChildSource.OUTPUT, len(self.outputs)))
                self.outputs.append(output)
            else:
                found.append((ChildSource.CONSTANT, len(self._constants)))
                self._constants.append(child)
        return Contents(structure, found)

    def _node(self, node: Any, path: KeyPath | None) -> tuple[ChildSource, int]:
        if id(node) in self._given:
            return ChildSource.GIVEN_NODE, self._numbers[id(node)]
        if id(node) not in self._new:
            if jax.tree_util.all_leaves([node]):
                models.check_is_pytree(node)
            self._created.append(self._contents(node, path))
            self._new[id(node)] = len(self._created) - 1
        return ChildSource.NEW_NODE, self._new[id(node)]

    def _output(self, leaf: Any, slot: ChildSlot, path: KeyPath | None) -> ReturnedArray | None:
        """Unless `out_attrs` gives it a target, an array lies as the one that it replaces."""
        is_array = isinstance(leaf, (*ARRAYS, *NUMBERS))
        output = self._asked.get(slot, ReturnedArray(leaf, None, None, None) if is_array else None)
        if output is None or path is None:
            return output
        output, number = output._replace(path=path), self._by_path.get(path)
        if output.target is not None or number is None:
            return output
        old = self._call.leaves[number]
        if old.shape != getattr(leaf, "shape", ()):
            return output
        return output._replace(target=following(old), follows=number)

    def _is_moved(self, leaf: Any, output: ReturnedArray) -> bool:
        """Whether `out_attrs` asks that an array which the function leaves alone lie elsewhere."""
        if output.follows is None:
            return output.target is not None
        return self._arrays[output.follows] is not leaf


def _is_new_value(node: Any, contents: Contents) -> bool:
    """Whether this is a variable that holds just one array, which the program returns."""
    return (
        models.is_variable(node)
        and contents.structure.num_nodes == 2
        and [source for source, _ in contents.children] == [ChildSource.OUTPUT]
    )


def _paths(structure: Any) -> list[KeyPath]:
    skeleton = structure.unflatten([0] * structure.num_leaves)
    return [path for path, _ in jax.tree.leaves_with_path(skeleton)]


def _slots(parent: Any) -> Iterator[ChildSlot]:
    """Yield the slot of each leaf, in the order in which JAX flattens a tree."""
    for position, child in enumerate(models.children_of(parent)[0]):
        yield from _slots(child) if models.is_node(child) else [(id(parent), position)]
