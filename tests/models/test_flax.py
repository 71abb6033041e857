"""Models of Flax NNX and Linen go in and come out whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reshard as rs
from tests.models.common import MESH, RULES, X, assert_same_values, batch
from tests.shardings import named
from tests.support import attr, mesh_of

# Flax uses JAX's private modules, so it may not import for a while after a release of JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
nn = pytest.importorskip("flax.linen")
TrainState = pytest.importorskip("flax.training.train_state").TrainState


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


JITTED, SGD = nnx.jit(step), optax.sgd(0.1, momentum=0.9)


def optimizer_of(model, wrap=lambda tx: tx):
    return nnx.Optimizer(model, wrap(SGD), wrt=nnx.Param)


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
        np.testing.assert_allclose(float(loss), JITTED(plain, plain_optimizer, X), rtol=1e-4)
    assert_same_values((model, optimizer), (plain, plain_optimizer))
    assert model.first.kernel is model.second.kernel
    kernel = model.first.kernel.get_value()
    assert isinstance(kernel, jax.Array) if way == "not placed" else str(kernel.dist_attr) == "R,S1"


def test_a_step_that_returns_only_some_of_what_it_changes_updates_all_of_it():
    def some(model, optimizer, x):
        return step(model, optimizer, x), model, nnx.state(optimizer)

    plain, given = (Net(), optimizer_of(Net())), rs.reshard((Net(), optimizer_of(Net())), RULES)
    rs.spmd(some, (None, rs.like(0), rs.like(1)))(*given, batch())
    JITTED(*plain, X)
    assert_same_values(given, plain)


def test_donation_spares_the_variables_that_a_step_leaves_alone():
    def double(model):
        model.first.bias[...] = 2 * model.first.bias[...] + 1

    plain, model, doubled = Net(), rs.reshard(Net(), RULES), rs.spmd(double, donate_argnums=0)
    for _ in range(2):
        doubled(model)
        double(plain)
    assert_same_values(model, plain)
    with pytest.raises(TypeError, match=r"run that code under reshard\.spmd"):
        double(model)


def test_an_nnx_model_is_saved_and_loaded_by_either_spelling_of_its_names(tmp_path):
    model = rs.reshard(Net(), RULES)
    rs.save(model, tmp_path / "long")
    by_name = rs.load(tmp_path / "long", RULES)
    assert str(by_name["first.kernel.value"].dist_attr) == "R,S1"
    rs.save({name.removesuffix(".value"): x for name, x in by_name.items()}, tmp_path / "short")
    rs.save(nnx.state(model), tmp_path / "state")
    for folder in ("long", "short", "state"):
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
    push = rs.Transfer(model, named(ids=[6, 7]), transform=lambda model: model)
    push(model, out=(served := push(rs.reshard(Net(1), RULES))))
    assert_same_values(served, Net())
    model.eval()
    with pytest.raises(ValueError, match="static fields"):
        push(model)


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
