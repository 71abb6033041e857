"""The work of choosing layouts, on meshes of many axes and for ops of many operands."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.partitioner.test_programs import STEPS
from tests.rules.cases import assert_all_match, routes, sample, spec
from tests.support import attr, mesh_of


def descend(weights, x):
    gradients = jax.grad(lambda w: jnp.square(jnp.tanh(x @ w[0]) @ w[1] - x).mean())(weights)
    return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]


def explain_descent(mesh, x, up, down):
    weights = [spec((256, 1024), up, mesh), spec((1024, 256), down, mesh)]
    return rs.spmd(descend, weights).explain(weights, spec((64, 128, 256), x, mesh))


def test_axes_of_size_one_change_no_collective_and_no_figure():
    plain = explain_descent(mesh_of(4, 2), "S0,R", "S0,S1", "S1,S0")
    texts = "S0,S0,S0,S1,S2,R", "S0,S0,S0,S1,S1,S1", "S1,S1,S1,S0,P,S0"
    padded = explain_descent(mesh_of(1, 4, 1, 1, 1, 2), *texts)
    assert plain.collectives
    assert (padded.flops, padded.peak_bytes) == (plain.flops, plain.peak_bytes)
    assert (padded.collectives, padded.received_bytes) == (plain.collectives, plain.received_bytes)


@pytest.mark.parametrize(
    ("f", "text", "expected"),
    [
        (lambda x: x + 1, "S0,S1,P", "S0,S1,P"),
        (jnp.abs, "S1(split=2),S0(order=1),S0", "S1(split=2),S0(order=1),S0"),
        (lambda x: jnp.abs(x).T, "S0,S0,P", "S1,S1,R"),
        (lambda x: x.max(0), "S0,S1,R", "R,S0,R"),
        (lambda x: x.reshape(-1), "S0,S0,R", "S0,S0,R"),
        (lambda x: rs.constrain(x, "P(min),R,S1(sizes=(4,))"), "S0,P,R", "P(min),R,S1(sizes=(4,))"),
        (lambda x: lax.map(jnp.abs, x), "S1,S1,R", "S1,S1,R"),
        (lambda x: lax.fori_loop(0, 2, lambda _, y: y + x, x), "S0,S1,R", "S0,S1,R"),
    ],
)
def test_results_keep_the_placements_on_axes_of_size_one(f, text, expected):
    mesh = mesh_of(1, 2, 1)
    samples = [sample((6, 4), attr(mesh, text))]
    assert rs.spmd(f)(samples[0][0]).dist_attr == attr(mesh, expected)
    assert_all_match([(text, f, samples)])


@pytest.mark.parametrize(("shape", "steps"), [((1, 2, 1, 3), STEPS[::2]), ((2, 2, 2), STEPS[1::2])])
def test_ops_match_one_device_on_a_mesh_of_many_axes(shape, steps, monkeypatch):
    # Eight devices make only three real axes, so two count as many here.
    monkeypatch.setattr("reshard.rules.strategies.FEW_AXES", 1)
    rng, mesh = np.random.default_rng(0), mesh_of(*shape)

    def anyhow(seed):
        return sample(
            (5, 5), attr(mesh, [*rng.choice(["R", "S0", "S1", "P"], mesh.ndim)]), seed=seed
        )

    cases = [
        (n, lambda x, y, f=f: f(x % 3, y / 250), [anyhow(0), anyhow(1)])
        for n, f in enumerate(steps)
    ]
    assert_all_match(cases, rtol=1e-4)


def test_six_real_axes_still_find_the_plain_plan():
    mesh = mesh_of(*[2] * 6)
    layouts = "S0,S0,S0,R,R,R", "R,R,R,S1,S1,S1", "R,R,R,S0,S0,S0"
    assert sorted(routes(explain_descent(mesh, *layouts)), reverse=True) == [
        "S0,S0,S0,P,P,P -> S0,S0,S0,R,R,R",
        "P,P,P,S1,S1,S1 -> R,R,R,S1,S1,S1",
        "P,P,P,S0,S0,S0 -> R,R,R,S0,S0,S0",
    ]


@pytest.mark.parametrize("text", ["S0", "S1", "P"])
def test_a_concatenation_of_raveled_leaves_takes_linear_work(text):
    def python_calls(count):
        leaves = [spec((4 * count + 4 * n, 8 + n % 5), text) for n in range(count)]
        flatten = rs.spmd(lambda xs: jnp.concatenate([x.ravel() for x in xs]))
        with cProfile.Profile() as profile:
            flatten.explain(leaves)
        return pstats.Stats(profile).total_calls

    assert python_calls(120) < 5 * python_calls(30)
