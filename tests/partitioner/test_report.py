"""An explanation says where in a model things happen, and what they cost."""

import functools
import json
import pickle
from unittest import mock

import attrs
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import reshard as rs
from reshard.ir.markers import RECOMPUTED
from reshard.partitioner.report import accounts, places
from reshard.partitioner.report.explanation import Explanation, SearchSummary
from tests.partitioner.overlap import programs
from tests.partitioner.overlap.programs import MESH, slow_gpus, stack
from tests.rules.cases import LINE, spec
from tests.support import mesh_of
from tests.views.reading import parsed, words_in

LINEN = """
class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(nn.Dense(8, use_bias=False, name="up")(x))

class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        for n in range(3):
            x = nn.remat(LinenBlock)(name=f"block_{n}")(x)
        return x
"""
NNX = """
class NnxBlock(nnx.Module):
    def __init__(self, key):
        self.up = nnx.Linear(1024, 1024, use_bias=False, rngs=nnx.Rngs(key))

    def __call__(self, x):
        return jnp.tanh(self.up(x))

class NnxModel(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(NnxBlock)(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        turn = nnx.remat(lambda x, block: block(x))
        return nnx.scan(turn, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
"""
EQUINOX = """
class EqxBlock(eqx.Module):
    up: eqx.nn.Linear

    def __call__(self, x):
        return jnp.tanh(jax.vmap(self.up)(x))
"""
PLAIN = """
def project(w, x):
    return jnp.tanh(jnp.einsum("bi,io->bo", x, w))

@jax.jit
def forward(w, x):
    return jax.checkpoint(project)(w, x)
"""


def installed(code, **modules):
    """Return what some code defines, as if it were in an installed library."""
    names = {"__name__": __name__, "jax": jax, "jnp": jnp, **modules}
    exec(compile(code, "/env/site-packages/models.py", "exec"), names)
    return names


def explained_gradient(apply, weights, width=8):
    """The weights are fully sharded, and the batch is so large that they are what moves."""
    specs = jax.tree.map(lambda w: spec(w.shape, "S-1"), weights)
    step = rs.spmd(jax.grad(lambda w, x: apply(w, x).sum()))
    return step.explain(specs, spec((1 << 16, width), "S0"))


def scopes_of(entries):
    assert all(entry.line.startswith(__file__) for entry in entries)
    return {entry.scope for entry in entries}


def test_linen_modules_go_by_their_names_and_layers_share_a_row():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)
    model = installed(LINEN, nn=linen)["LinenModel"]()
    weights = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 8)))
    report = explained_gradient(model.apply, weights)
    assert {move.scope for move in report.moves} == {f"LinenModel/block_{n}/up" for n in range(3)}
    assert "LinenModel/block_0" in {value.scope for value in report.live}
    rows = [row for row in str(report).splitlines() if "P -> " in row]
    assert len(rows) == 1 and "LinenModel/block_*/up" in rows[0]


def test_nnx_modules_go_by_their_classes_inside_a_librarys_scan_and_remat():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, weights = nnx.split(nnx.eval_shape(installed(NNX, nnx=nnx)["NnxModel"]))
    report = explained_gradient(lambda w, x: nnx.merge(graph, w)(x), weights, 1024)
    gathers = [move for move in report.moves if move.needed_by == "dot_general"]
    assert scopes_of(gathers) == {"NnxModel/NnxBlock/Linear"}
    assert scopes_of(report.recomputed) == {"NnxModel/NnxBlock/Linear", "NnxModel/NnxBlock"}


def test_equinox_modules_go_by_their_classes_after_a_scope_of_the_users():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    linear, block_of = eqx.nn.Linear, installed(EQUINOX, eqx=eqx)["EqxBlock"]
    block = jax.eval_shape(lambda: block_of(linear(8, 8, False, key=jax.random.key(0))))
    for scope, wrap in [("", lambda f: f), ("encoder: ", jax.named_scope("encoder"))]:
        report = explained_gradient(wrap(lambda block, x: block(x)), block)
        assert scopes_of(report.moves) == {f"{scope}EqxBlock/Linear"}


def test_a_librarys_plain_functions_go_by_the_innermost():
    report = explained_gradient(installed(PLAIN)["forward"], jnp.ones((8, 8)))
    assert scopes_of(report.moves) == {"project"}


