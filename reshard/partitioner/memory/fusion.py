"""How XLA runs each step: fused into its readers, or as a kernel with a workspace of its own."""

from __future__ import annotations

import collections
import enum
import itertools
import math
from collections.abc import Mapping, Sequence

from jax.extend.core import jaxprs_in_params

from reshard.hardware.backends import Backend
from reshard.hardware.options import Options
from reshard.ir.decompositions import DECOMPOSITIONS
from reshard.ir.graph import REGION
from reshard.ir.reader import Reader
from reshard.layout.dtypes import is_narrow_float
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import only_narrows
from reshard.partitioner.problem.work import (
    READS_A_PART,
    SAME_BYTES,
    WRITES_A_PART,
    is_reduction,
    narrows_operands,
)
from reshard.partitioner.schedule.schedule import Schedule, as_it_stands
from reshard.partitioner.schedule.steps import Compute, Copy, ScheduledMove, communicates
from reshard.rules import arithmetic, shapes

_CHEAP_ELEMENTWISE = """
    abs add add_any and bitcast_convert_type ceil clamp clz complex conj convert_element_type eq
    floor ge gt imag integer_pow is_finite le lt max min mul ne neg not or population_count real
    reduce_precision round select_n shift_left shift_right_arithmetic shift_right_logical sign
    square sub xor
"""
_CHEAP = frozenset({*_CHEAP_ELEMENTWISE.split(), *shapes.RULES, *READS_A_PART})
_COSTLY = frozenset({*arithmetic.NONLINEAR.split(), "div", "random_bits"}) - _CHEAP
_IN_A_LIBRARY = frozenset({"mul", "square", "integer_pow"})
"""What a library's reduction can do to its operands on the way."""
_LIBRARY_CALLS = frozenset({"conv_general_dilated", "dot_general"})
_LEAST_FOR_A_LIBRARY = 1 << 12
_IN_A_SOFTMAX = frozenset({"reduce_max", "reduce_sum"})
_ACTIVATION_CORES = frozenset({"erf", "erfc", "logistic", "tanh"})
_LONGEST_ROW = 1 << 13
_MOST_SOURCES = 8

_WITH_CODE = frozenset({"cond", "scan", "while", *DECOMPOSITIONS})
HASHES = frozenset({"random_bits", "threefry2x32"})
HASH_WORDS = 2
"""The 32-bit words of the state that the hash keeps for each element."""
_WORDS_ON_CPU = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], 1.25),
    **dict.fromkeys(HASHES, HASH_WORDS),
    **dict.fromkeys(["random_fold_in", "random_split"], 2 * HASH_WORDS),
    **dict.fromkeys(["eig", "eigh", "qr", "schur", "svd"], 2),
    "random_gamma": 40,
}
"""The ops that are loops or several passes there, with the words they take for each element."""


class FusionKind(enum.Enum):
    """How a step is run."""

    ALIAS = "as the very bytes of its operand"
    CHEAP = "within every kernel that reads it"
    COSTLY = "within the kernel that reads it, if there is just one"
    FUSING = "as a kernel, with the cheap steps before it"
    ALONE = "as a kernel that reads only buffers"


