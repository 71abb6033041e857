import json
import os
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import reshard as rs
from reshard.checkpoint.format.headers import read_header
from reshard.checkpoint.write import new_files
from tests.checkpoint.samples import INDEX, assert_files_hold, model, names_in, saved, tp
from tests.support import attr, counting, mesh_of, random_tensor


@pytest.mark.parametrize("text", ["S0,S1", "S1(split=3),S0", "P,S0", "S1,P(max)", "R,R"])
def test_files_hold_whole_values_without_padding(tmp_path, text):
    tensor, value = random_tensor((5, 9), attr(mesh_of(2, 4), text))
    rs.save({"block": [{"w": tensor}]}, tmp_path)
    assert names_in(tmp_path) == ["model.safetensors"]
    assert_files_hold([tmp_path / "model.safetensors"], {"block.0.w": value})


def test_files_are_bounded_and_indexed_as_on_the_hub(tmp_path):
    values = {name: counting(n) for name, n in zip("abcde", [10, 15, 40, 20, 5], strict=True)}
    rs.save(values, tmp_path, max_file_bytes=100)
    first, second, third = (f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))
    assert names_in(tmp_path) == [first, second, third, INDEX]
    assert json.loads((tmp_path / INDEX).read_text()) == {
        "metadata": {"total_size": 360},
        "weight_map": {"a": first, "b": first, "c": second, "d": third, "e": third},
    }
    assert_files_hold(tmp_path.glob("*.safetensors"), values)
    with safe_open(tmp_path / first, "numpy") as file:
        assert file.metadata()["format"] == "pt"


def test_arrays_are_saved_by_value_whatever_their_memory_order(tmp_path):
    value = counting(3, 4)
    rs.save({"transposed": value.T, "big": value.astype(">f4"), "step": 3}, tmp_path)
    expected = {"transposed": value.T.copy(), "big": value, "step": np.array(3, np.int32)}
    assert_files_hold([tmp_path / "model.safetensors"], expected)


def test_an_empty_tree_is_an_empty_checkpoint(tmp_path):
    rs.save({}, tmp_path)
    assert rs.load(tmp_path, attr(tp(2), "R")) == {}


def test_others_may_read_the_files_as_the_umask_allows(tmp_path):
    before = os.umask(0o027)
    try:
        saved(tmp_path, per_rank=True)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o640}


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("options", [{}, {"per_rank": True}, {"max_file_bytes": 100}])
def test_an_overwrite_keeps_the_permissions(tmp_path, monkeypatch, mode, options):
    (saved(tmp_path) / "model.safetensors").chmod(mode)
    seen, append = set(), new_files.NewFile.append

    def look_and_append(file, data):
        seen.update(path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.safetensors"))
        append(file, data)

    monkeypatch.setattr(new_files.NewFile, "append", look_and_append)
    saved(tmp_path, seed=1, overwrite=True, **options)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == seen == {mode}


@pytest.mark.parametrize(
    ("tree", "options", "error", "message"),
    [
        ({"x": np.zeros(2, ml_dtypes.int4)}, {}, TypeError, "'x' is int4"),
        ({"x": np.zeros(2, np.complex128)}, {}, TypeError, "'x' is complex128"),
        ({"x": np.array(["text"])}, {}, TypeError, "'x': A tensor holds numbers"),
        ({"x": {1, 2}}, {}, TypeError, "leaf 'x', of type set"),
        ({"x": counting(2)}, {"per_host": "y"}, ValueError, "no leaf at or under"),
        ({"x.y": counting(2)}, {"per_host": "x"}, ValueError, "ends inside a key"),
        ({"x": jax.ShapeDtypeStruct((2,), np.float32)}, {}, TypeError, "'x' has no value"),
        ({"__metadata__": counting(2)}, {}, ValueError, "Rename"),
        (model(), {"per_rank": True}, ValueError, "Lay it out first"),
        (model(), {"max_file_bytes": 0}, ValueError, "at least 1"),
    ],
)
def test_what_cannot_be_saved_is_refused_first(tmp_path, tree, options, error, message):
    with pytest.raises(error, match=message):
        rs.save(tree, tmp_path / "new", **options)
    assert not names_in(tmp_path)


def test_the_refusal_of_a_url_points_to_orbax():
    with pytest.raises(ValueError, match=r"is a URL.*reshard\.orbax"):
        saved("gs://bucket/step")


def test_traced_values_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda x: rs.save({"x": x}, tmp_path))(counting(2))


def test_a_path_must_suit_the_checkpoint(tmp_path):
    for options in ({"per_rank": True}, {"max_file_bytes": 100}):
        with pytest.raises(ValueError, match="Give a folder"):
            saved(tmp_path / "x.safetensors", **options)
    with pytest.raises(ValueError, match="Leave out the size limit"):
        saved(tmp_path, per_rank=True, max_file_bytes=100)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="notes is a file"):
        saved(tmp_path / "notes", overwrite=True)
    assert names_in(tmp_path) == ["notes"]


def test_saving_and_loading_need_no_safetensors_package(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "safetensors", None)
        rs.save(rs.load(saved(tmp_path / "old"), attr(tp(2), "R")), tmp_path / "new")
    assert_files_hold([tmp_path / "new" / "model.safetensors"], model())


def test_every_tensor_starts_at_a_multiple_of_its_width(tmp_path):
    types = ["int8", "float32", "bool", "float16", "complex64", "uint8", "float64"]
    values = {f"\N{GREEK SMALL LETTER ALPHA}{n}": np.ones(3, t) for n, t in enumerate(types)}
    rs.save(values, file := tmp_path / "x.safetensors")
    assert_files_hold([file], values)
    assert all(e.offset % e.dtype.itemsize == 0 for e in read_header(file).entries.values())


def test_a_header_that_no_reader_would_take_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(new_files, "MAX_HEADER_BYTES", 100)
    with pytest.raises(ValueError, match="header for 3 tensors is past"):
        saved(tmp_path / "new")
    assert not names_in(tmp_path)
