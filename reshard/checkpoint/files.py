"""One safetensors file: its checked header, and the bytes of its tensors."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from reshard.layout.checks import lengths
from reshard.layout.dtypes import DType
from reshard.layout.spec import MAX_BYTES, Box
from reshard.storage.host import HostArray

SUFFIX = ".safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".pdparams")
METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000
MAX_DIMS = 32

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}

Stamp: TypeAlias = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """Return what tells a file from another that later takes its name. A rename keeps it."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class Entry(NamedTuple):
    """Where one array lies in a file."""

    path: Path
    stamp: Stamp
    offset: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, box: Box) -> HostArray:
        """Map a non-empty box into memory. Its pages are given back when the view is dropped."""
        strides = [math.prod(self.shape[d + 1 :]) * self.dtype.itemsize for d in range(self.ndim)]
        first = self.offset + sum(s.start * n for s, n in zip(box, strides, strict=True))
        last = self.offset + sum((s.stop - 1) * n for s, n in zip(box, strides, strict=True))
        start = first - first % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb", buffering=0) as file:
            if stamp_of(os.fstat(file.fileno())) != self.stamp:
                raise OSError(f"{self.path} changed while it was being read. Try again.")
            length = last + self.dtype.itemsize - start
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
        shape = [s.stop - s.start for s in box]
        return np.ndarray(shape, self.dtype, pages, first - start, strides)

    def fill(self, value: HostArray) -> None:
        """Write the array's bytes into the place that `create_file` made for them."""
        with self.path.open("r+b") as file:
            file.seek(self.offset)
            file.write(np.ascontiguousarray(value, self.dtype).reshape(-1).view(np.uint8).data)


class Header(NamedTuple):
    path: Path
    entries: dict[str, Entry]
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
        blank = Entry(path, stamp_of(status), 8 + length, (), DTYPES["U8"])
        entries = {name: _entry(blank, name, fields[name]) for name in sorted(fields)}
        end = blank.offset
        for offset, size, name in sorted((e.offset, e.nbytes, n) for n, e in entries.items()):
            if offset != end:
                raise ValueError(f"the data of {name!r} overlaps its neighbour or leaves a gap")
            end += size
        if end < status.st_size:
            raise ValueError(f"{status.st_size - end:,} bytes after the last tensor belong to none")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"Cannot read the header of {path}: {str(error).rstrip('.')}. Copy or save it again."
        ) from None
    _check_size(path, status.st_size, end)
    return Header(path, entries, metadata)


def create_file(
    path: Path, arrays: Mapping[str, tuple[tuple[int, ...], DType]], metadata: dict[str, str]
) -> Header:
    """Have `safetensors` write a file of zeros in these shapes and dtypes, for `Entry.fill`.

    The library takes a file's tensors all at once. Filling them in afterwards means that only
    one is in memory at a time, however large the file.
    """
    library = safetensors_library()
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in arrays.items()}
    # Pages that are never written to take no memory.
    zeros = np.zeros(max(sizes.values(), default=0), np.uint8)
    specs = {
        name: library.TensorSpec(
            dtype=dtype.name, shape=shape, data_ptr=zeros.ctypes.data, data_len=sizes[name]
        )
        for name, (shape, dtype) in arrays.items()
    }
    # The library makes its file private; a checkpoint gets the mode of any other new file.
    path.touch()
    mode = path.stat().st_mode
    path.unlink()
    try:
        library.serialize_file(specs, path, metadata)
    except library.SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}.") from None
    if path.stat().st_mode != mode:
        path.chmod(mode)
    return read_header(path)


def safetensors_library() -> ModuleType:
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            "Writing a checkpoint needs the safetensors package. "
            'Run `pip install ".[checkpoint]"` in your checkout of reshard.'
        ) from None
    return safetensors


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
            f"{path} is truncated: it has {size:,} bytes but needs at least {needed:,}. "
            "Copy or download it again."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it names {key!r} twice")
        found[key] = value
    return found


def _entry(blank: Entry, name: str, fields: Mapping[str, Any]) -> Entry:
    code, shape = fields.get("dtype"), lengths(fields.get("shape"), f"the shape of {name!r}")
    if code not in DTYPES:
        raise ValueError(f"{name!r} has the dtype {code!r}, which is none of {', '.join(DTYPES)}")
    if len(shape) > MAX_DIMS or math.prod(filter(None, shape)) > MAX_BYTES:
        raise ValueError(f"{name!r} is past the limit of {MAX_DIMS} dims or 256 TiB")
    start, stop = lengths(fields.get("data_offsets"), f"the offsets of {name!r}")
    entry = blank._replace(offset=blank.offset + start, shape=shape, dtype=DTYPES[code])
    if stop - start != entry.nbytes:
        raise ValueError(f"{name!r} is {code} of shape {shape}, but has {stop - start:,} bytes")
    return entry
