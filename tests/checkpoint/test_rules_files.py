import random

import numpy as np
import pytest

import reshard as rs
from tests.checkpoint.samples import RULES_FOLDER, tp
from tests.support import mesh_of

GRID = mesh_of(2, 4, names=["dp", "tp"])
TEXT = """# Größen
"*.qkv" = { tp = "S1(split=3)" }
"z" = { tp = "S0", dp = "S1" }
"a" = "S0, P(max)"
b = ["R", "S-1"]
"*" = "R"
"""
MEANT = {"*.qkv": "R,S1(split=3)", "z": "S1,S0", "a": "S0,P(max)", "b": "R,S-1", "*": "R,R"}


def read(tmp_path, data, mesh=GRID):
    (tmp_path / "rules.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return rs.Rules.from_toml(tmp_path / "rules.toml", mesh)


@pytest.mark.parametrize(
    "text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), "[rules]\n" + TEXT, TEXT.rstrip()]
)
def test_rules_keep_their_order_however_the_file_was_saved(tmp_path, text):
    assert read(tmp_path, text) == rs.Rules(GRID, MEANT)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('a = "R"\n*.w = "R"', "line 2"),
        ('a = "R"\n\na = "R"', "line 3"),
        ('a = "S0"', "Rule 'a' in .*2 mesh axes"),
        ('a = "R,X"', "Rule 'a' in .*column 3"),
        ("a = 3", "Rule 'a' in .*not a placement"),
        ('a = { pt = "S0" }', "Rule 'a' in .*no axis 'pt'"),
        ('a = { tp = "S0,R" }', "Rule 'a' in .*one placement"),
        ('wte.weight = "R"', "Rule 'wte' in .*in quotes"),
        ("# nothing yet", "has no rules"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        pytest.param("a = " + "[" * 100_000, "not valid TOML", id="deep"),
        pytest.param("#" * 1_000_001, "past the limit", id="long"),
    ],
)
def test_a_bad_file_is_refused_by_line_or_key(tmp_path, data, message):
    with pytest.raises(ValueError, match=message) as raised:
        read(tmp_path, data)
    assert "rules.toml" in str(raised.value)


def test_mangled_files_give_rules_or_name_the_file(tmp_path):
    rng, accepted = random.Random(0), 0
    words = [*"\"'[]{}=,.#\n\\*-0 \0é", "tp", "R", "S9", "true", "1e999", "1979-05-27", "[[", '"""']
    for _ in range(1500):
        text = TEXT
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(words) + text[at + rng.choice([0, 1, 4, 12]) :]
        try:
            rules = read(tmp_path, text)
        except ValueError as error:
            assert "rules.toml" in str(error)
        else:
            assert rules == rs.Rules(GRID, {key: str(layout) for key, layout in rules.patterns})
            accepted += 1
    assert 0 < accepted < 1500


def held(rules, name, shape, dim, process):
    ranges = rs.TensorSpec(shape, np.float32, rules.match(name)).ranges(process)[dim]
    return [index for run in ranges for index in run]


@pytest.mark.parametrize("mesh", [tp(2), tp(5), tp(8), GRID])
def test_gpt2_rules_give_a_rank_the_same_whole_heads_throughout(mesh):
    rules = rs.Rules.from_toml(RULES_FOLDER / "gpt2.toml", mesh)
    for process in mesh.process_ids:
        heads = held(rules, "h.0.attn.c_proj.weight", (768, 768), 0, process)
        fused = [768 * part + index for part in range(3) for index in heads]
        assert len(heads) % 64 == 0 and len(heads) < 768
        assert held(rules, "h.0.attn.c_attn.weight", (768, 2304), 1, process) == fused
        assert held(rules, "transformer.h.0.attn.c_attn.bias", (2304,), 0, process) == fused


@pytest.mark.parametrize("mesh", [tp(2), tp(3), GRID])
def test_llama_rules_keep_query_heads_with_their_kv_head(mesh):
    rules = rs.Rules.from_toml(RULES_FOLDER / "llama.toml", mesh)
    name = "model.layers.0.self_attn.{}_proj.weight".format
    for process in mesh.process_ids:
        keys = held(rules, name("k"), (192, 576), 0, process)
        queries = [3 * index + n for index in keys for n in range(3)]
        assert len(keys) % 64 == 0 and len(keys) < 192
        assert held(rules, name("v"), (192, 576), 0, process) == keys
        assert held(rules, name("q"), (576, 576), 0, process) == queries
        assert held(rules, name("o"), (576, 576), 1, process) == queries
