"""What one mesh axis does to a tensor: nothing, cut it, or hold the terms of a reduction."""

from __future__ import annotations

import enum
import functools
from typing import Any

import attrs

from reshard.layout.checks import integer, lengths
from reshard.utils.caches import cached


class ReduceType(enum.StrEnum):
    """How the terms of a `Partial` combine. Its name, in any case, serves as well."""

    SUM = "sum"
    AVG = "avg"
    MAX = "max"
    MIN = "min"
    PROD = "prod"
    ANY = "any"
    ALL = "all"

    @classmethod
    def _missing_(cls, value: object) -> ReduceType:
        name = value.strip().upper() if isinstance(value, str) else ""
        name = "PROD" if name == "PRODUCT" else name  # As PyTorch's DTensor has it.
        if name in cls.__members__:
            return cls[name]
        raise ValueError(f"Unknown reduce type {value!r}. Use one of {', '.join(cls)}.")


class Placement:
    """The base of `Replicated`, `Shard` and `Partial`. `str` gives the text form."""

    __slots__ = ()

    def is_replicated(self) -> bool:
        return isinstance(self, Replicated)

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@attrs.frozen(cache_hash=True)
class Replicated(Placement):
    """Every process along this mesh axis holds the same data."""

    def __str__(self) -> str:
        return "R"


def _reduce_type(value: ReduceType | str) -> ReduceType:
    return ReduceType(value)


@attrs.frozen(cache_hash=True, repr=False)
class Partial(Placement):
    """Each process holds one term; the tensor is their reduction along this mesh axis."""

    reduce_type: ReduceType = attrs.field(default=ReduceType.SUM, converter=_reduce_type)

    def __str__(self) -> str:
        return "P" if self.reduce_type is ReduceType.SUM else f"P({self.reduce_type})"

    def __repr__(self) -> str:
        return f"Partial({self.reduce_type.value!r})"


def _integer_field(name: str, least: int | None, **keywords: Any) -> Any:
    return attrs.field(converter=functools.partial(integer, name=name, least=least), **keywords)


def _lengths_field(name: str) -> Any:
    converter = attrs.converters.optional(functools.partial(lengths, name=name))
    return attrs.field(default=None, converter=converter, kw_only=True)


@attrs.frozen(cache_hash=True, repr=False)
class Shard(Placement):
    """Tensor dim `dim` is cut along this mesh axis, into ceil-sized pieces by default.

    Args:
        dim: The tensor dim; negative dims count from the end.
        shard_order: Where several axes cut one dim, the lower order cuts first.
        split_factor: See the dim as this many equal sections, and cut each.
        sections: The lengths of unequal sections, each of which is cut.
        unit: Cut only at multiples of this length, such as the size of a head. The last block
            of the dim, or of each section, may be shorter.
        sizes: The length of each process's piece, named outright. With `split_factor`, they are
            the pieces of each section.
    """

    dim: int = _integer_field("Shard's dim", None)
    shard_order: int = _integer_field("shard_order", 0, default=0, kw_only=True)
    split_factor: int = _integer_field("split_factor", 1, default=1, kw_only=True)
    sections: tuple[int, ...] | None = _lengths_field("sections")
    unit: int = _integer_field("unit", 1, default=1, kw_only=True)
    sizes: tuple[int, ...] | None = _lengths_field("sizes")

    def __attrs_post_init__(self) -> None:
        if self.sections == () or self.sizes == ():
            raise ValueError(f"{self!r} lists no lengths. Give at least one, or leave it out.")
        if self.sections and self.split_factor > 1:
            raise ValueError(f"{self!r} names its sections twice. Give sections or split_factor.")
        if self.sizes and (self.sections or self.unit > 1):
            raise ValueError(
                f"{self!r} names its pieces outright with sizes. "
                "Leave out sections and unit, or leave out sizes."
            )

    def _settings(self) -> dict[str, Any]:
        fields = attrs.fields(Shard)[1:]
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    def __str__(self) -> str:
        words = [
            f"{TEXT_KEYS[name]}={value}".replace(" ", "").replace(",)", ")")
            for name, value in self._settings().items()
        ]
        return f"S{self.dim}({','.join(words)})" if words else f"S{self.dim}"

    def __repr__(self) -> str:
        return f"Shard({self.dim}{''.join(f', {k}={v}' for k, v in self._settings().items())})"


TEXT_KEYS = {
    "shard_order": "order",
    "split_factor": "split",
    "sections": "sections",
    "unit": "unit",
    "sizes": "sizes",
}


@cached(4096)
def shard_on(shard: Shard, dim: int, order: int = 0) -> Shard:
    """Return the same kind of cut on another dim or at another place in the order."""
    return attrs.evolve(shard, dim=dim, shard_order=order)
