"""Work as data: a list of actions over numbered buffers, each of which holds one JAX array.

Every host has the same list, and launches its programs in that order. So no two hosts can wait for
each other. A large move between separate devices prints much as:

    %1 = run pack(%0) on x=2
    %2 = send exchange(%1) on union=4
    free %1
    %3 = receive %2 on x=2 (processes 2-3)
    free %2
    %4 = run unpack(%3) on x=2 (processes 2-3)
    free %3
    finish %4
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs
from jax.sharding import Sharding

from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.runtime.program import Program

Buffers: TypeAlias = tuple[int, ...]


@attrs.frozen(kw_only=True)
class Action:
    inputs: Buffers = ()
    outputs: Buffers = ()

    def __str__(self) -> str:
        words = [type(self).__name__.lower(), _listed(self.inputs)]
        if program := getattr(self, "program", None):
            words[1] = f"{program.name}({words[1]})"
        if mesh := getattr(program or self, "mesh", None):
            words += ["on", describe_mesh(mesh)]
        outputs = [_listed(self.outputs), "="] if self.outputs else []
        return " ".join(filter(None, [*outputs, *words]))


@attrs.frozen
class Load(Action):
    """Ask the caller for a source. It may have to be placed first, so that is left until now."""

    source: int


@attrs.frozen
class Constant(Action):
    """Put integers on every device of a mesh. They are kept there for later runs."""

    values: int | tuple[int, ...]
    mesh: ProcessMesh


@attrs.frozen
class Allocate(Action):
    """Pass on the inputs. Each that the caller has left empty gets new memory from the program."""

    program: Program


@attrs.frozen
class Run(Action):
    """Launch a program on the mesh that its inputs lie on."""

    program: Program


@attrs.frozen
class Send(Action):
    """Launch a program on the union of two meshes. A device without an input gets a dummy."""

    program: Program


@attrs.frozen
class Receive(Action):
    """Keep of what was sent only the shards on one mesh, without a copy."""

    mesh: ProcessMesh


@attrs.frozen
class View(Action):
    """See the inputs' shards on some devices as one array of another shape, without a copy."""

    shape: tuple[int, ...]
    sharding: Sharding


@attrs.frozen
class Put(Action):
    """Copy each shard to the device at the same place in another mesh. Neither has to wait."""

    shardings: tuple[Sharding, ...]


@attrs.frozen
class Copy(Action):
    """Copy an array into a kind of host memory, or for None into that of its devices."""

    host_memory: str | None


@attrs.frozen
class Wait(Action):
    """Wait for the inputs. Work that was only queued would hold all of its scratch at once."""


@attrs.frozen
class Free(Action):
    """Drop the inputs. JAX frees each once the programs that read it have ended."""


@attrs.frozen
class Finish(Action):
    """Report some tensors as made, and so many bytes as written. The inputs are their storage."""

    tensors: tuple[int, ...]
    size: int


class ActionList:
    """Collects actions, and numbers what they write. The first buffers are the caller's inputs."""

    def __init__(self, input_count: int) -> None:
        self.buffer_count = input_count
        self._actions: list[Action] = []

    def add(self, action: Action, inputs: Iterable[int] = (), results: int = 0) -> Buffers:
        """Append an action that reads `inputs`, and return the new buffers that it writes."""
        outputs = tuple(range(self.buffer_count, self.buffer_count + results))
        self.buffer_count += results
        self._actions.append(attrs.evolve(action, inputs=tuple(inputs), outputs=outputs))
        return outputs

    def run(self, program: Program, inputs: Iterable[int]) -> Buffers:
        return self.add(Run(program), inputs, program.result_count)

    def with_frees(self, kept: Sequence[int]) -> Iterator[Action]:
        """Yield the actions, with each buffer but `kept` freed after its last use."""
        last_uses = {
            buffer: number
            for number, action in enumerate(self._actions)
            for buffer in itertools.chain(action.inputs, action.outputs)
        }
        last_uses.update(dict.fromkeys(kept, -1))
        for number, action in enumerate(self._actions):
            yield action
            used = dict.fromkeys((*action.inputs, *action.outputs))
            if dead := tuple(buffer for buffer in used if last_uses[buffer] == number):
                yield Free(inputs=dead)


def _listed(buffers: Buffers) -> str:
    return ", ".join(f"%{number}" for number in buffers)
