"""Writing a file once, from its first byte to its last, as mounted buckets need.

The safetensors library takes all tensors of a file at once. A header follows from shapes and
dtypes alone, so it is made here, and the tensors follow it one at a time.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import operator
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from reshard.checkpoint.format.elements import CODES, file_bytes
from reshard.checkpoint.format.headers import MAX_HEADER_BYTES, METADATA
from reshard.layout.dtypes import DType

_DATA_ALIGNMENT = 8


class NewFile:
    """A file that did not exist, and can only be added to. `with` finishes it, if all went well."""

    def __init__(self, path: Path, mode: int | None = None) -> None:
        """`mode` gives its permissions, which are otherwise as the umask allows."""
        opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
        self._file = open(path, "xb", opener=opener)  # noqa: SIM115
        if mode is not None:
            set_mode(path, mode)

    def append(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def finish(self) -> None:
        """Close the file, once it would survive a power cut."""
        if not self._file.closed:
            self._file.flush()
            sync(self._file.fileno())
            self._file.close()

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self.finish()
        finally:
            # After an error such as a full disk, closing would raise it again and hide the first.
            with contextlib.suppress(OSError):
                self._file.close()


def mode_of(paths: Iterable[Path]) -> int:
    """Return the permissions that all of these files give."""
    return functools.reduce(operator.and_, (stat.S_IMODE(p.stat().st_mode) for p in paths), 0o777)


def set_mode(path: Path, mode: int) -> None:
    """Give a path that was made with `mode` the permissions that the umask took away."""
    with contextlib.suppress(OSError):  # Mounted buckets have one mode for all files.
        path.chmod(mode)


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some shared file systems cannot sync.
            raise


def header_bytes(
    arrays: Mapping[str, tuple[tuple[int, ...], DType]], metadata: Mapping[str, str]
) -> bytes:
    """Return the start of a safetensors file, after which these arrays follow in their order."""
    fields: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name, (shape, dtype) in arrays.items():
        start, end = end, end + file_bytes(shape, dtype)
        fields[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _DATA_ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"The header for {len(arrays):,} tensors is past safetensors' limit of 100 MB. "
            "Put fewer tensors in a file."
        )
    return len(text).to_bytes(8, "little") + text
