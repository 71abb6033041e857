"""No layout changes a number: nothing overflows, wraps around or loses its weak type on the way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.support import attr, mesh_of

LINE, GRID = mesh_of(4), mesh_of(2, 2)
WIDE = rs.Options(accumulate_dtype="float32")


def terms(values, dtype, text="P", mesh=LINE):
    blocks = {p: np.full(8, x, dtype) for p, x in zip(mesh.process_ids, values, strict=True)}
    return rs.DistTensor.from_local(blocks, attr(mesh, text))


@pytest.mark.parametrize("algorithm", ["native", "circulant", "pipelined"])
@pytest.mark.parametrize(
    ("text", "mesh", "target"),
    [("P", LINE, "R"), ("P", LINE, "S0"), ("P,P", GRID, "S0,R"), ("P", LINE, attr(GRID[1], "R"))],
)
def test_float16_terms_do_not_overflow_as_they_add(text, mesh, target, algorithm):
    tensor = terms([4e4, 4e4, -4e4, -39968], "float16", text, mesh)
    found = tensor.reshard(target, options=rs.Options(all_reduce=algorithm))
    assert found.numpy().tolist() == [32] * 8


def test_nor_when_they_multiply_or_when_two_tensors_of_them_add():
    assert terms([512, 512, 2**-8, 2**-8], "float16", "P(prod)").numpy().tolist() == [4] * 8
    tensor = terms([4e4, -4e4, 1, 0], "float16")
    assert (tensor + tensor).numpy().tolist() == [2] * 8
    assert (float(tensor.sum()), float(rs.spmd(lambda x: jnp.cumsum(x)[-1])(tensor))) == (8, 8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize("count", [3, 4, 7])
@pytest.mark.parametrize("text", ["R", "S0", "P"])
def test_an_average_keeps_the_largest_values(text, count, dtype):
    most = jnp.finfo(dtype).max
    whole = np.array([most, -most, most / 3, 1, 1e-30, 0, np.inf], dtype)
    average = rs.DistTensor(whole, attr(mesh_of(count), text)).reshard("P(avg)")
    for target in "R", "S0", "P":
        found = average.reshard(target).numpy()
        if target != "P" or count == 4:  # Thirds of the largest number may add up to more.
            np.testing.assert_allclose(found.astype("c16"), whole.astype("c16"), rtol=3e-7)


PRODUCTS = {
    "matmul": jnp.matmul,
    "convolution": lambda x, w: lax.conv(x[..., None], w.T[..., None], [1], "VALID")[0],
    "sum": lambda x, w: lax.reduce_sum(x * w.T, [1])[None],
    "in a loop": lambda x, w: lax.fori_loop(0, 1, lambda _, y: y + x @ w, 0 * x[:, :1]),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("row", "dtype", "options"),
    [([256, 1, -256, 1], "bfloat16", WIDE), ([4e4, 4e4, -4e4, -39968], "float16", None)],
)
def test_the_terms_of_a_product_are_wide(name, row, dtype, options):
    pair = mesh_of(2)
    x = rs.DistTensor(np.array([row], dtype), attr(pair, "S1"))
    w = rs.DistTensor(np.ones((4, 1), dtype), attr(pair, "S0"))
    found = rs.spmd(PRODUCTS[name], "R", options=options)(x, w)
    assert (found.dtype, found.item()) == (dtype, sum(row))


def test_so_are_those_in_a_transform_and_under_strict():
    x = rs.DistTensor(np.array([[256, 1, -256, 1]], "bfloat16"), attr(mesh_of(2), "S1"))

    def total(x):
        return x @ jnp.ones((4, 1), x.dtype)

    assert rs.Transfer(x, attr(LINE, "R"), transform=total, options=WIDE)(x).item() == 2
    assert rs.spmd(total, "R", strict=True, options=WIDE)(x).item() == 2
    with pytest.raises(ValueError, match="accumulate_dtype=float32 is called by one with"):
        rs.spmd(lambda x: rs.spmd(total, options=WIDE)(x))(x)


@pytest.mark.parametrize("large", [np.int64([2**32 + 5] * 4), np.uint64(2**40), np.float64(1e300)])
def test_a_64_bit_argument_that_does_not_fit_is_refused(large):
    tensor = rs.DistTensor(np.zeros(4, "int32"), attr(LINE, "S0"))
    for call in (
        lambda: tensor + large,
        lambda: large * tensor,
        lambda: rs.spmd(jnp.add)(tensor, large),
        lambda: rs.spmd(lambda x, y: x + y["k"])(tensor, y={"k": large}),
        lambda: rs.local_map(lambda x, y: x + y.max(), "S0")(tensor, large),
    ):
        with pytest.raises(ValueError, match="would overflow"):
            call()
    assert (tensor + np.int64([1, 2, 3, -(2**31)])).numpy().tolist() == [1, 2, 3, -(2**31)]


def placed(value):
    return rs.DistTensor(value, attr(LINE, "R"))


WEAK = {
    "constructor": placed,
    "constructor of a number": lambda x: placed(float(x)),
    "rules": lambda x: rs.reshard({"rate": x}, rs.Rules(LINE, {"*": "S0"}))["rate"],
    "the same layout": lambda x: placed(x).reshard("R"),
    "terms": lambda x: placed(x).reshard("P").reshard("R"),
    "another mesh": lambda x: rs.reshard([rs.DistTensor(x, attr(GRID[1], "R"))], attr(LINE, "R"))[
        0
    ],
    "donation": lambda x: rs.reshard([placed(x)], "P(max)", donate=True)[0],
    "a sharding": lambda x: rs.reshard(placed(x), placed(x).storage.sharding),
    "an array": lambda x: rs.DistTensor.from_jax(placed(x).to_jax()),
    "jit": lambda x: jax.jit(lambda t: t.reshard("P"))(placed(x)),
    "operator": lambda x: placed(x) * 2 / 2,
    "spmd": lambda x: rs.spmd(jnp.abs)(placed(x)),
    "spmd with a layout": lambda x: rs.spmd(jnp.abs, attr(LINE, "R"))(x),
    "like": lambda x: rs.spmd(lambda t, x: x, rs.like(1))(placed(x), x),
    "closure": lambda x: rs.spmd(lambda t=placed(x): t * 1)(),  # noqa: B008
    "local_map": lambda x: rs.local_map(lambda x: x * 1, "R")(placed(x)),
    "push": lambda x: rs.Transfer(x, attr(LINE, "R"))(x),
    "transform": lambda x: rs.Transfer(placed(x), attr(LINE, "R"), transform=jnp.abs)(placed(x)),
}


@pytest.mark.parametrize("name", WEAK)
def test_a_weak_type_stays_weak_and_a_strong_one_strong(name):
    weights = rs.DistTensor(np.ones(8, "bfloat16"), attr(LINE, "S0"))
    for rate, dtype in (jnp.asarray(0.5), "bfloat16"), (jnp.float32(0.5), "float32"):
        dtype = "bfloat16" if name == "constructor of a number" else dtype
        found = rs.spmd(jnp.multiply)(weights, WEAK[name](rate))
        assert (found.dtype, found.numpy().tolist()) == (dtype, [0.5] * 8)
