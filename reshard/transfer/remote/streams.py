"""Large results that are pulled and made one window after another, straight into their memory."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import jax
from jax import Array, lax
from jax.sharding import Sharding

from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import per_device
from reshard.hardware.options import Options
from reshard.ir.graph import Graph
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import MAX_CHUNKS
from reshard.planner.routing import PlanContext
from reshard.rules.slicing import with_length
from reshard.runtime.actions import ActionList, Allocate, Constant, Finish, Load, Wait
from reshard.runtime.chunks import zeros
from reshard.runtime.program import Computation, Program
from reshard.runtime.runner import Runner
from reshard.transfer.actions import TransferActions
from reshard.transfer.batches import batches_of
from reshard.transfer.expressions import Expression, Template, expressions_of, template_of
from reshard.transfer.jobs import NamedSpec, jobs_of
from reshard.transfer.remote.download import Fetch
from reshard.transfer.remote.landing import Landing, Window, wanted_layouts
from reshard.transfer.remote.recipe import CAST
from reshard.transfer.results import Result

_WINDOW_BYTES = 16 << 20
_WINDOWS_IN_A_LIMIT = 8
"""A window may be on a device several times: as pulled, while it is gathered, and as it is made."""


class WindowMaker(NamedTuple):
    """Makes the windows of one length of a result.

    Attributes:
        inputs: How each value that it reads lands, and in which dim of that the window lies.
        spec: That of what it makes. It may still have to be cast.
        runner: Runs its ops, if it has any but that cast.
    """

    inputs: Sequence[tuple[Landing, int | None]]
    spec: TensorSpec
    runner: Runner | None
    scratch_bytes: int

    def made(self, load: Callable[[int], Array]) -> Array:
        if self.runner is None:
            return load(0)
        storages: list[Array] = []
        self.runner.run([None], lambda _, made: storages.extend(made), load)
        return storages[0]


class Stream(NamedTuple):
    """One result, as its windows.

    Attributes:
        values: The number in the snapshot of each input of the makers.
    """

    result: int
    target: TensorSpec
    values: Sequence[int]
    windows: Sequence[tuple[Window, WindowMaker]]

    def fetches(self, number: int) -> list[Fetch]:
        """Return what one of its windows reads."""
        window, maker = self.windows[number]
        return [
            Fetch(value, landing, None if dim is None else window._replace(dim=dim))
            for value, (landing, dim) in zip(self.values, maker.inputs, strict=True)
        ]

    @property
    def scratch_bytes(self) -> int:
        return _scratch_bytes(self.windows, self.target)


def _scratch_bytes(windows: Sequence[tuple[Window, WindowMaker]], target: TensorSpec) -> int:
    """Return what a window takes on a device, with its cast and the bits of that."""
    return max(
        maker.scratch_bytes + 2 * math.prod(maker.spec.block_shape) * target.dtype.itemsize
        for _, maker in (windows[0], windows[-1])
    )


class StreamPlanner:
    """Finds the streams of a pull. Equal layers share their windows."""

    def __init__(
        self,
        landing_of: Callable[[TensorSpec, tuple[int, ...]], Landing],
        options: Options,
        now: PlanContext,
    ) -> None:
        self._landing_of, self._now, self._limit = landing_of, now, options.max_scratch_bytes
        self._options = attrs.evolve(options, max_scratch_bytes=None)
        share = _WINDOW_BYTES if self._limit is None else self._limit // _WINDOWS_IN_A_LIMIT
        self._window_bytes = max(min(share, _WINDOW_BYTES), 1)

    def is_large(self, result: Result) -> bool:
        """Whether a result takes more than a window, and can be written in place."""
        spec, is_offloaded = result.spec, result.location.host_memory
        is_plain = spec.ndim and not spec.geometry.partial_axes and not is_offloaded
        return bool(is_plain) and spec.block_bytes > self._window_bytes

    def streams(self, roots: Sequence[Expression], results: Sequence[Result]) -> Iterator[Stream]:
        """Yield the large results that are the only readers of their values."""
        earlier: dict[Expression, int] = {}
        templates: dict[int, Template] = {}
        for number in sorted(range(len(roots)), key=lambda n: roots[n].number):
            templates[number] = template_of(roots[number], earlier)
            earlier.setdefault(roots[number], number)
        reads = [(n, node) for n, template in templates.items() for node in template.inputs]
        tied = {n for n, node in reads if earlier.get(node, n) != n or node.picks}
        readers = collections.Counter(node.source for n, node in reads if earlier.get(node, n) == n)
        known: dict[object, Any] = {}
        for number, template in templates.items():
            values = [node.source for node in template.inputs if node.source is not None]
            is_alone = values and number not in tied and all(readers[v] == 1 for v in values)
            if is_alone and self.is_large(results[number]):
                if (key := (template.key, target := results[number].spec)) not in known:
                    known[key] = self._windows_within_limit(template.graph(), target)
                if known[key]:
                    yield Stream(number, target, values, known[key])

    def _windows_within_limit(
        self, graph: Graph, target: TensorSpec
    ) -> Sequence[tuple[Window, WindowMaker]]:
        """Return the fewest windows that fit, or else the most that there can be."""
        count, most = -(-target.block_bytes // self._window_bytes), max(target.block_shape)
        while True:
            windows = self._windows(graph, target, min(count, MAX_CHUNKS))
            if not windows or self._limit is None or count >= min(most, MAX_CHUNKS):
                return windows
            if _scratch_bytes(windows, target) <= self._limit:
                return windows
            count *= 2

    def _windows(
        self, graph: Graph, target: TensorSpec, count: int
    ) -> Sequence[tuple[Window, WindowMaker]]:
        # Of the dims that are long enough, the first has the longest runs of memory.
        shape = target.block_shape
        for dim in sorted(range(target.ndim), key=lambda dim: -min(shape[dim], count)):
            width = max(shape[dim] // count, -(-shape[dim] // MAX_CHUNKS))
            lengths = {
                start: min(width, shape[dim] - start) for start in range(0, shape[dim], width)
            }
            makers = {n: self._maker(graph, target, dim, n) for n in set(lengths.values())}
            windows = [
                (Window(dim, at, n), maker) for at, n in lengths.items() if (maker := makers[n])
            ]
            if len(windows) == len(lengths) > 1:
                return windows
        return ()

    def _maker(self, graph: Graph, target: TensorSpec, dim: int, length: int) -> WindowMaker | None:
        """Other ops than a cast need a dim that is uncut, and that passes through all of them."""
        if [op.name for op in graph.ops] in ([], [CAST]):
            spec = TensorSpec(target.shape, graph.inputs[0].dtype, target.dist_attr)
            landing = self._landing_of(spec, _replaced(target.block_shape, dim, length))
            return WindowMaker([(landing, dim)], landing.plain, None, landing.device_bytes)
        if target.geometry.dim_axes[dim] or not (found := with_length(graph, dim, length)):
            return None
        shorter, dims = found
        made = TensorSpec(_replaced(target.shape, dim, length), target.dtype, target.dist_attr)
        wanted, inputs, sources = wanted_layouts(shorter, [made]), [], []
        for whole, part, at in zip(graph.inputs, shorter.inputs, dims, strict=True):
            spec = wanted[part]
            if at is not None and spec.geometry.dim_axes[at]:
                return None
            landing = self._landing_of(
                TensorSpec(whole.shape, whole.dtype, spec.dist_attr), spec.block_shape
            )
            inputs.append((landing, at))
            sources.append(NamedSpec("", spec, False, landing.device_bytes))
        roots = expressions_of(shorter, range(len(sources)))
        jobs = jobs_of(roots, sources, [NamedSpec("", made, False)], self._options, self._now)
        (batch,) = batches_of(jobs, self._options)
        specs = [*(source.spec for source in sources), made]
        runner = TransferActions([batch], specs, [storage_sharding(made)]).runner(has_out=True)
        return WindowMaker(inputs, made, runner, batch.plan.scratch_bytes + made.block_bytes)


def _replaced(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def stream_runner(streams: Sequence[Stream], shardings: Sequence[Sharding]) -> Runner:
    """Return what takes each result's storage or None. It loads the windows of all, in order."""
    actions, put, windows = ActionList(len(streams)), functools.cache(_put), 0
    blank = functools.cache(lambda spec, sharding: zeros([spec], [sharding]).compiled())
    for number, (stream, sharding) in enumerate(zip(streams, shardings, strict=True)):
        target = stream.target
        result = actions.add(Allocate(blank(target, sharding)), [number], 1)
        for window, maker in stream.windows:
            made = actions.add(Load(windows), results=1)
            start = actions.add(Constant(window.start, target.process_mesh), results=1)
            program = put(maker.spec, window.dim, target, sharding)
            result = actions.run(program, (*made, *start, *result))
            actions.add(Wait(), result)
            windows += 1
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
