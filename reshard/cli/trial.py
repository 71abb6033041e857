"""One move run on made-up data, checked on every device and timed."""

from __future__ import annotations

import functools
import math
import os

import jax
import numpy as np

from reshard.checkpoint.format.stored import reduced
from reshard.cli.measuring import Timing, timings
from reshard.devices.simulation import simulate_devices
from reshard.hardware.options import Options
from reshard.hardware.platforms import expected_platform
from reshard.layout import dtypes
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import plan_move
from reshard.storage.host import HostArray
from reshard.tensor.dist_tensor import DistTensor, spec_of
from reshard.utils.units import format_bytes


def run_and_verify(source: TensorSpec, target: TensorSpec, options: Options) -> Timing:
    """Return how long the move takes. A wrong block raises."""
    count = max(*source.process_mesh.process_ids, *target.process_mesh.process_ids) + 1
    _check_memory(source, count * plan_move(source, target, options).peak_bytes)
    if expected_platform() == "cpu" or count > jax.device_count():
        simulate_devices(count)
    with jax.enable_x64(jax.dtypes.canonicalize_dtype(source.dtype) != source.dtype):
        terms = _terms(source)
        numbers = zip(source.process_mesh.process_ids, source.geometry.term_numbers, strict=True)
        blocks = {process: _block(terms[term], source, process) for process, term in numbers}
        tensor = DistTensor.from_local(blocks, source.dist_attr, source.shape)
        move = functools.partial(tensor.reshard, target.dist_attr, options=options)
        (timing,) = timings(lambda: move().block_until_ready(), repeats=3)
        exact = not (source.geometry.partial_axes or target.geometry.partial_axes)
        _verify(move(), reduced(terms, source.geometry.reduce_type), exact)
    return timing


def _check_memory(spec: TensorSpec, on_devices: int) -> None:
    on_host = math.prod(spec.shape) * spec.dtype.itemsize * (spec.geometry.terms + 1)
    needed = on_host + on_devices * (expected_platform() == "cpu")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise ValueError(
            f"Running this move takes {format_bytes(needed)} of memory, and this host has "
            f"{format_bytes(memory)}. Use a smaller shape or mesh, or 'reshard plan'."
        )


def _terms(spec: TensorSpec) -> list[HostArray]:
    """Return terms that differ, and are small enough to reduce exactly in any order."""
    rng, count = np.random.default_rng(0), spec.geometry.terms
    low, high = (
        (0, 2)
        if count > 1 or spec.dtype == np.bool_
        else (0, 2 ** min(dtypes.bits(spec.dtype) - 2, 7))
    )
    return [
        np.asarray(rng.integers(low, high, spec.shape, np.uint8)).astype(spec.dtype)
        for _ in range(count)
    ]


def _block(whole: HostArray, spec: TensorSpec, process: int) -> HostArray:
    for dim, piece in enumerate(spec.ranges(process)):
        whole = whole.take([index for run in piece for index in run], dim)
    return whole


def _verify(moved: DistTensor, whole: HostArray, exact: bool) -> None:
    spec, groups = spec_of(moved), dict[tuple[int, ...], list[int]]()
    for coordinates, process in np.ndenumerate(spec.process_mesh.mesh):
        place = tuple(
            c for axis, c in enumerate(coordinates) if axis not in spec.geometry.partial_axes
        )
        groups.setdefault(place, []).append(int(process))
    tolerance = 0 if exact else 2.0 ** -(dtypes.bits(spec.dtype) // 3)
    for processes in groups.values():
        got = reduced([np.asarray(moved.local(p)) for p in processes], spec.geometry.reduce_type)
        want = _block(whole, spec, processes[0])
        if got.shape != want.shape or not (
            got.tobytes() == want.tobytes()
            or np.allclose(got.astype(complex), want.astype(complex), tolerance, tolerance)
        ):
            raise RuntimeError(f"The block of process {processes[0]} is wrong after the move.")
