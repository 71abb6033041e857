"""The leaf of an uneven, fused or Partial tensor reads as its value, to any library."""

import copy
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import reshard as rs
from tests.support import assert_every_block_matches, attr, collectives_in, mesh_of, random_tensor

MESH = mesh_of(2, 2)
LAYOUTS = ["S0,S0", "R,S1(split=3)", "P,S0", "P(max),R"]
MASK = np.arange(6) < 2
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
each_layout = pytest.mark.parametrize("text", LAYOUTS)


def sample(text="S0,S0"):
    return random_tensor((5, 6), attr(MESH, text))


def doubled(tree):
    return jax.tree.map(lambda x: x + x, tree)


def energy(tensor):
    return rs.spmd(lambda x: (x * x).sum())(tensor)


MAPS = {
    "a mask and a sum": lambda x: x * MASK + 1,
    "less the mean": lambda x: x - jnp.mean(x),
    "a jnp function": lambda x: jnp.where(MASK, jnp.cumsum(x, 1), jnp.square(x)),
    "a method": lambda x: x.clip(0, 2) / x.size + x.max(),
    "a new array": lambda x: jnp.ones_like(x) + jnp.zeros(x.shape, x.dtype),
    "an index": lambda x: x[::-1].T.T,
    "an array first": lambda x: jnp.arange(6.0) * x,
}


@each_layout
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_mapping_over_a_tensor_maps_over_its_value(text, transform):
    tensor, whole = sample(text)
    found = transform(lambda t: {k: jax.tree.map(f, t) for k, f in MAPS.items()})(tensor)
    for name, f in MAPS.items():
        assert found[name].dist_attr == tensor.dist_attr
        close(found[name].numpy(), f(jnp.asarray(whole)), err_msg=name)


@each_layout
def test_a_leaf_has_the_values_shape_and_elements(text):
    tensor, whole = sample(text)
    (leaf,) = jax.tree.leaves(tensor)
    assert (leaf.shape, leaf.size, leaf.nbytes, len(leaf)) == ((5, 6), 30, 120, 5)
    close(np.asarray(leaf), whole)
    close(optax.tree.norm({"w": tensor}), np.linalg.norm(whole))
    close(jax.device_get(tensor).numpy(), whole)
    close(copy.deepcopy(jax.tree.map(lambda x: x, tensor)).numpy(), whole)
    for moved in rs.reshard(leaf, "R"), rs.DistTensor(leaf, attr(MESH, "R")), rs.spmd(abs)(leaf):
        close(abs(moved.numpy()), abs(whole))


def test_what_needs_a_plain_array_says_so():
    (leaf,) = jax.tree.leaves(sample()[0])
    with pytest.raises((TypeError, ValueError), match=r"run this code under reshard\.spmd"):
        lax.exp(leaf)
    with pytest.raises(TypeError, match=r"reshard\.save or reshard\.orbax"):
        _ = leaf.addressable_shards
    with pytest.raises(ValueError, match="holds a leaf of shape"):
        jax.tree.map(lambda x: x[1:], sample()[0]).numpy()


