import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint

import qrscale
from qrscale.models import single
from tests import panels
from tests.constrained import faults_of, faults_of_planes, generate, with_levels

pytestmark = pytest.mark.filterwarnings("ignore:the fit lies at")

METHODS = ("auto", "smoothing", "simplex", "irls")
JOINT = ("noncrossing", "composite")


def seeds(quick, long):
    more = (pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(quick, long))
    return pytest.mark.parametrize("seed", [*range(quick), *more])


def smooth(seed, n, joint=None, k=2):
    """A problem of four columns, whose resamples and windows keep their rank."""
    rng, problem = np.random.default_rng(seed), generate(seed, n, joint, (n, 4, k))
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    y = X @ [1, 2, -1, 0.1] + np.exp(X[:, 1]) * rng.standard_t(3, n)
    R = np.array([[0, 1, 1, 1], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    limits = {"R": R, "lower": np.array([1, 0, -np.inf]), "upper": np.array([1, np.inf, 0.05])}
    return problem._replace(X=X, y=y, w=np.ones(n), penalty=0, units=1.0, **limits)


def on_rows(problem, rows):
    return problem._replace(X=problem.X[rows], y=problem.y[rows], w=problem.w[rows])


def limits_of(problem):
    return {name: problem.arguments[name] for name in ("constraints", "joint")}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
    noise, firm = rng.normal(size=300), rng.integers(6, size=300)
    return frame.assign(y=frame.a - frame.b + frame.c / 2 + firm + noise, firm=firm)


@seeds(40, 400)
def test_short_problems_reach_the_optimum(seed):
    problem = generate(seed, 120, (None, None, *JOINT)[seed % 4])
    assert faults_of(problem, method=METHODS[seed // 4 % 4], backend="numpy") == []


@seeds(3, 24)
def test_screened_problems_reach_the_optimum(seed):
    problem = generate(seed, 12_000, shape=(12_000, 4, 2))
    assert faults_of(problem, backend="numpy") == []


@seeds(2, 12)
def test_joint_problems_that_hold_rows_reach_the_optimum(seed):
    assert faults_of(generate(seed, 1500, JOINT[seed % 2], (1500, 3, 2)), backend="numpy") == []


@pytest.mark.parametrize("n", [200, pytest.param(12_000, marks=pytest.mark.exhaustive)])
def test_constraints_are_compiled(n):
    assert faults_of(smooth(0, n), backend="jax") == []


def test_text_and_scipy_say_the_same(frame):
    frame = frame.assign(y=frame.y - frame.firm)
    text = qrscale.rq("y ~ a + b + c - 1", frame, constraints="a >= 0, 0 <= b, c >= 0, a+b+c = 1")
    limits = [Bounds(0), LinearConstraint(np.ones(3), 1, 1)]
    classes = qrscale.fit(frame[["a", "b", "c"]], frame.y, constraints=limits)
    np.testing.assert_allclose(text.coef, classes.coef, atol=1e-13)
    assert text.coef[1] == 0
    assert classes.constraints == ("a >= 0", "b >= 0", "c >= 0", "a + b + c = 1")
    assert text.active.tolist() == classes.active.tolist() == [False, True, False, True]
    assert "4 constraints (2 active)" in str(text)
    assert pickle.loads(pickle.dumps(text)).active.tolist() == text.active.tolist()


def test_a_slack_constraint_changes_nothing(frame):
    free = qrscale.rq("y ~ a * b", frame, [0.2, 0.7])
    fit = qrscale.rq("y ~ a * b", frame, [0.2, 0.7], constraints="-1e3 <= a:b <= 2 * a + 1e3")
    np.testing.assert_allclose(fit.coef, free.coef, rtol=1e-10)
    assert not fit.active.any()


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ("a >= 1, c <= 5, b >= 0, a + b <= 0.999999", "'a >= 1', 'b >= 0'.*'a \\+ b <= 0.999999'$"),
        (Bounds([0, 2, 0, 0], [1, 1, 1, 1]), "in conflict are '2 <= a <= 1'$"),
        ("a - a >= 1", "cannot all hold"),
        ("d >= 0", "constraints names 'd'"),
        ("a * b >= 0", "must be linear"),
        ("a, b >= 0", "must each be linear.*got 'a'"),
        ("", "is empty"),
        ("abs(a) <= 1", "names 'abs\\(a\\)'"),
        ("a > 0", "with >=, <= or ="),
        (Bounds([0, 0]), "must cover 4 coefficients"),
        (Bounds(np.nan), "NaN|limits"),
    ],
)
def test_bad_constraints_are_named(frame, constraints, message):
    with pytest.raises(ValueError, match=message):
        qrscale.rq("y ~ a + b + c", frame, constraints=constraints)


@pytest.mark.parametrize("joint", [None, *JOINT])
def test_members_of_batches_are_optimal(joint):
    problem = smooth(1, 180, joint)
    X, y, tau, limits = problem.X, problem.y, problem.tau, limits_of(problem)
    thirds = np.arange(180).reshape(3, 60)
    table = pd.DataFrame(X, columns=list("iabc")).assign(y=y)
    found = [
        (qrscale.fit_batch(X[thirds], y[thirds], tau, **limits), thirds),
        (qrscale.rq("y ~ a + b + c", table, tau, by=np.arange(180) // 60, **limits), thirds),
        (qrscale.rolling(X, y, tau, 168, **limits), np.arange(168) + np.arange(13)[:, None]),
    ]
    for batch, members in found:
        assert batch.exact.all()
        for coef, rows in zip(batch.coef, members, strict=True):
            assert faults_of_planes(on_rows(problem, rows), coef)[0] == []
    shared = qrscale.fit_batch(X, [y, -y], tau, **limits)
    assert faults_of_planes(problem._replace(y=-y), shared.coef[1])[0] == []


def test_a_lasso_path_keeps_to_constraints():
    problem = smooth(2, 150)
    limits = problem.arguments["constraints"]
    path = qrscale.lasso_path(problem.X, problem.y, problem.tau, [50, 5], constraints=limits)
    for coef, penalty in zip(path.coef, path.penalties, strict=True):
        assert faults_of_planes(problem._replace(penalty=penalty), coef)[0] == []


@pytest.mark.parametrize("scheme", ["weighted", "xy"])
@pytest.mark.parametrize(("n", "joint"), [(150, None), (6000, None), (150, "noncrossing")])
def test_draws_are_optimal(n, joint, scheme):
    problem = smooth(3, n, joint)
    fit = qrscale.fit(problem.X, problem.y, problem.tau, **limits_of(problem))
    boot = fit.bootstrap(20, scheme=scheme, seed=0)
    for draw in 0, 19:
        assert faults_of_planes(problem, boot.coef[draw], boot.weights(draw))[0] == []


def test_streams_and_sparse_designs_are_optimal():
    problem = smooth(4, 9000)
    for X, options in (problem.X, {"stream": True}), (sparse.csr_array(problem.X), {}):
        fit = qrscale.fit(X, problem.y, problem.tau, **limits_of(problem), **options)
        assert fit.exact.all()
        assert faults_of_planes(problem, fit.coef)[0] == []


@pytest.mark.parametrize("options", [{"constraints": "b >= 0, a + c = 1"}, {"joint": JOINT[0]}])
def test_absorbed_effects_equal_dummies(frame, options):
    absorbed = qrscale.rq("y ~ a + b + c | firm", frame, [0.45, 0.5], **options)
    dummies = qrscale.rq("y ~ a + b + c + C(firm)", frame, [0.45, 0.5], **options)
    assert absorbed.objective.sum() == pytest.approx(dummies.objective.sum(), rel=1e-10)
    resid = frame.y.to_numpy()[:, None] - np.asarray(absorbed.predict(frame))
    loss = (resid * (absorbed.tau - (resid < 0))).sum(0)
    np.testing.assert_allclose(loss, absorbed.objective, rtol=1e-10)


def test_a_composite_fit_needs_an_intercept(frame):
    with pytest.raises(ValueError, match="needs an intercept"):
        qrscale.rq("y ~ a - 1", frame, [0.3, 0.6], joint="composite")


def test_only_refitted_draws_give_errors(frame):
    fit = qrscale.rq("y ~ a + b", frame, constraints="b >= 0")
    for call in fit.summary, lambda: fit.bootstrap(scheme="wild"), lambda: fit.test("a = 1"):
        with pytest.raises(ValueError, match="use se='boot'"):
            call()
    with pytest.warns(UserWarning, match="the fit lies at 'b >= 0'"):
        summary = fit.summary(se="boot", seed=0)
    assert summary.se[1] == pytest.approx(qrscale.rq("y ~ a", frame).summary().se[1], rel=0.4)


def test_a_drawn_row_on_the_plane_does_not_prove_a_joint_fit():
    assert faults_of(generate(2016, 2000, "noncrossing"), backend="numpy") == []


def test_great_penalties_still_weigh_against_each_other_under_constraints(frame):
    X, limits = frame[["a", "b"]].to_numpy(), LinearConstraint([1, 1], 1, 1)
    for call, y in (qrscale.fit, frame.y), (qrscale.fit_batch, [frame.y]):
        design = X if call is qrscale.fit else X[None]
        fit = call(design, y, penalty=[2e5, 1e5], constraints=limits)
        assert fit.coef.ravel().tolist() == pytest.approx([0, 1], abs=1e-12)
        assert fit.objective == pytest.approx(1e5 + abs(frame.y - frame.b).sum() / 2)


@pytest.mark.parametrize("joint", JOINT)
def test_a_column_that_only_a_constraint_has_leaves_a_joint_fit_proven(joint):
    problem = smooth(5, 60, joint, k=3)
    limits = {"R": np.array([[0, 1.0, 0, 1]]), "lower": np.array([-np.inf]), "upper": np.zeros(1)}
    assert faults_of(problem._replace(X=problem.X * [1, 1, 1, 0], **limits)) == []


@seeds(4, 24)
def test_constraints_beside_many_levels_need_no_dense_design(seed, monkeypatch):
    problem = with_levels(generate(seed, 0, shape=(1300 + 3000 * (seed % 8 == 7), 4, 1)), seed)
    monkeypatch.delattr(single, "solve_rows")
    assert faults_of(problem) == []


@pytest.mark.parametrize("formula", ["y ~ a + size | firm", "y ~ a + C(firm) + size"])
def test_a_column_that_only_a_constraint_decides_is_named(frame, formula):
    frame = frame.assign(size=pd.factorize(frame.firm)[0] * 1.0)
    with pytest.warns(UserWarning, match="not the rows decide 'size'"):
        fit = qrscale.rq(formula, frame, constraints="size >= 1")
    assert (fit.exact, fit.unique) == (True, False)
    assert fit.objective == pytest.approx(qrscale.rq("y ~ a | firm", frame).objective, rel=1e-12)


@pytest.mark.parametrize(
    ("seed", "rows"), [(36, 1500), (98, 1500), (129, 1500), (1076, 300), (1250, 300)]
)
def test_awkward_panels_and_their_draws(seed, rows):
    assert panels.faults_under_constraints(panels.generate(seed, rows), seed) == []
