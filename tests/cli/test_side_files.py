"""What `reshard convert` copies beside the weights."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import reshard as rs
from reshard.checkpoint.write import output, side_files
from reshard.checkpoint.write.new_files import NewFile
from tests.checkpoint.samples import INDEX, RULES_TEXT, assert_files_hold, names_in, saved
from tests.checkpoint.test_atomic import before_each_change
from tests.support import counting

WEIGHTS = {"norm": counting(4), "qkv": counting(4, 18), "rows": counting(5, 4)}
SPLIT = "--rules r.toml --mesh tp=2"
CONFIG = {"torch_dtype": "float32", "text": {"dtype": "float32"}, "quantised": {"dtype": "int4"}}
SMALL = {
    "1_Pooling/config.json": b"{}",
    "2_Dense/deeper/pytorch_model.bin": b"a module's weights",
    "2_Dense/model.safetensors": b"another's",
    "LICENSE": b"",
    "config.json": json.dumps(CONFIG).encode(),
    "journal.json": b"a name that a save uses too",
    "lock": b"another",
    "tokenizer.model": bytes(range(256)),
    "value_head.safetensors": b"weights beside the index",
}
LEFT = [".gitattributes", ".cache/x", "pytorch_model.bin", "pytorch_model.bin.index.json"]


@pytest.fixture(autouse=True)
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.toml").write_text(RULES_TEXT)
    rs.save(WEIGHTS, "in", max_file_bytes=100)
    Path("in/3_Normalize").mkdir()
    for name, data in (SMALL | dict.fromkeys(LEFT, b"x")).items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(data)


def beside_the_weights(folder):
    files = {p.relative_to(folder).as_posix(): p for p in Path(folder).rglob("*") if p.is_file()}
    return {name: p.read_bytes() for name, p in files.items() if name != "model.safetensors"}


def mode(path):
    return Path(path).stat().st_mode & 0o777


@pytest.mark.parametrize("source", ["in", f"in/{INDEX}"])
def test_the_whole_folder_comes_along_through_a_split_and_a_merge(run, monkeypatch, source):
    monkeypatch.setattr(side_files, "WINDOW_BYTES", 100)
    assert run(f"convert {source} ranks {SPLIT}")[1:] == [
        f"copied 1_Pooling/, 2_Dense/, {', '.join([*SMALL][3:])}",
        f"left out, as other versions of these weights: {', '.join(LEFT[2:])}",
    ]
    run("convert ranks out")
    assert beside_the_weights("out") == SMALL and Path("out/3_Normalize").is_dir()
    assert_files_hold([Path("out/model.safetensors")], WEIGHTS)


def test_a_conversion_in_place_loses_nothing(run):
    weight_map = json.loads(Path("in", INDEX).read_text())["weight_map"]
    save_file({"rows": WEIGHTS["rows"], "unlisted": counting(2)}, Path("in", weight_map["rows"]))
    run("convert in in --overwrite")
    assert beside_the_weights("in") == SMALL | dict.fromkeys(LEFT, b"x")
    assert_files_hold([Path("in/model.safetensors")], WEIGHTS | {"unlisted": counting(2)})


def test_a_destination_inside_the_source_is_not_copied_into_itself(run):
    for _ in range(2):
        run("convert in in/out --overwrite")
        assert beside_the_weights("in/out") == SMALL


def test_a_file_with_the_name_of_a_new_one_is_refused(refused):
    Path("in/rank-00001.safetensors").write_text("mine")
    assert "has the name of a file to be written" in refused(f"convert in out {SPLIT}")


@pytest.mark.parametrize("store", ["hub/models--a--b/blobs", "hub/blobs/ab"])
def test_the_links_of_a_hub_snapshot_become_files(run, store):
    snapshot = Path("hub/models--a--b/snapshots/main")
    snapshot.parent.mkdir(parents=True)
    Path(store).mkdir(parents=True)
    for number, file in enumerate(
        [p for p in Path("in").rename(snapshot).rglob("*") if p.is_file()]
    ):
        file.symlink_to(os.path.relpath(file.rename(f"{store}/{number}"), file.parent))
    run(f"convert {snapshot} out")
    assert beside_the_weights("out") == SMALL and not any(
        map(Path.is_symlink, Path("out").rglob("*"))
    )


def test_links_within_the_folder_are_followed_but_not_in_circles(run):
    Path("in/COPYING").symlink_to("lock")
    Path("in/pooling").symlink_to("1_Pooling")
    Path("in/1_Pooling/up").symlink_to("..")
    run("convert in out")
    assert beside_the_weights("out") == SMALL | {
        "COPYING": b"another",
        "pooling/config.json": b"{}",
    }


@pytest.mark.parametrize(
    "name", ["lock", "1_Pooling", "2_Dense/model.safetensors", "model-00001-of-00003.safetensors"]
)
def test_a_link_out_of_the_folder_is_refused(tmp_path, refused, name):
    Path("in", name).symlink_to(Path("in", name).rename(tmp_path / "private"))
    assert f"in/{name} is a link to {tmp_path}/private, which is out" in refused("convert in out")


def test_a_broken_link_is_refused(refused):
    Path("in/vocab.json").symlink_to("absent")
    assert "vocab.json is a link to a missing file" in refused("convert in out")


def test_copies_keep_their_permissions(run):
    modes = {".": 0o750, "lock": 0o600, "LICENSE": 0o775, "2_Dense": 0o700, "config.json": 0o640}
    for name, bits in (modes | {"model-00002-of-00003.safetensors": 0o600}).items():
        Path("in", name).chmod(bits)
    run(f"convert in ranks {SPLIT} --dtype bfloat16")
    run("convert ranks out")
    assert {name: mode(Path("out", name)) for name in modes} == modes
    assert mode("out/model.safetensors") == mode("ranks/reshard.ranks.json") == 0o600
    Path("out/tokenizer.model").write_text("mine")
    Path("out/tokenizer.model").chmod(0o600)
    run("convert in out --overwrite")
    assert mode("out/tokenizer.model") == 0o600


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize(
    ("name", "merged"),
    [
        ("adapter_model", ["adapter_model.safetensors"]),
        ("lora", ["lora.safetensors"]),
        (
            "diffusion_pytorch_model.fp16",
            [
                "diffusion_pytorch_model.fp16-00001-of-00002.safetensors",
                "diffusion_pytorch_model.fp16-00002-of-00002.safetensors",
                "diffusion_pytorch_model.safetensors.index.fp16.json",
            ],
        ),
    ],
)
def test_the_weights_keep_the_name_that_their_tool_looks_for(
    run, monkeypatch, name, merged, is_in_place
):
    monkeypatch.setattr(output, "MAX_FILE_BYTES", 310)
    rs.save(WEIGHTS, f"a/{name}.safetensors")
    b, c = "aa" if is_in_place else "bc"
    run(f"convert a {b} {SPLIT} --overwrite")
    assert len(names_in(Path(b))) == 3
    for _ in range(2):
        run(f"convert {b} {c} --overwrite")
        assert names_in(Path(c)) == merged
    assert_files_hold(Path(c).glob("*.safetensors"), WEIGHTS)
    np.testing.assert_equal(rs.load(c, like=WEIGHTS), WEIGHTS)


@pytest.mark.parametrize("options", ["--dtype float64", SPLIT, "--max-file-size 100"])
def test_a_conversion_under_another_name_is_atomic_too(run, monkeypatch, options):
    rs.save(WEIGHTS, "a/diffusion_pytorch_model.safetensors")
    seen = []
    for command in (options, "--dtype float32"):
        with monkeypatch.context() as patch:
            before_each_change(patch, lambda: seen.append(rs.load("a", like=WEIGHTS, dtype="f4")))
            run(f"convert a a --overwrite {command}")
    assert len(seen) > 10 and names_in(Path("a")) == ["diffusion_pytorch_model.safetensors"]
    np.testing.assert_equal(seen, [WEIGHTS] * len(seen))


def test_a_variant_is_copied_beside_the_weights(run):
    rs.save(WEIGHTS, "unet/diffusion_pytorch_model.safetensors")
    rs.save({"w": counting(2)}, "unet/diffusion_pytorch_model.fp16.safetensors")
    run(f"convert unet ranks {SPLIT}")
    run("convert ranks out")
    assert beside_the_weights("out") == beside_the_weights("unet")


def test_an_adapter_is_never_sharded_or_hidden(refused):
    rs.save(WEIGHTS, "a/adapter_model.safetensors")
    assert "only as one file" in refused("convert a out --max-file-size 100")
    assert "would be opened in place of adapter_model" in refused("convert a in --overwrite")


def test_a_folder_of_models_names_them(refused):
    rs.save(WEIGHTS, "pipeline/unet/diffusion_pytorch_model.safetensors")
    assert "one of its own: unet" in refused("convert pipeline out")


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


@pytest.mark.parametrize("destination", ["out", "in --overwrite"])
def test_the_config_names_the_new_dtype(run, destination):
    run(f"convert in {destination} --dtype float16")
    config = json.loads(Path(destination.split()[0], "config.json").read_text())
    assert config == CONFIG | {"torch_dtype": "float16", "text": {"dtype": "float16"}}


def test_the_config_of_the_destination_follows_if_the_source_has_none(run):
    run("convert in out")
    run("convert out/model.safetensors lone.safetensors")
    run("convert lone.safetensors out --dtype float16 --overwrite")
    assert json.loads(Path("out/config.json").read_text())["torch_dtype"] == "float16"


def test_the_config_names_no_dtype_that_a_model_cannot_be_built_in(run):
    run("convert in out --dtype float8_e5m2")
    assert beside_the_weights("out") == SMALL


def test_a_config_that_cannot_take_the_dtype_is_named(refused):
    Path("in/config.json").write_text("{,}")
    assert "config.json, which is not valid JSON" in refused("convert in out --dtype float16")


def test_another_version_is_never_kept(refused, run):
    Path("out").mkdir()
    Path("out/config.json").write_text("mine")
    assert "config.json exists, and is not the one that goes with" in refused("convert in out")
    Path("out/2_Dense").write_text("mine")
    assert "out/2_Dense is in the way" in refused("convert in out --overwrite")
    Path("out/2_Dense").unlink()
    run("convert in out --overwrite")
    assert beside_the_weights("out") == SMALL
    assert run("convert in out --overwrite")[1].startswith("left out")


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
