"""Which of another tool's per-rank files belong to which rank, by the numbers in their names."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from reshard.checkpoint.format import folders, stages
from reshard.checkpoint.format.headers import (
    PICKLE_SUFFIXES,
    SUFFIX,
    Header,
    pickle_error,
    read_header,
)
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.utils.units import counted

_NUMBER = re.compile(r"[0-9]+")
_PART = re.compile(rf"(.*rank-[0-9]+)-part-([0-9]+){re.escape(SUFFIX)}")
"""vLLM writes the tensors of one rank to `model-rank-0-part-0.safetensors`, `-part-1` and so on."""


def is_part(file: Path) -> bool:
    return bool(_PART.fullmatch(file.name))


def headers_by_rank(folder: Path, mesh: ProcessMesh) -> dict[int, list[Header]]:
    """Return the headers of the files of each process."""
    parts = in_parts(folders.loose_files(folder) or [*folder.glob(f"[!.]*/[!.]*{SUFFIX}")])
    ranks = stages.files_by_rank(folder, _numbered(folder, [*parts], mesh), mesh)
    return {rank: list(map(read_header, parts[file])) for rank, file in ranks.items()}


def in_parts(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the files of each rank, under the name that they would have as one."""
    found: dict[Path, dict[int, Path]] = collections.defaultdict(dict)
    for file in files:
        match = _PART.fullmatch(file.name)
        found[file.with_name(match[1] + SUFFIX) if match else file][
            int(match[2]) if match else 0
        ] = file
    for whole, parts in found.items():
        if missing := set(range(len(parts))) - set(parts):
            raise FileNotFoundError(
                f"{whole.with_name(whole.stem)}-part-{min(missing)}{SUFFIX} is missing. Copy all "
                "files of the save there."
            )
    return {whole: [parts[n] for n in sorted(parts)] for whole, parts in found.items()}


def joined(parts: Sequence[Header]) -> Header:
    """Return the header of a rank's files as if they were one."""
    entries = dict(parts[0].entries)
    for part in parts[1:]:
        for name, entry in part.entries.items():
            if entries.setdefault(name, entry) is not entry:
                raise ValueError(
                    f"{entries[name].path} and {part.path.name} both hold {name!r}, so they come "
                    "from different saves. Keep the files of one save there."
                )
    return parts[0]._replace(entries=entries)


def nothing_in(folder: Path) -> Exception:
    below = sorted(folder.glob("[!.]*/*"))
    holders = list(dict.fromkeys(path.parent for path in below if path.suffix == SUFFIX))
    nearby = [*folder.iterdir(), *([] if holders else below)]
    if pickles := [p for p in nearby if p.suffix in PICKLE_SUFFIXES and not p.is_dir()]:
        return pickle_error(min(pickles))
    return FileNotFoundError(
        f"{folder} holds no checkpoint. Give a folder with {SUFFIX} files directly in it"
        + (
            f", such as one of its own: {listed([h.relative_to(folder) for h in holders])}."
            if holders
            else "."
        )
    )


def listed(paths: Sequence[Path]) -> str:
    names = [path.name if path.is_absolute() else str(path) for path in paths]
    return ", ".join(names if len(names) <= 8 else [*names[:7], "...", names[-1]])


def _numbered(folder: Path, files: Sequence[Path], mesh: ProcessMesh) -> list[Path]:
    """Return one file for each rank, in the order of the numbers in their names or folders."""
    series: Mapping[str, dict[tuple[int, ...], Path]] = collections.defaultdict(dict)
    for file in files:
        name = str(file.relative_to(folder))
        series[_NUMBER.sub("#", name)][tuple(map(int, _NUMBER.findall(name)))] = file
    if not series:
        raise nothing_in(folder)
    numbered = [files for files in series.values() if len(files) > 1] or list(series.values())
    if len(numbered) > 1:
        raise ValueError(
            f"Cannot tell which files of {folder} are the ranks: there are "
            f"{listed([min(files.values()) for files in numbered])}. Keep one set there, with "
            "names that differ only in the rank's number."
        )
    keys = sorted(numbered[0])
    files = [numbered[0][key] for key in keys]
    counters = [sorted(set(column)) for column in zip(*keys, strict=True) if len(set(column)) > 1]
    gaps = [c for c in counters if c[0] > 1 or c[-1] - c[0] >= len(c)]
    if len(files) != mesh.size or (gaps and gaps != [sorted(mesh.process_ids)]):
        raise ValueError(
            f"The source mesh {describe_mesh(mesh)} needs {counted(mesh.size, 'file')} numbered in "
            f"a row, but {folder} holds {len(files)}: "
            f"{listed([f.relative_to(folder) for f in files])}. "
            "Add the missing rank's file, or give the mesh that they were saved on."
        )
    return files
