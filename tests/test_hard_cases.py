"""Inputs on which solvers tend to fail, graded exactly against proven minima."""

from fractions import Fraction
from functools import cache

import numpy as np
import pytest

from tests.hard_problems import Problem
from tests.hunt import fit_quietly
from tests.optimality import ExactProblem
from tests.solvers import METHODS, runs

SHORT = """
    collinear_1e10 collinear_1e6 constant_y many_levels mixed_units more_columns_than_rows offset_y
    one_spare_row rank_deficient single_row square tiny_weights tiny_y whole_n_tau year_quartic
""".split()  # noqa: SIM905
LONG = """
    bimodal_gap cauchy_leverage discrete_ties duplicated_rows extreme_tau
    heteroskedastic_no_intercept huge_and_zero_weights mostly_perfect_fit one_outlier perfect_fit
    periodic_rows rare_dummies sorted_by_y timestamps zero_inflated
""".split()  # noqa: SIM905
CASES = SHORT + LONG
# These are screened and nearly of one shape, so they cost JAX few compilations.


@cache
def load(shared, name):
    case = dict(np.load(shared / "hard_cases" / f"{name}.npz"))
    parts = zip(case["objective"], case["objective_lo"], strict=True)
    case["minimum"] = [Fraction(high) + Fraction(low) for high, low in parts]
    return case, ExactProblem(case["X"], case["y"], case.get("weights"))


def solve(shared, name, **options):
    """The case, its fit, and the exact excess over each minimum."""
    case, exact = load(shared, name)
    fit = fit_quietly(Problem(case["X"], case["y"], case["tau"], case.get("weights")), **options)
    losses = map(exact.loss, fit.coef, fit.tau, strict=True)
    excess = [float(loss - least) for loss, least in zip(losses, case["minimum"], strict=True)]
    return case, fit, np.array(excess)


def assert_solved(shared, name, **options):
    case, fit, excess = solve(shared, name, **options)
    assert np.all(excess <= case["tolerance"]), excess / case["tolerance"]
    assert fit.exact.all()
    assert fit.rank == case["rank"]
    np.testing.assert_array_equal(fit.unique, case["unique"])


def test_no_case_is_left_out(shared):
    assert sorted(path.stem for path in shared.glob("hard_cases/*.npz")) == sorted(CASES)


def quick(method, backend, name):
    return backend == "numpy" and (method == "auto" or name in SHORT)


@pytest.mark.parametrize(("method", "backend", "name"), runs(quick, CASES))
def test_hard_case(shared, method, backend, name):
    assert_solved(shared, name, method=method, backend=backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize("method", METHODS)
def test_hard_case_without_screening(shared, method, name):
    assert_solved(shared, name, method=method, backend="numpy", preprocess=False)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        pytest.param(method, name, marks=() if method == "auto" else pytest.mark.exhaustive)
        for method in ("auto", *METHODS)
        for name in CASES
    ],
)
def test_the_reported_gap_holds_on_hard_cases(shared, method, name):
    case, fit, excess = solve(shared, name, method=method, backend="numpy", tol=1e-4)
    assert np.all(fit.exact | (fit.gap <= 1e-4))
    allowed = np.where(fit.exact, 0, fit.gap) * (case["objective"] + excess)
    assert np.all(excess <= allowed + case["tolerance"])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.exhaustive if name in [*LONG, "many_levels"] else ())
        for name in CASES
    ],
)
def test_the_check_of_optimality_proves_the_stored_answers(shared, name):
    case, exact = load(shared, name)
    tau = case["tau"][-1]
    minimum = exact.minimum(tau, near=case["coef"][-1])
    assert abs(minimum.value - case["minimum"][-1]) <= 1e-30 * minimum.value
    assert (minimum.unique, exact.rank) == (case["unique"][-1], case["rank"])
    assert exact.tolerance(minimum, tau) == pytest.approx(case["tolerance"][-1], rel=0.5, abs=0)
