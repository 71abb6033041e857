"""A subscriber gets what the transform gives on one device, and pulls each byte of it once.

Both ends run in this process here, and talk over real sockets.
"""

import collections
import random

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import reshard as rs
from examples import llama
from reshard.transfer.remote.landing import Landing
from reshard.transfer.remote.snapshot import Snapshot
from tests import strategies
from tests.support import assert_every_block_matches, attr, counting, mesh_of, random_tensor
from tests.transfer.test_transforms import OTHERS, assert_same_bits, random_case

TRAINER, SERVER = mesh_of(4), mesh_of(3, first=5)


def pulled(sources, targets, transform=None, out=None, options=None):
    with rs.Publisher(sources, transform=transform) as publisher:
        publisher.publish(sources)
        with rs.Subscriber(publisher.address, targets, options=options) as subscriber:
            return subscriber.pull(out=out)


def tightest(make):
    """Return what `make(options)` gives under the least memory limit that it accepts."""
    try:
        return make(rs.Options(max_scratch_bytes=0))
    except ValueError as refusal:
        return make(rs.Options(max_scratch_bytes=refusal.least))


@pytest.fixture
def sent(monkeypatch):
    """The size of each offer of a publisher."""
    sizes, packed = [], Snapshot.packed

    def counted(snapshot, boxes):
        sizes.append((data := packed(snapshot, boxes)).size)
        return data

    monkeypatch.setattr(Snapshot, "packed", counted)
    return sizes


@pytest.mark.parametrize("seed", range(100, 120))
def test_casts_and_rearrangements_are_exact(seed):
    sources, targets, transform, wanted = random_case(seed)
    out = rs.reshard(jax.tree.map(np.ones_like, wanted), targets) if seed % 3 else None

    def publisher_with(options):
        return rs.Publisher(sources, transform=transform, options=options)

    with tightest(publisher_with) if seed % 4 == 1 else publisher_with(None) as publisher:

        def subscriber_with(options):
            return rs.Subscriber(publisher.address, targets, options=options)

        publisher.publish(sources)
        with tightest(subscriber_with) if seed % 2 else subscriber_with(None) as subscriber:
            assert_same_bits(subscriber.pull(out=out), targets, wanted)


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.data(), strategies.shapes, st.sampled_from(strategies.DTYPES))
def test_any_layout_goes_to_any_other(data, shape, dtype):
    source, target = (
        data.draw(strategies.layouts_on(data.draw(strategies.meshes()), shape, dtype, fused=True))
        for _ in range(2)
    )
    tensor, whole = random_tensor(shape, source, dtype)
    result = pulled(tensor, target)
    assert result.dist_attr == target
    assert_every_block_matches(result, whole)


