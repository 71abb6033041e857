"""The latency and bandwidth of CPU devices, from which the default `Topology` is rounded."""

import json
import sys

import jax
import numpy as np
from jax import lax

import reshard as rs
from benchmarks.timing import interleaved, table
from tests.cluster import run_workers


def links():
    """Return the seconds and bytes per second that one more `ppermute` round shows."""
    count = jax.device_count()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    ring = [(rank, (rank + 1) % count) for rank in range(count)]

    def contender(rounds, size):
        def passes(x):
            for _ in range(rounds):
                x = lax.ppermute(x, "x", ring)
            return x

        spec = jax.P("x")
        program = jax.jit(jax.shard_map(passes, mesh=mesh, in_specs=spec, out_specs=spec))
        x = jax.numpy.zeros(count * size, np.uint8, device=jax.sharding.NamedSharding(mesh, spec))
        return lambda: program(x).block_until_ready()

    size = 2 << 20
    times = interleaved({(r, n): contender(r, n) for r in (1, 5) for n in (4, size)}, 51)
    small, large = ((times[5, n] - times[1, n]) / 4 for n in (4, size))
    return small, size / (large - small)


def report():
    print("links", json.dumps(links()), file=sys.stderr)


def measure():
    rs.simulate_devices(8)
    far = json.loads(run_workers(report, 4)[0].output.rpartition("links ")[2].splitlines()[0])
    default = rs.Topology()
    found = {
        "8 devices in one process": (links(), (default.latency, default.bandwidth)),
        "4 processes over gloo": (far, (default.host_latency, default.host_bandwidth)),
    }
    rows = [
        [name, *(f"{latency * 1e6:.0f} µs, {rate / 1e9:.2f} GB/s" for latency, rate in pair)]
        for name, pair in found.items()
    ]
    return "\n\n".join(
        [
            "What one more `ppermute` round costs, at 4 bytes and at 2 MiB a device. The "
            "bandwidth in one process varies between about 1 and 2 GB/s from run to run.",
            table(["Links", "Measured", "Default `Topology`"], rows),
        ]
    )
