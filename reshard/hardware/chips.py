"""What each kind of device reaches of its peak rates. docs/machines.md gives the sources."""

from __future__ import annotations

import bisect
import enum
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np


class Kind(enum.Enum):
    """The collectives that have rates of their own. A reduce-scatter runs as a gather does."""

    GATHER = enum.auto()
    ALL_REDUCE = enum.auto()
    ALL_TO_ALL = enum.auto()
    PERMUTE = enum.auto()


class Curve(NamedTuple):
    """The time of a collective, as measured on links with some latency and bandwidth.

    Attributes:
        latencies: Its least time, as a multiple of that latency.
        received: Rising numbers of bytes that a device receives, from 0.
        carried: For each, what the link could carry at its peak in the further time.
    """

    latencies: float
    received: tuple[float, ...]
    carried: tuple[float, ...]

    def at_peak(self, size: float) -> float:
        """Return the bytes that take as long at the peak rate as `size` bytes do in fact."""
        if size >= self.received[-1]:
            return size * self.carried[-1] / self.received[-1]
        n = bisect.bisect(self.received, size)
        share = (size - self.received[n - 1]) / (self.received[n] - self.received[n - 1])
        return max(size, self.carried[n - 1] + share * (self.carried[n] - self.carried[n - 1]))


_AT_PEAK = Curve(1, (0, 1), (0, 1))
_BUFFERS = np.array([1 << n for n in range(20, 31, 2)])
"""The sizes of the measurements: 1 MiB, 4 MiB and so on, up to 1 GiB."""
_RECEIVED = {Kind.GATHER: 7 / 8, Kind.ALL_REDUCE: 7 / 4, Kind.ALL_TO_ALL: 7 / 8, Kind.PERMUTE: 1}
"""The share of such a buffer that each of 8 devices receives."""


def _curves(bandwidth: float, microseconds: Mapping[Kind, list[int]]) -> dict[Kind, Curve]:
    """Each list has the time of a small call, and then that of each buffer.

    Single measurements are noisy, so a parabola is fitted to the logarithms of size and rate.
    """
    quickest, curves = min(times[0] for times in microseconds.values()), {}
    for kind, (latency, *times) in microseconds.items():
        received = _BUFFERS * _RECEIVED[kind]
        slowness = np.log((np.array(times) - latency) * 1e-6 * bandwidth / received)
        fit = np.polynomial.Polynomial.fit(np.log(received), slowness, 2)
        carried = np.round(received * np.exp(fit(np.log(received))), -3)  # Alike on every host.
        curves[kind] = Curve(latency / quickest, (0, *received.tolist()), (0, *carried.tolist()))
    return curves


@attrs.frozen(kw_only=True, eq=False)
class Chip:
    """A kind of device. With the defaults, everything runs at the rates that the machine gives.

    Attributes:
        device_kinds: The words by which `jax.Device.device_kind` names it.
        curves: The collectives inside a host.
        network_share, memory_share, matmul_share: The shares of the peaks that are reached between
            hosts, by a kernel that only streams, and by a large bfloat16 matmul.
        matmul_speeds: Those of other number formats, as multiples of bfloat16's. float32 runs as
            "tf32" by default, and as "high" or "float32" at those precisions.
        launch_seconds, matmul_seconds: The fixed cost of a kernel, and of a matmul.
        host_rate: The bytes a second between a device and its host's memory, if that is another.
        hop_seconds: If a host is a torus, the latency of each link on the way.
        tile: The rows and columns of 32-bit words to which an array's last two dims are padded.
    """

    device_kinds: tuple[str, ...] = ()
    curves: Mapping[Kind, Curve] = attrs.field(factory=dict)
    network_share: float = 1
    memory_share: float = 1
    matmul_share: float = 1
    matmul_speeds: Mapping[str, float] = attrs.field(factory=dict)
    launch_seconds: float = 0
    matmul_seconds: float = 0
    host_rate: float | None = None
    hop_seconds: float | None = None
    tile: tuple[int, int] | None = None

    def curve(self, kind: Kind | None) -> Curve:
        return self.curves.get(kind, _AT_PEAK) if kind else _AT_PEAK


_H100 = Chip(
    device_kinds=("H100", "H200", "H800"),
    curves=_curves(4.5e11, {
        Kind.GATHER: [21, 31, 47, 82, 214, 729, 2730],
        Kind.ALL_REDUCE: [20, 52, 69, 145, 380, 1262, 4721],
        Kind.ALL_TO_ALL: [25, 37, 37, 106, 219, 759, 2797],
        Kind.PERMUTE: [21, 31, 54, 153, 573, 1018, 3697],
    }),
    network_share=0.9,
    memory_share=0.85,
    matmul_share=780 / 989,
    matmul_speeds={"float8": 2, "int8": 2, "tf32": 403 / 780, "float32": 0.068, "float64": 0.068},
    launch_seconds=2e-6,
    matmul_seconds=5e-6,
    host_rate=5e10,
)  # fmt: skip

CHIPS = {
    "cpu": Chip(),
    "a100": attrs.evolve(
        _H100,
        device_kinds=("A100", "A800"),
        host_rate=2.5e10,
        matmul_speeds={"int8": 2, "tf32": 0.5, "float32": 0.0625, "float64": 0.0625},
    ),
    "h100": _H100,
    "b200": attrs.evolve(
        _H100,
        device_kinds=("B200", "B300"),
        curves=_curves(9e11, {
            Kind.GATHER: [32, 36, 43, 60, 162, 433, 1590],
            Kind.ALL_REDUCE: [42, 49, 83, 131, 314, 843, 3115],
            Kind.ALL_TO_ALL: [36, 43, 53, 76, 165, 459, 1563],
            Kind.PERMUTE: [25, 34, 57, 142, 507, 625, 2032],
        }),
        matmul_share=1417 / 2250,
        matmul_speeds={
            "float8": 2765 / 1417, "int8": 2, "tf32": 758 / 1417, "float32": 0.033, "float64": 0.016
        },
    ),
    "tpu-v5e": Chip(
        device_kinds=("TPU v5 lite", "TPU v5e"),
        matmul_speeds={"int8": 2, "high": 1 / 3, "float32": 1 / 6, "float64": 1 / 6},
        host_rate=1.25e10,
        hop_seconds=1e-6,
        tile=(8, 128),
    ),
}  # fmt: skip
CHIPS |= {"gpu": CHIPS["a100"], "tpu": CHIPS["tpu-v5e"]}  # For a device of an unknown kind.
