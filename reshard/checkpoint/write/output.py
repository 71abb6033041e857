"""Which files a checkpoint will have, and writing each of them once, a tensor at a time."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from reshard.checkpoint.format import indexes, ranks
from reshard.checkpoint.format.elements import DTYPES, FLOAT4, file_bytes, packed
from reshard.checkpoint.format.headers import MAX_DIMS, METADATA, SUFFIX
from reshard.checkpoint.format.source import WHOLE
from reshard.checkpoint.format.stored import whole_bytes
from reshard.checkpoint.hosts import Participants
from reshard.checkpoint.write.new_files import NewFile, header_bytes
from reshard.checkpoint.write.side_files import SideFile
from reshard.checkpoint.write.staging import Destination
from reshard.layout.checks import integer
from reshard.layout.mesh import positions
from reshard.layout.spec import TensorSpec, with_layout
from reshard.storage.host import HostArray
from reshard.utils.progress import Bar, progress_bar
from reshard.utils.units import format_bytes

MAX_FILE_BYTES = 2 << 30
MAX_OPEN_FILES = 64
"""A host with more ranks than this writes their files in several rounds."""

BlockReader: TypeAlias = Callable[[str, Sequence[int]], Mapping[int, HostArray]]
"""Gives a tensor's blocks, padded or not, for at least these processes, as `Output.specs` says."""


class OutputFile(NamedTuple):
    name: str
    process: int
    specs: dict[str, TensorSpec]

    @property
    def nbytes(self) -> int:
        """The size of its data, without the header."""
        specs = self.specs.values()
        return sum(file_bytes(s.local_shape(self.process), s.dtype) for s in specs)


class _FileGroup(NamedTuple):
    """Files that this host has open together, and the tensors that all hosts go through."""

    files: Sequence[OutputFile]
    names: list[str]


