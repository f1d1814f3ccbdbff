import numpy as np
import pandas as pd
import pytest

import qrscale
from tests.hard_problems import generate
from tests.optimality import ExactProblem
from tests.reference import load_reference

KINDS = ("plain", "ties", "duplicates", "groups", "heap", "no intercept", "weights", "units")


def problem(kind="plain", n=600):
    rng = np.random.default_rng(0)
    X, w = np.column_stack([np.ones(n), rng.normal(size=(n, 3))]), np.ones(n)
    y = X.sum(1) + rng.standard_t(3, n)
    if kind == "ties":
        X, y = X.round(), y.round()
    elif kind == "duplicates":
        rows = rng.integers(0, 40, n)
        X, y = X[rows], y[rows]
    elif kind == "groups":
        X = np.eye(4)[np.arange(n) % 4]
    elif kind == "heap":
        y = np.where(rng.random(n) < 0.7, X @ [0.1, 0.2, 0, 0.3], y)
    elif kind == "no intercept":
        X = X[:, 1:] * (rng.random((n, 1)) < 0.9)
    elif kind == "weights":
        w = rng.lognormal(0, 2, n) * (rng.random(n) < 0.8)
    elif kind == "units":
        X, y = X * [1e-9, 1, 1e9, 1e3], y * 1e-12
    return X, y, w


def loss(X, y, w, coef, tau):
    resid = y - coef @ X.T
    return (resid * (tau[:, None] - (resid < 0))) @ w


@pytest.mark.parametrize("name", ["engel", "stackloss"])
def test_agrees_with_quantreg(shared, name):
    reference = load_reference(shared, name)
    sample, theirs = reference.fit().sample, reference.values["process"]
    path = qrscale.process(sample.X, sample.y)
    tau, coef = np.array(theirs["breakpoints"]), np.array(theirs["coef"])
    long = np.diff(tau) > 1e-8
    starts, coef = tau[:-1][long], coef[long]
    new = np.append(True, ~np.isclose(coef[1:], coef[:-1], rtol=1e-10).all(1))
    np.testing.assert_allclose(path.tau, [*starts[new], 1], atol=1e-8)
    np.testing.assert_allclose(path.coef, coef[new], rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_rank_scores_prove_every_step_optimal_at_both_its_ends(kind):
    X, y, w = problem(kind)
    path = qrscale.process(X, y, w)
    assert path.tau[[0, -1]].tolist() == [0, 1]
    assert (np.diff(path.tau) > 0).all()
    assert (abs(np.diff(path.coef, axis=0) @ X.T).max(1) > 1e-11 * abs(y).mean()).all()

    scores = path.rank_scores(path.tau)
    assert (np.isnan(scores) == (w == 0)[:, None]).all()
    assert ((scores >= 0) & (scores <= 1))[w > 0].all()
    dual = w * (np.nan_to_num(scores.T) - (1 - path.tau[:, None]))
    assert (abs(dual @ X) <= 1e-11 * (w @ abs(X))).all()
    for ends in (slice(None, -1), slice(1, None)):
        gap = loss(X, y, w, path.coef, path.tau[ends]) - dual[ends] @ y
        assert abs(gap).max() <= 1e-11 * (w @ abs(y))


def test_evaluates_like_fit():
    X, y, _ = problem(n=3001)
    path, tau = qrscale.process(X, y), [0.9, 1e-5, 0.123, 0.5]
    fit = qrscale.fit(X, y, tau)
    np.testing.assert_allclose(path(tau), fit.coef, rtol=1e-9)
    np.testing.assert_allclose(path.predict(X[:5], tau), fit.predict(X[:5]), rtol=1e-9)
    assert path(0.5).shape == (4,)
    assert path.predict(X[:5], 0.5).shape == (5,)
    assert path.rank_scores(0.5).shape == (3001,)
    np.testing.assert_array_equal(path(path.tau[1:]), path.coef)


def test_an_intercept_alone_gives_the_order_statistics():
    y = np.random.default_rng(0).integers(0, 50, 320).astype(float)
    values, counts = np.unique(y, return_counts=True)
    path = qrscale.process(np.ones(320), y)
    np.testing.assert_allclose(path.coef[:, 0], values)
    np.testing.assert_allclose(path.tau[1:], counts.cumsum() / 320)


def test_neither_row_order_nor_repeats_matter():
    X, y, _ = problem("ties")
    counts = np.arange(len(y)) % 3
    weighted = qrscale.process(X, y, counts)
    repeated = qrscale.process(X.repeat(counts, 0)[::-1], y.repeat(counts)[::-1])
    np.testing.assert_allclose(weighted.tau, repeated.tau, atol=1e-12)
    np.testing.assert_allclose(weighted.coef, repeated.coef, atol=1e-12)


@pytest.mark.parametrize("n", [1, 4, 200])
def test_a_perfect_fit_has_one_step(n):
    X = problem(n=n)[0][:, :n]
    coef = np.array([0.1, 0, -3, 0.7])[:n]
    np.testing.assert_allclose(qrscale.process(X, X @ coef).coef, [coef], atol=1e-12)


def test_a_collinear_column_is_dropped_by_name():
    X, y, _ = problem(n=80)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(e=X[:, 1] - X[:, 2])
    with pytest.warns(UserWarning, match="collinear.*'e'"):
        path = qrscale.process(frame, y)
    assert np.isnan(path.coef[:, 4]).all()
    np.testing.assert_allclose(path.predict(frame, 0.3), qrscale.process(X, y).predict(X, 0.3))
    assert repr(path).startswith("Quantile process: 80 rows, 5 coefficients")


def test_bad_input_is_refused():
    X, y, _ = problem(n=20)
    with pytest.raises(ValueError, match="limited to 2,000,000 rows times columns"):
        qrscale.process(np.broadcast_to(1.0, (100_001, 20)), np.zeros(100_001))
    with pytest.raises(ValueError, match="X is 0 in every row"):
        qrscale.process(0 * X, y)
    for tau in (-0.1, 50, np.nan):
        with pytest.raises(ValueError, match="tau"):
            qrscale.process(X, y)(tau)
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match="'x2' of X, at row 7"):
        qrscale.process(X, y, np.arange(20) != 7)


@pytest.mark.parametrize("seed", [215, 2661])  # with rare dummies; at tau = 1e-6
def test_nearly_collinear_columns_give_the_minimum(seed):
    hard = generate(seed)
    path = qrscale.process(hard.X, hard.y)
    exact = ExactProblem(hard.X, hard.y)
    for tau in hard.tau:
        least = exact.minimum(tau, path(tau))
        assert exact.loss(path(tau), tau) - least.value <= exact.tolerance(least, tau)
