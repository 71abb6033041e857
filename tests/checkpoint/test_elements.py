import json
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors

import reshard as rs
from reshard.checkpoint.format import elements, stored
from reshard.cli import main
from tests.checkpoint.samples import assert_holds, names_in, read_plainly, tp
from tests.support import attr, mesh_of

MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
FLOAT4_VALUES = MAGNITUDES + [-magnitude for magnitude in MAGNITUDES]
SCALES = {"s": np.arange(4, dtype=np.uint8)}


@pytest.fixture(autouse=True)
def in_a_folder_with_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.toml").write_text('"*" = "S0"')


def write(file, code, shape, data):
    """Write a tensor `w` from its raw bytes, with `SCALES` after it."""
    header = {
        "w": {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]},
        "s": {"dtype": "U8", "shape": [4], "data_offsets": [len(data), len(data) + 4]},
    }
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data + SCALES["s"].tobytes())
    return file


def float4_file(file, shape):
    """Write random float4 data, and return the values that the file holds."""
    data = np.random.default_rng(0).bytes(int(np.prod(shape)) // 2)
    write(file, "F4", shape, data)
    values = [FLOAT4_VALUES[half] for byte in data for half in (byte % 16, byte // 16)]
    return SCALES | {"w": np.array(values, ml_dtypes.float4_e2m1fn).reshape(shape)}


def test_every_type_of_the_library_is_known(tmp_path):
    with pytest.raises(safetensors.SafetensorError, match="expected one of") as caught:
        read_plainly(write(tmp_path / "x.safetensors", "?", [0], b""))
    codes = re.findall(r"`(\w+)`", str(caught.value))
    assert sorted(codes) == sorted([*elements.DTYPES, *elements.UNREADABLE_BITS])


@pytest.mark.parametrize("window", [1, 7, 1 << 20])
@pytest.mark.parametrize("shape", [(6, 9), (5, 6), (0, 3)])  # rows that end inside a byte, or not
def test_float4_loads_in_any_layout(tmp_path, monkeypatch, shape, window):
    monkeypatch.setattr(stored, "WINDOW_BYTES", window)
    values = float4_file(tmp_path / "x.safetensors", shape)
    for text in ("R,R", "S0,S1", "S1(split=3),S0", "S1,S1"):
        assert_holds(rs.load(tmp_path, rs.Rules(mesh_of(2, 4), {"w": text, "s": "R,R"})), values)
    assert rs.load(tmp_path, like=values)["w"].tobytes() == values["w"].tobytes()


@pytest.mark.parametrize("per_rank", [False, True])
def test_float4_is_saved_and_converted_bit_for_bit(tmp_path, per_rank):
    float4_file(tmp_path / "in.safetensors", (5, 10))
    tree = rs.load("in.safetensors", rs.Rules(tp(6), {"w": "S1(unit=2)", "s": "R"}))
    rs.save(tree, "a", per_rank=per_rank)
    assert main(["convert", "a", "b", "--rules", "r.toml", "--mesh", "tp=3"]) == 0
    assert main(["convert", "b", "out.safetensors"]) == 0
    assert read_plainly(tmp_path / "out.safetensors") == read_plainly(tmp_path / "in.safetensors")


def test_float4_counts_as_half_a_byte_in_files(tmp_path, capsys):
    rs.save(float4_file(tmp_path / "in.safetensors", (5, 10)), "a", max_file_bytes=25)
    index = json.loads((tmp_path / "a" / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 29}
    assert main(["inspect", "a"]) == 0
    assert re.search(r"w +float4_e2m1fn +5x10 +25 B\s+2 tensors, 29 B", capsys.readouterr().out)


@pytest.mark.parametrize(("shape", "text"), [((), "R"), ((2, 3), "R"), ((2, 6), "S1")])
def test_float4_that_makes_no_pairs_is_not_saved(tmp_path, shape, text):
    tensor = rs.DistTensor(np.ones(shape, ml_dtypes.float4_e2m1fn), attr(tp(2), text))
    with pytest.raises(ValueError, match=r"'w' would be stored with shape .* in pairs"):
        rs.save({"w": tensor}, "out", per_rank=text != "R")
    assert names_in(tmp_path) == ["r.toml"]


@pytest.mark.parametrize("code", ["F6_E2M3", "F6_E3M2"])
def test_a_type_that_cannot_be_read_is_refused_alone(tmp_path, capsys, code):
    file, cut = write(tmp_path / "x.safetensors", code, [2, 4], bytes(6)), attr(tp(2), "S0")
    assert read_plainly(file)["w"][0] == code
    assert_holds(rs.load(file, {"s": cut}), SCALES)
    assert_holds(rs.load(file, cut, like=SCALES), SCALES)
    for targets in (cut, {"w": cut}, rs.Rules(tp(2), {"*": "S0"})):
        with pytest.raises(ValueError, match=f"'w' is {code}.*other tensors"):
            rs.load(file, targets)
    with pytest.raises(ValueError, match=f"'w' is {code}"):
        rs.load(file, like={"w": np.zeros((2, 4), np.uint8)})

    for options in ([], ["--rules", "r.toml", "--mesh", "tp=2"]):
        assert main(["inspect", file.name, *options]) == 0
        listed = rf"(?s)w +{code} \(cannot be loaded\) +2x4 +6 B.*2 tensors, 10 B"
        assert re.search(listed, capsys.readouterr().out)
        assert main(["convert", file.name, "out", *options]) == 1
        assert f"'w' is {code}" in capsys.readouterr().err
    assert names_in(tmp_path) == ["r.toml", file.name]


def test_a_type_that_cannot_be_read_leaves_rank_files_readable(tmp_path):
    for rank in range(2):
        write(tmp_path / f"rank{rank}.safetensors", "F6_E2M3", [4], bytes(3))
    source, targets = rs.Rules(tp(2), {"w": "S0", "s": "R"}), {"s": attr(tp(3), "S0")}
    assert_holds(rs.load(tmp_path, targets, source=source), SCALES)
    write(tmp_path / "rank0.safetensors", "U8", [4], bytes(4))
    with pytest.raises(ValueError, match=r"'w' is U8 of .* in .* but F6_E2M3 of .* in"):
        rs.load(tmp_path, source, source=source)
