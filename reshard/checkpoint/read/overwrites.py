"""Reading a checkpoint that a save may replace meanwhile: notice the change, and start again."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from reshard.checkpoint.format import folders
from reshard.checkpoint.format.headers import SUFFIX, ChangedError, Stamp, stamp_of
from reshard.checkpoint.format.indexes import ANY_INDEX, HEADS

ATTEMPTS = 8
"""One save changes a folder in several steps, and each step can cost a reader an attempt."""

Result = TypeVar("Result")


class Watch:
    """Remembers the files of the checkpoint at a path, to tell later whether they still are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamps = {file: _stamp(file) for file in _files_to_watch(path)}

    def check(self) -> None:
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            raise ChangedError(self.path) from None


def retried(read: Callable[[], Result], path: str | os.PathLike[str]) -> Result:
    """Call `read` again each time that the checkpoint at `path` changes under it."""
    for attempt in range(ATTEMPTS):
        try:
            return read()
        except ChangedError as error:
            # Those frames hold what was read so far, whose memory the next attempt needs.
            traceback.clear_frames(error.__traceback__)
        except FileNotFoundError as error:
            if not attempt:
                raise
            raise FileNotFoundError(
                f"{path} was replaced or removed while it was being read, and now: {error}"
            ) from None
    raise OSError(
        f"{path} was overwritten while it was being read, {ATTEMPTS} times in a row. Wait until "
        "the saving stops, or give each save a path of its own."
    )


def _files_to_watch(path: Path) -> Iterator[Path]:
    """Yield each index before the files that it lists, so that it is stamped before it is read."""
    if path.is_dir():
        yield from (path / name for name in HEADS)
        heads = folders.heads(path)
        if not heads:
            yield from folders.Journal.paths(path)
            heads = list(path.glob(ANY_INDEX))
            yield from heads
            yield from list(path.glob(f"[!.]*{SUFFIX}")) or path.glob(f"[!.]*/[!.]*{SUFFIX}")
    else:
        yield path
        heads = [path] if path.suffix == ".json" else []
    for head in heads:
        # What is wrong with an index is for its reader to say.
        with contextlib.suppress(OSError, ValueError):
            yield from folders.files_under(head)[1:]


def _stamp(file: Path) -> Stamp | None:
    try:
        return stamp_of(file.stat())
    except (OSError, ValueError):
        return None
