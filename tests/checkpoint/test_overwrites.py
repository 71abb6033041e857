import gc
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import reshard as rs
from reshard.checkpoint import load
from reshard.checkpoint.read import fill, open_files, overwrites
from reshard.checkpoint.write.new_files import NewFile
from reshard.cli import main
from tests.checkpoint.samples import (
    INDEX,
    assert_holds,
    model,
    model_on_devices,
    names_in,
    rules,
    saved,
)
from tests.checkpoint.test_atomic import (
    KINDS,
    before_each_change,
    linked_copy,
    seed_of,
    with_old_checkpoint,
)

OLD_KINDS = [*KINDS, "ranks without index"]


def interrupt_reads(patch, call):
    """Have `call(n)` run ahead of the nth opening or listing, unless `call` itself makes it."""
    count, busy = itertools.count(), threading.Lock()

    def before():
        if busy.acquire(blocking=False):
            try:
                call(next(count))
            finally:
                busy.release()

    for name in ("open", "glob", "iterdir", "exists"):
        real = getattr(Path, name)
        patch.setattr(Path, name, lambda *a, real=real, **k: (before(), real(*a, **k))[1])


def overwrite(folder, kind, seed=1):
    saved(folder, seed, overwrite=True, **KINDS[kind])


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("new", KINDS)
@pytest.mark.parametrize("old", OLD_KINDS)
def test_an_overwrite_at_any_step_of_a_load_gives_the_new_save(tmp_path, monkeypatch, old, new):
    original = with_old_checkpoint(tmp_path / "old", old)
    for step in itertools.count():
        folder, done = linked_copy(original, tmp_path / str(step)), []
        with monkeypatch.context() as patch:
            interrupt_reads(
                patch, lambda n, s=step, f=folder, d=done: n == s and d.append(overwrite(f, new))
            )
            seed = seed_of(folder)
        if not done:
            break
        assert seed == 1
    assert step > 5 and seed == 0


@pytest.mark.parametrize("new", KINDS)
@pytest.mark.parametrize("old", OLD_KINDS)
@pytest.mark.parametrize("reads_per_change", [1, 3, 7, 16])
def test_a_load_in_step_with_a_save_gives_one_of_the_two(
    tmp_path, monkeypatch, old, new, reads_per_change
):
    folder, reader = with_old_checkpoint(tmp_path / "x", old), threading.current_thread()
    may_change, has_stopped = threading.Semaphore(0), threading.Semaphore(0)
    is_over, seeds = threading.Event(), []

    def save():
        try:
            overwrite(folder, new)
        finally:
            is_over.set()
            has_stopped.release()

    def let_it_change(read):
        is_turn = threading.current_thread() is reader and read % reads_per_change == 0
        if is_turn and not is_over.is_set():
            may_change.release()
            has_stopped.acquire()

    before_each_change(monkeypatch, lambda: (has_stopped.release(), may_change.acquire()))
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save)
        has_stopped.acquire()
        interrupt_reads(monkeypatch, let_it_change)
        try:
            while not is_over.is_set():
                seeds.append(seed_of(folder))
        finally:
            may_change.release(1000)
    saving.result()
    assert set(seeds) <= {0, 1} and seeds == sorted(seeds) and seed_of(folder) == 1


def test_an_old_index_is_not_used_for_new_shards_of_the_same_names(tmp_path, monkeypatch):
    old, read_index, listed = model(0), open_files.read_index, []
    new = model(1) | {"sums": old["norm"]}
    rs.save(old, tmp_path, **KINDS["shards"])

    def read_and_overwrite(path):
        index = read_index(path)
        if not listed:
            rs.save(new, tmp_path, overwrite=True, **KINDS["shards"])
            listed.extend([index.files, read_index(path).files])
        return index

    monkeypatch.setattr(open_files, "read_index", read_and_overwrite)
    assert_holds(rs.load(tmp_path, rules(3)), new)
    assert listed[0] == listed[1]


def before_reading_data(patch, call):
    """Have `call(n)` run once the nth attempt at a load has opened the checkpoint."""
    count, read = itertools.count(), load.read
    patch.setattr(load, "read", lambda *arguments: (call(next(count)), read(*arguments))[1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_attempt_has_the_memory_of_the_first(tmp_path, monkeypatch, kind):
    storage, placed, counts = fill._storage, [], []  # noqa: SLF001

    def place(spec, blocks):
        placed.append(spec)
        if len(placed) == 2:
            overwrite(tmp_path, kind)
        return storage(spec, blocks)

    saved(tmp_path, **KINDS[kind])
    model_on_devices(1)  # These arrays stay alive, so they must count in both attempts.
    monkeypatch.setattr(fill, "_READ_AHEAD_BYTES", 1)
    monkeypatch.setattr(fill, "_storage", place)
    before_reading_data(monkeypatch, lambda _: counts.append(len(jax.live_arrays())))
    gc.collect()
    gc.disable()
    try:
        assert_holds(rs.load(tmp_path, rules(3)), model(1))
    finally:
        gc.enable()
    assert len(counts) == 2 and counts[1] <= counts[0]


@pytest.mark.parametrize("kind", KINDS)
def test_overwrites_without_end_are_reported_as_such(tmp_path, monkeypatch, kind):
    before_reading_data(monkeypatch, lambda n: overwrite(tmp_path, kind, n))
    with pytest.raises(OSError, match=f"overwritten .* {overwrites.ATTEMPTS} times in a row"):
        rs.load(saved(tmp_path, **KINDS[kind]), rules(3))


@pytest.mark.parametrize("change", [shutil.rmtree, lambda folder: overwrite(folder, "single")])
def test_a_path_that_goes_away_during_a_load_is_reported_as_such(tmp_path, monkeypatch, change):
    folder = saved(tmp_path / "x", **KINDS["shards"])
    before_reading_data(monkeypatch, lambda _: change(folder))
    with pytest.raises(FileNotFoundError, match="replaced or removed while it was being read"):
        rs.load(folder / INDEX, rules(3))


def test_a_link_that_moves_on_to_a_later_save_is_followed(tmp_path, monkeypatch):
    for seed in range(2):
        (tmp_path / f"to-{seed}").symlink_to(saved(tmp_path / str(seed), seed, per_rank=True))
    latest = tmp_path / "to-0"
    before_reading_data(monkeypatch, lambda n: n or (tmp_path / "to-1").replace(latest))
    assert_holds(rs.load(latest, rules(3)), model(1))


def test_other_files_of_the_folder_may_change(tmp_path, monkeypatch):
    saved(tmp_path, **KINDS["shards"])
    interrupt_reads(monkeypatch, lambda n: (tmp_path / "other.safetensors").write_text("x" * n))
    assert seed_of(tmp_path) == 0


def test_inspect_and_convert_start_again_too(tmp_path, monkeypatch, capsys):
    folder, append, appended = saved(tmp_path / "in", per_rank=True), NewFile.append, []
    with monkeypatch.context() as patch:
        interrupt_reads(patch, lambda n: n == 7 and overwrite(folder, "shards"))
        assert main(["inspect", str(folder)]) == 0
    assert "in 3 files" in capsys.readouterr().out

    def append_and_overwrite(file, data):
        appended.append(append(file, data))
        if len(appended) == 2:  # The header, and then the first tensor.
            overwrite(folder, "ranks", seed=2)

    monkeypatch.setattr(NewFile, "append", append_and_overwrite)
    assert main(["convert", str(folder), str(tmp_path / "out")]) == 0
    assert (seed_of(tmp_path / "out"), names_in(tmp_path / "out")) == (2, ["model.safetensors"])
