"""What moving a small `jax.Array` costs, over the same move of a `DistTensor`."""

import itertools
import random
from statistics import geometric_mean

import jax
import numpy as np
from jax.sharding import AxisType

import reshard as rs
from benchmarks.timing import MESH, interleaved, moving_pairs, sharding_of, table, verify

SHAPE, PAIRS, REPEATS = (64, 64), 12, 101
AXIS_TYPES = (AxisType.Auto, AxisType.Explicit)
TENSOR_CALLS = ("rs.reshard(tensor, layout)", "tensor.reshard(layout)")


def pairs_between_meshes():
    rows = list(itertools.product(["R", "S0", "S1"], repeat=2))
    meshes = (rs.ProcessMesh(ids, MESH.dim_names) for ids in np.arange(8).reshape(2, 2, 2))
    return list(itertools.product(*([rs.TensorDistAttr(m, row) for row in rows] for m in meshes)))


def typed_sharding(layout, axis_type):
    sharding = sharding_of(layout, len(SHAPE))
    mesh = jax.sharding.Mesh(sharding.mesh.devices, MESH.dim_names, (axis_type,) * MESH.ndim)
    return jax.NamedSharding(mesh, sharding.spec)


def race(source, target):
    """Return the median seconds of each way to make one move."""
    whole = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    tensor = rs.DistTensor(whole, source)

    def of_array(axis_type):
        array = jax.device_put(whole, typed_sharding(source, axis_type))
        sharding = typed_sharding(target, axis_type)
        return lambda: rs.reshard(array, sharding).block_until_ready()

    contenders = {
        TENSOR_CALLS[0]: lambda: rs.reshard(tensor, target).block_until_ready(),
        TENSOR_CALLS[1]: lambda: tensor.reshard(target).block_until_ready(),
        **{axis_type: of_array(axis_type) for axis_type in AXIS_TYPES},
    }
    for contender in contenders.values():
        verify(jax.tree.leaves(contender())[0], whole, sharding_of(target, len(SHAPE)))
    return interleaved(contenders, REPEATS)


def measure():
    rs.simulate_devices(MESH.size)
    rows = []
    for group, pairs in [
        ("On a 2x4 mesh", moving_pairs(MESH, len(SHAPE))),
        ("Between two 2x2 meshes", pairs_between_meshes()),
    ]:
        races = [race(*pair) for pair in random.Random(0).sample(pairs, PAIRS)]
        for axis_type in AXIS_TYPES:
            typical = geometric_mean(times[axis_type] for times in races)
            ratios = ([times[axis_type] / times[call] for times in races] for call in TENSOR_CALLS)
            cells = (f"**{geometric_mean(found):.2f}** ({max(found):.2f})" for found in ratios)
            rows.append([group, axis_type.name, f"{typical * 1e6:,.0f} µs", *cells])
    return "\n\n".join(
        [
            "Does it cost more to move a plain `jax.Array` than a `DistTensor`? This is the time "
            "of `rs.reshard(array, sharding)` for 16 KiB on 8 simulated devices, and that time "
            "over the same move of a `DistTensor`, so below 1 the array is faster. Axes are the "
            "`AxisType` of the JAX mesh. Figures are geometric means over "
            f"{PAIRS} pairs of layouts drawn with a fixed seed, with the worst in brackets.",
            table(["Moves", "Axes", "Time", *(f"Over `{call}`" for call in TENSOR_CALLS)], rows),
        ]
    )
