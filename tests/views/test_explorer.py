import subprocess
import sys

import ipywidgets
import pytest

import reshard as rs
from tests.support import FEWEST_BYTES, attr, mesh_of

MESH = mesh_of(2, 4, names=["dp", "tp"])


def parts(widget, kind):
    inner = (part for child in getattr(widget, "children", ()) for part in parts(child, kind))
    return [widget] if isinstance(widget, kind) else list(inner)


def shown(widget):
    return "".join(part.value for part in parts(widget, ipywidgets.HTML))


def assert_shows(widget, shape, source, target, dtype="float32", options=None):
    plan = rs.plan(shape, dtype, attr(MESH, source), target, options=options)
    assert all(thing._repr_html_() in shown(widget) for thing in (plan, plan.source, plan.target))
    assert "alert" not in shown(widget)


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [((), "R,R", "R,R"), ((0,), "S0,R", "R,S0"), ((5, 6, 7), "S0,R", "R,S2")],
)
def test_it_opens_on_a_move_for_any_rank(shape, source, target):
    assert_shows(rs.explore(shape, MESH), shape, source, target)


def test_a_menu_changes_the_layout_the_text_and_the_plan():
    widget = rs.explore((8, 12), MESH, dtype="int8", options=FEWEST_BYTES)
    menus = parts(widget, ipywidgets.Dropdown)
    assert [menu.description for menu in menus] == ["dp", "tp"] * 2
    menus[1].value, menus[2].value = "P(max)", "S0"
    assert [box.value for box in parts(widget, ipywidgets.Text)] == ["S0,P(max)", "S0,S1"]
    assert_shows(widget, (8, 12), "S0,P(max)", "S0,S1", "int8", FEWEST_BYTES)


def test_typed_text_sets_the_menus_and_survives_the_next_choice():
    widget = rs.explore((8, 12), MESH)
    menus = parts(widget, ipywidgets.Dropdown)
    parts(widget, ipywidgets.Text)[0].value = "p, s1(split=3)"
    assert [menu.value for menu in menus[:2]] == ["P", "S1(split=3)"]
    menus[0].value = "S0"
    assert_shows(widget, (8, 12), "S0,S1(split=3)", "R,S1")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("P,P(max)", "mixes the reduce types max and sum"),
        ("R,P(any)", "float32 cannot be Partial"),
        ("R,S1(split=5)", "needs 5 equal sections"),
        ("R,S2", "out of range"),
        ("S0", "Give one per axis"),
        ('<b>&"', "&lt;b&gt;&amp;&quot;"),
    ],
)
def test_an_impossible_choice_shows_its_reason_until_it_is_mended(text, reason):
    widget = rs.explore((8, 12), MESH)
    box = parts(widget, ipywidgets.Text)[1]
    box.value = text
    assert reason in shown(widget.children[1])
    assert "no plan" in shown(widget)
    assert rs.TensorSpec((8, 12), "float32", attr(MESH, "S0,R"))._repr_html_() in shown(widget)
    box.value = "S1,S0"
    assert_shows(widget, (8, 12), "S0,R", "S1,S0")


@pytest.mark.parametrize("text", ["", "  "])
def test_an_emptied_box_goes_back_to_the_layout_of_the_menus(text):
    widget = rs.explore((8, 12), MESH)
    parts(widget, ipywidgets.Dropdown)[1].value = "P"
    box = parts(widget, ipywidgets.Text)[0]
    box.value = text
    assert box.value == "S0,P"
    assert_shows(widget, (8, 12), "S0,P", "R,S1")


@pytest.mark.parametrize("text", ["nonsense", "S1", "R,R,R"])
@pytest.mark.parametrize(("axis", "placement"), [(0, "S0"), (1, "R")])
def test_picking_what_a_menu_had_before_mends_bad_text(text, axis, placement):
    widget = rs.explore((8, 12), MESH)
    menus, box = parts(widget, ipywidgets.Dropdown)[:2], parts(widget, ipywidgets.Text)[0]
    box.value = text
    assert "no plan" in shown(widget)
    menus[axis].value = placement
    assert (box.value, [menu.value for menu in menus]) == ("S0,R", ["S0", "R"])
    assert_shows(widget, (8, 12), "S0,R", "R,S1")


def test_a_refused_plan_shows_its_reason():
    widget = rs.explore((8, 12), MESH, options=rs.Options(max_scratch_bytes=0))
    assert "within max_scratch_bytes=0" in shown(widget)


def test_bad_arguments_raise_at_once():
    with pytest.raises(TypeError, match="Wrap process ids in ProcessMesh"):
        rs.explore((8,), [0, 1])
    with pytest.raises(TypeError, match="shape must be a sequence"):
        rs.explore(8, MESH)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[notebook\]"'):
        rs.explore((8,), MESH)


@pytest.mark.slow
def test_it_needs_no_devices_and_the_package_does_not_import_the_extra():
    script = """
import sys, jax, numpy as np, reshard as rs
assert "ipywidgets" not in sys.modules
rs.explore((4096, 4096), rs.ProcessMesh(np.arange(512).reshape(8, 64)))
rs.simulate_devices(3)  # This raises once a backend has started.
print(jax.device_count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"
