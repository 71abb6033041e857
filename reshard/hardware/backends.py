"""What is true of one of JAX's backends only. Other files read these fields, not the platform."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True, repr=False, cache_hash=True)
class Backend:
    """How XLA and its collectives behave on a platform. The defaults describe an accelerator."""

    platform: str
    devices_are_threads: bool = False
    """Threads take longer to meet the more there are, and share their host's one link."""
    is_hierarchical: bool = True
    """Whether its own all-gather and sums send each byte to a host only once."""
    takes_turns: bool = False
    """Whether two devices on different hosts that send to each other do so one after the other."""
    scatter_slows_links: bool = False
    """Whether, under `jax.distributed`, a small `psum_scatter` slows the collectives after it."""
    has_ragged_all_to_all: bool = True
    compiles_each_slice: bool = False
    """Whether every slice with a fixed start of its own is a kernel that is slow to compile."""
    splits_all_to_all: bool = False
    """Whether an all-to-all takes a buffer for each row, so that the rows are always copied."""
    widens_bfloat16: bool = False
    """Whether it sums and copies bfloat16 and float8 as wider floats."""
    slow_scratch_bytes: int | None = None
    """Scratch beyond this is mapped afresh on every call, which costs more than the move."""
    chunk_scratch_bytes: int = 0
    """The scratch to aim for when a move is cut into chunks for that reason."""
    uses_libraries: bool = False
    """Whether products and reductions are calls of a library, which takes buffers in one order."""
    loops_over_kernels: bool = False
    """Whether it runs as loops and as several passes what an accelerator has one kernel for."""
    runs_breadth_first: bool = False
    """Whether it runs every op as soon as its operands are there, whatever memory that takes."""
    copies_own_row: bool = False
    """Whether a collective's copy of a device's own share adds to its time."""
    launches_kernels: bool = True
    """Whether every pass has a fixed cost, and the compiler merges small collectives by itself."""
    overlaps: bool = True
    """Whether a collective can run while the device computes."""

    def __repr__(self) -> str:
        return repr(self.platform)


BACKENDS = {
    "cpu": Backend(
        platform="cpu",
        devices_are_threads=True,
        is_hierarchical=False,
        takes_turns=True,
        scatter_slows_links=True,
        has_ragged_all_to_all=False,
        compiles_each_slice=True,
        splits_all_to_all=True,
        widens_bfloat16=True,
        slow_scratch_bytes=24 << 20,
        chunk_scratch_bytes=6 << 20,
        uses_libraries=True,
        loops_over_kernels=True,
        runs_breadth_first=True,
        copies_own_row=True,
        launches_kernels=False,
        overlaps=False,
    ),
    "gpu": Backend(platform="gpu"),
    "tpu": Backend(platform="tpu"),
}


def as_backend(value: Backend | str) -> Backend:
    if isinstance(value, Backend):
        return value
    if not isinstance(value, str) or value not in BACKENDS:
        raise ValueError(f"backend is one of {tuple(BACKENDS)}, got {value!r}.")
    return BACKENDS[value]
