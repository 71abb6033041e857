"""From a path to a checked `Checkpoint`. Only headers are read."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from reshard.checkpoint.format import dcp, folders, foreign, indexes, ranks, stages
from reshard.checkpoint.format.headers import SUFFIX, Header, HeaderEntry, read_header
from reshard.checkpoint.format.indexes import RANK_INDEX, SHARD_INDEX, SINGLE, read_index
from reshard.checkpoint.format.source import WHOLE
from reshard.checkpoint.format.stored import Checkpoint, StoredTensor
from reshard.checkpoint.read.overwrites import Watch
from reshard.layout.paths import local_path
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec

_SHARD = re.compile(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.")
_ONLY_SHARD = re.compile(r"-0*1-of-0*1(?=\.)")


def open_checkpoint(
    path: str | os.PathLike[str], source: Rules | None = None, renumber: Sequence[str] = ()
) -> Checkpoint:
    """Open a file, an index or a folder.

    `source` describes per-rank files of another tool, and `renumber` names the lists of layers
    that each of their pipeline stages counts from 0.

    If a save replaces the checkpoint meanwhile, or before a tensor is read, that raises
    `ChangedError`.
    """
    if source is not None and not isinstance(source, Rules):
        raise TypeError(f"source must be Rules that say how the files are cut, got {source!r}.")
    watch = Watch(local_path(path))
    try:
        checkpoint = _open(watch.path, source, renumber)
    except Exception:
        watch.check()  # Files that are being replaced can look missing or damaged.
        raise
    watch.check()  # They can also look like one checkpoint, although they are from two saves.
    return checkpoint


def _open(path: Path, source: Rules | None = None, renumber: Sequence[str] = ()) -> Checkpoint:
    if not path.exists():
        if path.is_symlink():
            raise FileNotFoundError(f"{path} is a link to a missing file. Download it again.")
        raise FileNotFoundError(f"{path} does not exist. Give a checkpoint's file or folder.")
    if path.is_dir():
        return _open_folder(path) if source is None else _open_described(path, source, renumber)
    if source is not None:
        raise ValueError(f"A source layout describes a folder of rank files, but {path} is a file.")
    if path.suffix == ".json":
        return _open_index(path)
    header = read_header(path)
    if ranks.VERSION in header.metadata:
        raise _one_rank_error(path)
    return _ordinary([header], header.entries, path.name if indexes.is_usual(path.name) else SINGLE)


def _open_folder(folder: Path) -> Checkpoint:
    heads, files = folders.current_heads(folder), folders.loose_files(folder)
    # vLLM copies a model's other files beside its own, the index of the original among them.
    if heads and (any(map(_has_files, heads)) or not any(map(foreign.is_part, files))):
        return _open_head(heads)
    listings = [] if heads else sorted(folder.glob(indexes.ANY_INDEX))
    if not listings:
        if not files:
            raise foreign.nothing_in(folder)
        if opened := _open_without_index(files):
            return opened
    names = {indexes.file_name(index.name) for index in listings}
    names |= {file.name for file in files if not listings or indexes.is_base(file.name, names)}
    mains = [n for n in names if not any(indexes.is_base(other, [n]) for other in names)]
    if len(mains) == 1 and (
        found := [h for h in folders.heads(folder, mains[0]) if h not in heads]
    ):
        return _open_head(found)
    raise ValueError(
        f"{folder} holds {foreign.listed(listings or files)}, but no {SINGLE} or index. Name the "
        "file to open. If they are per-rank files of another tool, say how they are cut: "
        "source=Rules, or --source-rules and --source-mesh."
    )


def _open_head(heads: Sequence[Path]) -> Checkpoint:
    """Open the one of a folder's heads that stands for a checkpoint of its own."""
    if len(heads) > 1:
        listings = [head for head in heads if head.suffix != SUFFIX and _has_files(head)]
        listed = {file for index in listings for file in folders.listed_by(index)}
        heads = [h for h in heads if h.suffix == SUFFIX and h not in listed] + listings or heads[:1]
    if len(heads) > 1:
        raise ValueError(
            f"{heads[0].parent} holds two checkpoints: {heads[0].name} and {heads[1].name}. Give "
            "the path of the one to open, or remove the other."
        )
    opened, is_file = _open(heads[0]), heads[0].suffix == SUFFIX
    return opened._replace(file_name=_ONLY_SHARD.sub("", heads[0].name)) if is_file else opened


def _has_files(head: Path) -> bool:
    return not head.exists() or any(map(os.path.lexists, folders.listed_by(head)))


