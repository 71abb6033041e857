import os
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import reshard as rs
from reshard.cli import main
from reshard.storage.host import LARGE_BYTES
from reshard.utils import progress
from tests.checkpoint.samples import (
    RULES_FOLDER,
    RULES_TEXT,
    assert_files_hold,
    assert_holds,
    model,
    names_in,
    random_bits,
    read_plainly,
    rules,
    saved,
    tp,
    write_foreign_ranks,
)
from tests.support import mesh_of

GPT2 = {
    "wte.weight": (11, 192),
    "h.0.attn.c_attn.weight": (4, 576),
    "h.0.attn.c_attn.bias": (576,),
    "h.0.attn.c_proj.weight": (192, 4),
    "h.0.mlp.c_fc.weight": (4, 10),
    "h.0.mlp.c_fc.bias": (10,),
    "h.0.mlp.c_proj.weight": (10, 4),
    "ln_f.bias": (4,),
}
LLAMA = {
    "model.embed_tokens.weight": (11, 4),
    "model.layers.0.self_attn.q_proj.weight": (576, 4),
    "model.layers.0.self_attn.k_proj.weight": (192, 4),
    "model.layers.0.self_attn.o_proj.weight": (4, 576),
    "model.layers.0.mlp.down_proj.weight": (4, 10),
    "model.norm.weight": (4,),
}


@pytest.fixture(autouse=True)
def in_a_folder_with_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.toml").write_text(RULES_TEXT)


@pytest.mark.parametrize(
    ("name", "shapes", "dtype"), [("gpt2", GPT2, np.float32), ("llama", LLAMA, ml_dtypes.bfloat16)]
)
def test_a_model_survives_the_whole_journey(tmp_path, run, name, shapes, dtype):
    values, file = {k: random_bits(s, dtype) for k, s in shapes.items()}, f"{name}.toml"
    file, grid = RULES_FOLDER / file, mesh_of(2, 4, names=["dp", "tp"])
    save_file(values, "in.safetensors", {"format": "pt"})
    rs.save(rs.load("in.safetensors", rs.Rules.from_toml(file, grid)), "a")
    tree = rs.load("a", rs.Rules.from_toml(file, tp(3)))
    rs.save(rs.reshard(tree, rs.Rules.from_toml(file, tp(4))), "tp4", per_rank=True)
    run("convert tp4 tp2 --mesh tp=2 --rules", file)
    run("convert tp2 merged")
    assert len(list((tmp_path / "tp2").glob("*.safetensors"))) == 2
    assert_files_hold([tmp_path / "merged" / "model.safetensors"], values)


def test_inspect_lists_tensors_layouts_and_bytes_per_device(run):
    saved("whole")
    assert run("inspect whole") == [
        "tensor dtype shape size",
        "norm bfloat16 4 8 B",
        "qkv float32 4x18 288 B",
        "rows int16 5x4 40 B",
        "",
        "3 tensors, 336 B, in 1 file",
    ]
    saved("ranks", per_rank=True)
    assert run("inspect ranks --rules r.toml --mesh dp=256,tp=2") == [
        "tensor dtype shape size stored as layout per device",
        "norm bfloat16 4 8 B R R,R 8 B",
        "qkv float32 4x18 288 B S1(split=3,unit=2) R,S1(split=3,unit=2) 192 B",
        "rows int16 5x4 40 B S0 R,S0 24 B",
        "",
        "3 tensors, 336 B, in 4 per-rank files on tp=4",
        "on dp=256,tp=2 each device holds 224 B, padding included",
    ]


def test_a_split_gives_each_rank_its_blocks(tmp_path, run):
    saved("whole")
    assert run("convert whole tp5 --rules r.toml --mesh tp=5") == [
        "wrote tp5: 3 tensors, 336 B, in 5 per-rank files on tp=5"
    ]
    write_foreign_ranks(tmp_path / "expected", model(), rules(5), "rank-{:05}.safetensors")
    for file in (tmp_path / "expected").iterdir():
        assert read_plainly(tmp_path / "tp5" / file.name) == read_plainly(file)


