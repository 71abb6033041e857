import errno
import fcntl
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import reshard as rs
from reshard.checkpoint.write.new_files import NewFile
from tests.checkpoint.samples import (
    INDEX,
    RANK_INDEX,
    assert_holds,
    edit_json,
    model,
    names_in,
    rules,
    saved,
    tp,
)
from tests.support import attr

KINDS = {"single": {}, "shards": {"max_file_bytes": 100}, "ranks": {"per_rank": True}}
OTHERS = {"config.json": b"{}", "ranks.json": b"[]", "notes.safetensors.txt": b"mine"}


def seed_of(folder):
    """Return which save a folder holds, after checking that it holds all of that one."""
    try:
        found = rs.load(folder, like=model())
    except FileNotFoundError as error:
        assert "holds no checkpoint" in str(error)
        return None
    (seed,) = (
        seed
        for seed in range(3)
        if all(found[name].tobytes() == value.tobytes() for name, value in model(seed).items())
    )
    return seed


def with_old_checkpoint(folder, kind):
    folder.mkdir()
    for name, data in OTHERS.items():
        (folder / name).write_bytes(data)
    if kind == "ranks without index":
        (saved(folder, per_rank=True) / RANK_INDEX).unlink()
    elif kind:
        saved(folder, **KINDS[kind])
    return folder


def linked_copy(folder, copy, link=os.link):
    """Hard links keep each file's identity, so the copy is what a kill would leave."""
    return shutil.copytree(folder, copy, copy_function=link)


def before_each_change(patch, call):
    """Have `call` run ahead of everything that changes a file or a name."""
    changes = [(os, "replace"), (os, "link"), (os, "unlink"), (NewFile, "append")]
    for owner, name in changes:
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, real=real, **k: (call(), real(*a, **k))[1])


@pytest.mark.parametrize("new", KINDS)
@pytest.mark.parametrize("old", [None, *KINDS, "ranks without index"])
def test_at_every_moment_a_folder_holds_one_whole_save(tmp_path, monkeypatch, old, new):
    folder, frozen = with_old_checkpoint(tmp_path / "live", old), []
    clean = sorted([*names_in(saved(tmp_path / "clean", **KINDS[new])), *OTHERS])

    def freeze():
        frozen.append(linked_copy(folder, tmp_path / str(len(frozen))))

    monkeypatch.setattr(os, "fsync", lambda _: None)
    with monkeypatch.context() as patch:
        before_each_change(patch, freeze)
        saved(folder, seed=1, overwrite=True, **KINDS[new])
    assert names_in(folder) == clean

    seeds = [seed_of(copy) for copy in [*frozen, folder]]
    assert [seed for seed, _ in itertools.groupby(seeds)] == [0 if old else None, 1]
    for copy in frozen:
        saved(copy, seed=2, overwrite=True, **KINDS[new])
        assert (seed_of(copy), names_in(copy)) == (2, clean)


@pytest.mark.parametrize(("old", "new"), [("single", "ranks"), ("shards", "shards")])
def test_an_error_at_any_step_leaves_one_whole_save(tmp_path, monkeypatch, old, new):
    seeds = []
    for step in itertools.count():
        folder, calls = with_old_checkpoint(tmp_path / str(step), old), itertools.count()
        before = names_in(folder)

        def fail(step=step, calls=calls):
            if next(calls) == step:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            before_each_change(patch, fail)
            try:
                saved(folder, seed=1, overwrite=True, **KINDS[new])
                break
            except KeyboardInterrupt:
                pass
        seeds.append(seed_of(folder))
        assert seeds[-1] == 1 or names_in(folder) == before
    assert [seed for seed, _ in itertools.groupby(seeds)] == [0, 1]


