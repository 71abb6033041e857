"""Replacing a checkpoint in one step.

New files are written to a hidden folder and moved in under names that nothing else has. They
count for nothing until the head that lists them is renamed into place, or, where an old head
takes precedence over it, until that one is removed. A journal lets the next save clear away
whatever a killed one left.

Some mounted buckets cannot rename a file. There, new files are written under their final names,
the index last, and nothing is ever replaced.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from reshard.checkpoint import folders
from reshard.checkpoint.files import SUFFIX
from reshard.checkpoint.folders import Journal, mark_of
from reshard.checkpoint.indexes import RANK_INDEX, SINGLE
from reshard.checkpoint.new_files import NewFile, sync
from reshard.layout.paths import local_path

_LOCK = "lock"
_SIDE_SUFFIX = ".side"
"""Keeps a staged side file, such as `config.json`, apart from the save's own files."""


class Destination:
    """A folder, or one `.safetensors` file, that a checkpoint is saved to."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.is_file = self.path.suffix == SUFFIX and not self.path.is_dir()
        self.single = self.path if self.is_file else self.path / SINGLE
        self.folder = self.single.parent
        self.staging = folders.staging_folder(self.single)
        self.can_rename = True
        """Whether the file system can rename a file. `saving` finds out."""

    def first_place(self, name: str, is_side_file: bool = False) -> Path:
        """Return where to write the file that is to have this name."""
        if not self.can_rename:
            return self.folder / name
        return self.staging / (name + _SIDE_SUFFIX if is_side_file else name)

    def check(self, overwrite: bool) -> None:
        """Refuse a place that cannot take a checkpoint, without writing anything."""
        if self.path.name.endswith(".index.json") or self.path.name == RANK_INDEX:
            raise ValueError(f"Cannot save to the index {self.path}. Give its folder.")
        nearest = next(filter(os.path.lexists, (self.folder, *self.folder.parents)))
        if not nearest.exists():
            raise FileNotFoundError(
                f"Cannot save to {self.path}: {nearest} is a link to a missing folder. "
                "Create or mount that first."
            )
        if not nearest.is_dir():
            raise NotADirectoryError(
                f"Cannot save to {self.path}: {nearest} is a file. "
                f"Give a folder, or a name that ends in {SUFFIX}."
            )
        if not overwrite and self._earlier_files():
            place = self.path if os.path.lexists(self.path) else self.folder
            raise FileExistsError(
                f"There is already a checkpoint at {place}. Choose another path, or replace "
                "it with overwrite=True (--overwrite on the command line)."
            )

    @contextlib.contextmanager
    def saving(self, overwrite: bool, names: Sequence[str]) -> Iterator[None]:
        """Hold the staging folder for a save of these files. On the way out, it is removed."""
        self.check(overwrite)
        created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        self.staging.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as lock:
            lock.enter_context(self._locked())
            try:
                self.check(overwrite)  # Another save may have committed before we had the lock.
                self._remove_leftovers()
                for stale in self.staging.iterdir():
                    if stale.name != _LOCK:
                        stale.unlink()
                self.can_rename = _can_rename(self.staging)
                if not self.can_rename:
                    self._check_nothing_is_replaced(names)
                yield
            finally:
                self._remove_leftovers()
                if not self.can_rename:
                    lock.close()  # Such a file system cannot delete a file that is open either.
                shutil.rmtree(self.staging, ignore_errors=True)
                with contextlib.suppress(OSError):
                    for folder in created:
                        folder.rmdir()

    def commit(
        self, files: Sequence[str], head: str, index: Callable[[Mapping[str, str]], str] | None
    ) -> None:
        """Make the staged files the checkpoint.

        Args:
            files: The staged files that the head lists.
            head: The name of the index, or of a staged file that is the whole checkpoint.
            index: Gives the text of the index, from the name under which each file is kept.
        """
        plain = {name: name for name in files}
        if not self.can_rename:
            if index:
                _write(self.folder / head, index(plain))
            return
        kept, tag = plain, secrets.token_hex(4)
        if any(os.path.lexists(self.folder / name) for name in files):
            kept = {name: f"{name.removesuffix(SUFFIX)}.{tag}{SUFFIX}" for name in files}
        if index:
            _write(self.staging / head, index(kept))
        old = [] if self.is_file else self._earlier_files()
        if not self.is_file:
            moves = {(head, head), *plain.items(), *kept.items()}
            new = [mark_of(self.staging / name, final) for name, final in moves]
            _write(Journal.path(self.folder), json.dumps(Journal(new, list(map(mark_of, old)))))

        for name in files:
            os.replace(self.staging / name, self.folder / kept[name])
        self._install(head)
        # From the last to the first, so that no head comes to light that was not the checkpoint.
        for other in reversed(folders.heads(self.folder)):
            if other.name != head and other in old:
                other.unlink()
        for side_file in list(self.staging.glob(f"*{_SIDE_SUFFIX}")):
            os.replace(side_file, self.folder / side_file.stem)
        _sync(self.folder)
        self._remove_leftovers()

        if index and kept != plain:
            # The checkpoint is complete as it is, so the plain names are taken only if they can be.
            with contextlib.suppress(OSError):
                for name in files:
                    os.link(self.folder / kept[name], self.folder / name)
                _write(self.staging / head, index(plain))
                self._install(head)

    def _check_nothing_is_replaced(self, names: Sequence[str]) -> None:
        paths = (self.folder / name for name in names)
        if taken := [*self._earlier_files(), *filter(os.path.lexists, paths)]:
            raise FileExistsError(
                f"{taken[0]} exists, and its file system cannot rename files, so a failed save "
                "would lose it. Choose another path, or delete the old files first."
            )

    def _install(self, head: str) -> None:
        _sync(self.folder)
        os.replace(self.staging / head, self.folder / head)
        _sync(self.folder)

    def _earlier_files(self) -> list[Path]:
        # A file named `SINGLE` would hide whatever checkpoint its folder has.
        if self.single.name != SINGLE or not self.folder.is_dir():
            return [self.single] if os.path.lexists(self.single) else []
        found = []
        for head in folders.heads(self.folder):
            try:
                found += folders.files_under(head)
            except (ValueError, FileNotFoundError):
                found.append(head)
        return list(filter(os.path.lexists, found)) or folders.loose_rank_files(self.folder)

    def _remove_leftovers(self) -> None:
        """Delete the journal's files, old or new, that are not part of the checkpoint now."""
        if self.single.name != SINGLE:
            return
        journal, heads = Journal.read(self.folder), folders.heads(self.folder)
        try:
            live = folders.files_under(heads[0]) if heads else []
        except (ValueError, OSError):
            return  # With the index unreadable, any of them may be in use.
        for path in folders.marked_files(self.folder, journal.new + (journal.old if heads else [])):
            if path not in live:
                path.unlink()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.staging / _LOCK).open("w") as file:
            if sys.platform != "win32":
                import fcntl

                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise BlockingIOError(
                        f"Another save to {self.path} is running. Wait for it, or choose another "
                        "path. Processes that save together need jax.distributed.initialize."
                    ) from None
                except OSError:
                    pass  # Some shared file systems have no locks.
            yield


def _can_rename(staging: Path) -> bool:
    (staging / "trial").touch()
    try:
        os.rename(staging / "trial", staging / "renamed")
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            raise
        return False
    return True


def _sync(folder: Path) -> None:
    """Wait until the names in a folder would survive a power cut."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def _write(path: Path, text: str) -> None:
    with NewFile(path) as file:
        file.append(text.encode())
