"""How well plans predict memory, and whether a long run keeps growing."""

import itertools
import random
import resource

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import MESH, table

WORDS = ["R", "S0", "S1", "S2"]


def predictions():
    whole, ratios = np.zeros((64, 64, 64), np.float32), []
    for source in itertools.product([*WORDS, "P"], repeat=2):
        tensor = rs.DistTensor(whole, rs.TensorDistAttr(MESH, source))
        for target in set(itertools.product(WORDS, repeat=2)) - {source}:
            move = jax.jit(lambda tensor, target=target: tensor.reshard(target))
            xla = move.lower(tensor).compile().memory_analysis()
            peak = xla.argument_size_in_bytes + xla.output_size_in_bytes + xla.temp_size_in_bytes
            ratios.append(
                rs.plan(whole.shape, whole.dtype, tensor.dist_attr, target).peak_bytes / peak
            )
    return len(ratios), min(ratios), max(ratios)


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
    count, least, most = predictions()
    return "\n\n".join(
        [
            f"Over all {count} moves of a 1 MiB float32 cube on a 2x4 mesh, from Partial too, "
            f"`Plan.peak_bytes` is **{least:.2f} to {most:.2f}** times what XLA's "
            "`memory_analysis()` gives for the compiled program.",
            "In a run of 10,000 moves on and between two meshes, every fifth has a new shape and "
            "new layouts, and is planned and compiled afresh:",
            table(["Moves", *moves], [["Peak resident memory", *memory]]),
        ]
    )
