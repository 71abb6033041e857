"""Simulated CPU devices, for tests and for trying layouts on a laptop."""

from __future__ import annotations

import jax

from reshard.layout.checks import integer
from reshard.utils import compat
from reshard.utils.units import counted

MAX_SIMULATED_DEVICES = 256


def simulate_devices(count: int) -> None:
    """Make JAX use `count` CPU devices. Call it before anything touches a device.

    A call for no more devices than JAX has, or than were asked for before, does nothing.
    """
    count = integer(count, "The number of devices", 1)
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
