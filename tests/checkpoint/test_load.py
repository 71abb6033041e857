import collections
import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import reshard as rs
from reshard.checkpoint.format import elements, headers, stored
from reshard.checkpoint.read.open_files import open_checkpoint
from tests.checkpoint.samples import (
    INDEX,
    assert_files_hold,
    assert_holds,
    buffers_of,
    edit_header,
    model,
    random_bits,
    rules,
    saved,
    tp,
)
from tests.support import assert_every_block_matches, attr, counting, layouts, mesh_of

GRID = mesh_of(2, 4)
FUSED = ["S1(split=3),S0", "S0(sizes=(1,4)),S1(sections=(8,2,2),unit=2)", "S1(order=1),S1"]


@pytest.mark.parametrize("window", [4, 100, 1 << 20])  # an element, two rows, the whole file
def test_every_layout_gets_its_blocks(tmp_path, monkeypatch, window):
    monkeypatch.setattr(stored, "WINDOW_BYTES", window)
    value = counting(5, 12)
    save_file({"x": value}, tmp_path / "x.safetensors")
    others = [attr(GRID, text) for text in [*FUSED, "P(prod),S0", "P(max),P(max)", "P(avg),S-1"]]
    for layout in layouts(GRID, 2, ["P"]) + others + [attr(rs.ProcessMesh([7, 2, 4]), "S0")]:
        tensor = rs.load(tmp_path / "x.safetensors", layout)["x"]
        assert tensor.dist_attr == rs.TensorSpec(value.shape, value.dtype, layout).dist_attr
        assert_every_block_matches(tensor, value)


@pytest.mark.parametrize(
    "dtype", [d for d in elements.DTYPES.values() if d != elements.FLOAT4], ids=str
)
@pytest.mark.parametrize("per_rank", [False, True])
def test_every_dtype_keeps_its_bits(tmp_path, dtype, per_rank):
    shapes = {"matrix": (7, 37), "scalar": (), "empty": (0, 3), "hollow": (3, 0)}
    values = {name: random_bits(shape, dtype) for name, shape in shapes.items()}
    save_file(values, tmp_path / "in.safetensors")
    with jax.enable_x64(dtype.itemsize == 8):
        cut = rs.Rules(tp(3), {"scalar": "R", "*": "S0"})
        rs.save(rs.load(tmp_path / "in.safetensors", cut), tmp_path / "a", per_rank=per_rank)
        cut = rs.Rules(GRID, {"scalar": "R,R", "*": "S0,S1"})
        rs.save(rs.load(tmp_path / "a", cut), tmp_path / "out.safetensors")
    assert_files_hold([tmp_path / "out.safetensors"], values)


