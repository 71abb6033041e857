"""`Source`: a saved tensor of which any box can be read, and so the blocks of any layout."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from reshard.layout.dist_attr import replicated
from reshard.layout.dtypes import DType
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import Box, TensorSpec, boxes
from reshard.storage.host import HostArray, padded_blocks

WHOLE = replicated(ProcessMesh([0]))
"""The layout of an ordinary checkpoint: one process holds everything."""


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

    @abc.abstractmethod
    def read_into(self, requests: Sequence[tuple[Box, HostArray]]) -> None:
        """Fill each array with a box of the value."""

    @abc.abstractmethod
    def parts(self) -> Iterator[HostArray]:
        """Yield all of the value in non-empty parts, which are small where the format allows."""

    def check_readable(self) -> None:  # noqa: B027
        """Refuse an element type that the format has, but that no tensor can have."""

    def blocks(self, target: TensorSpec, processes: Iterable[int]) -> dict[int, HostArray]:
        """Return those processes' padded blocks in the layout and dtype of `target`.

        Replicas share an array.
        """

        def fill(blocks: dict[int, HostArray]) -> None:
            held = ((blocks[p], box) for p in blocks for box in boxes(target, p))
            self.read_into([(whole, block[at] if at else block) for block, (whole, at) in held])

        return padded_blocks(target, processes, fill)

    def read(self, box: Box | None = None) -> HostArray:
        """Return a box of the value, by default all of it."""
        spans = zip(box or [slice(None)] * len(self.shape), self.shape, strict=True)
        box = tuple(slice(*span.indices(length)[:2]) for span, length in spans)
        value = np.empty([span.stop - span.start for span in box], self.dtype)
        if value.size:
            self.read_into([(box, value)])
        return value
