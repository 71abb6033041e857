"""For any transform and layouts, a transfer gives what the transform does on one device."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.support import assert_every_block_matches, attr, counting, mesh_of, with_nan_padding

MESHES = [
    mesh_of(4),
    mesh_of(2, 2),
    mesh_of(3, first=5),
    mesh_of(2, 2, first=4),
    mesh_of(1, 4, first=2),
    mesh_of(1, first=7),
]


def bits(rng, shape):
    """Return float32 values with both zeros, infinity and digits that every cast must round."""
    values = np.random.default_rng(rng.randrange(99)).normal(size=shape).astype("f4")
    values.reshape(-1)[:3] = [-0.0, np.inf, 0.0][: values.size]
    return values


def random_op(rng, shape):
    """Return a function of an array of that shape, and of another one, that only rearranges."""
    dim = rng.randrange(len(shape))
    length = shape[dim]
    start = rng.randrange(length)
    stop, order = rng.randint(start + 1, length), rng.sample(range(len(shape)), len(shape))
    dtype, rows = rng.choice(["bfloat16", "float16", "float32"]), rng.choices(range(length), k=5)
    pads = [(start % 3, 2) if d == dim else (0, 0) for d in range(len(shape))]
    ops = [
        lambda x, y: x.astype(dtype),
        lambda x, y: x.transpose(order),
        lambda x, y: jax.lax.slice_in_dim(x, start, stop, axis=dim),
        lambda x, y: jnp.concatenate([x, y.astype(x.dtype)], dim),
        lambda x, y: jnp.repeat(x, 2, dim),
        lambda x, y: jnp.pad(x, pads),
        lambda x, y: jnp.flip(x, dim),
        lambda x, y: jnp.take(x, np.array(rows), dim),
        lambda x, y: jnp.split(x, [start], dim)[1],
        lambda x, y: x.reshape(-1, shape[-1]),
    ]
    if len(shape) < 3:
        ops += [lambda x, y: jnp.stack([x, y.astype(x.dtype)], dim)] * 2
    if len(shape) > 1:
        ops += [lambda x, y: jnp.unstack(x, axis=dim)[start], lambda x, y: x[start % shape[0]]]
    return rng.choice(ops)


def random_transform(rng, shape):
    steps, like = [], jax.ShapeDtypeStruct(shape, "f4")
    for _ in range(rng.randint(1, 4)):
        steps.append(random_op(rng, like.shape))
        like = jax.eval_shape(steps[-1], like, like)

    def transform(tree):
        x, y, early = tree["x"], tree["y"], None
        for step in steps:
            early, x, y = x, step(x, y), step(y, x)
        return {"x": x, "y": y, "early": early}

    return transform


def random_layout(rng, mesh, shape):
    words = ["R", *(f"S{dim}" for dim in range(len(shape)))]
    placements = rng.choices(words, k=mesh.ndim)
    if mesh.ndim == 1 and placements != ["R"] and shape[int(placements[0][1])] % 2 == 0:
        placements[0] += rng.choice(["", "(split=2)", "(unit=2)"])
    return attr(mesh, placements)


def random_case(seed):
    rng = random.Random(seed)
    shape = tuple(rng.choice([3, 4, 8, 12, 26]) for _ in range(rng.randint(1, 3)))
    values, transform = {name: bits(rng, shape) for name in "xy"}, random_transform(rng, shape)
    old, new = rng.choice(MESHES), rng.choice(MESHES)
    sources = {
        name: with_nan_padding(rs.DistTensor(x, random_layout(rng, mesh, shape)))
        for (name, x), mesh in zip(
            values.items(), [old, rng.choice([old] * 3 + MESHES[:1])], strict=True
        )
    }
    wanted = jax.tree.map(np.asarray, transform(jax.tree.map(jnp.asarray, values)))
    targets = {name: random_layout(rng, new, x.shape) for name, x in wanted.items()}
    return sources, targets, transform, wanted


def assert_same_bits(results, targets, wanted):
    for name, tensor in results.items():
        assert tensor.dist_attr == targets[name]
        assert_every_block_matches(tensor, wanted[name])
        assert tensor.numpy().tobytes() == wanted[name].tobytes()


@pytest.mark.parametrize("seed", range(40))
def test_casts_and_rearrangements_are_exact(seed):
    sources, targets, transform, wanted = random_case(seed)
    push = rs.Transfer(sources, targets, transform=transform)
    if seed % 2:
        limit = push.plan.scratch_bytes // 2
        try:
            push = rs.Transfer(
                sources, targets, transform=transform, options=rs.Options(max_scratch_bytes=limit)
            )
        except ValueError as refusal:
            limit = refusal.least
            push = rs.Transfer(
                sources, targets, transform=transform, options=rs.Options(max_scratch_bytes=limit)
            )
        assert push.plan.scratch_bytes <= limit
    out = rs.reshard(jax.tree.map(np.ones_like, wanted), targets) if seed % 3 else None
    assert_same_bits(push(sources, out=out), targets, wanted)


def quantised(tree):
    scale = jnp.abs(tree["w"]).max(-1, keepdims=True) / 127
    return {"w": jnp.round(tree["w"] / scale).astype("int8"), "scale": scale}


OTHERS = {
    "quantise": quantised,
    "merge an adapter": lambda t: {"w": t["w"] + t["w"][:, :2] @ t["w"][:2] * t["gain"]},
    "loop": lambda t: {"w": jax.lax.map(jnp.cumsum, t["w"]), "order": jnp.argsort(t["w"])},
    "noise": lambda t: {"w": t["w"] + jax.random.normal(t["key"], t["w"].shape)},
    "constants": lambda t: {
        "ones": jnp.ones((5, 3)),
        "w": t["w"] * np.arange(6),
        "none": t["w"][:0],
    },
    "constrain": lambda t: {"w": rs.constrain(t["w"].T, "S0"), "best": t["w"].argmax(0)},
}


@pytest.mark.parametrize("layout", ["S0", "S1", "P"])
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_code_gives_the_values_of_one_device(name, layout):
    values = {
        "w": np.random.default_rng(0).normal(size=(10, 6)).astype("f4"),
        "gain": np.float32(3),
        "key": jax.random.key(1),
    }
    sources = values | {"w": rs.DistTensor(values["w"], attr(mesh_of(4), layout))}
    results = rs.Transfer(sources, attr(mesh_of(3, first=5), "S0"), transform=OTHERS[name])(sources)
    for key, wanted in jax.jit(OTHERS[name])(values).items():
        np.testing.assert_allclose(results[key].numpy(), wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.at[3].set(0),
        lambda x: x.at[np.array([1, 200])].add(5),
        lambda x: jax.lax.dynamic_update_slice(x, x[:2] * 2, (7, 0)),
        lambda x: x + jnp.arange(256)[:, None],
    ],
)
def test_an_op_that_depends_on_the_index_is_applied_just_there(update):
    value, target = counting(256, 16), attr(mesh_of(2, first=6), "S0")
    tensor, wanted = (
        rs.DistTensor(value, attr(mesh_of(4), "S0")),
        np.asarray(update(jnp.asarray(value))),
    )
    rows = rs.Transfer(tensor, target, transform=lambda x: [update(x)[n] for n in (1, 3, 7)])(
        tensor
    )
    np.testing.assert_array_equal([row.numpy() for row in rows], wanted[[1, 3, 7]])
    with pytest.raises(ValueError, match="The least") as refusal:
        rs.Transfer(tensor, target, transform=update, options=rs.Options(max_scratch_bytes=0))
    tightest = rs.Options(max_scratch_bytes=refusal.value.least)
    assert_every_block_matches(
        rs.Transfer(tensor, target, transform=update, options=tightest)(tensor), wanted
    )


def test_a_chain_of_ops_may_be_longer_than_pythons_stack():
    def chain(stack):
        for number in range(1200):
            stack = stack + 1 if number % 2 else -stack
        return stack[1]

    whole = counting(2, 8)
    source = rs.DistTensor(whole, attr(mesh_of(2), "S1"))
    push = rs.Transfer(source, attr(mesh_of(2, first=2), "S0"), transform=chain)
    assert_every_block_matches(push(source), chain(whole))
