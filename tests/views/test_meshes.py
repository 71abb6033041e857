import re

import numpy as np
import pytest

import reshard as rs
from tests.support import attr, holdings, layouts, mesh_of
from tests.views import reading
from tests.views.reading import parsed, words_in


def shuffled(*shape):
    return rs.ProcessMesh(np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape))


@pytest.mark.parametrize("shape", [(1,), (8,), (64,), (2, 4), (2, 3, 2), (8, 8, 8), (512,)])
def test_each_id_stands_by_its_coordinates(shape):
    mesh = shuffled(*shape)
    picture = parsed(mesh)
    names = [
        (x + float(text.get("x")), y + float(text.get("y")), text.text)
        for text, x, y in reading.placed(picture.find(".//svg"))
        if text.tag == "text" and "=" in text.text
    ]
    cards = reading.tiles(picture, "device")
    assert len(cards) == mesh.size if mesh.size <= 64 else 0 < len(cards) <= 144
    for card in cards:
        above = [name for x, y, name in names if 0 < x - card.x < card.width and y < card.y]
        beside = [name for x, y, name in names if 0 < y - card.y < card.height and x < card.x]
        coordinates = re.findall(r"=(\d+)", " ".join([*beside, above[-1]]))
        assert mesh.mesh[tuple(map(int, coordinates))] == int(card.bold)


def test_print_draws_the_grid():
    assert str(rs.ProcessMesh([[3, 2], [1, 10]], ["dp", "tp"])).splitlines()[1:] == [
        "        tp=0  tp=1",
        "  dp=0  3     2",
        "  dp=1  1     10",
    ]


@pytest.mark.parametrize(
    "layout",
    [*layouts(shuffled(2, 3), 2, ["P(max)"]), attr(shuffled(2, 3), "S0(order=1),S0")],
    ids=str,
)
def test_a_layout_tells_each_process_its_part_and_term(layout):
    cards = {int(card.bold): card for card in reading.tiles(parsed(layout), "device")}
    cut = {placement.dim for placement in layout.placements if placement.is_shard()}
    terms = sorted({term for _, _, term, _ in holdings((6, 6), layout)})
    for process, index, term, _ in holdings((6, 6), layout):
        lines = cards[process].lines
        parts = [f"dim {dim} part {index[dim][0] // len(index[dim])}" for dim in sorted(cut)]
        assert [line for line in lines if " part " in line] == parts
        assert (f"max term {terms.index(term)}" in lines) == layout.is_partial()


@pytest.mark.parametrize(
    ("placements", "meaning"),
    [
        ("S0,R", "holds 4 replicas of the same data"),
        ("S0,P(avg)", "holds 4 terms, to be reduced by avg"),
        ("S0,S0", "cuts each dp part of dim 0 into 4 parts"),
        ("S0(order=1),S0", "cuts dim 0 into 4 parts"),
        ("R,S-1(sizes=(1,2,3,4))", "cuts dim -1 into 4 parts of 1,2,3,4"),
        (
            "R,S0(split=3,sizes=(3,3,2,2))",
            "cuts the 3 sections of dim 0, each into 4 parts of 3,3,2,2",
        ),
        (
            "R,S1(split=3,unit=8)",
            "cuts the 3 sections of dim 1, each into 4 parts, at multiples of 8",
        ),
    ],
)
def test_a_layout_says_what_each_axis_does(placements, meaning):
    layout = attr(mesh_of(2, 4, names=["dp", "tp"]), placements)
    assert words_in(parsed(layout))[-4:] == ["tp", "4", str(layout.placements[1]), meaning]
    assert attr(layout.process_mesh, str(layout)) == layout
