"""Loading, saving and converting real checkpoints.

It downloads GPT-2 and SmolLM2-135M, needs 6 GB in the temporary folder, and reads peak memory
and bytes written from /proc, so it runs on Linux. Every measurement has a fresh process.

`python -m benchmarks.checkpoints` measures only how long a background save stalls training.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import reshard as rs
from benchmarks.timing import interleaved, ms, table
from reshard.cli import main

RULES = Path(__file__).parent.parent / "examples" / "rules"
MODELS = {"openai-community/gpt2": "gpt2.toml", "HuggingFaceTB/SmolLM2-135M-Instruct": "llama.toml"}
LAYOUTS = {"8, rows": ((1, 8), 0), "8, columns": ((1, 8), -1), "2x4, columns": ((2, 4), -1)}
OURS, WHOLE, ORBAX = "rs.load", "read whole, device_put", "Orbax"
SAVE, PER_RANK, LIBRARY = "rs.save", "rs.save, per rank", "device_get, safetensors"
MIB, COPIES = 1 << 20, 4


def measure() -> str:
    from huggingface_hub import hf_hub_download

    files = {name: Path(hf_hub_download(name, "model.safetensors")) for name in MODELS}
    gpt2 = files["openai-community/gpt2"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        loading = _loading_table(gpt2, folder / "orbax")
        saving = _saving_table(gpt2, folder / "saved")
        stalling = _isolated(_stall_table, gpt2, folder / "steps")
        converting = _converting_table(gpt2, folder)
        trips = [[m, *_isolated(_round_trip, files[m], r, folder / r)] for m, r in MODELS.items()]
    return "\n\n".join(
        [
            "GPT-2 is loaded onto 8 simulated devices, from a file that the system has cached, in "
            "even layouts that the peers can express too. One peer reads the whole file and calls "
            "`jax.device_put`. The other is Orbax, which reads its own format. Times are medians "
            "of 6 runs that take turns, each in a fresh process. The peak is the most memory that "
            "the process takes for the load, over the size of all devices' blocks. Every result "
            "is compared bit for bit with the original.",
            loading,
            "GPT-2 is saved from 8 devices, cut by rows, to a local disk. Each time includes the "
            "wait for the disk, and is the median of 4 runs that take turns, each in a fresh "
            "process. Written counts the bytes passed to the system's write calls, which Orbax "
            "compresses first.",
            saving,
            "GPT-2 is saved in the background by Orbax's `CheckpointManager`, from 8 devices. The "
            "stall is the time until `save` returns, as the median of 21 saves that take turns, "
            "each after a donated step. The uneven layouts are those of `gpt2.toml`, with fused "
            "weights and a vocabulary that does not divide. Simulated devices hand over their "
            "memory without a copy, so this is all overhead; real devices add their transfer.",
            stalling,
            "`reshard convert` rewrites a checkpoint as a file for each tensor-parallel (TP) rank, "
            f"or merges those again. With {COPIES} copies of GPT-2 in one checkpoint, its peak "
            "memory should still be about that of the largest tensor.",
            converting,
            "For a round trip, a model is loaded on 2x4 devices, saved, loaded on 3 devices, saved "
            "per rank at TP 4, converted to TP 2 and merged:",
            table(["Model", "Tensors", "Bit-identical in plain safetensors"], trips),
        ]
    )


def _loading_table(file: Path, orbax: Path) -> str:
    _isolated(_save_for_orbax, file, orbax)
    ways, rows = (OURS, WHOLE, ORBAX), []
    for layout in LAYOUTS:
        samples: dict[str, list[tuple[float, float]]] = {way: [] for way in ways}
        # A run's speed depends on the memory that the one before freed, so every order is used.
        for order in itertools.permutations(ways):
            for way in order:
                samples[way].append(_isolated(_load, file, orbax, layout, way))
        ours, *peers = (statistics.median(t for t, _ in samples[way]) for way in ways)
        peaks = [f"{max(peak for _, peak in samples[way]):.2f}x" for way in ways]
        rows.append([layout, f"{ours:.2f} s", *(f"{peer / ours:.2f}x" for peer in peers), *peaks])
    columns = ["Layout", OURS, f"Speed-up over {WHOLE}", f"over {ORBAX}"]
    return table([*columns, f"Peak / held by devices: {OURS}", WHOLE, ORBAX], rows)


def _loader(file: Path, orbax: Path, layout: str, way: str) -> Callable[[], dict[str, jax.Array]]:
    """Return a function that loads with each tensor cut on the layout's dim, or else its last."""
    (shape, dim), targets, structs = LAYOUTS[layout], {}, {}
    mesh = rs.ProcessMesh(np.arange(8).reshape(shape))
    devices = jax.sharding.Mesh(np.reshape(jax.devices()[:8], shape), ("dp", "tp"))
    with safe_open(file, "numpy") as opened:
        for name in opened.keys():  # noqa: SIM118
            lengths = opened.get_slice(name).get_shape()
            cut = (dim if lengths[dim] % 8 == 0 else -1) % len(lengths)
            targets[name] = rs.TensorDistAttr(mesh, f"R,S{cut}")
            sharding = jax.NamedSharding(devices, jax.P(*[None] * cut, "tp"))
            structs[name] = jax.ShapeDtypeStruct(lengths, np.float32, sharding=sharding)
    if way == OURS:
        return lambda: {name: t.to_jax() for name, t in rs.load(file, targets).items()}
    if way == WHOLE:
        return lambda: jax.device_put(load_file(file), {n: s.sharding for n, s in structs.items()})
    import orbax.checkpoint as ocp

    return functools.partial(ocp.StandardCheckpointer().restore, orbax, structs)


