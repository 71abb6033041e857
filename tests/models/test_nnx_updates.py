"""`spmd` changes the NNX models that it is given as `nnx.jit` does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reshard as rs
from tests.models.common import MESH, RULES, X, assert_same_values, batch
from tests.support import attr, mesh_of

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.calls = nnx.Linear(5, 5, rngs=rngs), nnx.data(jnp.zeros(()))


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.a = self.b = Block(rngs)
        self.head = nnx.Linear(5, 5, rngs=rngs)
        self.head.kernel = self.a.linear.kernel
        self.norm, self.dropout = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.history, self.mode = nnx.data([jnp.ones(2), jnp.zeros(3)]), 0

    def __call__(self, x):
        return self.head(self.dropout(self.norm(jnp.tanh(self.b.linear(self.a.linear(x))))))


SGD = optax.sgd(0.1, momentum=0.9)
"""It is part of an optimizer's structure, so tests share programs only if they share it."""


def make():
    model = Net()
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    return model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss"))


def trains(model, optimizer, metrics, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)
    return loss


def trains_and_returns(model, optimizer, metrics, x):
    return trains(model, optimizer, metrics, x), model, optimizer


def returns_parts(model, optimizer, metrics, x):
    model.head.bias[...] += x.mean(0)
    return {"part": model.a, "in new": nnx.List([model.head, nnx.Param(x)]), "v": model.head.bias}


def returns_a_copy(model, optimizer, metrics, x):
    copy = nnx.clone(model)
    copy.head.bias[...] += 1
    return copy


def sows(model, optimizer, metrics, x):
    model.a.sow(nnx.Intermediate, "seen", model.a.linear(x))


def adds(model, optimizer, metrics, x):
    model.extra = model.again = Block(nnx.Rngs(1))
    model.extra.linear.bias = model.head.bias
    return model.extra


def replaces(model, optimizer, metrics, x):
    old, model.head.kernel = model.head.kernel, nnx.Param(2 * model.head.kernel[...])
    return old


def deletes(model, optimizer, metrics, x):
    if hasattr(model, "norm"):
        del model.norm, model.b, model.mode


def swaps(model, optimizer, metrics, x):
    model.head, model.a.linear = model.a.linear, model.head
    model.norm.scale[...], model.norm.bias[...] = model.norm.bias[...], model.norm.scale[...]


def sets_arrays(model, optimizer, metrics, x):
    model.a.calls += 1
    model.b.calls += x.sum()
    model.history[0] *= 2
    model.last = nnx.data(x)


def sets_static_attributes(model, optimizer, metrics, x):
    model.mode += 1
    model.eval()


def changes_a_shape(model, optimizer, metrics, x):
    model.head.kernel.set_value(model.head.kernel[...].sum(0))


STEPS = [
    trains,
    trains_and_returns,
    returns_parts,
    returns_a_copy,
    sows,
    adds,
    replaces,
    deletes,
    swaps,
    sets_arrays,
    sets_static_attributes,
]


def nodes_of(tree):
    nodes = []

    def visit(x):
        nodes.extend([x] if isinstance(x, nnx.Pytree | nnx.Variable) else [])
        return isinstance(x, rs.DistTensor)

    jax.tree.leaves(tree, visit)
    return nodes


def sharing(nodes):
    ids = [*map(id, nodes)]
    return [*map(ids.index, ids)]


def structure(tree):
    return jax.tree.structure(tree, lambda x: isinstance(x, rs.DistTensor))


jit_once = functools.cache(nnx.jit)


def assert_acts_as_nnx_jit(step, transformed, ours, calls=2):
    """Compare values, static attributes, and which objects are the same, before and after."""
    theirs, jitted = make(), jit_once(step)
    for _ in range(calls):
        our_nodes, their_nodes = nodes_of(ours), nodes_of(theirs)
        got, want = (ours, transformed(*ours, batch())), (theirs, jitted(*theirs, X))
        assert_same_values(got, want)
        assert structure(ours[0]) == structure(theirs[0])
        assert sharing(our_nodes + nodes_of(got)) == sharing(their_nodes + nodes_of(want))