class Output:
    """A checkpoint to be written. Making one checks the request and touches no file.

    Args:
        file_name: What it is called in a folder. Shards and their index are named after that.
        mode: The most permissions that its files may give.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        specs: Mapping[str, TensorSpec],
        metadata: Mapping[str, str],
        per_rank: bool,
        max_file_bytes: int | None,
        file_name: str = indexes.SINGLE,
        mode: int | None = None,
    ) -> None:
        self.destination, self.per_rank, self.mode = Destination(path, file_name), per_rank, mode
        # Readers such as transformers refuse a file that names no format.
        self.metadata = {"format": "pt", **metadata}
        self.specs = {n: s if per_rank else with_layout(s, WHOLE) for n, s in specs.items()}
        for name, spec in self.specs.items():
            _check_storable(name, spec)
        if per_rank:
            if max_file_bytes is not None:
                raise ValueError("Each rank gets one file, of any size. Leave out the size limit.")
            self.head, self.files = indexes.RANK_INDEX, _rank_files(self.specs)
            if file_name != indexes.SINGLE:
                self.metadata[ranks.FILE_NAME] = file_name
        else:
            is_sharded = not self.destination.is_file and indexes.can_be_sharded(file_name)
            default = MAX_FILE_BYTES if is_sharded else math.inf
            limit = (
                default if max_file_bytes is None else integer(max_file_bytes, "The file size", 1)
            )
            self.files = _shard_files(self.specs, limit, self.destination.single.name)
            self.head = indexes.index_name(file_name) if len(self.files) > 1 else self.files[0].name
            if len(self.files) > 1 and indexes.is_adapter(file_name):
                raise ValueError(
                    "PEFT opens an adapter only as one file. Leave out the size limit."
                )
        if self.destination.is_file and self.head != self.destination.single.name:
            reason = "one for each rank" if per_rank else f"of at most {format_bytes(limit)}"
            raise ValueError(
                f"{path} names one file, but this checkpoint needs {len(self.files)} ({reason}) "
                "and an index. Give a folder."
            )

    @property
    def names(self) -> list[str]:
        return [self.head, *(file.name for file in self.files)]

    def write(
        self,
        read: BlockReader,
        label: str,
        overwrite: bool,
        hosts: Participants,
        processes: Container[int] | None = None,
        side_files: Sequence[SideFile] = (),
    ) -> None:
        """Write and commit. This host writes the files of `processes`, by default all."""
        destination = self.destination
        save_id = destination.save_id = hosts.exchange(destination.save_id)[0]
        first_path = hosts.exchange(str(destination.path))[0]
        rounds = self._rounds(hosts, processes)
        with contextlib.ExitStack() as stack:
            hosts.first(stack.enter_context, destination.saving(overwrite, self.names, side_files))
            if hosts.are_several:
                # Only a host that sees this very folder can find a file with this name in it.
                hosts.first((destination.staging / save_id).touch)
                hosts.each(self._check_shared, save_id, first_path)
                destination.can_rename = hosts.exchange(str(destination.can_rename))[0] == "True"
            mode = hosts.each(destination.mode_for, self.mode)
            total = sum(whole_bytes(self.specs[name]) for r in rounds for name in r.names)
            total += sum(file.nbytes for file in side_files if not file.is_folder)
            bar = stack.enter_context(progress_bar(total, label, wanted=hosts.own == 0))
            with self._removed_on_failure() as create:
                for round_ in rounds:
                    self._write_round(round_, read, lambda p: create(p, mode), save_id, hosts, bar)
                for side_file in side_files:
                    self._write_side_file(side_file, create, bar)
            hosts.first(self._commit, side_files, mode)
            hosts.first(stack.close)

    def _rounds(self, hosts: Participants, processes: Container[int] | None) -> list[_FileGroup]:
        own = [file for file in self.files if processes is None or file.process in processes]
        if not self.per_rank:
            # All hosts help to gather each tensor, and one of them writes every file.
            return [
                _FileGroup([file] if own else [], _widest_first(file.specs)) for file in self.files
            ]
        most = max(map(int, hosts.exchange(str(len(own)))))
        return [
            _FileGroup(own[first : first + MAX_OPEN_FILES], _widest_first(self.specs))
            for first in range(0, most, MAX_OPEN_FILES)
        ]

    def _write_round(
        self,
        round_: _FileGroup,
        read: BlockReader,
        create: Callable[[Path], NewFile],
        save_id: str,
        hosts: Participants,
        bar: Bar,
    ) -> None:
        opened: dict[str, NewFile] = {}

        def start() -> None:
            for file in round_.files:
                opened[file.name] = create(self.destination.first_place(file.name))
                opened[file.name].append(self._header(file, save_id))

        def add(name: str) -> None:
            spec, holders = self.specs[name], [f for f in round_.files if name in f.specs]
            blocks = read(name, [file.process for file in holders])
            for file in holders:
                block = blocks[file.process][tuple(map(slice, spec.local_shape(file.process)))]
                opened[file.name].append(packed(np.ascontiguousarray(block, spec.dtype)).data)

        def finish() -> None:
            for file in opened.values():
                file.finish()

        hosts.each(start)
        for name in round_.names:
            hosts.each(add, name)
            bar.update(whole_bytes(self.specs[name]))
        hosts.each(finish)

    def _write_side_file(
        self, side_file: SideFile, create: Callable[[Path, int | None], NewFile], bar: Bar
    ) -> None:
        path = self.destination.first_place(side_file.name, is_side_file=True)
        if side_file.is_folder:
            if not self.destination.can_rename:
                path.mkdir(exist_ok=True)
            return
        with create(path, self.destination.mode_for(side_file.mode, side_file.name)) as file:
            for data in side_file.content():
                file.append(data)
                bar.update(len(data))

    def _header(self, file: OutputFile, save_id: str) -> bytes:
        metadata = dict(self.metadata)
        if self.head != file.name:
            metadata[ranks.SAVE_ID] = save_id
        if self.per_rank:
            everyone = [other.process for other in self.files]
            metadata |= ranks.rank_metadata(file.process, everyone, file.specs)
        specs = {name: file.specs[name] for name in _widest_first(file.specs)}
        arrays = {name: (s.local_shape(file.process), s.dtype) for name, s in specs.items()}
        return header_bytes(arrays, metadata)

    @contextlib.contextmanager
    def _removed_on_failure(self) -> Iterator[Callable[[Path, int | None], NewFile]]:
        """Yield a function that makes new files. An error closes and deletes all of them."""
        created: list[Path] = []

        def create(path: Path, mode: int | None) -> NewFile:
            file = files.enter_context(NewFile(path, mode))
            created.append(path)
            return file

        try:
            with contextlib.ExitStack() as files:
                yield create
        except BaseException as error:
            for path in created:
                with contextlib.suppress(OSError):
                    path.unlink()
            if isinstance(error, OSError):
                error.add_note(f"The save is abandoned, and {self.destination.path} is as it was.")
            raise

    def _check_shared(self, save_id: str, first_path: str) -> None:
        if not (self.destination.staging / save_id).exists():
            raise FileNotFoundError(
                f"This host's {self.destination.path} is not the {first_path} that host 0 writes "
                "to. Give every host the same path, in a folder that all hosts share."
            )

    def _commit(self, side_files: Sequence[SideFile], mode: int | None) -> None:
        listed = [file.name for file in self.files if file.name != self.head]
        self.destination.commit(
            listed, self.head, self._index if listed else None, side_files, mode
        )

    def _index(self, kept: Mapping[str, str]) -> str:
        if self.per_rank:
            return indexes.rank_index(kept.values())
        weight_map = {name: kept[file.name] for file in self.files for name in file.specs}
        return indexes.shard_index(weight_map, sum(file.nbytes for file in self.files))


def _widest_first(specs: Mapping[str, TensorSpec]) -> list[str]:
    """Return the order of tensors in a file, in which each starts at a multiple of its width."""
    return sorted(specs, key=lambda name: -specs[name].dtype.itemsize)


def _check_storable(name: str, spec: TensorSpec) -> None:
    if name == METADATA:
        raise ValueError(f"safetensors keeps the name {METADATA!r} for itself. Rename the tensor.")
    if spec.dtype not in DTYPES.values():
        raise TypeError(
            f"{name!r} is {spec.dtype}, which safetensors cannot store. "
            f"Convert it to one of {', '.join(map(str, DTYPES.values()))}."
        )
    if spec.ndim > MAX_DIMS:
        raise ValueError(f"{name!r} is past the limit of {MAX_DIMS} dims. Reshape it.")
    if spec.dtype == FLOAT4:
        for shape in map(spec.local_shape, spec.process_mesh.process_ids):
            if not shape or shape[-1] % 2:
                raise ValueError(
                    f"{name!r} would be stored with shape {shape}, but safetensors writes float4 "
                    "in pairs along the last dim. Make that dim even; in per-rank files, cut it "
                    "with unit=2."
                )


def _rank_files(specs: Mapping[str, TensorSpec]) -> list[OutputFile]:
    meshes = {spec.process_mesh for spec in specs.values()}
    if not meshes:
        raise ValueError("There are no tensors, and so no ranks. Save an ordinary checkpoint.")
    return [
        OutputFile(
            f"rank-{rank:05}{SUFFIX}",
            rank,
            {name: spec for name, spec in specs.items() if rank in positions(spec.process_mesh)},
        )
        for rank in sorted({rank for mesh in meshes for rank in mesh.process_ids})
    ]


def _shard_files(specs: Mapping[str, TensorSpec], limit: float, single: str) -> list[OutputFile]:
    """Fill files in order. A tensor that is past the limit gets a file of its own."""
    groups: list[dict[str, TensorSpec]] = [{}]
    size = 0
    for name, spec in specs.items():
        if groups[-1] and size + whole_bytes(spec) > limit:
            groups.append({})
            size = 0
        groups[-1][name] = spec
        size += whole_bytes(spec)
    if len(groups) == 1:
        return [OutputFile(single, 0, groups[0])]
    return [
        OutputFile(
            f"{single.removesuffix(SUFFIX)}-{number:05}-of-{len(groups):05}{SUFFIX}", 0, group
        )
        for number, group in enumerate(groups, 1)
    ]
