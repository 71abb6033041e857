"""`save`: a tree of tensors to safetensors files."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from reshard.checkpoint.format.source import WHOLE
from reshard.checkpoint.host_checks import check_same_save
from reshard.checkpoint.hosts import Participants, all_hosts
from reshard.checkpoint.leaves import as_stored, flattened
from reshard.checkpoint.per_host import encoded_part, is_under, with_parts
from reshard.checkpoint.write.output import Output
from reshard.devices.arrays import is_traced, unreduced_axes
from reshard.devices.meshes import local_devices
from reshard.devices.programs import outside_set_mesh
from reshard.layout.dist_attr import replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.storage.host import HostArray, local_shards
from reshard.tensor.dist_tensor import DistTensor, spec_of, storage_of, stored
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import about


@outside_set_mesh
@jax.transfer_guard("allow")  # A guard is for transfers that happen unasked.
def save(
    tree: Any,
    path: str | os.PathLike[str],
    *,
    per_rank: bool = False,
    overwrite: bool = False,
    max_file_bytes: int | None = None,
    per_host: str | None = None,
) -> None:
    """Save a tree as safetensors, atomically. With several hosts, all must call it.

    Args:
        tree: Any pytree of DistTensors, arrays, numbers and strings, each named by its dotted path.
        path: A folder, or a name that ends in `.safetensors` for one file.
        per_rank: Write each process's blocks to a file of its own, instead of whole tensors.
        overwrite: Replace an earlier checkpoint. Other files in the folder are left alone.
        max_file_bytes: The most tensor data in one file, by default 2 GiB for a folder.
            A larger tensor gets a file of its own.
        per_host: The dotted path of a part of the tree that is each host's own, such as a data
            loader's state. All else must be the same on all hosts.
    """
    hosts = all_hosts()
    hosts.check_agree(lambda: [("the call", "save")])
    options = {"per_rank": per_rank, "overwrite": overwrite, "max_file_bytes": max_file_bytes}
    _, tensors = checked_tensors(tree, hosts, per_host, options)
    output = hosts.each(
        lambda: Output(path, _specs(tensors, per_rank), {}, per_rank, max_file_bytes)
    )

    def blocks_of(name: str, _: Sequence[int]) -> dict[int, HostArray]:
        tensor, spec = tensors[name], output.specs[name]
        if isinstance(tensor, DistTensor) and (per_rank or hosts.are_several):
            is_there = spec_of(tensor) == spec  # A move to the same layout would be a copy.
            shards = local_shards(
                *storage_of(tensor if is_there else tensor.reshard(spec.dist_attr))
            )
            return {p: np.asarray(shard).reshape(spec.block_shape) for p, shard in shards.items()}
        return dict.fromkeys(spec.process_mesh.process_ids, np.asarray(tensor))

    own = local_devices(ProcessMesh(range(jax.device_count())))
    output.write(blocks_of, "save", overwrite, hosts, own)


def checked_tensors(
    tree: Any, hosts: Participants, per_host: str | None, options: Mapping[str, Any]
) -> tuple[FlatTree, dict[str, Any]]:
    """Return a tree with every host's own part, and its tensors, once the hosts agree on them.

    Training waits for this, so hosts that agree exchange one message, and one more for own parts.
    """

    @functools.cache
    def prepare() -> tuple[FlatTree, dict[str, Any], str]:
        flat = flattened(tree)
        own = "" if per_host is None else encoded_part(flat, per_host)
        return flat, _tensors(flat), own

    def shared() -> dict[str, Any]:
        return {name: x for name, x in prepare()[1].items() if not is_under(name, per_host)}

    if hosts.are_several:
        check_same_save(hosts, shared, {"per_host": repr(per_host), **options})
    flat, tensors, own = prepare()
    if per_host is not None:
        flat = flattened(with_parts(tree, per_host, hosts.exchange(own)))
        tensors = _tensors(flat)
    return flat, tensors


def _tensors(flat: FlatTree) -> dict[str, Any]:
    """Return what is to be saved, each as a DistTensor or an array that this host has whole."""
    if flat.leaves and not flat.arrays:
        raise TypeError("The tree has only functions, so there is nothing to save. Give its state.")
    tensors = {}
    for name, leaf in zip(flat.names, flat.arrays, strict=True):
        # `stored` checks a tensor, and leaves it offloaded until its turn comes.
        held = stored(leaf)[0] if isinstance(leaf, DistTensor) else leaf
        if is_traced(held) or isinstance(held, TensorSpec | jax.ShapeDtypeStruct):
            raise TypeError(f"{name!r} has no value to save. Save real arrays, outside jax.jit.")
        array = as_stored(leaf)
        if isinstance(array, jax.Array) and (
            unreduced_axes(array.sharding)
            or not (array.is_fully_replicated and array.is_fully_addressable)
        ):
            array = DistTensor.from_jax(array)
        tensors[name] = array
    return tensors


def _specs(tensors: dict[str, Any], per_rank: bool) -> dict[str, TensorSpec]:
    """Return each tensor's spec. In per-rank files, every rank gets a copy of a plain array."""
    specs = {name: spec_of(x) for name, x in tensors.items() if isinstance(x, DistTensor)}
    ranks = {rank for spec in specs.values() for rank in spec.process_mesh.process_ids}
    if per_rank and not ranks:
        raise ValueError(
            "per_rank=True takes the ranks from the tree's DistTensors, but it has none. "
            "Lay it out first with reshard.reshard(tree, targets)."
        )
    everywhere = replicated(ProcessMesh(sorted(ranks), ["ranks"])) if per_rank else WHOLE
    return {
        name: specs.get(name) or about(name, TensorSpec, x.shape, x.dtype, everywhere)
        for name, x in tensors.items()
    }
