"""Per-rank files of pipeline stages, each of which holds only some of the tensors.

The stages lie along the source mesh's axis `pp`. A tensor lies on the stages that hold its name.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from reshard.checkpoint.format.headers import Header
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, describe_mesh

AXIS = "pp"
_STAGE_IN_PATH = re.compile(r"(?:mp_rank_[0-9]+_|(?<![a-z])pp[-_]?(?:rank[-_]?)?)([0-9]+)")
_LAYER_NUMBER = re.compile(r"([^.]+)\.[0-9]+(?:\.|$)")


def stages_of(mesh: ProcessMesh) -> list[list[int]]:
    """Return the process ids of each stage. A mesh without the axis is one stage.

    >>> stages_of(ProcessMesh([[0, 1], [2, 3]], ["tp", "pp"]))
    [[0, 2], [1, 3]]
    """
    if AXIS not in mesh.dim_names:
        return [sorted(mesh.process_ids)]
    return [sorted(ids.ravel().tolist()) for ids in mesh.get_mesh_with_dim(AXIS).mesh]


def files_by_rank(folder: Path, files: Sequence[Path], mesh: ProcessMesh) -> dict[int, Path]:
    """Give each process its file, in rising order, but to the stage that a file's name says."""
    named = collections.defaultdict(list)
    for file in files:
        match = _STAGE_IN_PATH.search(str(file.relative_to(folder)).lower())
        named[int(match[1]) if match else 0].append(file)
    stages = stages_of(mesh)
    if len(named) > 1 and AXIS not in mesh.dim_names:
        raise ValueError(
            f"The files of {folder} are named like {len(named)} pipeline stages, but the source "
            f"mesh {describe_mesh(mesh)} has no axis {AXIS!r}. Give a mesh such as "
            f"tp={len(files) // len(named)},{AXIS}={len(named)}."
        )
    if len(named) == 1:
        return dict(zip(sorted(mesh.process_ids), files, strict=True))
    groups = [named[number] for number in sorted(named)]
    if list(map(len, groups)) != list(map(len, stages)):
        raise ValueError(
            f"The files of {folder} are named as {len(groups)} pipeline stages of "
            f"{len(groups[0])}, but the source mesh is {describe_mesh(mesh)}. Give the mesh that "
            "they were saved on."
        )
    pairs = zip(stages, groups, strict=True)
    return {rank: file for ids, group in pairs for rank, file in zip(ids, group, strict=True)}


def renumbered(
    by_rank: Mapping[int, Header], mesh: ProcessMesh, lists: Sequence[str]
) -> dict[int, Header]:
    """Return the headers with each stage's layers numbered on from those of the stage before.

    Args:
        by_rank: The header of each process of `mesh`.
        mesh: The source mesh.
        lists: The parts of names after which a number counts from 0 in each stage. `layers`
            stands for both `encoder.layers.0.w` and `decoder.layers.0.w`, which count apart.
    """
    if AXIS not in mesh.dim_names:
        raise ValueError(
            f"--renumber joins pipeline stages, but the source mesh {describe_mesh(mesh)} has no "
            f"axis {AXIS!r}. Give a mesh such as tp=2,{AXIS}=4."
        )
    names = {name for header in by_rank.values() for name in header.entries}
    for part in lists:
        if not any(map(_numbered_after([part]).fullmatch, names)):
            found = sorted({before for name in names for before in _LAYER_NUMBER.findall(name)})
            raise ValueError(
                f"No tensor has a number after {part!r}. Give --renumber the part of the names "
                f"that comes before the layer's number; here that could be one of {found}."
            )
    pattern, counts, result = _numbered_after(lists), collections.Counter[str](), {}
    for stage, ranks in enumerate(stages_of(mesh)):
        own = {name for rank in ranks for name in by_rank[rank].entries}
        numbers, new_names = collections.defaultdict(set), {}
        for match in filter(None, map(pattern.fullmatch, own)):
            before, number, after = match[1], int(match[2]), match[3]
            numbers[before].add(number)
            new_names[match[0]] = f"{before}{counts[before] + number}{after}"
        for before, used in sorted(numbers.items()):
            if sorted(used) != list(range(len(used))):
                raise ValueError(
                    f"Stage {stage} numbers {before[:-1]!r} as {sorted(used)}, not from 0 in a "
                    "row. If the numbers already run through the stages, leave out --renumber."
                )
            counts[before] += len(used)
        for rank in ranks:
            entries = {new_names.get(name, name): e for name, e in by_rank[rank].entries.items()}
            if len(entries) < len(by_rank[rank].entries):
                raise ValueError(
                    f"{by_rank[rank].path} spells one layer's number in two ways, such as 1 and "
                    "01, so --renumber would lose a tensor. Rename it first."
                )
            result[rank] = by_rank[rank]._replace(entries=entries)
    return result


def on_its_stages(
    name: str, layout: TensorDistAttr, by_rank: Mapping[int, Header]
) -> TensorDistAttr:
    """Return a source layout without the stages that lack the tensor."""
    mesh = layout.process_mesh
    if not is_shared(layout):
        return layout
    holders = [
        stage
        for stage, ranks in enumerate(stages_of(mesh))
        if any(rank in by_rank and name in by_rank[rank].entries for rank in ranks)
    ]
    if not holders:
        return layout
    ids = np.take(mesh.mesh, holders, mesh.dim_names.index(AXIS))
    return TensorDistAttr(ProcessMesh(ids, mesh.dim_names), layout.placements)


def is_shared(layout: TensorDistAttr) -> bool:
    """Whether a layout gives several stages the same data."""
    mesh = layout.process_mesh
    if AXIS not in mesh.dim_names or mesh.get_dim_size(AXIS) == 1:
        return False
    return layout.is_replicated(mesh.dim_names.index(AXIS))


def check_layers_differ(
    layouts: Mapping[str, TensorDistAttr], by_rank: Mapping[int, Header]
) -> None:
    """Refuse stages that all count their layers from 0, as a stage with no layer of its own shows.

    Comparing the data would not do: two layers that hold the same values are still two layers.
    """
    shared = [name for name, layout in layouts.items() if is_shared(layout)]
    numbered = set(filter(_LAYER_NUMBER.search, layouts))
    with_own_layers = {
        rank
        for name, layout in layouts.items()
        if not is_shared(layout) and (name in numbered or _spans_stages(layout))
        for rank in layout.process_mesh.process_ids
    }
    for name in filter(numbered.__contains__, shared):
        first, second, *_ = stages_of(mesh := layouts[name].process_mesh)
        if not with_own_layers.issuperset(mesh.process_ids):
            raise ValueError(
                f"Pipeline stages reuse the name {name!r}: it is in {by_rank[first[0]].path} and "
                f"in {by_rank[second[0]].path}. {way_out_of_reuse(name)}"
            )


def way_out_of_reuse(name: str) -> str:
    if match := _LAYER_NUMBER.search(name):
        return (
            "If each stage counts its layers from 0, merge them with "
            f"`reshard convert --renumber {match[1]}`."
        )
    return (
        "Pipeline stages may share a name only for a tied tensor, which is the same in each; "
        "rename it if they hold different ones. Also check that its rule names every cut."
    )


def _spans_stages(layout: TensorDistAttr) -> bool:
    return len(stages_of(layout.process_mesh)) > 1


def _numbered_after(lists: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern for a name: all before its first such number, that number, and the rest."""
    parts = "|".join(re.escape(part.strip(".")) for part in lists)
    return re.compile(rf"((?:.*?\.)??(?:{parts})\.)([0-9]+)((?:\..*)?)", re.DOTALL)
