"""How well plans predict memory, and whether a long run keeps growing."""

import math
import random
import resource

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import MESH, table

DTYPES = ["float32", "bfloat16", "float16", "int8", "int32", "uint16", "complex64"]


def predictions(count=600):
    """Return `peak_bytes` over XLA's figure for random moves, by whether any block is padded."""
    rng, ratios = random.Random(2026), {False: [], True: []}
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


def soak():
    """Yield the peak resident memory during 10,000 moves, of which every fifth is a new one."""
    rng, meshes = random.Random(0), [MESH, rs.ProcessMesh([[5, 6, 7]], ["dp", "tp"])]

    def layout():
        return rs.TensorDistAttr(rng.choice(meshes), rng.choices(["R", "S0", "S1", "P"], k=2))

    for done in range(5, 10_001, 5):
        whole = np.full((rng.randrange(1, 200), rng.randrange(1, 200)), done, np.float32)
        tensor, target = rs.DistTensor(whole, layout()), layout()
        for repeat in range(5):
            moved = tensor.reshard(target, donate=repeat == 4 and done % 50 == 0)
        np.testing.assert_array_equal(moved.numpy(), whole)
        if done % 2000 == 0:
            yield f"{done:,}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MiB"


def measure():
    rs.simulate_devices(MESH.size)
    moves, memory = zip(*soak(), strict=True)
    rows = [
        [
            "Uneven" if is_padded else "Even",
            len(found),
            sum(0.8 <= r <= 1.25 for r in found),
            f"{min(found):.2f} to {max(found):.2f}",
        ]
        for is_padded, found in predictions().items()
    ]
    return "\n\n".join(
        [
            "`Plan.peak_bytes` over what XLA's `memory_analysis()` gives for the compiled program. "
            "The moves are drawn at random, with one to four dims, seven dtypes and six meshes, "
            "from Partial too. The model was not adjusted to them.",
            table(["Shards", "Moves", "Within 0.8 to 1.25", "Range"], rows),
            "In a run of 10,000 moves on and between two meshes, every fifth has a new shape and "
            "new layouts, and is planned and compiled afresh:",
            table(["Moves", *moves], [["Peak resident memory", *memory]]),
        ]
    )