def _save_for_orbax(file: Path, orbax: Path) -> None:
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(orbax, _loader(file, orbax, next(iter(LAYOUTS)), WHOLE)())


def _load(file: Path, orbax: Path, layout: str, way: str) -> tuple[float, float]:
    """Return the seconds of one load, and its peak memory over what the devices hold."""
    loader = _loader(file, orbax, layout, way)
    idle, start = _memory("VmRSS"), time.perf_counter()
    tree = jax.block_until_ready(loader())
    seconds, peak = time.perf_counter() - start, _memory("VmHWM") - idle
    shards = {name: array.addressable_shards for name, array in tree.items()}
    with safe_open(file, "numpy") as opened:
        for name in opened.keys():  # noqa: SIM118
            value = opened.get_tensor(name)
            for shard in shards[name]:
                _require_same(np.asarray(shard.data), value[shard.index], name)
    return seconds, peak / sum(shard.data.nbytes for group in shards.values() for shard in group)


def _saving_table(file: Path, folder: Path) -> str:
    ways = (SAVE, PER_RANK, LIBRARY, ORBAX)
    samples: dict[str, list[tuple[float, float, float]]] = {way: [] for way in ways}
    for turn in range(len(ways)):
        for way in np.roll(ways[:: -1 if turn % 2 else 1], turn // 2 * 2).tolist():
            samples[way].append(_isolated(_save, file, folder, way))
            shutil.rmtree(folder)
    medians = {way: np.median(found, axis=0) for way, found in samples.items()}
    rows = [
        [way, f"{seconds:.2f} s", *(f"{x:.2f}x" for x in (seconds / medians[SAVE][0], *ratios))]
        for way, (seconds, *ratios) in medians.items()
    ]
    return table(["Saver", "Time", f"Time / {SAVE}", "Written / data", "Extra peak / data"], rows)


def _save(file: Path, folder: Path, way: str) -> tuple[float, float, float]:
    """Return the seconds of one save, and the bytes written and the peak memory over the data."""
    import orbax.checkpoint as ocp

    arrays = jax.block_until_ready(_loader(file, folder, next(iter(LAYOUTS)), OURS)())
    tensors = {name: rs.DistTensor.from_jax(array) for name, array in arrays.items()}
    checkpointer = ocp.StandardCheckpointer()
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of the load.
    idle, before, start = _memory("VmRSS"), _bytes_written(), time.perf_counter()
    if way == ORBAX:
        checkpointer.save(folder, arrays)
        checkpointer.wait_until_finished()
    elif way == LIBRARY:
        folder.mkdir()
        save_file(jax.device_get(arrays), folder / "model.safetensors")
    else:
        rs.save(tensors, folder, per_rank=way == PER_RANK)
    os.sync()
    seconds, written = time.perf_counter() - start, _bytes_written() - before
    peak, size = _memory("VmHWM") - idle, sum(array.nbytes for array in arrays.values())
    back = checkpointer.restore(folder, arrays) if way == ORBAX else rs.load(folder, like=arrays)
    for name, array in arrays.items():
        _require_same(np.asarray(back[name]), np.asarray(array), name)
    return seconds, written / size, peak / size


def _stall_table(file: Path, folder: Path) -> str:
    import orbax.checkpoint as ocp

    from reshard.orbax import Restore, Save

    arrays = _loader(file, folder, next(iter(LAYOUTS)), OURS)()
    rules = rs.Rules.from_toml(RULES / "gpt2.toml", rs.ProcessMesh(range(8), ["tp"]))
    even = {name: rs.DistTensor.from_jax(array).dist_attr for name, array in arrays.items()}
    states = {
        "Orbax, plain arrays": arrays,
        "reshard.orbax, even layouts": rs.load(file, even),
        "reshard.orbax, uneven layouts": rs.load(file, rules),
    }
    peer, options = next(iter(states)), ocp.CheckpointManagerOptions(max_to_keep=1)
    managers = {
        way: ocp.CheckpointManager(folder / str(n), options=options) for n, way in enumerate(states)
    }
    steps: dict[str, Any] = {
        way: rs.spmd(_unchanged, rs.like(0), donate_argnums=0) for way in states
    }
    steps[peer] = jax.jit(_unchanged, donate_argnums=0)
    numbers = itertools.count()

    def train() -> None:
        for way, manager in managers.items():
            manager.wait_until_finished()
            states[way] = jax.block_until_ready(steps[way](states[way]))

    def save(way: str) -> None:
        args = (ocp.args.StandardSave if way == peer else Save)(states[way])
        managers[way].save(next(numbers), args=args)

    stalls = interleaved({way: functools.partial(save, way) for way in states}, 21, train)
    original = load_file(file)
    for way, manager in managers.items():
        manager.close()
        back = ocp.CheckpointManager(manager.directory).restore(None, args=Restore(original))
        for name, value in original.items():
            _require_same(back[name], value, f"{name} of {way}")
    rows = [[way, ms(seconds), f"{seconds / stalls[peer]:.2f}x"] for way, seconds in stalls.items()]
    return table(["Saver", "Stall", "Stall / Orbax's"], rows)


def _unchanged(state: Any) -> Any:
    return jax.tree.map(lambda x: x * 1, state)


def _converting_table(file: Path, folder: Path) -> str:
    values, rows = load_file(file), []
    largest, size = max(v.nbytes for v in values.values()), sum(v.nbytes for v in values.values())
    split, merge = {"split to TP 4": "tp=4"}, {"merge": "tp=1"}
    for copies, steps in ((1, split | {"TP 4 to 2": "tp=2"} | merge), (COPIES, split | merge)):
        source = _repeated(values, copies, folder / "source")
        for step, mesh in steps.items():
            peak, seconds = _isolated(_convert, source, folder / mesh, "gpt2.toml", mesh)
            shutil.rmtree(source)
            source, label = folder / mesh, f"GPT-2 x{copies}, {copies * size / MIB:.0f} MiB"
            rows.append([label, step, f"{seconds:.1f} s", f"{peak / largest:.2f}x"])
        _require_holds(source, {f"{n}.{k}": v for n in range(copies) for k, v in values.items()})
        shutil.rmtree(source)
    return table(["Checkpoint", "reshard convert", "Time", "Peak / largest tensor"], rows)


def _repeated(values: dict[str, np.ndarray], copies: int, folder: Path) -> Path:
    folder.mkdir()
    weight_map = {}
    for copy in range(copies):
        named = {f"{copy}.{name}": value for name, value in values.items()}
        save_file(named, folder / f"{copy}.safetensors")
        weight_map |= dict.fromkeys(named, f"{copy}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def _convert(source: Path, target: Path, rules: str, mesh: str) -> tuple[int, float]:
    command = ["convert", source, target, "--rules", RULES / rules, "--mesh", mesh]
    idle, start = _memory("VmRSS"), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if main(list(map(str, command))):
            raise RuntimeError(f"{command} failed.")
    return _memory("VmHWM") - idle, time.perf_counter() - start


def _round_trip(file: Path, name: str, folder: Path) -> tuple[int, str]:
    def rules(*shape: int) -> rs.Rules:
        ids = np.arange(np.prod(shape)).reshape(shape)
        return rs.Rules.from_toml(RULES / name, rs.ProcessMesh(ids, ["dp", "tp"][-len(shape) :]))

    rs.save(rs.load(file, rules(2, 4)), folder / "whole")
    on_three = rs.load(folder / "whole", rules(3))
    rs.save(rs.reshard(on_three, rules(4)), folder / "tp4", per_rank=True)
    _convert(folder / "tp4", folder / "tp2", name, "tp=2")
    _convert(folder / "tp2", folder / "merged", name, "tp=1")
    original = load_file(file)
    _require_holds(folder / "merged", original)
    return len(original), "yes"


def _require_holds(folder: Path, expected: dict[str, np.ndarray]) -> None:
    missing = dict(expected)
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as opened:
            for name in opened.keys():  # noqa: SIM118
                _require_same(opened.get_tensor(name), missing.pop(name), name)
    if missing:
        raise RuntimeError(f"{folder} lacks {list(missing)}.")


def _require_same(got: np.ndarray, want: np.ndarray, name: str) -> None:
    bits = f"u{want.itemsize}"
    if got.dtype != want.dtype or not np.array_equal(got.view(bits), want.view(bits)):
        raise RuntimeError(f"{name} differs from the original.")


def _isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["reshard.cli", "orbax.checkpoint"])
    with ProcessPoolExecutor(1, context, rs.simulate_devices, (8,)) as pool:
        return pool.submit(function, *arguments).result()


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _bytes_written() -> int:
    return int(re.findall(r"wchar:\s*(\d+)", Path("/proc/self/io").read_text())[0])


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    rs.simulate_devices(8)
    with tempfile.TemporaryDirectory() as place:
        gpt2 = Path(hf_hub_download("openai-community/gpt2", "model.safetensors"))
        print(_stall_table(gpt2, Path(place)))
