"""`local_map`: hand-written per-device code over DistTensors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from reshard import compat
from reshard.agreement import Fact, check_hosts_agree
from reshard.collectives.group import Group
from reshard.devices import everywhere, jax_mesh, launcher, storage_sharding
from reshard.functions.blocks import with_padding
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr, as_layout, resolved
from reshard.layout.geometry import chains_in
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.propagation.arguments import Plain, placed
from reshard.propagation.compiling import as_shard
from reshard.propagation.facts import code_facts, tensor_facts
from reshard.propagation.graph import Value, evaluate
from reshard.propagation.markers import is_inside_spmd
from reshard.propagation.offloading import fetched, offloaded_results
from reshard.propagation.program import CLOSED_OVER
from reshard.propagation.reading import Reader
from reshard.propagation.replicas import varying_axes
from reshard.propagation.scatter_creation import with_reduce_scatters
from reshard.propagation.strategies import whole
from reshard.propagation.tracing import TraceCache, traced_per_device
from reshard.storage.gradients import as_terms_of_value, as_value_of_terms
from reshard.storage.native import is_traced
from reshard.storage.places import Place
from reshard.tensor import is_tensor, spec_of
from reshard.transforms.calls import Call, flattened
from reshard.transforms.results import PLAIN, Results, flat_results, follows_arguments


class _Mapped(NamedTuple):
    program: Callable[..., Sequence[Array]]
    mesh: ProcessMesh
    results: list[TensorSpec]
    returned: Results
    holds_tracers: bool


def local_map(
    f: Callable[..., Any], out_attrs: Any, *, check_replicas: bool = True
) -> Callable[..., Any]:
    """Return a function of DistTensors that runs `f` on every device, with axis names bound.

    Args:
        f: Per-device code. It gets each DistTensor's block, which for a Partial is one term, with
            zeros as padding where a cut is uneven. Plain arrays arrive whole.
        out_attrs: The layouts that the returned blocks form: one for all, a matching tree, or
            `Rules`. A cut dim has the length of an argument's dim that is cut into the same
            blocks, and is even if there is none. A `TensorSpec` names the shape outright.
        check_replicas: Refuse a result that is declared replicated along an axis on which
            the code may give devices different blocks.
    """
    if not callable(f):
        raise TypeError(f"local_map takes a function, got {f!r}.")
    mapped = TraceCache(functools.partial(_mapped, f, out_attrs, check_replicas), 64)
    with_places = follows_arguments(out_attrs)

    @functools.wraps(f, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_inside_spmd():
            raise ValueError("Under spmd, arrays have no blocks. Call local_map outside of it.")
        call, arrays = flattened(args, kwargs, with_places)
        program, mesh, results, returned, _ = mapped(call)
        arrays = [
            x if isinstance(argument, TensorSpec) else placed(x, everywhere(mesh))
            for x, argument in zip(arrays, call.arguments, strict=True)
        ]
        return returned.rebuilt(program(*arrays), results, call)

    return run


def _mapped(f: Callable[..., Any], out_attrs: Any, check_replicas: bool, call: Call) -> _Mapped:
    specs = [a if isinstance(a, TensorSpec) else None for a in call.arguments]
    tensors = [spec for spec in specs if spec]
    mesh = _one_mesh([*tensors, *jax.tree.leaves(out_attrs, is_tensor)])
    # A tensor as a target names the result's shape too.
    out_attrs = jax.tree.map(
        lambda x: spec_of(x) if is_tensor(x) else x, out_attrs, is_leaf=is_tensor
    )
    seen = []

    def flat(*blocks: Array) -> list[Any]:
        args, kwargs = call.rebuilt(blocks)
        leaves, returned = flat_results(f(*args, **kwargs), out_attrs, call, are_blocks=True)
        if any(map(is_tensor, leaves)):
            raise ValueError(CLOSED_OVER)
        seen.append(returned)
        return leaves

    shapes = [
        Plain(a.block_shape, a.dtype) if isinstance(a, TensorSpec) else a for a in call.arguments
    ]
    jaxpr = traced_per_device(flat, shapes, mesh)
    graph = with_reduce_scatters(Reader(keep_derivatives=True).graph(jaxpr), mesh)
    (returned,) = seen
    pairs = zip(graph.outputs, returned.targets, strict=True)
    results = [_result(block, target, tensors, mesh) for block, target in pairs]

    def facts() -> Iterator[Fact]:
        arguments = [spec or whole(v, mesh) for spec, v in zip(specs, graph.inputs, strict=True)]
        yield from tensor_facts("argument", call.names(), arguments)
        yield from tensor_facts("result", returned.names(), results)
        # Per-device code may well hold a number that is its host's own.
        yield from code_facts(Reader().graph(jaxpr), with_constants=False)

    check_hosts_agree([mesh], facts)
    for sentence in offloaded_results(graph):
        warnings.warn(sentence, stacklevel=1)
    if check_replicas:
        _check_replicas(jaxpr, specs, results, mesh)

    def per_device(*shards: Array) -> list[Array]:
        blocks = [
            with_padding(x.reshape(spec.block_shape), spec) if spec else x
            for x, spec in zip(shards, specs, strict=True)
        ]
        return [
            *map(as_shard, (fetched(jnp.asarray(x)) for x in evaluate(graph, blocks, {})), results)
        ]

    shardings = [*map(storage_sharding, results)]
    on_shards = jax.shard_map(
        per_device,
        mesh=jax_mesh(mesh),
        in_specs=tuple((storage_sharding(s) if s else everywhere(mesh)).spec for s in specs),
        out_specs=[sharding.spec for sharding in shardings],
        check_vma=False,
    )

    def local_map(*arrays: Array) -> list[Array]:
        terms = [as_terms_of_value(x, s) if s else x for x, s in zip(arrays, specs, strict=True)]
        return [*map(as_value_of_terms, on_shards(*terms), results)]

    program = launcher(jax.jit(local_map, out_shardings=shardings), mesh)
    return _Mapped(program, mesh, results, returned, any(map(is_traced, compat.opened(jaxpr)[1])))


def _one_mesh(named: Sequence[Any]) -> ProcessMesh:
    """Return the mesh of all the tensors and layouts among `named`."""
    layouts = (as_layout(x) if isinstance(x, jax.NamedSharding) else x for x in named)
    meshes = [*dict.fromkeys(x.process_mesh for x in layouts if hasattr(x, "process_mesh"))]
    if not meshes:
        raise ValueError(
            "local_map needs a mesh. Pass a DistTensor, or a TensorDistAttr as out_attrs."
        )
    if len(meshes) > 1:
        raise ValueError(
            f"Per-device code runs on one mesh, but this names {describe_mesh(meshes[0])} and "
            f"{describe_mesh(meshes[1])}. Move the tensors to one of them first, with "
            "tensor.reshard(TensorDistAttr(mesh, placements))."
        )
    return meshes[0]


def _result(
    block: Value, target: Any, tensors: Sequence[TensorSpec], mesh: ProcessMesh
) -> TensorSpec:
    """Return the spec of the tensor that has such blocks."""
    if target is None:
        raise ValueError("local_map cannot infer a layout. Give one in out_attrs for every result.")
    if isinstance(target, TensorSpec):
        spec = TensorSpec(target.shape, block.dtype, target.dist_attr)
    else:
        target = target.layout if isinstance(target, Place) else "R" if target is PLAIN else target
        layout = resolved(as_dist_attr(target, mesh), block.ndim)
        shape = [_length(block.shape[d], layout, d, block.ndim, tensors) for d in range(block.ndim)]
        spec = TensorSpec(shape, block.dtype, layout)
    if spec.block_shape != block.shape:
        raise ValueError(
            f"The function returned a block of shape {block.shape}, but in layout "
            f"{spec.dist_attr} a tensor of shape {spec.shape} has padded blocks of "
            f"{spec.block_shape}. Name the shape with a TensorSpec in out_attrs."
        )
    return spec


def _length(
    block: int, layout: TensorDistAttr, dim: int, ndim: int, tensors: Sequence[TensorSpec]
) -> int:
    chain = chains_in(layout, ndim)[dim]
    axes = tuple(axis for axis, _ in chain)
    if chain and (named := chain[0][1].sizes or chain[0][1].sections):
        return sum(named) * chain[0][1].split_factor
    lengths = {
        cut.length
        for spec in tensors
        for cut, its_axes in zip(spec.geometry.cuts, spec.geometry.dim_axes, strict=True)
        if (its_axes, cut.block) == (axes, block)
    }
    if len(lengths) > 1:
        raise ValueError(
            f"Blocks of {block} along dim {dim} could make up a length of any of "
            f"{sorted(lengths)}, as the arguments do. Name it with a TensorSpec in out_attrs."
        )
    return lengths.pop() if lengths else block * Group(layout.process_mesh, axes).size


def _check_replicas(
    jaxpr: Any, specs: Sequence[TensorSpec | None], results: Sequence[TensorSpec], mesh: ProcessMesh
) -> None:
    def differing(spec: TensorSpec) -> frozenset[str]:
        pairs = zip(spec.process_mesh.dim_names, spec.placements, strict=True)
        return frozenset(name for name, placement in pairs if not placement.is_replicated())

    long_axes = {name for name in mesh.dim_names if mesh.get_dim_size(name) > 1}
    inputs = [differing(spec) if spec else frozenset() for spec in specs]
    found = varying_axes(Reader().graph(jaxpr), inputs, {})
    for number, (axes, spec) in enumerate(zip(found, results, strict=True)):
        if wrong := sorted(axes & long_axes - differing(spec)):
            raise ValueError(
                f"Result {number} is declared as {spec.dist_attr}, but its blocks may differ along "
                f"{wrong}. Reduce or gather along that axis, declare it Shard or Partial, or "
                "pass check_replicas=False if the blocks are known to be equal."
            )
