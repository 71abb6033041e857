import pickle
import types

import attrs
import jax
import pytest

import reshard as rs
from reshard.hardware import links, machine
from tests.support import attr, mesh_of

MOVE = (4096, 4096), "float32", attr(mesh_of(2, 4), "S0,S1"), "S1,R"


@pytest.mark.parametrize("name", ["cpu", "a100", "h100", "tpu-v5e"])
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


@pytest.mark.parametrize(("platform", "want"), [("gpu", [0, 0, 1, 1]), ("cpu", [0, 1, 2, 3])])
def test_on_accelerators_a_host_is_a_slice_and_not_a_process(monkeypatch, platform, want):
    devices = [types.SimpleNamespace(process_index=n, slice_index=n // 2) for n in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(machine, "expected_platform", lambda: platform)
    mesh = mesh_of(4, names=[f"mocked_{platform}"])
    assert links.links_of(mesh, rs.Machine()).hosts.tolist() == want
