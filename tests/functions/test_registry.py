import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from reshard.functions import (
    Cost,
    ReshardFunction,
    SToRReshardFunction,
    choose_reshard_function,
    register_reshard_function,
)
from tests.support import assert_every_block_matches, attr, collectives_in, counting, mesh_of

MESH = mesh_of(4, names=["x"])
WHOLE = counting(8, 4)


@dataclasses.dataclass
class GatherBySum(ReshardFunction):
    """S0 to R, as the sum of blocks set in zeros."""

    received_bytes: int = 1

    def is_suitable(self, tensor, dist_attr):
        return str(tensor.dist_attr) == "S0" and dist_attr.is_replicated()

    def cost(self, spec, dist_attr, options):
        return Cost(rounds=1, received_bytes=self.received_bytes)

    def apply(self, block, spec, dist_attr, options):
        start = lax.axis_index("x") * len(block)
        whole = lax.dynamic_update_slice_in_dim(jnp.zeros(spec.shape, block.dtype), block, start, 0)
        return lax.psum(whole, "x")


def planned(target="R"):
    return [step.function for step in rs.plan((8, 4), "float32", attr(MESH, "S0"), target).steps]


def test_a_registered_function_runs_while_it_is_the_cheapest():
    tensor, function = rs.DistTensor(WHOLE, attr(MESH, "S0")), GatherBySum()
    assert collectives_in(lambda t: t.reshard("R"), tensor) == ["all_gather"]
    handle = register_reshard_function(function)
    try:
        assert planned() == [function] == [choose_reshard_function(tensor, "R")]
        assert "GatherBySum" in str(rs.plan_tree([tensor], ["R"]).tensors["0"])
        assert collectives_in(lambda t: t.reshard("R"), tensor) == ["all_reduce"]
        assert_every_block_matches(tensor.reshard("R"), WHOLE)
        for moved in rs.reshard([tensor, tensor], attr(MESH, "R")):
            assert_every_block_matches(moved, WHOLE)
    finally:
        handle.remove()
    assert isinstance(planned()[0], SToRReshardFunction)


def test_registering_reaches_a_move_that_has_already_run():
    class Doubling(GatherBySum):
        def apply(self, *arguments):
            return 2 * super().apply(*arguments)

    tensor, target = rs.DistTensor(WHOLE, attr(MESH, "S0")), attr(MESH, "R")
    tensor.reshard(target)
    with register_reshard_function(Doubling()):
        assert_every_block_matches(tensor.reshard(target), 2 * WHOLE)
    assert_every_block_matches(tensor.reshard(target), WHOLE)


def test_a_dearer_function_is_passed_over_but_can_be_called():
    function = GatherBySum(received_bytes=10**9)
    with register_reshard_function(function):
        assert function not in planned()
    assert_every_block_matches(function.eval(rs.DistTensor(WHOLE, attr(MESH, "S0")), "R"), WHOLE)


def test_candidates_make_a_function_a_step_on_the_way():
    class OnTheWay(GatherBySum):
        def cost(self, spec, dist_attr, options):
            return Cost()

        def candidates(self, spec, goal):
            return ["R"]

    with register_reshard_function(function := OnTheWay()):
        assert planned("S1")[0] is function
        assert_every_block_matches(rs.DistTensor(WHOLE, attr(MESH, "S0")).reshard("S1"), WHOLE)


def test_a_function_that_returns_the_wrong_block_is_caught():
    class Forgetful(GatherBySum):
        def apply(self, block, *_):
            return block

    with pytest.raises(ValueError, match=r"Forgetful.apply returned shape \(2, 4\)"):
        Forgetful().eval(rs.DistTensor(np.ones((8, 4)), attr(MESH, "S0")), "R")
    with pytest.raises(TypeError, match="an instance"):
        register_reshard_function(Forgetful)
