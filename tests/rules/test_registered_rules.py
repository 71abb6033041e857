import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import reshard as rs
from tests.rules.cases import LINE, MESH, assert_all_match, routes, sample, spec, spectrum_p
from tests.support import attr, layouts

peak_p = Primitive("peak")
peak_p.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape[:1], x.dtype))
mlir.register_lowering(
    peak_p, mlir.lower_fun(lambda x: jnp.exp(-x / 99).max(1), multiple_results=False)
)


def spectrum(x):
    return spectrum_p.bind(x)


def test_a_primitive_without_a_rule_runs_replicated_and_is_reported_until_it_has_one():
    f, rows = rs.spmd(spectrum), spec((5, 4), "S0", dtype="complex64")
    before = f.explain(rows)
    assert routes(before) == ["S0 -> R"]
    assert [(name, "(spectrum)" in line) for name, line in before.replicated] == [
        ("spectrum", True)
    ]
    with rs.register_spmd_rule(spectrum_p, "..._ -> ..._", linear=[0]):
        assert (f.explain(rows).moves, f.explain(rows).replicated) == ((), ())
        assert not f.explain(spec((5, 4), "P", dtype="complex64")).moves
        samples = [sample((5, 4), layout, "complex64") for layout in layouts(LINE, 2, ["P"])]
        assert_all_match([("spectrum", spectrum, [one]) for one in samples])
    assert routes(f.explain(rows)) == ["S0 -> R"]


def test_a_registered_reduction_never_sees_padding():
    with rs.register_spmd_rule("peak", lambda shape: "ij->i", reduce="max"):
        cases = [("peak", peak_p.bind, [sample((5, 4), layout)]) for layout in layouts(MESH, 2)]
        assert_all_match(cases)
        assert not rs.spmd(peak_p.bind, "P(max)").explain(spec((5, 4), "S1")).moves


@pytest.mark.parametrize("text", ["ij", "i j -> 3", "ii->i", 5])
def test_text_that_is_no_rule_is_refused(text):
    with pytest.raises(ValueError, match="einsum"):
        rs.register_spmd_rule("peak", text)


@pytest.mark.parametrize("text", ["i->i", "ij->j", "ij,j->i"])
def test_a_rule_that_does_not_fit_its_op_is_refused(text):
    with rs.register_spmd_rule("peak", text), pytest.raises(ValueError, match="does not fit peak"):
        rs.spmd(peak_p.bind).explain(spec((5, 4), "S0"))


def test_a_rule_that_cuts_a_dim_named_in_the_parameters_is_refused():
    tensor = sample((8,), attr(LINE, "S0"))[0]
    with (
        rs.register_spmd_rule("broadcast_in_dim", "i->i_"),
        pytest.raises(ValueError, match="whole"),
    ):
        rs.spmd(lambda x: x[:, None])(tensor)
