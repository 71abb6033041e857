"""Timing contenders side by side, and writing down the result."""

import itertools
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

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
