"""The JSON files that say which safetensors files make up a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from reshard.checkpoint.files import MAX_HEADER_BYTES

SINGLE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
RANK_INDEX = "reshard.ranks.json"
HEADS = (SINGLE, SHARD_INDEX, RANK_INDEX)
"""The files that stand for a folder's checkpoint. The first found wins, as in transformers."""

FORMAT_VERSION = "1"


class Index(NamedTuple):
    files: list[str]
    weight_map: dict[str, str] | None
    """The file of each tensor, or None for per-rank files."""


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
