import fnmatch
import itertools
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reshard as rs
from reshard.cli import main
from reshard.layout.patterns import PatternIndex
from reshard.layout.rules import layouts_by_rules
from tests.checkpoint.samples import assert_files_hold, assert_holds, tp, write_foreign_ranks
from tests.support import attr, counting, mesh_of

VALUES = {"step": np.array(7, np.int32), "w": counting(6)}
CUT_ALL = rs.Rules(tp(2), {"*": "S0"})


def words(letters, longest):
    return ["".join(w) for n in range(longest + 1) for w in itertools.product(letters, repeat=n)]


def assert_index_agrees_with_fnmatch(patterns, names):
    index = PatternIndex(patterns)
    for name in names:
        expected = [n for n, pattern in enumerate(patterns) if fnmatch.fnmatchcase(name, pattern)]
        assert index.matches(name) == expected


def test_the_index_finds_what_fnmatch_finds_for_all_short_patterns():
    assert_index_agrees_with_fnmatch(words("a*?[]!", 5), words("ab[]!", 3))


@given(st.lists(st.text("ab.*?[]!", max_size=10), unique=True), st.lists(st.text("ab.]")))
def test_the_index_finds_what_fnmatch_finds_for_long_patterns(patterns, names):
    assert_index_agrees_with_fnmatch(patterns, names + [p.replace("*", "ab") for p in patterns])


@pytest.mark.parametrize(
    "form", ["h.{}.mlp.{}.w", "h.{}.mlp.{}.*", "*.{}.mlp.{}.w", "*h.{}.*p.{}.*", "?.{}.[lm]*.{}.w"]
)
def test_a_tensor_is_not_tried_against_the_rules_of_others(monkeypatch, form):
    places, tried, match = list(itertools.product(range(40), range(100))), [], fnmatch.fnmatchcase
    texts = [f"S{(layer + expert) % 2}" for layer, expert in places]
    patterns = {form.format(*place): text for place, text in zip(places, texts, strict=True)}
    rules = rs.Rules(tp(2), patterns | {"*": "R"})
    tensors = [("h.{}.mlp.{}.w".format(*place), counting(2, 2)) for place in places]
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *pair: tried.append(pair) or match(*pair))
    assert list(map(str, layouts_by_rules(rules, tensors))) == texts
    assert [str(rules.match(name)) for name, _ in tensors] == texts
    assert len(tried) <= 6 * len(tensors)


def test_an_earlier_wildcard_wins_over_an_exact_name():
    rules = rs.Rules(tp(2), {"a.*": "S0", "a.w": "R", "b.w": "R", "*": "S0"})
    assert [str(rules.match(name)) for name in ("a.w", "b.w", "c.w")] == ["S0", "R", "S0"]
    copy = pickle.loads(pickle.dumps(rules))
    assert copy == rules and copy.match("b.w") == rules.match("b.w")


def test_only_rules_that_match_nothing_are_warned_of_at_the_callers_line(tmp_path):
    rules = rs.Rules(tp(2), {"*": "R", "w": "S0", "x": "R", "s*": "R", "y*": "R"})
    rs.save(VALUES, tmp_path)
    for call in (lambda: rs.reshard(VALUES, rules), lambda: rs.load(tmp_path, rules)):
        with pytest.warns(UserWarning, match=r"match no tensor: 'x', 'y\*'\.") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("pattern", ["*", "st?p", "[st]tep"])
@pytest.mark.parametrize(
    ("text", "expected"), [("S0,S-1", "R,R"), ("S1(split=3),P", "R,P"), ("P,R", "P,R")]
)
def test_a_wildcard_does_not_cut_a_scalar(pattern, text, expected):
    tree = rs.reshard({"step": VALUES["step"]}, rs.Rules(mesh_of(2, 2), {pattern: text}))
    assert tree["step"].dist_attr == attr(mesh_of(2, 2), expected)
    assert tree["step"].numpy() == 7


def test_a_rule_that_names_a_scalar_and_cuts_it_is_refused():
    with pytest.raises(ValueError, match=r"Rule 'step' does not fit 'step' of shape \(\)"):
        rs.reshard(VALUES, rs.Rules(tp(2), {"step": "S0", "*": "S0"}))


def test_a_wildcard_replicates_a_scalar_wherever_rules_apply(tmp_path):
    placed = rs.reshard(VALUES, CUT_ALL)
    rs.save(VALUES, tmp_path / "whole")
    write_foreign_ranks(tmp_path / "theirs", VALUES, rs.Rules(tp(2), {"step": "R", "w": "S0"}))
    for tree in (
        placed,
        rs.reshard(rs.reshard(VALUES, attr(tp(3), "R")), CUT_ALL),
        rs.spmd(lambda tree: tree, CUT_ALL)(placed),
        rs.local_map(lambda tree: tree, CUT_ALL)(placed),
        rs.load(tmp_path / "whole", CUT_ALL),
        rs.load(tmp_path / "whole", CUT_ALL, like=jax.eval_shape(lambda: VALUES)),
        rs.load(tmp_path / "theirs", CUT_ALL, source=CUT_ALL),
    ):
        assert {name: str(x.dist_attr) for name, x in tree.items()} == {"step": "R", "w": "S0"}
        assert_holds(tree, VALUES)


def test_convert_gives_every_rank_a_scalar(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rs.save(VALUES, "whole")
    (tmp_path / "r.toml").write_text('"*" = "S0"')
    assert main(["convert", "whole", "ranks", "--rules", "r.toml", "--mesh", "tp=2"]) == 0
    for rank, half in enumerate(np.split(VALUES["w"], 2)):
        assert_files_hold([tmp_path / f"ranks/rank-0000{rank}.safetensors"], VALUES | {"w": half})


def test_scalars_that_differ_between_source_ranks_are_refused(tmp_path):
    for rank in range(2):
        rs.save({"step": rank}, tmp_path / f"rank{rank}.safetensors")
    with pytest.raises(ValueError, match=r"makes 'step' the same in .* but it differs"):
        rs.load(tmp_path, CUT_ALL, source=CUT_ALL)
