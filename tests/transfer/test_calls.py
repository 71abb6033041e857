"""Calling a transfer: memory that is filled, kept apart and freed, and what is refused."""

import functools
import gc
import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.runtime import runner
from tests.cluster import run_workers
from tests.shardings import EXPLICIT, assert_lies_as, named
from tests.support import assert_every_block_matches, attr, before_each_send, counting, mesh_of

TRAINER, SERVER, WHOLE = mesh_of(4), mesh_of(3, first=5), counting(12, 24)
ONE_BY_ONE = rs.Options(combine_count=0)


def params(step=0):
    return rs.reshard({name: WHOLE + n + step for n, name in enumerate("abc")}, attr(TRAINER, "S0"))


def addresses(tree):
    storages = (getattr(x, "storage", x) for x in tree.values())
    return [s.data.unsafe_buffer_pointer() for x in storages for s in x.addressable_shards]


def assert_step(tree, step, names="abc"):
    for name in names:
        np.testing.assert_array_equal(
            np.array(tree[name].copy() if isinstance(tree[name], jax.Array) else tree[name]),
            WHOLE + "abc".index(name) + step,
        )


@pytest.mark.parametrize("limit", [None, 3200])
@pytest.mark.parametrize(
    "target",
    [
        lambda: attr(SERVER, "S1(split=2)"),
        lambda: attr(TRAINER, "S0"),
        lambda: named(None, "tp", ids=[6, 5], kind=EXPLICIT),
    ],
)
def test_out_is_filled_where_it_is_and_shares_nothing_with_the_sources(target, limit):
    push = rs.Transfer(params(), target(), options=rs.Options(max_scratch_bytes=limit))
    served = push(first := params())
    before, later = addresses(served), [params(1), params(2)]
    assert not set(before) & set(addresses(first))
    served = push(later[0], out=served)
    with jax.transfer_guard("disallow"):
        again = push(later[1], out=served)
    assert addresses(again) == before
    assert_step(again, 2)
    if isinstance(served["a"], rs.DistTensor):
        assert again["a"] is served["a"]


def test_the_storage_of_a_fused_layout_may_be_kept_as_a_plain_array():
    push = rs.Transfer(params(), attr(SERVER, "S1(split=2)"))
    plain = {name: tensor.storage for name, tensor in push(params()).items()}
    before = addresses(plain)
    plain = push(params(1), out=plain)
    assert addresses(plain) == before
    np.testing.assert_array_equal(
        plain["a"], (WHOLE + 1).reshape(12, 2, 3, 4).swapaxes(1, 2).reshape(12, 24)
    )


def test_arrays_keys_and_offloaded_data_go_in_and_out():
    offloaded, columns = (
        named("tp", memory_kind="pinned_host"),
        named(None, "tp", ids=[6, 7], kind=EXPLICIT),
    )
    sources = {
        "w": jax.device_put(WHOLE, offloaded),
        "host": WHOLE,
        "key": jax.random.key(3),
        "name": "tiny",
    }
    targets = {"w": columns, "host": offloaded, "key": named(ids=[6, 7]), "name": None}
    shapes = sources | {"w": jax.ShapeDtypeStruct(WHOLE.shape, WHOLE.dtype, sharding=offloaded)}
    push = rs.Transfer(shapes, targets)
    served = push(sources, out=push(sources))
    assert_lies_as(served["w"], WHOLE, columns)
    assert_lies_as(served["host"], WHOLE, offloaded)
    assert served["name"] == "tiny" and served["key"].sharding == targets["key"]
    np.testing.assert_array_equal(jax.random.key_data(served["key"]), [0, 3])