@pytest.mark.parametrize(
    "options", ["", "--rules r.toml --mesh tp=1", "--max-file-size 100", "--max-file-size 1GiB"]
)
def test_a_merge_keeps_64_bits_and_metadata(tmp_path, run, options):
    values = model() | {"ids": np.array([2**40 + 1]), "rate": np.array(0.1)}
    save_file(values, "in.safetensors", {"format": "flax", "licence": "MIT"})
    run("convert in.safetensors ranks --rules r.toml --mesh dp=2,tp=3")
    run(f"convert ranks out {options}")
    files = list((tmp_path / "out").glob("model*.safetensors"))
    assert (len(files) > 1) == options.endswith("100")
    assert_files_hold(files, values)
    with safe_open(files[0], "numpy") as file:
        kept = {k: v for k, v in file.metadata().items() if k != "reshard.save_id"}
    assert kept == {"format": "flax", "licence": "MIT"}


def test_the_files_of_another_tool_are_converted(tmp_path, run):
    write_foreign_ranks(tmp_path / "theirs", model(), rules(4))
    run("convert theirs out.safetensors --source-rules r.toml --source-mesh tp=4")
    assert_files_hold([tmp_path / "out.safetensors"], model())
    run("convert theirs tp2 --rules r.toml --source-mesh tp=4 --mesh tp=2")
    assert_holds(rs.load("tp2", rules(3)), model())
    assert "4 per-rank files" in run("inspect theirs --rules r.toml --source-mesh tp=4")[-1]


def test_a_checkpoint_is_converted_in_place(tmp_path, run):
    saved("x", per_rank=True)
    run("convert x x --rules r.toml --mesh tp=2 --overwrite")
    assert len(names_in(tmp_path / "x")) == 3
    assert_holds(rs.load("x", rules(3)), model())


def test_a_dry_run_lists_the_files_and_writes_none(tmp_path, run):
    saved("whole")
    assert run("convert whole out --rules r.toml --mesh tp=2 --dry-run") == [
        "would write out: 3 tensors, 336 B, in 2 per-rank files on tp=2",
        "rank-00000.safetensors 224 B",
        "rank-00001.safetensors 120 B",
    ]
    assert names_in(tmp_path) == ["r.toml", "whole"]


@pytest.mark.parametrize("dry", ["", "--dry-run"])
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("whole out --mesh tp=2", "together with --rules"),
        ("whole out --rules r.toml", "Give --mesh"),
        ("theirs out --source-rules r.toml", "Give --source-mesh"),
        ("theirs out", "--source-rules and --source-mesh"),
        ("theirs out --rules r.toml --source-mesh tp=2", "'norm' the same in"),
        ("whole out --rules none.toml --mesh tp=2", "none.toml"),
        ("whole out --rules bad.toml --mesh tp=2", "Rule '*' does not fit 'norm'"),
        ("whole out --rules r.toml --mesh mp=2", "no axis 'tp'"),
        ("whole out --rules r.toml --mesh tp=99999999", "past the limit"),
        ("whole out.safetensors --rules r.toml --mesh tp=2", "Give a folder"),
        ("whole whole", "--overwrite"),
        ("absent out", "does not exist"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, refused, command, message, dry):
    saved("whole")
    write_foreign_ranks(tmp_path / "theirs", model(), rules(2))
    other = write_foreign_ranks(tmp_path / "other", model(1), rules(2))
    (other / "rank1.safetensors").replace(tmp_path / "theirs" / "rank1.safetensors")
    (tmp_path / "bad.toml").write_text('"*" = "S1"')
    assert message in refused(f"convert {command} {dry}")


def test_progress_shows_on_a_terminal(capsys, monkeypatch):
    saved("whole")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["convert", "whole", "out"]) == 0
    assert "convert:" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["", "--rules r.toml --mesh dp=2,tp=2"])
def test_convert_holds_one_tensor_at_a_time(run, options):
    size = LARGE_BYTES * 3 // 4  # tracemalloc does not see larger blocks, which are mapped.
    save_file(model() | {str(n): np.ones(size, np.uint8) for n in range(12)}, "in.safetensors")
    tracemalloc.start()
    try:
        run(f"convert in.safetensors out {options}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size < peak < 3 * size


@pytest.mark.slow
def test_convert_starts_no_jax_backend(tmp_path):
    saved("whole")
    command = [sys.executable, "-m", "reshard", "convert", "whole", "out"]
    environment = os.environ | {"JAX_PLATFORMS": "none_at_all"}
    subprocess.run([*command, "--rules", "r.toml", "--mesh", "tp=16"], env=environment, check=True)
    assert_holds(rs.load("out", rules(3)), model())