KILLED_SAVE = """
import os, signal, sys
import reshard as rs
from tests.checkpoint.samples import saved
rs.simulate_devices(4)
replace = os.replace
def replace_and_die(source, target):
    replace(source, target)
    os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace_and_die
saved(sys.argv[1], seed=1, overwrite=True, max_file_bytes=100)
"""


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_checkpoint(tmp_path):
    before = names_in(saved(tmp_path, max_file_bytes=100))
    command = [sys.executable, "-c", KILLED_SAVE, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert len(names_in(tmp_path)) == len(before) + 2  # One new shard, and the staging folder.
    assert_holds(rs.load(tmp_path, rules(3)), model(0))
    saved(tmp_path, seed=2, overwrite=True, max_file_bytes=100)
    assert (seed_of(tmp_path), names_in(tmp_path)) == (2, before)


@pytest.mark.parametrize("per_rank", [False, True])
def test_running_out_of_room_leaves_the_old_checkpoint(tmp_path, per_rank):
    before = names_in(saved(tmp_path / "old"))
    large = {"x": rs.DistTensor(np.ones(1 << 21, np.float32), attr(tp(1), "R"))}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        for path in (tmp_path / "old", tmp_path / "new" / "deeper"):
            with pytest.raises(OSError, match=r"(?s)too large.*is as it was"):
                rs.save(large, path, per_rank=per_rank, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (seed_of(tmp_path / "old"), names_in(tmp_path / "old")) == (0, before)
    assert names_in(tmp_path) == ["old"]


@pytest.mark.parametrize("old", [*KINDS, "ranks without index"])
def test_a_checkpoint_is_replaced_only_on_request(tmp_path, old):
    folder = with_old_checkpoint(tmp_path / "x", old)
    for options in KINDS.values():
        with pytest.raises(FileExistsError, match="overwrite=True"):
            saved(folder, seed=1, **options)
    assert seed_of(folder) == 0


@pytest.mark.parametrize("old", ["shards", "ranks", "ranks without index"])
def test_a_file_never_hides_the_checkpoint_of_its_folder(tmp_path, old):
    folder = with_old_checkpoint(tmp_path / "x", old)
    before = names_in(folder)
    with pytest.raises(FileExistsError, match="by giving the folder and overwrite=True"):
        saved(folder / "model.safetensors", seed=1, overwrite=True)
    assert (seed_of(folder), names_in(folder)) == (0, before)


@pytest.mark.parametrize("name", [INDEX, RANK_INDEX])
def test_an_index_is_no_destination(tmp_path, name):
    with pytest.raises(ValueError, match="Give its folder"):
        saved(tmp_path / name)
    assert not names_in(tmp_path)


@pytest.mark.parametrize("below", ["", "step-1"])
def test_a_link_to_a_missing_folder_is_named_as_such(tmp_path, below):
    (tmp_path / "runs").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="runs is a link to a missing folder"):
        saved(tmp_path / "runs" / below)


def test_a_file_is_replaced_only_on_request(tmp_path):
    file = saved(tmp_path / "a.safetensors")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        saved(file, seed=1)
    assert seed_of(saved(file, seed=2, overwrite=True)) == 2
    assert names_in(tmp_path) == ["a.safetensors"]


def test_files_of_others_survive_even_under_our_names(tmp_path):
    theirs = [tmp_path / "adapter.safetensors", tmp_path / "rank-00001.safetensors"]
    for file in theirs:
        saved(file, seed=2)
    for seed in (0, 1):
        assert seed_of(saved(tmp_path, seed, per_rank=True, overwrite=bool(seed))) == seed
    assert [seed_of(file) for file in theirs] == [2, 2]
    assert len(names_in(tmp_path)) == 2 + 4 + 1


def test_an_old_index_cannot_have_other_files_deleted(tmp_path):
    outside = saved(tmp_path / "outside.safetensors")
    for number, name in enumerate(["../outside.safetensors", "config.json"]):
        folder = with_old_checkpoint(tmp_path / str(number), "shards")
        edit_json(folder / INDEX, lambda index, name=name: index["weight_map"].update(x=name))
        assert seed_of(saved(folder, seed=1, overwrite=True)) == 1
        assert outside.exists() and (folder / "config.json").exists()


def test_overwriting_a_link_leaves_what_it_pointed_to(tmp_path):
    blob = saved(tmp_path / "blobs" / "a.safetensors")
    (tmp_path / "model.safetensors").symlink_to(blob)
    assert seed_of(saved(tmp_path, seed=1, overwrite=True)) == 1
    assert seed_of(blob) == 0


def test_a_folder_without_hard_links_keeps_the_tagged_names(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    count = len(names_in(saved(tmp_path, per_rank=True)))
    assert seed_of(saved(tmp_path, seed=1, per_rank=True, overwrite=True)) == 1
    assert len(names_in(tmp_path)) == count


def test_two_saves_cannot_run_in_one_folder(tmp_path, monkeypatch):
    append = NewFile.append

    def save_meanwhile(file, data):
        with pytest.raises(BlockingIOError, match="Another save"):
            saved(tmp_path, seed=2, overwrite=True)
        append(file, data)

    monkeypatch.setattr(NewFile, "append", save_meanwhile)
    assert seed_of(saved(tmp_path, seed=1)) == 1


@pytest.mark.parametrize(
    ("old", "first", "second"),
    [("single", "shards", "shards"), ("shards", "single", "single"), ("ranks", "ranks", "single")],
)
@pytest.mark.parametrize("second_waits", [False, True])
def test_without_locks_no_save_commits_the_files_of_another(
    tmp_path, monkeypatch, old, first, second, second_waits
):
    """A second save begins at each step of a first. It ends at once, or stops half-way for it."""

    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    clean, outcomes = sorted([*names_in(saved(tmp_path / "c", **KINDS[second])), *OTHERS]), set()
    original = with_old_checkpoint(tmp_path / "old", old)

    def race(step, pool):
        folder, counts = linked_copy(original, tmp_path / str(step)), itertools.count()
        has_stopped, may_go_on, rivals = threading.Event(), threading.Event(), []

        def before_a_change():
            if threading.current_thread() is not threading.main_thread():
                sizes = [file.stat().st_size for file in folder.glob(".*/*/*.safetensors")]
                if second_waits and sizes == [0]:
                    has_stopped.set()
                    may_go_on.wait()
            elif next(counts) == step:
                rivals.append(pool.submit(saved, folder, 2, overwrite=True, **KINDS[second]))
                rivals[0].add_done_callback(lambda _: has_stopped.set())
                has_stopped.wait()

        with monkeypatch.context() as patch:
            before_each_change(patch, before_a_change)
            try:
                saved(folder, seed=1, overwrite=True, **KINDS[first])
                outcomes.add("saved")
            except BlockingIOError as error:
                assert "began while this one ran" in str(error)
                outcomes.add("ended")
            finally:
                seed = seed_of(folder)
                may_go_on.set()
            if rivals:
                rivals[0].result()
                assert seed is not None and (seed_of(folder), names_in(folder)) == (2, clean)
        return bool(rivals)

    with ThreadPoolExecutor(1) as pool:
        steps = sum(itertools.takewhile(bool, (race(step, pool) for step in itertools.count())))
    assert steps > 5 and outcomes == {"saved", "ended"}
