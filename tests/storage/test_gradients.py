import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.support import assert_every_block_matches, attr, counting, mesh_of, with_nan_padding

MESH = mesh_of(2, 2)
WHOLE = counting(5, 3)
LAYOUTS = ["R,R", "S0,S1", "P,S0", "P,P", "P(avg),R", "S1,P(max)"]


def value(tensor):
    return tensor.reshard(["R"] * tensor.process_mesh.ndim).to_jax()


# The source decides how the gradient is stored, and the middle how it is read, each on its own.
@pytest.mark.parametrize(
    ("source", "middle"),
    [
        ("R,R", "S0,S1"),
        ("S0,S1", "P,S0"),
        ("P,S0", "P,P"),
        ("P,S0", "S1,P(max)"),
        ("P,P", "P(avg),R"),
        ("P(avg),R", "P,P"),
        ("P(avg),R", "P(avg),R"),
        ("P(avg),R", "S1,P(max)"),
        ("S1,P(max)", "S0,S1"),
        ("S1,P(max)", "P,S0"),
    ],
)
def test_a_tensor_used_twice_has_the_unsharded_gradient(source, middle):
    def loss(tensor):
        between = tensor.reshard(middle)
        return (value(between) ** 2 + 3 * value(between.reshard("R,S0")) + value(tensor)).sum()

    tensor = with_nan_padding(rs.DistTensor(WHOLE, attr(MESH, source)))
    gradient = jax.jit(jax.grad(loss))(tensor)
    assert gradient.dist_attr == tensor.dist_attr
    assert_every_block_matches(gradient, 2 * WHOLE + 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_constructor_passes_gradients(layout):
    def loss(x):
        tensor = rs.DistTensor(x, attr(MESH, layout))
        return (value(tensor) * value(tensor)).sum()

    # Without jit, every op is compiled on its own, so one layout with padding and terms does that.
    gradient = jax.grad(loss) if layout == "S1,P(max)" else jax.jit(jax.grad(loss))
    np.testing.assert_array_equal(gradient(jnp.asarray(WHOLE)), 2 * WHOLE)


@pytest.mark.parametrize("name", ["sum", "avg", "max"])
def test_each_term_gets_its_share(name):
    terms, reduce = jnp.array([[1.0, 5.0], [2.0, 3.0]]), {"avg": jnp.mean}.get(name)

    def loss(terms):
        tensor = rs.DistTensor.from_local(dict(enumerate(terms)), attr(mesh_of(2), f"P({name})"))
        return (value(tensor) * value(tensor)).sum()

    want = jax.jit(jax.grad(lambda x: ((reduce or getattr(jnp, name))(x, axis=0) ** 2).sum()))(
        terms
    )
    np.testing.assert_array_equal(jax.grad(loss)(terms), want)


def test_a_local_block_passes_gradients():
    tensor = rs.DistTensor(WHOLE, attr(MESH, "S0,R"))
    want = np.where(np.arange(5)[:, None] >= 3, 2 * WHOLE, 0)
    gradient = jax.grad(lambda t: (t.local(2) ** 2).sum())(tensor)
    np.testing.assert_array_equal(gradient.numpy(), want)


@pytest.mark.parametrize(("source", "target"), [("S0,P", "S1"), ("S0,S1", "P(avg)")])
def test_gradients_flow_back_between_meshes(source, target):
    def loss(tensor):
        return (value(tensor.reshard(attr(mesh_of(3, first=5), target))) ** 2).sum()

    gradient = jax.grad(loss)(rs.DistTensor(WHOLE, attr(MESH, source)))
    assert_every_block_matches(gradient, 2 * WHOLE, rtol=1e-6)


def test_a_tree_has_gradients_and_second_derivatives():
    def loss(x):
        tree = {"w": rs.DistTensor(x, attr(MESH, "S0,P")), "n": np.arange(4)}
        return (rs.reshard(tree, attr(MESH, "R,R"))["w"].to_jax() ** 3).sum()

    second = jax.grad(lambda x: jax.grad(loss)(x).sum())(jnp.asarray(WHOLE))
    np.testing.assert_array_equal(second, 6 * WHOLE)


@pytest.mark.parametrize("name", ["sum", "avg", "max"])
def test_every_way_through_partial_has_second_derivatives(name):
    layout = attr(mesh_of(4), f"P({name})")

    def from_value(x):
        return value(rs.DistTensor(x, layout).reshard(layout)) ** 3

    def from_terms(x):
        terms = dict.fromkeys(range(4), x / (4 if name == "sum" else 1))
        return value(rs.DistTensor.from_local(terms, layout)) ** 3

    def to_terms(x):
        return rs.DistTensor(x, layout).local(0) ** 3

    for cube in (from_value, from_terms, to_terms):
        assert jax.jit(jax.grad(jax.grad(cube)))(2.0) == 12


def test_the_gradient_of_an_unused_tensor_is_usable():
    tensor = rs.DistTensor(WHOLE, attr(MESH, "S0,P"))
    gradient = jax.grad(lambda _: 1.0)(tensor)
    assert_every_block_matches(gradient.reshard("S1,R"), 0 * WHOLE)


def test_a_gradient_through_prod_is_refused():
    tensor = rs.DistTensor(WHOLE, attr(MESH, "P(prod),R"))
    with pytest.raises(ValueError, match="cannot pass through"):
        jax.grad(lambda t: value(t).sum())(tensor)
