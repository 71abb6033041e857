import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import reshard as rs
from reshard.cli import main
from tests.support import FEWEST_BYTES, attr, mesh_of
from tests.views.reading import parsed, words_in

NAME = '<b>&"'
TAGS = {"div", "svg", "g", "path", "text", "table", "thead", "tbody", "tr", "th", "td"}
IMAGES = Path(__file__).parents[2] / "docs" / "images"


def everything(shape, mesh, source, target, name="w"):
    spec = rs.TensorSpec(shape, "bfloat16", attr(mesh, source))
    plan = rs.plan(shape, spec.dtype, spec.dist_attr, target, options=FEWEST_BYTES)
    tree = {f"{name}{n}": spec for n in range(100)}
    return (
        mesh,
        spec.dist_attr,
        spec,
        plan,
        rs.plan_tree(tree, attr(mesh, target), options=FEWEST_BYTES),
    )


def test_names_stay_text_and_pictures_are_static():
    mesh = mesh_of(2, 2, names=[NAME, "</svg><script>"])
    things = everything((4, 4), mesh, "S0,S0", "R,S1", NAME)
    for thing in (*things, rs.DistTensor(np.ones(4), attr(mesh, "S0,P"))):
        picture = parsed(thing)
        assert any(NAME in words for words in words_in(picture))
        assert {element.tag for element in picture.iter()} <= TAGS
        names = {name for element in picture.iter() for name in element.attrib}
        assert not any(name.startswith(("on", "href", "src", "id")) for name in names)


@pytest.mark.parametrize(
    ("shape", "mesh", "source", "target"),
    [
        ((2**20, 2**20), (8, 8, 8), "S0,S1,P", "S1,R,S0"),
        ((50257, 4095), (16, 32), "S0,S1", "R,P"),
        ((4096, 12288), (512,), "S0", "S1(split=3)"),
        ((768, 768), (8, 4, 2, 8), "S0(split=3),P(max),R,S1", "R,R,R,S1"),
        ((64,) * 4, (4, 4, 4, 8), "S0,S1,S2,S3", "R,R,R,R"),
        ((2**16, 2**16), (32768,), "S0", "R"),
    ],
)
def test_many_devices_and_huge_tensors_give_a_short_summary(shape, mesh, source, target):
    for thing in everything(shape, mesh_of(*mesh), source, target):
        assert len(thing._repr_html_().encode()) < 200_000
        assert str(thing).isascii()
        assert len(str(thing)) < 6000


def test_the_command_writes_the_plan_as_a_page(tmp_path, capsys):
    page, mesh = tmp_path / "plan.html", mesh_of(2, 4, names=[NAME, "tp"])
    arguments = ["plan", "S0,P", "R,S1", "--shape", "64,64", "--mesh", f"{NAME}=2,tp=4"]
    assert main([*arguments, "--html", str(page), "--json"]) == 0
    plan = rs.plan((64, 64), "float32", attr(mesh, "S0,P"), "R,S1")
    assert json.loads(capsys.readouterr().out) == plan.to_dict()
    assert plan._repr_html_() in page.read_text("utf-8")
    assert "<b>" not in page.read_text("utf-8")

    assert main([*arguments, "--html", str(tmp_path / "missing" / "plan.html")]) == 1
    assert "No such file or directory" in capsys.readouterr().err


def test_the_readmes_picture_is_what_the_product_draws():
    drawn = runpy.run_path(str(IMAGES / "plan.py"))["SVG"]
    assert ElementTree.fromstring(drawn).tag == "{http://www.w3.org/2000/svg}svg"
    assert (IMAGES / "plan.svg").read_text("utf-8") == drawn, "Run python docs/images/plan.py"


def test_the_manuals_command_writes_the_plan_that_the_manual_shows(tmp_path, monkeypatch):
    (command,) = re.findall(
        r"^reshard (.*--html.*)", (IMAGES.parent / "pictures.md").read_text(), re.M
    )
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 0
    shown = runpy.run_path(str(IMAGES / "plan.py"))["plan"]
    assert shown._repr_html_() in Path("plan.html").read_text("utf-8")
