import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard as rs
from tests import strategies
from tests.support import (
    assert_every_block_matches,
    attr,
    compiled_computations,
    layouts,
    mesh_of,
    random_tensor,
)

MESH = mesh_of(2, 4)


def compiled_memory(shape, dtype, source, target, options=None):
    tensor = rs.DistTensor(np.zeros(shape, dtype), source)
    move = jax.jit(lambda t: t.reshard(target, options=options))
    return move.lower(tensor).compile().memory_analysis()


def least_scratch(shape, dtype, source, target):
    try:
        rs.plan(shape, dtype, source, target, options=rs.Options(max_scratch_bytes=0))
    except ValueError as error:
        return int(re.search(r"least that would do is (\d+) bytes", str(error))[1])
    return 0


PAIRS = [
    pair
    for pair in itertools.product(layouts(MESH, 3, ["P"]), layouts(MESH, 3))
    if len({*pair}) > 1
]


@pytest.mark.parametrize(("source", "target"), PAIRS[::11], ids=str)
def test_the_peak_is_near_what_xla_allocates(source, target):
    shape = (64, 64, 64)
    memory = compiled_memory(shape, np.float32, source, target)
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert rs.plan(shape, "float32", source, target).peak_bytes == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((256, 256), np.float32), ((301, 203), np.float32), ((256, 512), jnp.bfloat16)],
)
@pytest.mark.parametrize(
    ("source", "target"), [("S0,S1", "S1,S0"), ("S1,S1", "R,R"), ("P,S0", "S1,R"), ("R,P", "S0,S1")]
)
def test_a_program_keeps_to_the_limit(shape, dtype, source, target):
    options, layout = rs.Options(max_scratch_bytes=20_000), attr(MESH, source)
    assert rs.plan(shape, dtype, layout, target, options=options).scratch_bytes <= 20_000
    tensor, whole = random_tensor(shape, layout, dtype)
    move = jax.jit(lambda t: t.reshard(target, options=options)).lower(tensor).compile()
    assert move.memory_analysis().temp_size_in_bytes <= 20_000
    assert_every_block_matches(move(tensor), whole)


@pytest.mark.parametrize(
    ("shape", "dtype", "sizes", "source", "target"),
    [
        ((24,), "int8", (8,), "R", "S0"),
        ((4, 3), "int8", (5,), "S1", "S0"),
        ((60,), "float32", (8,), "S0", "S0(sections=(45,15))"),
        ((528, 456), "bfloat16", (2, 3), "S1(unit=5),S0", "S0,R"),
        ((108081,), "int4", (2, 2, 2), "P(avg),S0,R", "S0,S0,R"),
    ],
)
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_limit_covers_scalars_and_uneven_blocks(shape, dtype, sizes, source, target, share):
    source = attr(mesh_of(*sizes), source)
    free = rs.plan(shape, dtype, source, target).scratch_bytes
    limit = max(least_scratch(shape, dtype, source, target), int(share * free))
    options = rs.Options(max_scratch_bytes=limit)
    used = compiled_memory(shape, dtype, source, target, options).temp_size_in_bytes
    assert used <= rs.plan(shape, dtype, source, target, options=options).scratch_bytes <= limit


def test_programs_between_meshes_keep_to_the_limit(monkeypatch):
    compiled = compiled_computations(monkeypatch)
    tensor, whole = random_tensor((250, 256), attr(mesh_of(2, 2), "S0,S1"))
    options = rs.Options(max_scratch_bytes=60_000)
    moved = tensor.reshard(attr(mesh_of(3, first=5), "S1"), options=options)
    assert_every_block_matches(moved, whole)
    needs = []
    for program, executable in compiled.items():
        memory = executable.memory_analysis()
        ends = memory.argument_size_in_bytes + memory.output_size_in_bytes
        needs.append(memory.temp_size_in_bytes + ends * (program.__name__ == "move"))
    assert "move" in [program.__name__ for program in compiled]
    assert max(needs) <= 60_000


