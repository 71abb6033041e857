"""The `Machine` that describes the devices at hand. With several hosts, all measure together."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from reshard.collectives.permute import permute
from reshard.devices.programs import per_device
from reshard.hardware.chips import Kind
from reshard.hardware.links import Links, links_of
from reshard.hardware.machine import Machine, chip_of, default_machine
from reshard.layout.cuts import Ints, ranks_within
from reshard.layout.mesh import ProcessMesh

_LONG_ENOUGH, _MOST_BYTES = 0.02, 256 << 20


class Timing(NamedTuple):
    first: float
    """The seconds of the first call, which compiles."""
    warm: float
    """The median of the later ones."""


def timings(*runs: Callable[[], object], repeats: int = 6) -> list[Timing]:
    """Return each one's times on the slowest host, which are the same numbers on all hosts."""
    times = np.empty((1 + repeats, len(runs)), np.float32)
    for repeat, row in enumerate(times):
        # They take turns, since one call can leave the next with fresh pages or with warm ones.
        for number in np.roll(range(len(runs)), repeat):
            if jax.process_count() > 1:
                multihost_utils.sync_global_devices("reshard bench")
            start = time.perf_counter()
            jax.block_until_ready(runs[number]())
            row[number] = time.perf_counter() - start
    first, *later = multihost_utils.process_allgather(times).max(axis=0)
    return [*map(Timing, first.tolist(), np.median(later, axis=0).tolist())]


def measured_machine() -> Machine:
    """A figure that these devices cannot show, such as a link that they lack, is the default.

    The rates are the peaks from which the model, with its chip's shares, gives what was measured.
    """
    default, figures = default_machine(), {}
    links, chip = links_of(ProcessMesh(range(jax.device_count())), default), chip_of(default)
    by_host = np.argsort(links.hosts, kind="stable")
    seats = np.empty_like(by_host)
    seats[by_host] = ranks_within(links.hosts[by_host])
    # One ring runs inside each host, and one through the devices with the same seat on all hosts.
    for prefix, rings in (("", links.hosts), ("host_", seats)):
        if np.bincount(rings).max() > 1:
            latency, rate, size = _link(links, rings)
            curve = chip.curve(Kind.PERMUTE)
            share = chip.network_share if prefix else size / curve.at_peak(size)
            figures[f"{prefix}latency"] = latency if prefix else latency / curve.latencies
            figures[f"{prefix}bandwidth"] = rate / share
    limit = default.memory_bytes >> 20
    return attrs.evolve(
        default,
        topology=attrs.evolve(default.topology, **figures),
        flops=_flops(links.mesh) / chip.matmul_share,
        memory_bandwidth=2
        * _rate(functools.partial(_seconds, links.mesh, jnp.invert))[0]
        / chip.memory_share,
        memory_bytes=int(multihost_utils.process_allgather(limit).min()) << 20,
    )


def _link(links: Links, rings: Ints) -> tuple[float, float, int]:
    """Return the latency that further rounds show when all devices send, a rate, and its size."""
    members = [np.flatnonzero(rings == ring) for ring in np.unique(rings)]
    senders, receivers = np.concatenate(members), np.concatenate([np.roll(m, 1) for m in members])

    def one_round(size: int) -> float:
        def rounds(count: int, x: Array) -> Array:
            for _ in range(count):
                x = permute(x, senders, receivers, links)
            return x

        few, many = (_seconds(links.mesh, functools.partial(rounds, n), size) for n in (1, 5))
        return max(many - few, many / 10) / 4  # Noise can hide the difference.

    return one_round(4), *_rate(one_round)


def _rate(seconds_for: Callable[[int], float]) -> tuple[float, int]:
    """Return the bytes a second at a size that takes long enough to hide fixed costs, and that."""
    size = 1 << 20
    while (seconds := seconds_for(size)) < _LONG_ENOUGH and size < _MOST_BYTES:
        size *= 4
    return size / seconds, size


def _flops(mesh: ProcessMesh) -> float:
    are_threads = default_machine().backend.devices_are_threads
    side, dtype = (512, jnp.float32) if are_threads else (8192, jnp.bfloat16)

    def product(words: Array) -> Array:
        square = words.reshape(side, side).astype(dtype)
        return square @ square

    return 2 * side**3 / _seconds(mesh, product, 4 * side**2)


def _seconds(mesh: ProcessMesh, code: Callable[[Array], Array], size: int) -> float:
    """Return the time that all devices take for some code, each with `size` bytes of its own."""
    split = jax.P(mesh.dim_names)
    words = jax.jit(
        per_device(lambda: jnp.arange(size // 4, dtype=jnp.uint32) % 3, mesh, (), split)
    )
    run = jax.jit(per_device(code, mesh, split, split))
    return timings(functools.partial(run, words()))[0].warm
