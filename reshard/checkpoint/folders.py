"""Which files of a folder are its checkpoint, also after a save was interrupted."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from reshard.checkpoint.files import SUFFIX, read_header, stamp_of
from reshard.checkpoint.indexes import HEADS, SINGLE, read_index
from reshard.checkpoint.ranks import VERSION

Mark: TypeAlias = tuple[str, int, int, int]
"""A file's name and stamp."""


def mark_of(path: Path, name: str | None = None) -> Mark:
    """Return the mark that a file has, or will have once it is renamed to `name`."""
    return name or path.name, *stamp_of(path.lstat())


def staging_folder(file: Path) -> Path:
    """Return where a save to `file` writes first. A save to a folder counts as one to `SINGLE`."""
    return file.with_name(f".{file.name}.saving")


class Journal(NamedTuple):
    """The files that a save adds to a folder and those it replaces, noted before it moves any."""

    new: list[Mark]
    old: list[Mark]

    @staticmethod
    def path(folder: Path) -> Path:
        return staging_folder(folder / SINGLE) / "journal.json"

    @classmethod
    def read(cls, folder: Path) -> Journal:
        try:
            return cls(*(list(map(tuple, m)) for m in json.loads(cls.path(folder).read_bytes())))
        except (FileNotFoundError, ValueError):
            # A save moves nothing until its journal is complete.
            return cls([], [])


def marked_files(folder: Path, marks: Iterable[Mark]) -> list[Path]:
    """Return the files of a folder that are still the very ones that were marked."""
    wanted = set(marks)
    names = {mark[0] for mark in wanted}
    return [path for path in folder.iterdir() if path.name in names and mark_of(path) in wanted]


def heads(folder: Path) -> list[Path]:
    """Return the files that stand for a checkpoint here, the one that counts first."""
    return [path for name in HEADS if (path := folder / name).is_symlink() or path.exists()]


def files_under(head: Path) -> list[Path]:
    """Return a head, and the safetensors files beside it that it lists."""
    names = [] if head.name == SINGLE else read_index(head).files
    return [head, *(head.with_name(n) for n in names if n.endswith(SUFFIX) and Path(n).name == n)]


def loose_files(folder: Path) -> list[Path]:
    """Return the safetensors files of a folder, but for those of a save that never committed."""
    # Listed before the journal is read, as a save writes its journal before it moves a file in.
    files = {path for path in folder.glob(f"[!.]*{SUFFIX}") if not path.is_dir()}
    return sorted(files - set(marked_files(folder, Journal.read(folder).new)))


def loose_rank_files(folder: Path) -> list[Path]:
    """Return our per-rank files in a folder that they were copied to without their index."""
    found = []
    for path in loose_files(folder):
        with contextlib.suppress(ValueError, FileNotFoundError):
            if path.name.startswith("rank-") and VERSION in read_header(path).metadata:
                found.append(path)
    return found
