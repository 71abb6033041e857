import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import reshard as rs
from reshard.layout.text import parse_mesh, parse_placements, parse_shape
from tests import strategies
from tests.support import attr, mesh_of


@pytest.mark.parametrize(
    "text",
    [
        "S0,P(max)",
        " s0 ,\tp ( MAX )\r\n",
        "[Shard(0), Partial('max')]",
        "S0,P(max),",
        "S0\N{FULLWIDTH COMMA}\N{NO-BREAK SPACE}P(max)",
    ],
)
def test_text_reads_the_same_however_it_is_typed(text):
    assert parse_placements(text) == (rs.Shard(0), rs.Partial("max"))


def test_every_setting_has_a_spelling():
    assert parse_placements("S1(sections=(4,2,2), unit=2), S-1(sizes=1,2), S0(split=3)") == (
        rs.Shard(1, sections=(4, 2, 2), unit=2),
        rs.Shard(-1, sizes=(1, 2)),
        rs.Shard(0, split_factor=3),
    )


@given(st.data(), strategies.meshes(), strategies.shapes, st.booleans())
def test_a_printed_layout_parses_back(data, mesh, shape, fused):
    layout = data.draw(strategies.layouts_on(mesh, shape, fused=fused))
    assert attr(mesh, str(layout)) == layout
    assert attr(mesh, repr(layout.to_placement())) == layout


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("S0,X", "S0, >>> X"),
        ("S,R", "S >>> ,R"),
        ("S0 R", "S0  >>> R"),
        ("P(mean)", r"P\( >>> mean"),
        ("S0(splat=3)", r"S0\( >>> splat"),
        ("S0(split=3", "split=3 >>> "),
        ("", "column 1"),
    ],
)
def test_bad_text_points_at_the_place(text, place):
    with pytest.raises(ValueError, match=place):
        parse_placements(text)


WORDS = [*"SRP01-,()[]=@x' ", "split", "sizes", "sections", "order", "max", "9" * 30, "\u0663"]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=12).map("".join))
@example("S0(sizes=")
@example("P('")
def test_any_text_is_read_or_refused_clearly(text):
    for parse in (parse_placements, parse_mesh, parse_shape):
        try:
            assert parse(text) is not None
        except ValueError as error:
            assert str(error).endswith(".")


def test_meshes_and_shapes_have_text():
    assert parse_mesh(" dp = 2, tp=3 @2") == mesh_of(2, 3, first=2, names=["dp", "tp"])
    assert parse_mesh("2x4") == mesh_of(2, 4)
    assert [parse_shape(text) for text in ("8, 4", "(8,)", "8x4", "")] == [(8, 4), (8,), (8, 4), ()]
    with pytest.raises(ValueError, match="past the limit"):
        parse_mesh("a=99999999,b=99999999")
