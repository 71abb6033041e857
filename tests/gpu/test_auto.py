"""Plans of `auto_parallel`, as XLA's GPU compiler builds them."""

from tests.gpu.test_simulation import run

START = """
    from benchmarks.timing import peak_bytes
    from tests.transforms.steps import in_parts, training
    from tests.transforms.test_recompute import chosen, mlps

    mesh = rs.ProcessMesh(range(8))
"""


def test_unrolled_layers_with_small_weights_free_their_activations_as_they_go():
    script = """
    loss, args = mlps(12, False, width=64, rows=1 << 20)
    carries = 12 * (1 << 20) * 64 * 4 // 8
    step = chosen(training(loss), args, mesh, memory_bytes=3 * carries)
    assert step.explain().recomputed and not step.explain().offloaded
    assert peak_bytes(step.lower().compile()) <= 3 * carries
    """
    run(START + script, count=8)


def test_what_is_offloaded_leaves_the_memory_of_the_device():
    script = """
    for is_stacked in True, False:
        loss, args = mlps(24, is_stacked, width=64, rows=1 << 20)
        carries = 24 * (1 << 20) * 64 * 4 // 8
        step = chosen(training(loss), args, mesh, memory_bytes=carries, time_limit=1e-3)
        offloaded = sum(value.offloaded_bytes for value in step.explain().offloaded)
        compiled = step.lower().compile()
        assert compiled.memory_analysis().host_temp_size_in_bytes >= offloaded > 0
        assert peak_bytes(compiled) <= carries
    """
    run(START + script, count=8)


def test_microbatches_keep_to_the_budget_and_reduce_their_gradients_once():
    script = """
    loss, args = mlps(4, True, width=512, rows=1 << 19)
    budget = 512 << 20
    step = chosen(in_parts(loss), args, mesh, memory_bytes=budget, recompute=False, stages=1)
    report, compiled = step.explain(), step.lower().compile()
    assert report.choice.microbatches > 1 and peak_bytes(compiled) <= budget
    sums = [move for move in report.moves if move.plan.source.dist_attr.is_partial()]
    assert sums and all(move.repeats == 1 for move in sums)
    loops, _, outside = compiled.as_text().partition("\\nENTRY ")
    reductions = "all-reduce(", "all-reduce-start(", "reduce-scatter("
    assert any(name in outside for name in reductions)
    assert not any(name in loops for name in reductions)
    """
    run(START + script, count=8)
