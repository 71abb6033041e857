"""Models of Flax NNX, Linen and Equinox go in and come out whole. The manual trains two more."""

import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import reshard as rs
from tests.support import attr, mesh_of

MESH = mesh_of(2, 2, names=["dp", "tp"])
RULES = rs.Rules(MESH, {"*.kernel": {"tp": "S1"}, "*": "R"})
X = np.random.default_rng(0).normal(size=(6, 5)).astype("f4")


def batch():
    return rs.DistTensor(X, attr(MESH, "S0,R"))


def assert_same_values(got, want):
    leaves = jax.tree.leaves(got, lambda x: isinstance(x, rs.DistTensor))
    for a, b in zip(leaves, jax.tree.leaves(want), strict=True):
        if not hasattr(b, "dtype"):
            assert a == b and type(a) is type(b)
        elif jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(a), jax.random.key_data(b))
        else:
            np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-5)


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.first, self.second = nnx.Linear(5, 5, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(jnp.tanh(self.first(x)))))


def step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
    optimizer.update(model, grads)
    return loss


def optimizer_of(model, wrap=lambda tx: tx):
    return nnx.Optimizer(model, wrap(optax.sgd(0.1, momentum=0.9)), wrt=nnx.Param)


@pytest.mark.parametrize("way", ["placed together", "sharded optimizer", "not placed"])
def test_the_usual_nnx_step_trains_in_place(way):
    plain, model = Net(), Net()
    plain_optimizer, optimizer = optimizer_of(plain), optimizer_of(model)
    if way == "placed together":
        model, optimizer = rs.reshard((model, optimizer), RULES)
    elif way == "sharded optimizer":
        optimizer = optimizer_of(model := rs.reshard(model, RULES), rs.shard_optimizer)
    train = rs.spmd(step, donate_argnums=(0, 1) if way == "placed together" else ())
    for _ in range(3):
        loss = train(model, optimizer, batch())
        np.testing.assert_allclose(float(loss), step(plain, plain_optimizer, X), rtol=1e-4)
    assert_same_values((model, optimizer), (plain, plain_optimizer))
    assert model.first.kernel is model.second.kernel
    kernel = model.first.kernel.get_value()
    assert isinstance(kernel, jax.Array) if way == "not placed" else str(kernel.dist_attr) == "R,S1"


def test_a_step_that_returns_its_model_leaves_the_given_one_alone():
    def returning(model, optimizer, x):
        step(model, optimizer, x)
        return model, optimizer

    plain, given = (Net(), optimizer_of(Net())), rs.reshard((Net(), optimizer_of(Net())), RULES)
    new = rs.spmd(returning, (rs.like(0), rs.like(1)))(*given, batch())
    assert_same_values(given, plain)
    assert_same_values(new, returning(*plain, X))
    assert new[0].first.kernel is new[0].second.kernel


def test_changes_that_cannot_be_kept_are_not_dropped_silently():
    def count(model):
        model.calls += 1

    model = Net()
    model.calls = jnp.zeros(())
    with pytest.raises(ValueError, match=r"argument 0\.calls in place"):
        rs.spmd(count)(model)
    with pytest.warns(UserWarning, match=r"adds argument 0\.seen"):
        rs.spmd(lambda model, x: setattr(model, "seen", nnx.Intermediate(x)))(model, batch())


def test_an_nnx_model_is_saved_and_loaded_by_either_spelling_of_its_names(tmp_path):
    model = rs.reshard(Net(), RULES)
    rs.save(model, tmp_path / "long")
    by_name = rs.load(tmp_path / "long", RULES)
    assert str(by_name["first.kernel.value"].dist_attr) == "R,S1"
    rs.save({name.removesuffix(".value"): x for name, x in by_name.items()}, tmp_path / "short")
    for folder in ("long", "short"):
        loaded = rs.load(tmp_path / folder, RULES, like=nnx.eval_shape(lambda: Net(1)))
        assert_same_values(loaded, Net())
        assert loaded.first.kernel is loaded.second.kernel
    whole_paths = rs.Rules(MESH, {"*.kernel.value": "S0,R", "*": "R"})
    assert str(rs.reshard(model, whole_paths).first.kernel.get_value().dist_attr) == "S0,R"


def test_an_nnx_model_is_pushed_with_its_ties():
    push = rs.Transfer(model := rs.reshard(Net(), RULES), attr(mesh_of(2, first=6), "R"))
    served = push(model, out=push(rs.reshard(Net(1), RULES)))
    assert_same_values(served, Net())
    assert served.first.kernel is served.second.kernel


def test_a_key_named_value_is_not_taken_for_a_variable():
    tree = {"mlp": X, "attention": {"mlp": {"value": X}}}
    placed = rs.reshard(tree, rs.Rules(MESH, {"*mlp": "S0,R", "*": "R"}))
    assert str(placed["attention"]["mlp"]["value"].dist_attr) == "R,R"


def test_a_rule_that_matches_nothing_shows_real_names():
    with pytest.warns(UserWarning, match=r"no tensor: '\*\.kernal'.*'first\.kernel\.value'"):
        rs.reshard(Net(), rs.Rules(MESH, {"*.kernal": "R,S1", "*": "R"}))


def test_a_linen_train_state_trains_and_is_stored(tmp_path):
    boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "tp"))
    net = nn.Sequential([nn.Dense(7, kernel_init=boxed), nn.tanh, nn.Dense(5)])
    params = nn.unbox(net.init(jax.random.key(0), X))
    plain = TrainState.create(apply_fn=net.apply, params=params, tx=optax.sgd(0.1, momentum=0.9))

    def train(state, x):
        grads = jax.grad(lambda p: jnp.square(state.apply_fn(p, x)).mean())(state.params)
        return state.apply_gradients(grads=grads)

    state = rs.spmd(train, rs.like(0))(rs.reshard(plain, RULES), batch())
    rs.save(state, tmp_path)
    assert_same_values(rs.load(tmp_path, like=state), jax.jit(train)(plain, X))


class Block(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    repeats: int
    name: str

    def __call__(self, x, key):
        for _ in range(self.repeats):
            x = self.dropout(self.mlp(x), key=key)
        return x


def test_an_equinox_model_keeps_its_settings(tmp_path):
    key = jax.random.key(0)
    plain = Block(eqx.nn.MLP(5, 5, 7, 1, key=key), eqx.nn.Dropout(0.1), 2, "block")
    model = rs.reshard(plain, rs.Rules(MESH, {"*": {"tp": "S0"}}))
    run = rs.spmd(lambda model, x: (rs.constrain(model, "R"), jax.vmap(model, (0, None))(x, key)))
    assert_same_values(run(model, batch()), (plain, jax.vmap(plain, (0, None))(X, key)))
    rs.save(model, tmp_path)
    assert_same_values(rs.load(tmp_path, like=model), plain)
    assert_same_values(rs.spmd(eqx.combine)(*eqx.partition(model, eqx.is_array)), plain)


def test_none_of_them_is_imported():
    code = (
        "import sys, reshard, reshard.paddle; print({'flax', 'equinox', 'optax'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
