"""Real processes that call `save` and `load` differently. Each must raise, and can go on after."""

import collections
import contextlib
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.multihost_utils import sync_global_devices

import reshard as rs
from reshard.checkpoint import load
from reshard.checkpoint.format import headers
from reshard.checkpoint.format.folders import saving_folder
from reshard.checkpoint.format.indexes import SINGLE
from reshard.cli import main
from tests.checkpoint.samples import assert_holds, model, names_in, rules, saved, tp
from tests.cluster import run_workers
from tests.support import attr, counting, mesh_of

pytestmark = pytest.mark.slow
CUT = attr(tp(4), "S0")


def mine(*choices):
    return choices[jax.process_index()]


def disagreement(text):
    return pytest.raises(ValueError, match=f"The hosts disagree about {text}")


def assert_values(tensors, values):
    assert {n: x.numpy().tobytes() for n, x in tensors.items()} == {
        n: x.tobytes() for n, x in values.items()
    }


def loader_of(host):
    state = np.random.default_rng(host).bit_generator.state
    return {"file": "shard" * host, "random": state, "order": counting(2 + host), "at": host}


def keep_each_hosts_own(path, x):
    own = loader_of(jax.process_index())
    state = {"w": x, "data": {"loader": own, "epoch": 3}}
    like = {"w": x, "data": {"loader": loader_of(5) | {"order": 0 * own["order"]}, "epoch": 0}}
    with (
        jax.transfer_guard("disallow"),
        jax.disable_jit(),
        jax.set_mesh(jax.make_mesh((4,), ("y",))),
    ):
        rs.save(state, path, per_host="data.loader")
        back = rs.load(path, attr(tp(4), "S1"), like=like, per_host="data.loader")
    np.testing.assert_equal(back["data"], state["data"])
    assert_values({"w": back["w"]}, {"w": counting(4, 4)})


def save_differently(folder):
    folder, x = Path(folder), rs.DistTensor(counting(4, 4), CUT)
    pair, out = [("a", x), ("b", x)], folder / "out"
    rs.save(collections.OrderedDict(pair), folder / "good")  # Agreeing once excuses no later call.
    others = [
        rs.DistTensor(counting(4, 4), attr(tp(4), "S1")),
        rs.DistTensor(counting(4, 4), attr(rs.ProcessMesh([3, 2, 1, 0], ["tp"]), "S0")),
        rs.DistTensor(counting(4, 5), CUT),
        rs.DistTensor(counting(4, 4).astype(np.int32), CUT),
        counting(4, 4),
    ]
    for per_rank in (False, True):
        with disagreement("the name of tensor 0: host 0 has 'a', and host 1 has 'b'"):
            rs.save(collections.OrderedDict(mine(pair, pair[::-1])), out, per_rank=per_rank)
        with disagreement("the name of tensor 1: host 0 has 'b', and host 1 has nothing"):
            rs.save(dict(mine(pair, pair[:1])), out, per_rank=per_rank)
        for other in others:
            with disagreement(r"'b': host 0 has float32\[4, 4\] in .*\[0, 1, 2, 3\].*'S0'\), and"):
                rs.save({"a": x, "b": mine(x, other)}, out, per_rank=per_rank)
        with pytest.raises(FileNotFoundError, match=r"stale is not the \S*out that host 0"):
            rs.save(dict(pair), mine(out, folder / "stale"), per_rank=per_rank)
    for option in ({"per_rank": True}, {"overwrite": True}, {"max_file_bytes": 9}):
        with disagreement(*option):
            rs.save(dict(pair), out, **mine({}, option))
    with pytest.raises(TypeError, match="leaf 'a', of type object"):
        rs.save({"a": mine(x, object())}, out)
    last_differs = np.append(np.zeros(5000), jax.process_index())
    for own in (
        mine(1, 2),
        mine(1, 2**70),
        mine("a", "bc"),
        last_differs,
        jax.random.key(mine(1, 2)),
    ):
        with disagreement("the value of 'own': .*per_host='loader'"):
            rs.save({"a": x, "own": own}, out)
    with disagreement("per_host"):
        rs.save({"a": x, "own": 1}, out, per_host=mine("own", None))
    keep_each_hosts_own(folder / "shared" / "own", x)
    with disagreement("the call: host 0 has save, and host 1 has load"):
        mine(lambda: rs.save(dict(pair), out), lambda: rs.load(folder / "good", CUT))()
    rs.save(dict(pair), folder / mine("shared", "link") / "ranks", per_rank=True)


def test_hosts_that_save_differently_all_raise_and_write_nothing(tmp_path):
    killed = saving_folder(tmp_path / "stale" / SINGLE)
    killed.mkdir(parents=True)
    (tmp_path / "shared").mkdir()
    (tmp_path / "link").symlink_to("shared")
    run_workers(save_differently, 2, devices_each=2, arguments=[str(tmp_path)])
    assert names_in(tmp_path) == ["good", "link", "shared", "stale"] and not names_in(killed)
    assert_holds(rs.load(tmp_path / "shared" / "ranks", CUT), dict.fromkeys("ab", counting(4, 4)))

    own, both = tmp_path / "shared" / "own", [loader_of(0), loader_of(1)]
    with pytest.raises(ValueError, match=r"of 2 hosts, but this job has 1.*a list of 2"):
        rs.load(own, like={"data": {"loader": both[0], "epoch": 0}}, per_host="data.loader")
    like = {"data": {"loader": [loader_of(7) | {"order": x["order"]} for x in both], "epoch": 0}}
    np.testing.assert_equal(rs.load(own, like=like)["data"]["loader"], both)


def load_differently(folder):
    with contextlib.chdir(folder):
        ask_for_different_things()
        read_different_files()
        fail_on_one_host()
        meet_an_overwrite()


