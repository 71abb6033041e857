"""Counts agree with their nouns, in every message that may have a count of one."""

import numpy as np
import pytest

import reshard as rs
from reshard.utils.units import format_seconds
from tests.support import attr, mesh_of


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: attr(mesh_of(2, 2), "S0"), "1 placement (S0) for the 2 mesh axes "),
        (lambda: attr(mesh_of(2), "S0,R"), "2 placements (S0,R) for the 1 mesh axis "),
        (lambda: rs.TensorSpec((4,), "int8", attr(mesh_of(2), "S1")), "a tensor of 1 dim."),
        (
            lambda: rs.TensorSpec((4,), "int8", attr(mesh_of(1), "S0(sizes=(3,))")),
            "for 1 process. Give 1 size,",
        ),
        (
            lambda: rs.spmd(lambda x: x, donate_argnums=3)(
                rs.DistTensor(np.ones(2), attr(mesh_of(2), "R"))
            ),
            "got 1 positional argument.",
        ),
    ],
)
def test_an_error_counts_one_thing_in_the_singular(mistake, words):
    with pytest.raises(ValueError) as raised:
        mistake()
    assert words in str(raised.value)


def test_a_transfer_counts_one_thing_in_the_singular():
    push = rs.Transfer(rs.TensorSpec((4,), "int8", attr(mesh_of(2), "S0")), attr(mesh_of(2), "R"))
    assert repr(push) == "Transfer(1 source, 1 result)"


def test_a_time_has_no_exponent_where_its_unit_changes():
    times = [format_seconds(seconds) for seconds in (9.996e-4, 0.9996, 999.6)]
    assert times == ["1 ms", "1 s", "1,000 s"]
