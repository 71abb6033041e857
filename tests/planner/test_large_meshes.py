"""A plan for thousands of devices lists few of the messages that it could send."""

import tracemalloc

import pytest

import reshard as rs
from tests.support import attr, mesh_of


def planned_in_little_memory(rows, first):
    source, target = attr(mesh_of(320, 8), "S0,S0"), attr(mesh_of(320, 8, first=first), "R,S0")
    options = rs.Options(machine=rs.Machine.named("h100"))
    tracemalloc.start()
    try:
        plan = rs.plan((rows, 4096), "bfloat16", source, target, options=options)
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert allocated < 8 * 2560**2  # One number for each pair of devices.
    return plan


@pytest.mark.parametrize("rows", [128_000, 128_256])
def test_rows_that_do_not_divide_are_planned_without_listing_every_message(rows):
    plan = planned_in_little_memory(rows, first=2560)
    assert plan.received_bytes < 1.05 * plan.lower_bound_bytes


def test_the_search_for_a_leaner_route_does_not_list_every_message_either():
    plan = planned_in_little_memory(128_256, first=0)
    assert plan.peak_bytes > 2 * plan.route.data_bytes  # So a leaner one was looked for.
