"""`local_map`: hand-written per-device code over DistTensors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, get_abstract_mesh

from reshard.collectives.group import Group
from reshard.devices.arrays import is_traced, typed_as
from reshard.devices.hosts.facts import Fact, tensor_facts
from reshard.devices.meshes import (
    abstract_mesh,
    everywhere,
    jax_mesh,
    storage_sharding,
)
from reshard.devices.programs import per_device
from reshard.functions.blocks import with_padding
from reshard.hardware.links import links_of
from reshard.hardware.options import Options, options_or_default
from reshard.ir.arguments import Plain
from reshard.ir.fingerprint import code_facts
from reshard.ir.graph import Graph, Value, evaluate
from reshard.ir.markers import (
    is_inside_spmd,
    pin,
    spmd_context,
)
from reshard.ir.offloading import fetched, offloaded_results
from reshard.ir.reader import Reader, traced_per_device
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr, resolved
from reshard.layout.geometry import chains_in
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.codegen import as_shard, checked_launcher
from reshard.partitioner.manual.collectives import varying_axes
from reshard.partitioner.manual.layout_probes import Layouts
from reshard.partitioner.manual.scatter_creation import with_reduce_scatters
from reshard.partitioner.plain_arguments import placed
from reshard.partitioner.program import CLOSED_OVER
from reshard.partitioner.storage_form import to_storage, to_value
from reshard.partitioner.trace_cache import TraceCache
from reshard.rules.strategies import whole
from reshard.storage.gradients import as_terms_of_value, as_value_of_terms
from reshard.storage.locations import Location
from reshard.tensor.dist_tensor import is_tensor, spec_of
from reshard.transforms.calls import CallSignature, flattened
from reshard.transforms.local_arguments import SpmdArguments, first_mesh, meshes_in, resharded
from reshard.transforms.results import PLAIN, Results, flat_results, follows_arguments
from reshard.transforms.updates import Recorder
from reshard.utils import compat


class _TracedBlocks(NamedTuple):
    """A function traced on blocks. The spec of an argument that arrives whole is None."""

    jaxpr: Any
    graph: Graph
    mesh: ProcessMesh
    specs: list[TensorSpec | None]
    results: list[TensorSpec]
    returned: Results
    program: Any = None
    """Outside `spmd`, the compiled function from storage to storage."""

    @property
    def holds_tracers(self) -> bool:
        return any(map(is_traced, compat.opened(self.jaxpr)[1]))


def local_map(
    f: Callable[..., Any], out_attrs: Any, *, in_attrs: Any = None, check_replicas: bool = True
) -> Callable[..., Any]:
    """Return a function of DistTensors that runs `f` on every device, with axis names bound.

    Under `spmd` it takes and returns whole arrays, as all code there does.

    Args:
        f: Per-device code. It gets each DistTensor's block, which for a Partial is one term, with
            zeros as padding where a cut is uneven. Plain arrays arrive whole.
        out_attrs: The layouts that the returned blocks form: one for all, a matching tree, or
            `Rules`. A cut dim has the length of an argument's dim that is cut into the same
            blocks, and is even if there is none. A `TensorSpec` names the shape outright.
        in_attrs: The layouts to which the positional arguments are moved first: one for all, a
            matching tuple of trees, or `Rules`. Where it is None, an argument is taken as it lies.
            Under `spmd`, a value lies as it does if every op before it keeps its operands' cuts.
        check_replicas: Refuse a result that is declared replicated along an axis on which
            the code may give devices different blocks.
    """
    if not callable(f):
        raise TypeError(f"local_map takes a function, got {f!r}.")
    mapped = TraceCache(functools.partial(_mapped, f, out_attrs, check_replicas), 64)
    with_locations = follows_arguments(out_attrs)

    def under_spmd(given: SpmdArguments) -> Any:
        def traced(layouts: Layouts) -> tuple[_TracedBlocks, list[Any]]:
            arguments, values = given.with_specs(layouts)
            call, leaves, _ = flattened(*arguments, with_locations)
            return mapped(call, given.mesh), [values.get(id(x), x) for x in leaves]

        layouts = given.inferred(f, lambda guess: tuple(s.shape for s in traced(guess)[0].results))
        return _under_spmd(*traced(layouts))

    @functools.wraps(f, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_inside_spmd():
            return under_spmd(SpmdArguments(args, kwargs, in_attrs, out_attrs))
        if in_attrs is not None:
            args = resharded(args, in_attrs, (kwargs, out_attrs))
        call, arrays, _ = flattened(args, kwargs, with_locations)
        code = mapped(call, None)
        arrays = [
            x if spec else placed(x, everywhere(code.mesh))
            for x, spec in zip(arrays, code.specs, strict=True)
        ]
        return code.returned.rebuilt(code.program(*arrays), code.results, call)

    return run


def _traced(
    f: Callable[..., Any],
    out_attrs: Any,
    call: CallSignature,
    default: ProcessMesh | None,
    options: Options,
) -> _TracedBlocks:
    specs = [a if isinstance(a, TensorSpec) else None for a in call.arguments]
    tensors = [spec for spec in specs if spec]
    mesh = _one_mesh([tensors, out_attrs], default)
    # A tensor as a target names the result's shape too.
    out_attrs = jax.tree.map(
        lambda x: spec_of(x) if is_tensor(x) else x, out_attrs, is_leaf=is_tensor
    )
    seen = []

    def flat(*blocks: Array) -> list[Any]:
        args, kwargs = call.rebuilt(blocks)
        recorder = Recorder(call, (args, kwargs)) if call.outline.nodes else None
        made = f(*args, **kwargs)
        leaves, returned = flat_results(made, out_attrs, call, are_blocks=True)
        if recorder:
            recorder.updates(made, leaves, returned)
            # Per-device code works on copies of NNX models, since it sees blocks and not values.
            if any(output.result is None for output in recorder.outputs):
                raise ValueError(
                    "The function under local_map changes a model that it does not return, so the "
                    "change would be lost. Return the model, or make the change under spmd."
                )
        if any(map(is_tensor, leaves)):
            raise ValueError(CLOSED_OVER)
        seen.append(returned)
        return leaves

    shapes = [
        Plain(a.block_shape, a.dtype, number in call.weak) if isinstance(a, TensorSpec) else a
        for number, a in enumerate(call.arguments)
    ]
    jaxpr = traced_per_device(flat, shapes, mesh)
    graph = Reader(keep_derivatives=True).graph(jaxpr)
    if not links_of(mesh, options.machine).avoids_psum_scatter:
        graph = with_reduce_scatters(graph, mesh)
    (returned,) = seen
    pairs = zip(graph.outputs, returned.targets, strict=True)
    results = [_result(block, target, tensors, mesh) for block, target in pairs]
    return _TracedBlocks(jaxpr, graph, mesh, specs, results, returned)


def _check(code: _TracedBlocks, check_replicas: bool) -> None:
    for sentence in offloaded_results(code.graph):
        warnings.warn(sentence, stacklevel=1)
    if check_replicas:
        _check_replicas(code)


def _on_storage(code: _TracedBlocks, mesh: Mesh | AbstractMesh) -> Callable[..., list[Array]]:
    def on_shards(*shards: Array) -> list[Array]:
        blocks = [
            with_padding(x.reshape(spec.block_shape), spec) if spec else x
            for x, spec in zip(shards, code.specs, strict=True)
        ]
        made = [fetched(jnp.asarray(x)) for x in evaluate(code.graph, blocks, {})]
        return [*map(typed_as, code.jaxpr.out_avals, map(as_shard, made, code.results))]

    return per_device(
        on_shards, mesh, tuple(spec or jax.P() for spec in code.specs), [*code.results]
    )


def _mapped(
    f: Callable[..., Any],
    out_attrs: Any,
    check_replicas: bool,
    call: CallSignature,
    outer_mesh: ProcessMesh | None,
) -> _TracedBlocks:
    """Trace and check `f`. Unless `spmd` runs it on `outer_mesh`, it gets a program of its own."""
    if outer_mesh and get_abstract_mesh().manual_axes:
        raise ValueError("local_map is called in per-device code, whose arrays are blocks already.")
    options = spmd_context.value.options if outer_mesh else options_or_default(None)
    with spmd_context(None):
        code = _traced(f, out_attrs, call, outer_mesh, options)
        if outer_mesh:
            _check(code, check_replicas)
            return code
    jaxpr, graph, mesh, specs, results, returned, _ = code

    def facts() -> Iterator[Fact]:
        arguments = [spec or whole(v, mesh) for spec, v in zip(specs, graph.inputs, strict=True)]
        yield "the call", "a function under local_map"
        yield from tensor_facts("argument", call.names(), arguments)
        yield from tensor_facts("result", returned.names(), results)
        # Per-device code may well hold a number that is its host's own.
        yield from code_facts(Reader().graph(jaxpr), with_constants=False)

    on_storage = _on_storage(code, jax_mesh(mesh))

    def local_map(*arrays: Array) -> list[Array]:
        terms = [as_terms_of_value(x, s) if s else x for x, s in zip(arrays, specs, strict=True)]
        return [*map(as_value_of_terms, on_storage(*terms), results)]

    def build() -> Callable[..., Any]:
        _check(code, check_replicas)
        return jax.jit(local_map, out_shardings=[*map(storage_sharding, results)])

    plain = {number: name for number, name in enumerate(call.names()) if not specs[number]}
    return code._replace(program=checked_launcher(build, mesh, facts, plain))


def _under_spmd(code: _TracedBlocks, arrays: Sequence[Any]) -> Any:
    """Run the code as a part of the function that is being traced, on whole arrays."""

    def pinned(x: Array, spec: TensorSpec) -> Array:
        # Bare placements leave it to the arguments whether the function returns DistTensors.
        return pin(x, spec.placements if code.mesh == spmd_context.value.mesh else spec.dist_attr)

    pairs = zip(arrays, code.specs, strict=True)
    storage = [to_storage(pinned(x, spec), spec) if spec else x for x, spec in pairs]
    with compat.without_mesh():
        made = _on_storage(code, abstract_mesh(code.mesh))(*storage)
    values = map(to_value, made, code.results)
    return code.returned.flat.rebuilt([*map(pinned, values, code.results)])


def _one_mesh(trees: Sequence[Any], default: ProcessMesh | None) -> ProcessMesh:
    if len(meshes := meshes_in(trees)) > 1:
        raise ValueError(
            f"Per-device code runs on one mesh, but this names {describe_mesh(meshes[0])} and "
            f"{describe_mesh(meshes[1])}. Move the tensors to one of them first, with "
            "tensor.reshard(TensorDistAttr(mesh, placements))."
        )
    return default if default and not meshes else first_mesh(trees)


def _result(
    block: Value, target: Any, tensors: Sequence[TensorSpec], mesh: ProcessMesh
) -> TensorSpec:
    """Return the spec of the tensor that has such blocks."""
    if target is None:
        raise ValueError("local_map cannot infer a layout. Give one in out_attrs for every result.")
    if isinstance(target, TensorSpec):
        spec = TensorSpec(target.shape, block.dtype, target.dist_attr)
    else:
        target = (
            target.layout if isinstance(target, Location) else "R" if target is PLAIN else target
        )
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


def _check_replicas(code: _TracedBlocks) -> None:
    def differing(spec: TensorSpec) -> frozenset[str]:
        pairs = zip(spec.process_mesh.dim_names, spec.placements, strict=True)
        return frozenset(name for name, placement in pairs if not placement.is_replicated())

    long_axes = {name for name in code.mesh.dim_names if code.mesh.get_dim_size(name) > 1}
    inputs = [differing(spec) if spec else frozenset() for spec in code.specs]
    found = varying_axes(Reader().graph(code.jaxpr), inputs, {})
    for number, (axes, spec) in enumerate(zip(found, code.results, strict=True)):
        if wrong := sorted(axes & long_axes - differing(spec)):
            raise ValueError(
                f"Result {number} is declared as {spec.dist_attr}, but its blocks may differ along "
                f"{wrong}. Reduce or gather along that axis, declare it Shard or Partial, or "
                "pass check_replicas=False if the blocks are known to be equal."
            )
