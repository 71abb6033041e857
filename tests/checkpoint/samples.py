"""Small checkpoints, and ways to make, read and damage files without the package."""

import functools
import json
import os
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

import reshard as rs
from reshard.tensor.dist_tensor import is_tensor, stored
from tests.support import assert_every_block_matches, holdings, mesh_of

RULES_FOLDER = Path(__file__).parents[2] / "examples" / "rules"
INDEX = "model.safetensors.index.json"
RANK_INDEX = "reshard.ranks.json"
PATTERNS = {"qkv": "S1(split=3,unit=2)", "rows": "S0", "*": "R"}
RULES_TEXT = "".join(f'"{pattern}" = {{ tp = "{text}" }}\n' for pattern, text in PATTERNS.items())


def tp(degree):
    return mesh_of(degree, names=["tp"])


def rules(degree):
    return rs.Rules(tp(degree), PATTERNS)


def random_bits(shape, dtype, seed=0):
    """Return any bit patterns at all, NaNs with payloads among them."""
    dtype = np.dtype(dtype)
    size, high = (int(np.prod(shape)) * dtype.itemsize), 2 if dtype == np.bool_ else 256
    return np.random.default_rng(seed).integers(0, high, size, np.uint8).view(dtype).reshape(shape)


def model(seed=0):
    return {
        "norm": random_bits((4,), ml_dtypes.bfloat16, seed),
        "qkv": random_bits((4, 18), np.float32, seed),
        "rows": random_bits((5, 4), np.int16, seed),
    }


def cast_by_jax(x, dtype):
    return np.asarray(_cast(dtype)(x))


@functools.cache
def _cast(dtype):
    """The older emitters that conftest.py may ask for round float8 otherwise than the default."""
    option = "xla_cpu_use_fusion_emitters"
    default = {option: True} if option in os.environ["XLA_FLAGS"] else None
    return jax.jit(lambda x: x.astype(dtype), compiler_options=default)


def fitting(values, dtype):
    """Return floats with 1 in place of each value that `dtype` has no counterpart of."""
    with np.errstate(all="ignore"):
        cast = cast_by_jax(values, dtype)
        fits = (np.isinf(cast) == np.isinf(values)) & (np.isnan(cast) == np.isnan(values))
    return np.where(fits, values, np.ones_like(values))


@functools.cache
def model_on_devices(seed):
    return rs.reshard(model(seed), rules(4))


def saved(path, seed=0, **options):
    """Save `model(seed)` from four devices, and return the path."""
    rs.save(model_on_devices(seed), path, **options)
    return path


def write_foreign_ranks(folder, values, source, name="rank{}.safetensors"):
    """Write per-rank files as another tool would: blocks only, and no metadata."""
    files = {}
    for key, value in values.items():
        for process, index, _, _ in holdings(value.shape, source.match(key)):
            files.setdefault(process, {})[key] = np.array(value[np.ix_(*index)], order="C")
    for process, blocks in files.items():
        (folder / name.format(process)).parent.mkdir(exist_ok=True, parents=True)
        save_file(blocks, folder / name.format(process))
    return folder


def read_plainly(*files):
    """Return each tensor's dtype code, shape and bytes, as the safetensors library finds them."""
    return {
        name: (found["dtype"], found["shape"], bytes(found["data"]))
        for file in files
        for name, found in safetensors.deserialize(file.read_bytes())
    }


def assert_files_hold(files, values):
    expected = dict(safetensors.deserialize(safetensors.numpy.save(values)))
    assert read_plainly(*files) == {
        name: (found["dtype"], found["shape"], bytes(found["data"]))
        for name, found in expected.items()
    }


def assert_holds(tensors, values):
    assert set(tensors) == set(values)
    for name, value in values.items():
        assert_every_block_matches(tensors[name], value)
        assert tensors[name].numpy().tobytes() == value.tobytes()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def edit_header(file, change):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def edit_json(file, change):
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))


def buffers_of(tree):
    """Return the addresses of a tree's memory on its devices."""
    arrays = (stored(x)[0] if is_tensor(x) else x for x in jax.tree.leaves(tree, is_tensor))
    return {shard.data.unsafe_buffer_pointer() for x in arrays for shard in x.addressable_shards}
