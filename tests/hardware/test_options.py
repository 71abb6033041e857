import pytest

import reshard as rs


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (rs.Topology, "latency", -1),
        (rs.Topology, "latency", "fast"),
        (rs.Topology, "bandwidth", 0),
        (rs.Topology, "host_bandwidth", float("nan")),
        (rs.Topology, "devices_per_host", 0),
        (rs.Options, "topology", "cpu"),
        (rs.Options, "max_scratch_bytes", -1),
        (rs.Options, "combine_count", 1.5),
        (rs.Options, "accumulate_dtype", "int32"),
        (rs.Options, "all_reduce", "ring"),
    ],
)
def test_a_bad_option_is_named(kind, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        kind(**{name: value})


def test_links_between_hosts_follow_those_inside():
    assert rs.Topology(latency=0).host_latency == 0
    assert rs.Topology(bandwidth=800.0).host_bandwidth == 100
