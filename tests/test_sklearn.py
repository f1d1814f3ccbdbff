import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import d2_pinball_score, make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from qrscale.sklearn import QuantileRegressor

rng = np.random.default_rng(0)
X = rng.normal(size=(201, 5))
y = 1 + X @ [2, -1, 0, 0, 0.1] + rng.standard_t(3, len(X))
WEIGHTS = rng.exponential(size=len(X)) * (rng.random(len(X)) > 0.2)


def objective(model, X, y, weights=None):
    loss = mean_pinball_loss(y, model.predict(X), sample_weight=weights, alpha=model.quantile)
    return loss + model.alpha * abs(model.coef_).sum()


@pytest.mark.parametrize("alpha", [1.0, 0.01])
def test_passes_check_estimator(alpha):
    check_estimator(QuantileRegressor(alpha=alpha), on_skip=None)


def test_has_the_parameters_and_defaults_of_scikit_learn():
    theirs = linear_model.QuantileRegressor().get_params()
    assert QuantileRegressor().get_params() == theirs | {"ordered": False}


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weights", [None, WEIGHTS, 3.0], ids=["plain", "weighted", "scalar"])
@pytest.mark.parametrize("alpha", [0, 0.03, 1])
def test_agrees_with_scikit_learn(alpha, weights, fit_intercept):
    parameters = {"quantile": 0.8, "alpha": alpha, "fit_intercept": fit_intercept}
    ours = QuantileRegressor(**parameters).fit(X, y, weights)
    theirs = linear_model.QuantileRegressor(**parameters).fit(X, y, weights)
    weights = weights if np.ndim(weights) else None
    assert ours.exact_
    assert objective(ours, X, y, weights) <= objective(theirs, X, y, weights) * (1 + 1e-12)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)
    np.testing.assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    assert isinstance(ours.intercept_, float)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))


@pytest.mark.parametrize("alpha", [0, 0.01])
@pytest.mark.parametrize("rows", [4, len(X)])
def test_collinear_and_constant_columns(rows, alpha):
    design, response = np.column_stack([X, X[:, 0], np.full(len(X), 9)])[:rows], y[:rows]
    ours = QuantileRegressor(alpha=alpha).fit(design, response)
    theirs = linear_model.QuantileRegressor(alpha=alpha).fit(design, response)
    assert ours.coef_[-1] == 0
    assert objective(ours, design, response) <= objective(theirs, design, response) + 1e-12


def test_many_quantiles_match_single_fits():
    levels = [0.9, 0.1]
    model = QuantileRegressor(quantile=levels, alpha=0.01).fit(X, y)
    singles = [QuantileRegressor(quantile=level, alpha=0.01).fit(X, y) for level in levels]
    assert (model.coef_.shape, model.intercept_.shape) == ((2, 5), (2,))
    np.testing.assert_allclose(model.predict(X).T, [single.predict(X) for single in singles])
    scores = [d2_pinball_score(y, single.predict(X), alpha=single.quantile) for single in singles]
    assert model.score(X, y) == pytest.approx(np.mean(scores))


def test_parallel_grid_search_over_a_pipeline():
    def search(regressor, jobs):
        pipeline = make_pipeline(StandardScaler(), regressor(quantile=0.7))
        grid = {"quantileregressor__alpha": [0, 0.02, 1]}
        scoring = make_scorer(mean_pinball_loss, alpha=0.7, greater_is_better=False)
        found = GridSearchCV(pipeline, grid, scoring=scoring, cv=3, n_jobs=jobs)
        return found.fit(pd.DataFrame(X, columns=list("abcde")), y).cv_results_["mean_test_score"]

    np.testing.assert_allclose(
        search(QuantileRegressor, 2), search(linear_model.QuantileRegressor, 1)
    )


def test_sparse_input_stays_sparse():
    model, thin = QuantileRegressor(alpha=0.01), X * (abs(X) > 1)
    expected = model.fit(thin, y).predict(thin)
    thin = sparse.csr_array(thin)
    np.testing.assert_allclose(model.fit(thin, y).predict(thin), expected)
    rows = np.arange(30_000)
    levels, values = sparse.csr_array((rows * 0 + 1.0, (rows, rows // 3))), np.sin(rows)
    model = QuantileRegressor(alpha=0, fit_intercept=False).fit(levels, values)
    np.testing.assert_array_equal(model.coef_, np.median(values.reshape(-1, 3), axis=1))


def test_solver_names_and_options():
    expected = QuantileRegressor(alpha=0).fit(X, y).coef_
    for solver in ("highs-ds", "highs-ipm", "revised simplex", "simplex"):
        model = QuantileRegressor(alpha=0, solver=solver).fit(X, y)
        np.testing.assert_allclose(model.coef_, expected)
    assert not QuantileRegressor(alpha=0, solver_options={"tol": 0.1}).fit(X, y).exact_
    with pytest.warns(UserWarning, match="'presolve' have no effect"):
        QuantileRegressor(solver_options={"presolve": False}).fit(X, y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantile", 50),
        ("quantile", "median"),
        ("alpha", -1),
        ("fit_intercept", "no"),
        ("solver", "glpk"),
        ("solver_options", 3),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        QuantileRegressor(**{name: value}).fit(X, y)
