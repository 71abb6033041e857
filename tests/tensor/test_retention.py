"""What a new shape leaves behind once the package's bounded caches have dropped it."""

import gc

import jax
import pytest
from jax._src.interpreters import partial_eval

import reshard as rs
from reshard.utils.caches import ALL_CACHES
from tests.support import attr, counting, mesh_of

GRID, LINE = mesh_of(2, 4), mesh_of(3, first=5)
LEAN = rs.Options(max_scratch_bytes=16_000)


def tensor(rows, layout="S0,S1"):
    return rs.DistTensor(counting(rows, rows + 2), attr(GRID, layout))


def by_blocks(rows):
    source = tensor(rows)
    rs.DistTensor.from_local({p: source.local(p) for p in GRID.process_ids}, source.dist_attr)


MOVES = {
    "on one mesh": lambda rows: tensor(rows).reshard("S1,S0"),
    "to and from Partial": lambda rows: tensor(rows, "R,S0").reshard("P,S0").numpy(),
    "between meshes": lambda rows: tensor(rows).reshard(attr(LINE, "S0"), donate=True),
    "of a tied tree": lambda rows: rs.reshard([tensor(rows)] * 2, "S1,S0"),
}
RARER = {
    "in chunks": lambda rows: tensor(4 * rows).reshard(attr(LINE, "S0"), options=LEAN),
    "of blocks": by_blocks,
    "of a tensor": lambda rows: rs.DistTensor(tensor(rows), attr(GRID, "S1,S0")),
    "of an array": lambda rows: rs.DistTensor(jax.device_put(counting(rows, 3)), attr(GRID, "R,R")),
}


clear_bounded_caches = ALL_CACHES.cache_clear


def live_programs():
    return len(jax.devices()[0].client.live_executables())


@pytest.fixture
def no_garbage_collector():
    clear_bounded_caches()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collector")
@pytest.mark.parametrize("use", (MOVES | RARER).values(), ids=MOVES | RARER)
def test_a_program_is_freed_as_soon_as_the_caches_drop_it(use):
    before = live_programs()
    use(21)
    assert live_programs() > before
    clear_bounded_caches()
    assert live_programs() == before


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_common_move_leaves_no_trace_of_its_shape_in_jax(move):
    """JAX keeps the trace of a `jax.numpy` function for every shape, without a bound."""

    def traces_after(rows):
        move(rows)
        clear_bounded_caches()
        gc.collect()
        return partial_eval.trace_to_jaxpr.cache_info().currsize

    assert traces_after(37) >= traces_after(53)


def test_jax_clears_the_packages_caches_with_its_own():
    ends = attr(GRID, "S0,S1"), "S1,R"
    plan = rs.plan((5, 6), "int8", *ends)
    assert rs.plan((5, 6), "int8", *ends) is plan
    jax.clear_caches()
    assert rs.plan((5, 6), "int8", *ends) is not plan
