"""A plan for thousands of devices lists few of the messages that it could send."""

import tracemalloc

import pytest

import reshard as rs
from tests.support import attr, mesh_of


@pytest.mark.parametrize("rows", [128_000, 128_256])
def test_rows_that_do_not_divide_are_planned_without_listing_every_message(rows):
    source, target = attr(mesh_of(320, 8), "S0,S0"), attr(mesh_of(320, 8, first=2560), "R,S0")
    options = rs.Options(machine=rs.Machine.named("h100"))
    tracemalloc.start()
    try:
        plan = rs.plan((rows, 4096), "bfloat16", source, target, options=options)
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plan.received_bytes < 1.05 * plan.lower_bound_bytes
    assert allocated < 8 * 2560**2  # One number for each pair of devices.