def test_a_tensor_of_several_windows_is_read_whole(tmp_path):
    values = {"x": random_bits((stored.WINDOW_BYTES // 1000 + 9, 1503), np.uint8)}
    save_file(values, tmp_path / "x.safetensors")
    assert_holds(rs.load(tmp_path, attr(GRID, "S1(split=3),S0")), values)


def test_64_bit_values_are_never_changed(tmp_path):
    rs.save({"ids": np.array([2**40 + 1])}, tmp_path)
    with pytest.raises(ValueError, match=r"'ids'.*jax_enable_x64"):
        rs.load(tmp_path, attr(tp(2), "R"))
    with pytest.raises(ValueError, match=r"'ids'.*jax_enable_x64"):
        rs.load(tmp_path, like={"ids": jax.ShapeDtypeStruct((1,), np.int64)})
    assert rs.load(tmp_path, like={"ids": np.zeros(1, np.int64)})["ids"] == 2**40 + 1


def test_a_file_an_index_and_a_folder_open_alike(tmp_path):
    one, many = saved(tmp_path / "one"), saved(tmp_path / "many", max_file_bytes=100)
    for path in (one, one / "model.safetensors", str(many), many / INDEX):
        assert_holds(rs.load(path, rules(3)), model())
    (one / "model.safetensors").rename(one / "adapter.safetensors")
    (many / INDEX).rename(many / "unet.safetensors.index.json")
    for path in (one, many):
        assert_holds(rs.load(path, rules(3)), model())


def test_a_hub_snapshot_opens_through_its_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(saved(blobs, max_file_bytes=100).iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    (snapshot / "pytorch_model.bin").write_bytes(b"not looked at")
    for path in (snapshot, snapshot / INDEX):
        assert_holds(rs.load(path, rules(2)), model())


def test_unaligned_data_is_read_right(tmp_path):
    for spaces in range(4):
        file = saved(tmp_path / f"{spaces}.safetensors")
        edit_header(file, lambda header, n=spaces: header.update(__metadata__={"pad": " " * n}))
        assert_holds(rs.load(file, rules(3)), model())


def test_a_dict_of_targets_chooses_tensors(tmp_path):
    rs.save({"a": {"w": counting(4), "b": counting(2)}, "c": counting(3)}, tmp_path)
    for targets in ({"a.w": attr(tp(2), "S0")}, {"a": {"w": attr(tp(2), "S0")}}):
        assert_holds(rs.load(tmp_path, targets), {"a.w": counting(4)})
    with pytest.raises(ValueError, match=r"no tensor 'a\.W'.*'a\.w'"):
        rs.load(tmp_path, {"a.W": attr(tp(2), "S0")})


@pytest.mark.parametrize("targets", [None, "S0", [rs.Shard(0)], {"qkv": None}, tp(2)])
def test_targets_must_name_layouts(tmp_path, targets):
    with pytest.raises(TypeError, match="Rules"):
        rs.load(saved(tmp_path), targets)


def test_only_the_wanted_blocks_are_read(tmp_path, monkeypatch):
    rs.save({"x": rs.DistTensor(counting(8, 4), attr(tp(4), "S0"))}, tmp_path, per_rank=True)
    tensor, seen, view = open_checkpoint(tmp_path).tensors["x"], [], headers.HeaderEntry.view
    monkeypatch.setattr(
        headers.HeaderEntry, "view", lambda e, box: seen.append(e.path) or view(e, box)
    )
    blocks = tensor.blocks(rs.TensorSpec((8, 4), np.float32, attr(tp(2), "S0")), [1])
    np.testing.assert_array_equal(blocks[1], counting(8, 4)[4:])
    assert [path.name for path in seen] == ["rank-00002.safetensors", "rank-00003.safetensors"]


def test_a_loaded_tensor_does_not_depend_on_its_file(tmp_path):
    file = saved(tmp_path / "x.safetensors")
    tensors = rs.load(file, rules(1))
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_holds(tensors, model())


def test_a_file_that_is_replaced_while_open_is_refused(tmp_path):
    tensor = open_checkpoint(saved(tmp_path)).tensors["qkv"]
    saved(tmp_path, seed=1, overwrite=True)
    with pytest.raises(OSError, match="changed while it was being read"):
        tensor.read()


@pytest.mark.parametrize("per_rank", [False, True])
def test_like_restores_parameters_and_an_optax_state(tmp_path, per_rank):
    cut = rs.Rules(mesh_of(2, 2, first=4), {"*w": "S0,S1(split=3)", "*": "R,S0"})
    params = rs.reshard({"layers": [{"w": counting(5, 12), "b": counting(3)}]}, cut)
    optimizer = optax.adamw(1e-3)
    update = jax.jit(optimizer.update)
    state = params, update(params, optimizer.init(params), params)[1]
    rs.save(state, tmp_path, per_rank=per_rank)

    fresh = params, jax.jit(optimizer.init)(params)
    for like in (state, fresh, jax.eval_shape(lambda: state)):
        back = rs.load(tmp_path, like=like)
        assert jax.tree.structure(back) == jax.tree.structure(state)
        assert isinstance(back[1][0].count, jax.Array) and back[1][0].count == 1
        got, want = (update(p, s, p)[0]["layers"][0]["w"] for p, s in (back, state))
        assert_every_block_matches(got, want.numpy())


def test_like_gives_each_leaf_back_as_its_own_kind(tmp_path):
    sharded = rs.DistTensor(counting(8, 4), attr(GRID, "S1,S0")).to_jax()
    State = collections.namedtuple("State", "sharded free host scalar key numbers other")
    numbers = [7, 2**40, 0.1, True]
    key, other = jax.random.key(3, impl="rbg"), (None, jax.nn.relu)
    state = State(sharded, jnp.arange(3), np.arange(3), np.float64(0.3), key, numbers, other)
    rs.save(state, tmp_path)

    back = rs.load(tmp_path, like=state._replace(numbers=[0, 0, 0.0, False]))
    assert back.sharded.sharding == sharded.sharding and not back.free.committed
    assert [(type(x), x) for x in back.numbers] == [(type(x), x) for x in numbers]
    assert back.key.dtype == key.dtype and back.key == key and back.other == other
    for got, want in zip(back[:4], state[:4], strict=True):
        assert type(got) is type(want)
        np.testing.assert_array_equal(got, want, strict=True)


def test_like_takes_other_layouts_from_targets(tmp_path):
    like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in model().items()}
    back = rs.load(saved(tmp_path), rules(3), like=like)
    assert_holds(back, model())
    assert back["qkv"].dist_attr == rules(3).match("qkv")
    spec = rs.TensorSpec((5, 4), np.int16, attr(GRID, "S1,S0"))
    assert rs.load(tmp_path, like={"rows": spec})["rows"].dist_attr == spec.dist_attr


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"rows": np.zeros((4, 5), np.int16)}, r"'rows' is int16 of shape \(5, 4\).*\(4, 5\)"),
        ({"rows": np.zeros((5, 4), np.int32)}, "'rows' is int16.*int32"),
        ({"row": np.zeros((5, 4), np.int16)}, "no tensor 'row'.*'rows'"),
    ],
)
def test_like_must_match_the_checkpoint(tmp_path, like, message):
    with pytest.raises(ValueError, match=message):
        rs.load(saved(tmp_path), like=like)


