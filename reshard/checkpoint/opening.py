"""From a path to a checked `Checkpoint`. Only headers are read."""

from __future__ import annotations

import collections
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from reshard.checkpoint import folders, pipeline, ranks
from reshard.checkpoint.files import (
    PICKLE_SUFFIXES,
    SUFFIX,
    Entry,
    Header,
    pickle_error,
    read_header,
)
from reshard.checkpoint.indexes import RANK_INDEX, SHARD_INDEX, SINGLE, read_index
from reshard.checkpoint.overwrites import Watch
from reshard.checkpoint.stored import WHOLE, Checkpoint, StoredTensor
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.paths import local_path
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.units import counted

_NUMBER = re.compile(r"[0-9]+")
_SHARD = re.compile(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.")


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
        raise ValueError(f"{path} holds the blocks of one rank. Give the folder of all ranks.")
    return _ordinary([header], header.entries)


def _open_folder(folder: Path) -> Checkpoint:
    if heads := folders.heads(folder):
        return _open(heads[0])
    indexes, files = sorted(folder.glob(f"[!.]*{SUFFIX}.index.json")), folders.loose_files(folder)
    if len(indexes) == 1:
        return _open(indexes[0])
    if not indexes and not files:
        raise _nothing_in(folder)
    if not indexes:
        if shard := next((file for file in files if _SHARD.search(file.name)), None):
            raise FileNotFoundError(
                f"{shard} is one shard of several, but their index ({SHARD_INDEX}) is missing. "
                "Copy it there. For per-rank files of another tool, give the source layout."
            )
        headers = list(map(read_header, files))
        if any(ranks.VERSION in header.metadata for header in headers):
            return _recorded(headers)
        if len(headers) == 1:
            return _ordinary(headers, headers[0].entries)
    raise ValueError(
        f"{folder} holds {_listed(indexes or files)}, but no {SINGLE} or index. Name the file to "
        "open. If they are per-rank files of another tool, say how they are cut: source=Rules, "
        "or --source-rules and --source-mesh."
    )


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
    for tensor, name in sorted(index.weight_map.items()):
        if tensor not in headers[name].entries:
            raise ValueError(
                f"{path} puts {tensor!r} in {name}, which does not hold it. "
                "Copy the index and all shards of one save again."
            )
        entries[tensor] = headers[name].entries[tensor]
    if unlisted := sorted(
        {t for header in headers.values() for t in header.entries} - set(entries)
    ):
        warnings.warn(
            f"{path} leaves out {len(unlisted)} of the tensors in its files, such as "
            f"{unlisted[0]!r}. They are skipped; add them to its weight_map to keep them.",
            stacklevel=2,
        )
    return _ordinary(list(headers.values()), entries)


def _open_described(folder: Path, source: Rules, renumber: Sequence[str]) -> Checkpoint:
    if folder / RANK_INDEX in folders.heads(folder)[:1] or folders.loose_rank_files(folder):
        return _open_folder(folder)
    mesh = source.process_mesh
    files = pipeline.files_by_rank(folder, _numbered_files(folder, mesh), mesh)
    by_rank = {rank: read_header(file) for rank, file in files.items()}
    headers = list(by_rank.values())
    if any(ranks.VERSION in header.metadata for header in headers):
        return _recorded(headers)
    if renumber:
        by_rank = pipeline.renumbered(by_rank, mesh, renumber)
    return Checkpoint(
        ranks.described_tensors(by_rank, source), _metadata(headers), len(files), True
    )


def _numbered_files(folder: Path, mesh: ProcessMesh) -> list[Path]:
    """Return one file for each rank, in the order of the numbers in their names or folders."""
    series: dict[str, dict[tuple[int, ...], Path]] = collections.defaultdict(dict)
    for file in folders.loose_files(folder) or folder.glob(f"[!.]*/[!.]*{SUFFIX}"):
        name = str(file.relative_to(folder))
        series[_NUMBER.sub("#", name)][tuple(map(int, _NUMBER.findall(name)))] = file
    if not series:
        raise _nothing_in(folder)
    numbered = [files for files in series.values() if len(files) > 1] or list(series.values())
    if len(numbered) > 1:
        raise ValueError(
            f"Cannot tell which files of {folder} are the ranks: there are "
            f"{_listed([min(files.values()) for files in numbered])}. Keep one set there, with "
            "names that differ only in the rank's number."
        )
    keys = sorted(numbered[0])
    files = [numbered[0][key] for key in keys]
    counters = [sorted(set(column)) for column in zip(*keys, strict=True) if len(set(column)) > 1]
    gaps = [c for c in counters if c[0] > 1 or c[-1] - c[0] >= len(c)]
    if len(files) != mesh.size or (gaps and gaps != [sorted(mesh.process_ids)]):
        raise ValueError(
            f"The source mesh {describe_mesh(mesh)} needs {counted(mesh.size, 'file')} numbered in "
            f"a row, but {folder} holds {len(files)}: "
            f"{_listed([f.relative_to(folder) for f in files])}. "
            "Add the missing rank's file, or give the mesh that they were saved on."
        )
    return files


def _ordinary(headers: Sequence[Header], entries: dict[str, Entry]) -> Checkpoint:
    tensors = {
        name: StoredTensor(name, TensorSpec(entry.shape, entry.dtype, WHOLE), {0: entry})
        for name, entry in entries.items()
    }
    return Checkpoint(tensors, _metadata(headers), len(headers), is_per_rank=False)


def _recorded(headers: Sequence[Header]) -> Checkpoint:
    return Checkpoint(ranks.recorded_tensors(headers), _metadata(headers), len(headers), True)


def _metadata(headers: Sequence[Header]) -> dict[str, str]:
    """Return the metadata on which the files agree, without our own."""
    merged = {
        k: v for h in headers for k, v in h.metadata.items() if not k.startswith(ranks.PREFIX)
    }
    return {k: v for k, v in merged.items() if all(h.metadata.get(k, v) == v for h in headers)}


def _nothing_in(folder: Path) -> Exception:
    below = list(folder.glob("*/*"))
    nearby = [*folder.iterdir(), *([] if any(p.suffix == SUFFIX for p in below) else below)]
    if pickles := [p for p in nearby if p.suffix in PICKLE_SUFFIXES and not p.is_dir()]:
        return pickle_error(min(pickles))
    return FileNotFoundError(
        f"{folder} holds no checkpoint. Give a folder with {SUFFIX} files directly in it."
    )


def _listed(paths: Sequence[Path]) -> str:
    names = [path.name if path.is_absolute() else str(path) for path in paths]
    return ", ".join(names if len(names) <= 8 else [*names[:7], "...", names[-1]])
