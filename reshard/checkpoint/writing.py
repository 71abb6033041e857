"""Which files a checkpoint will have, and writing them one tensor at a time."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import secrets
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, TypeAlias

from reshard.checkpoint import indexes, ranks
from reshard.checkpoint.elements import DTYPES, FLOAT4, file_bytes
from reshard.checkpoint.files import (
    MAX_DIMS,
    METADATA,
    SUFFIX,
    Header,
    create_file,
    safetensors_library,
)
from reshard.checkpoint.hosts import Hosts
from reshard.checkpoint.staging import Destination, sync
from reshard.checkpoint.stored import WHOLE, whole_bytes
from reshard.layout.checks import integer
from reshard.layout.mesh import positions
from reshard.layout.spec import TensorSpec, with_layout
from reshard.progress import progress_bar
from reshard.storage.host import HostArray
from reshard.units import format_bytes

MAX_FILE_BYTES = 2 << 30

BlockSource: TypeAlias = Callable[[str, TensorSpec], Mapping[int, HostArray]]
"""Gives this host's blocks of a tensor in a layout, by process id. They may be padded."""


class OutputFile(NamedTuple):
    name: str
    process: int
    specs: dict[str, TensorSpec]

    @property
    def nbytes(self) -> int:
        """The size of its data, without the header."""
        specs = self.specs.values()
        return sum(file_bytes(s.local_shape(self.process), s.dtype) for s in specs)


class Output:
    """A checkpoint to be written. Making one checks the request and touches no file."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        specs: Mapping[str, TensorSpec],
        metadata: Mapping[str, str],
        per_rank: bool,
        max_file_bytes: int | None,
    ) -> None:
        self.destination, self.per_rank = Destination(path), per_rank
        # Readers such as transformers refuse a file that names no format.
        self.metadata = {"format": "pt", **metadata}
        self.specs = {n: s if per_rank else with_layout(s, WHOLE) for n, s in specs.items()}
        for name, spec in self.specs.items():
            _check_storable(name, spec)
        if per_rank:
            if max_file_bytes is not None:
                raise ValueError("Each rank gets one file, of any size. Leave out the size limit.")
            self.head, self.files = indexes.RANK_INDEX, _rank_files(self.specs)
        else:
            default = math.inf if self.destination.is_file else MAX_FILE_BYTES
            limit = (
                default if max_file_bytes is None else integer(max_file_bytes, "The file size", 1)
            )
            self.files = _shard_files(self.specs, limit, self.destination.single.name)
            self.head = indexes.SHARD_INDEX if len(self.files) > 1 else self.files[0].name
        if self.destination.is_file and self.head != self.destination.single.name:
            reason = "one for each rank" if per_rank else f"of at most {format_bytes(limit)}"
            raise ValueError(
                f"{path} names one file, but this checkpoint needs {len(self.files)} ({reason}) "
                "and an index. Give a folder."
            )

    def write(
        self,
        blocks_of: BlockSource,
        label: str,
        overwrite: bool,
        hosts: Hosts,
        processes: Container[int] | None = None,
    ) -> None:
        """Write and commit. This host writes the files of `processes`, by default all."""
        hosts.each(safetensors_library)
        save_id = hosts.exchange(secrets.token_hex(16))[0]
        first_path = hosts.exchange(str(self.destination.path))[0]
        own = [file for file in self.files if processes is None or file.process in processes]
        files_of = collections.defaultdict(list)
        for file in own:
            for name in file.specs:
                files_of[name].append(file)
        headers: dict[str, Header] = {}

        def header_of(file: OutputFile) -> Header:
            if file.name not in headers:
                headers[file.name] = self._create(file, save_id)
            return headers[file.name]

        def write_tensor(name: str) -> None:
            blocks = blocks_of(name, self.specs[name])
            for file in files_of[name]:
                entry = header_of(file).entries[name]
                entry.fill(blocks[file.process][tuple(map(slice, entry.shape))])

        def finish() -> None:
            for file in own:
                sync(header_of(file).path)

        with contextlib.ExitStack() as stack:
            hosts.first(stack.enter_context, self.destination.saving(overwrite))
            if hosts.are_several:
                # Only a host that sees this very folder can find a file with this name in it.
                hosts.first((self.destination.staging / save_id).touch)
                hosts.each(self._check_shared, save_id, first_path)
            total = sum(map(whole_bytes, self.specs.values()))
            bar = stack.enter_context(progress_bar(total, label, wanted=hosts.own == 0))
            for name, spec in self.specs.items():
                hosts.each(self._writing, write_tensor, name)
                bar.update(whole_bytes(spec))
            hosts.each(self._writing, finish)
            hosts.first(self._commit)
            hosts.first(stack.close)

    def _create(self, file: OutputFile, save_id: str) -> Header:
        metadata = dict(self.metadata)
        if self.head != file.name:
            metadata[ranks.SAVE_ID] = save_id
        if self.per_rank:
            everyone = [other.process for other in self.files]
            metadata |= ranks.rank_metadata(file.process, everyone, file.specs)
        arrays = {name: (s.local_shape(file.process), s.dtype) for name, s in file.specs.items()}
        return create_file(self.destination.staging / file.name, arrays, metadata)

    def _check_shared(self, save_id: str, first_path: str) -> None:
        if not (self.destination.staging / save_id).exists():
            raise FileNotFoundError(
                f"This host's {self.destination.path} is not the {first_path} that host 0 writes "
                "to. Give every host the same path, in a folder that all hosts share."
            )

    def _writing(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except OSError as error:
            error.add_note(f"The save is abandoned, and {self.destination.path} is as it was.")
            raise

    def _commit(self) -> None:
        if self.head == self.files[0].name:
            self.destination.commit([], self.head, None)
        else:
            self.destination.commit([file.name for file in self.files], self.head, self._index)

    def _index(self, kept: Mapping[str, str]) -> str:
        if self.per_rank:
            return indexes.rank_index(kept.values())
        weight_map = {name: kept[file.name] for file in self.files for name in file.specs}
        return indexes.shard_index(weight_map, sum(file.nbytes for file in self.files))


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
        OutputFile(f"model-{number:05}-of-{len(groups):05}{SUFFIX}", 0, group)
        for number, group in enumerate(groups, 1)
    ]
