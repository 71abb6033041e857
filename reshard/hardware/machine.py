"""`Machine` and `Topology`: the hardware that plans are made for."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import attrs
from attrs import NOTHING

from reshard.hardware.backends import Backend, as_backend
from reshard.hardware.chips import CHIPS, Chip
from reshard.hardware.platforms import DeviceFacts, device_facts
from reshard.layout.checks import integer
from reshard.utils.caches import cached


def _seconds(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is in seconds and at least 0, got {value!r}.")
    return float(value)


def _rate(value: Any, name: str, unit: str = "bytes") -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is in {unit} per second and above 0, got {value!r}.")
    return float(value)


def _count_or_none(value: Any, name: str) -> int | None:
    return None if value is None else integer(value, name, 1)


_LINK_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "latency": _seconds,
    "bandwidth": _rate,
    "devices_per_host": _count_or_none,
    "host_latency": _seconds,
    "host_bandwidth": _rate,
}


class _WithGiven:
    """Remembers which figures the caller gave. That is no field, so it is not compared."""

    given: dict[str, Any]


@attrs.frozen(kw_only=True, init=False, getstate_setstate=False)
class Topology(_WithGiven):
    """What links cost, in seconds and bytes per second.

    A field that is left out is taken from the machine that the topology is given to.

    Args:
        latency: The fixed cost of the quickest round inside a host. At 0, the fewest bytes win.
        bandwidth: The peak rate at which a device sends to its own host, or receives from it.
        devices_per_host: Process `i` is on host `i // devices_per_host`. With None or a preset's
            number, real accelerators and the devices of `jax.distributed` say where they are.
            Otherwise None means one host.
        host_latency: The fixed cost of a round between hosts. If you give only `latency`, it is
            three times that.
        host_bandwidth: The rate between hosts, for each device of a host. If you give only
            `bandwidth`, it is an eighth of that. On CPU, hosts that you describe with
            `devices_per_host` share their link, and get an eighth of the machine's rate.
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
        devices_per_host: Any = NOTHING,
        host_latency: Any = NOTHING,
        host_bandwidth: Any = NOTHING,
    ) -> None:
        values = latency, bandwidth, devices_per_host, host_latency, host_bandwidth
        pairs = zip(_LINK_CHECKS.items(), values, strict=True)
        given = {name: check(x, name) for (name, check), x in pairs if x is not NOTHING}
        for name, ratio in (("latency", 3), ("bandwidth", 1 / 8)):
            if name in given:
                given.setdefault(f"host_{name}", given[name] * ratio)
        is_whole = len(given) == len(_LINK_CHECKS)
        self.__attrs_init__(**given if is_whole else _filled(given, default_machine()))
        vars(self)["given"] = given

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Topology, **attrs.asdict(self)), (), vars(self)


def completed(topology: Topology, machine: Machine) -> Topology:
    """Return a topology with the machine's figures for those that were left out of it."""
    given = topology.given
    return topology if len(given) == len(_LINK_CHECKS) else Topology(**_filled(given, machine))


def _filled(given: dict[str, Any], machine: Machine) -> dict[str, Any]:
    figures = {name: getattr(machine.topology, name) for name in _LINK_CHECKS}
    is_split = given.get("devices_per_host") and not figures["devices_per_host"]
    if is_split and machine.backend.devices_are_threads:
        figures["host_bandwidth"] /= 8
    return figures | given


def as_topology(value: Any, _: str = "") -> Topology:
    if not isinstance(value, Topology):
        raise TypeError(f"topology must be a Topology(...), got {value!r}.")
    return value


def _chip(value: Any, _: str) -> str:
    if not isinstance(value, str) or value not in CHIPS:
        raise ValueError(f"chip is one of {tuple(CHIPS)}, got {value!r}.")
    return value


