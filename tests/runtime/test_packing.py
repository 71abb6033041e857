"""Between separate devices, only the senders pack and only the receivers unpack."""

import jax
import numpy as np
import pytest

import reshard as rs
from reshard.functions.registry import current_registry
from reshard.planner import memory
from reshard.runtime import runner, wave_programs
from reshard.runtime.actions import Send
from reshard.runtime.prepared import prepare_one
from tests.support import assert_every_block_matches, attr, before_each_send, mesh_of, random_tensor

LINE, GRID, OTHER_GRID = mesh_of(3), mesh_of(2, 2), mesh_of(2, 2, first=4)


@pytest.fixture
def exchanges(monkeypatch):
    """The sends that do nothing but exchange packed buffers, among the actions that have run."""
    seen, run = [], runner.Runner.run

    def watched(self, *arguments):
        seen.extend(a for a in self.actions if isinstance(a, Send) and a.program.name == "exchange")
        return run(self, *arguments)

    monkeypatch.setattr(runner.Runner, "run", watched)
    return seen


def pushed(shape, source, target, dtype=np.float32, options=None):
    """Push two tensors, check every block, and return the plan."""
    tensors, wholes = zip(*(random_tensor(shape, source, dtype, n) for n in (1, 2)), strict=True)
    push = rs.Transfer(tensors, target, options=options)
    for moved, whole in zip(push(tensors, out=push(tensors)), wholes, strict=True):
        assert_every_block_matches(moved, whole)
    return push.plan


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((7, 6), attr(GRID, "P,S1"), attr(OTHER_GRID, "S0,R")),
        ((7, 6), attr(GRID, "S1,R"), attr(OTHER_GRID, "P,S0")),
        ((8, 5), attr(LINE, "S1"), attr(rs.ProcessMesh([7, 4, 6]), "S0(split=2)")),
        ((), attr(LINE, "R"), attr(OTHER_GRID, "R,R")),
    ],
)
def test_each_end_finds_its_place_on_its_own_mesh(shape, source, target, exchanges):
    pushed(shape, source, target)
    assert exchanges


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("target", ["S1,R", "P,S0", "S0(split=5),S1"])
@pytest.mark.parametrize("rows", [15, 6005], ids=["whole", "in chunks"])
def test_a_move_packs_apart_too(rows, target, dtype, exchanges, monkeypatch):
    monkeypatch.setattr(wave_programs, "LEAST_PACKED_BYTES", 0)
    monkeypatch.setattr(memory, "_DUMMY_LIMITS", (1 << 20, 1 << 20))
    tensor, whole = random_tensor((rows, 62), attr(LINE, "S0"), jax.numpy.dtype(dtype))
    assert_every_block_matches(tensor.reshard(attr(OTHER_GRID, target)), whole)
    assert (len(exchanges) > 1) == (rows > 15) and exchanges


def test_a_small_move_takes_one_program_and_prints_its_actions():
    source = rs.TensorSpec((4, 4), "float32", attr(mesh_of(2), "S1"))
    prepared = prepare_one(source, attr(mesh_of(2, first=2), "S1"), None, current_registry())
    assert str(prepared.runner).splitlines() == [
        "%1 = send move(%0) on union=4",
        "free %0",
        "%2 = view %1",
        "free %1",
        "finish %2",
    ]


@pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "complex64"])
def test_every_kind_of_element_arrives_as_it_was(dtype, exchanges):
    pushed((5, 4), attr(LINE, "S0"), attr(mesh_of(2, first=5), "S1"), jax.numpy.dtype(dtype))
    assert exchanges


def test_receivers_may_pass_messages_on(exchanges):
    topology = rs.Topology(devices_per_host=2, latency=1e-4, host_bandwidth=1e5)
    ends = attr(mesh_of(2), "S0"), attr(mesh_of(4, first=2), "R")
    plan = pushed((36, 40), *ends, options=rs.Options(topology=topology))
    assert exchanges
    assert "relayed ppermute" in str(plan)


def test_a_block_that_goes_whole_to_several_devices_is_packed_once(monkeypatch):
    sizes = []
    before_each_send(monkeypatch, lambda _, arrays: sizes.append(sum(x.size for x in arrays)))
    pushed((4, 6), attr(mesh_of(1), "R"), attr(mesh_of(3, first=1), "R"))
    assert sizes == [2 * 4 * 6] * 2


def test_a_lone_block_that_travels_as_it_is_is_not_packed(exchanges):
    ends = attr(LINE, "S0"), attr(mesh_of(3, first=3), "S0")
    pushed((6, 4), *ends, options=rs.Options(combine_count=0))
    assert not exchanges
