"""Saves to file systems that take a file only once and in order, and may have no rename."""

import itertools
import resource
import shutil

import pytest

import reshard as rs
from reshard.checkpoint.write import output
from reshard.checkpoint.write.new_files import NewFile
from reshard.cli import main
from tests.checkpoint.buckets import mount
from tests.checkpoint.samples import RULES_TEXT, assert_holds, model, names_in, rules, saved
from tests.checkpoint.test_atomic import KINDS, seed_of


@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_each_file_is_written_once_and_in_order(tmp_path, monkeypatch, kind, can_rename):
    monkeypatch.setattr(output, "MAX_OPEN_FILES", 3)
    clean = names_in(saved(tmp_path / "disk", **KINDS[kind]))
    uploads = mount(monkeypatch, tmp_path / "bucket", can_rename)
    folder = saved(tmp_path / "bucket" / "step", **KINDS[kind])
    assert (seed_of(folder), names_in(folder)) == (0, clean)
    written = sorted((path.name, n) for path, n in uploads.items() if path.name in clean)
    assert written == [(name, (folder / name).stat().st_size) for name in clean]


@pytest.mark.parametrize(("old", "new"), [*itertools.product(KINDS, repeat=2)])
def test_a_bucket_that_renames_takes_an_overwrite(tmp_path, monkeypatch, old, new):
    mount(monkeypatch, tmp_path, can_rename=True)
    saved(tmp_path, **KINDS[old])
    assert seed_of(saved(tmp_path, seed=1, overwrite=True, **KINDS[new])) == 1


@pytest.mark.parametrize(("old", "new"), [*itertools.product(KINDS, repeat=2)])
def test_without_rename_nothing_is_replaced(tmp_path, monkeypatch, old, new):
    mount(monkeypatch, tmp_path, can_rename=False)
    before = names_in(saved(tmp_path, **KINDS[old]))
    with pytest.raises(FileExistsError, match=r"cannot rename files.*Choose another path"):
        saved(tmp_path, seed=1, overwrite=True, **KINDS[new])
    assert (seed_of(tmp_path), names_in(tmp_path)) == (0, before)


@pytest.mark.parametrize("kind", KINDS)
def test_without_rename_an_unfinished_save_never_loads(tmp_path, monkeypatch, kind):
    append, frozen = NewFile.append, []

    def freeze_and_append(file, data):
        frozen.append(shutil.copytree(tmp_path / "bucket", tmp_path / str(len(frozen))))
        append(file, data)

    monkeypatch.setattr(NewFile, "append", freeze_and_append)
    mount(monkeypatch, tmp_path / "bucket", can_rename=False)
    saved(tmp_path / "bucket", **KINDS[kind])
    assert len(frozen) > 3
    for copy in frozen:
        with pytest.raises((ValueError, FileNotFoundError), match=r"truncated|missing|not valid"):
            rs.load(copy, rules(2))


@pytest.mark.parametrize("kind", KINDS)
def test_without_rename_a_failed_save_leaves_no_files(tmp_path, monkeypatch, kind):
    append, calls = NewFile.append, itertools.count()

    def fail_late(file, data):
        if next(calls) == 3:
            raise OSError(5, "Input/output error")
        append(file, data)

    monkeypatch.setattr(NewFile, "append", fail_late)
    mount(monkeypatch, tmp_path, can_rename=False)
    with pytest.raises(OSError, match=r"(?s)Input/output.*is as it was"):
        saved(tmp_path / "step", **KINDS[kind])
    assert not names_in(tmp_path)
    assert seed_of(saved(tmp_path / "step", **KINDS[kind])) == 0


def test_without_rename_convert_still_brings_the_side_files(tmp_path, monkeypatch):
    (saved(tmp_path / "in") / "config.json").write_text("{}")
    mount(monkeypatch, tmp_path / "out", can_rename=False)
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert names_in(tmp_path / "out") == ["config.json", "model.safetensors"]


def test_there_may_be_more_ranks_than_open_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("whole")
    (tmp_path / "r.toml").write_text(RULES_TEXT)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert main(["convert", "whole", "out", "--rules", "r.toml", "--mesh", "dp=100,tp=3"]) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(names_in(tmp_path / "out")) == 301
    assert_holds(rs.load("out", rules(2)), model())