_MACHINE_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "topology": as_topology,
    "flops": functools.partial(_rate, unit="operations"),
    "memory_bandwidth": _rate,
    "memory_bytes": functools.partial(integer, least=1),
    "backend": lambda value, _: as_backend(value),
    "chip": _chip,
}


@attrs.frozen(kw_only=True, init=False)
class Machine:
    """The links, the speed and the memory of devices.

    A field that is left out is that of the preset `chip`, or else of the default for `backend`, or
    else of the devices at hand.

    Args:
        topology: What its links cost.
        flops: The most floating-point operations that one device does in a second, in bfloat16.
        memory_bandwidth: The most bytes that it reads from its memory, or writes, in a second.
        memory_bytes: The size of that memory.
        backend: "cpu", "gpu" or "tpu": whose collectives and compiler to plan for.
        chip: The preset whose measurements say how much of these peaks each kind of work reaches.
        ragged_all_to_all: Let an exchange be one `ragged_all_to_all` where that is cheaper.
    """

    topology: Topology
    flops: float
    memory_bandwidth: float
    memory_bytes: int
    backend: Backend
    chip: str
    ragged_all_to_all: bool

    def __init__(
        self,
        *,
        topology: Any = NOTHING,
        flops: Any = NOTHING,
        memory_bandwidth: Any = NOTHING,
        memory_bytes: Any = NOTHING,
        backend: Any = NOTHING,
        chip: Any = NOTHING,
        ragged_all_to_all: bool = False,
    ) -> None:
        values = topology, flops, memory_bandwidth, memory_bytes, backend, chip
        pairs = zip(_MACHINE_CHECKS.items(), values, strict=True)
        given = {name: check(x, name) for (name, check), x in pairs if x is not NOTHING}
        if base := _MACHINES.get(given.get("chip", "")) or _default_for(given):
            given = {name: getattr(base, name) for name in _MACHINE_CHECKS} | given
            given["topology"] = completed(given["topology"], base)
        self.__attrs_init__(**given, ragged_all_to_all=ragged_all_to_all)
        if ragged_all_to_all and not self.backend.has_ragged_all_to_all:
            raise ValueError(
                f"The {self.backend.platform} backend has no ragged_all_to_all. Ask for it on a "
                "machine that has, such as Machine.named('h100', ragged_all_to_all=True)."
            )

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(attrs.astuple(self, recurse=False))

    @staticmethod
    def named(name: str, **changes: Any) -> Machine:
        """Return a known machine, with any of its fields replaced.

        >>> Machine.named("h100", memory_bytes=40 << 30).topology.devices_per_host
        8
        """
        known = PRESETS.get(name.strip().lower()) if isinstance(name, str) else None
        if known is None:
            raise ValueError(f"No machine is named {name!r}. Choose from {', '.join(PRESETS)}.")
        return attrs.evolve(as_found(known), **changes)


def _default_for(given: dict[str, Any]) -> Machine | None:
    if "chip" in given:
        return None  # A preset is being defined.
    found = default_machine()
    backend = given.get("backend", found.backend)
    return found if backend == found.backend else _MACHINES[backend.platform]


_MACHINES: dict[str, Machine] = {}
"""The presets, and under each platform's name the machine for a device of an unknown kind."""


def _define(
    chips: str,
    backend: str,
    intra_host: tuple[float, float],
    inter_host: tuple[float, float],
    devices_per_host: int | None,
    **device: Any,
) -> None:
    """Links inside and between hosts are each given as (latency, bandwidth)."""
    topology = Topology(
        latency=intra_host[0],
        bandwidth=intra_host[1],
        devices_per_host=devices_per_host,
        host_latency=inter_host[0],
        host_bandwidth=inter_host[1],
    )
    for chip in chips.split():
        _MACHINES[chip] = Machine(topology=topology, backend=backend, chip=chip, **device)


