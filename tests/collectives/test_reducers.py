import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.support import (
    assert_every_block_matches,
    attr,
    collectives_in,
    from_terms,
    mesh_of,
    random_tensor,
)

ALGORITHMS = ["native", "circulant", "pipelined"]


def reduced(terms, name, target="R", **options):
    """Return the reduction of the rows of `terms`, one to a device."""
    layout = attr(mesh_of(len(terms)), f"P({name})")
    tensor = rs.DistTensor.from_local(dict(enumerate(terms)), layout)
    return tensor.reshard(target, options=rs.Options(**options)).numpy()


def every_path(terms, name, **options):
    for algorithm, target in [*((a, "R") for a in ALGORITHMS), ("native", "S0")]:
        yield reduced(terms, name, target, all_reduce=algorithm, **options)


@pytest.mark.parametrize(
    ("algorithm", "target", "p"),
    [
        *(("native", "R", p) for p in (3, 8)),
        *(("circulant", "R", p) for p in (2, 3, 5, 6, 7, 8)),
        # This is the first half of the circulant all-reduce.
        *(("circulant", "S0", p) for p in (5, 8)),
        # test_schedules.py checks the rounds for every size up to 64.
        *(("pipelined", "R", p) for p in (2, 5, 8)),
    ],
)
def test_every_algorithm_gives_every_reduction(p, algorithm, target):
    made = {
        name: random_tensor((11,), attr(mesh_of(p), f"P({name})"), dtype)
        for name in rs.ReduceType
        for dtype in [bool if name in ("any", "all") else np.float32]
    }
    options = rs.Options(all_reduce=algorithm, chunk_bytes=16)
    tree = {str(name): tensor for name, (tensor, _) in made.items()}
    moved = rs.reshard(tree, attr(mesh_of(p), target), options=options)
    for name, (_, whole) in made.items():
        assert_every_block_matches(moved[name], whole)


@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_ranks_are_right_on_several_axes_of_a_shuffled_mesh(algorithm):
    mesh = rs.ProcessMesh(np.array([3, 6, 0, 5, 7, 1, 4, 2]).reshape(2, 2, 2))
    tensor, whole = random_tensor((9, 2), attr(mesh, "P,S1,P"))
    options = rs.Options(all_reduce=algorithm, chunk_bytes=8)
    for target in ("R,S1,R", "S0(order=1),S1,S0"):
        assert_every_block_matches(tensor.reshard(target, options=options), whole)


def test_the_plan_names_the_algorithm_and_its_rounds():
    def step(algorithm, chunk_bytes=0):
        options = rs.Options(all_reduce=algorithm, chunk_bytes=chunk_bytes)
        (only,) = rs.plan((1200,), "float32", attr(mesh_of(6), "P"), "R", options=options).steps
        return only.collective, only.rounds

    assert step("auto") == step("native") == ("psum", 1)
    assert step("circulant") == ("circulant all-reduce", 2 * 3)
    assert step("pipelined") == ("pipelined all-reduce", 2 * 3)
    assert step("pipelined", 1200) == ("pipelined all-reduce", 2 * (4 - 1 + 3))


def test_circulant_collectives_are_permutations_only():
    tensor, _ = random_tensor((12,), attr(mesh_of(6), "P(prod)"))
    options = rs.Options(all_reduce="circulant")
    found = collectives_in(lambda t: t.reshard("R", options=options), tensor)
    assert found == ["collective_permute"] * 6


def test_a_silly_chunk_size_still_works():
    terms = np.arange(3 * 50_000, dtype=np.float32).reshape(3, -1)
    result = reduced(terms, "sum", all_reduce="pipelined", chunk_bytes=1)
    np.testing.assert_array_equal(result, terms.sum(0))


@pytest.mark.parametrize(
    ("name", "dtype"), [("max", np.float32), ("min", np.float32), ("max", jnp.bfloat16)]
)
def test_max_and_min_keep_nan_from_any_rank(name, dtype):
    terms = np.array([[np.nan, 1, -2, -np.inf], [3, np.nan, 5, -7], [0, 2, np.nan, np.inf]], dtype)
    want = getattr(np, name)(terms.astype(np.float32), axis=0)
    for result in every_path(terms, name):
        np.testing.assert_array_equal(result.astype(np.float32), want)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 10_000), ("int8", 100), (jnp.float8_e4m3fn, 64), ("int32", 2**31 - 1)],
)
def test_an_average_does_not_overflow(dtype, value):
    terms = np.full((8, 8), value, dtype)
    for result in every_path(terms, "avg"):
        assert (result.dtype, result.tobytes()) == (terms.dtype, terms[0].tobytes())


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_an_integer_average_truncates_toward_zero_once(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)

    def term():
        wide = rng.integers(limits.min, limits.max, 60, dtype, endpoint=True)
        return np.concatenate([wide, rng.integers(max(limits.min, -9), 9, 60, dtype)])

    with jax.enable_x64(dtype == "int64"):
        tensor, whole = from_terms(term, (120,), attr(mesh_of(2, 3), "P(avg),P(avg)"))
        for target in ("R,R", "S0,P(avg)"):
            assert_every_block_matches(tensor.reshard(target), whole)


def test_a_float_average_is_the_sum_divided_once():
    terms = np.random.default_rng(0).integers(-1000, 1000, (3, 3000)).astype(np.float32)
    for result in every_path(terms, "avg"):
        np.testing.assert_array_equal(result, terms.sum(0) / np.float32(3))


def test_narrow_sums_can_accumulate_in_float32():
    terms = np.array([[2048] * 8] + [[1] * 8] * 7, np.float16)
    for result in every_path(terms, "sum", accumulate_dtype="float32"):
        np.testing.assert_array_equal(result, np.full(8, 2056, np.float16), strict=True)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(["sum", "avg", "max"], 2)))
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_change_of_reduce_type_keeps_the_value(old, new, dtype):
    tensor, whole = random_tensor((5,), attr(mesh_of(4), f"P({old})"), dtype)
    assert_every_block_matches(tensor.reshard(f"P({new})"), whole)
