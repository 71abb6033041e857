"""Writing a stored checkpoint anew, in other layouts or another dtype, without devices."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from reshard.checkpoint.elements import cast
from reshard.checkpoint.hosts import Hosts
from reshard.checkpoint.side_files import SideFile
from reshard.checkpoint.stored import StoredTensor
from reshard.checkpoint.writing import Output
from reshard.layout import dtypes
from reshard.layout.dtypes import DType
from reshard.layout.spec import TensorSpec
from reshard.storage.host import HostArray


def with_floats_as(spec: TensorSpec, dtype: DType | None) -> TensorSpec:
    if dtype is None or dtypes.kind(spec.dtype) != "float":
        return spec
    return TensorSpec(spec.shape, dtype, spec.dist_attr)


def convert(
    tensors: Mapping[str, StoredTensor],
    output: Output,
    side_files: Sequence[SideFile],
    overwrite: bool,
) -> None:
    """Write `output` from stored tensors, and warn of those that a cast made infinite or NaN."""
    overflowed: set[str] = set()

    def read(name: str, processes: Sequence[int]) -> Mapping[int, HostArray]:
        tensor, spec = tensors[name], output.specs[name]
        blocks = tensor.blocks(spec, processes) if processes else {}
        # The source is read again only in the rare case that the result has such a value.
        is_suspect = spec.dtype != tensor.dtype and not _are_finite(blocks.values())
        if is_suspect and _overflows(tensor, spec.dtype):
            overflowed.add(name)
        return blocks

    output.write_from(read, "convert", overwrite, Hosts(), side_files=side_files)
    if overflowed:
        name = min(overflowed)
        others = f" and {len(overflowed) - 1} more" * (len(overflowed) > 1)
        warnings.warn(
            f"Some values of {name!r}{others} do not fit in {output.specs[name].dtype}, and are "
            "now infinite or NaN. Use a dtype with a wider range, such as bfloat16.",
            stacklevel=2,
        )


def _are_finite(blocks: Iterable[HostArray]) -> bool:
    with np.errstate(invalid="ignore"):
        return all(np.isfinite(block).all() for block in {id(b): b for b in blocks}.values())


def _overflows(tensor: StoredTensor, dtype: DType) -> bool:
    with np.errstate(invalid="ignore"):
        return any((np.isfinite(p) & ~np.isfinite(cast(p, dtype))).any() for p in tensor.parts())