def test_targets_need_not_cover_numbers_and_keys(tmp_path):
    state = {"w": counting(5), "step": 3, "key": jax.random.key(1)}
    rs.save(state, tmp_path)
    back = rs.load(tmp_path, attr(tp(2), "S0"), like=jax.eval_shape(lambda: state) | {"step": 0})
    assert (back["step"], back["key"]) == (3, state["key"])
    assert_every_block_matches(back["w"], counting(5))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"transform": dict}])
@pytest.mark.parametrize("rows", [8, 1 << 16])
def test_the_first_donated_step_reuses_the_loaded_buffers(tmp_path, options, rows):
    value = counting(rows, 8) % 64
    like = {text: rs.DistTensor(value, attr(GRID, text)) for text in ("R,S0", "R,R", "S1,S0")}
    like |= {"array": like["R,S0"].to_jax(), "loose": jnp.asarray(value)}
    like["one"] = jax.device_put(value, jax.devices()[1])
    rs.save(like, tmp_path)
    step = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)
    for loaded in rs.load(tmp_path, like=like, **options).values():
        before = buffers_of(loaded)
        doubled = step(loaded)
        assert buffers_of(doubled) == before
        np.testing.assert_array_equal(np.asarray(doubled, np.float32), 2 * value)


def test_weak_types_come_back_weak(tmp_path):
    everywhere = rs.DistTensor(counting(2), attr(GRID, "R,R")).to_jax().sharding
    state = {"loose": jnp.asarray(0.5), "many": jnp.full(3, 2), "strong": jnp.float32(0.5)}
    state |= {"placed": jax.device_put(0.5, everywhere.update(spec=jax.P())), "number": 0.1}
    rs.save(state, tmp_path)
    for like in (state, jax.eval_shape(lambda: state)):
        for targets in (None, everywhere.update(spec=jax.P())):
            back = rs.load(tmp_path, targets, like=like)
            for name, x in state.items():
                got, want = (jnp.ones(3, jnp.bfloat16) * y for y in (back[name], x))
                assert jax.typeof(back[name]).weak_type == (name != "strong")
                np.testing.assert_array_equal(got, want, strict=True)
    laid_out = rs.load(tmp_path, attr(tp(2), "R"), like=state)
    assert laid_out["loose"].weak_type and not laid_out["strong"].weak_type
    again = rs.load(tmp_path, like=laid_out)
    assert again["loose"].weak_type and not again["strong"].weak_type


@contextlib.contextmanager
def guard_of_all_threads():
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        yield
    finally:
        jax.config.update("jax_transfer_guard", "allow")


