"""Replacing a checkpoint in one step.

New files are written to a hidden staging folder and moved in under names that nothing else has.
They count for nothing until the head that lists them is renamed into place. A journal tells that
head from an old one of another name, and lets the next save clear away whatever a killed one left.

Each save has its own staging folder, and deletes those of all others before it touches anything
else. So where a lock keeps nobody out, an earlier save that still runs has nothing left to commit.

Some mounted buckets cannot rename a file. There, new files are written under their final names,
the index last, and nothing is ever replaced.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from reshard.checkpoint.format import folders
from reshard.checkpoint.format.folders import JOURNAL, Journal, mark_of
from reshard.checkpoint.format.headers import SUFFIX
from reshard.checkpoint.format.indexes import RANK_INDEX, SHARD_INDEX, SINGLE
from reshard.checkpoint.write.new_files import NewFile, mode_of, set_mode, sync
from reshard.checkpoint.write.side_files import SideFile
from reshard.layout.paths import local_path

_LOCK = "lock"


class Destination:
    """A folder, or one `.safetensors` file, that a checkpoint is saved to.

    Args:
        file_name: What the checkpoint is called in a folder, if it is one file.
    """

    def __init__(self, path: str | os.PathLike[str], file_name: str = SINGLE) -> None:
        self.path = local_path(path)
        self.is_file = self.path.suffix == SUFFIX and not self.path.is_dir()
        self.single = self.path if self.is_file else self.path / file_name
        self.folder = self.single.parent
        self.save_id = secrets.token_hex(16)
        """Hosts that save together set it to that of the first."""
        self.can_rename = True
        """Whether the file system can rename a file. `saving` finds out."""
        self._saves = folders.saving_folder(self.path if self.is_file else self.path / SINGLE)
        self._journal = Journal([], [])

    @property
    def staging(self) -> Path:
        return self._saves / self.save_id

    @property
    def _journal_file(self) -> Path:
        return self._saves / f"{self.save_id}.{JOURNAL}"

    def first_place(self, name: str, is_side_file: bool = False) -> Path:
        """Return where to write the file that is to have this name."""
        if not self.can_rename:
            return self.folder / name
        # Side files may lie in subfolders, and have any names, those of a save's own files too.
        return self.staging / (
            hashlib.sha256(os.fsencode(name)).hexdigest() if is_side_file else name
        )

    def mode_for(self, most: int | None, name: str | None = None) -> int | None:
        """Return the permissions for the checkpoint, or else for the side file of that name.

        They are those of what it replaces, and no more than `most`. None leaves them to the umask.
        """
        old = self._earlier_files() if name is None else [self.folder / name]
        if not (old := [path for path in old if path.exists()]):
            return most
        return mode_of(old) if most is None else mode_of(old) & (most | 0o700)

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
        if self.is_file and self.single.name == SINGLE and not os.path.lexists(self.single):
            for other in folders.heads(self.folder)[:1] or self._loose_rank_files()[:1]:
                raise FileExistsError(
                    f"There is already a checkpoint at {self.folder}, with {other.name}, and a "
                    "folder holds one. Choose another path, or replace it by giving the folder and "
                    "overwrite=True (--overwrite on the command line)."
                )
        for name in () if self.is_file or self.single.name == SINGLE else (SINGLE, SHARD_INDEX):
            if os.path.lexists(self.folder / name):
                raise FileExistsError(
                    f"{self.folder} holds {name}, which would be opened in place of "
                    f"{self.single.name}. Choose another folder, or give the path of the file."
                )
        if not overwrite and self._earlier_files():
            place = self.path if os.path.lexists(self.path) else self.folder
            raise FileExistsError(
                f"There is already a checkpoint at {place}. Choose another path, or replace "
                "it with overwrite=True (--overwrite on the command line)."
            )

    @contextlib.contextmanager
    def saving(
        self, overwrite: bool, names: Sequence[str], side_files: Sequence[SideFile]
    ) -> Iterator[None]:
        """Hold a staging folder for a save of these files. On the way out, it is removed."""
        self.check(overwrite)
        created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        for folder in side_files:
            if folder.name == ".":
                _make_folder(self.folder, folder.mode)
        self._saves.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as lock:
            lock.enter_context(self._locked())
            try:
                self.staging.mkdir()
                self._end_other_saves()
                self.check(overwrite)  # Another save may have committed in the meantime.
                self.can_rename = _can_rename(self.staging)
                if not self.can_rename:
                    self._check_nothing_is_replaced(
                        [*names, *(file.name for file in side_files if not file.is_folder)]
                    )
                yield
            except FileNotFoundError as error:
                if self.staging.exists() and self.save_id not in str(error.filename):
                    raise
                raise BlockingIOError(
                    f"Another save to {self.path} began while this one ran, and has ended it. Give "
                    "each its own path. Processes that save together need "
                    "jax.distributed.initialize."
                ) from None
            finally:
                self._remove_leftovers(self._journal)
                if not self.can_rename:
                    lock.close()  # Such a file system cannot delete a file that is open either.
                shutil.rmtree(self.staging, ignore_errors=True)
                with contextlib.suppress(OSError):
                    self._journal_file.unlink(missing_ok=True)
                    (self._saves / _LOCK).unlink(missing_ok=True)
                    for path in (self._saves, *created):
                        path.rmdir()

    def commit(
        self,
        files: Sequence[str],
        head: str,
        index: Callable[[Mapping[str, str]], str] | None,
        side_files: Sequence[SideFile],
        mode: int | None,
    ) -> None:
        """Make the staged files the checkpoint.

        Args:
            files: The staged files that the head lists.
            head: The name of the index, or of a staged file that is the whole checkpoint.
            index: Gives the text of the index, from the name under which each file is kept.
            side_files: What else is staged, or is a folder to make.
            mode: The permissions of the index.
        """
        plain = {name: name for name in files}
        if not self.can_rename:
            if index:
                _write(self.folder / head, index(plain), mode)
            return
        kept, tag = plain, secrets.token_hex(4)
        if any(os.path.lexists(self.folder / name) for name in files):
            kept = {name: f"{name.removesuffix(SUFFIX)}.{tag}{SUFFIX}" for name in files}
        if index:
            _write(self.staging / head, index(kept), mode)
        if not self.is_file:
            moves = {(head, head), *plain.items(), *kept.items()}
            new = [mark_of(self.staging / name, final) for name, final in moves]
            old = list(map(mark_of, self._earlier_files()))
            self._journal = Journal(new, old, self.single.name)
            _write(self._journal_file, json.dumps(self._journal))

        for name in files:
            os.replace(self.staging / name, self.folder / kept[name])
        self._install(head)
        for file in side_files:
            if file.is_folder:
                _make_folder(self.folder / file.name, file.mode)
            else:
                os.replace(self.first_place(file.name, is_side_file=True), self.folder / file.name)
        self._remove_leftovers(self._journal)
        for folder in {
            self.folder,
            *((self.folder / file.name).parent for file in side_files if file.name != "."),
        }:
            _sync(folder)

        if index and kept != plain:
            # The checkpoint is complete as it is, so the plain names are taken only if they can be.
            with contextlib.suppress(OSError):
                for name in files:
                    os.link(self.folder / kept[name], self.folder / name)
                _write(self.staging / head, index(plain), mode)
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
        if self.is_file:
            return [self.single] if os.path.lexists(self.single) else []
        found = folders.files_under_all(folders.heads(self.folder, self.single.name))
        return found or self._loose_rank_files()

    def _loose_rank_files(self) -> list[Path]:
        return folders.loose_rank_files(self.folder) if self.folder.is_dir() else []

    def _end_other_saves(self) -> None:
        """Take from other saves, killed or running, all that they could commit or have left."""
        for other in self._saves.iterdir():
            if other.is_dir() and other != self.staging:
                shutil.rmtree(other, ignore_errors=True)
                if other.exists():
                    raise BlockingIOError(
                        f"Another save to {self.path} is running. Wait for it, or choose another "
                        f"path. If none is, delete {other}."
                    )
        for file in self._saves.iterdir():
            # A journal with a staging folder is that of a save that began after this one.
            if file.name != _LOCK and not (self._saves / file.name.partition(".")[0]).is_dir():
                if file.name.endswith(JOURNAL):
                    self._remove_leftovers(Journal.read(file))
                file.unlink(missing_ok=True)

    def _remove_leftovers(self, journal: Journal) -> None:
        """Delete a journal's files, old or new, that are not part of the checkpoint now."""
        if not journal.new:
            return
        try:
            heads = folders.current_heads(self.folder, journal.file_name)
            live = {file for head in heads for file in folders.files_under(head)}
        except (ValueError, OSError):
            return  # With the index unreadable, any of them may be in use.
        marked = folders.marked_files(self.folder, journal.new + (journal.old if heads else []))
        for file in set(marked) - live:
            file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._saves / _LOCK).open("w") as file:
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


def _make_folder(path: Path, mode: int) -> None:
    """Make a folder that others may use as `mode` says, unless it exists."""
    if not path.is_dir():
        path.mkdir(mode | 0o700, parents=True, exist_ok=True)
        set_mode(path, mode | 0o700)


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


def _write(path: Path, text: str, mode: int | None = None) -> None:
    with NewFile(path, mode) as file:
        file.append(text.encode())
