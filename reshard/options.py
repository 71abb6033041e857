"""`Options` and `Topology`: what a plan may spend, and what links cost."""

from __future__ import annotations

import functools
import importlib.util
import math
import numbers
import pkgutil
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np

from reshard.layout.checks import integer
from reshard.layout.dtypes import DType, as_dtype


class _Links(NamedTuple):
    latency: float
    bandwidth: float
    host_latency: float
    host_bandwidth: float


# The CPU row is measured by benchmarks/calibrate.py; the others are nominal.
_LINKS = {
    "cpu": _Links(1.9e-4, 1.6e9, 1.5e-3, 1e9),
    "gpu": _Links(1e-5, 2e11, 3e-5, 2.5e10),
    "tpu": _Links(5e-6, 9e10, 5e-6, 9e10),
}


def expected_platform() -> str:
    """Return the platform that JAX runs on or will run on, without starting its backend."""
    chosen = (_platforms() or _installed_platform()).split(",")[0]
    return chosen if chosen in _LINKS else "gpu"


def _platforms() -> str | None:
    return jax.config.jax_platforms  # type: ignore[attr-defined]


@functools.cache
def _installed_platform() -> str:
    if importlib.util.find_spec("libtpu"):
        return "tpu"
    plugins = importlib.util.find_spec("jax_plugins")
    found = plugins and any(pkgutil.iter_modules(plugins.submodule_search_locations))
    return "gpu" if found else "cpu"


def _links() -> _Links:
    return _LINKS[expected_platform()]


def _seconds(_: Any, field: Any, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{field.name} is in seconds and at least 0, got {value!r}.")


def _rate(_: Any, field: Any, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{field.name} is in bytes per second and above 0, got {value!r}.")


def _count_field(name: str, least: int, default: int | None) -> Any:
    check = functools.partial(integer, name=name, least=least)
    converter = attrs.converters.optional(check) if default is None else check
    return attrs.field(default=default, converter=converter)


@attrs.frozen(kw_only=True, cache_hash=True)
class Topology:
    """What links cost, in seconds and bytes per second. The defaults suit the platform.

    Args:
        latency: The fixed cost of a round inside a host. At 0, the fewest bytes win.
        bandwidth: The rate at which a device receives from its own host.
        devices_per_host: Process `i` is on host `i // devices_per_host`. By default the hosts
            are those of `jax.distributed`, or one host without it.
        host_latency: The fixed cost of a round between hosts. By default it is the platform's,
            or three times a `latency` of your own.
        host_bandwidth: The rate at which a device receives from another host. By default it is
            the platform's, or an eighth of a `bandwidth` of your own.
    """

    latency: float = attrs.field(factory=lambda: _links().latency, validator=_seconds)
    bandwidth: float = attrs.field(factory=lambda: _links().bandwidth, validator=_rate)
    devices_per_host: int | None = _count_field("devices_per_host", 1, None)
    host_latency: float = attrs.field(validator=_seconds)
    host_bandwidth: float = attrs.field(validator=_rate)

    @host_latency.default
    def _default_host_latency(self) -> float:
        is_default = self.latency == _links().latency
        return _links().host_latency if is_default else self._scaled(self.latency, 3)

    @host_bandwidth.default
    def _default_host_bandwidth(self) -> float:
        is_default = self.bandwidth == _links().bandwidth
        return _links().host_bandwidth if is_default else self._scaled(self.bandwidth, 1 / 8)

    @staticmethod
    def _scaled(value: Any, factor: float) -> float:
        # Defaults are made before the validators speak, and must leave a bad value to them.
        return float(value) * factor if isinstance(value, numbers.Real) else math.nan

    @property
    def _is_shared_memory(self) -> bool:
        """Whether these are the links of CPU devices, on which sending is copying."""
        return self.bandwidth == _LINKS["cpu"].bandwidth

    def _latency_of(self, crowd: int) -> float:
        """Threads take longer to meet the more there are. `latency` is for eight of them."""
        share = math.log2(2 * max(crowd, 2)) / 4
        return self.latency * share if self._is_shared_memory else self.latency

    @property
    def _copy_bandwidth(self) -> float:
        return self.bandwidth * (1 if self._is_shared_memory else 10)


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
        topology: What links cost.
        max_scratch_bytes: The most that a device may need beyond the source and the target.
        accumulate_dtype: "float32" makes sums of narrower floats accumulate in it.
        combine_bytes: The most bytes in a collective that several tensors share; 0 for none.
        combine_count: The most tensors that share a collective; 0 for none.
        all_reduce: "auto", "native", "circulant" or "pipelined".
        chunk_bytes: The size of a pipelined all-reduce's chunks; 0 for one chunk.
    """

    topology: Topology = attrs.field(factory=Topology)
    max_scratch_bytes: int | None = _count_field("max_scratch_bytes", 0, None)
    accumulate_dtype: DType | None = attrs.field(default=None, converter=_accumulate_dtype)
    combine_bytes: int = _count_field("combine_bytes", 0, 4 << 20)
    combine_count: int = _count_field("combine_count", 0, 256)
    all_reduce: str = "auto"
    chunk_bytes: int = _count_field("chunk_bytes", 0, 1 << 20)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.topology, Topology):
            raise TypeError(f"topology must be a Topology(...), got {self.topology!r}.")
        if self.all_reduce not in _ALL_REDUCES:
            raise ValueError(f"all_reduce is one of {_ALL_REDUCES}, got {self.all_reduce!r}.")


def options_or_default(options: Options | None) -> Options:
    if options is None:
        return _default_options(_platforms())
    if not isinstance(options, Options):
        raise TypeError(f"options must be an Options(...), got {options!r}.")
    return options


@functools.cache
def _default_options(_: str | None) -> Options:
    return Options()
