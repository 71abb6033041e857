"""Whether memory levels off in a run that keeps meeting new shapes."""

import random

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import MESH, resident_bytes

OTHER_MESH = rs.ProcessMesh([[5, 6, 7]], MESH.dim_names)
MESHES = {"On one mesh": [MESH, MESH], "Between two meshes": [MESH, OTHER_MESH]}


def soak(meshes, counts):
    """Return the resident bytes and the live programs after each of `counts` new moves."""
    rs.simulate_devices(MESH.size)
    rng, found, words = random.Random(0), [], ["R", "S0", "S1"]
    for done, number in enumerate(rng.sample(range(200 * 200), counts[-1]), start=1):
        shape = number // 200 + 8, number % 200 + 8
        whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        source = target = None
        while source == target:
            old, new = rng.sample(meshes, 2)
            source = rs.TensorDistAttr(old, rng.choices([*words, "P"], k=2))
            target = rs.TensorDistAttr(new, rng.choices(words, k=2))
        tensor = rs.DistTensor(whole, source)
        for donate in (False, True):
            np.testing.assert_array_equal(tensor.reshard(target, donate=donate).numpy(), whole)
        if done in counts:
            found.append((resident_bytes(), len(jax.devices()[0].client.live_executables())))
    return found
