"""The sharded files of PyTorch's DCP and of vLLM."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import reshard as rs
from reshard.checkpoint.format import stored
from reshard.cli import main
from tests.checkpoint.samples import (
    INDEX,
    RULES_TEXT,
    assert_files_hold,
    assert_holds,
    edit_header,
    model,
    names_in,
    rules,
    tp,
    write_foreign_ranks,
)
from tests.support import attr, counting, mesh_of

DCP = Path(__file__).parent / "dcp"
"""PyTorch 2.13's HuggingFaceStorageWriter wrote `DCP_VALUES` here, from 2x2 ranks to two files."""
DCP_VALUES = {
    "grid": counting(5, 7),
    "rows": counting(9, 2, dtype=ml_dtypes.bfloat16),
    "short": counting(1, 3),
    "hybrid": counting(4, 3),
    "norm": counting(3),
    "step": np.array(7, np.float32),
    "none": counting(0, 2),
}
EVERYWHERE = attr(tp(2), "R")


@pytest.fixture
def dcp(tmp_path):
    return Path(shutil.copytree(DCP, tmp_path / "dcp"))


def shard(folder, rank, number=1):
    return folder / f"shard-{rank:05}-model-{number:05}-of-00002.safetensors"


@pytest.mark.parametrize("window", [4, 1 << 20])
def test_dcp_opens_by_its_offsets(monkeypatch, window):
    monkeypatch.setattr(stored, "WINDOW_BYTES", window)
    for text in ("R,R", "S0,S-1", "S-1,P"):
        assert_holds(rs.load(DCP, rs.Rules(mesh_of(2, 3), {"*": text})), DCP_VALUES)
    assert_holds(rs.load(DCP, EVERYWHERE, source=rules(4)), DCP_VALUES)


def test_dcp_is_merged_without_its_shards_and_offsets(dcp, tmp_path):
    assert main(["convert", str(dcp), str(tmp_path / "out")]) == 0
    (file,) = (tmp_path / "out").iterdir()
    assert_files_hold([file], DCP_VALUES)
    with safe_open(file, "numpy") as opened:
        assert opened.metadata() == {"format": "pt"}


def test_what_dcp_lacks_is_named(dcp):
    shard(dcp, 2).unlink()
    with pytest.raises(FileNotFoundError, match=r"'grid'.* leave a gap in its shape \(5, 7\)"):
        rs.load(dcp, EVERYWHERE)
    for rank in range(1, 5):
        shard(dcp, rank, 2).unlink()
    with pytest.raises(FileNotFoundError, match=r"model-00002-of-00002\.safetensors are missing"):
        rs.load(dcp, EVERYWHERE)


def test_dcp_shards_of_two_saves_are_refused(dcp):
    stale = Path(shutil.copy(shard(dcp, 4), shard(dcp, 5)))
    with pytest.raises(
        ValueError, match=r"blocks of 'grid' in .*shard-00004.*shard-00005.* overlap"
    ):
        rs.load(dcp, EVERYWHERE)
    stale.rename(dcp / "shard-00001-model-00001-of-00001.safetensors")
    with pytest.raises(ValueError, match="come from different saves"):
        rs.load(dcp, EVERYWHERE)


@pytest.mark.parametrize("text", ["{", "{}", '{"grid": {"saved_offsets": [-1, 0]}}'])
def test_damaged_dcp_offsets_are_refused(dcp, text):
    edit_header(shard(dcp, 2), lambda fields: fields["__metadata__"].update(DCP_SHARDING_INFO=text))
    with pytest.raises(ValueError, match=r"offsets that .*shard-00002.* records are"):
        rs.load(dcp, EVERYWHERE)


def test_one_dcp_shard_does_not_pass_for_a_checkpoint(dcp):
    for file in (shard(dcp, 1), shard(dcp, 3).rename(dcp.parent / "model.safetensors")):
        with pytest.raises(ValueError, match="holds the blocks of one rank"):
            rs.load(file, EVERYWHERE)


def write_as_vllm(folder, degree):
    """Give rank 0 a part for each tensor after an empty one, and the others two parts."""
    for file in list(write_foreign_ranks(folder, model(), rules(degree), "{}.whole").iterdir()):
        names, blocks = sorted(model()), load_file(file)
        groups = [[], *([name] for name in names)] if file.stem == "0" else [names[1:], names[:1]]
        for part, group in enumerate(groups):
            name = f"model-rank-{file.stem}-part-{part}.safetensors"
            save_file({key: blocks[key] for key in group}, folder / name)
        file.unlink()
    # vLLM's script copies the original's small files, and this is one.
    weight_map = dict.fromkeys(model(), "model-00001-of-00002.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_vllms_parts_are_joined_for_each_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_as_vllm(Path("in"), 11)
    assert_holds(rs.load(folder, rules(3), source=rules(11)), model())
    with pytest.raises(ValueError, match="source=Rules"):
        rs.load(folder, rules(3))
    Path("r.toml").write_text(RULES_TEXT)
    assert main(["convert", "in", "out", "--source-rules", "r.toml", "--source-mesh", "tp=11"]) == 0
    assert names_in(Path("out")) == ["model.safetensors"]
    assert_files_hold([Path("out/model.safetensors")], model())


def test_vllms_only_rank_needs_no_source(tmp_path):
    write_as_vllm(tmp_path, 1)
    for source in (None, rules(1)):
        assert_holds(rs.load(tmp_path, rules(3), source=source), model())


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        (0, FileNotFoundError, "rank-1-part-0.safetensors is missing"),
        (1, ValueError, "'norm' is missing from"),
    ],
)
def test_a_missing_part_is_named(tmp_path, part, error, message):
    (write_as_vllm(tmp_path, 2) / f"model-rank-1-part-{part}.safetensors").unlink()
    with pytest.raises(error, match=message):
        rs.load(tmp_path, rules(3), source=rules(2))


def test_a_stale_part_is_refused(tmp_path):
    last = write_as_vllm(tmp_path, 2) / "model-rank-1-part-1.safetensors"
    shutil.copy(last, tmp_path / "model-rank-1-part-2.safetensors")
    with pytest.raises(ValueError, match="both hold 'norm'"):
        rs.load(tmp_path, rules(3), source=rules(2))
