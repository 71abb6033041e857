"""What `convert` copies of a model's folder: `config.json`, other weights, subfolders and so on."""

from __future__ import annotations

import filecmp
import json
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reshard.checkpoint.format import folders, indexes
from reshard.checkpoint.format.headers import SUFFIX
from reshard.checkpoint.format.stored import WINDOW_BYTES, Checkpoint
from reshard.checkpoint.write.links import check_link
from reshard.checkpoint.write.new_files import mode_of
from reshard.layout.dtypes import DType

CONFIG = "config.json"
_CONFIGS = (CONFIG, "adapter_config.json")
_OTHER_FORMATS = re.compile(
    r"(pytorch_model|tf_model|flax_model|rust_model|diffusion_pytorch_model|adapter_model)"
    r"(-[0-9]+-of-[0-9]+)?\.(bin|h5|msgpack|ot)(\.index\.json)?"
)
"""The names that Hugging Face's libraries give the same weights in other formats."""
_MODEL_DTYPES = ("bfloat16", "float16", "float32", "float64")
"""The dtypes that transformers can build a model in."""


class SideFile(NamedTuple):
    """A file to copy, or a folder to make."""

    source: Path
    name: str
    """Its path inside the folder."""
    edited: bytes | None = None
    """What to write instead of the source's own bytes."""

    @property
    def is_folder(self) -> bool:
        return self.source.is_dir()

    @property
    def mode(self) -> int:
        return mode_of([self.source])

    @property
    def nbytes(self) -> int:
        return self.source.stat().st_size if self.edited is None else len(self.edited)

    def content(self) -> Iterator[bytes]:
        if self.edited is not None:
            yield self.edited
            return
        with self.source.open("rb") as file:
            yield from iter(lambda: file.read(WINDOW_BYTES), b"")

    def is_same_as(self, other: Path) -> bool:
        if self.is_folder:
            return other.is_dir()
        if self.edited is not None:
            return other.is_file() and other.read_bytes() == self.edited
        return other.is_file() and filecmp.cmp(self.source, other, shallow=False)


class ModelFolder(NamedTuple):
    """What lies beside a checkpoint."""

    to_copy: list[SideFile]
    """Each folder comes before its files."""
    left_out: list[Path]
    """Other versions of the checkpoint itself, which could be opened in place of the new one."""


def model_folder(path: Path, checkpoint: Checkpoint, destination: Path) -> ModelFolder:
    """Return what goes with the checkpoint at `path` into the folder `destination`."""
    folder = path if path.is_dir() else path.parent
    # A lone file may lie among things that have nothing to do with it.
    is_usual = path.name == indexes.RANK_INDEX or indexes.is_usual(path.name)
    is_models = folder == path or (is_usual and any((folder / n).is_file() for n in _CONFIGS))
    if not is_models or folder.resolve() == destination.resolve():
        return ModelFolder([], [])
    heads = [*folders.heads(folder), *folders.heads(folder, checkpoint.file_name)]
    rivals = [file for file in folders.files_under_all(heads) if file.suffix == SUFFIX]
    rivals += [f for f in folder.iterdir() if _is_other_format(f.name, checkpoint.file_name)]
    skipped = {*checkpoint.files, *heads, *rivals, *folders.journal_files(folder)}
    found = [SideFile(folder, "."), *_walk(folder, folder, skipped, (destination.resolve(),))]
    # Folders that held only the checkpoint's own files would be left empty.
    emptied = {parent for file in checkpoint.files for parent in file.parents} - {folder}
    emptied -= {parent for file in found if not file.is_folder for parent in file.source.parents}
    to_copy = [file for file in found if file.source not in emptied]
    return ModelFolder(to_copy, sorted(set(rivals) - set(checkpoint.files)))


def side_files_to_write(
    files: list[SideFile], destination: Path, dtype: DType | None, overwrite: bool
) -> list[SideFile]:
    """Return the side files that the folder `destination` lacks, or has other versions of.

    Args:
        dtype: What the floats are cast to, which `config.json` must then say.
        overwrite: Replace other versions. Without it they are refused.
    """
    by_name = {file.name: file for file in files}
    if dtype and CONFIG not in by_name and (destination / CONFIG).is_file():
        check_link(destination / CONFIG, destination)
        by_name[CONFIG] = SideFile(destination / CONFIG, CONFIG)
    if dtype and CONFIG in by_name:
        by_name[CONFIG] = by_name[CONFIG]._replace(
            edited=_with_dtype(by_name[CONFIG].source, dtype)
        )
    wanted = [file for file in by_name.values() if not file.is_same_as(destination / file.name)]
    for file in wanted:
        there = destination / file.name
        if os.path.lexists(there) and (file.is_folder or there.is_dir()):
            raise FileExistsError(f"{there} is in the way of {file.source}. Move it away.")
        if os.path.lexists(there) and not overwrite:
            raise FileExistsError(
                f"{there} exists, and is not the one that goes with these weights. Choose another "
                "folder, or replace it with --overwrite."
            )
    return wanted


def _is_other_format(name: str, file_name: str) -> bool:
    if not (match := _OTHER_FORMATS.fullmatch(name)):
        return False
    own = match[1] + SUFFIX
    return file_name == (own if indexes.is_usual(own) else indexes.SINGLE)


def _walk(
    folder: Path, root: Path, skipped: Container[Path], closed: tuple[Path, ...]
) -> Iterator[SideFile]:
    """Yield what is not hidden, without going into the `closed` folders or round in a circle."""
    closed = (*closed, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path in skipped or Path(os.path.realpath(path)) in closed:
            continue
        check_link(path, root)
        if path.is_file() or path.is_dir():
            yield SideFile(path, path.relative_to(root).as_posix())
        if path.is_dir():
            yield from _walk(path, root, skipped, closed)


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
