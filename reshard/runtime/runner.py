"""`Runner`: replays a list of actions, for a move, a push and a pipeline alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from reshard.devices.arrays import in_memory, regrouped, stacked_on
from reshard.devices.meshes import everywhere
from reshard.devices.programs import outside_set_mesh
from reshard.layout.mesh import ProcessMesh
from reshard.runtime.actions import (
    Action,
    ActionList,
    Allocate,
    Constant,
    Copy,
    Finish,
    Free,
    Load,
    Put,
    Receive,
    Run,
    Send,
    View,
    Wait,
)
from reshard.utils.progress import progress_bar

OnFinish: TypeAlias = Callable[[Sequence[int], Sequence[Array]], None]
"""Gets the numbers of some tensors and their storages, once those are complete."""

_LONG_BYTES = 32 << 20
_put = outside_set_mesh(jax.device_put)


class Runner:
    """Owns the programs of its actions.

    Args:
        results: The buffers that a run returns.
        label: That of the progress bar.
    """

    def __init__(self, actions: ActionList, results: Sequence[int], label: str) -> None:
        self.actions = [*actions.with_frees(results)]
        self._buffer_count, self._results, self._label = actions.buffer_count, results, label
        self._size = sum(action.size for action in self.actions if isinstance(action, Finish))
        self.is_long = self._size > _LONG_BYTES
        """Whether it is worth a progress bar."""
        self._constants: dict[tuple[object, ProcessMesh], Array] = {}

    def __str__(self) -> str:
        return "\n".join(map(str, self.actions))

    def run(
        self,
        inputs: Sequence[Array | None],
        on_finish: OnFinish | None = None,
        load: Callable[[int], Array] | None = None,
    ) -> list[Array]:
        buffers: list[Any] = [*inputs] + [None] * (self._buffer_count - len(inputs))
        with progress_bar(self._size, self._label, wanted=self.is_long) as bar:
            for action in self.actions:
                if isinstance(action, Free):
                    for buffer in action.inputs:
                        buffers[buffer] = None
                elif not isinstance(action, Finish):
                    self._do(action, buffers, load)
                elif on_finish or bar.is_shown:
                    storages = jax.block_until_ready([buffers[n] for n in action.inputs])
                    bar.update(action.size)
                    if on_finish and action.tensors:
                        on_finish(action.tensors, storages)
        return [buffers[number] for number in self._results]

    def _do(self, action: Action, buffers: list[Any], load: Callable[[int], Array] | None) -> None:
        arrays: Sequence[Any] = [buffers[number] for number in action.inputs]
        match action:
            case Run():
                arrays = action.program.call(*arrays)
            case Send():
                arrays = action.program.call(*stacked_on(action.program.mesh, arrays))
            case Receive():
                arrays = stacked_on(action.mesh, arrays)
            case View():
                arrays = [regrouped(arrays[0], action.shape, action.sharding, *arrays[1:])]
            case Put():
                arrays = _put([*arrays], [*action.shardings], may_alias=False)
            case Copy():
                arrays = [in_memory(arrays[0], action.host_memory)]
            case Wait():
                jax.block_until_ready(arrays)
                return
            case Allocate() if any(x is None for x in arrays):
                pairs = zip(arrays, action.program.call(), strict=True)
                arrays = [new if x is None else x for x, new in pairs]
            case Load():
                assert load
                arrays = [load(action.source)]
            case Constant():
                if (key := (action.values, action.mesh)) not in self._constants:
                    self._constants[key] = _on_devices(*key)
                arrays = [self._constants[key]]
        for number, array in zip(action.outputs, arrays, strict=True):
            buffers[number] = array


@outside_set_mesh
def _on_devices(numbers: int | tuple[int, ...], mesh: ProcessMesh) -> Array:
    values = np.array(numbers, np.int32)
    with jax.transfer_guard("allow"):
        return jax.make_array_from_callback(
            values.shape, everywhere(mesh), lambda _: values, values.dtype
        )
