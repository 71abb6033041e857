"""Simulated devices, for tests and for trying layouts on a laptop."""

from __future__ import annotations

import jax

from reshard.devices.compile_only import cluster_of, gpu_name, kind_of
from reshard.hardware.platforms import compile_only
from reshard.layout.checks import integer
from reshard.utils import compat
from reshard.utils.caches import ALL_CACHES
from reshard.utils.units import counted

MAX_SIMULATED_DEVICES = 256
_MOST_GPUS = 1 << 14


def simulate_devices(count: int, machine: str = "cpu") -> None:
    """Make JAX use `count` CPU devices. Call it before anything touches a device.

    A call for no more devices than JAX has, or than were asked for before, does nothing.

    Args:
        machine: "a100", "h100" or "b200" gives such GPUs instead, and makes that preset the
            default. Programs for them can be lowered and compiled, but not run. It needs the extra
            "gpu-compiler", and no GPU.
    """
    count = integer(count, "The number of devices", 1)
    name = "cpu" if str(machine).strip().lower() == "cpu" else gpu_name(machine)
    if compile_only and (
        name == "cpu" or compile_only[0].device_kind != kind_of(name) or count > len(compile_only)
    ):
        raise RuntimeError(
            f"This process already simulates {len(compile_only)} x {compile_only[0].device_kind}. "
            f"For {count} of {name}, start a new process or kernel."
        )
    if name == "cpu":
        _simulate_cpus(count)
    elif not compile_only:
        _simulate_gpus(count, name)


def _simulate_gpus(count: int, name: str) -> None:
    if count > _MOST_GPUS:
        raise ValueError(f"{count} simulated GPUs are past the limit of {_MOST_GPUS}.")
    if compat.has_started():
        raise RuntimeError(
            f"JAX has already started. Call simulate_devices({count}, machine={name!r}) first, in "
            "a new process or kernel."
        )
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    jax.config.update("jax_platforms", "cpu")  # Or the plugin would look for CUDA's libraries.
    try:
        compile_only[:] = cluster_of(count, name)
    except ModuleNotFoundError:
        jax.config.update("jax_platforms", platforms)
        raise
    ALL_CACHES.cache_clear()


def _simulate_cpus(count: int) -> None:
    if count > MAX_SIMULATED_DEVICES:
        raise ValueError(
            f"{count} simulated devices are past the limit of {MAX_SIMULATED_DEVICES}, where "
            "collectives start to stall. Simulate fewer; planning needs no devices."
        )
    most = max(count, jax.config.jax_num_cpu_devices)  # type: ignore[attr-defined]
    try:
        # JAX accepts an unchanged value even after its backend has started, so change it first.
        jax.config.update("jax_num_cpu_devices", most + 1)
        jax.config.update("jax_num_cpu_devices", most)
    except RuntimeError:
        if jax.device_count() < count:
            raise RuntimeError(
                f"JAX has already started with {counted(jax.device_count(), 'device')}, so it "
                f"cannot have {count}. Call simulate_devices({count}) first, in a new process or "
                "kernel."
            ) from None
    else:
        jax.config.update("jax_platforms", "cpu")
        compat.allow_queued_collectives(most)