@pytest.mark.parametrize("step", STEPS)
def test_a_step_acts_as_under_nnx_jit_and_frees_nothing_in_use(step):
    transformed = rs.spmd(step, donate_argnums=(0, 1, 2))
    assert_acts_as_nnx_jit(step, transformed, rs.reshard(make(), RULES), 3 if step is sows else 2)


@pytest.mark.parametrize("step", [returns_parts, sows, adds, sets_arrays])
def test_a_nested_step_acts_as_under_nnx_jit(step):
    outer = rs.spmd(lambda *args: rs.spmd(step)(*args))
    assert_acts_as_nnx_jit(step, outer, rs.reshard(make(), RULES))


def test_a_variable_may_change_its_shape():
    assert_acts_as_nnx_jit(changes_a_shape, rs.spmd(changes_a_shape), rs.reshard(make(), RULES))


def test_new_metadata_and_new_plain_arrays_are_kept():
    def step(model, x):
        model.head.bias.set_metadata(note="seen")
        model.last = x + 1

    rs.spmd(step)(model := rs.reshard(Net(), RULES), batch())
    assert model.head.bias.note == "seen"
    np.testing.assert_array_equal(model.last.numpy(), X + 1)


def test_an_initialiser_may_set_plain_arrays():
    class Table(nnx.Module):
        def __init__(self):
            self.angles = jnp.arange(6.0)

    assert_same_values(rs.spmd(Table, attr(MESH, "S0,R"))(), Table())


@pytest.mark.parametrize("step", [sows, sets_arrays])
def test_a_model_that_is_not_placed_is_updated_too(step):
    assert_acts_as_nnx_jit(step, rs.spmd(step), make())


def test_a_step_under_nnx_jit_updates_its_model():
    step = nnx.jit(lambda model, x: rs.spmd(returns_parts)(model, None, None, x)["v"][...])
    model = Net()
    np.testing.assert_allclose(step(model, X), X.mean(0), rtol=1e-5)
    np.testing.assert_allclose(model.head.bias[...], X.mean(0), rtol=1e-5)


def test_donation_frees_just_what_is_replaced():
    def step(model):
        model.norm.scale[...] *= 2
        return model

    model = rs.reshard(Net(), RULES)
    replaced, kept = model.norm.scale.get_raw_value(), model.norm.bias.get_raw_value()
    model.head.bias.set_raw_value(shared := model.norm.mean.get_raw_value())
    assert rs.spmd(step, donate_argnums=0)(model) is model
    assert model.norm.bias.get_raw_value() is kept
    with pytest.raises(RuntimeError, match=r"deleted|freed"):
        replaced.numpy()
    model.norm.scale.set_raw_value(shared)
    rs.spmd(step, donate_argnums=0)(model)
    np.testing.assert_array_equal(model.head.bias.get_raw_value().numpy(), np.zeros(5))


def test_arrays_keep_their_layouts_unless_out_attrs_gives_others():
    def step(model):
        model.head.kernel = nnx.Param(jnp.ones((5, 5)))
        return model

    def layouts():
        kernels = model.head.kernel, model.a.linear.kernel
        return [str(kernel.get_raw_value().dist_attr) for kernel in kernels]

    model = rs.reshard(Net(), RULES)
    for out_attrs in (None, rs.like(0)):
        assert rs.spmd(step, out_attrs)(model) is model
        assert layouts() == ["R,S1", "R,S1"]
    assert rs.spmd(step, rs.Rules(MESH, {"*.kernel": "S0,R", "*": "R"}))(model) is model
    assert layouts() == ["S0,R", "S0,R"]


def test_a_module_that_two_arguments_share_is_one_object():
    def step(model, *, block):
        assert block is model.a
        block.calls += 1
        model.b.calls += 1

    model, block = rs.reshard((net := Net(), net.a), RULES)
    assert block is model.a
    rs.spmd(step, donate_argnums=0)(model, block=block)
    assert block is model.a and float(block.calls) == 2


def test_a_shared_array_enters_the_program_once_and_can_be_followed_by_any_path():
    model = rs.reshard(Net(), RULES)
    step = rs.spmd(lambda _, head: jax.tree.map(jnp.zeros_like, head), rs.like(1))
    assert str(step(model, model.head).kernel.get_raw_value().dist_attr) == "R,S1"
    entered = jax.tree.leaves(step.lower(model, model.head).args_info)
    assert len(entered) == len(jax.tree.leaves(nnx.state(Net())))


