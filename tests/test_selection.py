import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import GroupKFold
from sklearn.utils.estimator_checks import check_estimator

import qrscale
from qrscale.inputs.penalties import Penalty
from qrscale.sklearn import QuantileRegressor, QuantileRegressorCV
from tests.test_lasso import least_objective

RULES = ("auto", "cv", "bic")
TRUTH = np.pad([1, 2, -1.5, 1], (0, 16))
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(300), rng.normal(size=(300, 19))])
y = X @ TRUTH + rng.standard_t(3, 300)
FRAME = pd.DataFrame(X[:, 1:6], columns=list("abcde")).assign(y=y, firm=np.arange(300) % 10)


@pytest.mark.parametrize("rule", RULES)
def test_a_chosen_lasso_is_exact_and_ignores_units(rule):
    fit = qrscale.fit(X, y, 0.4, penalty=rule)
    assert fit.objective == pytest.approx(least_objective(X, y, 0.4, fit.penalty), rel=1e-9)
    assert fit.coef[:4].all()
    assert np.count_nonzero(fit.coef) <= (15 if rule == "cv" else 6)
    units, shift = 10.0 ** np.arange(-9, 11), 7 * (np.arange(20) > 0)
    other = qrscale.fit((X + shift) * units, 1000 * y, 0.4, penalty=rule)
    np.testing.assert_allclose((other.coef * units / 1000)[1:], fit.coef[1:], atol=1e-8)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.exhaustive)])
def test_a_choice_is_the_same_on_both_backends_and_for_sparse_columns(backend):
    expected = qrscale.fit(sparse.csr_array(X[:, :6]), y, penalty="bic").coef
    fit = qrscale.fit(X[:, :6], y, penalty="bic", backend=backend)
    np.testing.assert_allclose(fit.coef, expected, atol=1e-9)


def test_the_automatic_penalty_seldom_lets_noise_in():
    noise = np.random.default_rng(1).standard_cauchy((40, 300))
    entered = [qrscale.fit(X, own, 0.25, penalty="auto").coef[1:].any() for own in noise]
    assert sum(entered) <= 4


@pytest.mark.parametrize("rule", RULES)
def test_scad_does_not_shrink_large_coefficients(rule):
    fit = qrscale.fit(X, y, penalty=rule, penalty_type="scad")
    np.testing.assert_allclose(fit.coef[:4], qrscale.fit(X[:, :4], y).coef, atol=0.06)


def test_a_refit_has_the_chosen_columns_and_predicts():
    lasso = qrscale.rq("y ~ . - firm", FRAME, [0.3, 0.5], penalty="auto")
    plain = qrscale.rq("y ~ a + b + c", FRAME, [0.3, 0.5])
    refit = pickle.loads(pickle.dumps(lasso.refit()))
    assert refit.names == plain.names
    np.testing.assert_allclose(refit.predict(FRAME), plain.predict(FRAME), atol=1e-10)
    np.testing.assert_allclose(refit.summary().se, plain.summary().se, rtol=1e-8)
    arrays = qrscale.fit(X, y, penalty="auto").refit()
    np.testing.assert_allclose(arrays.predict(X), X[:, :4] @ arrays.coef, atol=1e-10)
    with pytest.raises(ValueError, match="this has none"):
        plain.refit()


def test_folds_respect_groups_and_time():
    rows, firm = np.arange(300), FRAME.firm.to_numpy()
    grouped = Penalty(folds=firm).splits(rows)
    assert sorted(np.concatenate([scored for _, scored in grouped])) == list(rows)
    assert not any(set(firm[fitted]) & set(firm[scored]) for fitted, scored in grouped)
    forward = Penalty(folds="forward").splits(rows)
    assert [(fitted.max() + 1, scored.min()) for fitted, scored in forward] == [
        (at, at) for at in range(50, 300, 50)
    ]


