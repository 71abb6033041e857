"""In a real browser, pictures fit a notebook's cell, and the page of a plan fits a phone.

The pictures of the shipped notebooks are checked where those run, in tests/test_notebooks.py.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.cli import main
from tests.support import attr, mesh_of
from tests.views.browser import misfits_in_cells, misfits_on_a_phone

pytestmark = [pytest.mark.slow, pytest.mark.notebooks]

GRID = mesh_of(2, 4, names=["dp", "tp"])
WORDY = mesh_of(2, 4, names=["data_parallel_replicas", "tensor_model_parallel"])
CLUSTER = mesh_of(8, 8, 8, names=["dp", "fsdp", "tp"])
PATH = "model.language_model.decoder.layers.{}.self_attention.query_key_value_projection.weight"
COMMANDS = [
    "S0,P R,S1 --shape 8192,8192 --mesh dp=2,tp=4",
    "P R --shape= --mesh dp=17",
    "S0 S1 --shape 50257,4099 --mesh dp=16",
    "S0,R R,S1 --shape 8192,8192 --mesh dp=64,tp=8 --machine h100",
    "S0,S1,P S1,R,S0 --shape 1048576,1048576 --mesh dp=8,fsdp=8,tp=8 --latency 0",
    "S0 S1(split=3) --shape 4096,12288 --mesh dp=16 --to-mesh tp=16@16 --machine h100",
    "P(max),R,S1 R,R,R --shape 4096,4096 --mesh a=8,b=8,c=8@100000",
    "S0,S1,S2 S2,S0,S3 --shape 64,64,64,64 --mesh a=2,b=2,c=4 --max-scratch 1MiB",
    f"S0,P R,S1 --shape 301,64 --mesh {'data_' * 12}=2,{'模型并行' * 8}=4",
]


def tensors():
    rng = np.random.default_rng(0)
    for shape in [(6, 32), (8, 16), (2, 4, 32)]:
        value = rng.normal(0, 0.01, shape).astype(np.float32)
        for layout in ["R,R", "S0,R", "R,S-1", "S0,S-1", "S-1,S-1", "P,S-1(split=2)"]:
            yield rs.DistTensor(value, attr(GRID, layout))
    yield rs.DistTensor(np.full((2, 32), -1.234e-5 - 5.678e7j, np.complex64), attr(GRID, "R,S1"))
    yield rs.DistTensor(np.full(32, -(2**31), np.int32), attr(WORDY, "S0,S0"))
    for mesh, layout in [
        (mesh_of(24), "S1"),
        (mesh_of(4, 8), "P(max),S1(split=3)"),
        (mesh_of(64), "S0"),
        (CLUSTER, "R,S0,S1"),
        (CLUSTER, "P,R,S1"),
        (mesh_of(*[2] * 6, 8, names=[f"a_long_axis_{n}" for n in range(7)]), "R,P,S0,S0,S0,S1,S1"),
    ]:
        yield from (mesh, attr(mesh, layout))
        yield rs.TensorSpec((2**20, 3 * 2**20), "bfloat16", attr(mesh, layout))


def plans():
    tree = {
        name: rs.TensorSpec((4096, 1536 * n), "bfloat16", attr(WORDY, "S0,S1"))
        for n, name in enumerate([PATH.format(0), PATH.format(1) * 3, "W" * 200, "权重" * 40], 1)
    }
    servers = rs.ProcessMesh([14, 9, 12, 8, 11, 10, 13, 15], ["inference_tensor_parallel"])
    target = attr(servers, "S1(split=3,unit=64)")
    yield rs.plan_tree(tree, target)
    yield rs.plan_tree(tree, attr(WORDY, "R,R"))

    def fused(weights):
        return {name: jnp.concatenate([w, 2 * w.T.T], 1) for name, w in weights.items()}

    yield rs.Transfer(tree, target, transform=fused).plan

    def a_function_with_a_rather_long_name(weights):
        return [jnp.cumsum(w @ w.T, 0) for w in weights.values()]

    yield rs.spmd(a_function_with_a_rather_long_name).explain(tree)


def test_wide_tensors_many_devices_and_long_names_fit_a_cell(tmp_path):
    things = enumerate([*tensors(), *plans()])
    outputs = {f"{n} {repr(thing)[:80]}": thing._repr_html_() for n, thing in things}
    assert misfits_in_cells(outputs, tmp_path) == []


def test_the_page_of_a_plan_fits_a_phone(tmp_path):
    pages = [tmp_path / f"{n}.html" for n in range(len(COMMANDS))]
    for command, page in zip(COMMANDS, pages, strict=True):
        assert main(["plan", *command.split(), "--html", str(page)]) == 0
    assert misfits_on_a_phone(pages) == []


def test_each_kind_of_misfit_is_found(tmp_path):
    wide = '<svg width="900" height="20" style="max-width:none"></svg>'
    outputs = {
        "sticks out": '<svg width="20" height="20"><text y="15">far too long</text></svg>',
        "scrolls": f'<div style="overflow-x:auto">{wide}</div>',
        "spills": f'<table style="width:20px"><tr><td>{"W" * 20}</td></tr></table>',
        "is too small to read": '<svg viewBox="0 0 2000 20"><text y="15">owners</text></svg>',
        "parts a number from its unit": '<div style="width:30px">512 KiB</div>',
    }
    found = misfits_in_cells(outputs, tmp_path)
    assert {kind for kind in outputs for line in found if line.count(kind) == 2} == set(outputs)

    page = tmp_path / "no_viewport.html"
    page.write_text("<!doctype html><p>A phone shows this as if its screen were much wider.")
    assert "no_viewport.html: the page is 980 px wide" in misfits_on_a_phone([page])
