"""The public surface is pinned: public_api.txt may gain lines and keywords, but lose none."""

import inspect
import re
from pathlib import Path

import attrs
import numpy as np

import reshard as rs
from tests.support import attr, mesh_of


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, thing, is_built=True):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if callable(thing) else "")
        return
    has_arguments = is_built and inspect.isfunction(thing.__init__) and thing is not rs.ReduceType
    yield name + (signature(thing) if has_arguments else "")
    own = [vars(base) for base in thing.__mro__ if base.__module__.startswith("reshard")]
    own += [attrs.fields_dict(thing)] if attrs.has(thing) else []
    for member in sorted({m for members in own for m in members if not m.startswith("_")}):
        yield from describe(f"{name}.{member}", getattr(thing, member, None))


def surface():
    for module in (rs, rs.functions):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    tensor = rs.DistTensor(np.ones(2), attr(mesh_of(2), "S0"))
    tree, step = rs.plan_tree([tensor], ["R"]), rs.spmd(lambda x: x, "R")
    report = step.explain(tensor)
    with rs.functions.register_reshard_function(rs.functions.RToSReshardFunction()) as handle:
        results = {
            "plan()": tree.tensors["0"],
            "plan().steps[]": tree.steps[0],
            "plan_tree()": tree,
            "plan_tree().buckets[]": tree.buckets[0],
            "register_reshard_function()": handle,
            "spmd().explain()": report,
            "spmd().explain().moves[]": report.moves[0],
            "spmd().explain().live[]": report.live[0],
        }
    for name, result in results.items():
        yield from describe(name, type(result), is_built=False)


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_api_page_names_everything_public():
    """A name counts where it is the subject of a code span: `rs.load`, or `rs.plan(shape)`."""
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page, flags=re.DOTALL))
    named = {span.partition("(")[0] for span in spans}
    wanted = [f"rs.{name}" for name in rs.__all__] + rs.functions.__all__
    assert [name for name in wanted if name not in named] == []
