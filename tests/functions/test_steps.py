"""A user's function that returns a `Step` is treated like a built-in one."""

import jax.numpy as jnp
import pytest

import reshard as rs
from reshard.functions import ReshardFunction, Step, SToRReshardFunction, register_reshard_function
from tests.support import assert_every_block_matches, attr, collectives_in, mesh_of, random_tensor

MESH = mesh_of(4, names=["x"])


class Gather(ReshardFunction):
    def is_suitable(self, tensor, dist_attr):
        is_even = tensor.shape[0] % 4 == 0
        return is_even and str(tensor.dist_attr) == "S1" and dist_attr == attr(MESH, "R")

    def step(self, move):
        def unpack(received, _):
            return jnp.concatenate(jnp.unstack(received[0]), axis=1)

        size = move.target.block_bytes
        return Step(move.all_gather(["x"]), unpack=unpack, scratch_bytes=size)


def test_it_gets_a_cost_buckets_and_a_picture():
    made = [random_tensor((8, 4 * n), attr(MESH, "S1"), seed=n) for n in (1, 2, 3)]
    tree = [tensor for tensor, _ in made]
    with register_reshard_function(function := Gather()):
        plan = rs.plan_tree(tree, "R")
        assert {step.function for step in plan.steps} == {function}
        assert plan.received_bytes == plan.lower_bound_bytes
        assert [(b.collective, b.tensors) for b in plan.buckets] == [
            ("all_gather", ("0", "1", "2"))
        ]
        assert collectives_in(lambda t: rs.reshard(t, "R"), tree) == ["all_gather"]
        for moved, (_, whole) in zip(rs.reshard(tree, "R"), made, strict=True):
            assert_every_block_matches(moved, whole)
    built_in = rs.plan_tree(tree, "R").tensors["0"]
    assert str(plan.tensors["0"]).splitlines()[3:-2] == str(built_in).splitlines()[3:-2] != []


def test_it_runs_in_chunks():
    class ByRows(Gather):
        def is_suitable(self, tensor, dist_attr):
            return tensor.shape[1] == 64 and super().is_suitable(tensor, dist_attr)

    tensor, whole = random_tensor((256, 64), attr(MESH, "S1"))
    options = rs.Options(max_scratch_bytes=30_000, topology=rs.Topology(latency=1))
    with register_reshard_function(function := ByRows()):
        plan = rs.plan(whole.shape, whole.dtype, tensor.dist_attr, "R", options=options)
        assert plan.chunks > 1
        assert [step.function for step in plan.steps] == [function]
        assert_every_block_matches(tensor.reshard("R", options=options), whole)


def test_registering_changes_no_plan_that_the_function_does_not_suit():
    def planned():
        plan = rs.plan((64, 64), "int8", attr(mesh_of(2, 4), "P,S0"), "S1,R")
        return [(step.function, step.target) for step in plan.steps], plan.seconds

    steps, seconds = planned()
    with register_reshard_function(Gather()):
        assert steps and planned() == (steps, seconds)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda move: None, r"Faulty\.step must return a Step"),
        (lambda move: Step(move.all_gather(["y"])), "'y' is none of them"),
        (lambda move: Step(move.all_gather(["x", 0])), "name one twice"),
        (lambda move: Step(move.all_reduce(["x"])), "no Partial to reduce"),
        (lambda move: Step(move.permute(["x"], [(0, 1), (2, 1)])), "no rank twice"),
        (lambda move: Step(move.all_gather(["x"], (3,))), "has 3 elements"),
        (lambda move: Step(move.all_gather(["x"]), lambda x: [x.astype(int)]), "array of float32"),
        (lambda move: Step(move.all_gather(["x"])), r"Faulty's unpack returned shape \(4, 8, 2\)"),
    ],
)
def test_a_faulty_step_is_named(step, cause):
    faulty = type("Faulty", (Gather,), {"step": lambda _, move: step(move)})()
    with pytest.raises((TypeError, ValueError), match=cause):
        faulty.eval(random_tensor((8, 8), attr(MESH, "S1"))[0], "R")


def test_a_function_with_no_way_to_move_is_refused():
    idle = type("Idle", (ReshardFunction,), {"is_suitable": Gather.is_suitable})()
    with pytest.raises(TypeError, match="Idle needs a step method, or both cost and apply"):
        register_reshard_function(idle)


def test_a_built_in_function_can_be_subclassed_through_apply():
    class Doubling(SToRReshardFunction):
        def apply(self, *arguments):
            return 2 * super().apply(*arguments)

    tensor, whole = random_tensor((8, 8), attr(MESH, "S0"))
    assert_every_block_matches(Doubling().eval(tensor, "R"), 2 * whole)


def test_a_reduction_of_bits_is_refused():
    ends = (rs.TensorSpec((4,), "bfloat16", attr(MESH, text)) for text in ("P", "R"))
    with pytest.raises(ValueError, match="needs numbers, not bits"):
        Step(rs.functions.Move(*ends, rs.Options()).all_reduce(["x"]), as_bits=True)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.bfloat16, "bool", "complex64"])
def test_a_swap_between_hosts_takes_any_dtype(dtype):
    class Swap(Gather):
        def is_suitable(self, tensor, dist_attr):
            return True

        def step(self, move):
            return Step(move.permute(["d0", "d1"], [(0, 0), (1, 2), (2, 1), (3, 3)]))

    tensor, whole = random_tensor((4, 6), attr(mesh_of(2, 2), "S0,S1"), dtype)
    options = rs.Options(topology=rs.Topology(devices_per_host=1))
    assert_every_block_matches(Swap().eval(tensor, "S1,S0", options=options), whole)
