"""Which files of a folder are its checkpoint, also after a save was interrupted."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from reshard.checkpoint.format.headers import SUFFIX, read_header, stamp_of
from reshard.checkpoint.format.indexes import RANK_INDEX, SINGLE, index_name, read_index
from reshard.checkpoint.format.ranks import VERSION

Mark: TypeAlias = tuple[str, int, int, int]
"""A file's name and stamp."""
JOURNAL = "journal.json"


def mark_of(path: Path, name: str | None = None) -> Mark:
    """Return the mark that a file has, or will have once it is renamed to `name`."""
    return name or path.name, *stamp_of(path.lstat())


def saving_folder(file: Path) -> Path:
    """Return the folder of the lock, journals and staging folders of saves to `file`.

    A save to a folder counts as one to `SINGLE`.
    """
    return file.with_name(f".{file.name}.saving")


class Journal(NamedTuple):
    """The files that a save adds to a folder and those it replaces, noted before it moves any."""

    new: list[Mark]
    old: list[Mark]
    file_name: str = SINGLE

    @staticmethod
    def paths(folder: Path) -> list[Path]:
        try:
            files = saving_folder(folder / SINGLE).iterdir()
            return sorted(file for file in files if file.name.endswith(JOURNAL))
        except FileNotFoundError:
            return []

    @classmethod
    def read(cls, path: Path) -> Journal:
        try:
            new, old, *name = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            # A save moves nothing until its journal is complete.
            return cls([], [])
        return cls(list(map(tuple, new)), list(map(tuple, old)), *name)


def marked_files(folder: Path, marks: Iterable[Mark]) -> list[Path]:
    """Return the files of a folder that are still the very ones that were marked."""
    wanted = set(marks)
    names = {mark[0] for mark in wanted}
    return [path for path in folder.iterdir() if path.name in names and mark_of(path) in wanted]


def heads(folder: Path, file_name: str = SINGLE) -> list[Path]:
    """Return the files here that can stand for a checkpoint: that one, its index, or the ranks'."""
    paths = (folder / name for name in (file_name, index_name(file_name), RANK_INDEX))
    return [path for path in paths if path.is_symlink() or path.exists()]


def current_heads(folder: Path, file_name: str = SINGLE) -> list[Path]:
    """As `heads`, but without those that a save has replaced and not yet removed."""
    for journal in map(Journal.read, Journal.paths(folder)):
        if new := [h for h in heads(folder, journal.file_name) if mark_of(h) in journal.new]:
            return new
    return heads(folder, file_name)


def listed_by(head: Path) -> list[Path]:
    """Return the files that hold the tensors of a head."""
    return [head] if head.suffix == SUFFIX else [head.parent / n for n in read_index(head).files]


def files_under(head: Path) -> list[Path]:
    """Return a head, and the safetensors files beside it that it lists."""
    beside = (f for f in listed_by(head) if f.suffix == SUFFIX and f.parent == head.parent)
    return list(dict.fromkeys([head, *beside]))


def files_under_all(found: Iterable[Path]) -> list[Path]:
    """Return what exists of these heads and of their files. A damaged index lists none."""
    files = []
    for head in found:
        try:
            files += files_under(head)
        except (ValueError, FileNotFoundError):
            files.append(head)
    return list(filter(os.path.lexists, dict.fromkeys(files)))


def journal_files(folder: Path) -> list[Path]:
    """Return the files that unfinished saves have moved into a folder, or were to replace."""
    journals = map(Journal.read, Journal.paths(folder))
    return marked_files(folder, (mark for j in journals for mark in j.new + j.old))


def loose_files(folder: Path) -> list[Path]:
    """Return the safetensors files of a folder, but for those of a save that never committed."""
    # Listed before the journals are read, as a save writes its journal before it moves a file in.
    files = {path for path in folder.glob(f"[!.]*{SUFFIX}") if not path.is_dir()}
    new = (mark for path in Journal.paths(folder) for mark in Journal.read(path).new)
    return sorted(files - set(marked_files(folder, new)))


def loose_rank_files(folder: Path) -> list[Path]:
    """Return our per-rank files in a folder that they were copied to without their index."""
    found = []
    for path in loose_files(folder):
        with contextlib.suppress(ValueError, FileNotFoundError):
            if path.name.startswith("rank-") and VERSION in read_header(path).metadata:
                found.append(path)
    return found
