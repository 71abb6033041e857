import collections
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.drawing.text import wrapped
from reshard.utils.units import format_bytes
from tests.support import FEWEST_BYTES, attr, holdings, layouts, mesh_of
from tests.views import reading
from tests.views.reading import parsed, words_in

GRID = rs.ProcessMesh([[5, 0, 7, 2], [1, 6, 3, 4]], ["dp", "tp"])
H100 = rs.Options(machine=rs.Machine.named("h100"))
MOVES = [
    *list(itertools.product(layouts(GRID, 2, ["P"]), repeat=2))[::7],
    (attr(GRID, "S0,R"), attr(mesh_of(3, first=6), "S1")),
    (attr(GRID, "P,S1(split=2)"), attr(mesh_of(2, 2, first=8), "S0,R")),
]


def matrices(picture):
    """Return the bytes by (sender, receiver) of each matrix, read by its row and column labels."""
    found = []
    for frame in picture.iter():
        if (cells := frame.find("g/g[@class='traffic']")) is not None:
            holder = next(g for g in frame if cells in list(g))
            _, left, top = next(reading.placed(holder))
            heading, *labels = frame.findall("text")
            scale = 1024 ** "BKMG".index(heading.text[len("to (in ")])
            columns = {float(t.get("x")) - left: t.text for t in labels if t.get("y") == "23"}
            rows = {float(t.get("y")) - top: t.text for t in labels if t.get("y") != "23"}
            found.append(
                {
                    (int(rows[float(t.get("y"))]), int(columns[float(t.get("x"))])): float(t.text)
                    * scale
                    for t in cells.findall("text")
                }
            )
    return found


@pytest.mark.parametrize(("source", "target"), MOVES, ids=str)
def test_a_plan_draws_each_layout_and_what_each_step_sends(source, target):
    plan = rs.plan((8, 8), "int8", source, target, options=FEWEST_BYTES)
    picture = parsed(plan)
    stops = [source, *(step.target for step in plan.steps)]
    for (sheet, _, _), layout in zip(reading.groups(picture, "sheet"), stops, strict=True):
        assert (reading.assert_blocks_are_true(sheet, (8, 8), layout) == 1).all()
    sending = [step for step in plan.steps if step.received_bytes]
    for sent, step in zip(matrices(picture), sending, strict=True):
        inbox = collections.Counter()
        for (_, receiver), size in sent.items():
            inbox[receiver] += size
        assert max(inbox.values()) == step.received_bytes
    words = " ".join(words_in(picture))
    assert f"received {format_bytes(plan.received_bytes)}" in words
    assert f"lower bound {format_bytes(plan.lower_bound_bytes)}" in words
    assert f"peak memory {format_bytes(plan.peak_bytes)}" in words


@pytest.mark.parametrize(
    ("target", "limit"),
    [
        (attr(GRID, "S1,S0"), None),
        (attr(GRID, "R,S1"), None),
        (attr(mesh_of(4, first=6), "S0"), None),
        (attr(mesh_of(4, first=6), "S0"), 3072),
    ],
    ids=str,
)
def test_each_pair_sends_what_one_holds_and_the_other_lacks(target, limit):
    source, shape = attr(GRID, "S0,S1"), (128, 128)
    options = rs.Options(topology=rs.Topology(latency=0), max_scratch_bytes=limit)
    plan = rs.plan(shape, "int8", source, target, options=options)
    assert (plan.chunks > 1) == bool(limit)
    shared = {
        (sender, receiver): math.prod(
            len(np.intersect1d(*pair)) for pair in zip(has, needs, strict=True)
        )
        for sender, has, _, _ in holdings(shape, source)
        for receiver, needs, _, _ in holdings(shape, target)
        if sender != receiver
    }
    assert matrices(parsed(plan)) == [{pair: size for pair, size in shared.items() if size}]


