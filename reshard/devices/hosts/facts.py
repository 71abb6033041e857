"""What hosts compare, in words that an error can show."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import jax
import numpy as np

from reshard.devices.arrays import is_key
from reshard.hardware.options import Options
from reshard.layout.spec import TensorSpec
from reshard.utils import compat

Fact: TypeAlias = tuple[str, str]
"""A subject, such as "the shape of 'w'", and what this host takes it to be."""


def option_facts(options: Options) -> list[Fact]:
    values = {"topology": options.topology, **attrs.asdict(options, recurse=False)}
    return [(f"the option {name}", repr(value)) for name, value in values.items()]


def value_facts(named: Iterable[tuple[str, Any]]) -> list[Fact]:
    """Return the content of those values of which each host has a copy of its own."""
    return [(f"the value of {name}", content_of(x)) for name, x in named if _is_own_copy(x)]


def content_of(x: Any) -> str:
    """Return a number as it is, and a checksum for an array, however it is laid out in memory."""
    if isinstance(x, jax.Array):
        with compat.eval_context():
            x = jax.device_get(jax.random.key_data(x) if is_key(x.dtype) else x)
    array = np.asarray(x)
    return repr(array.item()) if array.size == 1 else checksum_of([array])


def checksum_of(arrays: Iterable[Any]) -> str:
    checksum = 0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for array in arrays:
        for part in np.nditer(array, flags, order="C", buffersize=1 << 18):
            checksum = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, checksum)
    return f"data with the checksum {checksum:08x}"


def type_of(x: Any) -> str:
    """Return the dtype and shape of an array or a spec, and the layout of a spec."""
    text = f"{x.dtype.name}{list(x.shape)}"
    return f"{text} in {x.dist_attr!r}" if isinstance(x, TensorSpec) else text


def first_difference(views: Mapping[int, Sequence[Sequence[str]]]) -> str:
    """Describe the first fact on which two hosts differ, given the facts of each."""
    (first, ours), *others = views.items()
    second, theirs = next(other for other in others if other[1] != ours)
    pairs = itertools.zip_longest(ours, theirs, fillvalue=("", "nothing"))
    (subject, here), (other_subject, there) = next((a, b) for a, b in pairs if a != b)
    if subject and other_subject and subject != other_subject:
        there += f" as {other_subject}"
    way_out = (
        "Pass the same value on every host, or each host's own blocks to DistTensor.from_local."
        if subject == other_subject and subject.startswith("the value of")
        else "Make the same calls in the same order on every host, with trees filled in one order."
    )
    return (
        f"The hosts disagree about {subject or other_subject}: host {first} has {here:.400}, and "
        f"host {second} has {there:.400}. {way_out}"
    )


def _is_own_copy(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return not isinstance(x, compat.Tracer) and x.is_fully_addressable
    return isinstance(x, np.ndarray | np.generic | bool | int | float | complex)


def tensor_facts(noun: str, names: Sequence[str], specs: Sequence[TensorSpec]) -> Iterator[Fact]:
    """Yield each tensor's dtype, shape and layout. Those without a name get their number."""
    for number, spec in enumerate(specs):
        name = names[number] if number < len(names) else f"number {number}"
        yield f"{noun} {name}", type_of(spec)
