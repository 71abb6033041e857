import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.support import attr, holdings, layouts, mesh_of, random_tensor
from tests.views import reading
from tests.views.reading import parsed, words_in

GRID = rs.ProcessMesh([[5, 0, 7, 2], [1, 6, 3, 4]], ["dp", "tp"])
CUBE = mesh_of(2, 2, 2)
SPECIAL = [
    ((), attr(GRID, "P(max),R")),
    ((10,), attr(GRID, "S0,S0")),
    ((10,), attr(GRID, "S0(order=1),S0")),
    ((2, 24), attr(GRID, "R,S-1(split=3)")),
    ((24, 2), attr(GRID, "S0,S0(split=3)")),
    ((20, 3), attr(GRID, "P(avg),S0(sections=(12,4,4),unit=2)")),
    ((14, 2), attr(GRID, "S1,S0(sizes=(2,0,7,5))")),
    ((18, 3), attr(GRID, "S1(unit=2),S0(split=2,unit=4)")),
    ((2, 21), attr(GRID, "S0,S1(split=3,sizes=(2,0,4,1))")),
    ((3, 4, 5), attr(CUBE, "S0,S1,S2")),
    ((2, 3, 1, 5), attr(CUBE, "S3,P,S1")),
    ((4, 2, 3), attr(CUBE, "S0(split=2),R,P(min)")),
    ((3, 3), attr(mesh_of(1, 8), "P,R")),
    ((2, 2), attr(mesh_of(8), "P")),
]
CASES = [
    *SPECIAL,
    *(((5, 3), layout) for layout in layouts(GRID, 2, ["P"])),
    *(((3, 4, 5), layout) for layout in layouts(CUBE, 3, ["P"])[::4]),
]


def cards_of(picture):
    return {int(tile.bold): tile for tile in reading.tiles(picture, "device")}


@pytest.mark.parametrize(("shape", "layout"), CASES, ids=str)
def test_blocks_cover_the_tensor_once_and_name_their_owners(shape, layout):
    picture = parsed(rs.TensorSpec(shape, "float32", layout))
    assert (reading.assert_blocks_are_true(picture, shape, layout) == 1).all()


@pytest.mark.parametrize(("shape", "layout"), CASES, ids=str)
def test_each_device_shows_its_ranges_and_marks(shape, layout):
    spec = rs.TensorSpec(shape, "float32", layout)
    cards, firsts = cards_of(parsed(spec)), {}
    rows = dict(re.findall(r"^  (\d+) +(\[.*\]|nothing)", str(spec), re.MULTILINE))
    assert set(cards) == set(map(int, rows)) == set(layout.process_mesh.process_ids)
    for process, index, term, _ in holdings(shape, layout):
        card, lengths = cards[process], tuple(map(len, index))
        text = " ".join(card.lines)
        assert ("empty" in card.marks) == (rows[str(process)] == "nothing") == (0 in lengths)
        if 0 in lengths:
            continue
        for written in (text.partition("]")[0] if shape else "", rows[str(process)]):
            assert list(map(list, reading.indices_of(written, shape))) == list(map(list, index))
        assert ("short" in card.marks) == (lengths != spec.block_shape)
        assert ("partial" in card.marks) == (" term " in text) == layout.is_partial()
        first = firsts.setdefault((term, *map(tuple, index)), process)
        assert re.findall(r"copy of (\d+)", text) == [str(first)] * (first != process)


@pytest.mark.parametrize(("shape", "layout"), SPECIAL, ids=str)
def test_a_small_tensor_shows_its_value_and_each_devices_own_numbers(shape, layout):
    tensor, whole = random_tensor(shape, layout)
    picture = parsed(tensor)
    assert (reading.assert_blocks_are_true(picture, shape, layout) == 1).all()
    for tile, box in reading.blocks_in(picture, shape):
        assert tile.numbers == whole[tuple(slice(*span) for span in box)].ravel().tolist()
    for process, card in cards_of(picture).items():
        assert card.numbers == np.asarray(tensor.local(process)).ravel().tolist()


def assert_rows_keep_their_ends(numbers, block):
    """Each row is whole, or has its first few numbers, two dots and its last."""
    rows = np.array(numbers, object).reshape(len(block), -1).tolist()
    for row, wanted in zip(rows, block.tolist(), strict=True):
        assert row in (wanted, [*wanted[: len(row) - 2], "..", wanted[-1]])
        assert row[0] == wanted[0]


@pytest.mark.parametrize("placements", ["R,R", "S0,R", "R,S1", "S0,S1", "S1,S1", "R,S1(split=2)"])
@pytest.mark.parametrize("shape", [(6, 32), (8, 16)], ids=str)
def test_a_wide_tensor_keeps_every_block_and_owner_and_true_numbers(shape, placements):
    whole = -1e6 - np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    tensor = rs.DistTensor(whole, attr(GRID, placements))
    picture = parsed(tensor)
    assert (reading.assert_blocks_are_true(picture, shape, tensor.dist_attr) == 1).all()
    for tile, box in reading.blocks_in(picture, shape):
        assert_rows_keep_their_ends(tile.numbers, whole[tuple(slice(*span) for span in box)])
        assert (".." in tile.numbers) == ("S1" not in placements)
    for process in GRID.process_ids:
        numbers = cards_of(picture)[process].numbers
        assert_rows_keep_their_ends(numbers, np.asarray(tensor.local(process)))
    assert max(map(len, str(tensor).splitlines())) <= 100


