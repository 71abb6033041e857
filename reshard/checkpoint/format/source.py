"""`Source`: a saved tensor of which any box can be read, and so the blocks of any layout."""

from __future__ import annotations

import abc
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from reshard.collectives.reductions import PROD, SUM, identity
from reshard.layout.dist_attr import replicated
from reshard.layout.dtypes import DType
from reshard.layout.mesh import ProcessMesh, position_of
from reshard.layout.spec import Box, TensorSpec, boxes
from reshard.storage.host import HostArray

WHOLE = replicated(ProcessMesh([0]))
"""The layout of an ordinary checkpoint: one process holds everything."""
LARGE_BYTES = 1 << 20
_ALIGNMENT, _SKEW = 16, 8


@attrs.frozen
class Source(abc.ABC):
    name: str
    spec: TensorSpec

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def unreadable_type(self) -> str | None:
        """The name of its element type, if no tensor can have that."""
        return None

    @abc.abstractmethod
    def read_into(self, requests: Sequence[tuple[Box, HostArray]]) -> None:
        """Fill each array with a box of the value."""

    @abc.abstractmethod
    def parts(self) -> Iterator[HostArray]:
        """Yield all of the value in non-empty parts, which are small where the format allows."""

    def check_readable(self) -> None:
        if self.unreadable_type:
            raise ValueError(
                f"{self.name!r} is {self.unreadable_type}, a valid type that reshard cannot read. "
                "Load the other tensors by naming them, in a dict of targets or in like=, or have "
                "the tool that wrote it use a wider type."
            )

    def blocks(self, target: TensorSpec, processes: Iterable[int]) -> dict[int, HostArray]:
        """Return those processes' padded blocks in the layout and dtype of `target`.

        Replicas share an array.
        """
        keys = {}
        for process in processes:
            term = target.geometry.term_numbers[position_of(target.process_mesh, process)]
            is_value = not term or target.geometry.reduce_type not in (SUM, PROD)
            keys[process] = target.ranges(process), is_value
        holders = {key: process for process, key in keys.items()}
        zeros = zero_blocks(target.block_shape, target.dtype, len(holders))
        blocks = dict(zip(holders, zeros, strict=True))
        requests: list[tuple[Box, HostArray]] = []
        for (ranges, is_value), process in holders.items():
            block = blocks[ranges, is_value]
            for whole, local in boxes(target, process):
                if is_value:
                    requests.append((whole, block[local] if local else block))
                else:
                    block[local] = identity(target.geometry.reduce_type or SUM, target.dtype)
        self.read_into(requests)
        return {process: blocks[key] for process, key in keys.items()}

    def read(self, box: Box | None = None) -> HostArray:
        """Return a box of the value, by default all of it."""
        spans = zip(box or [slice(None)] * len(self.shape), self.shape, strict=True)
        box = tuple(slice(*span.indices(length)[:2]) for span, length in spans)
        value = np.empty([span.stop - span.start for span in box], self.dtype)
        if value.size:
            self.read_into([(box, value)])
        return value


def zero_blocks(shape: tuple[int, ...], dtype: DType, count: int) -> list[HostArray]:
    """Return arrays, cut from one allocation, that a device copies and does not adopt.

    A CPU device adopts memory that is aligned as its own is. It does not own such a buffer, so a
    step that is given it as a donation could not reuse it.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    step = nbytes + -nbytes % _ALIGNMENT
    size = count * step + _ALIGNMENT
    if sys.platform == "linux" and size > LARGE_BYTES:
        # Faulting pages in one by one would be most of the cost of a load.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        memory = np.frombuffer(pages, np.uint8)
    else:
        memory = np.zeros(size, np.uint8)
    first = (_SKEW - memory.ctypes.data) % _ALIGNMENT
    return [np.ndarray(shape, dtype, memory, first + n * step) for n in range(count)]
