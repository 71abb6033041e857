import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.rules.cases import LINE, MESH, sample
from tests.support import assert_every_block_matches, attr, collectives_in

BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "matmul",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]
METHODS = [
    lambda x: -(abs(+x).T ** 2),
    lambda x: 2.0 ** (x % 3),
    lambda x: ~(x > 0) | (x > 9) & (x < 99) ^ True,
    lambda x: x.reshape(2, -1).reshape((-1,)).astype(np.int32),
    lambda x: x.sum(0, keepdims=True) + x.mean() - x.max((0, 1)) * x.min(axis=0),
    lambda x: x.sum(where=x > 0),
    lambda x: x[1:, None, ::-2][-1, ...],
    lambda x: x[[4, 0], 1],
    lambda x: x[x > 0],
    lambda x: x[(x[:, 0] % 5).astype(int)],
]


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_operator_matches_one_device_on_either_side(name):
    f = getattr(operator, name)
    (x, left), (y, right) = sample((5, 5), attr(MESH, "S0,P")), sample((5, 5), attr(MESH, "S1,S0"))
    assert_every_block_matches(f(x, y), np.asarray(f(jnp.asarray(left), right)), rtol=1e-6)
    plain = jnp.asarray(left) if BINARY.index(name) % 2 else left
    assert_every_block_matches(f(plain, y), np.asarray(f(jnp.asarray(left), right)), rtol=1e-6)


@pytest.mark.parametrize("f", METHODS)
def test_a_method_matches_one_device(f):
    tensor, whole = sample((5, 4), attr(MESH, "S0,S1"))
    assert_every_block_matches(f(tensor), np.asarray(f(jnp.asarray(whole))), rtol=1e-5)


def test_accumulating_partial_gradients_moves_nothing():
    (acc, total), (g, whole) = (sample((5, 4), attr(MESH, "P,S0"), seed=n) for n in range(2))

    def accumulate(acc, g):
        acc += g * 0.5
        return acc

    assert collectives_in(accumulate, acc, g) == []
    assert accumulate(acc, g).dist_attr == acc.dist_attr
    assert_every_block_matches(accumulate(acc, g), total + whole * np.float32(0.5))


def test_a_partial_is_not_scaled_term_by_term_by_zero_or_infinity():
    tensor = rs.DistTensor([2.0, -3.0], attr(LINE, "P"))
    assert (tensor / 0).numpy().tolist() == (tensor * np.inf).numpy().tolist() == [np.inf, -np.inf]
    assert (tensor / -0.0).numpy().tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize(
    ("dtype", "tiny", "huge"),
    [
        (np.float32, np.float32(0), np.float32("inf")),
        (np.float32, np.array(0.0), np.array(np.inf)),
        (np.float32, np.False_, np.float64("inf")),
        (np.float16, 1e-9, 1e5),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_nor_by_a_numpy_scalar_or_a_number_that_rounds_to_those(dtype, tiny, huge):
    tensor = rs.DistTensor(np.array([2, -3], dtype), attr(LINE, "P"))
    for result in (tensor / tiny, tensor * huge, huge * tensor):
        assert result.numpy().tolist() == [np.inf, -np.inf]


def test_a_sum_plus_a_number_counts_the_number_once():
    total = rs.DistTensor(np.arange(10), attr(LINE, "S0")).sum() + 10
    assert (int(total), bool(total == 55), bool(total == 65)) == (55, True, False)


def test_a_scalar_is_formatted_as_its_value():
    loss = rs.DistTensor(np.arange(10.0), attr(LINE, "S0")).mean()
    assert (f"{loss:.2f}", f"{loss}") == ("4.50", str(loss))


def test_operators_can_be_differentiated():
    tensor, whole = sample((5,), attr(LINE, "S0"))
    assert_every_block_matches(jax.grad(lambda x: (x * x).sum())(tensor), 2 * whole)


def test_it_is_a_well_behaved_python_object():
    tensor, whole = sample((2, 3), attr(LINE, "S1"))
    assert [row.numpy().tolist() for row in tensor] == whole.tolist()
    assert {tensor: 1}[tensor] == 1
    assert tensor != "text"
    with pytest.raises(IndexError, match="out of bounds"):
        tensor[2]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(tensor)
    with pytest.raises(TypeError, match="unsupported operand"):
        tensor + "text"
