import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.checkpoint.format import stored
from tests.checkpoint.samples import assert_holds, tp, write_foreign_ranks
from tests.support import assert_every_block_matches, attr, mesh_of

WIDTHS = [(np.int64, np.int32), (np.uint64, np.uint32)]
CUT = attr(tp(2), "S0")


def ways_to_devices(wide, narrow):
    """Return every form of arguments with which `load` puts six integers `ids` on devices."""
    tensor = rs.DistTensor(np.zeros(6, narrow), CUT)
    leaves = [tensor, tensor.to_jax(), jnp.zeros(6, narrow), rs.TensorSpec((6,), wide, CUT)]
    leaves += [jax.ShapeDtypeStruct((6,), dtype) for dtype in (wide, narrow)]
    return [
        *({"targets": targets} for targets in (CUT, {"ids": CUT}, rs.Rules(tp(4), {"*": "S0"}))),
        *({"like": {"ids": leaf}} for leaf in leaves),
        *({"targets": CUT, "like": {"ids": np.zeros(6, dtype)}} for dtype in (wide, narrow)),
    ]


@pytest.mark.parametrize(("wide", "narrow"), WIDTHS)
def test_integers_that_fit_load_in_32_bits(tmp_path, wide, narrow):
    ids = np.array([0, np.iinfo(narrow).max, 2, 3, np.iinfo(narrow).min, 5], wide)
    rs.save({"ids": ids}, tmp_path)
    for arguments in ways_to_devices(wide, narrow):
        loaded = np.asarray(rs.load(tmp_path, **arguments)["ids"])
        np.testing.assert_array_equal(loaded, ids.astype(narrow), strict=True)
    np.testing.assert_array_equal(rs.load(tmp_path, like={"ids": ids})["ids"], ids, strict=True)
    with jax.enable_x64(True):
        assert_holds(rs.load(tmp_path, CUT), {"ids": ids})


@pytest.mark.parametrize("place", [0, 3, 5])
@pytest.mark.parametrize(
    ("wide", "narrow", "value"),
    [(*WIDTHS[0], 2**31), (*WIDTHS[0], -(2**31) - 1), (*WIDTHS[1], 2**32), (*WIDTHS[1], 2**64 - 1)],
)
def test_one_integer_that_does_not_fit_is_named(tmp_path, monkeypatch, wide, narrow, value, place):
    monkeypatch.setattr(stored, "WINDOW_BYTES", 16)
    ids = np.zeros(6, wide)
    ids[place] = value
    rs.save({"ids": ids}, tmp_path)
    for arguments in ways_to_devices(wide, narrow):
        with pytest.raises(ValueError, match=f"'ids'.* value {value} .*jax_enable_x64"):
            rs.load(tmp_path, **arguments)


@pytest.mark.parametrize("text", ["S0,S1", "P,S0", "P(prod),R", "P(min),P(min)"])
def test_narrowed_integers_take_any_layout(tmp_path, text):
    values = {"ids": np.arange(-7, 8).reshape(5, 3), "none": np.zeros((0, 3), np.int64)}
    rs.save(values, tmp_path)
    for name, tensor in rs.load(tmp_path, attr(mesh_of(2, 2), text)).items():
        assert tensor.dtype == np.int32
        assert_every_block_matches(tensor, values[name].astype(np.int32))


def test_it_is_the_sum_of_partial_terms_that_must_fit(tmp_path):
    for rank, term in enumerate([2**40, 7 - 2**40]):
        terms = {"small": np.array([term]), "large": np.array([2**30])}
        rs.save(terms, tmp_path / f"rank{rank}.safetensors")
    source = rs.Rules(tp(2), {"*": "P"})
    assert_holds(rs.load(tmp_path, {"small": CUT}, source=source), {"small": np.int32([7])})
    with pytest.raises(ValueError, match=f"'large'.* value {2**31} "):
        rs.load(tmp_path, {"large": CUT}, source=source)


def test_a_model_with_integer_buffers_loads_under_one_rule(tmp_path):
    values = {"bn.count": np.array(12), "positions": np.arange(9)[None], "w": np.ones(5, "f4")}
    source = rs.Rules(tp(2), {"bn.count": "R", "*": "S-1"})
    write_foreign_ranks(tmp_path, values, source)
    expected = {name: np.asarray(jnp.asarray(value)) for name, value in values.items()}
    assert_holds(rs.load(tmp_path, rs.Rules(tp(8), {"*": "S0"}), source=source), expected)


def test_floats_and_host_arrays_are_never_narrowed(tmp_path):
    rs.save({"ids": np.arange(6), "rate": np.ones(2)}, tmp_path)
    with pytest.raises(ValueError, match=r"'rate'.*jax_enable_x64"):
        rs.load(tmp_path, CUT)
    with pytest.raises(ValueError, match=r"'rate'.*jax_enable_x64"):
        rs.load(tmp_path, like={"rate": jax.ShapeDtypeStruct((2,), np.float64)})
    for like in ({"rate": jnp.ones(2)}, {"ids": np.zeros(6, "i4")}, {"ids": jnp.zeros(6, "u4")}):
        with pytest.raises(ValueError, match="Make that leaf match"):
            rs.load(tmp_path, like=like)
