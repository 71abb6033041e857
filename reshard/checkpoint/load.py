"""`load`: safetensors files to tensors in any layout."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import jax

from reshard.checkpoint.format.stored import Checkpoint
from reshard.checkpoint.host_checks import check_same_load
from reshard.checkpoint.hosts import loading_hosts
from reshard.checkpoint.read.fill import read
from reshard.checkpoint.read.open_files import open_checkpoint
from reshard.checkpoint.read.overwrites import Watch, retried
from reshard.checkpoint.read.request import Request, checked_request
from reshard.layout.paths import local_path
from reshard.layout.rules import Rules


def load(
    path: str | os.PathLike[str],
    targets: Any = None,
    *,
    like: Any = None,
    source: Rules | None = None,
    dtype: Any = None,
    transform: Callable[[dict[str, jax.Array]], Any] | None = None,
    partial: bool = False,
    per_host: str | None = None,
) -> Any:
    """Return a checkpoint as a dict of DistTensors. Each host reads only its devices' blocks.

    If a save replaces the checkpoint meanwhile, the load starts again. With several hosts, all
    that have a device in the layouts must call it, and an error on one is raised on all.

    Args:
        path: A `.safetensors` file, a Hugging Face index, or a folder with either or with
            per-rank files.
        targets: `Rules`, one layout for all, or a dict of layouts for just the tensors it names.
            A JAX sharding in place of a layout gives a `jax.Array`.
        like: Return this tree instead, with each leaf read from the tensor of its dotted path.
            A leaf comes back as the kind of thing it is and in its layout, unless `targets`,
            which is then as for `reshard`, gives another.
        source: How per-rank files are cut, if another tool wrote them.
        dtype: Cast every array of floats to this type, after `transform` if there is one.
        transform: JAX code that takes the tensors as a dict by name, and returns the tree to load.
            `targets`, which is then as for `reshard`, or `like` describes that tree. It runs block
            by block, and only what the blocks depend on is read.
        partial: Skip tensors that `like` lacks, also under a top-level name that it has.
        per_host: The part of `like` that was saved with `per_host`. Each host gets its own back.
    """
    if targets is None and like is None:
        raise TypeError(
            "load needs to know the layouts. Give targets, such as Rules, or like=tree."
        )
    hosts = loading_hosts(targets, like)
    hosts.check_agree(lambda: [("the call", "load"), ("per_host", repr(per_host))])

    def prepare() -> tuple[Watch, Checkpoint, Request]:
        watch, opened = Watch(local_path(path)), open_checkpoint(path, source)
        options = dtype, transform, partial, per_host
        return watch, opened, checked_request(opened.tensors, targets, like, *options)

    def attempt() -> Any:
        watch, opened, request = hosts.each(prepare)
        if hosts.are_several:
            # A host that opened an earlier save than the others finds it replaced by now.
            hosts.each(watch.check)
            check_same_load(hosts, watch.path, opened, request)
        return hosts.each(read, request)

    with jax.transfer_guard("allow"), jax.disable_jit(False):
        return retried(attempt, path)
