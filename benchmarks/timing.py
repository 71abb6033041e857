"""Timing contenders side by side, and writing down the result."""

import collections
import itertools
import multiprocessing
import random
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import reshard as rs

MESH = rs.ProcessMesh(np.arange(8).reshape(2, 4), ["dp", "tp"])


def timed(function):
    """Return the seconds until a call's result is ready, and the result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def interleaved(contenders, repeats, before=lambda: None):
    """Return each one's median seconds. They take turns, in an order that keeps changing."""
    seconds, order = {name: [] for name in contenders}, random.Random(0)
    for _ in range(repeats):
        for name in order.sample(list(contenders), len(contenders)):
            before()
            seconds[name].append(timed(contenders[name])[0])
    return {name: statistics.median(found) for name, found in seconds.items()}


class DevicePut:
    """`jax.device_put` of a tree as a contender. `prepare` must come before each call, untimed.

    An array keeps the host copy that `device_put` makes of it, so each call gets new arrays around
    the same buffers.
    """

    def __init__(self, arrays, shardings):
        self.arrays, self.shardings, self.unused = arrays, shardings, None
        self.prepare()

    def prepare(self):
        def renewed(x):
            shards = [shard.data for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)

        if self.unused is None:
            self.unused = jax.tree.map(renewed, self.arrays)

    def __call__(self):
        arrays, self.unused = self.unused, None
        return jax.block_until_ready(jax.device_put(arrays, self.shardings))


def collectives_in(jitted, *arguments):
    """Count the collectives of each kind in a compiled program."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    text = jitted.lower(*arguments).compile().as_text()
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))


def moving_pairs(mesh, ndim):
    """Return the pairs of plain layouts between which some device needs data."""
    words = ["R", *(f"S{dim}" for dim in range(ndim))]
    layouts = [rs.TensorDistAttr(mesh, row) for row in itertools.product(words, repeat=mesh.ndim)]
    pairs = itertools.product(layouts, repeat=2)
    shape = [mesh.size] * ndim
    return [(a, b) for a, b in pairs if rs.plan(shape, "int8", a, b).lower_bound_bytes]


def sharding_of(layout, ndim):
    """Return JAX's own name for a layout of plain cuts."""
    mesh = layout.process_mesh
    devices = jax.sharding.Mesh(np.array(jax.devices())[mesh.mesh], mesh.dim_names)
    axes = list(zip(mesh.dim_names, layout.placements, strict=True))
    dims = [tuple(name for name, p in axes if p.is_shard(dim)) or None for dim in range(ndim)]
    return jax.sharding.NamedSharding(devices, jax.P(*dims))


def verify(array, whole, sharding):
    """Raise unless every local device holds the part of `whole` that `sharding` gives it."""
    indices = sharding.devices_indices_map(whole.shape)
    for shard in array.addressable_shards:
        if not np.array_equal(np.asarray(shard.data), whole[indices[shard.device]]):
            raise AssertionError(f"{shard.device} holds the wrong block under {sharding}.")


def resident_bytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def peak_bytes(compiled):
    """Return XLA's count of arguments, results and temporaries, less what is donated."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def ms(seconds):
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"
