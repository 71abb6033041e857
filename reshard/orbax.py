"""Arguments for Orbax's `CheckpointManager` that store the values of DistTensors.

    manager.save(step, args=reshard.orbax.Save(state))
    state = manager.restore(step, args=reshard.orbax.Restore(like))

It needs the extra "orbax".
"""

from __future__ import annotations

import dataclasses
from typing import Any

try:
    import orbax.checkpoint as ocp
except ModuleNotFoundError as error:
    raise ImportError("reshard.orbax needs Orbax: pip install 'reshard[orbax]'.") from error

from reshard.checkpoint.hosts import all_hosts
from reshard.checkpoint.orbax.arrays import open_arrays
from reshard.checkpoint.orbax.blocks import HostBlocks, HostBlocksHandler
from reshard.checkpoint.orbax.raw_storage import with_raw_storage_as_tensors
from reshard.checkpoint.orbax.trees import plain_tree
from reshard.checkpoint.read.fill import read
from reshard.checkpoint.read.request import checked_request

__all__ = ["Restore", "Save"]


class _Handler(ocp.AsyncCheckpointHandler):
    def __init__(self) -> None:
        handlers = ocp.type_handlers
        usual = [(kind, handlers.get_type_handler(kind)) for kind in handlers.supported_types()]
        registry = handlers.create_type_handler_registry((HostBlocks, HostBlocksHandler()), *usual)
        self._plain = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        # A checkpoint names the handler that opens it, and Orbax's own opens these.
        self.typestr = ocp.StandardCheckpointHandler.typestr

    async def async_save(self, directory: Any, args: Save) -> Any:
        tree = plain_tree(args.state, args.per_host)
        return await self._plain.async_save(directory, args=ocp.args.PyTreeSave(tree))

    def save(self, directory: Any, args: Save) -> None:
        self._plain.save(directory, args=ocp.args.PyTreeSave(plain_tree(args.state, args.per_host)))

    def restore(self, directory: Any, args: Restore) -> Any:
        if args.like is None and args.targets is None:
            return ocp.StandardCheckpointHandler().restore(directory)
        return all_hosts().each(self._restored, directory, args)

    def _restored(self, directory: Any, args: Restore) -> Any:
        arrays = with_raw_storage_as_tensors(
            open_arrays(directory), args.like, args.same_layouts, lambda: self.metadata(directory)
        )
        request = checked_request(
            arrays, args.targets, args.like, partial=args.partial, per_host=args.per_host
        )
        return read(request)

    def metadata(self, directory: Any) -> Any:
        return self._plain.metadata(directory)

    def finalize(self, directory: Any) -> None:
        self._plain.finalize(directory)

    def close(self) -> None:
        self._plain.close()


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Save each leaf's value under the name that a plain array would have.

    When `manager.save` returns, the data has left the devices, and the state may be donated.

    Attributes:
        state: Any tree that `reshard.save` takes.
        per_host: The dotted path of a part of the tree that is each host's own.
    """

    state: Any
    _: dataclasses.KW_ONLY
    per_host: str | None = None


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Restore a tree in any layouts, also from a checkpoint of plain arrays.

    `like`, `targets`, `partial` and `per_host` are as for `reshard.load`. With neither a tree nor
    targets, the result is what Orbax itself restores.

    Attributes:
        same_layouts: Your word that `like` has the layouts that were saved. It is asked for if a
            checkpoint has the raw storage of DistTensors, and does not record its order.
    """

    like: Any = None
    targets: Any = None
    _: dataclasses.KW_ONLY
    partial: bool = False
    per_host: str | None = None
    same_layouts: bool = False
