"""The default machine is that of the devices at hand, which are mocked here."""

import importlib.util
import pkgutil
import types

import jax
import pytest

import reshard as rs
from reshard.hardware import platforms
from reshard.hardware.links import links_of
from reshard.hardware.options import options_or_default
from reshard.utils import compat
from reshard.utils.caches import ALL_CACHES
from tests.support import mesh_of

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def at_hand(monkeypatch):
    """Return a function that gives JAX 16 devices, each with a process, in domains of 4."""

    def install(platform, kind, stats=None, domain="slice_index", is_distributed=False):
        devices = [
            types.SimpleNamespace(
                platform=platform,
                device_kind=kind,
                memory_stats=lambda: stats,
                process_index=n,
                coords=(n // 8, n % 8, 0),
                **{domain: n // 4},
            )
            for n in range(16)
        ]
        monkeypatch.setattr(compat, "has_started", lambda: True)
        monkeypatch.setattr(jax, "devices", lambda: devices)
        monkeypatch.setattr(jax, "local_devices", lambda: devices[:1])
        monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
        ALL_CACHES.cache_clear()

    yield install
    ALL_CACHES.cache_clear()


@pytest.mark.parametrize(
    ("platform", "kind", "chip"),
    [
        ("gpu", "NVIDIA A100-SXM4-40GB", "a100"),
        ("gpu", H100, "h100"),
        ("gpu", "NVIDIA H200", "h100"),
        ("gpu", "NVIDIA GB200", "b200"),
        ("gpu", "NVIDIA L4", "gpu"),
        ("tpu", "TPU v5 lite", "tpu-v5e"),
        ("tpu", "TPU v4", "tpu"),
    ],
)
def test_the_kind_of_device_picks_the_preset(at_hand, platform, kind, chip):
    at_hand(platform, kind)
    assert rs.Options().machine == rs.Machine() == rs.Machine(chip=chip)
    assert rs.Machine().backend.platform == platform


def test_the_memory_is_what_jax_may_use_unless_you_give_it(at_hand):
    at_hand("gpu", H100, {"bytes_limit": (60 << 30) + 12345})
    for machine in rs.Machine(), rs.Machine(backend="gpu"), rs.Machine.named("h100"):
        assert machine.memory_bytes == 60 << 30
    by_chip = rs.Options(machine=rs.Machine(chip="h100"))
    assert options_or_default(by_chip).machine.memory_bytes == 60 << 30
    assert rs.Machine.named("a100").memory_bytes == 80 << 30
    given = rs.Options(machine=rs.Machine.named("h100", memory_bytes=70 << 30))
    assert options_or_default(given).machine.memory_bytes == 70 << 30


def test_options_that_were_made_before_jax_started_follow_the_devices(at_hand):
    early = rs.Options(machine=rs.Machine(backend="gpu"), topology=rs.Topology(latency=0))
    at_hand("gpu", H100, {"bytes_limit": 60 << 30})
    assert options_or_default(early) == rs.Options(topology=rs.Topology(latency=0))


@pytest.mark.parametrize("domain", ["slice_index", "partition_index"])
@pytest.mark.parametrize(("platform", "size"), [("gpu", 4), ("cpu", 1)])
def test_on_accelerators_a_host_is_a_slice_and_not_a_process(at_hand, platform, size, domain):
    at_hand(platform, "", domain=domain, is_distributed=True)
    assert links_of(mesh_of(8), rs.Machine()).hosts.tolist() == [n // size for n in range(8)]


def test_real_hosts_beat_those_of_a_preset_but_not_your_own(at_hand):
    at_hand("gpu", H100, is_distributed=True)
    h100, pairs = rs.Machine.named("h100"), rs.Topology(devices_per_host=2)
    assert links_of(mesh_of(16), h100).devices_per_host == 4
    assert links_of(mesh_of(16), rs.Machine.named("h100", topology=pairs)).devices_per_host == 2
    assert links_of(mesh_of(64), h100).devices_per_host == 8  # These are not the devices at hand.


def test_the_gpus_of_one_process_are_one_host(at_hand):
    at_hand("gpu", H100)
    for device in jax.devices():
        device.slice_index = 0
    assert not links_of(mesh_of(16), rs.Machine()).spans_hosts


def test_real_tpus_say_where_they_are(at_hand):
    at_hand("tpu", "TPU v5 lite")
    assert links_of(mesh_of(16), rs.Machine()).torus.shape == (2, 8)


@pytest.mark.parametrize("sees_hardware", [False, True])
@pytest.mark.parametrize(("library", "platform"), [("jax_plugins", "gpu"), ("libtpu", "tpu")])
def test_an_installed_plugin_is_no_proof_of_a_device(monkeypatch, library, platform, sees_hardware):
    package = types.SimpleNamespace(submodule_search_locations=[])
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", {library: package}.get)
        patch.setattr(pkgutil, "iter_modules", lambda _: ["xla_cuda12"])
        patch.setattr(compat, f"sees_a_{platform}", lambda: sees_hardware)
        patch.setattr(compat, "has_started", lambda: False)
        patch.setattr(type(jax.config), "jax_platforms", None)
        ALL_CACHES.cache_clear()
        found = platforms.expected_platform()
    ALL_CACHES.cache_clear()
    assert found == (platform if sees_hardware else "cpu")


def test_jax_can_be_asked_for_hardware_without_starting():
    assert {type(compat.sees_a_gpu()), type(compat.sees_a_tpu())} == {bool}
