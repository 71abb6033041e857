"""Which processes hold each block, in the words that both SVG and terminal pictures use."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from reshard.drawing.model import Dim, DrawnTensor, Ints, Layout, Look
from reshard.drawing.text import GAP, listed, shown

_LABEL_WIDTH = 14


class Owners:
    """The processes of a layout, sorted by the block and the term that they hold."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dims = sorted(layout.piece_numbers)
        keys = [*(layout.piece_numbers[dim] for dim in self.dims), layout.terms]
        counts = [int(key.max()) + 1 for key in keys]
        self._ids = layout.grid.ids.ravel()[np.lexsort(keys[::-1])].reshape(*counts, -1)
        *self.counts, self.terms, self.copies = self._ids.shape

    def pieces_at(self, position: int) -> dict[int, int]:
        return {dim: int(self.layout.piece_numbers[dim][position]) for dim in self.dims}

    def of(self, pieces: Mapping[int, int]) -> Ints:
        """Return the processes that hold a piece of each dim: a row of replicas for each term."""
        return self._ids[tuple(pieces[dim] for dim in self.dims)]

    def look(self, pieces: Mapping[int, int]) -> Look:
        number = 0
        for dim, count in zip(self.dims, self.counts, strict=True):
            number = number * count + pieces[dim]
        return Look(number, self.copies > 1, self.layout.operator is not None)

    def label(self, pieces: Mapping[int, int]) -> list[str]:
        """Return a block's owners as lines of a formula: `0=4` are replicas, `0+4` a sum."""
        rows, operator = self.of(pieces), self.layout.operator
        terms = [GAP if n is None else listed(rows[n], "=") for n in shown(self.terms, 4, 3)]
        if operator is None:
            return terms
        if operator == "sum" and self.terms > 1:
            bracketed = [f"({term})" if "=" in term else term for term in terms]
            lines = [bracketed[0], *(f"+{term}" for term in bracketed[1:])]
        else:
            lines = [f"{operator}(", *(f"{term}," for term in terms[:-1]), f"{terms[-1]})"]
        packed = lines[:1]
        for line in lines[1:]:
            if len(packed[-1] + line) <= _LABEL_WIDTH:
                packed[-1] += line
            else:
                packed.append(line)
        return packed

    def roles(self, position: int) -> list[str]:
        """Return which term a position holds, and whose copy it is."""
        term, process = self.layout.terms[position], self.layout.grid.ids.flat[position]
        first = self.of(self.pieces_at(position))[term, 0]
        roles = [f"{self.layout.operator} term {term}"] if self.layout.operator else []
        return roles if first == process else [*roles, f"copy of {first}"]


class BlockOwners(Owners):
    """The owners of a tensor, whose blocks have index ranges and sizes."""

    def __init__(self, tensor: DrawnTensor) -> None:
        super().__init__(tensor.layout)
        self.tensor = tensor
        self._sizes = [np.array([sum(map(len, p)) for p in dim.pieces]) for dim in tensor.dims]
        self.padded_shape = tuple(int(sizes.max()) for sizes in self._sizes)

    def shape(self, pieces: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(int(sizes[pieces.get(n, 0)]) for n, sizes in enumerate(self._sizes))

    def index(self, pieces: Mapping[int, int]) -> str:
        """Return the ranges of a block much as NumPy would index it: `[0:3, :]`."""
        dims = enumerate(self.tensor.dims)
        return f"[{', '.join(_ranges(dim.pieces[pieces.get(n, 0)], dim) for n, dim in dims)}]"

    def look(self, pieces: Mapping[int, int]) -> Look:
        shape, look = self.shape(pieces), super().look(pieces)
        if not math.prod(shape):
            return Look(look.number, empty=True)
        return look._replace(short=shape != self.padded_shape)

    def features(self) -> Look:
        """Return every mark that some block of the tensor has."""
        filled = 0 not in self.padded_shape
        return Look(
            0,
            copied=filled and self.copies > 1,
            partial=filled and self.layout.operator is not None,
            short=any(((sizes > 0) & (sizes < sizes.max())).any() for sizes in self._sizes),
            empty=bool(len(self.idle())),
        )

    def idle(self) -> Ints:
        """Return the processes that hold no element."""
        ids = self.layout.grid.ids.ravel()
        empty = np.full(len(ids), 0 in self.padded_shape)
        for dim, numbers in self.layout.piece_numbers.items():
            empty |= self._sizes[dim][numbers] == 0
        return ids[empty]


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _ranges(runs: Sequence[range], dim: Dim) -> str:
    if list(runs) == [range(dim.length)]:
        return ":"
    spans = listed([f"{run.start}:{run.stop}" for run in runs], ", ", most=3)
    return f"({spans})" if len(runs) > 1 else spans