def test_folds_of_copies_choose_a_stronger_penalty():
    copies = pd.DataFrame(X[:60, 1:]).add_prefix("x").assign(y=y[:60]).loc[np.arange(300) // 5]
    leaking, grouped = (
        qrscale.rq("y ~ .", copies.reset_index(drop=True), penalty="cv", folds=folds).penalty[1]
        for folds in (5, np.arange(300) // 5)
    )
    assert grouped > 2 * leaking


def test_each_group_chooses_its_own_penalty():
    half = FRAME.assign(half=FRAME.firm % 2)
    groups = qrscale.rq("y ~ a + b + d", half, by="half", penalty="cv", folds="firm")
    alone = qrscale.rq("y ~ a + b + d", half[half.half == 1], penalty="cv", folds="firm")
    np.testing.assert_allclose(groups[1].penalty, alone.penalty)
    np.testing.assert_allclose(groups[1].coef, alone.coef, atol=1e-10)


def test_absorbed_effects_are_not_penalised():
    shifted = FRAME.assign(y=y + 50 * FRAME.firm)
    fit = qrscale.rq("y ~ a + b + c + d + e | firm", shifted, penalty="auto")
    assert (fit.coef != 0).tolist() == [True, True, True, False, False]
    assert fit.refit().names == ("a", "b", "c")


def test_frequencies_count_as_copies():
    counts = np.arange(300) % 3 + 1
    weighted = qrscale.fit(X, y, 0.5, counts, weight_type="frequency", penalty="auto")
    copied = qrscale.fit(X.repeat(counts, 0), y.repeat(counts), penalty="auto")
    np.testing.assert_allclose(weighted.penalty, copied.penalty, rtol=0.06)


@pytest.mark.parametrize("p", [20, 260])
def test_the_default_path_runs_from_no_column_to_many(p):
    wide = np.column_stack([X, np.random.default_rng(2).normal(size=(300, p - 20))])[:120]
    path = qrscale.lasso_path(wide, y[:120], 0.6)
    counts = np.count_nonzero(path.coef[:, 1:], axis=1)
    assert counts[0] == 0 < counts[2]
    assert counts[-1] >= 15
    for step in 5, 14, 23:
        least = least_objective(wide, y[:120], 0.6, path.penalty[step])
        assert path.objective[step] == pytest.approx(least, rel=1e-9)
    (panel,) = path.plot_path()
    assert panel.lines[0].get_ydata()[0] == path.coef[-1, 1]
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": "aic"}, "'auto', 'cv', 'bic'"),
        ({"penalty_type": "scad"}, "needs a penalty"),
        ({"penalty": "auto", "folds": 3}, "folds cannot be used"),
        ({"penalty": "cv", "folds": 1}, "at least 2"),
        ({"penalty": "cv", "folds": np.zeros(300)}, "at least two"),
        ({"penalty": "cv", "folds": [1, 2]}, "folds"),
    ],
)
def test_bad_choices_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        qrscale.fit(X, y, **options)


def test_the_estimator_cross_validates():
    model = QuantileRegressorCV(cv=GroupKFold(3)).fit(X[:, 1:], y, groups=FRAME.firm)
    fit = qrscale.fit(X, y, penalty=np.append(0, model.alpha_ * len(y)))
    np.testing.assert_allclose(model.predict(X[:, 1:]), fit.fitted, atol=1e-9)
    np.testing.assert_allclose(model.coef_, TRUTH[1:], atol=0.3)


@pytest.mark.exhaustive
def test_the_cross_validated_estimator_passes_check_estimator():
    check_estimator(QuantileRegressorCV(cv=3), on_skip=None)


def test_the_estimator_orders_its_quantiles():
    tau, features = [0.55, 0.45, 0.5], X[:80, 1:6]
    apart, ordered = (
        QuantileRegressor(quantile=tau, alpha=0, ordered=flag).fit(features, y[:80])
        for flag in (False, True)
    )
    rises = [np.diff(model.predict(10 * features)[:, [1, 2, 0]]) for model in (apart, ordered)]
    assert rises[0].min() < 0 <= rises[1].min()
    joint = qrscale.fit(X[:80, :6], y[:80], tau, joint="noncrossing")
    np.testing.assert_allclose(ordered.coef_, joint.coef[:, 1:], atol=1e-9)