class Fusion:
    """The steps of a schedule, as XLA groups them.

    Args:
        carried: For a loop's body, how many of its outputs are not rows of a stack.

    Attributes:
        stored: The copies that get a buffer, whatever makes them.
        in_tuples: The copies that a kernel returns beside others. XLA writes over an operand only
            if it is the sole result of its kernel. A matmul on a GPU also returns its workspace.
        narrowed: The copies that are read only by matmuls which take 16 bits of them.
    """

    def __init__(
        self, steps: Sequence[Compute | ScheduledMove], schedule: Schedule, carried: int | None
    ) -> None:
        self._options = schedule.options
        self._uses_libraries = schedule.options.machine.backend.uses_libraries
        self._weighs_loads = schedule.options.machine.backend.launches_kernels
        self._producers = {copy: step for step in steps for copy in step.writes}
        self.ways = {step: self._way(step) for step in steps}
        self._loads = self._loads_if_fused(steps) if self._weighs_loads else {}
        self._activations = self._activations_among(steps) if self._weighs_loads else set()
        self.stored = set(schedule.outputs[:carried])
        self.in_tuples: set[Copy] = set()
        self.narrowed = _narrowed(steps) - {*schedule.outputs} if self._weighs_loads else set()
        # For each copy, the kernels that it would be fused into.
        self._readers: dict[Copy, set[object]] = collections.defaultdict(set)
        for copy in schedule.outputs:
            self._readers[copy].add(copy)
        for step in reversed(steps):
            self._add(step)

    def origin(self, copy: Copy) -> Copy:
        """Return the first copy that has the very bytes of this one."""
        while (producer := self._producers.get(copy)) and self.ways[producer] is FusionKind.ALIAS:
            copy = producer.reads[0]
        return copy

    def is_rearranged(self, step: Compute | ScheduledMove, number: int) -> bool:
        """Whether a matmul takes an operand as a copy with its dims in another order."""
        if not self._uses_libraries or isinstance(step, ScheduledMove):
            return False
        if step.op.name == "conv_general_dilated":
            # The library wants the features last, and a kernel's output features after those.
            first, features, *spatial = step.op.params["dimension_numbers"][number]
            order = [*spatial, features, first] if number else [first, *spatial, features]
            return order != sorted(order)
        if step.op.name != "dot_general":
            return False
        summed, batch = (tuple(dims[number]) for dims in step.op.params["dimension_numbers"])
        shape = step.strategy.operands[number].block_shape
        free = [dim for dim in range(len(shape)) if dim not in (*summed, *batch)]
        orders = [[*batch, *free, *summed], [*batch, *summed, *free]][: 1 + number]
        long = ([dim for dim in order if shape[dim] > 1] for order in orders)
        return not any(order == sorted(order) for order in long)

    def adds_to_a_scatter(self, step: Compute | ScheduledMove) -> bool:
        """XLA turns `x + scatter_add(zeros)` into `scatter_add(x)`, so that sum has a buffer."""
        if not self._weighs_loads or _name(step) not in ("add", "add_any"):
            return False
        terms = (self._producers.get(copy) for copy in step.reads)
        tables = (term.reads[0] for term in terms if term and _name(term) == "scatter-add")
        return any(_name(self._producers.get(table)) == "broadcast_in_dim" for table in tables)

    def transposed_stacks(self, loop: Compute) -> list[Copy]:
        """Return the stacks that XLA may transpose whole on their way from another scan.

        In each loop, the order of dims that a matmul asks for spreads to the values of that shape,
        and from a row to its stack. If both loops ask for one, the two need not agree.
        """
        if not self._weighs_loads or not (reordered := _reordered_in(loop)):
            return []
        rows = zip(loop.operands, loop.bodies[0].inputs, strict=True)
        return [
            stack
            for stack, (row, spec) in rows
            if stack[0].ndim > row.ndim
            and _long_dims(spec) in reordered
            and _long_dims(spec) in _reordered_in(self._producers.get(stack))
        ]

    def _way(self, step: Compute | ScheduledMove) -> FusionKind:
        if isinstance(step, ScheduledMove):
            is_local = only_narrows(step.source, step.target)
            is_local = is_local or not communicates(step.plan(self._options))
            return FusionKind.CHEAP if is_local else FusionKind.ALONE
        name = step.op.name
        if name in SAME_BYTES:
            return FusionKind.ALIAS
        if self._weighs_loads and (way := self._way_on_accelerators(step)):
            return way
        if name in HASHES and self._options.machine.backend.loops_over_kernels:
            return FusionKind.ALONE
        if name in _CHEAP or name in _COSTLY:
            return FusionKind.CHEAP if name in _CHEAP else FusionKind.COSTLY
        return (
            FusionKind.FUSING if _is_reduction(step) or name in WRITES_A_PART else FusionKind.ALONE
        )

    def _way_on_accelerators(self, step: Compute) -> FusionKind | None:
        """A matmul writes its result in either order, and a short row is reduced on the chip."""
        op, producer = step.op, self._producers.get(step.reads[0]) if step.reads else None
        if op.name == "transpose" and isinstance(producer, Compute):
            return (
                FusionKind.ALIAS
                if producer.op.name == "dot_general" and op.inputs[0].ndim < 4
                else None
            )
        if is_reduction(op) and tuple(op.params["axes"]) == (op.inputs[0].ndim - 1,):
            is_short = step.reads[0][1].block_shape[-1] <= _LONGEST_ROW
            return FusionKind.CHEAP if is_short and op.name in _IN_A_SOFTMAX else None
        return FusionKind.CHEAP if op.name in _COSTLY else None

    def _loads_if_fused(self, steps: Sequence[Compute | ScheduledMove]) -> dict[Copy, int]:
        """Return the bytes that a kernel would read to work each copy out by itself."""
        sources: dict[Copy, dict[Copy, int]] = {}
        for step in steps:
            if self.ways[step] in (FusionKind.ALIAS, FusionKind.CHEAP):
                found = loads_of(step, sources)
                found = dict(sorted(found.items(), key=lambda item: -item[1])[:_MOST_SOURCES])
                if _widens(step) and sum(found.values()) > step.reads[0][1].block_bytes:
                    # If a sum of many terms is to be stored, then it is while it is narrow.
                    found = loads_of(step, {})
                sources.update(dict.fromkeys(step.writes, found))
        return {copy: sum(found.values()) for copy, found in sources.items()}

    def _activations_among(self, steps: Sequence[Compute | ScheduledMove]) -> set[Copy]:
        """Return the results of GELU, SiLU and the like, which take too long to be repeated."""
        gates: set[Copy] = set()
        found = set()
        for step in steps:
            if isinstance(step, Compute) and self.ways[step] is FusionKind.CHEAP:
                arrays = [copy for copy in step.reads if copy[0].size > 1]
                if step.op.name in _ACTIVATION_CORES or (arrays and gates.issuperset(arrays)):
                    gates.update(step.writes)
                elif step.op.name == "mul" and not gates.isdisjoint(arrays):
                    found.update(step.writes)
        return found

    def _is_cheaper_stored(self, copy: Copy) -> bool:
        """Whether to write it once and read it back is less traffic than to repeat it."""
        readers = len(self._readers[copy])
        if readers > 1 and copy in self._activations:
            return True
        return self._loads.get(copy, 0) * (readers - 1) > copy[1].block_bytes * (readers + 1)

    def _is_in_a_tuple(self, step: Compute | ScheduledMove, copy: Copy) -> bool:
        """A tanh of narrow floats, as in GELU, is not repeated: its first reader returns it too."""
        if _name(step) == "tanh" and is_narrow_float(copy[1].dtype):
            return len(self._readers[copy]) > 1 and copy not in self.stored
        return _name(step) in _LIBRARY_CALLS

    def _add(self, step: Compute | ScheduledMove) -> None:
        way, inside = self.ways[step], set[object]()
        for copy in step.writes:
            if way is FusionKind.COSTLY and len(self._readers[copy]) > 1:
                self.stored.add(copy)
            if (
                way is FusionKind.CHEAP
                and self._is_cheaper_stored(copy)
                and not _is_reduction(step)
            ):
                self.stored.add(copy)
            if self._weighs_loads and self._is_in_a_tuple(step, copy):
                self.in_tuples.add(copy)
                if way is FusionKind.CHEAP:
                    self.stored.add(copy)
            inside |= {step} if copy in self.stored else self._readers[copy]
        is_handed_on = way is FusionKind.ALIAS and self.stored.intersection(step.writes)
        for number, copy in enumerate(step.reads):
            is_rearranged = self.is_rearranged(step, number)
            if is_handed_on or (way is FusionKind.ALONE and not is_rearranged):
                self.stored.add(copy)
            self._readers[copy] |= (
                {step} if way in (FusionKind.FUSING, FusionKind.ALONE) else inside
            )
        if self._uses_libraries and _is_reduction(step):
            self.stored.update(self._read_by_library(step.reads[0]))

    def _read_by_library(self, copy: Copy) -> list[Copy]:
        if copy[1].block_bytes < _LEAST_FOR_A_LIBRARY:
            return []
        producer = self._producers.get(copy)
        if not isinstance(producer, Compute) or producer.op.name not in _IN_A_LIBRARY:
            return [copy]
        return [read for read in producer.reads if read[0].shape == copy[0].shape]


