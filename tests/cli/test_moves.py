import json
import subprocess
import sys

import pytest

import reshard as rs
from reshard.cli import main, measuring, racing, trial


def test_a_plan_needs_no_devices(capsys):
    command = ["plan", "--shape", "8192,8192", "--mesh", "dp=64,tp=8", "S0,R", "R,S1"]
    assert main(command) == 0
    assert "lower bound" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["lower_bound_bytes"] <= plan["received_bytes"] <= 32 << 20
    assert plan["steps"][-1]["target"] == "R,S1"


@pytest.mark.parametrize(
    "rest",
    [
        "P(avg),S0 S1,R --dtype bfloat16",
        "P,P S0,R --dtype int4 --mesh 2x4",
        "S0,S1 P(max),R --dtype int64",
        "S0,S1 S1 --to-mesh 3@5 --max-scratch 4KiB",
    ],
)
def test_a_run_verifies_every_block(capsys, rest):
    assert main(f"run --shape 33,20 --mesh 2x3 {rest}".split()) == 0
    assert "verified all" in capsys.readouterr().out


def test_a_run_notices_a_wrong_block(capsys, monkeypatch):
    def lost(tensor, target, options):
        return trial.DistTensor([0.0] * 64, target)

    monkeypatch.setattr(trial.DistTensor, "reshard", lost)
    assert main(["run", "--shape", "64", "--mesh", "2", "S0", "R"]) == 1
    assert "is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("plan --shape 8 --mesh 2 S0 X", ">>> X"),
        ("plan --shape 8 --mesh 2 S1 R", "out of range"),
        ("plan --shape a --mesh 2 S0 R", "shape 'a'"),
        ("plan --shape 8 --mesh dp=0 S0 R", "mesh 'dp=0'"),
        ("plan --shape 8 --mesh 2 S0 R --dtype flaot", "flaot"),
        ("plan --shape 8 --mesh 999999 S0 R", "limit"),
        ("plan --shape 8 --mesh 2 S0 R --machine z900", "h100"),
        ("run --shape 1000000,1000000 --mesh 2 S0 R", "of memory"),
    ],
)
def test_bad_input_gives_one_line(capsys, command, cause):
    assert main(command.split()) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert cause in error


@pytest.mark.slow
def test_the_module_simulates_the_devices_that_it_needs():
    command = [sys.executable, "-m", "reshard", "run", "--shape=9,9", "--mesh=3x4", "S0,P", "S1,R"]
    assert json.loads(subprocess.check_output([*command, "--json"]))["verified"] is True


def test_a_machine_is_named_and_its_links_can_be_changed(capsys):
    def far_bytes(flags):
        assert main(f"plan --shape 4096,4096 --mesh 16 P R --json {flags}".split()) == 0
        return json.loads(capsys.readouterr().out)["cross_host_bytes"] / (4 * 4096**2)

    assert far_bytes("--machine h100") == 2
    assert far_bytes("--machine h100 --devices-per-host 4") == 6
    assert far_bytes(f"--devices-per-host {'9' * 20}") == far_bytes("") == 0


@pytest.mark.slow
def test_the_bench_prints_a_machine_to_use_and_verified_races(capsys, monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_BYTES", 1 << 20)
    assert main(["bench", "--size", "64KiB"]) == 0
    _, code, title, races = capsys.readouterr().out.split("\n\n")
    exec(code, names := {"rs": rs})
    assert names["machine"].topology.bandwidth != rs.Topology().bandwidth
    assert "every block verified" in title
    assert races.count("->") == 6


def test_the_bench_notices_a_wrong_block(monkeypatch):
    reshard = rs.DistTensor.reshard
    monkeypatch.setattr(rs.DistTensor, "reshard", lambda *a, **k: reshard(*a, **k) + 1)
    with pytest.raises(RuntimeError, match=r"by reshard, .* has a wrong block"):
        racing.races(rs.Machine(), 4096)
