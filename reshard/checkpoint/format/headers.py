"""One safetensors file: its checked header, and the bytes of its tensors."""

from __future__ import annotations

import errno
import itertools
import json
import math
import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from reshard.checkpoint.format import elements
from reshard.checkpoint.format.elements import DTYPES, FLOAT4, UNREADABLE_BITS
from reshard.layout.checks import lengths
from reshard.layout.dtypes import DType
from reshard.layout.spec import MAX_BYTES, Box
from reshard.storage.host import HostArray
from reshard.utils.units import counted

SUFFIX = ".safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".pdparams")
METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000
MAX_DIMS = 32

Stamp: TypeAlias = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """Return what tells a file from another that later takes its name. A rename keeps it."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class ChangedError(OSError):
    """What was being read has been replaced or removed. Reading it from the start may work."""

    def __str__(self) -> str:
        return f"{self.args[0]} changed while it was being read. Try again."


class HeaderEntry(NamedTuple):
    """Where one array lies in a file."""

    path: Path
    stamp: Stamp
    offset: int
    shape: tuple[int, ...]
    code: str
    """The header's name for the type of its elements."""

    @property
    def dtype(self) -> DType:
        """The elements' dtype. Bytes stand in for a type that cannot be read."""
        return DTYPES.get(self.code, DTYPES["U8"])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * elements.code_bits(self.code) // 8

    def view(self, box: Box) -> HostArray:
        """Map a non-empty box into memory. Its pages are given back when the view is dropped."""
        steps = [math.prod(self.shape[dim + 1 :]) for dim in range(self.ndim)]
        first = sum(s.start * step for s, step in zip(box, steps, strict=True))
        last = sum((s.stop - 1) * step for s, step in zip(box, steps, strict=True))
        size = self.dtype.itemsize
        if self.dtype == FLOAT4:
            pairs = self.mapped_bytes(first // 2, last // 2 + 1)
            data = elements.unpacked_float4(pairs).view(np.uint8)[first % 2 :]
        else:
            data = self.mapped_bytes(first * size, (last + 1) * size)
        shape, strides = [s.stop - s.start for s in box], [step * size for step in steps]
        return np.ndarray(shape, self.dtype, data, strides=strides)

    def mapped_bytes(self, start: int, stop: int) -> HostArray:
        """Map a non-empty range of the array's bytes into memory."""
        first = self.offset + start
        page = first - first % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb", buffering=0) as file:
                if stamp_of(os.fstat(file.fileno())) != self.stamp:
                    raise ChangedError(self.path)
                length = self.offset + stop - page
                pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=page)
        except OSError as error:
            # A network file system calls a file stale that another machine has deleted.
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise ChangedError(self.path) from None
            raise
        return np.frombuffer(pages, np.uint8, offset=first - page)


class Header(NamedTuple):
    path: Path
    entries: dict[str, HeaderEntry]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """Return a file's header, after checking that its tensors cover the data exactly."""
    with path.open("rb") as file:
        status, opening = os.fstat(file.fileno()), file.read(64)
        length = int.from_bytes(opening[:8], "little")
        is_plausible = length <= MAX_HEADER_BYTES and opening[8:9] in b"{ \t\r\n"
        if len(opening) > 1 and not is_plausible:
            raise _not_safetensors(path, opening)
        _check_size(path, status.st_size, 8 + max(length, 1))
        file.seek(8)
        text = file.read(length)
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
        metadata = fields.pop(METADATA, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not all text")
        blank = HeaderEntry(path, stamp_of(status), 8 + length, (), "U8")
        entries = {name: _entry(blank, name, fields[name]) for name in sorted(fields)}
        end = blank.offset
        for offset, size, name in sorted((e.offset, e.nbytes, n) for n, e in entries.items()):
            if offset != end:
                raise ValueError(f"the data of {name!r} overlaps its neighbour or leaves a gap")
            end += size
        if end < status.st_size:
            raise ValueError(
                f"it has {counted(status.st_size - end, 'byte')} after the last tensor"
            )
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"Cannot read the header of {path}: {str(error).rstrip('.')}. Copy or save it again."
        ) from None
    _check_size(path, status.st_size, end)
    return Header(path, entries, metadata)


def check_same_type(name: str, entries: Iterable[HeaderEntry]) -> None:
    """Refuse blocks of one tensor that differ in their element type or their number of dims."""
    for first, entry in itertools.pairwise(entries):
        if (entry.code, entry.ndim) != (first.code, first.ndim):
            raise ValueError(
                f"{name!r} is {first.code} of shape {first.shape} in {first.path}, but "
                f"{entry.code} of shape {entry.shape} in {entry.path}. Check that the files come "
                "from one save."
            )


def pickle_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is a pickle checkpoint, which can run code when opened, so it is refused. If you "
        "trust it, convert it with its own framework; for PyTorch: safetensors.torch.save_file("
        f"torch.load({path.name!r}, weights_only=True), 'model.safetensors')."
    )


def _not_safetensors(path: Path, opening: bytes) -> ValueError:
    if opening.startswith(b"version https://git-lfs"):
        return ValueError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    zipped = opening.startswith(b"PK\x03\x04") and b"data.pkl" in opening
    pickled = opening[0] == 0x80 and 2 <= opening[1] <= 5
    if zipped or pickled or path.suffix in PICKLE_SUFFIXES:
        return pickle_error(path)
    return ValueError(
        f"{path} is not a safetensors file: it does not begin with a JSON header of at most "
        "100 MB. Give a .safetensors file, an index file, or a folder with either."
    )


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(
            f"{path} is truncated: it has {counted(size, 'byte')} but needs at least {needed:,}. "
            "If nothing is still writing it, copy or download it again."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it names {key!r} twice")
        found[key] = value
    return found


def _entry(blank: HeaderEntry, name: str, fields: Mapping[str, Any]) -> HeaderEntry:
    code, shape = fields.get("dtype"), lengths(fields.get("shape"), f"the shape of {name!r}")
    if code not in DTYPES and code not in UNREADABLE_BITS:
        raise ValueError(f"{name!r} has the unknown dtype {code!r}. Upgrade reshard if that is new")
    if len(shape) > MAX_DIMS or math.prod(filter(None, shape)) > MAX_BYTES:
        raise ValueError(f"{name!r} is past the limit of {MAX_DIMS} dims or 256 TiB")
    start, stop = lengths(fields.get("data_offsets"), f"the offsets of {name!r}")
    if 8 * (stop - start) != math.prod(shape) * elements.code_bits(code):
        raise ValueError(
            f"{name!r} is {code} of shape {shape}, but has {counted(stop - start, 'byte')}"
        )
    return blank._replace(offset=blank.offset + start, shape=shape, code=code)