def test_donation_frees_each_source_after_its_last_read():
    sources = params()
    push = rs.Transfer(
        sources,
        attr(SERVER, "R"),
        transform=lambda t: [t["a"][0], t["b"], t["a"][7]],
        options=ONE_BY_ONE,
    )
    for got, wanted in zip(
        push(sources, donate=True), [WHOLE[0], WHOLE + 1, WHOLE[7]], strict=True
    ):
        assert_every_block_matches(got, wanted)
    assert all(x.is_deleted() for x in jax.tree.leaves(sources))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, o: (s | {"d": s["a"]}, o), "sources has the unknown 'd'"),
        (lambda s, o: (s, {"a": o["a"], "c": o["c"]}), "out lacks 'b'"),
        (lambda s, o: (s | {"c": s["c"].reshard("S1")}, o), "Leaf 'c'.*as S1.*prepared for.*as S0"),
        (lambda s, o: (s | {"c": s["c"].astype("int32")}, o), r"Leaf 'c'.*int32\[12, 24\]"),
        (lambda s, o: (s, o | {"c": o["c"][:6]}), r"Leaf 'c'.*In out it is float32\[6, 24\]"),
        (lambda s, o: (s, o | {"c": o["a"]}), "Leaf 'c' of out shares its memory with 'a'"),
        (lambda s, o: (s, o | {"c": s["b"]}), "shares its memory with the source 'b'"),
    ],
)
def test_a_tree_that_does_not_match_is_refused_before_out_is_touched(change, message):
    push = rs.Transfer(params(), attr(TRAINER, "S0"))
    served = push(params())
    sources, out = change(params(1), served)
    with pytest.raises(ValueError, match=message):
        push(sources, out=out, donate=True)
    assert_step(served, 0)
    assert not any(x.is_deleted() for x in jax.tree.leaves(sources))


def test_refusals_speak_of_a_lone_tensor_without_a_name():
    source, target, tight = params()["a"], attr(TRAINER, "S1"), rs.Options(max_scratch_bytes=1)
    with pytest.raises(ValueError, match="Cannot move the tensor within"):
        rs.reshard(source, target, options=tight)
    with pytest.raises(ValueError, match="Cannot move the tensor within"):
        rs.Transfer(source, target, options=tight)
    with pytest.raises(ValueError, match=r"^out shares its memory with the source\. "):
        rs.Transfer(source, source.dist_attr)(source, out=source)
    with pytest.raises(TypeError, match="returns its result as a DistTensor"):
        rs.Transfer(source, target, transform=lambda _: source)
    with pytest.raises(TypeError, match="no target for the result"):
        rs.Transfer(source, None, transform=lambda x: x.T)
    with pytest.raises(ValueError, match=r"No rule matches the tensor\. It has no name"):
        rs.reshard(source, rs.Rules(TRAINER, {"a": "R"}))
    with pytest.raises(ValueError, match=r"Rule '\*' does not fit the tensor of shape"):
        rs.reshard(source, rs.Rules(TRAINER, {"*": "S5"}))
    with pytest.raises(ValueError, match="The source is 3, but the transform was traced with 2"):
        rs.Transfer(2, target, transform=lambda scale: jnp.ones((4, 4)) * scale)(3)


@pytest.mark.parametrize("target", [lambda: attr(SERVER, "S1"), lambda: named("tp", ids=[5, 6])])
@pytest.mark.parametrize("limit", [None, 1 << 20])
def test_after_a_failure_out_cannot_be_read_until_it_is_repaired(target, limit, monkeypatch):
    def interrupt(number, _):
        if number == 1:
            raise KeyboardInterrupt

    options = rs.Options(combine_count=0, max_scratch_bytes=limit)
    push = rs.Transfer(params(), target(), options=options)
    served, new = push(params()), params(1)
    before_each_send(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt) as failure:
        push(new, out=served)
    for tree, name in itertools.product([served, failure.value.tree], "abc"):
        with pytest.raises(RuntimeError, match=r"failed part-way|deleted"):
            assert_step(tree, 0, name)
    assert_step(push(new, out=failure.value.tree), 1)
    if isinstance(served["a"], rs.DistTensor):
        assert_step(served, 1)


