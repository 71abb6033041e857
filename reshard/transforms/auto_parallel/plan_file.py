"""A plan as a JSON file. docs/auto-parallel.md gives the format, which later releases must read.

Whatever has an order is a list, since formatters sort the keys of an object.
"""

from __future__ import annotations

import collections
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from reshard.ir.markers import pin_p
from reshard.partitioner.auto.records import type_of
from reshard.transforms.auto_parallel.abstract import AbstractArguments
from reshard.transforms.auto_parallel.chosen import Chosen, chosen_from
from reshard.transforms.auto_parallel.step import SearchTask, Step, traced
from reshard.utils.units import format_bytes

FORMAT, VERSION = "reshard plan", 1
MOST_BYTES = 256 << 20
_MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


class Model(NamedTuple):
    """What tells one function from another, whichever release reads it.

    Attributes:
        arguments: The type of each, by its path.
        matmuls: How often each runs, by its operands' types.
        primitives: How many of each the code has, as that version of `jax` traces it.
    """

    arguments: dict[str, str]
    matmuls: dict[str, int]
    primitives: dict[str, int]
    jax: str

    def differences(self, saved: Model) -> Iterator[str]:
        """Yield a sentence for each way in which it is not the model of a plan."""
        for path in saved.arguments | self.arguments:
            old, new = (one.arguments.get(path, "missing") for one in (saved, self))
            if old != new:
                yield f"The argument {path} is {old} in the plan, and {new} here."
        if [*saved.arguments] != [*self.arguments]:
            yield "The arguments come in another order."
        tables = [(saved.matmuls, self.matmuls)]
        tables += [(saved.primitives, self.primitives)] * (saved.jax == self.jax)
        for olds, news in tables:
            for name in olds | news:
                if (was := olds.get(name, 0)) != (now := news.get(name, 0)):
                    yield f"The plan has {was} of {name}, and this function has {now}."


def model_of(step: Step, arguments: AbstractArguments, microbatches: int | None) -> Model:
    task = SearchTask(arguments.call, arguments.mesh, arguments.undecided)
    _, function = traced(step, task, microbatches)
    matmuls, primitives = collections.Counter[str](), collections.Counter[str]()
    for name, types, times in function.equations():
        if name in _MATMULS:
            matmuls[f"{name}({', '.join(sorted(map(type_of, types[:2])))})"] += times
        if name != pin_p.name:
            primitives[name] += 1
    return Model(arguments.types(), {**matmuls}, {**primitives}, jax.__version__)


def write_plan(path: str | os.PathLike[str], chosen: Chosen, model: Model, step: Step) -> None:
    """Replace the file in one step, so that a reader finds a whole plan, old or new."""
    data, about = chosen.to_data(), model._asdict()
    pairs = zip(about.pop("arguments").items(), data.pop("arguments"), strict=False)
    del data["is_checked"]
    records = data.pop("records")
    whole = {
        "format": FORMAT,
        "version": VERSION,
        "machine": step.options.machine.chip,
        **data,
        "arguments": [{"path": name, "type": kind, "layout": text} for (name, kind), text in pairs],
        "model": about,
        "records": records,
    }
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".plan-") as folder:
        (new := Path(folder) / target.name).write_text(_as_text(whole, 0) + "\n", "utf-8")
        os.replace(new, target)


def _as_text(data: Any, depth: int) -> str:
    """Return JSON with a line for each argument and each operation, so that it diffs well."""
    is_row = isinstance(data, dict) and ("op" in data or "path" in data)
    is_nested = isinstance(data, list) and any(isinstance(x, dict | list) for x in data)
    if not data or is_row or not (is_nested or isinstance(data, dict)):
        return json.dumps(data, ensure_ascii=False)
    indent = "\n" + "  " * depth
    if isinstance(data, list):
        return f"[{','.join(f'{indent}  {_as_text(x, depth + 1)}' for x in data)}{indent}]"
    rows = (f"{indent}  {_as_text(key, 0)}: {_as_text(x, depth + 1)}" for key, x in data.items())
    return f"{{{','.join(rows)}{indent}}}"


def read_plan(path: str | os.PathLike[str]) -> tuple[Chosen, Model]:
    file = Path(path)
    if file.stat().st_size > MOST_BYTES:
        raise ValueError(f"{file} is past the limit of {format_bytes(MOST_BYTES)} for a plan.")
    try:
        data = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not a plan, since it is not JSON: {error}") from None
    if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
        raise ValueError(f"{file} is not a plan. Make one with save_plan.")
    if (version := data.pop("version", None)) != VERSION:
        if not isinstance(version, int):
            raise ValueError(f"The plan in {file} is damaged: its version is {version!r}.")
        raise ValueError(
            f"{file} is a plan of version {version}, and this release reads version {VERSION}. "
            "Upgrade reshard."
        )
    try:
        del data["machine"]
        rows = data["arguments"]
        model = Model({row["path"]: row["type"] for row in rows}, **data.pop("model"))
        return chosen_from(data | {"arguments": [row["layout"] for row in rows]}), model
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"The plan in {file} is damaged: {error!r}") from None
