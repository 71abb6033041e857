"""Hypothesis strategies for meshes, layouts and options."""

import math

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import reshard as rs

MESH_SHAPES = [(1,), (2,), (3,), (4,), (5,), (8,), (1, 3), (2, 2), (2, 3), (4, 2), (2, 2, 2)]
DTYPES = [
    np.dtype(dtype)
    for dtype in (
        *("float32", "float16", "int32", "int8", "uint8", "bool", "complex64"),
        *(jnp.bfloat16, jnp.float8_e5m2),
    )
]

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 6, 8, 12, 0]), max_size=3).map(tuple)
options = st.sampled_from([0, 1e-9, 1e-3]).map(
    lambda latency: rs.Options(topology=rs.Topology(latency=latency))
)


@st.composite
def meshes(draw):
    shape = draw(st.sampled_from(MESH_SHAPES))
    ids = draw(st.permutations(range(8)))[: math.prod(shape)]
    return rs.ProcessMesh(np.reshape(ids, shape))


@st.composite
def _parts(draw, length, count):
    borders = sorted(draw(st.integers(0, length)) for _ in range(count - 1))
    return tuple(np.diff([0, *borders, length]).tolist())


@st.composite
def _fused(draw, dim, length, parts):
    """Draw a cut in sections, units or sizes. A unit need not divide what it cuts."""
    unit = draw(st.sampled_from([2, 1, 3, 5, 8]))
    kind = draw(st.sampled_from(["split", "sections", "sizes"]))
    if kind == "sections":
        return rs.Shard(dim, sections=draw(_parts(length, 3)), unit=unit)
    factor = draw(st.sampled_from([n for n in (3, 2, 1) if length % n == 0]))
    if kind == "sizes":
        return rs.Shard(dim, split_factor=factor, sizes=draw(_parts(length // factor, parts)))
    return rs.Shard(dim, split_factor=factor, unit=unit)


@st.composite
def layouts_on(draw, mesh, shape, dtype=np.float32, fused=False):
    names = {"b": ["any", "all"], "c": ["sum"]}.get(np.dtype(dtype).kind, ["sum", "max", "min"])
    if np.dtype(dtype) == jnp.float8_e5m2:
        names = ["max", "min"]
    partial = rs.Partial(draw(st.sampled_from(names)))
    choices = [*range(len(shape)), *range(len(shape)), rs.Replicated(), partial]
    drawn = [draw(st.sampled_from(choices)) for _ in mesh.shape]
    # Several axes that cut one dim share a unit, so that only the dim's last block is short.
    unit = draw(st.sampled_from([1, 2, 5])) if fused else 1
    placements = []
    for choice, parts in zip(drawn, mesh.shape, strict=True):
        if isinstance(choice, rs.Placement):
            placements.append(choice)
        elif fused and drawn.count(choice) == 1:
            placements.append(draw(_fused(choice, shape[choice], parts)))
        else:
            placements.append(rs.Shard(choice, shard_order=draw(st.integers(0, 1)), unit=unit))
    return rs.TensorDistAttr(mesh, placements)