@pytest.mark.parametrize(("name", "layout"), [*zip(OTHERS, ["S1", "P", "S0"] * 2, strict=True)])
def test_any_other_code_gives_the_values_of_one_device(name, layout):
    values = {
        "w": np.random.default_rng(0).normal(size=(10, 6)).astype("f4"),
        "gain": np.float32(3),
        "key": jax.random.key(1),
    }
    sources = values | {"w": rs.DistTensor(values["w"], attr(TRAINER, layout))}
    results = pulled(sources, attr(SERVER, "S0"), OTHERS[name])
    for key, wanted in jax.jit(OTHERS[name])(values).items():
        np.testing.assert_allclose(results[key].numpy(), wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("limit", [None, 4096])
def test_every_bit_of_narrow_types_arrives(limit):
    bits = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    values = {
        "bfloat16": bits.view(jnp.bfloat16),
        "float8": bits.view(jnp.float8_e5m2),
        "int4": (bits % 8).astype(jnp.int4),
    }
    sources, options = rs.reshard(values, attr(TRAINER, "S1")), rs.Options(max_scratch_bytes=limit)
    for name, result in pulled(sources, attr(mesh_of(2), "S0"), options=options).items():
        assert result.numpy().tobytes() == values[name].tobytes()


def test_64_bits_are_refused_by_a_server_that_would_narrow_them():
    with jax.enable_x64(True):
        whole = 2**40 + counting(7, dtype=np.int64)
        publisher = rs.Publisher(tensor := rs.DistTensor(whole, attr(TRAINER, "S0")))
        publisher.publish(tensor)
        with rs.Subscriber(publisher.address, attr(SERVER, "S0")) as subscriber:
            assert_every_block_matches(subscriber.pull(), whole)
    with publisher, pytest.raises(ValueError, match="jax_enable_x64"):
        rs.Subscriber(publisher.address, attr(SERVER, "S0"))


LEFT_TO_THE_SERVER = {
    "widen": lambda x: x.astype("float32"),
    "repeat": lambda x: jnp.repeat(x, 3, axis=0),
    "tile and flip": lambda x: jnp.flip(jnp.tile(x, (2, 1)), 0),
    "pad": lambda x: jnp.pad(x, 2, constant_values=-1),
    "stack": lambda x: jnp.stack([x, x], 1),
    "scale": lambda x: (x.astype("float32") - 1) * 0.5,
    "tie": lambda x: {"embedding": x, "head": x.T, "half": x[:, :4].astype("float8_e5m2")},
}


@pytest.mark.parametrize("name", LEFT_TO_THE_SERVER)
def test_what_only_adds_bytes_is_done_after_sending(name, sent):
    whole, transform = counting(12, 8, dtype=jnp.bfloat16), LEFT_TO_THE_SERVER[name]
    results = pulled(rs.DistTensor(whole, attr(TRAINER, "S1")), attr(SERVER, "S0"), transform)
    wanted = jax.tree.map(np.asarray, transform(jnp.asarray(whole)))
    jax.tree.map(lambda x, result: assert_every_block_matches(result, x), wanted, results)
    assert sum(sent) == whole.nbytes


@pytest.mark.parametrize("limit", [None, 12_000])
def test_a_model_is_sent_narrow_and_once(limit, sent):
    config = llama.TINY
    originals, rules = llama.made_up(config), llama.serving_rules(mesh_of(2, first=4), config)
    params = rs.reshard(originals, llama.training_rules(TRAINER))
    options = rs.Options(max_scratch_bytes=limit)
    served = pulled(params, rules, lambda p: llama.to_serving(p, config), options=options)
    wanted = jax.tree.map(np.asarray, llama.to_serving(originals, config))
    jax.tree.map(lambda x, result: assert_every_block_matches(result, x), wanted, served)
    assert sum(sent) == sum(2 * x.size for x in originals.values())


def test_tied_sources_are_sent_once_for_as_long_as_they_are_tied(sent):
    first, second = (rs.DistTensor(n * counting(8, 6), attr(TRAINER, "S0")) for n in (1, 2))
    targets = {"a": attr(SERVER, "S0"), "b": attr(SERVER, "R")}
    with (
        rs.Publisher({"a": first, "b": first}) as publisher,
        rs.Subscriber(publisher.address, targets) as subscriber,
    ):
        weights = None
        for other, factor in ((first, 1), (second, 2), (first, 1)):
            sent.clear()
            publisher.publish({"a": first, "b": other})
            weights = subscriber.pull(out=weights)
            assert_every_block_matches(weights["a"], counting(8, 6))
            assert_every_block_matches(weights["b"], factor * counting(8, 6))
            assert sum(sent) == factor * first.nbytes


@pytest.mark.parametrize("limit", [None, 1 << 16])
def test_a_limit_bounds_what_lands_at_once_and_out_keeps_its_memory(limit, monkeypatch):
    landed, storage = [], Landing.storage
    monkeypatch.setattr(
        Landing, "storage", lambda self, x: landed.append(self.device_bytes) or storage(self, x)
    )
    whole, target = counting(300, 512, dtype=jnp.bfloat16), attr(SERVER, "S1(split=2)")
    out = rs.DistTensor(np.zeros(whole.shape, "f4"), attr(SERVER, "R")).reshard(target)
    pointers = [shard.data.unsafe_buffer_pointer() for shard in out.storage.addressable_shards]
    source, options = rs.DistTensor(whole, attr(TRAINER, "S0")), rs.Options(max_scratch_bytes=limit)
    assert pulled(source, target, lambda x: x.astype("f4"), out, options) is out
    assert_every_block_matches(out, whole.astype("f4"))
    assert pointers == [s.data.unsafe_buffer_pointer() for s in out.storage.addressable_shards]
    assert max(landed) <= limit if limit else len(landed) == 1


def test_jax_arrays_keys_and_plain_leaves_arrive_as_they_left():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices()[6:])
    sharded, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    pair = collections.namedtuple("Pair", "left right")

    def tree(step):
        rest = pair(jax.random.split(jax.random.key(step), 4), jnp.asarray(0.5))
        return {"w": [step * counting(4, 3), None], "rest": rest, "step": step, "n": {3: ("a",)}}

    targets = rs.Rules(mesh, {"w.*": sharded, "*.left": sharded, "*": whole})
    with (
        rs.Publisher(tree(1)) as publisher,
        rs.Subscriber(publisher.address, targets) as subscriber,
    ):
        got = None
        for step in (1, 2):
            publisher.publish(wanted := tree(step))
            got = subscriber.pull(out=got)
            assert (got["step"], got["n"], got["w"][1]) == (step, {3: ("a",)}, None)
            assert got["w"][0].sharding == sharded
            np.testing.assert_array_equal(got["w"][0], wanted["w"][0])
            keys = (jax.random.key_data(x) for x in (got["rest"]["left"], wanted["rest"].left))
            np.testing.assert_array_equal(*keys)
            assert got["rest"]["right"].weak_type


