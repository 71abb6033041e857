"""A cluster of GPUs for which XLA's real compiler builds programs, and which runs none of them."""

from __future__ import annotations

import math
import os
from importlib import metadata
from typing import Any, NamedTuple

from jax.experimental import topologies

from reshard.hardware.machine import PRESETS
from reshard.hardware.platforms import compile_only

_WITHOUT_TRITON = "--xla_gpu_enable_triton_gemm"
"""Nothing can be timed here, and untuned, Triton's matmuls are no guide to a real program's."""


class _Gpu(NamedTuple):
    """What the compiler must know of a GPU, from the descriptions that XLA ships."""

    kind: str
    capability: int
    cores: int
    lanes: int
    gigahertz: float
    cache_mib: float
    shared_kib: int


_GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 40, 164),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 50, 228),
    "b200": _Gpu("NVIDIA B200", 10, 148, 128, 1.965, 126.5, 228),
}


def gpu_name(machine: Any) -> str:
    name = machine.strip().lower() if isinstance(machine, str) else None
    if name is None or name not in _GPUS:
        raise ValueError(f"machine is one of cpu, {', '.join(_GPUS)}, got {machine!r}.")
    return name


def kind_of(name: str) -> str:
    return _GPUS[name].kind


def cluster_of(count: int, name: str) -> list[Any]:
    """Return devices of a preset, in hosts of its size."""
    try:
        metadata.version("jax-cuda12-pjrt")
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(
            f"To compile for {name} takes XLA's GPU compiler, which runs on Linux. Install it with "
            "pip install 'reshard[gpu-compiler]'."
        ) from None
    if _WITHOUT_TRITON not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_WITHOUT_TRITON}=false"
    per_host = PRESETS[name].topology.devices_per_host or count
    shape = f"{math.ceil(count / per_host)}x1x{per_host}"
    found = topologies.get_topology_desc(
        name, "cuda", target_config=_described(name), topology=shape
    )
    return found.devices[:count]


def _described(name: str) -> str:
    """Return XLA's `GpuTargetConfigProto` as text."""
    gpu, machine = _GPUS[name], PRESETS[name]
    figures = {
        "cuda_compute_capability": f"{{ major: {gpu.capability} }}",
        "core_count": gpu.cores,
        "fpus_per_core": gpu.lanes,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": machine.memory_bytes,
        "memory_bandwidth": int(machine.memory_bandwidth),
        "l2_cache_size": int(gpu.cache_mib * 2**20),
        "shared_memory_per_core": gpu.shared_kib << 10,
        "shared_memory_per_block_optin": (gpu.shared_kib - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    fields = " ".join(f"{key}: {value}" for key, value in figures.items())
    return (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        f'dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{gpu.kind}"'
    )


def check_can_run() -> None:
    """Refuse to put data on the devices, if they only compile."""
    if compile_only:
        raise RuntimeError(
            "The devices of simulate_devices(machine=...) only compile. They hold no data and run "
            "nothing. Give a TensorSpec for each tensor to explain() or lower(), or leave machine "
            "out to run on simulated CPU devices."
        )