def loads_of(
    step: Compute | ScheduledMove, fused: Mapping[Copy, Mapping[Copy, int]]
) -> dict[Copy, int]:
    """Return the bytes that a step reads of each buffer, given those of the fused copies."""
    found: dict[Copy, int] = {}
    for copy in step.reads:
        found |= fused.get(copy, {copy: copy[1].block_bytes})
    if isinstance(step, ScheduledMove) or step.op.name in READS_A_PART:
        share = step.writes[0][1].block_bytes / max(step.reads[0][1].block_bytes, 1)
        return {copy: int(size * min(share, 1)) for copy, size in found.items()}
    return found


def _narrowed(steps: Sequence[Compute | ScheduledMove]) -> set[Copy]:
    narrow, others = set[Copy](), set[Copy]()
    for step in steps:
        is_narrow = isinstance(step, Compute) and narrows_operands(step.op)
        (narrow if is_narrow else others).update(step.reads)
    return narrow - others


def _is_reduction(step: Compute | ScheduledMove) -> bool:
    return isinstance(step, Compute) and is_reduction(step.op)


def _name(step: Compute | ScheduledMove | None) -> str:
    return step.op.name if isinstance(step, Compute) else ""


def _widens(step: Compute | ScheduledMove) -> bool:
    is_cast = _name(step) == "convert_element_type"
    return is_cast and step.writes[0][1].block_bytes > step.reads[0][1].block_bytes


