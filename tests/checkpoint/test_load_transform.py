"""`load(transform=)`: what it returns, what it reads, and what it refuses."""

import collections
import contextlib
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from reshard.checkpoint.format.stored import StoredTensor
from reshard.checkpoint.lazy import evaluator
from reshard.checkpoint.read import fill
from tests.checkpoint.samples import assert_holds, edit_header, tp
from tests.cluster import run_workers
from tests.support import assert_every_block_matches, attr, counting, mesh_of

ROWS, COLUMNS = attr(tp(4), "S0"), attr(tp(4), "S1")
EXPERTS = [f"expert.{n}" for n in range(8)]


def weights():
    rng = np.random.default_rng(0)
    shapes = {"embed": (32, 16), "q": (16, 16), "k": (8, 16), "v": (8, 16)}
    shapes |= dict.fromkeys(EXPERTS, (4, 8))
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    rs.save(weights(), tmp_path / "model")
    return tmp_path / "model"


@contextlib.contextmanager
def reads():
    """Yield the sizes in bytes of the boxes that are read, by tensor."""
    sizes, read = collections.defaultdict(list), StoredTensor.read

    def counted(tensor, box=None):
        array = read(tensor, box)
        sizes[tensor.name].append(array.nbytes)
        return array

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "read", counted)
        yield sizes


def on_one_device(transform):
    return jax.tree.map(np.asarray, transform(jax.tree.map(jnp.asarray, weights())))


def stacked(p):
    return jnp.stack([p[name] for name in EXPERTS])


def repeated(x):
    return jnp.repeat(x.reshape(2, 4, 16), 2, axis=0).reshape(16, 16)


def quantised(x, axis):
    scale = jnp.abs(x).max(axis, keepdims=True) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


def for_serving(p):
    experts, scales = quantised(stacked(p), -1)
    return {
        **dict.fromkeys(["embed", "head"], p["embed"][:29]),
        "padded": jnp.pad(p["embed"], [(0, 3), (0, 0)]).astype(jnp.bfloat16),
        "qkv": jnp.concatenate([p["q"], repeated(p["k"]), repeated(p["v"])]).T,
        "experts": experts,
        "scales": scales,
    }


def serving_rules(mesh):
    return rs.Rules(mesh, {"qkv": {"tp": "S1(split=3,unit=4)"}, "*": {"tp": "S0"}})


@pytest.mark.parametrize("mesh", [tp(1), tp(3), mesh_of(2, 4, names=["dp", "tp"])])
def test_a_model_is_made_ready_to_serve(folder, mesh):
    loaded = rs.load(folder, serving_rules(mesh), transform=for_serving)
    assert_holds(loaded, on_one_device(for_serving))
    assert loaded["qkv"].dist_attr == serving_rules(mesh).match("qkv")


# The function, its layout, and how many elements are read in all and at most at once.
READS = {
    "trim": (lambda p: p["embed"][:24], ROWS, 24 * 16, 6 * 16),
    "replicas": (lambda p: p["q"] * 2, attr(mesh_of(4, 2), "R,S0"), 256, 128),
    "terms": (lambda p: p["q"], attr(mesh_of(4, 2), "P,S0"), 256, 128),
    "pad": (lambda p: jnp.pad(p["q"], [(0, 8), (0, 0)]), ROWS, 256, 6 * 16),
    "transpose": (lambda p: p["embed"].T.astype(jnp.float16), ROWS, 512, 128),
    "stack": (lambda p: stacked(p)[2:6], ROWS, 4 * 32, 32),
    "stack and cut inside": (stacked, COLUMNS, 8 * 32, 8),
    "fuse": (lambda p: jnp.vstack([p["k"], p["v"]]), attr(tp(4), "S0(split=2)"), 256, 32),
    "merge": (lambda p: jnp.stack([p["k"], p["v"], -p["q"][:8]]).reshape(24, 16), ROWS, 384, 96),
    "repeat": (lambda p: repeated(p["k"]), ROWS, 128, 64),
    "heads": (lambda p: p["embed"].reshape(4, 8, 16), COLUMNS, 512, 32),
    "stride": (lambda p: p["embed"][::4], ROWS, 128, 16),
    "pick": (lambda p: p["embed"][np.array([9, 30, 2, -1])], ROWS, 64, 16),
    "row scales": (lambda p: quantised(p["embed"], 1)[0], ROWS, 512, 128),
    "groups": (lambda p: quantised(p["q"].reshape(-1, 4), 1)[0].reshape(16, 16), COLUMNS, 256, 64),
    "one scale": (lambda p: quantised(p["q"], None)[0], ROWS, 2 * 256, 256),
    "constrain": (lambda p: rs.constrain(p["q"], "R") + 1, ROWS, 256, 64),
    "sharding": (lambda p: rs.constrain(p["q"], on_four(None)) + 1, ROWS, 256, 64),
}


