import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reshard as rs
from tests import strategies
from tests.support import attr, holdings, mesh_of


def sizes(length, mesh, text):
    spec = rs.TensorSpec((length,), "float32", attr(mesh, text))
    return [spec.local_shape(process)[0] for process in mesh.process_ids]


def test_cuts_are_ceil_sized_and_follow_one_another():
    assert sizes(10, mesh_of(4), "S0") == [3, 3, 3, 1]
    assert sizes(5, mesh_of(4), "S-1") == [2, 2, 1, 0]
    assert sizes(10, mesh_of(2, 2), "S0,S0") == [3, 2, 3, 2]
    assert sizes(10, mesh_of(2, 2), "S0(order=1),S0") == [3, 3, 2, 2]
    assert sizes(9 * 64, mesh_of(4), "S0(unit=64)") == [192, 192, 192, 0]


def test_a_fused_cut_gives_a_part_of_each_section():
    spec = rs.TensorSpec((12,), "int8", attr(mesh_of(2), "S0(split=3)"))
    assert spec.ranges(1) == ((range(2, 4), range(6, 8), range(10, 12)),)


def test_the_last_block_of_a_dim_or_of_a_section_may_be_short():
    assert sizes(18, mesh_of(2), "S0(unit=8)") == [16, 2]
    assert sizes(3, mesh_of(2), "S0(unit=8)") == [3, 0]
    assert sizes(26, mesh_of(2, 2), "S0(unit=8),S0(unit=8)") == [8, 8, 8, 2]
    spec = rs.TensorSpec((20,), "int8", attr(mesh_of(2), "S0(split=2,unit=4)"))
    assert spec.ranges(1) == ((range(8, 10), range(18, 20)),)


@pytest.mark.parametrize("length", [1, 127, 129, 576, 1000])
@pytest.mark.parametrize("parts", [2, 3, 8])
def test_a_weight_cut_in_blocks_lies_with_the_scales_of_those_blocks(length, parts):
    weight = rs.TensorSpec((length,), "int8", attr(mesh_of(parts), "S0(unit=128)"))
    scales = rs.TensorSpec((-(-length // 128),), "float32", attr(mesh_of(parts), "S0"))
    for process in range(parts):
        (rows,), (own,) = weight.ranges(process), scales.ranges(process)
        assert {i // 128 for run in rows for i in run} == {i for run in own for i in run}


def test_an_earlier_axis_may_not_cut_through_a_unit():
    with pytest.raises(ValueError, match=r"length of 12 in the middle.*the same unit"):
        sizes(24, mesh_of(2, 2), "S0,S0(unit=8)")


def test_sizes_are_the_pieces_of_each_section():
    spec = rs.TensorSpec((30,), "int8", attr(mesh_of(4), "S0(split=3,sizes=(3,0,5,2))"))
    assert spec.ranges(1) == ((),)
    assert spec.ranges(2) == ((range(3, 8), range(13, 18), range(23, 28)),)


@given(st.data(), strategies.meshes(), strategies.shapes, st.booleans())
def test_ranges_agree_with_the_numpy_model(data, mesh, shape, fused):
    layout = data.draw(strategies.layouts_on(mesh, shape, fused=fused))
    spec = rs.TensorSpec(shape, "float32", layout)
    for process, index, _, _ in holdings(shape, layout):
        held = [[i for run in runs for i in run] for runs in spec.ranges(process)]
        assert held == [list(i) for i in index]


@pytest.mark.parametrize(
    ("shape", "dtype", "text", "message"),
    [
        ((4,), "float32", "S1", "dim 1, which is out of range"),
        ((), "float32", "S0", "Use R or P"),
        ((-1,), "float32", "R", "shape"),
        ((4,), bool, "P(avg)", "bool cannot be Partial"),
        ((4,), "float32", "P(any)", "float32 cannot be Partial"),
        ((4,), "complex64", "P(max)", "complex64 cannot be Partial"),
        ((4,), "float8_e8m0fnu", "P", "Use one of max, min"),
        ((4,), "int2", "R", "cannot carry"),
        ((4,), np.str_, "R", "numbers or bools"),
        ((4,), "flaot32", "R", "not a dtype"),
        ((10,), "float32", "S0(split=3)", "10"),
        ((12,), "float32", "S0(split=3,sizes=(6,6))", "3 sections of 4.*add up to 4"),
        ((10,), "float32", "S0(split=3,sizes=(2,1))", "3 equal sections"),
        ((10,), "float32", "S0(sections=(4,4))", "10"),
        ((10,), "float32", "S0(sizes=(5,3,2))", "sizes"),
        ((2**30, 2**30), "float32", "R", "limit"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(shape, dtype, text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rs.TensorSpec(shape, dtype, attr(mesh_of(2), text))