def test_named_scopes_hold_through_loops_and_stay_text():
    def f(x, w):
        def turn(x, _):
            with jax.named_scope("<b>"):
                return x @ w, None

        with jax.named_scope("trunk"):
            x = lax.scan(turn, x, length=3)[0]
        with jax.named_scope("head"):
            return rs.local_map(lambda x: lax.psum(x, "x"), "R", in_attrs="S0")(x)

    report = rs.spmd(f).explain(spec((4096, 8), "S0"), spec((8, 8), "S0"))
    assert [(move.scope, move.repeats) for move in report.moves] == [("trunk/<b>", 1)]
    assert scopes_of(report.inner_collectives) == {"head"}
    assert any("trunk/<b>" in words for words in words_in(parsed(report)))


def test_the_users_own_functions_need_no_scope():
    report = rs.spmd(lambda x: jnp.einsum("ij,jk", x, jnp.sort(x, 0))).explain(spec((8, 8), "S0"))
    assert scopes_of(report.moves) == {""}
    assert "scope" not in str(report)


@functools.cache
def scanned(layers, overlaps=True):
    weights = [spec((layers, 18, 18), "S1,S2", MESH)] * 2
    step = rs.spmd(jax.grad(stack, 1), options=slow_gpus() if overlaps else None)
    return step.explain(spec((512, 18), "S0,S0", MESH), weights)


def tensor_parallel():
    _, placed = programs.arguments("tensor", layers=1, scan=False)
    step = rs.spmd(programs.gradient(scan=False, remat=False), options=slow_gpus())
    return step.explain(*placed)


def nested_loops():
    def f(x):
        def turn(x, _):
            summed = rs.local_map(lambda x: x + lax.psum(x, "x"), "S0", in_attrs="S0")(x)
            return lax.cond(x.sum() > 0, jnp.sort, jnp.tanh, summed), None

        return lax.scan(lambda x, _: lax.scan(turn, x, length=3000), x, length=1000)[0]

    return rs.spmd(f).explain(spec((64,), "S0"))


def between_meshes():
    other = rs.TensorDistAttr(mesh_of(2, first=4), "S0")
    return rs.spmd(jnp.add, other).explain(spec((64,), "S0"), spec((64,), "S0", mesh_of(3)))


def seconds_of(timeline, *kinds):
    return sum(s.end - s.start for lane in timeline.lanes for s in lane.spans if s.kind in kinds)


@pytest.mark.parametrize(
    ("explain", "hides"),
    [
        (lambda: scanned(9), True),
        (lambda: scanned(9, overlaps=False), False),
        (lambda: scanned(100_000), True),
        (tensor_parallel, True),
        (nested_loops, False),
        (between_meshes, False),
    ],
    ids=["scan", "cpu", "long scan", "tensor parallel", "nested loops", "between meshes"],
)
def test_the_rows_and_the_timeline_add_up_to_the_totals(explain, hides):
    report = explain()
    rows, timeline = [*report.moves, *report.inner_collectives], report.timeline
    exposed = sum(row.exposed_seconds for row in rows)
    hidden = sum(row.seconds for row in rows) - exposed
    assert all(0 <= row.exposed_seconds <= row.seconds > 0 for row in rows)
    assert exposed == pytest.approx(report.seconds - report.compute_seconds)
    assert (hidden > 0) == hides

    assert seconds_of(timeline, "exposed") == pytest.approx(exposed)
    assert seconds_of(timeline, "hidden") == pytest.approx(hidden)
    assert seconds_of(timeline, "computing", "recomputing") == pytest.approx(report.compute_seconds)
    recomputing = sum(op.seconds for op in report.recomputed)
    assert seconds_of(timeline, "recomputing") == pytest.approx(recomputing)
    for lane in timeline.lanes:
        times = [time for span in lane.spans for time in (span.start, span.end)]
        assert times == sorted(times) and len(times) < 10_000
    assert timeline.curves[0].peak == report.peak_bytes
    assert len(report._repr_html_()) < 100_000


