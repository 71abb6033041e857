"""A plan for thousands of devices lists few of the messages that it could send."""

import pytest

import reshard as rs
from reshard.functions import delivery
from tests.support import attr, mesh_of


@pytest.mark.parametrize("rows", [128_000, 128_256])
def test_rows_that_do_not_divide_list_few_messages(rows, monkeypatch):
    counts, needed_parts = [], delivery.needed_parts

    def counting(source, target):
        counts.append(len((parts := needed_parts(source, target)).receiver))
        return parts

    monkeypatch.setattr(delivery, "needed_parts", counting)
    source, target = attr(mesh_of(320, 8), "S0,S0"), attr(mesh_of(320, 8, first=2560), "R,S0")
    options = rs.Options(machine=rs.Machine.named("h100"))
    plan = rs.plan((rows, 4096), "bfloat16", source, target, options=options)
    assert plan.received_bytes < 1.05 * plan.lower_bound_bytes
    assert 0 < sum(counts) < 100 * 2560
