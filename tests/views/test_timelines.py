"""Timelines say what they are given, in a size that does not depend on how much that is."""

import re

import pytest

from reshard.drawing import svg
from reshard.drawing.timelines import Curve, Lane, Span, Timeline, timeline_picture, timeline_text
from tests.views.reading import groups, parsed, words_in

KINDS = {"forward": "F", "backward": "B"}


def pipeline(stages, microbatches):
    """All forward passes, and then all backward passes, which take twice as long."""
    turn, lanes, curves = stages + microbatches - 1, [], []
    for stage in range(stages):
        starts = [(stage + n, turn + 2 * (stages - 1 - stage + n)) for n in range(microbatches)]
        spans = [Span(a, a + 1, "forward", str(n)) for n, (a, _) in enumerate(starts)]
        spans += [Span(b, b + 2, "backward", str(n)) for n, (_, b) in enumerate(starts)]
        held = [(a, 1024 * (n + 1)) for n, (a, _) in enumerate(starts)]
        held += [(b + 2, 1024 * (microbatches - 1 - n)) for n, (_, b) in enumerate(starts)]
        lanes.append(Lane(f"stage {stage}", spans))
        curves.append(Curve(f"memory {stage}", held))
    return Timeline("A pipeline", lanes, KINDS, curves, format_time="{:g}".format)


def rows_of(text):
    return re.findall(r"\|(.*)\|", text)


def areas(timeline):
    """Return the share of the first lane that each kind's colour covers."""
    ground, *fills = groups(parsed(timeline), "lane")[0][0].findall("path")

    def area(path):
        return sum(float(w) * float(h) for w, h in re.findall(r"h([\d.]+)v([\d.]+)", path.get("d")))

    kinds = dict(zip(svg.COLOURS, timeline.kinds, strict=False))
    return {kinds[fill.get("fill")]: area(fill) / area(ground) for fill in fills}


def test_a_pipeline_shows_each_microbatch_and_the_memory_of_each_stage():
    timeline = pipeline(3, 2)
    assert rows_of(timeline_text(timeline, width=48)) == [
        "F0F1            B0BBB1BB",
        "  F0F1      B0BBB1BB    ",
        "    F0F1B0BBB1BB        ",
        "559999999999999999995555",
        "005599999999999955550000",
        "000055999999555500000000",
    ]
    picture = parsed(timeline)
    assert [words_in(lane) for lane, _, _ in groups(picture, "lane")] == [["0", "1"] * 2] * 3
    assert [words_in(curve) for curve, _, _ in groups(picture, "curve")] == [["2 KiB"]] * 3
    assert areas(timeline) == pytest.approx({"forward": 2 / 12, "backward": 4 / 12}, abs=0.01)


def test_spans_too_short_to_draw_keep_their_share_and_a_brief_peak_is_kept():
    spans = [
        span
        for n in range(0, 100_000, 10)
        for span in (Span(n, n + 7, "forward", "label"), Span(n + 7, n + 8, "backward"))
    ]
    memory = Curve("memory", [(0, 100), (50_001, 800), (50_001, 100)])
    timeline = Timeline("Many", [Lane("one", spans)], KINDS, [memory])
    lane, top, *_ = rows_of(str(timeline))
    shares = [lane.count(symbol) / len(lane) for symbol in "FB "]
    assert shares == pytest.approx([0.7, 0.1, 0.2], abs=0.02)
    assert (top.strip(), top.index(":")) == (":", len(top) // 2)
    assert areas(timeline) == pytest.approx({"forward": 0.7, "backward": 0.1}, abs=0.04)
    assert len(timeline._repr_html_()) < 10_000


@pytest.mark.parametrize("microbatches", [16, 64, 256])
def test_sixteen_stages_fit_the_width_that_is_asked_for(microbatches):
    timeline = pipeline(16, microbatches)
    assert max(map(len, str(timeline).splitlines())) <= 100
    assert len(timeline._repr_html_()) < 200_000
    for width in (svg.PHONE_WIDTH, svg.CELL_WIDTH):
        assert width - 3 <= timeline_picture(timeline, width).panels[0].width <= width


@pytest.mark.parametrize(("limit", "is_shown"), [(512, True), (2048, True), (4096, False)])
def test_a_limit_is_shown_if_memory_comes_near_it(limit, is_shown):
    lanes, curves = [Lane("one", [Span(0, 1, "forward")])], [Curve("memory", [(0, 1024)])]
    timeline = Timeline("Near", lanes, KINDS, curves, limit)
    assert ("limit" in str(timeline), "limit" in timeline._repr_html_()) == (is_shown, is_shown)


def test_words_stay_text():
    name = "</svg><b>&"
    lanes, curves = [Lane(name, [Span(0, 1, name, name)])], [Curve(name, [(0, 1)])]
    timeline = Timeline(name, lanes, {name: "#"}, curves, notes=[name])
    assert words_in(parsed(timeline)).count(name) == str(timeline).count(name) == 6


def test_a_timeline_in_which_nothing_happens_is_blank():
    timeline = Timeline("Idle", [Lane("one", [Span(0, 0, "forward")])], KINDS, [Curve("none", [])])
    assert {row.strip() for row in rows_of(str(timeline))} == {""}
    assert areas(timeline) == {}
