"""Whole-matrix optimizers give each matrix one owner, and take the steps of one device."""

import functools
import itertools

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import reshard as rs
from tests.support import FEWEST_BYTES, attr, mesh_of, with_nan_padding

LINE, GRID = mesh_of(4, names=["dp"]), mesh_of(2, 2, names=["dp", "tp"])
H100 = rs.Options(machine=rs.Machine.named("h100"))


def newton_schulz(g, steps=2):
    x = g / jnp.linalg.norm(g, axis=(-2, -1), keepdims=True)
    for _ in range(steps):
        a = x @ x.mT
        x = 3.4 * x + (2 * a @ a - 4.8 * a) @ x
    return x


def inverse_root(a):
    w, v = jnp.linalg.eigh(a + jnp.eye(a.shape[-1]))
    return (v * w[..., None, :] ** -0.25) @ v.mT


def shampoo(g):
    return inverse_root(g @ g.mT) @ g @ inverse_root(g.mT @ g)


def until_converged(g):
    """Each matrix takes its own number of turns, and on zeros the loop would never end."""

    def is_far(x):
        return ~(jnp.abs(x @ x.T - jnp.eye(len(x))).max() < 1e-3)

    return lax.while_loop(is_far, lambda x: 1.5 * x - 0.5 * x @ x.T @ x, g / jnp.linalg.norm(g))


def in_a_basis(g):
    """As in SOAP, with a refresh that only some matrices get."""

    def refreshed(a):
        q = jnp.linalg.qr(a + jnp.eye(len(a)))[0]
        return q[:, jnp.argsort(jnp.diag(a))].at[jnp.argmax(a[0]), 0].add(1)

    q = lax.cond(g[0, 0] > 0, refreshed, jnp.sin, g @ g.T)
    return q @ jnp.tanh(q.T @ g)


def polar(g):
    u, _, v = jnp.linalg.svd(g, full_matrices=False)
    return u @ v


def each(f):
    return lambda tree: jax.tree.map(f, tree)


def specs(count, shape, layout, mesh=LINE):
    return [rs.TensorSpec(shape, "float32", attr(mesh, layout))] * count


def filled(tree):
    rng = np.random.default_rng(0)
    wholes = jax.tree.map(lambda s: rng.normal(size=s.shape).astype(s.dtype), tree)
    place = lambda x, s: with_nan_padding(rs.DistTensor(x, s.dist_attr))  # noqa: E731
    return jax.tree.map(place, wholes, tree), wholes


def has_owners(report):
    return any(move.needed_by == "matrix_owners" for move in report.moves)


def assert_close(found, expected):
    leaves = jax.tree.leaves(found, lambda x: isinstance(x, rs.DistTensor))
    for a, b in zip(leaves, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=2e-3, atol=2e-3)


def least_bytes(tree):
    """Every shard goes to an owner and comes back, but for those that the owner holds."""
    return sum(2 * s.block_bytes * (1 - 1 / s.process_mesh.size) for s in jax.tree.leaves(tree))


def in_turns(tree):
    return [lax.map(newton_schulz, stack) for stack in tree]


def in_turns_within(tree):
    return [jax.vmap(lambda stack: lax.map(newton_schulz, stack))(stacks) for stacks in tree]


def by_layer(tree):
    return [jnp.stack([newton_schulz(g) for g in stack]) for stack in tree]


def twice_in_a_loop(tree):
    return lax.fori_loop(0, 2, lambda _, tree: each(newton_schulz)(tree), tree)


def if_finite(tree):
    return lax.cond(jnp.isfinite(tree[0]).all(), each(newton_schulz), each(jnp.zeros_like), tree)


def around_a_constraint(tree):
    return [newton_schulz(rs.constrain(newton_schulz(g), "S0")) for g in tree]


def around_a_global_norm(tree):
    updates = each(newton_schulz)(tree)
    return [
        newton_schulz(u / optax.tree.norm(updates) + g) for u, g in zip(updates, tree, strict=True)
    ]


def between_two_models(tree):
    """Neither is under `jax.grad`, as with a backward pass that is written by hand."""
    hidden = [*itertools.accumulate(tree, lambda x, w: jnp.tanh(x @ w / 3))]
    updates = [newton_schulz(h + w) for h, w in zip(hidden, tree, strict=True)]
    return updates, functools.reduce(jnp.matmul, updates, hidden[-1])


