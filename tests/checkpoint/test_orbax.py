"""`reshard.orbax` stores values, which open in any layout and without it."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

import reshard as rs
from reshard.checkpoint.orbax import arrays, blocks
from reshard.orbax import Restore, Save
from reshard.tensor.dist_tensor import is_tensor
from tests.checkpoint.samples import buffers_of, random_bits, tp
from tests.checkpoint.test_load import SETTINGS
from tests.checkpoint.test_ranks import GRID, LAYOUTS
from tests.cluster import run_workers
from tests.support import assert_every_block_matches, attr, counting, mesh_of, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:::orbax", "ignore::ResourceWarning")
HERE = Path(__file__).parent


def save(folder, args, step=1):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(step, args=args)


def restore(folder, args, step=1):
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(read_only=True)) as m:
        return m.restore(step, args=args)


def in_layouts(layouts, shape=(5, 12)):
    pairs = {str(n): random_tensor(shape, layout, seed=n) for n, layout in enumerate(layouts)}
    return ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))


@pytest.mark.parametrize("most_chunks", [1024, 0])
def test_any_layout_opens_in_any_other_and_as_plain_arrays(tmp_path, monkeypatch, most_chunks):
    monkeypatch.setattr(blocks, "MOST_SMALL_CHUNKS", most_chunks)
    tensors, values = in_layouts(LAYOUTS)
    save(tmp_path, Save(tensors))
    for target in [*LAYOUTS[-4:], attr(tp(4), "S1(split=3)"), attr(mesh_of(2, 4), "P,S0")]:
        like = dict.fromkeys(values, rs.TensorSpec((5, 12), np.float32, target))
        for name, tensor in restore(tmp_path, Restore(like)).items():
            assert tensor.dist_attr == like[name].dist_attr
            assert_every_block_matches(tensor, values[name])
    columns = rs.DistTensor(counting(5, 12), attr(tp(4), "S1")).to_jax()
    for leaf in (columns, counting(5, 12)):
        plain = restore(tmp_path, ocp.args.StandardRestore(dict.fromkeys(values, leaf)))
        np.testing.assert_equal(jax.device_get(plain), values)


@pytest.mark.parametrize("args", [ocp.args.StandardSave, Save])
def test_plain_arrays_open_in_any_layout(tmp_path, args):
    values = {"even": counting(5, 12), "host": random_bits((5, 12), jnp.bfloat16)}
    save(
        tmp_path, args(values | {"even": rs.DistTensor(values["even"], attr(tp(4), "S1")).to_jax()})
    )
    for target in LAYOUTS[-4:]:
        for back in (Restore(jax.eval_shape(lambda: values), target), Restore(targets=target)):
            for name, tensor in restore(tmp_path, back).items():
                assert_every_block_matches(tensor, values[name])


WITHOUT_RESHARD = """
import json, sys, jax, orbax.checkpoint as ocp
jax.config.update("jax_num_cpu_devices", 8)
tree = ocp.CheckpointManager(sys.argv[1]).restore(1)
assert "reshard" not in sys.modules
print(json.dumps(jax.tree.map(lambda x: x.tolist(), tree)))
"""


@pytest.mark.slow
def test_orbax_opens_it_without_reshard_or_a_target(tmp_path):
    tensors, values = in_layouts([attr(tp(4), text) for text in ("S0", "S1", "S1(split=3)", "P")])
    save(tmp_path, Save({"layers": [tensors]}))
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_RESHARD, tmp_path], text=True)
    assert json.loads(output) == {"layers": [{name: x.tolist() for name, x in values.items()}]}


def test_orbax_restores_an_optimizers_state_into_its_own_classes(tmp_path):
    optimizer = optax.chain(optax.clip(1.0), optax.adam(0.1))
    plain = {"w": jnp.asarray(counting(5))}, optimizer.init({"w": jnp.ones(5)}), None
    save(tmp_path, Save(rs.reshard(plain, rs.Rules(tp(4), {"*": "S0"}))))
    back = restore(tmp_path, ocp.args.StandardRestore(jax.tree.map(jnp.ones_like, plain)))
    assert jax.tree.all(jax.tree.map(np.array_equal, back, plain))


def test_a_whole_training_state_comes_back(tmp_path):
    def state(seed):
        model = eqx.nn.MLP(5, 3, 7, 1, key=jax.random.key(seed))
        model = rs.reshard(model, rs.Rules(tp(2 + seed), {"*": "S0"}))
        return {
            "model": model,
            "optimizer": optax.adam(0.1).init({"w": jnp.ones(3)}),
            "key": jax.random.key(seed),
            "rate": jnp.asarray(0.5 + seed),
            "loader": [f"shard-{seed}", np.random.default_rng(seed).bit_generator.state, b"\xff"],
            "numbers": [seed, 0.1 + seed, bool(seed), np.bool_(seed), None],
        }

    save(tmp_path, Save(old := state(1)))
    new = restore(tmp_path, Restore(state(0)))
    assert new["model"].layers[0].weight.process_mesh == tp(2) and new["rate"].weak_type
    assert new.pop("key") == old.pop("key")
    for got, want in zip(*(jax.tree.leaves(x, is_tensor) for x in (new, old)), strict=True):
        assert type(got) is type(want) and np.array_equal(got, want)


def test_an_nnx_model_and_its_optimizer_come_back(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def make(seed):
        model = nnx.Sequential(nnx.Linear(5, 7, rngs=nnx.Rngs(seed)), jax.nn.relu)
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    save(tmp_path, Save(rs.reshard(make(1), rs.Rules(tp(4), {"*": "S0"}))))
    model, _ = restore(tmp_path, Restore(nnx.eval_shape(lambda: make(0)), attr(tp(3), "R")))
    kernel, expected = (x.layers[0].kernel.get_value() for x in (model, make(1)[0]))
    assert_every_block_matches(kernel, np.asarray(expected))


@pytest.mark.parametrize("setting", ["guard", "mesh", "no jit"])
def test_odd_tensors_come_back_under_any_setting(tmp_path, setting):
    pairs = {
        "scalar": random_tensor((), attr(GRID, "P,P")),
        "fewer rows than devices": random_tensor((1, 3), attr(GRID, "S0,P(max)"), np.int8),
        "bfloat16": random_tensor((7, 6), attr(GRID, "S1(split=3),S0"), jnp.bfloat16),
        "bool": random_tensor((7,), attr(GRID, "S0,S0"), np.bool_),
    }
    tensors = {name: tensor for name, (tensor, _) in pairs.items()}
    with ocp.CheckpointManager(tmp_path) as manager, SETTINGS[setting]():
        manager.save(1, args=Save(tensors))
        manager.wait_until_finished()
        back = manager.restore(1, args=Restore(tensors))
    for name, (_, value) in pairs.items():
        assert_every_block_matches(back[name], value)


def test_only_terms_and_too_fine_a_grid_make_a_tensor_move(tmp_path, monkeypatch):
    moved, reshard = [], rs.DistTensor.reshard
    texts = ["R,S0", "S0,S1(split=3)", "S1,S1", "P,R", "S0(sizes=(1,100)),S1(sizes=(1,1,100))"]
    tensors, values = in_layouts([attr(GRID, text) for text in texts], (101, 102))
    monkeypatch.setattr(
        rs.DistTensor,
        "reshard",
        lambda x, to: moved.append((x, threading.current_thread())) or reshard(x, to),
    )
    save(tmp_path, Save(tensors))
    assert [(id(x), thread) for x, thread in moved] == [
        (id(tensors[name]), threading.current_thread()) for name in "34"
    ]
    np.testing.assert_equal(restore(tmp_path, Restore(values)), values)


def test_the_state_may_be_donated_while_it_is_written(tmp_path, monkeypatch):
    may_write, write = threading.Event(), blocks._write  # noqa: SLF001
    monkeypatch.setattr(blocks, "_write", lambda *a: may_write.wait(60) and write(*a))
    tensors, values = in_layouts([attr(tp(4), x) for x in ("S0", "S1", "S1(split=3)")], (501, 120))
    step = rs.spmd(lambda s: jax.tree.map(lambda x: x + 1, s), rs.like(0), donate_argnums=0)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=Save(tensors))
        tensors = jax.block_until_ready(step(step(tensors)))
        may_write.set()
        manager.wait_until_finished()
        back = manager.restore(1, args=Restore(tensors))
    np.testing.assert_equal({name: x.numpy() for name, x in back.items()}, values)
    before = buffers_of(back)
    assert buffers_of(step(back)) == before


def test_what_does_not_match_is_refused_and_the_manager_goes_on(tmp_path):
    w = rs.DistTensor(counting(5), attr(tp(2), "S0"))
    with ocp.CheckpointManager(tmp_path) as manager:
        with pytest.raises(TypeError, match="'model', of type object"):
            manager.save(1, args=Save({"model": object(), "w": w}))
        with pytest.raises(ValueError, match=r"Two leaves have the dotted path 'a\.b'"):
            manager.save(2, args=Save({"a": {"b": w}, "a.b": w}))
        manager.save(3, args=Save({"layers": [w] * 4, "step": 3}))
        manager.wait_until_finished()
        assert manager.all_steps() == [3]
        with pytest.raises(ValueError, match=r"'layers\.3'.*partial=True"):
            manager.restore(3, args=Restore({"layers": [w] * 3}))
        with pytest.raises(ValueError, match=r"'layers\.0' is float32 of shape \(5,\)"):
            manager.restore(3, args=Restore({"layers": [counting(6)] * 4}))
        assert len(manager.restore(3, args=Restore({"layers": [w]}, partial=True))["layers"]) == 1
        assert manager.restore(3, args=Restore({"step": 0})) == {"step": 3}
        np.testing.assert_array_equal(manager.restore(3)["layers"][3], counting(5))


# Releases wrote these two folders with StandardSave. Never write them again.
RAW = {"numbered": HERE / "orbax_numbered", "arranged": HERE / "orbax_arranged"}
RAW_MESH = rs.ProcessMesh([[5, 1, 2], [3, 4, 0]], ["dp", "tp"])
RAW_LAYOUTS = {
    "even": "R,S1",
    "uneven": "S0,R",
    "fused": "S0,S1(split=3)",
    "terms": "P,S0",
    "sized": "R,S0(sizes=(1,0,6))",
    "nested": "S1(order=1),S1",
}


def as_saved(**changed):
    layouts = {name: attr(RAW_MESH, text) for name, text in RAW_LAYOUTS.items()} | changed
    return {"params": rs.reshard(dict.fromkeys(layouts, 0 * counting(7, 18)), layouts), "step": 0}


@pytest.mark.parametrize("kind", RAW)
def test_raw_storage_opens_by_the_step_in_the_changelog(tmp_path, kind):
    import reshard.orbax

    like, old_folder, new_folder, step = as_saved(), RAW[kind], tmp_path, 1

    with ocp.CheckpointManager(old_folder) as old, ocp.CheckpointManager(new_folder) as new:
        state = old.restore(step, args=reshard.orbax.Restore(like, same_layouts=True))
        new.save(step, args=reshard.orbax.Save(state))

    upgraded = restore(new_folder, Restore(like, attr(tp(4), "S0")))
    assert upgraded["step"] == 7
    for name in RAW_LAYOUTS:
        assert_every_block_matches(upgraded["params"][name], counting(7, 18))


def test_raw_storage_opens_by_itself_only_if_it_records_its_order():
    for tensor in restore(RAW["arranged"], Restore(as_saved()))["params"].values():
        assert_every_block_matches(tensor, counting(7, 18))
    with pytest.raises(ValueError, match=r"does not say in which order.*same_layouts=True"):
        restore(RAW["numbered"], Restore(as_saved()))
    with pytest.raises(ValueError, match="the very layouts and meshes"):
        restore(RAW["arranged"], Restore(as_saved(), attr(tp(2), "R")))


@pytest.mark.parametrize(
    ("kind", "name", "layout"),
    [
        ("arranged", "even", attr(RAW_MESH, "R,S1(split=3)")),
        ("arranged", "fused", attr(RAW_MESH, "S0,S1")),
        ("arranged", "terms", attr(RAW_MESH, "P(max),S0")),
        ("numbered", "fused", attr(mesh_of(2, 2), "S0,S1(split=3)")),
        ("numbered", "uneven", attr(RAW_MESH, "R,S0")),
    ],
)
def test_raw_storage_is_refused_in_another_layout(kind, name, layout):
    with pytest.raises(ValueError, match=f"raw storage of 'params.{name}', and it is not that of"):
        restore(RAW[kind], Restore(as_saved(**{name: layout}), same_layouts=True))


def shared_values():
    texts = ["S0,S1", "R,S1", "S1(split=3),R", "S0(sizes=(1,5)),S0", "R,S0", "P,S1", "R,R"]
    layouts = [*(attr(mesh_of(2, 2), text) for text in texts), attr(mesh_of(2, first=2), "S1")]
    values = {str(n): n + counting(6, 18) for n in range(len(layouts))}
    return rs.reshard(values, dict(zip(values, layouts, strict=True))), values


def save_and_restore_together(folder):
    host, (tensors, values) = jax.process_index(), shared_values()
    own = {"file": "shard" * host, "seed": 2**100 + host, "order": np.arange(3 + host)}
    state = {"params": tensors, "count": jnp.int32(3), "key": jax.random.key(1), "loader": own}
    with ocp.CheckpointManager(folder) as manager, pytest.MonkeyPatch.context() as patch:
        with pytest.raises(ValueError, match=r"the value of 'loader\.file'.*per_host='loader'"):
            manager.save(0, args=Save(state))
        manager.save(1, args=Save(state, per_host="loader"))
        manager.wait_until_finished()

        read, read_into = [], arrays.OrbaxArray.read_into
        patch.setattr(
            arrays.OrbaxArray,
            "read_into",
            lambda x, wanted: (
                read.extend(a.size for _, a in wanted if x.name == "params.0")
                or read_into(x, wanted)
            ),
        )
        like = state | {"params": rs.reshard(tensors, attr(tp(4), "S1(split=3,sizes=(1,1,2,2))"))}
        like["loader"] = {"file": "", "seed": 0, "order": 0 * own["order"]}
        back = manager.restore(1, args=Restore(like, per_host="loader"))
    assert sum(read) == 6 * 3 * [2, 4][host]
    np.testing.assert_equal(back["loader"], own)
    assert back["count"] == 3 and back["key"] == state["key"]
    np.testing.assert_equal({name: x.numpy() for name, x in back["params"].items()}, values)


@pytest.mark.slow
def test_each_host_writes_and_reads_only_its_share(tmp_path):
    run_workers(save_and_restore_together, 2, devices_each=2, arguments=[str(tmp_path)])
    _, values = shared_values()
    np.testing.assert_equal(restore(tmp_path, Restore({"params": values}))["params"], values)
    written = []
    for host in range(2):
        base = f"file://{tmp_path}/1/default/ocdbt.process_{host}"
        keys = ts.KvStore.open({"driver": "ocdbt", "base": base}).result().list().result()
        written.append({key for key in keys if not key.endswith(b".zarray")})
    assert not written[0] & written[1]
    fused = [sum(key.startswith(b"params.2/") for key in keys) for keys in written]
    assert fused == [3, 3]