@pytest.mark.parametrize("text", LAYOUTS[:3])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_bare_optax_takes_the_steps_of_one_device(text, transform):
    optimizer = optax.chain(optax.clip_by_block_rms(0.1), optax.adam(0.1))

    def step(params):
        updates, _ = optimizer.update(doubled(params), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    tensor, whole = sample(text)
    close(transform(step)(tensor).numpy(), step(jnp.asarray(whole)))


def test_applying_updates_moves_nothing(monkeypatch):
    tensor, whole = sample()
    monkeypatch.setattr("reshard.tensor.dist_array.nearest_plain", None)
    monkeypatch.setattr("reshard.tensor.dist_tensor.placed", None)
    assert_every_block_matches(optax.apply_updates(tensor, tensor), 2 * whole)


@each_layout
def test_a_tensor_passes_through_jit_and_control_flow_without_a_move(text):
    def same(tensor):
        return jax.tree.map(lambda x: x, tensor)

    def through(t, flag):
        t = lax.scan(lambda t, _: (same(t), None), t, length=2)[0]
        t = lax.while_loop(lambda c: c[1] < 2, lambda c: (same(c[0]), c[1] + 1), (t, 0))[0]
        return lax.cond(flag, same, jax.jit(same), lax.stop_gradient(t))

    tensor, whole = sample(text)
    assert collectives_in(through, tensor, True) == []
    assert jax.eval_shape(through, tensor, True).shape == whole.shape
    assert_every_block_matches(jax.jit(through)(tensor, True), whole)
    negate = jax.jit(lambda t: t.reshard("R").reshard(t.dist_attr) * -1).lower(tensor).compile()
    close(negate(tensor).numpy(), -whole)


def with_rule(f):
    ruled = jax.custom_vjp(f)
    ruled.defvjp(lambda t: (f(t), None), lambda _, cotangent: (f(cotangent),))
    return ruled


def with_tangent(f):
    ruled = jax.custom_jvp(f)
    ruled.defjvp(lambda ts, dts: (f(*ts), f(*dts)))
    return ruled


WRAPPERS = {
    "remat": jax.checkpoint,
    "custom_vjp": with_rule,
    "custom_jvp": lambda f: lambda t: f(with_tangent(lambda t: t)(t)),
    "barrier": lambda f: lambda t: f(lax.optimization_barrier(t)),
    "name": lambda f: lambda t: f(checkpoint_name(t, "saved")),
    "loop": lambda f: lambda t: lax.fori_loop(0, 1, lambda _, t: f(t), t),
    "branch": lambda f: lambda t: lax.switch(jnp.int32(1), [lambda t: t, f], t),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_no_transformation_hands_back_fused_storage_for_the_value(name):
    """It has the value's shape, so nothing else would notice."""
    tensor, whole = random_tensor((4, 6), attr(MESH, "R,S1(split=3)"))
    f = WRAPPERS[name](doubled)
    for run in f, jax.jit(f):
        assert_every_block_matches(run(tensor), 2 * whole)
    for run in jax.grad, lambda loss: jax.jit(jax.grad(loss)):
        assert_every_block_matches(run(lambda t: energy(f(t)))(tensor), 8 * whole)


def test_jit_donates_the_storage():
    tensor, whole = sample()
    assert_every_block_matches(jax.jit(doubled, donate_argnums=0)(tensor), 2 * whole)
    with pytest.raises(RuntimeError, match="donated"):
        tensor.numpy()


GRADIENTS = {
    "grad": jax.grad(energy),
    "jit of grad": jax.jit(jax.grad(energy)),
    "grad of jit": jax.grad(jax.jit(energy)),
    "remat": jax.grad(jax.checkpoint(energy)),
    "two uses": jax.grad(lambda t: (energy(t) + jax.jit(energy)(t)) / 2),
    "scan": jax.grad(lambda t: energy(lax.scan(lambda t, _: (t, None), t, length=2)[0])),
    "leaves": jax.grad(lambda t: sum(jnp.sum(x * x) for x in jax.tree.leaves(t))),
    "vjp": lambda t: jax.vjp(lambda t: t.reshard("S1,R").reshard(t.dist_attr), t)[1](t + t)[0],
    "equinox": eqx.filter_jit(eqx.filter_grad(energy)),
}


@pytest.mark.parametrize("text", LAYOUTS[:3])
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_has_the_value_and_the_layout(name, text):
    tensor, whole = sample(text)
    gradient = GRADIENTS[name](tensor)
    assert gradient.dist_attr == tensor.dist_attr
    close(gradient.numpy(), 2 * whole)


def test_a_tensor_that_the_loss_does_not_read_has_a_gradient_of_zeros():
    tensor, whole = sample()
    assert_every_block_matches(jax.grad(lambda t, x: x)(tensor, 1.0), 0 * whole)


@pytest.mark.parametrize("text", LAYOUTS[:3])
def test_vmap_and_scan_stack_tensors_and_take_them_apart(text):
    tensor, whole = sample(text)
    factors = jnp.array([1.0, -2.0, 3.0])

    def scaled(k):
        return jax.tree.map(lambda x: x * k, tensor)

    expected = np.asarray(factors)[:, None, None] * whole
    for stack in jax.vmap(scaled)(factors), lax.map(scaled, factors):
        close(np.asarray(jax.tree.leaves(stack)[0]), expected)
        close(jax.tree.map(lambda x: x[1], stack).numpy(), expected[1])
        close(jax.vmap(energy)(stack), np.square(expected).sum((1, 2)))
        close(
            lax.scan(lambda _, t: (0, energy(t)), 0, stack, length=3)[1],
            np.square(expected).sum((1, 2)),
        )
    assert_every_block_matches(jax.vmap(lambda k: tensor, out_axes=None)(factors), whole)
    with pytest.raises(ValueError, match="cannot take apart"):
        jax.vmap(energy)(tensor)


def test_a_plain_tensor_has_its_storage_as_its_leaf():
    tensor, _ = random_tensor((4, 6), attr(MESH, "S0,S1"))
    assert jax.tree.leaves(tensor)[0] is tensor.storage
