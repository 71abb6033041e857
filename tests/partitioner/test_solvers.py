"""The solvers against brute force, and the closed form of prices against the planner."""

import itertools

import numpy as np
import pytest

import reshard as rs
from reshard.partitioner.problem.cost_model import calls_between
from reshard.partitioner.problem.problem import Limit, PairCosts, Problem, Sum
from reshard.partitioner.solver import milp, mini_bucket
from reshard.partitioner.solver.symmetry import Symmetry
from tests.support import FEWEST_BYTES, layouts, mesh_of


def random_sum(rng, sizes, tables):
    pairs = [rng.choice(len(sizes), 2, replace=False) for _ in range(tables)]
    return Sum(
        {choice: rng.integers(99, size=n).astype(float) for choice, n in enumerate(sizes)},
        [
            PairCosts(a, b, rng.integers(99, size=(sizes[a], sizes[b])).astype(float))
            for a, b in pairs
        ],
    )


def every_pick(problem):
    return itertools.product(*map(range, problem.sizes))


@pytest.mark.parametrize("solver", [mini_bucket, milp], ids=["quick", "optimal"])
@pytest.mark.parametrize("seed", range(8))
def test_a_solver_equals_brute_force(solver, seed):
    rng = np.random.default_rng(seed)
    problem = Problem(random_sum(rng, rng.integers(1, 5, size=6), 10))
    answer, least = solver.solve(problem), min(map(problem.cost.at, every_pick(problem)))
    assert answer.bound - 1e-6 <= least == problem.cost.at(answer.picks)


@pytest.mark.parametrize("seed", range(24))
def test_the_optimal_solver_equals_brute_force_within_limits(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 5, size=5)
    cost, *held = (random_sum(rng, sizes, tables) for tables in (8, 2, 0))
    known = rng.integers(sizes)
    problem = Problem(cost, [Limit(one, one.at(known)) for one in held])
    fitting = [p for p in every_pick(problem) if all(h.at(p) <= most for h, most in problem.limits)]
    answer = milp.solve(problem)
    assert tuple(answer.picks) in fitting
    assert cost.at(answer.picks) == min(map(cost.at, fitting)) == pytest.approx(answer.bound)


@pytest.mark.parametrize("seed", range(8))
def test_an_answer_that_stops_early_has_a_true_bound(monkeypatch, seed):
    monkeypatch.setattr(milp, "_FEW_VARIABLES", 0)
    monkeypatch.setattr(milp, "_GAP", 0.1)
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 5, size=5)
    cost, held = (random_sum(rng, sizes, tables) for tables in (8, 2))
    most = np.quantile([*map(held.at, every_pick(Problem(cost)))], 0.1)
    least = min(cost.at(picks) for picks in every_pick(Problem(cost)) if held.at(picks) <= most)
    answer = milp.solve(Problem(cost, [Limit(held, most)]))
    assert 0.9 * cost.at(answer.picks) - 1e-3 <= answer.bound <= least + 1e-3


def test_a_limit_that_cannot_be_kept_is_exceeded_the_least():
    cost, held = (Sum({0: np.array(x)}, []) for x in ([1.0, 2, 3], [9.0, 7, 5]))
    assert milp.solve(Problem(cost, [Limit(held, 1)])).picks == [2]


def test_the_quick_solver_stays_near_the_optimum_where_tables_grow_too_large(monkeypatch):
    monkeypatch.setattr(mini_bucket, "_MOST_ENTRIES", 27)
    problem = Problem(random_sum(np.random.default_rng(0), [3] * 8, 30))
    least = min(map(problem.cost.at, every_pick(problem)))
    assert problem.cost.at(mini_bucket.solve(problem).picks) <= 1.1 * least


def test_equal_layers_are_one_choice_and_cost_what_they_did():
    rng = np.random.default_rng(0)
    own, move = rng.random(3), 1 - np.eye(3)
    chain = Sum(dict.fromkeys(range(40), own), [PairCosts(n, n + 1, move) for n in range(39)])
    ties, problem = Symmetry(chain), Problem(chain)
    tied = ties.tied(problem)
    answer = milp.solve(tied)
    assert len(tied.sizes) < 10
    assert tied.cost.at(answer.picks) == pytest.approx(chain.at(ties.untied(answer).picks))
    assert tied.cost.at(answer.picks) == pytest.approx(40 * own.min())


def test_the_closed_form_gives_about_the_bytes_of_the_plans():
    mesh, ours, planned = mesh_of(2, 4), 0, 0
    for old, new in itertools.product(layouts(mesh, 2, ["P"]), layouts(mesh, 2)):
        ends = [rs.TensorSpec((64, 64), "float32", layout) for layout in (old, new)]
        ours += sum(call.received_bytes for call in calls_between(*ends))
        planned += rs.plan((64, 64), "float32", old, new, options=FEWEST_BYTES).received_bytes
    assert ours == pytest.approx(planned, rel=0.1)
