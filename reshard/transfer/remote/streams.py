"""Large results that are pulled straight into their memory, one window after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.sharding import Sharding

from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.programs import per_device
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import MAX_CHUNKS
from reshard.runtime.actions import ActionList, Allocate, Constant, Finish, Load, Wait
from reshard.runtime.chunks import zeros
from reshard.runtime.program import Computation, Program
from reshard.runtime.runner import Runner
from reshard.transfer.remote.download import Fetch
from reshard.transfer.remote.landing import Landing, Window


class Stream(NamedTuple):
    """A result that is a value of the snapshot, or a cast of one."""

    result: int
    target: TensorSpec
    fetches: Sequence[Fetch]

    @property
    def scratch_bytes(self) -> int:
        """What a window takes on a device, with its cast and the bits of that."""
        landing = self.fetches[0].landing
        elements = landing.plain.block_bytes // landing.spec.dtype.itemsize
        return landing.device_bytes + 2 * elements * self.target.dtype.itemsize


def windows_of(
    value: int,
    spec: TensorSpec,
    count: int,
    landing_of: Callable[[TensorSpec, tuple[int, ...]], Landing],
) -> Iterator[Fetch]:
    """Yield a value in at least `count` windows, or else in as many as it can have."""
    shape, count = spec.block_shape, min(count, MAX_CHUNKS)
    # The first dim that is long enough has the longest runs of memory.
    dim = next(dim for dim, length in enumerate(shape) if length >= min(count, max(shape)))
    width = max(shape[dim] // count, -(-shape[dim] // MAX_CHUNKS))
    for start in range(0, shape[dim], width):
        length = min(width, shape[dim] - start)
        landing = landing_of(spec, (*shape[:dim], length, *shape[dim + 1 :]))
        yield Fetch(value, landing, Window(dim, start, length))


def stream_runner(streams: Sequence[Stream], shardings: Sequence[Sharding]) -> Runner:
    """Return what takes the storage of each stream's result or None, and loads their fetches."""
    actions, put, fetches = ActionList(len(streams)), functools.cache(_put), 0
    blank = functools.cache(lambda spec, sharding: zeros([spec], [sharding]).compiled())
    for number, (stream, sharding) in enumerate(zip(streams, shardings, strict=True)):
        target = stream.target
        result = actions.add(Allocate(blank(target, sharding)), [number], 1)
        for fetch in stream.fetches:
            assert fetch.window
            window = actions.add(Load(fetches), results=1)
            start = actions.add(Constant(fetch.window.start, target.process_mesh), results=1)
            program = put(fetch.landing.plain, fetch.window.dim, target, sharding)
            result = actions.run(program, (*window, *start, *result))
            actions.add(Wait(), result)
            fetches += 1
        actions.add(Finish((stream.result,), target.block_bytes), result)
    return Runner(actions, (), "pull")


def _put(window: TensorSpec, dim: int, target: TensorSpec, sharding: Sharding) -> Program:
    """Return `(window, start, result) -> result`, which casts the window and writes it in place."""

    def put(new: Array, start: Array, block: Array) -> list[Array]:
        bits = to_bits(lax.convert_element_type(new, target.dtype))
        written = lax.dynamic_update_slice_in_dim(to_bits(block), bits, start, dim)
        return [from_bits(written, target.dtype)]

    function = per_device(put, target.process_mesh, (window, jax.P(), target), [target])
    return Computation("put", target.process_mesh, function, [sharding], donated=1).compiled()
