"""A tree of DistTensors as the tree of plain leaves that Orbax is to save."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.tree_util import FlattenedIndexKey, SequenceKey, keystr

from reshard.checkpoint.hosts import all_hosts
from reshard.checkpoint.leaves import is_large_integer, is_number
from reshard.checkpoint.orbax.blocks import blocks_of
from reshard.checkpoint.save import checked_tensors
from reshard.devices.arrays import unreduced_axes
from reshard.devices.meshes import jax_mesh
from reshard.devices.programs import outside_set_mesh
from reshard.tensor.dist_tensor import DistTensor, spec_of, stored
from reshard.tensor.flat_tree import FlatTree


@outside_set_mesh
@jax.transfer_guard("allow")
def plain_tree(state: Any, per_host: str | None) -> Any:
    """Return `state` with the same paths. All communication of a save is over when it returns."""
    flat, tensors = checked_tensors(state, all_hosts(), per_host, {})
    _check_names(flat)
    in_blocks = {name: x for name, x in tensors.items() if _needs_blocks(x)}
    blocks = dict(zip(in_blocks, blocks_of([*in_blocks.values()]), strict=True))
    leaves: list[Any] = [None] * len(flat.leaves)
    for number, name, leaf in zip(flat.numbers, flat.names, flat.arrays, strict=True):
        leaves[number] = blocks.get(name) or _plain_leaf(leaf, tensors[name])
    return _as_lists_and_dicts(flat.structure.unflatten(leaves))


def _as_lists_and_dicts(node: Any) -> Any:
    """Return a tree with the same paths, in the containers that Orbax would open it in.

    Orbax can write, but not open, a node that has both numbered and named children.
    """
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    if not children or not children[0][0]:
        return node
    if all(isinstance(key, SequenceKey | FlattenedIndexKey) for (key,), _ in children):
        return [_as_lists_and_dicts(child) for _, child in children]
    return {keystr(path, simple=True): _as_lists_and_dicts(child) for path, child in children}


def _check_names(flat: FlatTree) -> None:
    if flat.outline.paths == [()]:
        raise TypeError("Orbax saves a tree, and not a lone leaf. Put it in a dict.")
    for path, name in zip(flat.outline.paths, flat.outline.names, strict=True):
        if "#" in name and name != (own := keystr(path, simple=True, separator=".")):
            raise ValueError(f"Two leaves have the dotted path {own!r}. Rename one of them.")


def _needs_blocks(tensor: Any) -> bool:
    """Whether Orbax cannot write it as a JAX array, which is even and lies on every host."""
    if not isinstance(tensor, DistTensor) or not tensor.size:
        return False
    if not spec_of(tensor).geometry.is_plain:
        return True
    if jax.process_count() == 1:
        return False
    devices = jax_mesh(tensor.process_mesh).devices.flat
    return len({device.process_index for device in devices}) < jax.process_count()


def _plain_leaf(leaf: Any, tensor: Any) -> Any:
    """Return what Orbax takes for a leaf, which `rs.save` would store as `tensor`."""
    if isinstance(leaf, str):
        return str(leaf)
    if is_number(leaf):
        return hex(leaf) if is_large_integer(leaf) else leaf
    if isinstance(leaf, jax.Array) and not unreduced_axes(leaf.sharding):
        is_host_local = jax.process_count() > 1 and not isinstance(tensor, DistTensor)
        return np.asarray(tensor) if is_host_local else leaf
    return stored(tensor)[0] if isinstance(tensor, DistTensor) else np.asarray(tensor)
