"""What crosses, what is compiled, and how much memory it takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.support import (
    FEWEST_BYTES,
    assert_every_block_matches,
    attr,
    compiled_computations,
    counting,
    mesh_of,
)

TRAINER, SERVER = mesh_of(4), mesh_of(4, first=4)
EXACT = {"xla_allow_excess_precision": False}


def spec(shape, layout, dtype="float32", mesh=TRAINER):
    return rs.TensorSpec(shape, dtype, attr(mesh, layout))


def received(sources, layout, transform):
    return rs.Transfer(
        sources, attr(SERVER, layout), transform=transform, options=FEWEST_BYTES
    ).plan.received_bytes


def test_a_cast_runs_on_the_side_where_the_value_is_narrow():
    for old, new in (("float32", "bfloat16"), ("bfloat16", "float32")):
        assert (
            received(spec((64, 32), "S0", old), "S1", lambda x, new=new: x.astype(new))
            == 64 * 8 * 2
        )


def with_repeated_heads(q, kv):
    return jnp.concatenate([q, jnp.repeat(kv.reshape(2, 8, 32), 2, 0).reshape(32, 32)])


@pytest.mark.parametrize("source", ["S0", "S1"])
@pytest.mark.parametrize(
    ("shapes", "transform", "target"),
    [
        ([(64, 32)], jnp.transpose, "S0"),
        ([(64, 32)], lambda x: x[:48], "S0"),
        ([(8, 32, 16)], lambda x: x[5], "S1"),
        ([(32, 16)] * 4, lambda *xs: jnp.stack(xs), "S0"),
        ([(32, 16)] * 2, lambda *xs: jnp.concatenate(xs), "S0(split=2)"),
        ([(32, 16)] * 2, lambda *xs: jnp.concatenate(xs), "S0"),
        ([(64, 32), (16, 32)], with_repeated_heads, "S0(sections=(64,32),unit=8)"),
    ],
)
def test_rearranging_costs_no_communication_of_its_own(shapes, transform, target, source):
    values = [counting(*shape) for shape in shapes]
    sources, wanted = rs.reshard(values, attr(TRAINER, source)), np.asarray(transform(*values))
    push = rs.Transfer(
        sources, attr(SERVER, target), transform=lambda xs: transform(*xs), options=FEWEST_BYTES
    )
    assert push.plan.received_bytes == wanted.nbytes // 4
    assert all(
        p.target.process_mesh.process_ids == SERVER.process_ids for p in push.plan.tensors.values()
    )
    assert_every_block_matches(push(sources), wanted)


def test_a_tied_head_travels_once_even_if_it_is_transposed():
    def tie(tree):
        tree = jax.tree.map(lambda x: x.astype("bfloat16"), tree)
        return {"embed": tree["embed"], "head": tree["head"].T}

    table, targets = counting(16, 8), {"embed": attr(SERVER, "S0"), "head": attr(SERVER, "S1")}
    tied = dict.fromkeys(targets, rs.DistTensor(table, attr(TRAINER, "S1")))
    push = rs.Transfer(tied, targets, transform=tie, options=FEWEST_BYTES)
    assert push.plan.received_bytes == 4 * 8 * 2
    assert_every_block_matches(push(tied)["head"], table.T.astype("bfloat16"))
    untied = tied | {"head": -tied["head"]}
    assert_every_block_matches(push(untied)["head"], -table.T.astype("bfloat16"))


@pytest.fixture
def compiled(monkeypatch):
    return compiled_computations(monkeypatch)


def unstacked(tree):
    fused = jnp.concatenate([tree["a"], tree["b"]], 2).astype("bfloat16")
    return [layer.T for layer in fused]


def test_equal_layers_are_compiled_once(compiled):
    counts = []
    for layers in (2, 12):
        sources = rs.reshard({k: counting(layers, 8, 4) % 99 for k in "ab"}, attr(TRAINER, "S1"))
        push = rs.Transfer(
            sources, attr(SERVER, "S0"), transform=unstacked, options=rs.Options(combine_count=1)
        )
        served = push(sources, out=push(sources))
        assert_every_block_matches(
            served[-1],
            np.asarray(
                unstacked(jax.tree.map(np.asarray, {k: x.numpy() for k, x in sources.items()}))[-1]
            ),
        )
        counts.append(len(compiled))
        compiled.clear()
    assert 0 < counts[0] == counts[1] <= 5


@pytest.mark.parametrize(
    ("shape", "source", "transform", "target"),
    [
        ((1024, 512), "S0", lambda x: x.astype("bfloat16"), "S1"),
        ((1024, 512), "S0", lambda x: x.astype("bfloat16").astype("float32").T, "S1"),
        (
            (2048, 512),
            "S1",
            lambda x: jnp.round(x * 99 / jnp.abs(x).max(1, keepdims=True)).astype("int8"),
            "S0",
        ),
        ((1021, 509), "S0", lambda x: x[:1000].astype("bfloat16"), "S0"),
        (
            (3, 1024, 256),
            "S1",
            lambda x: jnp.concatenate([x[1], x[2]]).astype("bfloat16"),
            "S0(split=2)",
        ),
        (
            (3, 1024, 256),
            "S2",
            lambda x: jnp.concatenate([x[1], x[2]], 1).astype("float16").T,
            "S1",
        ),
    ],
)
def test_a_limit_below_one_block_holds_for_transform_and_move(
    shape, source, transform, target, compiled
):
    value, limit = counting(*shape) % 251, 96 << 10
    tensor = rs.DistTensor(value, attr(TRAINER, source))
    push = rs.Transfer(
        tensor,
        attr(SERVER, target),
        transform=transform,
        options=rs.Options(max_scratch_bytes=limit),
    )
    served = push(tensor)
    assert served.nbytes // 4 > 2 * limit >= 2 * push.plan.scratch_bytes
    assert_every_block_matches(
        push(tensor, out=served), np.asarray(jax.jit(transform, compiler_options=EXACT)(value))
    )
    temporaries = [program.memory_analysis().temp_size_in_bytes for program in compiled.values()]
    assert max(temporaries) <= push.plan.scratch_bytes


def test_a_limit_that_cannot_be_kept_names_the_result_and_the_least():
    with pytest.raises(ValueError, match=r"Cannot move 'w'.*The least that would do"):
        rs.Transfer(
            {"w": spec((512, 512), "S0")},
            attr(SERVER, "S0"),
            transform=lambda t: {"w": jnp.sort(t["w"]) + t["w"].T},
            options=rs.Options(max_scratch_bytes=4096),
        )


def test_a_large_model_is_planned_without_devices_and_prints_briefly():
    trainer, server = mesh_of(16, 8), mesh_of(16, first=128)
    target, options = attr(server, "S0(split=2)"), rs.Options(machine=rs.Machine.named("h100"))
    plan, deeper = (
        rs.Transfer(
            {k: spec((layers, 8192, 4096), "S1,S2", mesh=trainer) for k in "ab"},
            target,
            transform=unstacked,
            options=options,
        ).plan
        for layers in (40, 400)
    )
    assert list(plan.tensors) == [*map(str, range(40))]
    assert plan.cross_host_bytes == 40 * 8192 * 8192 * 2
    assert len(str(deeper).splitlines()) < 15 and deeper.scratch_bytes == plan.scratch_bytes


def gram(x):
    return jnp.tanh(x @ x.T) @ x


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: lax.fori_loop(0, 2, lambda _, x: gram(x), x),
        lambda x: lax.while_loop(lambda x: gram(x)[0, 0] < 9, lambda x: x + 1, x),
        lambda x: lax.cond(x[0, 0] > 0, jax.jit(lambda x: lax.map(gram, x[None])[0]), jnp.sin, x),
        lambda x: lax.custom_linear_solve(lambda x: x, x, lambda _, x: gram(x)),
        lambda x: x + jax.random.normal(jax.random.key(0), (512, 512))[:, :8],
        lambda x: sum(gram(x.astype("bfloat16") * n) for n in range(2, 6)),
    ],
    ids=["fori_loop", "while_loop", "cond", "linear_solve", "normal", "branches"],
)
def test_a_limit_covers_all_that_a_transform_runs(transform, compiled):
    x = rs.DistTensor(np.ones((512, 8), "float32"), attr(mesh_of(1), "R"))

    def push(limit):
        options = rs.Options(max_scratch_bytes=limit)
        return rs.Transfer(x, attr(mesh_of(1, first=1), "R"), transform=transform, options=options)

    with pytest.raises(ValueError, match="least that would do") as error:
        push(1 << 19)
    push(error.value.least)(x)
    temporaries = [program.memory_analysis().temp_size_in_bytes for program in compiled.values()]
    assert max(temporaries) <= error.value.least


@pytest.mark.parametrize("layouts", [("S1", "S0"), ("S0", "S1"), ("R", "S0", "S1")])
@pytest.mark.parametrize("limit", [1, 1 << 21])
def test_the_least_limit_does_for_all_values_that_are_sent(layouts, limit):
    sources = [spec((1024, 1024), layout, mesh=mesh_of(2)) for layout in layouts]

    def push(limit):
        target, options = attr(mesh_of(3, first=4), "S1"), rs.Options(max_scratch_bytes=limit)
        return rs.Transfer(sources, target, transform=jnp.concatenate, options=options)

    with pytest.raises(ValueError, match="least that would do") as error:
        push(limit)
    assert push(error.value.least).plan.scratch_bytes <= error.value.least