def _open_without_index(files: Sequence[Path]) -> Checkpoint | None:
    """Open files that say themselves how they belong together, if these are such."""
    shards = [file for file in files if dcp.is_named_as_shard(file)]
    parts = foreign.in_parts([*filter(foreign.is_part, files)])
    if len(parts) == 1 and next(iter(parts)).stem.endswith("rank-0"):
        headers = list(map(read_header, *parts.values()))
        return _ordinary(headers, foreign.joined(headers).entries)
    headers = list(map(read_header, shards or files))
    if shards and any(map(dcp.records_offsets, headers)):
        return _checkpoint(dcp.recorded_tensors(headers), headers)
    if shard := next((file for file in files if _SHARD.search(file.name)), None):
        raise FileNotFoundError(
            f"{shard} is one shard of several, but their index ({SHARD_INDEX}) is missing. "
            "Copy it there. For per-rank files of another tool, give the source layout."
        )
    return _recorded(headers) if any(ranks.VERSION in h.metadata for h in headers) else None


def _open_index(path: Path) -> Checkpoint:
    index, headers = read_index(path), {}
    for name in index.files:
        file = path.parent / name
        if not file.is_file():
            raise FileNotFoundError(
                f"The {'rank' if index.weight_map is None else 'shard'} file {file} is missing, "
                f"though {path.name} lists it. Copy or download it again."
            )
        headers[name] = read_header(file)
    if index.weight_map is None:
        return _recorded(list(headers.values()))
    ranks.check_one_save(list(headers.values()))
    entries = {}
    for tensor, name in index.weight_map.items():
        if tensor not in headers[name].entries:
            raise ValueError(
                f"{path} puts {tensor!r} in {name}, which does not hold it. "
                "Copy the index and all shards of one save again."
            )
        entries[tensor] = headers[name].entries[tensor]
    for header in headers.values():
        for tensor in header.entries.keys() - index.weight_map.keys():
            first = entries.setdefault(tensor, header.entries[tensor])
            if not _are_equal(first, header.entries[tensor]):
                raise ValueError(
                    f"{path} does not list {tensor!r}, which differs between {first.path.name} and "
                    f"{header.path.name}. Add it to the weight_map, with the right file."
                )
    return _ordinary(list(headers.values()), entries, indexes.file_name(path.name))


def _are_equal(one: HeaderEntry, other: HeaderEntry) -> bool:
    if (one.shape, one.code) != (other.shape, other.code):
        return False
    if one is other or not one.nbytes:
        return True
    return np.array_equal(one.mapped_bytes(0, one.nbytes), other.mapped_bytes(0, one.nbytes))


def _open_described(folder: Path, source: Rules, renumber: Sequence[str]) -> Checkpoint:
    shards = filter(dcp.is_named_as_shard, folders.loose_files(folder))
    is_recorded = folder / RANK_INDEX in folders.current_heads(folder) or folders.loose_rank_files(
        folder
    )
    if is_recorded or any(dcp.records_offsets(read_header(file)) for file in shards):
        return _open_folder(folder)
    parts = foreign.headers_by_rank(folder, source.process_mesh)
    headers = [header for own in parts.values() for header in own]
    if any(ranks.VERSION in header.metadata for header in headers):
        return _recorded(headers)
    by_rank = {rank: foreign.joined(own) for rank, own in parts.items()}
    if renumber:
        by_rank = stages.renumbered(by_rank, source.process_mesh, renumber)
    return _checkpoint(ranks.described_tensors(by_rank, source), headers, is_per_rank=True)


def _ordinary(
    headers: Sequence[Header], entries: Mapping[str, HeaderEntry], file_name: str = SINGLE
) -> Checkpoint:
    for header in filter(dcp.holds_blocks, headers):
        raise _one_rank_error(header.path)
    tensors = {
        name: StoredTensor(name, TensorSpec(entry.shape, entry.dtype, WHOLE), {0: entry})
        for name, entry in sorted(entries.items())
    }
    return _checkpoint(tensors, headers, file_name=file_name)


def _recorded(headers: Sequence[Header]) -> Checkpoint:
    return _checkpoint(ranks.recorded_tensors(headers), headers, True, ranks.file_name(headers[0]))


def _checkpoint(
    tensors: dict[str, StoredTensor],
    headers: Sequence[Header],
    is_per_rank: bool = False,
    file_name: str = SINGLE,
) -> Checkpoint:
    """Add the metadata on which the files agree, without what describes just these files."""
    own = ranks.PREFIX, dcp.PREFIX
    merged = {k: v for h in headers for k, v in h.metadata.items() if not k.startswith(own)}
    agreed = {k: v for k, v in merged.items() if all(h.metadata.get(k, v) == v for h in headers)}
    return Checkpoint(tensors, agreed, [header.path for header in headers], is_per_rank, file_name)


def _one_rank_error(file: Path) -> ValueError:
    return ValueError(f"{file} holds the blocks of one rank. Give the folder of all ranks.")
