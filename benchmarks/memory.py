"""How well plans predict memory, and whether a long run keeps growing."""

import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import reshard as rs
from benchmarks.soak import MESHES, soak
from benchmarks.timing import MESH, table

DTYPES = ["float32", "bfloat16", "float16", "int8", "int32", "uint16", "complex64"]
DRAWS, COUNTS = 300, (100, 300, 600, 900, 1200, 2100, 2400)
NEW_MOVES = {"On one mesh": COUNTS, "Between two meshes": COUNTS[:-2]}
"""When each soak is read. A move between meshes compiles for twice as long."""


def predictions(seed, count):
    """Return `peak_bytes` over XLA's figure for random moves, by whether any block is padded."""
    rs.simulate_devices(MESH.size)
    rng, ratios = random.Random(seed), {False: [], True: []}
    for _ in range(count):
        sizes = rng.choice([(8,), (6,), (2, 4), (4, 2), (3, 2), (2, 2, 2)])
        mesh, ndim = rs.ProcessMesh(np.arange(np.prod(sizes)).reshape(sizes)), rng.randint(1, 4)
        side, unit = 2 ** (rng.uniform(16, 22) / ndim), rng.choice([1, 24])
        shape = [unit * math.ceil(side * rng.uniform(0.5, 1.5) / unit) for _ in range(ndim)]
        words, dtype = ["R", *(f"S{dim}" for dim in range(ndim))], rng.choice(DTYPES)
        source = rs.TensorDistAttr(mesh, rng.choices([*words, "P"], k=mesh.ndim))
        plan = rs.plan(shape, dtype, source, rng.choices(words, k=mesh.ndim))
        if plan.steps:
            move = jax.jit(lambda tensor, plan=plan: tensor.reshard(plan.target.dist_attr))
            xla = (
                move.lower(rs.DistTensor(np.zeros(shape, dtype), source))
                .compile()
                .memory_analysis()
            )
            peak = xla.argument_size_in_bytes + xla.output_size_in_bytes + xla.temp_size_in_bytes
            is_padded = plan.source.geometry.is_padded or plan.target.geometry.is_padded
            ratios[is_padded].append(plan.peak_bytes / peak)
    return ratios


def soak_row(name, readings):
    cells = [f"{size >> 20:,} MiB ({programs})" for size, programs in readings]
    (before, _), (after, _) = readings[-2:]
    start, stop = NEW_MOVES[name][-2:]
    growth = f"{(after - before) / (stop - start) / 1024:.0f} KiB"
    return [name, *cells, *[""] * (len(COUNTS) - len(cells)), growth]


def measure():
    seed = random.SystemRandom().randrange(10**6)
    # Nothing here is timed, so two parts run at once, each in a fresh process.
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        soaks = {name: pool.submit(soak, MESHES[name], NEW_MOVES[name]) for name in MESHES}
        ratios = pool.submit(predictions, seed, DRAWS).result()
    rows = [
        [
            "Uneven" if is_padded else "Even",
            len(found),
            sum(0.8 <= r <= 1.25 for r in found),
            f"{min(found):.2f} to {max(found):.2f}",
        ]
        for is_padded, found in ratios.items()
    ]
    growth = [soak_row(name, found.result()) for name, found in soaks.items()]
    return "\n\n".join(
        [
            "A plan predicts the most memory that a device needs, as `Plan.peak_bytes`. The table "
            "gives that prediction over what XLA's `memory_analysis()` counts for the compiled "
            "program, so below 1 the plan says too little. The moves are drawn at random, with one "
            "to four dims, seven dtypes and six meshes, from Partial too. Every run of this "
            f"benchmark draws a new seed, this time {seed}, so the prediction cannot have been "
            "tuned to these moves. Shards are uneven if the devices do not divide a dim.",
            table(["Shards", "Moves", "Within 0.8 to 1.25", "Range"], rows),
            "Does a long run keep growing? Here every move has a shape that the process has not "
            "seen and random layouts, so each is planned and compiled afresh. It runs twice, the "
            "second time with `donate=True`. The table gives the resident memory of the process, "
            "and in brackets the number of compiled programs that are alive. Those take most of "
            "the memory, until their caches are full. The smaller caches of plans fill for some "
            "thousands of moves more. The last column is the growth for each new move between "
            "the last two readings.",
            table(["New moves", *(f"{count:,}" for count in COUNTS), "Last growth"], growth),
        ]
    )
