"""`load(dtype=)` casts floats as JAX does, and leaves all else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.checkpoint.samples import assert_holds, fitting, random_bits, tp
from tests.support import assert_every_block_matches, attr, counting, mesh_of

CUT = attr(tp(3), "S0")
FLOATS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def by_jax(value, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(jnp.asarray(value).astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_as_in_jax_and_the_rest_stays(tmp_path, dtype):
    floats = {name: fitting(random_bits((60, 5), name), dtype) for name in [*FLOATS, "float64"]}
    others = {name: random_bits((4,), name) for name in ("int8", "uint32", "bool", "complex64")}
    rs.save(floats | others, tmp_path)
    loaded = rs.load(tmp_path, CUT, dtype=dtype)
    for name, value in ({n: by_jax(x, dtype) for n, x in floats.items()} | others).items():
        assert loaded[name].dtype == value.dtype
        assert loaded[name].numpy().tobytes() == value.tobytes()


@pytest.mark.parametrize("text", ["S0,S1(split=3)", "P,S0", "P(prod),R", "P(max),S1"])
def test_a_cast_takes_any_layout(tmp_path, text):
    values = {"w": counting(5, 6) / 7, "none": np.zeros((0, 3), np.float32)}
    rs.save(values, tmp_path)
    for name, tensor in rs.load(tmp_path, attr(mesh_of(2, 2), text), dtype=jnp.bfloat16).items():
        assert_every_block_matches(tensor, by_jax(values[name], jnp.bfloat16))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float32(7e4), "float16"),
        (np.float32(-3.4e38), "bfloat16"),
        (np.float16(500), "float8_e4m3fn"),
        (np.float32(-np.inf), "float8_e4m3fn"),
        (np.float32(100), "float4_e2m1fn"),
        (np.float64(1e300), "float32"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(tmp_path, value, dtype):
    values = {"w": np.array([1, 2, value], value.dtype)}
    rs.save(values, tmp_path)
    for options in ({"targets": CUT}, {"like": values}, {"targets": CUT, "transform": dict}):
        with pytest.raises(ValueError, match=f"'w' has the value .* does not fit in {dtype}"):
            rs.load(tmp_path, dtype=dtype, **options)


def test_a_mask_keeps_its_infinities(tmp_path):
    rs.save({"mask": np.float32([0, -np.inf, np.nan])}, tmp_path)
    loaded = rs.load(tmp_path, CUT, dtype="float16")["mask"]
    np.testing.assert_array_equal(loaded.numpy(), np.float16([0, -np.inf, np.nan]))


def test_float64_needs_x64_or_a_dtype(tmp_path):
    value = np.arange(6) / 7
    rs.save({"w": value}, tmp_path)
    for transform in (None, dict):
        with pytest.raises(ValueError, match=r"'w'.*jax_enable_x64.*dtype='float32'"):
            rs.load(tmp_path, CUT, transform=transform)
        loaded = rs.load(tmp_path, CUT, dtype="float32", transform=transform)
        assert_holds(loaded, {"w": value.astype(np.float32)})
    with jax.enable_x64(True):
        assert_holds(rs.load(tmp_path, CUT, transform=lambda p: {"w": -p["w"]}), {"w": -value})
        rs.save({"w": counting(6)}, tmp_path, overwrite=True)
        assert_holds(rs.load(tmp_path, CUT, dtype="float64"), {"w": counting(6, dtype="float64")})


def test_the_cast_comes_after_the_transform(tmp_path):
    rs.save({"w": np.float32([257, 259, 261])}, tmp_path)  # bfloat16 has only the even ones.
    loaded = rs.load(
        tmp_path,
        CUT,
        dtype="bfloat16",
        transform=lambda p: {"rest": p["w"] - 256, "ids": p["w"].astype(jnp.int32)},
    )
    assert_holds(
        loaded, {"rest": np.array([1, 3, 5], jnp.bfloat16), "ids": np.int32([257, 259, 261])}
    )


def test_every_float_array_of_like_comes_back_in_the_dtype(tmp_path):
    value = counting(6) / 7
    sharded = rs.DistTensor(value, CUT)
    state = {"tensor": sharded, "array": sharded.to_jax(), "loose": jnp.asarray(value)}
    state |= {"host": value, "rate": 1e-3, "key": jax.random.key(1)}
    rs.save(state, tmp_path)
    loaded = rs.load(tmp_path, like=state, dtype="bfloat16")
    again = rs.load(tmp_path, like=loaded, dtype="bfloat16")
    for tree in (loaded, again):
        for name in ("tensor", "array", "loose", "host"):
            assert type(tree[name]) is type(state[name])
            np.testing.assert_array_equal(tree[name], by_jax(value, "bfloat16"), strict=True)
        assert tree["array"].sharding == state["array"].sharding
        assert tree["rate"] == 1e-3 and tree["key"] == state["key"]
    with pytest.raises(ValueError, match=r"'host' is float32 .* but int32"):
        rs.load(tmp_path, like={"host": np.zeros(6, np.int32)}, dtype="bfloat16")


@pytest.mark.parametrize(
    ("dtype", "error", "text"),
    [
        ("int8", ValueError, "dtype=int8.*floats only"),
        ("complex64", ValueError, "floats only"),
        ("float64", ValueError, "dtype=float64.*jax_enable_x64"),
        ("bf16", TypeError, "'bf16' is not a dtype"),
    ],
)
def test_other_dtypes_are_refused(tmp_path, dtype, error, text):
    rs.save({"w": counting(3)}, tmp_path)
    with pytest.raises(error, match=text):
        rs.load(tmp_path, CUT, dtype=dtype)
