"""The rule of a function under JAX's `custom_partitioning`.

Its sharding rule says which dims may be cut. Its `partition` callback gives the per-device code,
which does any reduction itself, and may ask for other shardings than it was offered.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import BATCHING, custom_partitioning
from jax.sharding import NamedSharding

from reshard.devices.meshes import abstract_mesh, has_devices_for, jax_mesh, partition_spec
from reshard.hardware.options import Options
from reshard.ir.arguments import Plain
from reshard.ir.graph import Graph, Op, Value, evaluate
from reshard.ir.reader import Reader, traced_per_device
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.manual.collectives import calls_in
from reshard.partitioner.mesh_choice import layout_on
from reshard.planner.plan import plan_move
from reshard.planner.waves import form_waves
from reshard.rules.rule import Rule, Strategy, einsum
from reshard.rules.strategies import nearest_plain
from reshard.runtime.per_device import run_wave_on_computed
from reshard.utils import compat


def custom_rule(op: Op, mesh: ProcessMesh, options: Options) -> Rule:
    code = functools.cache(functools.partial(_code, op, mesh, options))
    return Rule(
        einsum(*_labels(op, _sharding_rule(op, mesh))),
        local=lambda _, at, *blocks: evaluate(code(at), blocks, {}),
        calls=lambda _, at: [*calls_in(code(at), mesh)],
    )


def _for_callbacks(mesh: ProcessMesh) -> Any:
    """Planning needs no devices."""
    return jax_mesh(mesh) if has_devices_for(mesh) else abstract_mesh(mesh)


def _sharding_rule(op: Op, mesh: ProcessMesh) -> Any:
    rule = op.params["sharding_rule"]
    if not callable(rule):
        return rule
    with compat.compiler_types(op.inputs, op.outputs) as types:
        rule = rule(*op.params["static_args"], _for_callbacks(mesh), *types)
    rule, keywords = rule if isinstance(rule, list | tuple) else (rule, {})
    parser: Any = custom_partitioning(lambda: None)
    parser.def_partition(None, sharding_rule=rule, **keywords)
    return parser.sharding_rule


def _labels(op: Op, rule: Any) -> list[list[Hashable | None]]:
    """Name each dim by its factor. One that is made of several factors stays whole, as do those."""
    mappings, values = (*rule.operand_mappings, *rule.result_mappings), (*op.inputs, *op.outputs)
    rows = [*map(_names, mappings, values)]
    if len(mappings) != len(values) or [*map(len, rows)] != [value.ndim for value in values]:
        raise ValueError(
            f"At {op.source}, the sharding rule {rule} of a custom_partitioning does not fit the "
            f"shapes {[v.shape for v in op.inputs]} -> {[v.shape for v in op.outputs]}."
        )
    whole = {*rule.need_replication_factors, *rule.permutation_factors}
    lengths = collections.defaultdict(set)
    for row, value in zip(rows, values, strict=True):
        for name, length in zip(row, value.shape, strict=True):
            lengths[name].add(length)
            if isinstance(name, tuple):
                whole.update(name, [name])
            elif len(lengths[name]) > 1 or row.count(name) > 1:
                whole.add(name)
    return [[None if name in whole else name for name in row] for row in rows]


def _names(mapping: Sequence[Any], value: Value) -> list[Hashable]:
    if not mapping or isinstance(mapping[0], tuple) or not mapping[0].startswith(BATCHING):
        return [*mapping]
    group = mapping[0].removeprefix(BATCHING) or "0"
    return [*(f"{group}.{dim}" for dim in range(value.ndim - len(mapping) + 1)), *mapping[1:]]


def _code(op: Op, mesh: ProcessMesh, options: Options, at: Strategy) -> Graph:
    """Return the per-device code of a strategy, with any moves that the callback asks for."""
    given, made, devices = op.params["in_tree"], op.params["out_tree"], _for_callbacks(mesh)

    def offered(spec: TensorSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(devices, partition_spec(nearest_plain(spec)))
        return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)

    def asked(spec: TensorSpec, sharding: Any) -> TensorSpec:
        layout = layout_on(mesh, sharding, spec.ndim)
        if layout is None or not with_layout(spec, layout).geometry.is_plain:
            raise ValueError(
                f"At {op.source}, a custom_partitioning asks for {sharding}, which does not cut "
                f"the shape {spec.shape} evenly on the mesh {describe_mesh(mesh)}."
            )
        return with_layout(spec, layout)

    function: Callable[..., Any]
    _, function, result_shardings, operand_shardings = op.params["partition"](
        *op.params["static_args"],
        devices,
        given.unflatten(map(offered, at.operands)),
        made.unflatten(map(offered, at.results)),
    )
    operands = [*map(asked, at.operands, given.flatten_up_to(operand_shardings))]
    results = [*map(asked, at.results, made.flatten_up_to(result_shardings))]

    moved = functools.partial(_moved, options)

    def on_blocks(*blocks: Array) -> list[Array]:
        found = jax.tree.leaves(
            function(*given.unflatten(map(moved, blocks, at.operands, operands)))
        )
        shapes = [(spec.block_shape, spec.dtype) for spec in results]
        if [(x.shape, x.dtype) for x in found] != shapes:
            raise ValueError(
                f"At {op.source}, the per-device code of a custom_partitioning returns "
                f"{[(x.shape, x.dtype) for x in found]}, but its shardings give {shapes}."
            )
        return [*map(moved, found, results, at.results)]

    blocks = [Plain(spec.block_shape, spec.dtype) for spec in at.operands]
    return Reader().graph(traced_per_device(on_blocks, blocks, mesh))


def _moved(options: Options, block: Array, source: TensorSpec, target: TensorSpec) -> Array:
    if source == target:
        return block
    ((_, wave),) = form_waves([plan_move(source, target, options).route], options)
    return run_wave_on_computed(wave, [block])[0]
