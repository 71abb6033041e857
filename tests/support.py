"""A model of layouts in plain NumPy that shares no code with the package, and checks on it."""

import itertools
import math
import re
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np

import reshard as rs
from reshard.runtime import runner
from reshard.tensor.dist_tensor import wrap

FEWEST_BYTES = rs.Options(topology=rs.Topology(latency=0))
REDUCE = {
    "sum": np.sum,
    "avg": np.mean,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
    "any": np.any,
    "all": np.all,
}


def mesh_of(*shape, first=0, names=None):
    return rs.ProcessMesh(first + np.arange(math.prod(shape)).reshape(shape), names)


def attr(mesh, text):
    return rs.TensorDistAttr(mesh, text)


def layouts(mesh, ndim, partial=()):
    """Every layout of plain cuts, with `partial` as further words such as "P"."""
    words = ["R", *(f"S{dim}" for dim in range(ndim)), *partial]
    return [attr(mesh, list(row)) for row in itertools.product(words, repeat=mesh.ndim)]


def counting(*shape, dtype=np.float32):
    return (1 + np.arange(math.prod(shape))).reshape(shape).astype(dtype)


def piece_of(index, shard, parts, at):
    sections = np.split(
        index, np.cumsum(shard.sections)[:-1] if shard.sections else shard.split_factor
    )
    if shard.sizes:
        return np.concatenate([np.split(s, np.cumsum(shard.sizes))[at] for s in sections])
    steps = [math.ceil(len(section) / shard.unit / parts) * shard.unit for section in sections]
    return np.concatenate([s[at * n :][:n] for s, n in zip(sections, steps, strict=True)])


def holdings(shape, layout):
    """Yield (process, its indices per dim, its Partial coordinates, its other coordinates)."""
    mesh, placements = layout.process_mesh, layout.placements
    cuts = sorted((p.shard_order, axis) for axis, p in enumerate(placements) if p.is_shard())
    for coordinates, process in np.ndenumerate(mesh.mesh):
        index = [np.arange(length) for length in shape]
        for _, axis in cuts:
            shard = placements[axis]
            index[shard.dim] = piece_of(
                index[shard.dim], shard, mesh.shape[axis], coordinates[axis]
            )
        pairs = list(zip(coordinates, placements, strict=True))
        term = tuple(c for c, p in pairs if p.is_partial())
        yield int(process), index, term, tuple(c for c, p in pairs if not p.is_partial())