@settings(max_examples=25)
@given(st.data(), strategies.meshes(), strategies.meshes(), st.booleans())
def test_the_least_limit_that_is_named_will_do(data, mesh, other, fused):
    shape = (36, 30)
    source = data.draw(strategies.layouts_on(mesh, shape, fused=fused))
    other = data.draw(st.sampled_from([mesh, other]))
    target = data.draw(strategies.layouts_on(other, shape, fused=fused))
    least = least_scratch(shape, "float32", source, target)
    tensor, whole = random_tensor(shape, source)
    if least:
        with pytest.raises(ValueError, match=f"least that would do is {least} bytes"):
            tensor.reshard(target, options=rs.Options(max_scratch_bytes=least - 1), donate=True)
    moved = tensor.reshard(target, options=rs.Options(max_scratch_bytes=least))
    assert_every_block_matches(moved, whole)


@pytest.mark.parametrize("other", [MESH, mesh_of(1, 4, first=3), mesh_of(2, 4)[::-1]], ids=repr)
@pytest.mark.parametrize(
    ("source", "target"),
    [*itertools.permutations(["S1,S0(unit=16)", "S1(unit=8),S0(split=3,sizes=(9,0,30,11))"])],
)
def test_short_blocks_and_sizes_of_sections_move_in_chunks(source, target, other):
    shape, source, target = (150, 44), attr(MESH, source), attr(other, target)
    least = least_scratch(shape, "float32", source, target)
    assert least < rs.plan(shape, "float32", source, target).scratch_bytes / 2
    tensor, whole = random_tensor(shape, source)
    moved = tensor.reshard(target, options=rs.Options(max_scratch_bytes=2 * least))
    assert_every_block_matches(moved, whole)


def test_a_tree_moves_in_waves_that_keep_to_the_limit():
    made = [random_tensor((32, 32), attr(MESH, "S0,S1"), seed=seed) for seed in range(12)]
    tree, target = [tensor for tensor, _ in made], attr(MESH, "R,R")
    options = rs.Options(max_scratch_bytes=50_000)
    plan = rs.plan_tree(tree, target, options=options)
    assert plan.scratch_bytes <= 50_000
    assert 1 < len(plan.buckets) < 12
    for moved, (_, whole) in zip(rs.reshard(tree, target, options=options), made, strict=True):
        assert_every_block_matches(moved, whole)


@pytest.mark.parametrize(("source", "target"), [("P,S0", "S1,S1"), ("S0,S1", "S1,R")])
def test_a_tree_keeps_to_the_limit_under_jit(source, target):
    made = [random_tensor((256, 192), attr(MESH, source), seed=seed) for seed in range(8)]
    tree, options = [tensor for tensor, _ in made], rs.Options(max_scratch_bytes=150_000)
    move = jax.jit(lambda tree: rs.reshard(tree, target, options=options))
    assert move.lower(tree).compile().memory_analysis().temp_size_in_bytes <= 150_000
    for moved, (_, whole) in zip(move(tree), made, strict=True):
        assert_every_block_matches(moved, whole)


def test_a_tree_past_the_limit_is_refused_before_anything_moves():
    tree = {
        "fine": rs.DistTensor(np.ones(8), attr(MESH, "S0,S0")),
        "tight": rs.DistTensor(np.ones((8, 8)), attr(MESH, "S1,S1")),
    }
    with pytest.raises(ValueError, match=r"Cannot move 'tight'.*least that would do"):
        rs.reshard(tree, attr(MESH, "R,R"), options=rs.Options(max_scratch_bytes=1), donate=True)
    assert [tensor.numpy().sum() for tensor in tree.values()] == [8, 64]


def test_a_plan_in_chunks_can_be_pickled():
    options = rs.Options(max_scratch_bytes=20_000)
    plan = rs.plan((301, 203), "float32", attr(MESH, "S0,S1"), "S1,S0", options=options)
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy.chunks, str(copy)) == (plan.chunks, str(plan))
    assert plan.chunks > 1


@pytest.mark.parametrize("is_push", [False, True])
def test_chunks_take_no_notice_of_a_cut_along_an_axis_of_size_one(is_push):
    tensor, whole = random_tensor((96, 90), attr(mesh_of(1, 2), "S0(sizes=(96,)),S1"))
    target = attr(mesh_of(1, 3, first=4), "S1(sizes=(90,)),S0")
    options = rs.Options(max_scratch_bytes=16_000)
    move = rs.Transfer(tensor, target, options=options) if is_push else None
    moved = move(tensor) if move else tensor.reshard(target, options=options)
    assert_every_block_matches(moved, whole)
