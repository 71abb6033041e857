"""Whatever a transform does, loading through it gives what it gives on one device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.checkpoint.samples import tp
from tests.support import assert_every_block_matches, mesh_of

MESHES = [mesh_of(3), mesh_of(4), mesh_of(2, 2), mesh_of(2, 3, first=1)]
SHAPES = [(12,), (6, 8), (5, 12), (4, 3, 6), (2, 6, 2, 3)]


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0]


def random_shape(rng, size):
    shape = []
    for _ in range(rng.integers(0, 4)):
        shape.append(int(rng.choice(divisors(size // math.prod(shape)))))
    return (*shape, size // math.prod(shape))


def random_op(rng, shape):
    """Return a function of an array of that shape, and of a second one that it may take in."""
    dim = int(rng.integers(len(shape)))
    n = shape[dim]
    start, count = int(rng.integers(n)), int(rng.integers(1, 4))
    order, new = rng.permutation(len(shape)).tolist(), random_shape(rng, math.prod(shape))
    rows = rng.integers(-n - 1, n + 2, rng.integers(1, 2 * n + 1))
    padding = [(0, 0, 0)] * len(shape)
    padding[dim] = (int(rng.integers(-(n > 1), 3)), count - 1, int(rng.integers(2)))
    ops = [
        lambda x, _: lax.slice_in_dim(x, start, n, count, dim),
        lambda x, _: lax.dynamic_slice_in_dim(x, jnp.int32(count), n - start, dim),
        lambda x, _: jnp.array_split(x, min(count + 1, n), dim)[-1],
        lambda x, _: jnp.unstack(x, axis=dim)[start],
        lambda x, y: jnp.concatenate([x, y, x][: count + 1], dim),
        lambda x, y: jnp.stack([y, x, y][:count], dim),
        lambda x, _: lax.pad(x, jnp.array(7, x.dtype), padding),
        lambda x, _: x.transpose(order),
        lambda x, _: x.transpose(order).reshape(new),
        lambda x, _: x.reshape(new),
        lambda x, _: x.reshape(new),
        lambda x, _: jnp.flip(x, dim),
        lambda x, _: jnp.roll(x, count, dim),
        lambda x, _: jnp.repeat(x, count, dim),
        lambda x, _: jnp.tile(x, [count if d == dim else 1 for d in range(x.ndim)]),
        lambda x, _: jnp.take(x, rows, dim, fill_value=9),
        lambda x, _: jnp.take(x, rows, dim, mode="clip"),
        lambda x, _: jnp.take_along_axis(x, jnp.argsort(x, dim), dim),
        lambda x, _: x.at[(slice(None),) * dim + (start,)].set(3),
        lambda x, _: x.astype([jnp.bfloat16, jnp.float16, jnp.float32][count - 1]),
        lambda x, y: jnp.where(x > y, x, -y),
        lambda x, _: x - x.max(dim, keepdims=True),
        lambda x, _: x + x.argmin(dim, keepdims=True).astype(x.dtype),
        lambda x, _: x + lax.broadcasted_iota(x.dtype, x.shape, dim),
        lambda x, _: lax.cummax(x, dim),
    ]
    return ops[rng.integers(len(ops))]


def random_transform(rng, values):
    """Return a chain of ops with a result after each. Both tensors go through it side by side."""
    steps = []

    def transform(p):
        x, y, results = p["x"], p["y"], []
        for number in range(5):
            x, y = jnp.atleast_1d(x, y)
            if number == len(steps):
                steps.append(random_op(rng, x.shape))
            x, y = steps[number](x, y), steps[number](y, x)
            results.append(x)
        return results

    jax.eval_shape(transform, values)
    return transform


def random_layout(rng, shape):
    mesh = MESHES[rng.integers(len(MESHES))]
    dims = rng.integers(-1, len(shape), mesh.ndim).tolist()
    placements = []
    for dim, parts in zip(dims, mesh.shape, strict=True):
        if dim < 0:
            placements.append([rs.Replicated(), rs.Partial()][rng.integers(2)])
        elif dims.count(dim) > 1:
            placements.append(rs.Shard(dim))
        else:
            n = shape[dim]
            split = int(rng.choice(divisors(n)[:3]))
            sizes = np.diff([0, *sorted(rng.integers(0, n + 1, parts - 1)), n]).tolist()
            cuts = [
                rs.Shard(dim),
                rs.Shard(dim, split_factor=split, unit=int(rng.choice(divisors(n // split)[:2]))),
                rs.Shard(dim, sections=(n // 3, n - n // 3)),
                rs.Shard(dim, sizes=tuple(sizes)),
            ]
            placements.append(cuts[rng.integers(len(cuts))])
    return rs.TensorDistAttr(mesh, placements)


def assert_loads_as_on_one_device(path, rng, values, transform):
    expected = [np.asarray(x) for x in jax.jit(transform)(values)]
    targets = [random_layout(rng, x.shape) for x in expected]
    loaded = rs.load(path, targets, transform=transform)
    for tensor, target, value in zip(loaded, targets, expected, strict=True):
        assert tensor.dist_attr == target
        assert_every_block_matches(tensor, value)
        if not target.is_partial():
            assert np.asarray(tensor).tobytes() == value.tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_a_random_transform_gives_what_it_gives_on_one_device(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = SHAPES[seed % len(SHAPES)]
    # Small whole numbers are exact in every dtype, so XLA's fusions cannot round them otherwise.
    values = {name: rng.integers(1, 100, shape).astype(np.float32) for name in "xy"}
    rs.save(rs.reshard(values, rs.TensorDistAttr(tp(3), "S0")), tmp_path, per_rank=seed % 2 == 1)
    assert_loads_as_on_one_device(tmp_path, rng, values, random_transform(rng, values))


@pytest.mark.parametrize("seed", range(4))
def test_any_two_reshapes_around_a_transpose(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = {"x": np.arange(720, dtype=np.float32).reshape(random_shape(rng, 720))}
    pairs = [(random_shape(rng, 720), random_shape(rng, 720)) for _ in range(20)]
    rs.save(values, tmp_path)
    assert_loads_as_on_one_device(
        tmp_path, rng, values, lambda p: [p["x"].reshape(a).T.reshape(b) for a, b in pairs]
    )
