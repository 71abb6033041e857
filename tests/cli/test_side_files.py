"""What `reshard convert` copies beside the weights."""

import json
from pathlib import Path

import pytest

from reshard.checkpoint import side_files
from reshard.checkpoint.new_files import NewFile
from reshard.cli import main
from tests.checkpoint.samples import INDEX, RULES_TEXT, saved

CONFIG = {"torch_dtype": "float32", "text": {"dtype": "float32"}, "quantised": {"dtype": "int4"}}
SMALL = {
    "LICENSE": b"",
    "config.json": json.dumps(CONFIG).encode(),
    "journal.json": b"a name that a save uses too",
    "lock": b"another",
    "tokenizer.model": bytes(range(256)),
}
LEFT = [".gitattributes", "pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/config.json"]


@pytest.fixture(autouse=True)
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.toml").write_text(RULES_TEXT)
    Path(saved("in", max_file_bytes=100), "onnx").mkdir()
    for name, data in (SMALL | dict.fromkeys(LEFT, b"x")).items():
        Path("in", name).write_bytes(data)


def beside_the_weights(folder):
    return {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.name != "model.safetensors"}


@pytest.mark.parametrize("source", ["in", f"in/{INDEX}"])
def test_small_files_come_along_through_a_split_and_a_merge(run, source):
    lines = run(f"convert {source} ranks --rules r.toml --mesh tp=2")
    assert lines[1] == f"copied {', '.join(SMALL)}"
    run("convert ranks out")
    assert beside_the_weights("out") == SMALL


def test_the_links_of_a_hub_snapshot_become_files(run):
    Path("in/config.json").rename("blob")
    Path("in/config.json").symlink_to("../blob")
    run("convert in out")
    assert beside_the_weights("out") == SMALL and not Path("out/config.json").is_symlink()


def test_a_lone_file_neither_brings_nor_gets_any(run):
    Path("lone").mkdir()
    run("convert in lone/model.safetensors")
    assert beside_the_weights("lone") == {}
    Path("lone/notes.txt").write_text("mine")
    run("convert lone/model.safetensors out")
    assert beside_the_weights("out") == {}


def test_a_dry_run_lists_them(run):
    assert "tokenizer.model 256 B" in run("convert in out --dry-run")
    assert not Path("out").exists()


@pytest.mark.filterwarnings("ignore:Some values")
@pytest.mark.parametrize("destination", ["out", "in --overwrite"])
def test_the_config_names_the_new_dtype(run, destination):
    run(f"convert in {destination} --dtype float16")
    config = json.loads(Path(destination.split()[0], "config.json").read_text())
    assert config == CONFIG | {"torch_dtype": "float16", "text": {"dtype": "float16"}}


@pytest.mark.filterwarnings("ignore:Some values")
def test_the_config_names_no_dtype_that_a_model_cannot_be_built_in(run):
    run("convert in out --dtype float8_e5m2")
    assert beside_the_weights("out") == SMALL


def test_a_config_that_cannot_take_the_dtype_is_named(refused):
    Path("in/config.json").write_text("{,}")
    assert "config.json, which is not valid JSON" in refused("convert in out --dtype float16")


@pytest.mark.filterwarnings("default:.* is kept")
def test_another_version_is_replaced_only_on_request(capsys, run):
    Path("out").mkdir()
    Path("out/config.json").write_text("mine")
    assert main(["convert", "in", "out"]) == 0
    assert "config.json is kept, although" in capsys.readouterr().err
    assert beside_the_weights("out") == SMALL | {"config.json": b"mine"}
    assert run("convert in out --overwrite")[1] == "copied config.json"
    assert beside_the_weights("out") == SMALL


@pytest.mark.filterwarnings("default:.* not copied")
def test_what_is_too_large_or_missing_is_named(capsys, monkeypatch):
    monkeypatch.setattr(side_files, "MAX_BYTES", 255)
    Path("in/vocab.json").symlink_to("absent")
    assert main(["convert", "in", "out"]) == 0
    large, missing = capsys.readouterr().err.splitlines()
    assert "tokenizer.model is past 255 B" in large and "vocab.json is no readable" in missing
    assert set(beside_the_weights("out")) == set(SMALL) - {"tokenizer.model"}


def test_a_failed_copy_leaves_the_destination_as_it_was(monkeypatch, refused):
    Path(saved("out", seed=1), "config.json").write_text("mine")
    weights, append = Path("out/model.safetensors").read_bytes(), NewFile.append

    def fail_at_the_last(file, data):
        if bytes(data) == SMALL["tokenizer.model"]:
            raise OSError(28, "No space left on device")
        append(file, data)

    monkeypatch.setattr(NewFile, "append", fail_at_the_last)
    assert "No space left" in refused("convert in out --overwrite")
    assert beside_the_weights("out") == {"config.json": b"mine"}
    assert Path("out/model.safetensors").read_bytes() == weights