# docs/machines.md gives the source of each figure.
_define(
    "cpu", "cpu", (1.9e-4, 1.6e9), (1.5e-3, 1.25e9), None,
    flops=2e10, memory_bandwidth=3.2e9, memory_bytes=2 << 30,
)  # fmt: skip
_define(
    "a100 gpu", "gpu", (2e-5, 3e11), (3e-5, 2.5e10), 8,
    flops=3.12e14, memory_bandwidth=2.039e12, memory_bytes=80 << 30,
)  # fmt: skip
_define(
    "h100", "gpu", (2e-5, 4.5e11), (3e-5, 5e10), 8,
    flops=9.89e14, memory_bandwidth=3.35e12, memory_bytes=80 << 30,
)  # fmt: skip
_define(
    "b200", "gpu", (2.5e-5, 9e11), (3e-5, 5e10), 8,
    flops=2.25e15, memory_bandwidth=7.67e12, memory_bytes=178 << 30,
)  # fmt: skip
_define(
    "tpu-v5e tpu", "tpu", (5e-6, 1.8e11), (1e-4, 3.125e9), 256,
    flops=1.97e14, memory_bandwidth=8.19e11, memory_bytes=16 << 30,
)  # fmt: skip

_UNKNOWN_KINDS = ("gpu", "tpu")
PRESETS = {name: machine for name, machine in _MACHINES.items() if name not in _UNKNOWN_KINDS}


def default_machine() -> Machine:
    """Return the machine of the devices at hand, as far as they are known yet."""
    return _machine_of(device_facts())


@cached(16)
def _machine_of(facts: DeviceFacts) -> Machine:
    known = (name for name in PRESETS if any(w in facts.kind for w in CHIPS[name].device_kinds))
    machine = _MACHINES[next(known, facts.platform)]
    return attrs.evolve(machine, memory_bytes=facts.memory_bytes) if facts.memory_bytes else machine


def as_found(machine: Machine) -> Machine:
    """Return a machine with the figures of the devices at hand, wherever it has its preset's.

    That is for the preset of their own kind, and for a machine that was made before JAX started.
    """
    found, preset = default_machine(), _MACHINES[machine.chip]
    is_theirs = machine.chip in (found.chip, found.backend.platform)
    if not is_theirs or found is preset:
        return machine
    changes = _as_found(machine, preset, found, _MACHINE_CHECKS)
    if links := _as_found(machine.topology, preset.topology, found.topology, _LINK_CHECKS):
        changes["topology"] = attrs.evolve(machine.topology, **links)
    return attrs.evolve(machine, **changes) if changes else machine


def _as_found(given: Any, preset: Any, found: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return the fields that were found to differ from a preset's, where `given` has those."""
    return {
        name: getattr(found, name)
        for name in names
        if getattr(given, name) == getattr(preset, name) != getattr(found, name)
    }


def chip_of(machine: Machine) -> Chip:
    return CHIPS[machine.chip]


def has_preset_hosts(machine: Machine) -> bool:
    """Return whether its hosts are only assumed, so that real ones count for more."""
    assumed = _MACHINES[machine.chip].topology.devices_per_host
    return machine.topology.devices_per_host in (None, assumed)


def wants_fewest_bytes(machine: Machine) -> bool:
    """Return the planner's objective: the fewest bytes at latency 0, or else the least time."""
    return machine.topology.latency == 0


def can_overlap(machine: Machine) -> bool:
    """Return whether to hide collectives behind computing, which saves time but no bytes."""
    return machine.backend.overlaps and not wants_fewest_bytes(machine)


def stream_rate(machine: Machine) -> float:
    """Return the bytes that a kernel reads or writes in a second."""
    return machine.memory_bandwidth * chip_of(machine).memory_share


def copy_rate(machine: Machine) -> float:
    """Return the bytes that a device copies in a second. A copy reads and writes each of them.

    Whatever arrives over a link is written too, so a copy is never slower than a link.
    """
    return max(stream_rate(machine) / 2, machine.topology.bandwidth)