def test_sources_and_results_may_be_offloaded():
    old, new = (
        jax.NamedSharding(
            jax.sharding.Mesh(np.array(devices), "x"), spec, memory_kind="pinned_host"
        )
        for devices, spec in (
            (jax.devices()[:4], jax.P("x")),
            (jax.devices()[4:6], jax.P(None, "x")),
        )
    )
    result = pulled(jax.device_put(counting(8, 6), old), new, lambda x: 2 * x)
    assert result.sharding == new
    np.testing.assert_array_equal(result, 2 * counting(8, 6))


def test_an_equinox_model_arrives_in_the_class_of_the_targets():
    trained, served = (eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(n)) for n in (0, 1))
    served = rs.reshard(served, attr(SERVER, "S0"))
    model = pulled(rs.reshard(trained, attr(TRAINER, "S0")), served)
    assert isinstance(model, eqx.nn.MLP)
    assert model.activation is served.activation
    assert_every_block_matches(model.layers[1].weight, np.asarray(trained.layers[1].weight))


def test_an_nnx_model_is_updated_in_place_and_stays_tied(sent):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Tied(nnx.Module):
        def __init__(self, seed):
            self.layers = nnx.List([nnx.Linear(4, 6, rngs=nnx.Rngs(seed))])
            self.head = self.layers[0].kernel

    rules = rs.Rules(SERVER, {"*.kernel": "S1", "head": "S1", "*.bias": "R"})
    trained, served = rs.reshard(Tied(0), attr(TRAINER, "S0")), rs.reshard(Tied(1), rules)
    pulled(trained, rules, out=served)
    assert sum(sent) == 4 * (4 * 6 + 6)
    for model in (served, pulled(trained, served)):
        assert model.head is model.layers[0].kernel
        assert_every_block_matches(model.head.get_raw_value(), np.asarray(Tied(0).head[...]))
    with pytest.raises(ValueError, match=r"targets lacks 'head'.* has the unknown 'bias'"):
        pulled(trained, served.layers[0])


def test_specs_serve_to_prepare_a_publisher():
    rng, layout = random.Random(0), attr(TRAINER, "S0")
    values = [counting(rng.randint(1, 9), 3) for _ in range(5)]
    with rs.Publisher([rs.TensorSpec(x.shape, x.dtype, layout) for x in values]) as publisher:
        publisher.publish(rs.reshard(values, layout))
        with rs.Subscriber(publisher.address, attr(SERVER, "R")) as subscriber:
            for result, value in zip(subscriber.pull(), values, strict=True):
                assert_every_block_matches(result, value)