def scaled_apart(tree):
    """A number of its own enters the work on each stack, and on each of its matrices."""

    def update(g):
        a = g @ g.mT * g.mean() * jnp.cos(g[:, :1, :1])
        return a @ a @ g

    return each(update)(tree)


CASES = {
    "a list": (each(newton_schulz), specs(4, (8, 12), "S0")),
    "uneven shards and shares": (each(newton_schulz), specs(7, (9, 11), "S0")),
    "two shapes and layouts": (
        each(newton_schulz),
        [*specs(4, (8, 8), "S0"), *specs(4, (8, 8), "S1"), *specs(1, (3, 5), "S0")],
    ),
    "partial gradients": (each(shampoo), specs(4, (8, 12), "P,S0", GRID)),
    "two short stacks": (each(newton_schulz), specs(2, (2, 8, 12), "S1")),
    "an uneven stack": (each(shampoo), specs(1, (3, 8, 12), "S1,S2", GRID)),
    "a stack in its last dim": (
        each(jax.vmap(newton_schulz, 2, 2)),
        specs(2, (8, 12, 2), "S0"),
    ),
    "a stack that is cut": (in_turns_within, specs(2, (4, 2, 8, 12), "S0,S2", GRID)),
    "a stack with lookups": (each(jax.vmap(in_a_basis)), specs(2, (2, 8, 12), "S1")),
    "a stack in turns": (in_turns, specs(1, (4, 8, 12), "S1")),
    "a stack by layer": (by_layer, specs(1, (4, 8, 12), "S1")),
    "numbers of their own": (scaled_apart, specs(2, (2, 8, 12), "S1")),
    "a loop with a test": (each(until_converged), specs(3, (8, 12), "S0")),
    "a mapped loop": (each(jax.vmap(until_converged)), specs(3, (2, 8, 12), "S1")),
    "a branch": (each(in_a_basis), specs(4, (8, 12), "S0")),
    "an svd": (each(polar), specs(3, (8, 12), "S0")),
    "inside a loop": (twice_in_a_loop, specs(4, (8, 12), "S0")),
    "inside a branch": (if_finite, specs(4, (8, 12), "S0")),
    "around a global norm": (around_a_global_norm, specs(4, (8, 12), "S0")),
    "between two models": (between_two_models, specs(4, (8, 8), "S0")),
    "two stages": (around_a_constraint, specs(4, (8, 12), "S0")),
}


@pytest.mark.parametrize("name", CASES)
def test_owners_give_the_values_of_one_device(name):
    f, tree = CASES[name]
    step, (tensors, wholes) = rs.spmd(f, options=FEWEST_BYTES), filled(tree)
    assert has_owners(step.explain(tensors))
    assert_close(step(tensors), jax.jit(f)(wholes))


def test_a_mapped_loop_without_owners_stops_each_row_on_its_own():
    def f(tree):
        def turn(carry):
            return carry[0] - 1, jnp.tanh(carry[1] @ tree[1][0])

        run = jax.vmap(lambda n, x: lax.while_loop(lambda carry: carry[0] > 0, turn, (n, x)))
        return run(jnp.arange(5), tree[0])[1]

    tensors, wholes = filled(specs(2, (5, 9, 9), "S0"))
    assert not rs.spmd(f).explain(tensors).replicated
    assert_close(rs.spmd(f)(tensors), jax.jit(f)(wholes))


def test_matrices_that_get_different_work_are_not_confused():
    def f(tree):
        return [(g @ g.T + n % 2) @ g @ (g.T @ g) / 100 for n, g in enumerate(tree)]

    step, (tensors, wholes) = rs.spmd(f, options=FEWEST_BYTES), filled(specs(8, (8, 12), "S0"))
    assert has_owners(step.explain(tensors))
    assert_close(step(tensors), f(wholes))


@pytest.mark.parametrize(
    "mixed",
    [
        lambda a: a - a.mean(0),
        lambda a: a[::-1],
        lambda a: jnp.cumsum(a, 0),
        lambda a: a * jnp.arange(2.0)[:, None, None],
        lambda a: a * np.arange(2.0)[:, None, None],
        lambda a: a.at[1].set(0),
        lambda a: lax.scan(lambda total, row: (total + row,) * 2, a[0], a)[1],
    ],
)
def test_a_stack_whose_matrices_are_not_treated_alike_keeps_its_values(mixed):
    f = each(lambda g: newton_schulz(mixed(g @ g.mT) @ g + g))
    tensors, wholes = filled(specs(2, (2, 8, 12), "S1"))
    assert_close(rs.spmd(f, options=FEWEST_BYTES)(tensors), jax.jit(f)(wholes))