def _reordered_in(loop: Compute | ScheduledMove | None) -> set[tuple[int, ...]]:
    """Return the long dims of the operands that the batched matmuls of a scan must transpose.

    A matmul wants the batch dims of an operand together, and so the summed and the free ones.
    """
    if not isinstance(loop, Compute) or loop.op.name != "scan":
        return set()
    found = set()
    for matmul in (step for step in loop.bodies[0].computes if step.op.name == "dot_general"):
        for number, spec in enumerate(matmul.strategy.operands):
            summed, batch = (dims[number] for dims in matmul.op.params["dimension_numbers"])
            kinds = [(d in summed, d in batch) for d, n in enumerate(spec.block_shape) if n > 1]
            if batch and len([*itertools.groupby(kinds)]) > len({*kinds}):
                found.add(_long_dims(spec))
    return found


def _long_dims(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(sorted(size for size in spec.block_shape if size > 1))


def unread_bodies(step: Compute, options: Options) -> Sequence[Schedule]:
    """Return the code inside an op that is run whole, as a `while` under `vmap` is."""
    op = step.op
    if op.name not in _WITH_CODE or not step.lacks_a_rule or not step.writes:
        return ()
    mesh = step.writes[0][1].process_mesh
    return [
        as_it_stands(Reader().graph(code), mesh, options) for code in jaxprs_in_params(op.params)
    ]


def workspace(step: Compute, backend: Backend) -> int:
    """Return the bytes that an op needs while it runs, if it is not fused."""
    op, (operands, results) = step.op, step.strategy
    size = step.rule.scratch(op, step.strategy) if step.rule.scratch else 0
    if not backend.loops_over_kernels or op.bodies or op.keeps_layouts or REGION in op.params:
        return size
    specs = (*operands, *results)
    # It computes on float32 copies of narrow floats. Readers mostly take a result as it is then.
    size += sum(wide_bytes(spec) for spec in specs if is_narrow_float(spec.dtype))
    size -= sum(spec.block_bytes for spec in results if is_narrow_float(spec.dtype))
    if op.name == "ragged_dot_general":
        # Each group gets a masked copy of the rows.
        rows = sum(map(wide_bytes, (operands[0], results[0])))
        return size + operands[2].shape[-1] * rows
    return size + int(_WORDS_ON_CPU.get(op.name, 0) * max(map(wide_bytes, specs), default=0))


def wide_bytes(spec: TensorSpec) -> int:
    """Return the size of a block whose elements are widened to at least 32 bits."""
    return math.prod(spec.block_shape) * max(spec.dtype.itemsize, 4)
