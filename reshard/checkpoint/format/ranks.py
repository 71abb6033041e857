"""Per-rank files: the metadata that ours carry, and tensors put together from anyone's."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

import attrs

from reshard.checkpoint.format import stages
from reshard.checkpoint.format.headers import SUFFIX, Header, HeaderEntry, check_same_type
from reshard.checkpoint.format.indexes import FORMAT_VERSION, SINGLE, check_version
from reshard.checkpoint.format.stored import StoredTensor
from reshard.layout.checks import integer, lengths
from reshard.layout.dist_attr import as_dist_attr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.rules import RuleMatch, Rules, choose_rules
from reshard.layout.spec import TensorSpec
from reshard.storage.blocks import shape_of_blocks

PREFIX = "reshard."
VERSION, SAVE_ID, LAYOUT = (PREFIX + key for key in ("format_version", "save_id", "layout"))
FILE_NAME = PREFIX + "file_name"
"""What the ranks are to be called once they are merged, if that is not `SINGLE`."""


def rank_metadata(
    rank: int, ranks: Sequence[int], specs: Mapping[str, TensorSpec]
) -> dict[str, str]:
    """Return what the file of `rank`, one of `ranks`, says about its blocks of `specs`."""
    meshes = list(dict.fromkeys(spec.process_mesh for spec in specs.values()))
    layout = {
        "rank": rank,
        "ranks": list(ranks),
        "meshes": [{"process_ids": m.mesh.tolist(), "dim_names": m.dim_names} for m in meshes],
        "tensors": {
            name: {
                "shape": spec.shape,
                "mesh": meshes.index(spec.process_mesh),
                "placements": str(spec.dist_attr),
            }
            for name, spec in specs.items()
        },
    }
    return {VERSION: FORMAT_VERSION, LAYOUT: json.dumps(layout, separators=(",", ":"))}


def file_name(header: Header) -> str:
    name = header.metadata.get(FILE_NAME, SINGLE)
    if PureWindowsPath(name).name != name or not name.endswith(SUFFIX):
        raise ValueError(f"{header.path} records the file name {name!r}. Copy the file again.")
    return name


def check_one_save(headers: Sequence[Header]) -> None:
    """Refuse files that carry the marks of different saves."""
    saves = {h.metadata[SAVE_ID]: h.path for h in reversed(headers) if SAVE_ID in h.metadata}
    if len(saves) > 1:
        first, second, *_ = sorted(saves.values())
        raise ValueError(
            f"{first} and {second.name} come from different saves. "
            "Copy all files of one save into a folder of their own."
        )


def recorded_tensors(headers: Sequence[Header]) -> dict[str, StoredTensor]:
    """Return the tensors of per-rank files that carry their layout."""
    for header in headers:
        if VERSION not in header.metadata:
            raise ValueError(
                f"{header.path} records no layout, so it is not from the same save as the other "
                "ranks. Restore the original, or move it out of the folder."
            )
        check_version(header.metadata[VERSION], header.path)
    check_one_save(headers)
    by_rank, expected, specs = dict[int, Header](), set[int](), dict[str, TensorSpec]()
    known: dict[str, TensorSpec] = {}
    for header in headers:
        rank, ranks, own = _recorded(header, known)
        if by_rank.setdefault(rank, header) is not header:
            raise ValueError(
                f"{by_rank[rank].path} and {header.path.name} both hold rank {rank}. "
                "Keep one file for each rank."
            )
        expected.update(ranks)
        for name, spec in own.items():
            if specs.setdefault(name, spec) != spec:
                raise ValueError(
                    f"{header.path} and the other ranks disagree on the shape, dtype or layout of "
                    f"{name!r}. Copy all files of one save again."
                )
    expected.update(*(mesh.process_ids for mesh in {s.process_mesh for s in specs.values()}))
    if missing := sorted(expected - set(by_rank)):
        raise FileNotFoundError(
            f"The file of rank {', '.join(map(str, missing[:8]))} is missing from "
            f"{headers[0].path.parent}. Copy all {len(expected)} files of the save there."
        )
    tensors = {}
    for name, spec in sorted(specs.items()):
        entries = _entries(name, spec.process_mesh, by_rank)
        _check_blocks(name, spec, entries, "Copy all files of the save again.")
        tensors[name] = StoredTensor(name, spec, entries)
    return tensors


def described_tensors(by_rank: Mapping[int, Header], source: Rules) -> dict[str, StoredTensor]:
    """Return the tensors of per-rank files whose layouts `source` gives."""
    ndims = {name: e.ndim for header in by_rank.values() for name, e in header.entries.items()}
    choices, unused = choose_rules(source, sorted(ndims.items()))
    chosen = dict(zip(sorted(ndims), choices, strict=True))
    _check_all_apply(source, chosen, unused)
    layouts = {name: stages.on_its_stages(name, c.layout, by_rank) for name, c in chosen.items()}
    stages.check_layers_differ(layouts, by_rank)
    found = {}
    for name, layout in layouts.items():
        pattern, entries = chosen[name].pattern, _entries(name, layout.process_mesh, by_rank)
        try:
            spec = TensorSpec(
                shape_of_blocks(entries, layout), next(iter(entries.values())).dtype, layout
            )
        except ValueError as error:
            raise ValueError(f"Source rule {pattern!r} does not fit {name!r}: {error}") from None
        way_out = (
            f"Check the source rule {pattern!r}; S0(sizes=(...)) names pieces that are not "
            "ceil-sized."
        )
        tensor = StoredTensor(name, spec, entries, is_trusted=False)
        if stages.is_shared(layout):
            way_out = stages.way_out_of_reuse(name)
            tensor = attrs.evolve(tensor, way_out=way_out)
        _check_blocks(name, spec, entries, way_out)
        found[name] = tensor
    return found


def _check_all_apply(source: Rules, chosen: Mapping[str, RuleMatch], unused: str) -> None:
    """Refuse a source rule without effect. Another would cut its tensors, and scramble them."""
    if unused:
        raise ValueError(f"{unused} Correct or remove them, so that no tensor is misread.")
    used = {choice.pattern for choice in chosen.values()}
    for number, (pattern, layout) in enumerate(source.patterns):
        for earlier, other in () if pattern in used else source.patterns[:number]:
            if other != layout and fnmatch.fnmatchcase(pattern, earlier):
                raise ValueError(
                    f"The source rule {pattern!r} has no effect, since {earlier!r} comes before it "
                    "and the first match wins. Put it first, or remove it."
                )


def _recorded(
    header: Header, known: dict[str, TensorSpec]
) -> tuple[int, tuple[int, ...], dict[str, TensorSpec]]:
    """Return a file's rank, all ranks and its specs. `known` saves building one for every rank."""
    try:
        layout = json.loads(header.metadata[LAYOUT])
        meshes = [ProcessMesh(m["process_ids"], m["dim_names"]) for m in layout["meshes"]]
        specs = {}
        for name, entry in header.entries.items():
            fields = layout["tensors"][name]
            attr = as_dist_attr(fields["placements"], meshes[fields["mesh"]])
            spec, wanted = known.get(name), (tuple(fields["shape"]), entry.dtype, attr)
            if spec is None or (spec.shape, spec.dtype, spec.dist_attr) != wanted:
                spec = known[name] = TensorSpec(*wanted)
            specs[name] = spec
        if lost := set(layout["tensors"]) - set(specs):
            raise KeyError(min(lost))
        return integer(layout["rank"], "rank"), lengths(layout["ranks"], "ranks"), specs
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(
            f"The layout that {header.path} records is damaged or does not match its tensors "
            f"({error!r}). Copy the file again."
        ) from None


def _entries(name: str, mesh: ProcessMesh, by_rank: Mapping[int, Header]) -> dict[int, HeaderEntry]:
    for process in mesh.process_ids:
        if process not in by_rank or name not in by_rank[process].entries:
            where = by_rank[process].path if process in by_rank else f"rank {process}"
            raise ValueError(
                f"{name!r} is missing from {where}. Every rank of a tensor's mesh must hold its "
                "block; check that the files come from one save, and that the source mesh calls "
                f"an axis of pipeline stages {stages.AXIS!r}."
            )
    entries = {process: by_rank[process].entries[name] for process in mesh.process_ids}
    check_same_type(name, entries.values())
    return entries


def _check_blocks(
    name: str, spec: TensorSpec, entries: Mapping[int, HeaderEntry], way_out: str
) -> None:
    for process, entry in entries.items():
        if (entry.shape, entry.dtype) != (spec.local_shape(process), spec.dtype):
            raise ValueError(
                f"{name!r} is {entry.dtype} of shape {entry.shape} in {entry.path}, but layout "
                f"{spec.dist_attr} of shape {spec.shape} gives rank {process} {spec.dtype} of "
                f"shape {spec.local_shape(process)}. {way_out}"
            )
