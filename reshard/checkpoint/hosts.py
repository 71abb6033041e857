"""The Python processes of one save or load, which go through its steps, and fail, together."""

from __future__ import annotations

import builtins
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from reshard.checkpoint.format.headers import ChangedError
from reshard.checkpoint.leaves import is_jax_array, shared_sharding
from reshard.devices.arrays import is_key
from reshard.devices.hosts.agreement import Agreement, exchanged
from reshard.devices.hosts.facts import Fact
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec
from reshard.tensor.dist_tensor import DistTensor, is_tensor
from reshard.tensor.leaves import is_target

Result = TypeVar("Result")


class Participants(NamedTuple):
    """This host's number, and those of all that take part. By default, it works alone."""

    own: int = 0
    members: tuple[int, ...] = (0,)

    @property
    def are_several(self) -> bool:
        return len(self.members) > 1

    def exchange(self, text: str) -> list[str]:
        """Return every member's text. All must call it."""
        return exchanged(text, self.members, "a step of a save or a load")

    def all_get(self, work: Callable[[], object]) -> bool:
        """Whether `work` raises on no member, and gives all one value, which is fit for JSON."""
        try:
            digest = hashlib.sha256(json.dumps(work()).encode()).hexdigest()
        except Exception:
            digest = f"an error on host {self.own}"
        return len(set(self.exchange(digest))) == 1

    def check_agree(self, facts_of: Callable[[], Sequence[Fact]]) -> None:
        """As `each`, but also raise on every member if their facts differ, naming the first."""
        facts_of = functools.cache(facts_of)
        if self.are_several and not self.all_get(facts_of):
            self.each(facts_of)
            Agreement(self.members, facts_of).check()

    def each(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Do `work` here and wait for the others. If it raises anywhere, every host raises."""
        if not self.are_several:
            return work(*arguments)
        try:
            result = work(*arguments)
        except ChangedError as error:
            self._failures(f"ChangedError {error.args[0]}")
            raise
        except Exception as error:
            kind = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
            self._failures(f"{kind.__name__} {error}")
            raise
        for host, name, message in self._failures(""):
            kind = ValueError if name.startswith("Unicode") else getattr(builtins, name)
            raise kind(f"On host {host}: {message}")
        return result

    def first(self, work: Callable[..., object], *arguments: object) -> None:
        """As `each`, but only the first member does the work."""
        self.each(work if self.own == self.members[0] else lambda *_: None, *arguments)

    def _failures(self, report: str) -> list[tuple[int, str, str]]:
        """Return the number, the kind of error and the message of each member that has failed.

        A `ChangedError` anywhere is raised here instead, so that all members start again.
        """
        failures = []
        for host, text in zip(self.members, self.exchange(report), strict=True):
            name, _, message = text.partition(" ")
            if name == "ChangedError":
                raise ChangedError(message)
            if name:
                failures.append((host, name, message))
        return failures


def all_hosts() -> Participants:
    return Participants(jax.process_index(), tuple(range(jax.process_count())))


def loading_hosts(targets: Any, like: Any) -> Participants:
    """Return the hosts that a load puts tensors on. Any other host loads on its own."""
    if jax.process_count() == 1:
        return Participants()
    members = _hosts_named_in(targets)
    # A leaf without a target stays where `like` has it, and a random key may.
    if not members or any(target is None for target in jax.tree.leaves(targets, is_target)):
        members |= _hosts_named_in(like)
    leaves = jax.tree.leaves(like, is_tensor)
    members |= _hosts_named_in([x for x in leaves if is_jax_array(x) and is_key(x.dtype)])
    own = jax.process_index()
    return Participants(own, tuple(sorted(members)) if own in members else (own,))


def _hosts_named_in(tree: Any) -> set[int]:
    leaves = jax.tree.leaves(tree, lambda leaf: isinstance(leaf, DistTensor))
    meshes = {mesh for leaf in leaves for mesh in _meshes(leaf)}
    processes = {process for mesh in meshes for process in mesh.process_ids}
    devices = [device for process, device in enumerate(jax.devices()) if process in processes]
    shardings = {x if isinstance(x, jax.sharding.Sharding) else shared_sharding(x) for x in leaves}
    for sharding in shardings:
        devices += sharding.device_set if sharding else []
    return {device.process_index for device in devices}


def _meshes(leaf: Any) -> Iterable[ProcessMesh]:
    if isinstance(leaf, Rules):
        return (layout.process_mesh for _, layout in leaf.patterns)
    return [leaf.process_mesh] if isinstance(leaf, TensorDistAttr | TensorSpec | DistTensor) else []
