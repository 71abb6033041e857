"""The strategies that a rule offers, each run whether or not a solver would choose it."""

import collections
import itertools
from unittest import mock

import attrs
import jax
import numpy as np
from jax.extend.core import Primitive

import reshard as rs
from reshard.ir.graph import evaluate
from reshard.ir.reader import Reader
from reshard.partitioner.canonical_graph import canonical_graph
from reshard.rules import registry
from reshard.rules.factors import cut_by
from reshard.rules.rule import Strategy
from reshard.rules.strategies import strategies, whole
from tests.partitioner.compiled import collectives_of, received_bytes
from tests.rules.cases import LINE, MESH
from tests.support import FEWEST_BYTES, assert_every_block_matches, attr, with_nan_padding

PLAIN = rs.Shard(0)

forced_p = Primitive("forced")
forced_p.multiple_results = True
forced_p.def_abstract_eval(
    lambda *_, op, at, keys: [jax.core.ShapedArray(v.shape, v.dtype) for v in op.outputs]
)


def _forced_rule(forced):
    op, keys = forced.params["op"], forced.params["keys"]
    rule = registry.rule_for(op)

    def local(_, at, *blocks):
        blocks = [
            keys.constant if v.is_opaque else x for v, x in zip(op.inputs, blocks, strict=True)
        ]
        with op.as_traced():
            return rule.run(op, at, blocks, rs.Options().machine)

    return attrs.evolve(
        rule,
        only=forced.params["at"],
        local=local,
        needs_machine=False,
        calls=None,
        flops=None,
        scratch=None,
    )


def integers(*shape, dtype="float32", high=9, seed=0):
    return np.random.default_rng(seed).integers(-high, high + 1, shape).astype(dtype)


def _chains(length):
    """Return cuts of a dim on MESH: plain, by both axes, lopsided, in units, and fused."""
    third = length // 3
    shards = [PLAIN, rs.Shard(0, sizes=(third, 0, length - third)), rs.Shard(0, unit=2)]
    shards += [rs.Shard(0, sections=(third, length - third))] if third else []
    chains = [((1, shard),) for shard in shards] + [((1, PLAIN), (0, PLAIN))]
    return [chain for chain in chains if cut_by(length, chain, MESH.shape)]


def offered(op):
    """Return the strategies that follow from cutting one or two dims, by the dims that they cut."""
    rule, found = registry.rule_for(op), collections.defaultdict(dict)
    blank = Strategy(*(tuple(whole(v, MESH) for v in side) for side in (op.inputs, op.outputs)))
    for tensor, value in enumerate((*op.inputs, *op.outputs)):
        dims = [dim for dim, length in enumerate(value.shape) if length > 1]
        wanted = [{dim: chain} for dim in dims for chain in _chains(value.shape[dim])]
        wanted += [{a: ((0, PLAIN),), b: ((1, PLAIN),)} for a, b in itertools.combinations(dims, 2)]
        for cuts in wanted:
            chains = tuple(cuts.get(dim, ()) for dim in range(value.ndim))
            for at in strategies(rule, blank, ((tensor, chains),)):
                specs = [*itertools.chain(*at)]
                if all(specs[tensor].geometry.chains[dim] for dim in cuts):
                    key = tuple(tuple(map(bool, s.geometry.chains)) for s in specs)
                    found[key][at] = None
    return [[*group] for group in found.values()]


def ops_with_values(f, arguments, names):
    """Return each op of these names in `f`, with its operands and results on one device."""
    graph = canonical_graph(Reader().graph(jax.make_jaxpr(f)(*arguments)), MESH, rs.Options(), [])
    ops = [op for op in graph.ops if op.name in names.split()]
    assert {op.name for op in ops} == set(names.split())

    def run(*xs):
        sides = [attrs.evolve(graph, outputs=(*op.inputs, *op.outputs)) for op in ops]
        return [evaluate(side, xs, {}) for side in sides]

    pairs = zip(ops, jax.jit(run)(*arguments), strict=True)
    return [(op, xs[: len(op.inputs)], xs[len(op.inputs) :]) for op, xs in pairs]


def assert_offers_match(f, arguments, names, each=2, pairs=1, rtol=0):
    """Run the named ops of `f` in some of the strategies that they are offered.

    Those are `each` for every single factor, and `pairs` in which two factors are cut.
    """
    rng, cases = np.random.default_rng(0), []
    for op, operands, results in ops_with_values(f, arguments, names):
        groups = offered(op)
        assert groups, f"{op.name} cannot be cut"
        both = [at for group in groups if _cuts_two_dims(group[0]) for at in group]
        singles = [(group, each) for group in groups if not _cuts_two_dims(group[0])]
        for group, count in *singles, (both, pairs):
            cases += [
                (op, group[n], operands, results) for n in rng.permutation(len(group))[:count]
            ]
    assert_strategies_match(cases, rtol)


def _cuts_two_dims(at):
    return any(sum(map(bool, spec.geometry.chains)) > 1 for spec in itertools.chain(*at))


def _placed(value, x, spec):
    if value.is_opaque:
        x = np.zeros(spec.shape, spec.dtype)
    return with_nan_padding(rs.DistTensor(np.asarray(x), spec.dist_attr))


def assert_strategies_match(cases, rtol):
    """Check (op, strategy, operands, results) cases, all in one program."""
    tensors = [[*map(_placed, op.inputs, xs, at.operands)] for op, at, xs, _ in cases]

    def run(groups):
        pairs = zip(cases, groups, strict=True)
        return [
            forced_p.bind(*xs, op=op, at=at, keys=attrs.evolve(op.inputs[0], constant=given[0]))
            for (op, at, given, _), xs in pairs
        ]

    with mock.patch.dict(registry.BUILT_IN, forced=_forced_rule):
        found = rs.spmd(run, [[s.dist_attr for s in at.results] for _, at, _, _ in cases])(tensors)
    for (op, at, _, results), made in zip(cases, found, strict=True):
        for tensor, expected in zip(made, results, strict=True):
            try:
                assert_every_block_matches(tensor, np.asarray(expected), rtol)
            except AssertionError as error:
                layouts = [f"{s.shape} {s.dist_attr}" for s in itertools.chain(*at)]
                error.add_note(f"{op.name} with {op.params} in {layouts}")
                raise


def traffic(f, arguments, out):
    """Return the kinds of collective that `f` compiles to on LINE, and the most bytes received.

    An argument is (shape, layout) or (shape, layout, dtype).
    """
    specs = [rs.TensorSpec(s, (*rest, "float32")[0], attr(LINE, t)) for s, t, *rest in arguments]
    step = rs.spmd(f, out, options=FEWEST_BYTES)
    assert not step.explain(*specs).replicated
    found = collectives_of(step.lower(*specs))
    return {kind for kind, *_ in found}, received_bytes(found)
