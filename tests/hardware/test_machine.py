import pickle

import attrs
import pytest

import reshard as rs
from tests.support import attr, mesh_of

MOVE = (4096, 4096), "float32", attr(mesh_of(2, 4), "S0,S1"), "S1,R"


@pytest.mark.parametrize("name", ["cpu", "a100", "h100", "b200", "tpu-v5e"])
def test_a_preset_is_a_value(name):
    found = rs.Machine.named(name)
    assert found == rs.Machine.named(f" {name.upper()}") == pickle.loads(pickle.dumps(found))
    assert found == eval(repr(found), vars(rs))
    assert rs.plan(*MOVE, options=rs.Options(machine=found)).seconds > 0


def test_a_topology_replaces_only_the_links():
    h100, topology = rs.Machine.named("h100"), rs.Topology(latency=0)
    options = rs.Options(machine=h100, topology=topology)
    assert options.machine == rs.Machine.named("h100", topology=topology)
    assert rs.Options(machine=h100).topology == h100.topology
    assert attrs.evolve(rs.Options(), machine=h100).machine == h100
    assert attrs.evolve(options, topology=h100.topology).machine == h100
    assert rs.Options() == rs.Options(machine=rs.Machine.named("cpu"))


@pytest.mark.parametrize("devices_per_host", [None, 4])
@pytest.mark.parametrize("field", ["latency", "bandwidth"])
def test_a_slightly_other_link_gives_nearly_the_same_time(field, devices_per_host):
    def seconds(factor):
        changed = {field: getattr(rs.Topology(), field) * factor}
        topology = rs.Topology(**changed, devices_per_host=devices_per_host)
        return rs.plan(*MOVE, options=rs.Options(topology=topology)).seconds

    assert seconds(1 + 1e-9) == pytest.approx(seconds(1), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("flops", 0),
        ("memory_bandwidth", "fast"),
        ("memory_bytes", 1.5),
        ("backend", "npu"),
        ("chip", "z900"),
        ("topology", None),
    ],
)
def test_a_bad_figure_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        rs.Machine(**{name: value})


def test_an_unknown_machine_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'z900'.*h100"):
        rs.Machine.named("z900")
    with pytest.raises(TypeError, match=r"Machine\.named"):
        rs.Options(machine="h100")


@pytest.mark.parametrize(("backend", "like"), [("gpu", "a100"), ("tpu", "tpu-v5e")])
def test_another_backend_takes_no_figure_of_the_devices_at_hand(backend, like):
    assert rs.Machine(backend=backend) == rs.Machine.named(like, chip=backend)


def test_a_chip_brings_the_other_figures_of_its_preset():
    assert rs.Machine(chip="b200", flops=1e15) == rs.Machine.named("b200", flops=1e15)


@pytest.mark.parametrize(
    ("given", "implied"),
    [
        ({"devices_per_host": 4}, {}),
        ({"devices_per_host": None}, {}),
        ({"host_bandwidth": 1e10}, {}),
        ({"latency": 0.25}, {"host_latency": 0.75}),
        ({"bandwidth": 8e10}, {"host_bandwidth": 1e10}),
    ],
    ids=str,
)
def test_a_topology_takes_what_it_leaves_out_from_its_machine(given, implied):
    h100, topology = rs.Machine.named("h100"), rs.Topology(**given)
    want = attrs.asdict(h100.topology) | given | implied
    for links in topology, pickle.loads(pickle.dumps(topology)):
        assert attrs.asdict(rs.Options(machine=h100, topology=links).topology) == want
        assert attrs.asdict(rs.Machine.named("h100", topology=links).topology) == want


def test_a_pickled_topology_still_takes_what_it_leaves_out_from_the_machine():
    topology = pickle.loads(pickle.dumps(rs.Topology(latency=0)))
    h100 = rs.Machine.named("h100")
    assert topology == rs.Topology(latency=0)
    assert rs.Options(machine=h100, topology=topology).topology.bandwidth == h100.topology.bandwidth
