"""`Options`: the machine that a plan is for, and what it may spend."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from reshard.hardware.machine import (
    Machine,
    Topology,
    as_found,
    as_topology,
    completed,
    default_machine,
)
from reshard.layout.checks import integer
from reshard.layout.dtypes import DType, as_dtype
from reshard.utils.caches import cached


def _accumulate_dtype(value: Any) -> DType | None:
    dtype = None if value is None else as_dtype(value)
    if dtype is not None and dtype != np.float32:
        raise ValueError(f"accumulate_dtype is 'float32' or None, got {value!r}.")
    return dtype


_ALL_REDUCES = ("auto", "native", "circulant", "pipelined")


@attrs.frozen(kw_only=True, init=False)
class Options:
    """How moves are planned and run.

    Args:
        machine: The hardware to plan for. By default, the devices at hand.
        topology: Figures that replace those of the machine's links.
        max_scratch_bytes: The most that a device may need beyond the source and the target.
        accumulate_dtype: "float32" makes sums of narrower floats accumulate in it.
        combine_bytes: The most bytes in a collective that several tensors share; 0 for none.
        combine_count: The most tensors that share a collective; 0 for none.
        all_reduce: "auto", "native", "circulant" or "pipelined".
        chunk_bytes: The size of a pipelined all-reduce's chunks; 0 for one chunk.
    """

    machine: Machine
    max_scratch_bytes: int | None
    accumulate_dtype: DType | None
    combine_bytes: int
    combine_count: int
    all_reduce: str
    chunk_bytes: int

    def __init__(
        self,
        *,
        machine: Any = attrs.NOTHING,
        topology: Any = attrs.NOTHING,
        max_scratch_bytes: int | None = None,
        accumulate_dtype: Any = None,
        combine_bytes: int = 4 << 20,
        combine_count: int = 256,
        all_reduce: str = "auto",
        chunk_bytes: int = 1 << 20,
    ) -> None:
        machine = default_machine() if machine is attrs.NOTHING else machine
        if not isinstance(machine, Machine):
            raise TypeError(
                f"machine must be a Machine(...) or Machine.named(...), got {machine!r}."
            )
        if all_reduce not in _ALL_REDUCES:
            raise ValueError(f"all_reduce is one of {_ALL_REDUCES}, got {all_reduce!r}.")
        if max_scratch_bytes is not None:
            max_scratch_bytes = integer(max_scratch_bytes, "max_scratch_bytes", 0)
        self.__attrs_init__(
            machine=machine
            if topology is attrs.NOTHING
            else attrs.evolve(machine, topology=completed(as_topology(topology), machine)),
            max_scratch_bytes=max_scratch_bytes,
            accumulate_dtype=_accumulate_dtype(accumulate_dtype),
            combine_bytes=integer(combine_bytes, "combine_bytes", 0),
            combine_count=integer(combine_count, "combine_count", 0),
            all_reduce=all_reduce,
            chunk_bytes=integer(chunk_bytes, "chunk_bytes", 0),
        )

    @property
    def topology(self) -> Topology:
        return self.machine.topology


def options_or_default(options: Options | None) -> Options:
    if options is None:
        return _default_options(default_machine())
    if not isinstance(options, Options):
        raise TypeError(f"options must be an Options(...), got {options!r}.")
    machine = as_found(options.machine)
    return options if machine is options.machine else attrs.evolve(options, machine=machine)


@cached(256)
def _default_options(machine: Machine) -> Options:
    return Options(machine=machine)