def reduce_terms(terms, layout):
    """Reduce in exact or double arithmetic, and round once."""
    name = next(iter(layout.partial_status.values()), None)
    if name is None:
        return terms[0]
    dtype, stack = terms[0].dtype, np.stack(terms)
    if name == "avg" and jnp.issubdtype(dtype, jnp.integer):
        total = np.asarray(stack.astype(np.int64 if dtype.itemsize < 8 else object).sum(0))
        return np.asarray(np.sign(total) * (abs(total) // len(terms))).astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        stack = stack.astype(np.complex128 if dtype.kind == "c" else np.float64)
    return np.asarray(REDUCE[name](stack, axis=0)).astype(dtype)


def from_terms(term_of, shape, layout):
    """Return a tensor whose Partial terms are successive results of `term_of`, and its value."""
    terms = defaultdict(term_of)
    blocks = {p: terms[term][np.ix_(*index)] for p, index, term, _ in holdings(shape, layout)}
    tensor = rs.DistTensor.from_local(blocks, layout, shape)
    return tensor, reduce_terms(list(terms.values()), layout)


def random_tensor(shape, layout, dtype=np.float32, seed=0):
    """Return a tensor with rubbish in its padding, and its value. Partial terms all differ."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    small = layout.is_partial() or jnp.dtype(dtype).itemsize == 1
    high = 2 if dtype == np.bool_ else 3 if small else 250
    low = 0 if dtype.kind in "ub" else 1 - high
    tensor, whole = from_terms(
        lambda: np.asarray(rng.integers(low, high, shape)).astype(dtype), shape, layout
    )
    return with_nan_padding(tensor), whole


def with_nan_padding(tensor):
    """Return the tensor with NaN, or 7 if its dtype has none, in all of its padding."""
    storage = tensor.storage
    if not storage.size:
        return tensor
    rubbish = np.array(np.nan if jnp.issubdtype(storage.dtype, jnp.inexact) else 7)
    held = {jax.devices()[p]: index for p, index, _, _ in holdings(tensor.shape, tensor.dist_attr)}
    shards = []
    for shard in storage.addressable_shards:
        data, inside = np.asarray(shard.data), (..., *(slice(len(i)) for i in held[shard.device]))
        filled = np.full(data.shape, rubbish.astype(storage.dtype))
        filled[inside] = data[inside]
        shards.append(jax.device_put(filled, shard.device))
    storage = jax.make_array_from_single_device_arrays(storage.shape, storage.sharding, shards)
    return with_storage(tensor, storage)


def with_storage(tensor, storage):
    spec = rs.TensorSpec(tensor.shape, tensor.dtype, tensor.dist_attr)
    return wrap(storage, spec, tensor.process_mesh.explicit_axes)


def assert_every_block_matches(tensor, whole, rtol=0):
    """Look at every device: its place, its block, and that replicas are the same bits."""
    assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype)
    storage = tensor.storage
    ids = tensor.process_mesh.process_ids
    if not storage.size:
        for process, index, _, _ in holdings(whole.shape, tensor.dist_attr):
            assert tensor.local(process).shape == tuple(map(len, index))
        return
    assert storage.devices() == {jax.devices()[process] for process in ids}
    shards = {shard.device: np.asarray(shard.data) for shard in storage.addressable_shards}
    groups, replicas = defaultdict(list), {}
    for process, index, term, rest in holdings(whole.shape, tensor.dist_attr):
        shard = shards[jax.devices()[process]]
        block = shard.reshape(shard.shape[len(term) :])[tuple(slice(len(i)) for i in index)]
        key = (term, *map(tuple, index))
        assert replicas.setdefault(key, block.tobytes()) == block.tobytes()
        groups[rest].append((np.asarray(block), np.asarray(whole[np.ix_(*index)])))
    for group in groups.values():
        got, want = reduce_terms([block for block, _ in group], tensor.dist_attr), group[0][1]
        assert got.shape == want.shape
        if got.tobytes() != want.tobytes():
            wide = np.complex128 if jnp.issubdtype(want.dtype, jnp.inexact) else None
            got, want = (x.astype(wide) if wide else x for x in (got, want))
            if rtol and wide:
                np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol)
            else:
                np.testing.assert_array_equal(got, want)


def collectives_in(function, *arguments):
    """Return the collectives in the StableHLO of `function`, before XLA merges any."""
    text = jax.jit(function).lower(*arguments).as_text()
    kinds = "all_gather|all_reduce|reduce_scatter|all_to_all|collective_permute"
    return re.findall(rf"stablehlo\.({kinds})", text)


def before_each_send(monkeypatch, hook):
    """Call `hook(number, arrays)` whenever some arrays are about to leave for another mesh."""
    numbers, stacked_on = itertools.count(), runner.stacked_on

    def watched(mesh, arrays):
        if mesh.dim_names == ("union",):
            hook(next(numbers), arrays)
        return stacked_on(mesh, arrays)

    monkeypatch.setattr(runner, "stacked_on", watched)


def compiled_computations(monkeypatch):
    """Return a dict that gets the executable of each program between meshes, when it first runs."""
    found, real = {}, jax.jit

    def jit(function, **options):
        program = real(function, **options)
        if "donate_argnames" not in options:
            return program

        def call(*arguments):
            if program not in found:
                found[program] = program.lower(*arguments).compile()
            return program(*arguments)

        return call

    monkeypatch.setattr(jax, "jit", jit)
    return found
