"""`explain` names the user's own line."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.extend.source_info_util import summarize

import reshard as rs
from tests.rules.cases import spec

LIBRARY = """
import jax

def sort(x):
    return jax.numpy.sort(x)

jitted = jax.jit(sort)

def call(f, x):
    return jax.jit(lambda x: f(x))(x)
"""
library = {}
exec(compile(LIBRARY, "/env/site-packages/library.py", "exec"), library)


def functions_named(f):
    moves = rs.spmd(f).explain(spec((8,), "S0"), spec((8,), "S0")).moves
    assert all(move.line.startswith(__file__) for move in moves)
    return [move.line.rpartition(".")[2] for move in moves]


@pytest.mark.parametrize("sort", [library["sort"], library["jitted"], jnp.sort])
def test_the_ops_of_a_library_belong_to_each_line_that_calls_it(sort):
    def first(x):
        return sort(x)

    def second(x):
        return sort(x)

    assert functions_named(lambda x, y: (first(x), second(y))) == ["first)", "second)"]


def test_code_that_a_library_calls_back_keeps_its_lines():
    def mine(x):
        return jnp.sort(x)

    assert functions_named(lambda x, _: library["call"](mine, x)) == ["mine)"]


def test_the_settings_of_jax_are_left_alone():
    eqn = jax.make_jaxpr(library["sort"])(jnp.ones(2)).eqns[0]
    assert "library.py" in summarize(eqn.source_info)


CELLS = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in (
    "import jax.numpy as jnp, reshard as rs",
    "def f(x):\\n    return jnp.sort(x)",
    "x = rs.TensorSpec((8,), 'float32', rs.TensorDistAttr(rs.ProcessMesh([0, 1]), 'S0'))",
    "print(rs.spmd(f).explain(x).moves[0].line)",
):
    shell.run_cell(cell, store_history=True)
"""


@pytest.mark.slow
def test_a_cell_of_a_notebook_goes_by_its_number(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", CELLS], text=True) == "In[2]:2:11 (f)\n"
