"""`Machine` and `Topology`: the hardware that plans are made for."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import attrs
from attrs import NOTHING

from reshard.hardware.backends import Backend, as_backend
from reshard.hardware.platforms import expected_platform
from reshard.layout.checks import integer


def _seconds(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is in seconds and at least 0, got {value!r}.")
    return float(value)


def _rate(value: Any, name: str, unit: str = "bytes") -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is in {unit} per second and above 0, got {value!r}.")
    return float(value)


@attrs.frozen(kw_only=True, init=False)
class Topology:
    """What links cost, in seconds and bytes per second. The defaults suit the platform.

    Args:
        latency: The fixed cost of a round inside a host. At 0, the fewest bytes win.
        bandwidth: The rate at which a device sends to its own host, or receives from it.
        devices_per_host: Process `i` is on host `i // devices_per_host`. By default the hosts
            are those of `jax.distributed`, or one host without it.
        host_latency: The fixed cost of a round between hosts. By default it is the platform's,
            or three times a `latency` of your own.
        host_bandwidth: The rate between hosts, for each device of a host. By default it is the
            platform's, or an eighth of a `bandwidth` of your own. On CPU, hosts that you describe
            with `devices_per_host` share their link, and also get an eighth of the platform's.
    """

    latency: float
    bandwidth: float
    devices_per_host: int | None
    host_latency: float
    host_bandwidth: float

    def __init__(
        self,
        *,
        latency: Any = NOTHING,
        bandwidth: Any = NOTHING,
        devices_per_host: int | None = None,
        host_latency: Any = NOTHING,
        host_bandwidth: Any = NOTHING,
    ) -> None:
        def figures(
            name: str, check: Any, intra_host: Any, inter_host: Any, ratio: float
        ) -> dict[str, float]:
            if inter_host is NOTHING and intra_host is not NOTHING:
                inter_host = check(intra_host, name) * ratio
            given = {name: intra_host, f"host_{name}": inter_host}
            return {
                key: getattr(default_machine().topology, key) if x is NOTHING else check(x, key)
                for key, x in given.items()
            }

        if devices_per_host is not None:
            devices_per_host = integer(devices_per_host, "devices_per_host", 1)
            is_default = bandwidth is NOTHING and host_bandwidth is NOTHING
            if is_default and default_machine().backend.devices_are_threads:
                host_bandwidth = default_machine().topology.host_bandwidth / 8
        self.__attrs_init__(
            devices_per_host=devices_per_host,
            **figures("latency", _seconds, latency, host_latency, 3),
            **figures("bandwidth", _rate, bandwidth, host_bandwidth, 1 / 8),
        )


def _default(name: str) -> Any:
    return attrs.Factory(lambda: getattr(default_machine(), name))


def _figure(name: str, check: Callable[..., Any], **keywords: Any) -> Any:
    converter = functools.partial(check, name=name, **keywords)
    return attrs.field(default=_default(name), converter=converter)


def _topology(value: Any) -> Topology:
    if not isinstance(value, Topology):
        raise TypeError(f"topology must be a Topology(...), got {value!r}.")
    return value


@attrs.frozen(kw_only=True, cache_hash=True)
class Machine:
    """The links, the speed and the memory of devices. The defaults suit the platform.

    Args:
        topology: What its links cost.
        flops: The floating-point operations that one device does in a second.
        memory_bandwidth: The bytes that it reads from its memory, or writes to it, in a second.
        memory_bytes: The size of that memory.
        backend: "cpu", "gpu" or "tpu": whose collectives and compiler to plan for.
        ragged_all_to_all: Let an exchange be one `ragged_all_to_all` where that is cheaper.
    """

    topology: Topology = attrs.field(default=_default("topology"), converter=_topology)
    flops: float = _figure("flops", _rate, unit="operations")
    memory_bandwidth: float = _figure("memory_bandwidth", _rate)
    memory_bytes: int = _figure("memory_bytes", integer, least=1)
    backend: Backend = attrs.field(default=_default("backend"), converter=as_backend)
    ragged_all_to_all: bool = False

    def __attrs_post_init__(self) -> None:
        if self.ragged_all_to_all and not self.backend.has_ragged_all_to_all:
            raise ValueError(
                f"The {self.backend.platform} backend has no ragged_all_to_all. Ask for it on a "
                "machine that has, such as Machine.named('h100', ragged_all_to_all=True)."
            )

    @staticmethod
    def named(name: str, **changes: Any) -> Machine:
        """Return a known machine, with any of its fields replaced.

        >>> Machine.named("h100", memory_bytes=40 << 30).topology.devices_per_host
        8
        """
        known = PRESETS.get(name.strip().lower()) if isinstance(name, str) else None
        if known is None:
            raise ValueError(f"No machine is named {name!r}. Choose from {', '.join(PRESETS)}.")
        return attrs.evolve(known, **changes)


def _preset(
    backend: str,
    intra_host: tuple[float, float],
    inter_host: tuple[float, float],
    devices_per_host: int | None,
    **device: Any,
) -> Machine:
    """Links inside and between hosts are each given as (latency, bandwidth)."""
    topology = Topology(
        latency=intra_host[0],
        bandwidth=intra_host[1],
        devices_per_host=devices_per_host,
        host_latency=inter_host[0],
        host_bandwidth=inter_host[1],
    )
    return Machine(topology=topology, backend=as_backend(backend), **device)


# docs/machines.md gives the source of each figure.
PRESETS = {
    "cpu": _preset(
        "cpu", (1.9e-4, 1.6e9), (1.5e-3, 1.25e9), None,
        flops=2e10, memory_bandwidth=3.2e9, memory_bytes=2 << 30,
    ),
    "a100": _preset(
        "gpu", (1e-5, 3e11), (3e-5, 2.5e10), 8,
        flops=3.12e14, memory_bandwidth=2.039e12, memory_bytes=80 << 30,
    ),
    "h100": _preset(
        "gpu", (1e-5, 4.5e11), (3e-5, 5e10), 8,
        flops=9.89e14, memory_bandwidth=3.35e12, memory_bytes=80 << 30,
    ),
    "tpu-v5e": _preset(
        "tpu", (5e-6, 9e10), (1e-4, 3.125e9), 256,
        flops=1.97e14, memory_bandwidth=8.19e11, memory_bytes=16 << 30,
    ),
}  # fmt: skip

_PLATFORM_DEFAULTS = {
    machine.backend.platform: attrs.evolve(
        machine, topology=attrs.evolve(machine.topology, devices_per_host=None)
    )
    for machine in (PRESETS["cpu"], PRESETS["a100"], PRESETS["tpu-v5e"])
}


def default_machine() -> Machine:
    """Return the machine of the platform at hand, whose hosts are read from its devices."""
    return _PLATFORM_DEFAULTS[expected_platform()]


def wants_fewest_bytes(machine: Machine) -> bool:
    """Return the planner's objective: the fewest bytes at latency 0, or else the least time."""
    return machine.topology.latency == 0


def copy_rate(machine: Machine) -> float:
    """Return the bytes that a device copies in a second. A copy reads and writes each of them.

    Whatever arrives over a link is written too, so a copy is never slower than a link.
    """
    return max(machine.memory_bandwidth / 2, machine.topology.bandwidth)
