"""Saved plans: the same program without a search, and a refusal for anything else."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import reshard as rs
from reshard.partitioner import chooser
from reshard.partitioner.auto import fitting
from tests.support import mesh_of
from tests.transforms.steps import assert_matches, filled, floats, in_parts, training
from tests.transforms.test_recompute import LINE, chosen, mlps

LOSS, ARGS = mlps(3, True, rows=512)
BUDGET = 300_000


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    step = chosen(in_parts(LOSS), ARGS, memory_bytes=BUDGET)
    step.save_plan(path := tmp_path_factory.mktemp("plans") / "plan.json")
    return step, path


def test_a_plan_gives_the_same_program_without_a_search(saved, monkeypatch, tmp_path):
    step, path = saved
    monkeypatch.delattr(fitting.Fitting, "__init__")
    monkeypatch.delattr(chooser.Chooser, "solution")
    (typed := tmp_path / "typed.json").write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    again = chosen(in_parts(LOSS), ARGS, memory_bytes=BUDGET, plan=str(typed))
    assert again.lower().as_text() == step.lower().as_text()
    assert again.in_attrs == step.in_attrs and again.explain().choice == step.explain().choice
    again.save_plan(typed)
    assert typed.read_text() == path.read_text()
    assert argument_in(path, "params.up")["type"] == "float32[3,32,128]"


def argument_in(path, name):
    return next(row for row in json.loads(path.read_text())["arguments"] if row["path"] == name)


def test_arguments_whose_paths_read_the_same_each_keep_their_layout(tmp_path):
    def f(params, x):
        return x @ params["a.b"] @ params["a"]["b"]

    args = {"a.b": floats(8, 6), "a": {"b": floats(6, 4)}}, floats(2, 8)
    given = {"a.b": "S0", "a": {"b": "S1"}}, None
    step = rs.auto_parallel(f, args, LINE, in_attrs=given)
    step.save_plan(path := tmp_path / "plan.json")
    again = rs.auto_parallel(f, args, LINE, plan=path)
    assert again.in_attrs == step.in_attrs
    assert_matches(again(*filled(args)), f(*filled(args)))


def other_loss(params, x):
    return LOSS(params, jnp.sin(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"args": mlps(4, True, rows=512)[1]}, r"params.down is float32\[3,128,32\] in the plan"),
        ({"args": (ARGS[0], floats(511, 32))}, r"argument 1 is float32\[512,32\] in the plan"),
        ({"f": in_parts(other_loss)}, "has 0 of sin, and this function has 1"),
        ({"mesh": mesh_of(4, names=["x"])}, "Its mesh is x=2, and this one is x=4"),
        ({"mesh": rs.ProcessMesh([1, 0], ["x"])}, "Its mesh is x=2, and this one is"),
        ({"mesh": 4}, "this call has 4 devices"),
        ({"memory_bytes": BUDGET // 2}, "and the budget is 146"),
        ({"in_attrs": (None, "S1")}, "in_attrs has S1"),
    ],
)
def test_another_call_is_refused_with_the_difference(saved, changes, message):
    with pytest.raises(ValueError, match=message):
        chosen(**{"f": in_parts(LOSS), "args": ARGS, "plan": saved[1]} | changes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "not JSON"),
        ("reshard plan", "other", "is not a plan"),
        ('"version": 1', '"version": 2', "version 2"),
        ('"version": 1', '"version": "1"', "damaged: its version is '1'"),
        ('"aim"', '"name"', "damaged"),
        ('"kept": [', '"kept": ["x", ', "damaged"),
        ('"retention": "', '"retention": "x', "damaged"),
        ('"aim": ', '"aim": -', "damaged"),
    ],
)
def test_a_damaged_file_is_refused(saved, old, new, message, tmp_path):
    text = saved[1].read_text().replace(old, new, 1).replace(", ]", "]")
    (path := tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        chosen(in_parts(LOSS), ARGS, plan=path)


def test_an_edit_that_would_give_wrong_values_is_not_followed(saved, tmp_path):
    data = json.loads(saved[1].read_text())
    tanh = next(one for one in data["records"][0]["operations"] if one["op"] == "tanh")
    tanh["reads"] = tanh["writes"] = [tanh["reads"][0].split()[0] + " P"]
    (path := tmp_path / "plan.json").write_text(json.dumps(data))
    with pytest.warns(UserWarning, match="planned anew"):
        step = chosen(in_parts(LOSS), ARGS, plan=path, memory_bytes=BUDGET)
    assert step.in_attrs == saved[0].in_attrs and step.explain().peak_bytes <= BUDGET
    assert_matches(step(*filled(ARGS)), jax.jit(in_parts(LOSS))(*filled(ARGS)))


def stored_loss(params, x):
    x = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["layers"])[0]
    return (x * x).mean()


def stored_call(stages, **settings):
    """The files in plans_1/ were saved from these calls, and must never be saved again."""
    args = {"layers": floats(4, 16, 16)}, floats(32, 16)
    f, out = training(stored_loss, lambda g: rs.microbatched(g, 2)), (rs.like(0), None)
    step = rs.auto_parallel(f, args, 4, out_attrs=out, stages=stages, **settings)
    return step, f, filled(args)


# Another version of JAX than the one that saved them has other ops, and only the layouts hold.
@pytest.mark.filterwarnings("error" if jax.__version__ == "0.10.2" else "ignore:.*planned anew")
@pytest.mark.parametrize("stages", [1, 2])
def test_a_plan_of_version_1_is_read(stages):
    path = Path(__file__).parent / "plans_1" / f"stages_{stages}.json"
    step, f, args = stored_call(stages, plan=path)
    assert len(step.stages) == stages
    assert argument_in(path, "params.layers")["layout"] == str(step.in_attrs[0]["layers"])
    assert_matches(step(*rs.reshard(args, step.in_attrs)), jax.jit(f)(*args))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_formatter_that_sorts_the_keys_leaves_the_same_plan(stages, tmp_path):
    step = stored_call(stages)[0]
    step.save_plan(path := tmp_path / "plan.json")
    (tidied := tmp_path / "tidied.json").write_text(
        json.dumps(json.loads(path.read_text()), sort_keys=True)
    )
    again = stored_call(stages, plan=tidied)[0]
    assert again.in_attrs == step.in_attrs
    again.save_plan(tidied)
    assert tidied.read_text() == path.read_text()