def test_the_width_of_the_numbers_decides_and_not_their_count():
    digits = rs.DistTensor(np.ones((6, 32), np.float32), attr(GRID, "S0,R"))
    assert [tile.numbers for tile in reading.tiles(parsed(digits), "block")] == [[1] * 96] * 2


@pytest.mark.parametrize(
    ("placements", "borders"),
    [
        ("R,S0(split=3)", [8, 16]),
        ("R,S0(sections=(16,4,4))", [16, 20]),
        ("S0,S0(split=2)", [6, 18]),
        ("S0(split=2),S0(split=3)", [4, 10, 12, 14, 20]),
        ("R,S0(split=3,sizes=(5,3))", [8, 16]),
        ("R,S0(split=2,unit=5)", [12]),
        ("R,S0", []),
    ],
)
def test_fused_sections_have_a_border_where_they_meet(placements, borders):
    spec = rs.TensorSpec((24,), "float32", attr(mesh_of(2, 2), placements))
    ticks, _, blocks = str(spec).split("across\n")[1].splitlines()[:3]
    assert [int(ticks[m.start() :].split()[0]) for m in re.finditer("#", blocks)] == borders
    ((sheet, _, _),) = reading.groups(parsed(spec), "sheet")
    assert len(sheet.findall("path[@stroke-width]")) == len(borders)


def test_print_draws_the_blocks():
    tensor = rs.DistTensor(np.arange(6).reshape(3, 2), attr(mesh_of(2, 2), "S0,R"))
    assert str(tensor).split("\n\n")[1].splitlines() == [
        "  dim 0 down, dim 1 across",
        "    0        2",
        "  0 +--------+",
        "    | on 0=1 |",
        "    |  0 1   |",
        "    |  2 3   |",
        "  2 +--------+",
        "    | on 2=3 |",
        "    |  4 5   |",
        "  3 +--------+",
    ]


@pytest.mark.parametrize(
    ("value", "line"),
    [
        (np.array([True, False]), "T F"),
        (np.array([-128, 7], np.int8), "-128    7"),
        (np.array([0.5, np.nan, -np.inf], jnp.bfloat16), "0.5  nan -inf"),
        (np.array([123456, 1e-9], np.float32), "123456  1e-09"),
        (np.array([1 + 2j], np.complex64), "1+2j"),
        (np.array([-8, 7], jnp.int4), "-8  7"),
    ],
)
def test_every_kind_of_number_is_written(value, line):
    assert line in str(rs.DistTensor(value, attr(mesh_of(2), "R")))


def test_a_large_tensor_fetches_no_data(monkeypatch):
    tensor = rs.DistTensor(np.ones((64, 64)), attr(GRID, "S0,P"))
    spec = rs.TensorSpec(tensor.shape, tensor.dtype, tensor.dist_attr)
    monkeypatch.setattr(rs.DistTensor, "numpy", None)
    monkeypatch.setattr(type(jax.tree.leaves(tensor)[0]), "addressable_shards", None)
    assert (str(tensor), tensor._repr_html_()) == (str(spec), spec._repr_html_())


def test_one_of_several_hosts_can_print_without_the_others(monkeypatch):
    tensor = rs.DistTensor(np.ones(4), attr(GRID, "S0,P"))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert str(tensor) == str(rs.TensorSpec((4,), "float32", tensor.dist_attr))


def test_a_tensor_without_readable_data_is_drawn_by_its_layout():
    tensor = rs.DistTensor(np.ones((4, 4)), attr(GRID, "S0,S1"))
    texts = [str(jax.eval_shape(lambda t: t, tensor)), str(jax.tree.map(jnp.sum, tensor))]
    jax.jit(lambda t: texts.append(str(t)))(tensor)
    jax.tree.leaves(tensor)[0].delete()
    assert {*texts, str(tensor)} == {str(rs.TensorSpec((4, 4), "float32", tensor.dist_attr))}


def test_a_leaf_that_is_no_array_has_no_picture():
    odd = jax.tree.map(lambda _: "label", rs.DistTensor(np.ones(4), attr(GRID, "S0,R")))
    assert (str(odd), odd._repr_html_()) == (repr(odd), None)


def test_a_tensor_without_elements_is_empty_everywhere():
    picture = parsed(rs.DistTensor(np.ones((0, 4)), attr(GRID, "S1,R")))
    assert "no elements" in words_in(picture)
    assert [card.marks for card in cards_of(picture).values()] == [{"empty"}] * 8


@pytest.mark.parametrize(
    ("shape", "mesh", "placements"),
    [
        ((1000, 96), (8, 8, 8), "S0,S0,S1"),
        ((64, 64), (8, 8, 8), "P,R,S1"),
        ((700,), (512,), "S0"),
        ((16, 16, 16), (8, 8, 8), "S0,S1,S2"),
        ((2,) * 9, (2,) * 9, "S0,S1,S2,S3,S4,S5,S6,S7,S8"),
    ],
)
def test_a_summary_of_512_devices_is_true_as_far_as_it_goes(shape, mesh, placements):
    layout = attr(mesh_of(*mesh), placements)
    spec = rs.TensorSpec(shape, "float32", layout)
    covered = reading.assert_blocks_are_true(parsed(spec), shape, layout)
    assert (covered.min(), covered.max(), covered.flat[0]) == (0, 1, 1)
    assert ".." in words_in(parsed(spec))