def interrupted(call, line):
    """Return the interrupt that `call` gets before the package's line of this number, if any."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("transfer.py", "runner.py", "tree_move.py")):
            return None
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)
    return None


@pytest.mark.parametrize("is_push", [True, False])
def test_no_interrupt_loses_a_donated_weight(is_push):
    target = attr(SERVER, "S1")
    move = functools.partial(rs.reshard, targets=target, options=ONE_BY_ONE)
    move = rs.Transfer(params(), target, options=ONE_BY_ONE) if is_push else move
    move(params())
    for line in itertools.count():
        sources = {name: tensor.to_jax() for name, tensor in params().items()}
        if not (error := interrupted(functools.partial(move, sources, donate=True), line)):
            break
        for name, source in sources.items():
            assert_step(error.tree if source.is_deleted() else sources, 0, name)
    assert line > 50


def test_code_that_cannot_be_a_transform_is_refused():
    sources, target = params(), attr(SERVER, "R")
    with pytest.raises(ValueError, match="side effect"):
        rs.Transfer(sources, target, transform=lambda t: jax.debug.print("{}", t["a"]) or t)
    with pytest.raises(TypeError, match="'w' as a DistTensor, which it closes over"):
        rs.Transfer(sources, target, transform=lambda t: {"w": sources["a"]})
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(rs.Transfer(sources, target))(sources)


@pytest.mark.parametrize("is_on", [False, True])
def test_preparing_leaves_the_garbage_collector_as_it_was_even_if_it_fails(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        with pytest.raises(KeyError):
            rs.Transfer(params(), attr(SERVER, "R"), transform=lambda tree: tree["d"])
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


def test_a_transform_need_not_read_its_sources_or_return_anything():
    target = attr(SERVER, "S0")
    for sources in (params(), {}):
        push = rs.Transfer(sources, target, transform=lambda _: [jnp.arange(6), WHOLE])
        for result, whole in zip(push(sources), [np.arange(6, dtype="int32"), WHOLE], strict=True):
            assert_every_block_matches(result, whole)
        assert rs.Transfer(sources, target, transform=lambda _: {})(sources) == {}


def push_between_hosts():
    def serving(tree):
        return [jnp.concatenate([a, b]).T.astype("bfloat16") for a, b in zip(*tree, strict=True)]

    trainer, server, stack = mesh_of(2), mesh_of(2, first=2), counting(2, 64, 32) % 251
    for layout, limit in (("S0", None), ("S1", 7000)):
        sources = rs.reshard([stack, -stack], attr(trainer, layout))
        push = rs.Transfer(
            sources,
            attr(server, "S1"),
            transform=serving,
            options=rs.Options(max_scratch_bytes=limit),
        )
        served = push(sources, out=push(sources), donate=True)
        for tensor, wanted in zip(served, serving([stack, -stack]), strict=True):
            np.testing.assert_array_equal(tensor.numpy(), np.asarray(wanted))
    sources, factor = rs.reshard(stack, attr(trainer, "S0")), 2.0 + jax.process_index()
    with pytest.raises(ValueError, match="The hosts disagree about operation 0"):
        rs.Transfer(sources, attr(server, "S1"), transform=lambda x: x * factor)(sources)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 4])
def test_weights_are_pushed_between_hosts(processes):
    run_workers(push_between_hosts, processes, 4 // processes)


def stream_to_a_late_host():
    def serving(x):
        return jnp.concatenate([x, -x]).T.astype("bfloat16")

    whole, options = counting(64, 32) % 251, rs.Options(max_scratch_bytes=7000)
    source = rs.reshard(whole, attr(mesh_of(2), "S0"))
    push = rs.Transfer(source, attr(mesh_of(2, first=2), "S1"), transform=serving, options=options)
    served, have_left, regrouped = push(source), [], runner.regrouped

    def watched(chunk, *rest):
        have_left.append(chunk.is_ready())
        return regrouped(chunk, *rest)

    if jax.process_index() == 0:
        runner.regrouped = watched
    else:
        time.sleep(0.5)
    served = push(source, out=served)
    runner.regrouped = regrouped
    np.testing.assert_array_equal(served.numpy(), np.asarray(serving(whole)))
    assert jax.process_index() == 1 or (len(have_left) > 1 and all(have_left)), have_left


@pytest.mark.slow
def test_a_host_that_only_sends_a_stream_waits_for_each_chunk_to_leave():
    run_workers(stream_to_a_late_host, 2, devices_each=2)


def test_a_number_that_the_transform_has_seen_may_not_change():
    sources, target = params() | {"scale": 2}, attr(SERVER, "R")
    assert rs.Transfer(sources, target)(sources | {"scale": 3})["scale"] == 3
    push = rs.Transfer(sources, target, transform=lambda t: t["a"] * t["scale"])
    assert_every_block_matches(push(sources), WHOLE * 2)
    with pytest.raises(ValueError, match=r"Leaf 'scale' is 3.*traced with 2"):
        push(sources | {"scale": 3})


def test_a_transform_may_speak_of_the_mesh_that_is_set():
    rows = named("tp", kind=EXPLICIT)
    with jax.set_mesh(rows.mesh):
        source = jax.device_put(WHOLE, rows)
        flat = rs.Transfer(
            source,
            named(ids=[5]),
            transform=lambda x: jnp.reshape(x, -1, out_sharding=jax.P("tp")) * 2,
        )
        assert_lies_as(flat(source), WHOLE.ravel() * 2, named(ids=[5]))
