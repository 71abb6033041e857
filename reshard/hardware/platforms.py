"""The devices that JAX runs on, or will run on. Asking does not start JAX's backend."""

from __future__ import annotations

import importlib.util
import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from reshard.utils import compat
from reshard.utils.caches import cached

_MEMORY_STEP = 64 << 20
"""A device's memory is rounded down to this, so that equal devices plan alike on every host."""


class DeviceFacts(NamedTuple):
    """What is known of the devices at hand. `platform` is "cpu", "gpu" or "tpu"."""

    platform: str
    kind: str = ""
    memory_bytes: int | None = None


compile_only: list[Any] = []
"""The devices of a simulated cluster, which take the place of JAX's own."""


def devices() -> Sequence[Any]:
    """Return the devices that process ids stand for. This does start JAX's backend."""
    return compile_only or jax.devices()


def device_facts() -> DeviceFacts:
    if compile_only:
        return DeviceFacts("gpu", compile_only[0].device_kind)
    if compat.has_started():
        return _facts_once_started()
    named = jax.config.jax_platforms  # type: ignore[attr-defined]
    return DeviceFacts(_platform(named.partition(",")[0]) if named else _usable_platform())


def expected_platform() -> str:
    return device_facts().platform


def has_accelerators() -> bool:
    """Return whether JAX has started on real GPUs or TPUs."""
    return compat.has_started() and _facts_once_started().platform != "cpu"


def _platform(name: str) -> str:
    return name if name in ("cpu", "tpu") else "gpu"


@cached(1)
def _facts_once_started() -> DeviceFacts:
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit") if device.platform != "cpu" else None
    memory = limit and (limit // _MEMORY_STEP * _MEMORY_STEP or limit)
    return DeviceFacts(_platform(device.platform), device.device_kind, memory)


@cached(1)
def _usable_platform() -> str:
    """JAX takes an accelerator only if both the hardware and its library are there."""
    if importlib.util.find_spec("libtpu") and compat.sees_a_tpu():
        return "tpu"
    plugins = importlib.util.find_spec("jax_plugins")
    found = plugins and any(pkgutil.iter_modules(plugins.submodule_search_locations))
    return "gpu" if found and compat.sees_a_gpu() else "cpu"