def on_four(*axes):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("tp",)), jax.P(*axes))


@pytest.mark.parametrize("case", READS)
def test_only_what_the_blocks_depend_on_is_read(folder, case):
    transform, layout, total, largest = READS[case]
    with reads() as by_tensor:
        loaded = rs.load(folder, layout, transform=transform)
    assert_every_block_matches(loaded, on_one_device(transform))
    sizes = [size // 4 for sizes in by_tensor.values() for size in sizes]
    assert (sum(sizes), max(sizes)) == (total, largest)


def test_many_narrow_runs_are_read_together(tmp_path):
    value = counting(64, 512)
    rs.save({"w": value}, tmp_path)
    with reads() as sizes:
        loaded = rs.load(tmp_path, ROWS, transform=lambda p: p["w"][:, 1::2])
    assert_every_block_matches(loaded, value[:, 1::2])
    assert sizes["w"] == [16 * 511 * 4] * 4


def test_the_host_holds_the_results_and_a_few_blocks(tmp_path):
    value = counting(1024, 1024)
    rs.save({"w": value}, tmp_path)

    def load():
        return rs.load(tmp_path, attr(tp(8), "S0"), transform=lambda p: p["w"].T.astype("float16"))

    load()  # What is compiled and cached the first time does not count.
    tracemalloc.start()
    try:
        result = load()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.dtype == np.float16 and peak < value.nbytes


def test_unused_tensors_may_be_unreadable_or_wide(tmp_path):
    file = tmp_path / "model.safetensors"
    values = {"w": counting(4), "six": np.zeros(3, np.uint8), "rate": np.ones(4)}
    rs.save(values | {"big": np.array([2**40] * 4), "ids": np.arange(4)}, file)
    edit_header(file, lambda header: header["six"].update(dtype="F6_E2M3", shape=[4]))
    with reads() as sizes:
        loaded = rs.load(file, ROWS, transform=lambda p: jax.tree.map(jnp.flip, p)["w"] + p["ids"])
    assert_every_block_matches(loaded, np.float32([4] * 4))
    assert set(sizes) == {"w", "ids"}
    for name, text in [("six", "F6_E2M3"), ("big", "overflow"), ("rate", "jax_enable_x64")]:
        with pytest.raises(ValueError, match=f"'{name}'.*{text}"):
            rs.load(file, ROWS, transform=lambda p, name=name: p[name] + 1)


def nested(p):
    layers = [{"w": p["k"].T}, {"w": p["v"].T}]
    return {"layers": layers, "key": jax.random.key(3), "step": 7, "rate": 1e-3, "name": "tiny"}


def test_targets_and_like_describe_the_result(folder):
    k, v = weights()["k"].T, weights()["v"].T
    targets = {"layers": [ROWS, on_four("tp")], **dict.fromkeys(["key", "step", "rate", "name"])}
    first = rs.load(folder, targets, transform=nested)
    for tree in (first, rs.load(folder, like=first | {"step": 0, "rate": 0.0}, transform=nested)):
        assert_every_block_matches(tree["layers"][0]["w"], k)
        assert tree["layers"][0]["w"].dist_attr == ROWS
        assert tree["layers"][1]["w"].sharding == on_four("tp")
        np.testing.assert_array_equal(tree["layers"][1]["w"], v, strict=True)
        assert tree["key"] == jax.random.key(3)
        assert (tree["step"], tree["rate"], tree["name"]) == (7, 1e-3, "tiny")

    by_rules = rs.load(folder, rs.Rules(tp(4), {"layers.*.w": "S1", "*": "R"}), transform=nested)
    assert by_rules["layers"][1]["w"].dist_attr == COLUMNS
    assert by_rules["key"] == jax.random.key(3)

    like = {"layers.1.w": np.zeros_like(v)}
    with pytest.raises(ValueError, match=r"result has 1 tensor that `like` lacks.*'layers\.0\.w'"):
        rs.load(folder, like=like, transform=nested)
    with reads() as sizes:
        some = rs.load(folder, like=like, transform=nested, partial=True)
    np.testing.assert_array_equal(some["layers.1.w"], v, strict=True)
    assert set(sizes) == {"v"} and some["layers.1.w"].flags.writeable


def test_tied_results_have_memory_of_their_own(folder):
    tied = rs.load(folder, on_four("tp"), transform=lambda p: [p["q"], p["q"]])
    pointers = {s.data.unsafe_buffer_pointer() for x in tied for s in x.addressable_shards}
    assert len(pointers) == 8


def test_other_jax_code_runs_too(folder):
    table, key = jnp.arange(16.0), jax.random.key(5)

    def transform(p):
        whole = jnp.round(4 * p["q"])
        return {
            "product": whole + whole[:, :2] @ whole[:2],
            "loop": lax.scan(lambda total, row: (total + row,) * 2, table, whole)[1],
            "branch": lax.cond(whole.sum() > 0, jnp.negative, jnp.abs, whole),
            "new": jax.random.bits(jax.random.split(key)[1], (6, 4)),
            "top": lax.top_k(p["q"], 3)[1],
            "bytes": lax.bitcast_convert_type(p["k"], jnp.uint8),
            "written": lax.dynamic_update_slice(p["q"], p["k"], (3, 0)),
            "constant": np.eye(5, dtype=np.int8),
            "empty": jnp.concatenate([p["k"][:0], p["v"][:0] * 2]),
        }

    with jax.set_mesh(jax.make_mesh((8,), ("other",))):
        loaded = rs.load(folder, attr(mesh_of(2, 3), "S0,S1"), transform=transform)
    assert_holds(loaded, on_one_device(transform))


def test_a_registered_rule_lets_its_op_stream(folder):
    def transform(p):
        return jnp.fft.fft(p["q"].astype(jnp.complex64))

    for rule, largest in [("__->__", 1024), ("i_->i_", 256)]:
        with rs.register_spmd_rule("fft", rule), reads() as sizes:
            loaded = rs.load(folder, ROWS, transform=transform)
        assert_every_block_matches(loaded, on_one_device(transform), rtol=1e-5)
        assert sum(sizes["q"]) == 1024 and max(sizes["q"]) == largest


def test_a_long_chain_of_ops_that_share_operands(folder):
    def transform(p):
        x = p["q"]
        for _ in range(sys.getrecursionlimit()):
            x = lax.max(x, x)
        return x

    assert_every_block_matches(
        rs.load(folder, attr(tp(1), "R"), transform=transform), weights()["q"]
    )


def test_the_work_grows_as_the_number_of_tensors(tmp_path, monkeypatch):
    """Every result depends on every tensor here, through one scale."""

    def transform(p):
        joined = jnp.concatenate([*p.values()])
        return jnp.split(joined / joined.max(), len(p))

    def parts_made(count):
        rs.save({f"w{n}": counting(4) for n in range(count)}, tmp_path / str(count))
        made, recipe = [], evaluator.Recipe
        with monkeypatch.context() as patch:
            patch.setattr(evaluator, "Recipe", lambda *x: made.append(1) or recipe(*x))
            patch.setattr(fill, "_READERS", 1)
            loaded = rs.load(tmp_path / str(count), attr(tp(2), "S0"), transform=transform)
        assert_every_block_matches(loaded[-1], counting(4) / 4)
        return len(made)

    assert 0 < parts_made(160) <= 4.2 * parts_made(40)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"transform": "x.T"}, TypeError, "transform is a function"),
        ({"transform": lambda p: p["embedd"]}, ValueError, r"asks for 'embedd'.*\['embed'"),
        ({"transform": lambda p: p["q"] + p["k"]}, TypeError, "incompatible shapes"),
        ({"transform": lambda p: jax.debug.print("{}", p["q"])}, ValueError, "side effect"),
        ({"transform": lambda p: {"a": p["q"], "z": p["q"][0]}}, ValueError, "'z'"),
        ({"transform": nested, "targets": {"embed": ROWS}}, ValueError, "do not match the tree"),
        (
            {"transform": lambda p: {"a": p["q"], "z": p["q"][:5]}, "targets": on_four("tp")},
            ValueError,
            "'z'.*length 5",
        ),
        (
            {"transform": nested, "like": {"layers.2.w": counting(16, 8)}},
            ValueError,
            "transform's result has no tensor 'layers.2.w'",
        ),
        (
            {"transform": nested, "like": {"layers.1.w": counting(8, 16)}},
            ValueError,
            r"\(16, 8\) in the transform's result, but float32 of shape \(8, 16\)",
        ),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(folder, arguments, error, text):
    with reads() as sizes, pytest.raises(error, match=text):
        rs.load(folder, **{"targets": COLUMNS} | arguments)
    assert not sizes


