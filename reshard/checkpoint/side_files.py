"""The small files beside a model's weights, such as `config.json`, that `convert` copies."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from reshard.checkpoint.files import PICKLE_SUFFIXES, SUFFIX
from reshard.checkpoint.indexes import HEADS
from reshard.layout.dtypes import DType
from reshard.units import format_bytes

CONFIG = "config.json"
MAX_BYTES = 64 << 20
_WEIGHTS = (
    *(SUFFIX, *PICKLE_SUFFIXES, ".index.json"),
    *(".gguf", ".h5", ".msgpack", ".npy", ".npz", ".onnx", ".onnx_data", ".ot", ".tflite"),
)
"""Weights in any format, and their indexes. A copy would not match the converted ones."""
_MODEL_DTYPES = ("bfloat16", "float16", "float32", "float64")
"""The dtypes that transformers can build a model in."""


class SideFile(NamedTuple):
    source: Path
    edited: bytes | None = None
    """What to write instead of the source's own bytes."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def nbytes(self) -> int:
        return self.source.stat().st_size if self.edited is None else len(self.edited)

    def content(self) -> bytes:
        return self.source.read_bytes() if self.edited is None else self.edited


def side_files_to_copy(
    checkpoint: Path, destination: Path, dtype: DType | None, overwrite: bool
) -> list[SideFile]:
    """Return the side files that the folder `destination` lacks, or has other versions of.

    Args:
        checkpoint: What is being converted.
        destination: The folder that it is written to.
        dtype: What its floats are cast to, which `config.json` must then say.
        overwrite: Replace other versions. Without it they are kept, with a warning.
    """
    wanted = []
    for source in _small_files(checkpoint):
        edited = _with_dtype(source, dtype) if dtype and source.name == CONFIG else None
        file, there = SideFile(source, edited), destination / source.name
        if there.is_file() and there.read_bytes() == file.content():
            continue
        if not os.path.lexists(there) or (overwrite and not there.is_dir()):
            wanted.append(file)
        else:
            way_out = "Move that folder away" if there.is_dir() else "Give --overwrite"
            warnings.warn(
                f"{there} is kept, although {source} differs. {way_out} to replace it.",
                stacklevel=2,
            )
    return wanted


def _small_files(checkpoint: Path) -> list[Path]:
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    # A lone file may lie among things that have nothing to do with it.
    if folder != checkpoint and not (checkpoint.name in HEADS and (folder / CONFIG).is_file()):
        return []
    found = []
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() or path.name in HEADS or path.name.lower().endswith(_WEIGHTS):
            continue
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            found.append(path)
        else:
            cause = f"past {format_bytes(MAX_BYTES)}" if path.is_file() else "no readable file"
            warnings.warn(f"{path} is {cause}, so it is not copied.", stacklevel=3)
    return found


def _with_dtype(config: Path, dtype: DType) -> bytes | None:
    """Return a config that names `dtype`, or None if it can stay as it is.

    transformers casts the weights to the config's dtype as it loads them.
    """
    changed = []

    def edit(fields: dict[str, Any]) -> dict[str, Any]:
        for key in ("dtype", "torch_dtype"):
            if fields.get(key) in _MODEL_DTYPES and fields[key] != dtype.name:
                fields[key] = dtype.name
                changed.append(key)
        return fields

    if dtype.name not in _MODEL_DTYPES:
        return None
    try:
        fields = json.loads(config.read_bytes(), object_hook=edit)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"Cannot set the dtype in {config}, which is not valid JSON: {error}. "
            "Repair it, or move it out of the folder."
        ) from None
    return (json.dumps(fields, indent=2) + "\n").encode() if changed else None