def test_explain_changes_nothing():
    model = rs.reshard(Net(), RULES)
    rs.spmd(sows).explain(model, None, None, batch())
    assert not hasattr(model.a, "seen")


def loaded(model, folder):
    rs.save(model, folder)
    return rs.load(folder, RULES, like=nnx.eval_shape(lambda: Net(1)))


def pushed(model, _):
    push = rs.Transfer(model, attr(mesh_of(2, first=6), "R"))
    return push(model)


def pushed_in_place(model, _):
    other, devices = Net(1), np.array(jax.devices()[6:8])
    other.a.calls += 3
    push = rs.Transfer(model, jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P()))
    push(model, out=(served := push(rs.reshard(other, RULES))))
    return served


@pytest.mark.parametrize(
    "way",
    [
        lambda model, _: model,
        lambda model, _: rs.constrain(model, "R,R"),
        lambda model, _: rs.spmd(lambda model: rs.constrain(model, "R,R"))(model),
        lambda model, _: rs.spmd(Net, RULES)(),
        loaded,
        pushed,
        pushed_in_place,
    ],
)
def test_shared_modules_and_variables_stay_shared(way, tmp_path):
    model = way(rs.reshard(Net(), RULES), tmp_path)
    assert sharing(nodes_of(model)) == sharing(nodes_of(Net()))
    assert_same_values(model, Net())


def test_auto_parallel_initialises_and_trains_a_model_with_its_optimizer():
    arguments = (*nnx.eval_shape(make), X)
    step = rs.auto_parallel(trains_and_returns, arguments, MESH, donate_argnums=(0, 1))
    state = rs.spmd(make, step.in_attrs[:3])()
    assert (
        state[0].head.kernel.get_raw_value().dist_attr == step.in_attrs[0].head.kernel.get_value()
    )
    assert_acts_as_nnx_jit(trains_and_returns, step, state)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda targets: delattr(targets, "norm"), "'0.norm' has no target"),
        (lambda targets: setattr(targets, "more", targets.head), "'0.more' has a target, but"),
        (lambda targets: setattr(targets, "head", targets.a), "'0.head' is of type Linear, but"),
    ],
)
def test_targets_that_do_not_match_are_refused_by_their_path(change, fault):
    targets = jax.tree.map(lambda _: attr(MESH, "R,R"), make())
    change(targets[0])
    with pytest.raises(ValueError, match=fault) as error:
        rs.reshard(make(), targets)
    assert len(str(error.value)) < 200


def test_a_variable_that_holds_a_ref_is_refused():
    with pytest.raises(TypeError, match=r"holds a jax\.Ref"):
        rs.spmd(lambda v: v[...])(nnx.Param(jnp.ones(3), ref=True))


def test_an_object_that_is_no_pytree_is_refused():
    class Opaque(nnx.Module, pytree=False):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(3))

    passed, moved = rs.spmd(lambda m: m.w[...]), lambda m: rs.reshard(m, attr(MESH, "R,R"))
    for call in (lambda: passed(Opaque()), lambda: moved(Opaque()), rs.spmd(Opaque)):
        with pytest.raises(TypeError, match="Opaque is an NNX object with pytree=False"):
            call()


def test_auto_parallel_updates_a_model_that_shares_its_argument_with_a_plain_array():
    def add(inputs):
        inputs["model"].a.calls += inputs["x"].sum()
        return inputs["model"]

    step = rs.auto_parallel(add, ({"model": Net(), "x": X},), MESH)
    model = rs.reshard(Net(), step.in_attrs[0]["model"])
    assert step({"model": model, "x": X}) is model
    np.testing.assert_allclose(float(model.a.calls), X.sum(), rtol=1e-5)


def test_local_map_refuses_a_change_that_would_be_lost():
    def doubles(layer):
        layer.kernel[...] *= 2
        return layer.kernel[...]

    layer = rs.reshard(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), attr(MESH, "R,R"))
    with pytest.raises(ValueError, match="the change would be lost"):
        rs.local_map(doubles, "R,R")(layer)