def load_together(folder):
    folder, host = Path(folder), jax.process_index()
    with reads() as sizes:
        loaded = rs.load(folder, serving_rules(tp(4)), transform=for_serving)
    for name, value in on_one_device(for_serving).items():
        assert loaded[name].numpy().tobytes() == value.tobytes()
    assert sorted(name for name in sizes if name in EXPERTS) == EXPERTS[4 * host :][:4]
    assert sum(sizes["q"]) == weights()["q"].nbytes // 2

    def scanned(p):
        return lax.map(lambda row: row + host, p["q"])

    own, key = jnp.full(16, host), jax.random.key(host)
    differences = {
        "dtype: host 0 has None, and host 1 has float16": {"dtype": [None, "float16"][host]},
        "transform: host 0 has None": {"transform": [None, dict][host]},
        "the name of stored tensor 0 to read": {"transform": lambda p: p["kv"[host]]},
        "operation 0 of the transform": {"transform": lambda p: p["q"][host:][:8]},
        "operation 0 of the transform.*2.0": {"transform": lambda p: p["q"] * (2.0 + host)},
        "operation 0 of the transform.*checksum.*int32": {"transform": lambda p: p["q"] + own},
        "operation 0 of .*checksum.*key": {"transform": lambda p: jax.random.bits(key, (4,))},
        "operation 0 of operation . of the transform": {"transform": scanned},
        "which result of the transform 'a' is": {
            "transform": lambda p: [{"a": p["k"], "b": p["v"]}, {"0": p["k"], "a": p["v"]}][host],
            "like": {"a": counting(8, 16)},
        },
    }
    for text, arguments in differences.items():
        with pytest.raises(ValueError, match=f"The hosts disagree about {text}"):
            rs.load(folder, ROWS, **arguments)
    with pytest.raises(ValueError, match="asks for 'missing'"):
        rs.load(folder, ROWS, transform=lambda p: p[["q", "missing"][host]])
    loaded = rs.load(folder, ROWS, dtype="float16", transform=lambda p: p["q"])
    assert loaded.numpy().tobytes() == weights()["q"].astype(np.float16).tobytes()


@pytest.mark.slow
def test_two_hosts_read_their_own_parts_and_must_agree(folder):
    run_workers(load_together, 2, devices_each=2, arguments=[str(folder)])