SETTINGS = {
    "guard": lambda: jax.transfer_guard("disallow"),
    "guard of all threads": guard_of_all_threads,
    "mesh": lambda: jax.set_mesh(jax.make_mesh((3,), ("other",), devices=jax.devices()[:3])),
    "no jit": jax.disable_jit,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("per_rank", [False, True])
def test_save_and_load_work_under_any_setting(tmp_path, setting, per_rank):
    value, texts = counting(5, 12), ["S0,S1(split=3)", "P,S1", "R,S1"]
    state = {text: rs.DistTensor(value, attr(GRID, text)) for text in texts}
    state |= {"array": state["R,S1"].to_jax(), "loose": jnp.asarray(value)}
    others = {"key": jax.random.key(1), "rate": jnp.asarray(0.5), "step": 3}
    with SETTINGS[setting]():
        rs.save(state | others, tmp_path, per_rank=per_rank)
        trees = [
            rs.load(tmp_path, like=state | others),
            rs.load(tmp_path, like=state | others, dtype="float16"),
            rs.load(tmp_path, attr(tp(2), "S0"), transform=lambda p: {n: p[n] * 1 for n in state}),
        ]
    for tree in trees:
        for name in state:
            np.testing.assert_array_equal(np.asarray(tree[name]), value)
    assert {name: trees[0][name] for name in others} == others
    assert not trees[0]["loose"].committed


@pytest.mark.parametrize(
    "nest",
    [
        lambda layers: {"layers": layers, "step": 3},
        lambda layers: layers,
        lambda layers: {f"h.{n}.w": w for n, w in enumerate(layers)},
        lambda layers: {f"Dense_{n}": {"kernel": w} for n, w in enumerate(layers)},
        lambda layers: {"a": layers[:3], "b": layers[3] if layers[3:] else None},
    ],
)
def test_a_deeper_model_loads_into_a_shallower_one_only_on_request(tmp_path, nest):
    layers = [counting(2) + n for n in range(4)]
    rs.save(nest(layers), tmp_path)
    with pytest.raises(ValueError, match=r"has 1 tensor that `like` lacks.*partial=True"):
        rs.load(tmp_path, like=nest(layers[:3]))
    back = rs.load(tmp_path, like=nest([0 * w for w in layers[:3]]), partial=True)
    np.testing.assert_equal(back, nest(layers[:3]))


def test_whole_top_level_parts_may_be_left_out(tmp_path):
    rs.save({"params": {"w": counting(2)}, "optimizer": [counting(2)], "w1": 1, "w2": 2}, tmp_path)
    assert rs.load(tmp_path, like={"params": {"w": counting(2)}, "w1": 0})["w1"] == 1
    rs.save(({"w": counting(2)}, {"mu": {"w": counting(2)}}), tmp_path, overwrite=True)
    np.testing.assert_equal(
        rs.load(tmp_path, like=({"w": 0 * counting(2)},)), ({"w": counting(2)},)
    )


def test_tensors_that_an_index_leaves_out_are_loaded(tmp_path):
    saved(tmp_path / "a.safetensors")
    rs.save({"more": counting(2), "norm": model()["norm"]}, tmp_path / "b.safetensors")
    weight_map = {"qkv": "a.safetensors", "more": "b.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_holds(rs.load(tmp_path, attr(tp(2), "R")), model() | {"more": counting(2)})
    rs.save(
        {"more": counting(2), "norm": model(1)["norm"]}, tmp_path / "b.safetensors", overwrite=True
    )
    with pytest.raises(ValueError, match="does not list 'norm', which differs between"):
        rs.load(tmp_path, attr(tp(2), "R"))


@pytest.mark.parametrize("options", [{"max_file_bytes": 100}, {"per_rank": True}])
def test_a_stray_file_does_not_win_over_an_index(tmp_path, options):
    (index,) = saved(tmp_path, **options).glob("*.json")
    stray = saved(tmp_path / "x.safetensors", seed=1).rename(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"two checkpoints: model.safetensors and {index.name}"):
        rs.load(tmp_path, rules(2))
    assert_holds(rs.load(index, rules(2)), model(0))
    assert_holds(rs.load(stray, rules(2)), model(1))
    for shard in tmp_path.glob("*-*.safetensors"):
        shard.unlink()
    assert_holds(rs.load(tmp_path, rules(2)), model(1))


def test_an_index_may_list_the_usual_file_among_others(tmp_path):
    rs.save({"more": counting(2)}, saved(tmp_path) / "more.safetensors")
    weight_map = dict.fromkeys(model(), "model.safetensors") | {"more": "more.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_holds(rs.load(tmp_path, attr(tp(2), "R")), model() | {"more": counting(2)})


def test_an_index_may_keep_its_shards_in_a_subfolder(tmp_path):
    saved(tmp_path / "parts" / "a.safetensors")
    weight_map = dict.fromkeys(model(), "parts/a.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8-sig")
    assert_holds(rs.load(tmp_path, rules(2)), model())
