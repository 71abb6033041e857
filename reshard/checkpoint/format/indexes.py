"""The JSON files that say which safetensors files make up a checkpoint."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from reshard.checkpoint.format.headers import MAX_HEADER_BYTES, SUFFIX

SINGLE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
RANK_INDEX = "reshard.ranks.json"
HEADS = (SINGLE, SHARD_INDEX, RANK_INDEX)
"""The files that can stand for a folder's checkpoint."""
ANY_INDEX = f"[!.]*{SUFFIX}.index*.json"

_USUAL = re.compile(r"(model|diffusion_pytorch_model|adapter_model)(\.[^.]+)?\.safetensors")
"""The names that transformers, diffusers and PEFT look for, with a variant such as `.fp16`."""
_INDEX = re.compile(r"(.+)\.safetensors\.index(\.[^.]+)?\.json")

FORMAT_VERSION = "1"


class Index(NamedTuple):
    files: list[str]
    weight_map: dict[str, str] | None
    """The file of each tensor, or None for per-rank files."""


def index_name(name: str) -> str:
    """Return the name of the index that stands for a file if it is cut into shards.

    >>> index_name("model.fp16.safetensors"), file_name(index_name("model.fp16.safetensors"))
    ('model.safetensors.index.fp16.json', 'model.fp16.safetensors')
    """
    match = _USUAL.fullmatch(name)
    return f"{match[1]}{SUFFIX}.index{match[2] or ''}.json" if match else f"{name}.index.json"


def file_name(index: str) -> str:
    """Return the name of the one file that an index stands for."""
    match = _INDEX.fullmatch(index)
    return f"{match[1]}{match[2] or ''}{SUFFIX}" if match else SINGLE


def is_usual(name: str) -> bool:
    """Whether a library finds its weights under this name of a file or an index."""
    return bool(_USUAL.fullmatch(file_name(name) if _INDEX.fullmatch(name) else name))


def is_base(name: str, others: Iterable[str]) -> bool:
    """Whether one of `others` is a variant of `name`, as `model.fp16.safetensors` is."""
    matches = filter(None, map(_USUAL.fullmatch, others))
    return any(match[2] and match[1] + SUFFIX == name for match in matches)


def can_be_sharded(name: str) -> bool:
    """Whether the library that looks for this file is known to look for an index too."""
    return is_usual(name) and not is_adapter(name)


def is_adapter(name: str) -> bool:
    return name.startswith("adapter_model.")


def shard_index(weight_map: Mapping[str, str], total_bytes: int) -> str:
    return _as_text({"metadata": {"total_size": total_bytes}, "weight_map": dict(weight_map)})


def rank_index(files: Iterable[str]) -> str:
    return _as_text({"format_version": FORMAT_VERSION, "rank_files": list(files)})


def read_index(path: Path) -> Index:
    """Return an index whose names all lie inside its folder. They may be links to elsewhere."""
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise ValueError(f"The index {path} is past the limit of 100 MB. Give the right file.")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The index {path} is not valid JSON: {error}. Copy it again.") from None
    if isinstance(fields, dict) and "format_version" in fields and "weight_map" not in fields:
        check_version(fields["format_version"], path)
    weight_map: dict[str, str] | None
    match fields:
        case {"weight_map": dict(weight_map)}:
            files = list(weight_map.values())
        case {"rank_files": [_, *_] as files}:
            weight_map = None
        case _:
            raise ValueError(
                f"{path} is not a checkpoint's index: it has no 'weight_map'. "
                f"Give {SHARD_INDEX}, a .safetensors file or their folder."
            )
    for name in files:
        # Windows paths know both kinds of slash, and drives.
        place = PureWindowsPath(name) if isinstance(name, str) else PureWindowsPath()
        if not place.parts or place.anchor or ".." in place.parts:
            raise ValueError(
                f"The index {path} names {name!r}, which is outside its folder. "
                "Put the file beside the index and name it without a path."
            )
    return Index(list(dict.fromkeys(files)), weight_map)


def check_version(version: Any, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has per-rank format version {version!r}, but this release reads only version "
            f"{FORMAT_VERSION}. Upgrade reshard, or merge them with the release that wrote them."
        )


def _as_text(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, indent=2) + "\n"