def test_loops_are_drawn_turn_by_turn_unless_they_are_long():
    short, long = (scanned(n).timeline for n in (9, 100_000))
    assert [span.label for span in short.lanes[2].spans] == [*map(str, range(9))] * 2
    assert (short.notes, len(long.notes)) == ([], 1)
    assert long.lanes[2].spans[-1].label.endswith(":100000")


def test_memory_rises_where_a_large_value_is_made():
    def f(x):
        for _ in range(4):
            x = x @ x
        return (jnp.tile(x, (64, 1)) @ x).sum(0) @ x

    timeline = rs.spmd(f, options=slow_gpus()).explain(spec((64, 64), "R")).timeline
    (curve,) = timeline.curves
    longest = max(timeline.lanes[0].spans, key=lambda span: span.end - span.start)
    assert [size for time, size in curve.points if time <= longest.start][-1] == curve.peak
    assert curve.points[1][1] < curve.peak / 16 > curve.points[-1][1]


def test_what_is_recomputed_says_by_whom():
    report = scanned(9)
    matmuls = [op for op in report.recomputed if op.op == "dot_general"]
    assert [(op.by, op.repeats) for op in matmuls] == [("jax.checkpoint", 9)] * 2
    assert "Recomputed: " in str(report)

    def f(x):
        with jax.named_scope("block"), jax.named_scope(RECOMPUTED):
            return lax.scan(lambda x, _: (jnp.sin(x), None), jnp.exp(x), length=3)[0]

    found = rs.spmd(lambda x: f(x) + 1).explain(spec((8,), "S0")).recomputed
    assert {(op.scope, op.by) for op in found} == {("block", "auto_parallel")}
    assert [(op.op, op.repeats) for op in found] == [("exp", 1), ("scan", 1), ("sin", 3)]
    assert not explained_gradient(lambda w, x: jnp.tanh(x @ w), jnp.ones((8, 8))).recomputed


def test_what_is_offloaded_is_listed():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, w):
        with jax.named_scope("mlp"):
            return jnp.tanh(x @ w), None

    report = explained_gradient(lambda w, x: lax.scan(layer, x, w)[0], jnp.ones((3, 8, 8)))
    (value,) = report.offloaded
    assert (value.scope, value.repeats, value.offloaded_bytes) == ("mlp", 3, 3 << 19)
    assert "Offloaded to host memory: 1.5 MiB per device" in str(report)
    assert report.to_dict()["offloaded"][0]["spec"]["layout"] == "S0"


def test_it_is_plain_data_and_can_be_pickled():
    report = attrs.evolve(scanned(9), choice=SearchSummary(MESH, 0.25, 4))
    for one in (report, nested_loops(), Explanation()):
        assert json.loads(json.dumps(one.to_dict())) == one.to_dict()
        assert str(pickle.loads(pickle.dumps(one))) == str(one)
    data, move = report.to_dict(), report.moves[0]
    assert {*data} == {n for n in dir(report) if n[0] != "_"} - {"timeline", "to_dict"}
    assert {*data["moves"][0]} == {n for n in dir(move) if n[0] != "_"} - {"to_dict"}
    assert data["moves"][0]["exposed_seconds"] == move.exposed_seconds
    assert (data["choice"]["mesh"], data["choice"]["microbatches"]) == ({"dp": 2, "tp": 4}, 4)


def test_the_heading_tells_of_microbatches_and_of_the_time_limit():
    def heading(*more):
        return str(Explanation(choice=SearchSummary(LINE, 0, *more))).splitlines()[0]

    assert "microbatch" not in heading() and "time limit" not in heading()
    assert "in 4 microbatches" in heading(4)
    assert "The time limit ended the search." in heading(1, True)


def test_details_are_worked_out_only_when_they_are_shown():
    with (
        mock.patch.object(accounts, "timeline_of", wraps=accounts.timeline_of) as drawn,
        mock.patch.object(accounts, "recomputed_ops", wraps=accounts.recomputed_ops) as listed,
        mock.patch.object(places, "callers_of", wraps=places.callers_of) as located,
    ):
        report = rs.spmd(jnp.sort).explain(spec((8,), "S0"))
        assert (drawn.called, listed.called, located.called) == (False, False, False)
        assert str(report) == str(report)
        assert (drawn.call_count, listed.call_count, located.called) == (1, 1, True)
