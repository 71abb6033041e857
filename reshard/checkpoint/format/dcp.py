"""The sharded safetensors of PyTorch's distributed checkpoints (DCP).

Each rank writes its blocks to `shard-00001-model-00001-of-00002.safetensors` and so on, with no
index. A file's metadata says where in its tensor each block starts. Nothing records a tensor's
shape, which is the box around its blocks. Of replicas, only one is written.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reshard.checkpoint.format.headers import Header, HeaderEntry, check_same_type
from reshard.checkpoint.format.source import WHOLE
from reshard.checkpoint.format.stored import StoredTensor
from reshard.layout.checks import lengths
from reshard.layout.spec import TensorSpec

PREFIX = "DCP_"
_OFFSETS = PREFIX + "SHARDING_INFO"
_NAME = re.compile(r"shard-[0-9]+-model-([0-9]+)-of-([0-9]+)\.safetensors")


def is_named_as_shard(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def records_offsets(header: Header) -> bool:
    return _OFFSETS in header.metadata


def holds_blocks(header: Header) -> bool:
    """Whether a file has only one rank's share of a checkpoint."""
    if not records_offsets(header):
        return False
    if (
        is_named_as_shard(header.path)
        and sum(map(is_named_as_shard, header.path.parent.iterdir())) > 1
    ):
        return True
    return any(map(any, _offsets(header).values()))


def recorded_tensors(headers: Sequence[Header]) -> dict[str, StoredTensor]:
    """Return the tensors of all ranks' files, after checking that the blocks fill each once."""
    _check_file_numbers([header.path for header in headers])
    blocks = collections.defaultdict(list)
    for header in headers:
        for name, offsets in _offsets(header).items():
            blocks[name].append((header.entries[name], offsets))
    return {name: _tensor(name, *zip(*blocks[name], strict=True)) for name in sorted(blocks)}


def _check_file_numbers(files: Sequence[Path]) -> None:
    """Refuse a missing file of the model. A missing rank may have had nothing to write."""
    found = {(int(m[1]), int(m[2])) for file in files if (m := _NAME.fullmatch(file.name))}
    counts = sorted({count for _, count in found})
    if len(counts) > 1:
        raise ValueError(
            f"{files[0].parent} holds shards of a model in {counts[0]} files and of one in "
            f"{counts[1]}, so they come from different saves. Keep those of one save there."
        )
    if counts and len(found) < counts[0]:
        missing = next(n for n in range(1, counts[0] + 1) if (n, counts[0]) not in found)
        raise FileNotFoundError(
            f"The files shard-*-model-{missing:05}-of-{counts[0]:05}.safetensors are missing from "
            f"{files[0].parent}. Copy all files of the save there."
        )


def _offsets(header: Header) -> dict[str, tuple[int, ...]]:
    try:
        fields = json.loads(header.metadata[_OFFSETS])
        found = {name: lengths(fields[name]["saved_offsets"], "offsets") for name in header.entries}
        for name, offsets in found.items():
            if len(offsets) != header.entries[name].ndim:
                raise ValueError(f"{name!r} has the offsets {offsets}")
        return found
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(
            f"The offsets that {header.path} records are missing, damaged or do not match its "
            f"tensors ({error!r}). Copy the file again."
        ) from None


def _tensor(
    name: str, entries: Sequence[HeaderEntry], offsets: Sequence[tuple[int, ...]]
) -> StoredTensor:
    check_same_type(name, entries)
    first = entries[0]
    ends = [
        [start + length for start, length in zip(starts, entry.shape, strict=True)]
        for starts, entry in zip(offsets, entries, strict=True)
    ]
    spec = TensorSpec([max(column) for column in zip(*ends, strict=True)], first.dtype, WHOLE)
    starts, stops = (
        np.array(x, np.int64).reshape(len(entries), first.ndim) for x in (offsets, ends)
    )
    for number, entry in enumerate(entries):
        low, high = (
            np.maximum(starts[:number], starts[number]),
            np.minimum(stops[:number], stops[number]),
        )
        for other in np.flatnonzero((low < high).all(axis=1)).tolist():
            raise ValueError(
                f"The blocks of {name!r} in {entries[other].path} and {entry.path.name} overlap, "
                "so they come from different saves. Keep the files of one save there."
            )
    if (stops - starts).prod(axis=1).sum() != np.prod(spec.shape):
        raise FileNotFoundError(
            f"The blocks of {name!r} in {first.path.parent} leave a gap in its shape "
            f"{spec.shape}, so a rank's file is missing. Copy all files of the save there."
        )
    return StoredTensor(name, spec, dict(enumerate(entries)), offsets=dict(enumerate(offsets)))
