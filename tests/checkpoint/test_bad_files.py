import pickle
import random
import shutil
import zipfile

import pytest
import safetensors

import reshard as rs
from reshard.checkpoint.read.open_files import open_checkpoint
from tests.checkpoint.samples import INDEX, edit_header, edit_json, read_plainly, rules, saved, tp

SECOND = "model-00002-of-00003.safetensors"


def test_a_file_cut_short_anywhere_is_truncated(tmp_path):
    data = saved(tmp_path / "x.safetensors").read_bytes()
    for length in range(len(data)):
        (tmp_path / "x.safetensors").write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"x\.safetensors is truncated"):
            rs.load(tmp_path, rules(2))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "F5"}, "'rows' has the unknown dtype 'F5'. Upgrade"),
        ({"dtype": "F4"}, "'rows' is F4 of shape"),
        ({"dtype": "F4", "shape": [81]}, "'rows' is F4 of shape"),
        ({"dtype": "F6_E2M3", "shape": [54]}, "'rows' is F6_E2M3 of shape"),
        ({"shape": [5, 5]}, "'rows' is I16 of shape"),
        ({"shape": [-5, -4]}, "shape of 'rows' must be at least 0"),
        ({"shape": None}, "shape of 'rows'"),
        ({"shape": [2**62, 0]}, "past the limit"),
        ({"data_offsets": [0, 40]}, "overlaps"),
    ],
)
def test_a_header_that_lies_is_refused(tmp_path, fields, message):
    edit_header(saved(tmp_path / "x.safetensors"), lambda header: header["rows"].update(fields))
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, rules(2))


def test_damaged_headers_are_refused_or_read_as_the_library_reads_them(tmp_path):
    file, rng, opened = saved(tmp_path / "x.safetensors"), random.Random(0), 0
    data = file.read_bytes()
    for _ in range(500):
        at = rng.randrange(8 + int.from_bytes(data[:8], "little"))
        file.write_bytes(data[:at] + bytes([rng.choice(b'0123489"{}[],:-.e \0')]) + data[at + 1 :])
        try:
            tensors = open_checkpoint(file).tensors
        except ValueError as error:
            assert str(file) in str(error)
            with pytest.raises(safetensors.SafetensorError):
                read_plainly(file)
        else:
            found = {name: (list(t.shape), t.read().tobytes()) for name, t in tensors.items()}
            assert found == {name: entry[1:] for name, entry in read_plainly(file).items()}
            opened += 1
    assert 0 < opened < 250


def test_a_missing_shard_or_index_is_named(tmp_path):
    (saved(tmp_path, max_file_bytes=100) / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match=f"{SECOND} is missing"):
        rs.load(tmp_path, rules(2))
    (tmp_path / INDEX).unlink()
    (tmp_path / SECOND.replace("2", "3")).unlink()
    with pytest.raises(FileNotFoundError, match=r"index .* is missing"):
        rs.load(tmp_path, rules(2))


def test_shards_of_different_saves_are_refused(tmp_path):
    first, second = (saved(tmp_path / str(seed), seed, max_file_bytes=100) for seed in (0, 1))
    shutil.copy(second / SECOND, first)
    with pytest.raises(ValueError, match="different saves"):
        rs.load(first, rules(2))


@pytest.mark.parametrize("name", ["../{}", "a/../../{}", "..\\{}", "{folder}/{}", "C:{}", "", None])
def test_an_index_cannot_point_outside_its_folder(tmp_path, name):
    outside, folder = saved(tmp_path / "x.safetensors"), saved(tmp_path / "a", max_file_bytes=100)
    name = name and name.format(outside.name, folder=tmp_path)
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(qkv=name))
    with pytest.raises(ValueError, match="outside its folder"):
        rs.load(folder, rules(2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', "not valid JSON.*line 1"),
        ("[]", "no 'weight_map'"),
        (f'{{"weight_map": {{"rows": "{SECOND}"}}}}', f"puts 'rows' in {SECOND}"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, text, message):
    (saved(tmp_path, max_file_bytes=100) / INDEX).write_text(text)
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, rules(2))


def test_a_folder_is_no_pickle_whatever_its_name(tmp_path):
    saved(tmp_path / "step-1.pt")
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        rs.load(tmp_path, rules(2))


def test_a_pickle_is_refused_with_the_way_to_convert_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    (tmp_path / "index.json").write_text('{"weight_map": {"w": "pytorch_model.bin"}}')
    (tmp_path / "weights").write_bytes(pickle.dumps({"w": [1.0]}))
    (tmp_path / "tiny.pkl").write_bytes(pickle.dumps({}))
    shutil.copy(tmp_path / "pytorch_model.bin", tmp_path / "renamed")
    for path in [tmp_path, *tmp_path.iterdir()]:
        with pytest.raises(ValueError, match=r"is a pickle checkpoint.*weights_only=True"):
            rs.load(path, rules(2))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (b"\2\0\0\0\0\0\0\0{}more", "4 bytes after the last tensor"),
        (b'\17\0\0\0\0\0\0\0{"a":{},"a":{}}', "names 'a' twice"),
    ],
)
def test_other_files_are_recognised(tmp_path, data, message):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, rules(2))


def test_nothing_to_open_is_said(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        rs.load(tmp_path / "absent", rules(2))
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        rs.load(tmp_path, rules(2))
    (tmp_path / "model.safetensors").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="link to a missing file"):
        rs.load(tmp_path, rules(2))


def test_a_rule_that_does_not_fit_is_named_with_its_tensor(tmp_path):
    with pytest.raises(ValueError, match=r"Rule 'r\*' does not fit 'rows' of shape \(5, 4\)"):
        rs.load(saved(tmp_path), rs.Rules(tp(2), {"r*": "S0(split=3)", "*": "R"}))
