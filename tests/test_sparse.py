"""Designs that are solved sparse: SciPy's matrices, large categories, and dense dummies."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.interpolate import BSpline

import qrscale
from qrscale.models import dummies, single
from tests.hard_problems import fixed_effects, generate
from tests.hunt import faults_on
from tests.panels import imbalance
from tests.solvers import METHODS, on_numpy_or, runs

LEVELS = 120
TAU = [0.03, 0.5, 0.77]


def panel(n=3_000):
    rng = np.random.default_rng(0)
    level = rng.permutation(np.arange(n) % LEVELS)
    dummies = np.eye(LEVELS)[level, 1:]
    X = np.column_stack([np.ones(n), rng.normal(size=n), dummies, rng.random(n) < 0.3])
    return X, X @ rng.normal(size=X.shape[1]) + rng.standard_t(3, n), level


@pytest.fixture
def absorbed_only(monkeypatch):
    solve = single.solve_rows

    def unless_screened(*arguments):
        assert not arguments[-1], "fell back on the dense design"
        return solve(*arguments)

    monkeypatch.setattr(single, "solve_rows", unless_screened)
    monkeypatch.setattr(dummies, "sparse_seconds", lambda rows, entries: 0)


def assert_as_on_all_columns(X, y, weights=None, **options):
    fit = qrscale.fit(X, y, TAU, weights, **options)
    whole = qrscale.fit(X.toarray() if sparse.issparse(X) else X, y, TAU, weights, preprocess=False)
    assert fit.exact.all()
    np.testing.assert_allclose(fit.objective, whole.objective, rtol=1e-11)
    np.testing.assert_array_equal(fit.unique, whole.unique)
    return fit


def test_only_many_dummies_are_made_sparse():
    X = panel()[0]
    np.testing.assert_array_equal(dummies.as_best_solved(X).toarray(), X)
    assert isinstance(dummies.as_best_solved(X + 1), np.ndarray)
    assert isinstance(dummies.as_best_solved(sparse.csr_array(X[:, :10])), np.ndarray)


@pytest.mark.usefixtures("absorbed_only")
@pytest.mark.parametrize(("method", "backend"), runs(on_numpy_or(), methods=("auto", *METHODS)))
def test_every_method_finishes_an_absorbed_fit(method, backend):
    X, y, _ = panel()
    assert_as_on_all_columns(X, y, method=method, backend=backend)


@pytest.mark.usefixtures("absorbed_only")
def test_weights_ties_and_dummies_alone():
    X, y, level = panel()
    assert_as_on_all_columns(np.asfortranarray(X), y, np.arange(len(y)) % 7)
    assert_as_on_all_columns(X, y.round())
    assert_as_on_all_columns(np.eye(LEVELS)[level], y)


@pytest.mark.usefixtures("absorbed_only")
@pytest.mark.parametrize("first", [True, False])
def test_of_collinear_columns_the_last_is_dropped(first):
    X, y, level = panel()
    fixed = np.sqrt(level)[:, None]
    with pytest.warns(UserWarning, match="collinear"):
        fit = assert_as_on_all_columns(np.hstack([fixed, X] if first else [X, fixed]), y)
    assert np.flatnonzero(~fit.kept).tolist() == [LEVELS + (1 if first else 2)]


@pytest.mark.parametrize("column", [1, 50])
def test_a_missing_value_is_named(column):
    X, y, level = panel()
    row = np.argmax(level == 49)
    X[row, column] = np.nan
    with pytest.raises(ValueError, match=f"'x{column}' of X, at row {row}"):
        qrscale.fit(X, y)


@pytest.mark.parametrize("seed", range(6))
def test_hard_problems_with_fixed_effects(seed, monkeypatch):
    monkeypatch.setattr(dummies, "sparse_seconds", lambda rows, entries: 0)
    assert faults_on(generate(seed, [400], [40], [fixed_effects])) == []


@pytest.mark.parametrize("size", [1e-170, 1e170])
def test_a_dummy_of_extreme_size_is_fitted(size):
    X, y, _ = panel()
    expected = qrscale.fit(X, y).coef
    X[:, 50] *= size
    np.testing.assert_allclose(
        qrscale.fit(X, y).coef * abs(X).max(0), expected * abs(panel()[0]).max(0)
    )


def test_resamples_that_lose_a_level_keep_what_they_determine():
    X, y, level = panel()
    with pytest.warns(UserWarning, match="singular|a single cluster decides"):
        draws = qrscale.fit(X, y).bootstrap(3, scheme="xy", cluster=level, seed=0)
    assert draws.n_failed == 3
    with pytest.warns(UserWarning, match="collinear"):
        refit = qrscale.fit(X, y, 0.5, draws.weights(1), preprocess=False)
    np.testing.assert_allclose(draws.coef[1, [1, -1]], refit.coef[[1, -1]])


@pytest.mark.usefixtures("absorbed_only")
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_any_sparse_format_fits_predicts_and_pickles(kind):
    X, y, _ = panel()
    given = kind(X)
    fit = assert_as_on_all_columns(given, y)
    given.data[:] = 1  # the fit has its own copy
    fit = pickle.loads(pickle.dumps(fit))
    for predicted in fit.predict(kind(X)), fit.predict(X), fit.fitted:
        np.testing.assert_allclose(predicted, X @ fit.coef.T, atol=1e-12)


@pytest.mark.usefixtures("absorbed_only")
@pytest.mark.parametrize("kind", ["banded", "scattered"])
def test_columns_that_are_no_factor(kind):
    rng, n = np.random.default_rng(1), 8_000
    knots = np.r_[0, 0, 0, np.linspace(0, 1, 600), 1, 1, 1]
    X = BSpline.design_matrix(rng.random(n), knots, 3)
    if kind == "scattered":
        X = sparse.random_array((n, 150), density=0.04, rng=rng, format="csr")
    y = X @ rng.normal(size=X.shape[1]) + rng.standard_t(2, n)
    fit = qrscale.fit(X, y, 0.35)
    assert fit.exact
    assert imbalance(X, y, np.ones(n), 0.35, fit.fitted) < 1e-8
    assert imbalance(X, y, np.ones(n), 0.36, fit.fitted) > 1  # the check can fail


def test_a_nearly_collinear_sparse_column_is_not_dropped():
    X, y, _ = panel()
    X = np.column_stack([X, X[:, 5] * (1 + 1e-9 * np.cos(np.arange(len(y))))])
    fit = qrscale.fit(sparse.csr_array(X), y)
    assert fit.exact
    assert fit.kept.all()


@pytest.mark.usefixtures("absorbed_only")
def test_the_lasso_on_sparse_columns():
    X, y, _ = panel()
    path = qrscale.lasso_path(sparse.csr_array(X), y, 0.4, [0.7, 6.1, 30.3])
    whole = qrscale.lasso_path(X, y, 0.4, [0.7, 6.1, 30.3], preprocess=False)
    assert path.exact.all()
    np.testing.assert_allclose(path.objective, whole.objective, rtol=1e-11)
    np.testing.assert_array_equal(path.coef == 0, whole.coef == 0)
    np.testing.assert_allclose(path.predict(sparse.csr_array(X)), path.predict(X), atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_a_wide_sparse_lasso_is_solved_on_a_working_set(seed, monkeypatch):
    rng, n = np.random.default_rng(seed), 300
    X = sparse.random_array((n, 400), density=0.02, rng=rng, format="csr")
    X = sparse.hstack([np.ones((n, 1)), X.ceil() if seed % 2 else X], "csr")
    y = X[:, :30] @ rng.normal(0, 3, 30) + rng.standard_t(3, n)
    y, w = y.round() if seed % 3 else y, rng.integers(3, size=n) if seed > 3 else None
    whole = qrscale.fit(X.toarray(), y, [0.3, 0.5], w, penalty=1.3, preprocess=False)
    monkeypatch.setattr(single, "SMALL_DESIGN", 0)
    monkeypatch.delattr(single, "_solve_rows")
    fit = qrscale.fit(X, y, [0.3, 0.5], w, penalty=1.3)
    assert fit.exact.all()
    np.testing.assert_allclose(fit.objective, whole.objective, rtol=1e-11)
    np.testing.assert_array_equal(fit.unique, whole.unique)


@pytest.mark.usefixtures("absorbed_only")
def test_a_long_run_of_empty_columns():
    X, y, _ = panel()
    with pytest.warns(UserWarning, match="collinear"):
        assert_as_on_all_columns(sparse.hstack([sparse.csr_array((len(y), 200)), X[:, :9]]), y)


def test_a_sparse_design_of_zeros_fits_0():
    X, y = sparse.csr_array((40_000, 2_000)), np.ones(40_000)
    with pytest.warns(UserWarning, match="collinear"):
        fit = qrscale.fit(X, y)
    assert (fit.exact, fit.objective, fit.predict(X[:1])) == (True, 20_000, 0)


def test_a_sparse_entry_that_is_not_finite_is_named():
    X = sparse.csr_array(([1.0, np.inf], ([0, 2], [0, 1])), (4, 2))
    with pytest.raises(ValueError, match="column 1 of X, at row 2, is inf"):
        qrscale.fit(X, np.ones(4))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"se": "ker"},
        {"se": "iid"},
        {"cluster": np.arange(3_000) % 41},
        {"se": "boot", "scheme": "pwy", "draws": 3, "seed": 0},
    ],
)
def test_a_large_category_has_the_errors_of_its_dense_dummies(options):
    X, y, level = panel()
    frame = pd.DataFrame({"y": y, "x": X[:, 1], "g": level, "z": X[:, -1]})
    fit = qrscale.rq("y ~ x + C(g) + z", frame, 0.43)
    assert sparse.issparse(fit.sample.X)
    np.testing.assert_array_equal(fit.design(frame), X)
    dense = qrscale.fit(X, y, 0.43)
    np.testing.assert_allclose(fit.summary(**options).se, dense.summary(**options).se, rtol=1e-6)


def test_a_large_category_predicts_nothing_for_empty_cells_and_gaps():
    _, y, level = panel()
    frame = pd.DataFrame({"y": y, "g": level, "h": np.arange(len(y)) % 2 * (level > 0)})
    with pytest.warns(UserWarning, match="collinear"):
        fit = qrscale.rq("y ~ C(g) * C(h)", frame)
    with pytest.warns(UserWarning, match="never seen"):
        predicted = fit.predict({"g": [0, 0, None, 7], "h": [0, 1, 0, 1]})
    assert np.isnan(predicted).tolist() == [False, True, True, False]
    assert predicted[0] == pytest.approx(np.quantile(y[level == 0], 0.5))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("formula", ["y ~ x + C(g)", "y ~ x + C(g) | f"])
def test_groups_keep_a_large_category_sparse(formula, monkeypatch):
    X, y, level = panel()
    at = np.arange(len(y))
    part = np.where(level < 5, 0, at % 2) + 2 * (at < 9)
    frame = pd.DataFrame({"y": y, "x": X[:, 1], "g": level, "f": at % 7, "part": part})
    frame["w"] = (1 + np.sin(at) ** 2) * (part != 3)
    dense = qrscale.rq(formula, frame, [0.43, 0.81], "w", by="part")
    monkeypatch.setattr("qrscale.fitting.SMALL_DESIGN", 0)
    fits = pickle.loads(pickle.dumps(qrscale.rq(formula, frame, [0.43, 0.81], "w", by="part")))
    assert sparse.issparse(fits.sample.X)
    np.testing.assert_allclose(fits.objective, dense.objective, rtol=1e-11, atol=1e-12)
    new = frame[:300].assign(part=at[:300] % 4, x=np.where(at[:300] % 50, 1, np.nan))
    predicted, expected = (own.predict(new, unseen="nan") for own in (fits, dense))
    np.testing.assert_allclose(predicted, expected, atol=1e-9)
    np.testing.assert_allclose(fits.summary().se, dense.summary().se, rtol=1e-6)


def test_the_chain_warns_of_few_rows_for_each_column():
    X, y, _ = panel()
    with pytest.warns(UserWarning, match="mcmb"):
        qrscale.fit(X[:90, :2], y[:90]).bootstrap(20, scheme="mcmb", seed=0)
