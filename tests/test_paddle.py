import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
import reshard.paddle as dist
from tests.support import assert_every_block_matches, counting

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