def ask_for_different_things():
    assert_values(rs.load("old", rules(4)), model())  # Agreeing once excuses no later call.
    with disagreement("the target of 'qkv': host 0 has .*'S1.* host 1 has .*'tp'.*'S0'"):
        rs.load("old", mine(rules(4), rs.Rules(tp(4), {"norm": "R", "*": "S0"})))
    with disagreement(r"the target of 'norm': .*\[0, 1, 2, 3\].* host 1 .*\[0, 1, 2\]"):
        rs.load("old", mine(rules(4), rules(3)))
    with disagreement("the name of tensor 0 .*host 0 has 'qkv', and host 1 has 'rows'"):
        rs.load("old", {mine("qkv", "rows"): CUT})
    grid = jax.make_mesh((2, 2), ("x", "y"))
    sharding = jax.NamedSharding(grid, jax.P(mine("x", "y")))
    with disagreement("the target of 'qkv'"):
        rs.load("old", like={"qkv": jax.ShapeDtypeStruct((4, 18), "f4", sharding=sharding)})
    pairs = [(name, CUT) for name in model()]
    with disagreement("the name of tensor 0 .*host 0 has 'norm', and host 1 has 'rows'"):
        rs.load("old", collections.OrderedDict(mine(pairs, pairs[::-1])))

    # A leaf on each host's own device is no disagreement.
    own = jax.device_put(jnp.zeros((4, 18)), jax.local_devices()[0])
    back = rs.load("old", like={"qkv": own, "rows": rs.TensorSpec((5, 4), np.int16, CUT)})
    assert np.asarray(back["qkv"]).tobytes() == model()["qkv"].tobytes()


def read_different_files():
    with disagreement("the data of 'norm' in old and new"):
        rs.load(mine("old", "new"), CUT)
    with disagreement("the data of 'w' in zeros and last-differs"):
        rs.load(mine("zeros", "last-differs"), CUT)
    with disagreement("the name of tensor 0 to load from old and zeros"):
        rs.load(mine("old", "zeros"), CUT)
    with contextlib.chdir(mine("old", "new")), disagreement("the data of 'norm'"):
        rs.load(SINGLE, CUT)
    with contextlib.chdir(mine("zeros", "last-differs")), disagreement("the data of 'w' in model"):
        rs.load(SINGLE, CUT)
    assert_values(rs.load(mine("old", "copy"), CUT), model())
    with contextlib.chdir(mine("old", "copy")):
        assert_values(rs.load(SINGLE, CUT), model())


def fail_on_one_host():
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        rs.load(mine("old", "absent"), CUT)
    with pytest.raises(ValueError, match="No rule matches 'norm'"):
        rs.load("old", rs.Rules(tp(4), {mine("*", "qkv"): "S0"}))
    # The value lies in the last block, and the second mesh has no device of host 0.
    for layout in (CUT, attr(mesh_of(2, first=2), "S0")):
        with pytest.raises(ValueError, match=f"'large'.* value {2**40} "):
            rs.load("ids", layout)
    assert_values(rs.load("ids", {"small": CUT}), {"small": np.arange(4, dtype=np.int32)})

    def broken_disk(*_):
        raise OSError(5, "Input/output error")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(headers.HeaderEntry, "view", mine(headers.HeaderEntry.view, broken_disk))
        rs.load("old", CUT)


def meet_an_overwrite():
    """Host 1 finds the checkpoint replaced, when host 0 has already opened it or read it all."""
    for step in ("open_checkpoint", "read"):
        real, calls = getattr(load, step), []

        def overwrite_between_hosts(*arguments, step=step, real=real, calls=calls):
            calls.append(step)
            if len(calls) > 1:
                return real(*arguments)
            if jax.process_index() == 0:
                result = real(*arguments)
                sync_global_devices(step)
                return result
            sync_global_devices(step)
            assert main(["convert", "new", step, "--overwrite"]) == 0
            return real(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(load, step, overwrite_between_hosts)
            assert_values(rs.load(step, rules(4)), model(1))
        assert len(calls) == 2


def test_hosts_that_load_differently_all_raise_and_mix_nothing(tmp_path):
    saved(tmp_path / "new", seed=1)
    shutil.copytree(saved(tmp_path / "old"), tmp_path / "copy")
    for step in ("open_checkpoint", "read"):
        saved(tmp_path / step, per_rank=True)
    zeros = np.zeros(4096, np.int32)
    rs.save({"w": zeros}, tmp_path / "zeros")
    rs.save({"w": np.append(zeros[1:], np.int32(1))}, tmp_path / "last-differs")
    rs.save({"small": np.arange(4), "large": np.array([0, 1, 2, 2**40])}, tmp_path / "ids")
    run_workers(load_differently, 2, devices_each=2, arguments=[str(tmp_path)])


def load_without_the_others(folder):
    host = jax.process_index()
    path, values = Path(folder, str(host)), model(host)
    if host == 0:
        assert rs.load(path, like=values)["qkv"].tobytes() == values["qkv"].tobytes()
    own = rs.load(path, attr(rs.ProcessMesh([host]), "S0"))
    assert own["qkv"].local(host).tobytes() == values["qkv"].tobytes()
    if host > 0:
        last_two = attr(rs.ProcessMesh([1, 2]), "R")
        with disagreement("the data of 'norm' .* host 1 has .* host 2 has"):
            rs.load(path, last_two)
        shared = rs.load(Path(folder, "0"), last_two)
        assert shared["qkv"].local(host).tobytes() == model(0)["qkv"].tobytes()


def test_a_load_involves_only_the_hosts_of_its_layouts(tmp_path):
    for host in range(3):
        saved(tmp_path / str(host), seed=host)
    run_workers(load_without_the_others, 3, arguments=[str(tmp_path)])