@pytest.mark.parametrize("algorithm", ["circulant", "pipelined"])
def test_a_scheduled_all_reduce_shows_the_messages_of_its_program(algorithm):
    options = rs.Options(all_reduce=algorithm, chunk_bytes=48)
    tensor = rs.DistTensor(np.ones(36, np.float32), attr(mesh_of(6), "P"))
    program = jax.jit(lambda t: t.reshard("R", options=options)).lower(tensor).as_text()
    sent = collections.Counter()
    for pairs, shape in re.findall(r"pairs = dense<(.*?)>.*\(tensor<([\dx]+)x\w+>\)", program):
        for pair in re.findall(r"(\d+), (\d+)", pairs):
            sent[tuple(map(int, pair))] += 4 * math.prod(map(int, shape.split("x")))
    plan = rs.plan((36,), "float32", tensor.dist_attr, "R", options=options)
    assert matrices(parsed(plan)) == [sent]


def test_at_scale_a_square_stands_for_a_run_of_processes():
    plan = rs.plan((512, 512), "int8", attr(mesh_of(8, 64), "S0,S1"), "S0,R", options=FEWEST_BYTES)
    picture = parsed(plan)
    ((cells, _, _),) = reading.groups(picture, "traffic")
    corners = re.findall(r"M(\S+) (\S+?)h", cells[0].get("d"))
    assert {(float(y) // 6, float(x) // 6) for x, y in corners} == {
        (row, column) for row, column in np.ndindex(32, 32) if row // 4 == column // 4
    }
    assert {"a row or column is 16 processes", "largest square: 128 KiB"} <= set(words_in(picture))


def test_print_tells_who_sends_to_whom():
    total = rs.plan((6,), "int8", attr(mesh_of(2, 3), "S0,P"), "S0,S0", options=FEWEST_BYTES)
    assert "step 1: in {0,1,2} {3,4,5}, each sends 1 B to each of the other 2" in str(total)
    swap = rs.plan((4, 4), "int8", attr(mesh_of(2, 2), "S0,S1"), "S1,S0", options=FEWEST_BYTES)
    assert re.findall(r"\d -> \d: .*", str(swap)) == ["1 -> 2: 4 B", "2 -> 1: 4 B"]


def test_a_users_function_is_drawn_without_made_up_traffic():
    class Cheap(rs.functions.SToRReshardFunction):
        def cost(self, spec, dist_attr, options):
            return rs.functions.Cost(rounds=1, received_bytes=1)

    with rs.functions.register_reshard_function(Cheap()):
        plan = rs.plan((8,), "int8", attr(mesh_of(4), "S0"), "R")
    assert not matrices(parsed(plan))
    for text in (" ".join(words_in(parsed(plan))), str(plan)):
        assert "Cheap" in text
        assert "does not say who sends to whom" in text


def test_a_tree_lists_its_costliest_tensors_and_counts_the_rest():
    sharded = attr(mesh_of(2), "S0")
    tree = {f"w{n}": rs.TensorSpec((2 * n,), "int8", sharded) for n in range(1, 14)}
    tree |= {"x": tree["w13"], "still": rs.TensorSpec((9,), "int8", attr(mesh_of(2), "R"))}
    plan = rs.plan_tree(tree, attr(mesh_of(2), "R"))
    *rows, rest = map(words_in, parsed(plan).find("table/tbody"))
    assert [(row[0], row[-1]) for row in rows] == [
        ("w13 (+1 alike)", "13 B"),
        *((f"w{n}", f"{n} B") for n in range(12, 3, -1)),
    ]
    assert rest == ["3 other tensors, 6 B in all; 1 tensor with nothing to send"]
    assert "lower bound 104 B" in words_in(parsed(plan))
    assert "w13 (+1 alike)" in str(plan)


def test_narrow_columns_lose_some_indices_before_any_block_is_left_out():
    target = attr(mesh_of(4, first=4), "S1(split=3)")
    plan = rs.plan((768, 2304), "float32", attr(mesh_of(8), "S0"), target)
    sheet, _, _ = reading.groups(parsed(plan), "sheet")[-1]
    blocks = reading.tiles(sheet, "block")
    assert [block.bold for block in blocks] == ["4", "5", "6", "7"] * 3
    ((ticks, left, _),) = reading.groups(sheet, "columns")
    edges = [*(block.x for block in blocks), blocks[-1].x + blocks[-1].width]
    assert {0, 768, 1536, 2304} <= {int(tick.text) for tick in ticks}
    assert all(abs(left + float(t.get("x")) - edges[int(t.text) // 192]) <= 5 for t in ticks)


@pytest.mark.parametrize(
    ("shape", "layout", "side", "borders"),
    [
        ((1024, 768), "R,S1(split=3)", "columns", {256, 512}),
        ((1024, 768), "P(max),S1(split=2)", "columns", {384}),
        ((4096, 6144), "R,S1(sections=(4096,1024,1024))", "columns", {4096, 5120}),
        ((96, 8), "R,S0(split=4)", "rows", {24, 48, 72}),
        ((960, 8), "R,S0(split=20)", "rows", {48, 96, 912}),
    ],
)
def test_fused_sections_still_show_when_blocks_are_left_out(shape, layout, side, borders):
    source = attr(GRID, layout)
    sheet, _, _ = reading.groups(parsed(rs.plan(shape, "float32", source, "R,R")), "sheet")[0]
    ((ticks, _, _),) = reading.groups(sheet, side)
    assert ".." in words_in(sheet)
    assert borders <= {int(tick.text) for tick in ticks}
    assert sum(path.get("stroke-width") == "3" for path in sheet.iter("path")) >= len(borders)
    owners = {block.bold for block in reading.tiles(sheet, "block")}
    assert {frozenset(re.findall(r"\d", label)) for label in owners} == {
        frozenset("51"),
        frozenset("24"),
    }


def test_a_plan_names_its_machine():
    spec, target = rs.TensorSpec((8, 8), "int8", attr(GRID, "S0,S1")), attr(GRID, "R,R")
    slow = rs.Options(machine=rs.Machine.named("h100", topology=rs.Topology(bandwidth=1e9)))
    notes = {
        H100: "h100: 450 GB/s and 20 us a round inside a host of 8 devices; 50 GB/s and 30 us",
        slow: "h100, with changes: 1 GB/s and 20 us",
        FEWEST_BYTES: "cpu, with changes: 1.6 GB/s and 0 s a round. At that latency, the fewest",
    }
    for options, note in notes.items():
        tree = rs.plan_tree([spec, spec], target, options=options)
        for plan in (tree, *tree.tensors.values()):
            assert " ".join(words_in(parsed(plan))).count(f"Planned for the machine {note}") == 1


def both_forms(plan):
    """Return the words of the picture and those of the text, each on one line."""
    return " ".join(words_in(parsed(plan))), " ".join(str(plan).split())


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("size", [16, 17, 512])
def test_a_scalar_all_reduce_tells_what_each_receives_and_has_no_empty_matrix(size, dtype):
    plan = rs.plan((), dtype, attr(mesh_of(size), "P"), "R")
    assert not reading.groups(parsed(plan), "traffic")
    for words in both_forms(plan):
        assert f"each receives {plan.received_bytes} B in all from the other {size - 1}" in words
        assert " 0 B" not in words


@pytest.mark.parametrize("backend", ["cpu", "h100"])
@pytest.mark.parametrize("shape", [(), (3,), (40,)], ids=str)
def test_no_pair_is_said_to_send_nothing_between_hosts(shape, backend):
    machine = rs.Machine(topology=rs.Topology(devices_per_host=8))
    options = H100 if backend == "h100" else rs.Options(machine=machine)
    for words in both_forms(rs.plan(shape, "int8", attr(mesh_of(32), "P"), "R", options=options)):
        assert re.search(r"(sends|receives) \d+ B|\d+ B in each of \d+ pairs", words)
        assert " 0 B" not in words


def test_the_picture_and_the_text_give_both_the_likely_scratch_and_the_most():
    plan = rs.plan((1024, 768), "float32", attr(GRID, "S0,P"), "R,S1")
    data = plan.source.block_bytes + plan.target.block_bytes
    sizes = data, plan.peak_bytes - data, plan.scratch_bytes
    assert 0 < sizes[1] < sizes[2]
    wanted = "{} data + {} likely scratch (at most {} scratch)".format(*map(format_bytes, sizes))
    assert all(wanted in words for words in both_forms(plan))


def test_the_peak_of_a_tree_says_that_it_counts_the_most_scratch():
    plan = rs.plan_tree([rs.TensorSpec((64, 64), "int8", attr(GRID, "S0,P"))], attr(GRID, "R,S1"))
    wanted = f"data + at most {format_bytes(plan.scratch_bytes)} scratch"
    assert all(wanted in words for words in both_forms(plan))


def test_a_step_between_meshes_names_no_axis_that_the_user_does_not_have():
    spec, target = rs.TensorSpec((8, 8), "int8", attr(GRID, "S0,S1")), mesh_of(3, first=7)
    alone = rs.plan(spec.shape, spec.dtype, spec.dist_attr, attr(target, "S0"))
    report = rs.spmd(lambda x: x, attr(target, "S0")).explain(spec)
    for thing in (alone, rs.plan_tree([spec], attr(target, "S0")), report):
        for words in both_forms(thing):
            assert re.search(r"ppermute[ (]between meshes", words)
            assert "union" not in words


@pytest.mark.parametrize("names", [["union", "tp"], ["tp_host", "tp"]])
def test_a_users_axes_keep_their_names_even_if_the_planner_uses_those_too(names):
    spec = rs.TensorSpec((8, 8), "int8", attr(mesh_of(2, 4, names=names), "S0,R"))
    tree = rs.plan_tree({"w": spec, "w#2": spec}, attr(spec.process_mesh, "R,R"))
    for plan in (tree, tree.tensors["w"]):
        assert all(re.search(f"all_gather (on )?{names[0]} ", words) for words in both_forms(plan))
    assert all(words.startswith("2 tensors") for words in both_forms(tree))


def test_an_axis_that_is_split_by_hosts_is_named_after_the_users():
    source, target = attr(mesh_of(16), "S0"), attr(mesh_of(16, first=16, names=["tp"]), "S1")
    plan = rs.plan((4096, 4096), "float32", source, target, options=H100)
    for words in both_forms(plan):
        assert "S1,S0 on tp.outer=2,tp.inner=8" in words
        assert re.search("all_to_all (on )?tp.inner", words)
        assert "tp_host" not in words


def test_a_transfer_shows_the_users_names_for_results_and_axes():
    def fused(weights):
        q, kv = weights
        return {"qkv": jnp.concatenate([q, jnp.repeat(kv.reshape(2, 8, 32), 2, 0).reshape(32, 32)])}

    sources = [rs.TensorSpec((rows, 32), "float32", attr(mesh_of(4), "S0")) for rows in (64, 16)]
    target = attr(mesh_of(4, first=4, names=["tp"]), "S0(sections=(64,32),unit=8)")
    plan = rs.Transfer(sources, target, transform=fused).plan
    assert list(plan.tensors) == ["qkv", "qkv#2"]
    for words in both_forms(plan):
        assert words.startswith("1 tensor,")
        assert "qkv (move 2)" in words
        assert "tp.outer=2,tp.inner=2" in words
        assert not re.search("#|tp_host|union", words)


@pytest.mark.parametrize("width", range(9, 40))
def test_wrapping_keeps_a_number_with_its_unit(width):
    sentence = "in {0,1,2,3}, each sends 1.125 MiB or 96 B in 12 us to each of the other 3"
    lines = wrapped(sentence, width)
    assert "".join(lines).replace(" ", "") == sentence.replace(" ", "")
    assert max(map(len, lines)) <= width
    assert all(any(part in line for line in lines) for part in ("1.125 MiB", "96 B", "12 us"))
