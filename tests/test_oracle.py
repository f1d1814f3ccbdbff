"""The two exact references are right, and qrscale agrees with them."""

from fractions import Fraction
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

import qrscale
from tests import oracle
from tests.hard_problems import COLUMNS, LARGE_ROWS, SMALL_ROWS, generate
from tests.hunt import faults_on, fit_quietly
from tests.optimality import ExactProblem, as_integers
from tests.solvers import METHODS, on_numpy, runs


@cache
def tiny(seed):
    return generate(seed, rows=(1, 3, 5, 8, 13), columns=(1, 2, 3, 5))


def test_the_oracle_solves_a_program_that_starts_neither_primal_nor_dual_feasible():
    optimum = oracle.maximise([2, -1], [[-1, -1], [1, -1], [1, 2]], [-2, 1, 7])
    assert (optimum.value, optimum.x) == (4, [3, 2])


def test_the_oracle_knows_infeasible_and_unbounded_programs():
    with pytest.raises(oracle.Infeasible):
        oracle.maximise([1], [[1], [-1]], [1, -2])
    with pytest.raises(oracle.Unbounded):
        oracle.maximise([1, 1], [[1, -1]], [1])


@pytest.mark.parametrize("tau", [Fraction(1, 10), Fraction(1, 2), Fraction(2, 3)])
def test_the_oracle_finds_the_best_line_through_two_points(tau):
    rng = np.random.default_rng(0)
    points = list(zip(range(9), rng.integers(-4, 5, 9).tolist(), strict=True))

    def loss(first, second):
        slope = Fraction(second[1] - first[1], second[0] - first[0])
        residuals = [y - first[1] - slope * (x - first[0]) for x, y in points]
        return sum(r * (tau - (r < 0)) for r in residuals)

    optimum = oracle.solve([[1, x] for x, _ in points], [y for _, y in points], tau)
    assert optimum.value == min(loss(*pair) for pair in combinations(points, 2))


def test_the_oracle_takes_on_the_order_of_half_of_m_plus_n_pivots():
    rng = np.random.default_rng(0)
    sizes, pivots = [], []
    for rows in (8, 12, 16, 24, 32, 48, 64, 96):
        X = np.column_stack([np.ones(rows), rng.integers(-99, 100, (rows, 2))])
        c, A, b, _ = oracle.textbook_program(X, rng.integers(-999, 1000, rows), 0.5)
        sizes.append(len(b) + len(c))
        pivots.append(oracle.maximise(c, A, b).pivots)
    assert 0.5 < np.median(np.divide(pivots, sizes) * 2) < 2
    assert 0.75 < np.polyfit(np.log(sizes), np.log(pivots), 1)[0] < 1.25


def test_floats_become_integers_exactly():
    values = [0.0, 0.1, -3.0, 1e300, -5e-324]
    integers, unit = as_integers(values)
    assert [integer * unit for integer in integers] == list(map(Fraction, values))


@cache
def oracle_answers(seed):
    problem = tiny(seed)
    arguments = [(problem.X, problem.y, tau, problem.weights) for tau in problem.tau]
    return [(oracle.solve(*each), oracle.is_unique(*each)) for each in arguments]


TINY_SEEDS = range(60)


def test_the_two_exact_references_agree():
    for seed in TINY_SEEDS:
        problem = tiny(seed)
        exact = problem.exact
        for tau, (optimum, unique) in zip(problem.tau, oracle_answers(seed), strict=True):
            minimum = exact.minimum(tau, near=np.zeros(problem.X.shape[1]))
            assert minimum.value == optimum.value == exact.loss(optimum.x, tau), seed
            assert minimum.unique == unique, seed


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"coef": [2.0 - 1e-7]}, "falsely exact"),
        ({"coef": [1.0], "objective": 3.0, "exact": False, "gap": 1.0}, "wrong"),
        ({"coef": [1.0], "objective": 3.0, "exact": False, "gap": 0.3, "tol": 0.5}, "understated"),
        ({"coef": [np.nan], "objective": 5.0}, "dropped"),
        ({"exact": False}, "unproven"),
        ({"objective": 2.001}, "is not the loss"),
        ({"unique": True}, "falsely unique"),
        ({"tau": 0.375, "objective": 1.75}, "falsely not unique"),
    ],
)
def test_the_check_of_optimality_finds_each_fault(change, fault):
    problem = ExactProblem(np.ones((4, 1)), [1, 2, 3, 4])
    right = {"tau": 0.5, "coef": [2.0], "objective": 2.0, "exact": True, "unique": False, "gap": 0}
    assert problem.faults(**right) == []
    assert any(fault in found for found in problem.faults(**right | change))


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy, methods=METHODS))
def test_qrscale_agrees_with_the_oracle(method, backend):
    # Nearly every problem has a shape of its own, which JAX compiles for.
    for seed in TINY_SEEDS if backend == "numpy" else TINY_SEEDS[:12]:
        problem = tiny(seed)
        exact = problem.exact
        fit = fit_quietly(problem, method=method, backend=backend)
        assert fit.exact.all(), seed
        for tau, coef, (optimum, _) in zip(fit.tau, fit.coef, oracle_answers(seed), strict=True):
            tolerance = exact.tolerance(exact.minimum(tau, coef), tau)
            assert exact.loss(coef, tau) - optimum.value <= tolerance, seed


