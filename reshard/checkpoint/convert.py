"""Writing a stored checkpoint anew, in other layouts or another dtype, without devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from reshard.checkpoint.format.elements import cast, check_cast
from reshard.checkpoint.format.stored import Checkpoint, StoredTensor
from reshard.checkpoint.hosts import Participants
from reshard.checkpoint.write.links import check_link
from reshard.checkpoint.write.output import Output
from reshard.checkpoint.write.side_files import SideFile
from reshard.layout import dtypes
from reshard.layout.dtypes import DType
from reshard.layout.spec import TensorSpec
from reshard.storage.host import HostArray


def with_floats_as(spec: TensorSpec, dtype: DType | None) -> TensorSpec:
    if dtype is None or dtypes.kind(spec.dtype) != "float":
        return spec
    return TensorSpec(spec.shape, dtype, spec.dist_attr)


def check_source(path: Path, checkpoint: Checkpoint) -> None:
    """Refuse tensors that cannot be read, and links out of the folder that `path` does not name."""
    for tensor in checkpoint.tensors.values():
        tensor.check_readable()
    for file in checkpoint.files:
        if file != path:
            check_link(file, path if path.is_dir() else path.parent)


def check_names(output: Output, side_files: Sequence[SideFile]) -> None:
    for file in side_files:
        if file.name in output.names:
            raise FileExistsError(
                f"{file.source} is no part of the checkpoint, but has the name of a file to be "
                "written. Rename it, or move it out of the folder."
            )


def check_casts(tensors: Mapping[str, StoredTensor], output: Output) -> None:
    """Refuse a value that does not fit its new dtype, as `convert` does, but write nothing."""
    for name, tensor in tensors.items():
        dtype = output.specs[name].dtype
        for part in tensor.parts() if dtype != tensor.dtype else ():
            check_cast(name, part, cast(part, dtype))


def convert(
    tensors: Mapping[str, StoredTensor],
    output: Output,
    side_files: Sequence[SideFile],
    overwrite: bool,
) -> None:
    """Write `output` from stored tensors. An error leaves the destination as it was."""

    def read(name: str, processes: Sequence[int]) -> Mapping[int, HostArray]:
        return tensors[name].blocks(output.specs[name], processes)

    output.write(read, "convert", overwrite, Participants(), side_files=side_files)
