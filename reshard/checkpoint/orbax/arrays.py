"""The leaves of an Orbax checkpoint as sources, of which nothing is read until it is asked for."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from reshard.checkpoint.format.source import WHOLE, Source
from reshard.checkpoint.leaves import as_stored
from reshard.layout.spec import Box, TensorSpec
from reshard.storage.host import HostArray


@attrs.frozen
class OrbaxArray(Source):
    store: ts.TensorStore

    def read_into(self, requests: Sequence[tuple[Box, HostArray]]) -> None:
        # Boxes that are read together share the work of unpacking a chunk.
        with ts.Batch() as batch:
            reads = [self.store[box].read(batch=batch) for box, _ in requests]
        for _, array in reversed(requests):
            array[...] = reads.pop().result()

    def parts(self) -> Iterator[HostArray]:
        if (value := self.read()).size:
            yield value


def open_arrays(directory: Any) -> dict[str, Source]:
    """Return every leaf of the tree that was saved to a directory, by its dotted path."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, _Opener("jax.Array")),
        (np.ndarray, _Opener("np.ndarray")),
        (int, _Opener("scalar")),
        (str, ocp.type_handlers.StringHandler()),
    )
    tree = ocp.PyTreeCheckpointHandler(type_handler_registry=registry).restore(directory)
    found: dict[str, Source] = {}
    for name, leaf in ocp.tree.to_flat_dict(tree, sep=".").items():
        store = leaf if isinstance(leaf, ts.TensorStore) else ts.array(as_stored(leaf))
        found[name] = OrbaxArray(
            name, TensorSpec(store.shape, store.dtype.numpy_dtype, WHOLE), store
        )
    return found


class _Opener(ocp.type_handlers.ArrayHandler):
    """Restores the leaves that were saved as one type, as their open stores."""

    def __init__(self, typestr: str) -> None:
        super().__init__()
        self._typestr = typestr

    def typestr(self) -> str:
        return self._typestr

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Any:
        return await asyncio.gather(*map(_opened, infos))


async def _opened(info: Any) -> ts.TensorStore:
    spec = ocp.type_handlers.get_json_tspec_read(
        info,
        use_ocdbt=info.is_ocdbt_checkpoint,
        raise_array_data_missing_error=info.raise_array_data_missing_error,
    )
    return await ts.open(spec, open=True, read=True, context=info.ts_context)