# The methods share each problem, and so its proven minima.
shared_problem = cache(generate)


def failures(seeds, rows=SMALL_ROWS, columns=COLUMNS, **options):
    problems = {seed: shared_problem(seed, rows, columns) for seed in seeds}
    faults = {seed: (str(each), faults_on(each, **options)) for seed, each in problems.items()}
    return {seed: found for seed, found in faults.items() if found[1]}


@pytest.mark.parametrize("method", METHODS)
def test_small_generated_problems(method):
    assert failures(range(1000, 1100), method=method, backend="numpy") == {}


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy, methods=METHODS))
def test_generated_problems_of_one_shape(method, backend):
    assert failures(range(40), (200,), (3,), method=method, backend=backend) == {}


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy, methods=METHODS))
def test_screened_generated_problems(method, backend):
    assert failures(range(8), (8_000,), (5,), method=method, backend=backend) == {}


@pytest.mark.parametrize("method", METHODS)
def test_weights_over_eight_decades_on_few_distinct_rows(method):
    assert failures((13, 17, 849), method=method, backend="numpy") == {}


@pytest.mark.parametrize("method", METHODS)
def test_a_plane_that_fits_every_row_up_to_rounding(method):
    assert failures((5271, 5578, 5752), method=method, backend="numpy") == {}


@pytest.mark.parametrize("method", METHODS)
def test_a_basis_of_nearly_dependent_rows_excuses_no_real_residual(method):
    seeds = 100_384, 103_169, 104_443, 105_904, 107_112, 261_777
    problems = map(generate, seeds)
    assert not [fault for each in problems for fault in faults_on(each, method=method)]


def test_ties_stay_ordered_when_a_solver_all_but_reaches_a_perfect_fit():
    assert faults_on(generate(224_588), method="irls") == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", METHODS)
def test_many_small_generated_problems(method):
    assert failures(range(2000, 3000), method=method, backend="numpy") == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("preprocess", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_long_generated_problems(method, preprocess):
    options = {"method": method, "backend": "numpy", "preprocess": preprocess}
    assert failures(range(25), LARGE_ROWS, **options) == {}


@cache
def highs_problem():
    rng = np.random.default_rng(5)
    n, taus = 6_000, (0.1, 0.5, 0.93)
    X = np.column_stack([np.ones(n), rng.chisquare(2, n), rng.standard_normal((n, 3))])
    y, weights = X.sum(1) + (1 + X[:, 1]) * rng.standard_t(3, n), rng.exponential(size=n)
    # The dual: maximise y'd subject to X'd = 0 and (τ − 1)w ≤ d ≤ τw.
    equalities = {"A_eq": sparse.csr_array(X.T), "b_eq": np.zeros(5)}
    duals = [linprog(-y, bounds=np.outer(weights, [tau - 1, tau]), **equalities) for tau in taus]
    return (X, y, taus, weights), duals


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy))
def test_qrscale_agrees_with_highs(method, backend):
    arguments, duals = highs_problem()
    fit = qrscale.fit(*arguments, method=method, backend=backend)
    np.testing.assert_allclose(fit.objective, [-dual.fun for dual in duals], rtol=1e-9)
    np.testing.assert_allclose(fit.coef, [-dual.eqlin.marginals for dual in duals], atol=1e-6)


def test_nearly_collinear_columns_with_weights_over_eight_decades_are_proven():
    assert faults_on(generate(149_611)) == []
