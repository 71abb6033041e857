"""`reshard inspect` and `reshard convert`. Neither starts a JAX backend."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from typing import Any

from reshard.checkpoint import convert
from reshard.checkpoint.format import stages
from reshard.checkpoint.format.elements import FLOATS, UNREADABLE_BITS
from reshard.checkpoint.format.indexes import SINGLE
from reshard.checkpoint.format.stored import Checkpoint, whole_bytes
from reshard.checkpoint.read.open_files import open_checkpoint
from reshard.checkpoint.read.overwrites import retried
from reshard.checkpoint.write.new_files import mode_of
from reshard.checkpoint.write.output import Output, OutputFile
from reshard.checkpoint.write.side_files import (
    ModelFolder,
    SideFile,
    model_folder,
    side_files_to_write,
)
from reshard.cli.moves import parse_size
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.paths import local_path
from reshard.layout.rules import Rules, layouts_by_rules
from reshard.layout.spec import TensorSpec, with_layout
from reshard.layout.text import parse_mesh
from reshard.utils.units import counted, format_bytes, format_table


def add_commands(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="list a checkpoint's tensors and layouts")
    convert = commands.add_parser(
        "convert",
        help="split a checkpoint into per-rank files, cut them anew, or merge them",
        description="Write one file for each process of --mesh. Without a mesh, or with a mesh of "
        "one process, write an ordinary checkpoint of whole tensors. The rest of the "
        "model's folder, such as config.json, is copied.",
    )
    inspect.set_defaults(command=_inspect)
    convert.set_defaults(command=_convert)
    for parser in (inspect, convert):
        add = parser.add_argument
        add("checkpoint", help="a .safetensors file, an index file or a folder")
        add("--rules", metavar="FILE", help="a TOML file that gives each tensor's layout")
        add("--mesh", help="the mesh for those rules, such as tp=4 or dp=2,tp=4")
        add("--source-mesh", metavar="MESH", help="the mesh of another tool's per-rank files")
        add("--source-rules", metavar="FILE", help="how those are cut; default: as in --rules")
        add(
            "--renumber",
            action="append",
            default=[],
            metavar="NAME",
            help="count NAME.0, NAME.1 and so on through the pipeline stages (the source mesh's "
            "axis pp), if each starts at 0; NAME is often layers",
        )
    add = convert.add_argument
    add("destination", help="a folder, or a .safetensors file to merge into")
    add("--dtype", choices=FLOATS, metavar="DTYPE", help="cast all floats, such as to bfloat16")
    add("--max-file-size", type=parse_size, metavar="SIZE", help="when merging; default: 2GiB")
    add("--overwrite", action="store_true", help="replace a checkpoint at the destination")
    add("--dry-run", action="store_true", help="check everything and list the files; write nothing")


def _opened(arguments: argparse.Namespace) -> tuple[Checkpoint, dict[str, TensorSpec] | None]:
    """Return the checkpoint, and its tensors under the rules if there are any."""
    rules = source = None
    if arguments.source_mesh or arguments.source_rules:
        file = arguments.source_rules or arguments.rules
        if not (file and arguments.source_mesh):
            raise ValueError("Give --source-mesh, such as tp=4, together with --source-rules FILE.")
        source = Rules.from_toml(file, parse_mesh(arguments.source_mesh))
    if arguments.renumber and not source:
        raise ValueError("Give --renumber together with a --source-mesh such as tp=2,pp=4.")
    rules_are_for_source = source and not arguments.source_rules
    if arguments.mesh or (arguments.rules and not rules_are_for_source):
        if not (arguments.rules and arguments.mesh):
            raise ValueError("Give --mesh, such as tp=4, together with --rules FILE.")
        rules = Rules.from_toml(arguments.rules, parse_mesh(arguments.mesh))
    checkpoint = open_checkpoint(arguments.checkpoint, source, arguments.renumber)
    if rules is None:
        return checkpoint, None
    tensors = checkpoint.tensors.items()
    pairs = zip(tensors, layouts_by_rules(rules, tensors), strict=True)
    return checkpoint, {name: with_layout(tensor.spec, layout) for (name, tensor), layout in pairs}


def _inspect(arguments: argparse.Namespace) -> None:
    checkpoint, targets = retried(lambda: _opened(arguments), arguments.checkpoint)
    stored = {name: tensor.spec for name, tensor in checkpoint.tensors.items()}
    rows: list[list[object]] = [["tensor", "dtype", "shape", "size"]]
    rows[0] += ["stored as"] * checkpoint.is_per_rank + ["layout", "per device"] * bool(targets)
    for name in sorted(stored, key=_in_counting_order):
        spec, tensor = stored[name], checkpoint.tensors[name]
        shape = "x".join(map(str, spec.shape)) or "scalar"
        dtype = (
            f"{tensor.code} (cannot be loaded)" if tensor.code in UNREADABLE_BITS else spec.dtype
        )
        row = [name if name.isprintable() else repr(name), dtype, shape]
        rows.append([*row, format_bytes(tensor.nbytes)])
        if checkpoint.is_per_rank:
            rows[-1].append(spec.dist_attr)
        if targets:
            rows[-1] += [targets[name].dist_attr, format_bytes(targets[name].block_bytes)]
    print(format_table(rows, indent=""))
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    meshes = [spec.process_mesh for spec in stored.values() if checkpoint.is_per_rank]
    if any(stages.AXIS in mesh.dim_names for mesh in meshes) and arguments.source_mesh:
        meshes = [parse_mesh(arguments.source_mesh)]  # Each tensor's own has only its stages.
    print(f"\n{_summary(len(stored), size, len(checkpoint.files), meshes)}")
    if targets:
        mesh = describe_mesh(next(iter(targets.values())).process_mesh)
        held = format_bytes(sum(spec.block_bytes for spec in targets.values()))
        print(f"on {mesh} each device holds {held}, padding included")


def _convert(arguments: argparse.Namespace) -> None:
    retried(lambda: _convert_once(arguments), arguments.checkpoint)


def _convert_once(arguments: argparse.Namespace) -> None:
    checkpoint, targets = _opened(arguments)
    source = local_path(arguments.checkpoint)
    convert.check_source(source, checkpoint)
    specs = targets or {name: tensor.spec for name, tensor in checkpoint.tensors.items()}
    dtype = FLOATS.get(arguments.dtype)
    specs = {name: convert.with_floats_as(spec, dtype) for name, spec in specs.items()}
    per_rank = any(spec.process_mesh.size > 1 for spec in (targets or {}).values())
    output = Output(
        arguments.destination,
        specs,
        checkpoint.metadata,
        per_rank,
        arguments.max_file_size,
        checkpoint.file_name,
        mode_of(checkpoint.files) if checkpoint.files else None,
    )
    output.destination.check(arguments.overwrite)
    tensors = {name: tensor.verified() for name, tensor in checkpoint.tensors.items()}
    beside, side_files, folder = ModelFolder([], []), [], output.destination.folder
    if not output.destination.is_file:
        beside = model_folder(source, checkpoint, folder)
    if not output.destination.is_file or output.head == SINGLE:
        side_files = side_files_to_write(beside.to_copy, folder, dtype, arguments.overwrite)
    convert.check_names(output, side_files)
    if arguments.dry_run:
        convert.check_casts(tensors, output)
    else:
        convert.convert(tensors, output, side_files, arguments.overwrite)
    meshes = [spec.process_mesh for spec in specs.values() if per_rank]
    summary = _summary(len(specs), sum(map(whole_bytes, specs.values())), len(output.files), meshes)
    print(f"{'would write' if arguments.dry_run else 'wrote'} {arguments.destination}: {summary}")
    copied = [file for file in side_files if not file.is_folder]
    if arguments.dry_run:
        files: list[OutputFile | SideFile] = [*output.files, *copied]
        print(format_table([[file.name, format_bytes(file.nbytes)] for file in files]))
    elif copied:
        tops = ("".join(file.name.partition("/")[:2]) for file in copied)
        print(f"copied {', '.join(dict.fromkeys(tops))}")
    if beside.left_out:
        names = ", ".join(file.name for file in beside.left_out)
        print(f"left out, as other versions of these weights: {names}")


def _summary(tensors: int, size: int, files: int, meshes: Iterable[ProcessMesh]) -> str:
    """Describe a checkpoint in one line. Only per-rank files have meshes."""
    text = f"{counted(tensors, 'tensor')}, {format_bytes(size)}, in "
    if names := dict.fromkeys(map(describe_mesh, meshes)):
        return f"{text}{counted(files, 'per-rank file')} on {' and '.join(names)}"
    return text + counted(files, "file")


def _in_counting_order(name: str) -> str:
    """Return a key that sorts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)
