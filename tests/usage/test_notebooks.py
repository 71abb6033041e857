from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.views.browser import misfits_in_cells

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_each_cell_has_a_reason_before_it_and_no_stored_output(path):
    cells = nbformat.read(path, as_version=4).cells
    code = [n for n, cell in enumerate(cells) if cell.cell_type == "code"]
    assert code
    assert all(n and cells[n - 1].cell_type == "markdown" and not cells[n].outputs for n in code)


def pictures_of(notebook):
    """Yield the HTML of every output and of every widget, each with a name for where it is."""
    for n, cell in enumerate(notebook.cells):
        for m, output in enumerate(cell.get("outputs", ())):
            if drawn := output.get("data", {}).get("text/html"):
                yield f"cell {n}, output {m}", drawn
    for widgets in notebook.metadata.get("widgets", {}).values():
        for name, widget in widgets["state"].items():
            if widget["model_name"] == "HTMLModel":
                yield f"widget {name}", widget["state"]["value"]


@pytest.mark.slow
@pytest.mark.notebooks
@each_notebook
def test_it_runs_from_the_top_and_draws_pictures_that_fit(path, tmp_path, monkeypatch):
    monkeypatch.setenv("RESHARD_TINY", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    # A picture that fails to draw does not fail its cell; it only leaves an error as output.
    assert [output for output in outputs if output.output_type == "error"] == []
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert misfits_in_cells(dict(pictures_of(notebook)), tmp_path) == []
