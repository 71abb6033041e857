"""Whole programs: random ones, control flow, and what JAX and optax put into a jaxpr."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.partitioner.compiled import collectives_of, received_bytes
from tests.rules.cases import LINE, MESH, assert_all_match, routes, sample, spec
from tests.support import FEWEST_BYTES, attr, layouts

SIDE = 5
LAYOUTS = [*layouts(MESH, 2, ["P"]), attr(MESH, "S1(order=1),S1"), attr(MESH, "P(avg),S0")]
PICKS = np.array([4, 0, 0, 2, 3])

# Each makes a square of two squares, and keeps values small.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x - 2 * y + 1,
    lambda x, y: jnp.sin(x * y),
    lambda x, y: x @ y / SIDE,
    lambda x, y: x.T,
    lambda x, y: x - y.mean(0),
    lambda x, y: jax.nn.softmax(x, 0) * y.sum() / SIDE,
    lambda x, y: x + jax.nn.logsumexp(y, 1, keepdims=True),
    lambda x, y: jnp.where(jnp.tri(SIDE, dtype=bool), x, y),
    lambda x, y: jnp.concatenate([x[2:], y[:2]]),
    lambda x, y: jnp.pad(x[1:, :-2], [(0, 1), (1, 1)]),
    lambda x, y: jnp.stack([x, y], 1).reshape(2, SIDE, SIDE)[1],
    lambda x, y: jnp.cumsum(x, 1) / SIDE,
    lambda x, y: x[PICKS],
    lambda x, y: x.at[:, PICKS].add(y),
    lambda x, y: lax.scan(lambda c, row: (c / 2 + row * y[0], jnp.cos(c)), x[0], x)[1],
    lambda x, y: lax.cond(y[0, 0] > 0.123, lambda: x.T + y, lambda: x @ y / SIDE),
    lambda x, y: jax.checkpoint(lambda a: jnp.tanh(a @ y / SIDE))(x),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    lines = [(rng.choice(STEPS), rng.integers(n + 3)) for n in range(6)]
    pin, place = rng.choice(LAYOUTS), rng.integers(len(lines))

    def program(*inputs):
        values = [x % 3 if n == 0 else x / 250 for n, x in enumerate(inputs)]
        for number, (step, other) in enumerate(lines):
            value = step(values[-1], values[other])
            values.append(rs.constrain(value, pin) if number == place else value)
        return values[-1], values[-3]

    def gradients(*inputs):
        return jax.grad(lambda *xs: jnp.sin(program(*xs)[0]).sum(), (0, 1, 2))(*inputs)

    samples = [sample((SIDE, SIDE), rng.choice(LAYOUTS), seed=n) for n in range(3)]
    return seed, gradients if seed % 2 else program, samples


@pytest.mark.parametrize("batch", range(2))
def test_random_programs_and_their_gradients_match_one_device(batch):
    cases = [random_case(6 * batch + n) for n in range(6)]
    assert_all_match(cases, rtol=1e-4, options=FEWEST_BYTES if batch % 2 else None)


KINDS = {
    **dict.fromkeys(["psum", "pmax", "pmin"], "all-reduce"),
    "psum_scatter": "reduce-scatter",
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "ppermute": "collective-permute",
}


# Programs and gradients, on both kinds of machine.
@pytest.mark.parametrize("seed", [0, 1, 4, 8, 10, 11])
def test_explain_gives_the_collectives_and_bytes_of_the_compiled_program(seed):
    _, f, samples = random_case(seed)
    # A sharded JAX array, both as an argument and closed over, must be counted like a tensor.
    array = rs.DistTensor(np.ones((6, 6)), attr(MESH, "S1,S0")).to_jax()
    closed = array * 2
    step = rs.spmd(
        lambda xs, a: f(*xs[:2], xs[2] + (a @ closed)[:SIDE, :SIDE]),
        "S0,R",
        options=FEWEST_BYTES if seed >= 6 else None,
    )
    arguments = [tensor for tensor, _ in samples], array
    explanation, compiled = step.explain(*arguments), collectives_of(step.lower(*arguments))
    assert sorted(map(KINDS.get, explanation.collectives)) == sorted(kind for kind, *_ in compiled)
    # A plan rounds each all-reduce's share to the nearest byte.
    sums = [
        m.repeats
        for m in explanation.moves
        for s in m.plan.steps
        if KINDS.get(s.collective) == "all-reduce"
    ]
    assert explanation.received_bytes == pytest.approx(received_bytes(compiled), abs=sum(sums) / 2)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def loops(x):
    def turn(carry, row):
        return (carry[0] + row.sum(), carry[1].T / 2 + row[:4]), row * carry[0]

    scanned = lax.scan(turn, (0.0, jnp.zeros((4, 4))), x, reverse=True)
    halved = lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x)
    return scanned, halved, lax.fori_loop(0, 3, lambda n, y: y.at[n].add(x[n + 1]), x)


def test_ordinary_jax_code_matches_one_device():
    def solve(x):
        return jnp.linalg.solve(x.T @ x / 1e4 + 9 * jnp.eye(4), x[0] / 100)

    functions = [
        loops,
        lambda x: lax.switch(x.argmax() % 3, [jnp.abs, lambda y: y * y.sum(0), jnp.ones_like], x),
        lambda x: jax.vmap(lambda row: lax.while_loop(lambda s: s < 9, lambda s: s + 99, row[0]))(
            x
        ),
        jax.grad(lambda x: (jax.jit(jax.nn.relu)(clipped_gradient(x)) * 3).sum()),
        lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
        lambda x: (solve(x), jnp.trace(x), jnp.fft.fft(x / 100)),
    ]
    samples = [[sample((5, 4), attr(MESH, text))] for text in ("S0,S1", "P,S0")]
    assert_all_match([(n, f, s) for n, f in enumerate(functions) for s in samples], rtol=1e-4)


def test_a_carry_that_starts_as_zeros_takes_the_layout_of_the_body():
    def accumulate(batches):
        return lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((6, 6)), batches)[0]

    explanation = rs.spmd(accumulate, "R").explain(spec((10, 8, 6), "S1"))
    assert routes(explanation) == ["P -> R"]
    assert explanation.moves[0].repeats == 1


def test_a_loop_moves_its_constants_once_and_counts_its_own_moves_every_turn():
    def f(x, w):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w) - h.max(), None), x, length=7)[0]

    moves = rs.spmd(f).explain(spec((4096, 8), "S0"), spec((8, 8), "S0")).moves
    assert [(m.plan.source.shape, m.repeats) for m in moves] == [((8, 8), 1), ((), 7)]


def test_a_constraint_on_a_constant_of_a_loop_counts_as_asked_for():
    def f(x, w):
        return lax.scan(lambda h, _: (h @ rs.constrain(w, "R"), None), x, length=7)[0]

    (move,) = rs.spmd(f).explain(spec((64, 8), "S0"), spec((8, 8), "S0")).moves
    assert (move.requested, move.repeats) == (True, 1)


def test_remat_still_recomputes():
    gradient = rs.spmd(jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(y * y))(x).sum()))
    tensor = sample((5, 4), attr(LINE, "S0"))[0]
    assert "optimization_barrier" in jax.jit(gradient).lower(tensor).as_text()
    assert not gradient.explain(tensor).moves
