import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reshard as rs
import reshard.paddle as dist
from tests.support import assert_every_block_matches, counting
from tests.transforms.steps import assert_matches, filled, floats

MESH = dist.ProcessMesh([[2, 4, 5], [0, 1, 3]], dim_names=["x", "y"])


def test_a_tensor_is_sharded_moved_and_made_whole():
    whole = counting(5, 4)
    tensor = dist.shard_tensor(whole.tolist(), MESH, [dist.Shard(0), dist.Shard(1)])
    assert_every_block_matches(tensor, whole)
    line = dist.ProcessMesh([6, 7], dim_names=["x"])
    tensor = dist.reshard(tensor, line, [dist.Partial(dist.ReduceType.kRedMax)])
    assert tensor.dist_attr == rs.TensorDistAttr(line, "P(max)")
    dense = dist.unshard_dtensor(tensor)
    assert isinstance(dense, jax.Array) and np.array_equal(dense, whole)


def test_the_other_arguments_mean_what_they_do_in_paddle():
    ones = dist.dtensor_from_fn(jnp.ones, MESH, [dist.Shard(0)], shape=[3], dtype="int32")
    assert (str(ones.dist_attr), ones.dtype, ones.shape) == ("S0,R", np.int32, (3,))
    assert dist.shard_tensor(2, MESH, [dist.Replicate()], dtype="bfloat16").dtype == jnp.bfloat16

    def total(x, stop):
        return dist.unshard_dtensor(dist.shard_tensor(x, MESH, [], stop_gradient=stop)).sum()

    assert [jax.grad(total)(1.0, stop) for stop in (None, False, True)] == [1, 1, 0]
    assert {getattr(dist.ReduceType, f"kRed{kind.title()}") for kind in rs.ReduceType} == {
        *rs.ReduceType
    }


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="reshard takes a DistTensor, got ndarray"):
        dist.reshard(np.ones(2), MESH, [dist.Replicate()])
    with pytest.raises(ValueError, match="place='cpu'"):
        dist.shard_tensor(1, MESH, [], place="cpu")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def layers_of(nnx, count):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(nnx.Linear(4, 4, rngs=rngs) for _ in range(count)))


def squared_error(output, labels):
    return jnp.square(output - labels).mean()


def test_shard_layer_replicates_what_its_function_leaves_and_the_optimizer_follows(nnx):
    def cut(name, layer, mesh):
        if name == "layers.1":
            layer.kernel = nnx.Param(dist.shard_tensor(layer.kernel[...], mesh, [dist.Shard(1)]))

    model, plain = layers_of(nnx, 2), layers_of(nnx, 2)
    assert dist.shard_layer(model, MESH, cut) is model
    kernels = [layer.kernel.get_value() for layer in model.layers]
    (trace,), _ = dist.shard_optimizer(optax.sgd(0.1, momentum=0.9)).init(kernels)
    for tensors in kernels, trace:
        assert [str(x.dist_attr) for x in tensors] == ["R,R", "S1,R"]
    assert_every_block_matches(kernels[1], np.asarray(plain.layers[1].kernel[...]))


@pytest.mark.parametrize(
    ("mode", "stages"), [(None, [0]), ("FThenB", [0, 1]), ("VPP", [0, 1, 0]), ("ZBH1", [0, 1])]
)
def test_to_static_trains_as_one_device_does(nnx, mode, stages):
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "pp"])
    ours, theirs = (layers_of(nnx, len(stages)) for _ in range(2))
    for layer, stage in zip(ours.layers, stages, strict=True):
        dist.shard_layer(layer, mesh.get_mesh_with_dim("pp", stage))
    method = optax.sgd(0.1, momentum=0.9)
    strategy = dist.Strategy({"pipeline": {"accumulate_steps": 2, "schedule_mode": mode}})
    strategy.pipeline.enable = bool(mode)
    optimizer = nnx.Optimizer(ours, dist.shard_optimizer(method), wrt=nnx.Param)
    step = dist.to_static(ours, None, squared_error, optimizer, strategy)
    x, optimizer = filled(floats(4, 4)), nnx.Optimizer(theirs, method, wrt=nnx.Param)

    @nnx.jit
    def expected(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: squared_error(m(x), -x))(model)
        optimizer.update(model, grads)
        return value

    for _ in range(2):
        assert_matches(step(x, -x), expected(theirs, optimizer))
    assert_matches(nnx.state(ours), jax.tree.map(np.asarray, nnx.state(theirs)))
    assert ours.layers[-1].kernel.get_value().process_mesh == mesh[:, stages[-1]]


def test_settings_without_a_meaning_here_are_refused(nnx):
    with pytest.raises(ValueError, match="gradient_merge"):
        dist.Strategy({"gradient_merge": {"enable": True}})
    model, strategy = layers_of(nnx, 1), dist.Strategy({"pipeline": {"enable": True}})
    with pytest.raises(AttributeError, match="micro_batch_size"):
        strategy.pipeline.micro_batch_size = 2
    with pytest.raises(TypeError, match="needs a loss function"):
        dist.to_static(model, None, squared_error)
    with pytest.raises(TypeError, match="shard_layer takes a Flax NNX module, got dict"):
        dist.shard_layer({}, MESH)
    settings = None, squared_error, nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param), strategy
    with pytest.raises(ValueError, match="weights on at least two meshes"):
        dist.to_static(model, *settings)
    strategy.pipeline.schedule_mode = "Eager1F1B"
    with pytest.raises(ValueError, match="got 'Eager1F1B'"):
        dist.to_static(model, *settings)
