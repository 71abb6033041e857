"""`Options`: the machine that a plan is for, and what it may spend."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from reshard.layout.checks import integer
from reshard.layout.dtypes import DType, as_dtype
from reshard.machine import Machine, Topology, default_machine


def _count_field(name: str, least: int, default: int | None) -> Any:
    check = functools.partial(integer, name=name, least=least)
    converter = attrs.converters.optional(check) if default is None else check
    return attrs.field(default=default, converter=converter)


def _machine(value: Any) -> Machine:
    if not isinstance(value, Machine):
        raise TypeError(f"machine must be a Machine(...) or Machine.named(...), got {value!r}.")
    return value


def _accumulate_dtype(value: Any) -> DType | None:
    dtype = None if value is None else as_dtype(value)
    if dtype is not None and dtype != np.float32:
        raise ValueError(f"accumulate_dtype is 'float32' or None, got {value!r}.")
    return dtype


_ALL_REDUCES = ("auto", "native", "circulant", "pipelined")


@attrs.frozen(kw_only=True, cache_hash=True)
class Options:
    """How moves are planned and run.

    Args:
        machine: The hardware to plan for. By default, that of the platform at hand.
        topology: Links that replace the machine's.
        max_scratch_bytes: The most that a device may need beyond the source and the target.
        accumulate_dtype: "float32" makes sums of narrower floats accumulate in it.
        combine_bytes: The most bytes in a collective that several tensors share; 0 for none.
        combine_count: The most tensors that share a collective; 0 for none.
        all_reduce: "auto", "native", "circulant" or "pipelined".
        chunk_bytes: The size of a pipelined all-reduce's chunks; 0 for one chunk.
    """

    machine: Machine = attrs.field(factory=default_machine, converter=_machine)
    topology: Topology = attrs.field(
        default=attrs.Factory(lambda self: self.machine.topology, takes_self=True), repr=False
    )
    max_scratch_bytes: int | None = _count_field("max_scratch_bytes", 0, None)
    accumulate_dtype: DType | None = attrs.field(default=None, converter=_accumulate_dtype)
    combine_bytes: int = _count_field("combine_bytes", 0, 4 << 20)
    combine_count: int = _count_field("combine_count", 0, 256)
    all_reduce: str = "auto"
    chunk_bytes: int = _count_field("chunk_bytes", 0, 1 << 20)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "machine", attrs.evolve(self.machine, topology=self.topology))
        if self.all_reduce not in _ALL_REDUCES:
            raise ValueError(f"all_reduce is one of {_ALL_REDUCES}, got {self.all_reduce!r}.")


def options_or_default(options: Options | None) -> Options:
    if options is None:
        return _default_options(default_machine())
    if not isinstance(options, Options):
        raise TypeError(f"options must be an Options(...), got {options!r}.")
    return options


@functools.cache
def _default_options(machine: Machine) -> Options:
    return Options(machine=machine)