def muon_step(params, state, grads, tx):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def muon_of(params, **settings):
    """Return the optimizer, and a state that lies beside parameters of different shapes."""
    sides = optax.contrib.MuonDimensionNumbers(-2, -1)
    tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=each(lambda _: sides), **settings)
    shapes = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), params)
    by_shape = {spec.shape: spec for spec in params}
    state = jax.eval_shape(tx.init, shapes)
    return tx, jax.tree.map(lambda x: by_shape.get(x.shape) or np.ones(x.shape, x.dtype), state)


FSDP, FSDP_AND_TP = mesh_of(8), mesh_of(16, 4)
MODELS = {
    "lists": [*specs(8, (512, 512), "S0", FSDP), *specs(8, (2048, 512), "S0", FSDP)],
    "stacks": [*specs(2, (12, 512, 512), "S1", FSDP), *specs(1, (8, 2048, 512), "S2", FSDP)],
    "two axes": specs(2, (32, 4096, 4096), "S1,S2", FSDP_AND_TP),
}


@pytest.mark.parametrize("options", [None, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("name", MODELS)
def test_muon_moves_each_matrix_there_and_back_and_shares_the_work(name, options):
    params = MODELS[name]
    tx, state = muon_of(params)
    step = rs.spmd(functools.partial(muon_step, tx=tx), (rs.like(0), rs.like(1)), options=options)
    report = step.explain(params, state, params)
    assert report.received_bytes <= 1.01 * least_bytes(params)
    sides = [(np.prod(s.shape[:-2]), *sorted(s.shape[-2:])) for s in params]
    flops = sum(count * 5 * (4 * m * m * n + 2 * m**3) for count, m, n in sides)
    assert report.flops <= 1.02 * flops / params[0].process_mesh.size


@pytest.mark.parametrize("f", [functools.partial(newton_schulz, steps=5), shampoo])
@pytest.mark.parametrize("name", ["lists", "stacks"])
def test_so_does_a_function_that_is_written_out(name, f):
    report = rs.spmd(each(f), rs.like(0), options=H100).explain(MODELS[name])
    assert report.received_bytes <= 1.01 * least_bytes(MODELS[name])


def test_a_training_step_with_muon_is_that_of_one_device():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(0.1, ns_steps=2))

    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w / 3)
        return jnp.square(x @ x.T).mean()

    def train(params, state, x):
        return muon_step(params, state, jax.grad(loss)(params, x), tx)

    (params, (x,)), (wholes, (batch,)) = filled([specs(4, (8, 8), "S0"), specs(1, (16, 8), "S0")])
    step = rs.spmd(train, (rs.like(0), rs.like(1)), options=FEWEST_BYTES)
    state = rs.shard_optimizer(tx).init(params)
    assert has_owners(step.explain(params, state, x))
    assert_close(jax.jit(step)(params, state, x), jax.jit(train)(wholes, tx.init(wholes), batch))


def test_owners_are_not_used_where_they_would_lose():
    f = each(newton_schulz)
    assert not rs.spmd(f).explain(specs(4, (512, 512), "R")).moves
    assert not rs.spmd(f).explain(specs(1, (4, 512, 512), "S0")).moves
    # Half of the devices would be idle, which costs more than the bytes that it saves.
    assert not has_owners(rs.spmd(f).explain(specs(2, (4096, 4096), "S0")))


def test_owners_are_not_used_if_only_the_shards_fit():
    tree = specs(4, (2048, 2048), "S0", mesh_of(16))
    step = functools.partial(rs.spmd, each(newton_schulz), rs.like(0))
    owned = step(options=FEWEST_BYTES).explain(tree)
    machine = attrs.evolve(FEWEST_BYTES.machine, memory_bytes=owned.peak_bytes - 1)
    lean = step(options=rs.Options(machine=machine)).explain(tree)
    assert has_owners(owned) and not has_owners(lean)
    assert lean.peak_bytes < owned.peak_bytes
