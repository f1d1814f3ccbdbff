import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import qrscale
from tests.reference import load_reference
from tests.test_summary import TAU, quiet, simulate, tolerance

MODELS = ["engel", "engel_weighted", "stackloss", "barro", "cps_wages_2k_weighted"]


@pytest.fixture(scope="module")
def data():
    X, y, rng = simulate(600)
    return pd.DataFrame({"y": y, "a": X[:, 1], "b": X[:, 2], "g": rng.choice(["u", "v w"], 600)})


@pytest.fixture(scope="module")
def fit(data):
    return qrscale.rq("y ~ a * b + g", data, tau=TAU)


def assert_agrees(test, expected, rtol):
    assert_allclose(np.ravel(test.statistic), expected["statistic"], rtol=rtol, atol=1e-12)
    assert_allclose(np.ravel(test.pvalue), expected["p_value"], atol=rtol)
    assert (test.df1, test.df2) == (expected["df1"], expected["df2"])


@quiet
@pytest.mark.parametrize("name", MODELS)
def test_equal_slopes_agrees_with_quantreg(shared, name):
    reference = load_reference(shared, name)
    for expected in reference.values["equal_slopes"]:
        se, fit = expected["se"], reference.fit(expected["taus"])
        test = fit.test_equal_slopes(joint=expected["joint"], se=se)
        assert_agrees(test, expected, tolerance(name, se))


@quiet
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["wald", "rank"])
def test_nested_agrees_with_quantreg(shared, name, method):
    reference = load_reference(shared, name)
    nested = reference.values["nested"]
    comparable = [expected for expected in nested[method] if expected["comparable"]]
    if name == "engel_weighted":  # quantreg's other scores depend on its order of tied responses
        comparable = [e for e in comparable if e.get("score") not in ("wilcoxon", "normal")]
    if not comparable:
        pytest.skip("ties leave every rank test undetermined")
    for expected in comparable:
        tau = expected["tau"] or 0.5
        options = {key: expected[key] for key in ("se", "score", "iid") if key in expected}
        smaller = reference.fit(tau, formula=nested["formula_py"])
        test = reference.fit(tau).test_nested(smaller, method=method, **options)
        assert_agrees(test, expected, tolerance(name, expected.get("se")))


def test_one_restriction_is_the_t_test(fit):
    for options in ({}, {"cluster": np.arange(600) % 20}):
        assert_allclose(fit.test("a:b = 0", **options).pvalue, fit.summary(**options).pvalue[:, 4])


@pytest.mark.parametrize(
    ("text", "matrix", "values"),
    [
        ("a = b, g[T.v w] = 0", [[0, 1, -1, 0, 0], [0, 0, 0, 1, 0]], [0, 0]),
        ("a = b = 2", [[0, 1, -1, 0, 0], [0, 0, 1, 0, 0]], [0, 2]),
        ("2 * a - `a:b` = -1e-2", [[0, 2, 0, 0, -1]], [-0.01]),
        (["a == -b", "a:b"], [[0, 1, 1, 0, 0], [0, 0, 0, 0, 1]], [0, 0]),
    ],
)
def test_equations_and_matrices_give_the_wald_statistic(fit, text, matrix, values):
    matrix, cov = np.array(matrix), fit.summary("ker").cov[5:10, 5:10]
    distance = matrix @ fit.coef[1] - values
    expected = distance @ np.linalg.solve(matrix @ cov @ matrix.T, distance) / len(matrix)
    assert_allclose(fit.test(text, se="ker").statistic[1], expected)
    assert_allclose(fit.test((matrix, values), se="ker").statistic[1], expected)


def test_a_matrix_across_quantiles_gives_equal_slopes(fit):
    across = fit.test(np.kron(np.diff(np.eye(3), axis=0), np.eye(5)[1:]))
    joint, each = fit.test_equal_slopes(), fit.test_equal_slopes(joint=False)
    assert_allclose([across.statistic, across.pvalue], [joint.statistic, joint.pvalue])
    pvalue = each.to_frame().set_index("term")["p.value"]
    assert pvalue["a"] < 1e-4 < 0.01 < pvalue["b"]
    assert "g[T.v w]" in repr(each)
    assert "F(8, 1792)" in joint._repr_html_()


def test_slopes_are_found_wherever_the_intercept_stands():
    X, y, _ = simulate()
    moved = qrscale.fit(X[:, ::-1], y, TAU[::-1]).test_equal_slopes()
    assert_allclose(moved.statistic, qrscale.fit(X, y, TAU).test_equal_slopes().statistic)


def test_nested_columns_are_matched_by_their_values():
    X, y, _ = simulate()
    fit = qrscale.fit(X, y, TAU)
    test = fit.test_nested(qrscale.fit(X[:, [2, 0]], y, TAU))
    assert_allclose(test.statistic, fit.test("x1 = 0").statistic)


def test_a_covariance_from_few_clusters_limits_the_test(fit):
    test = fit.test_equal_slopes(cluster=np.arange(600) % 20)
    assert (test.df1, test.df2) == (8, 12)
    with pytest.raises(ValueError, match=r"more than 8 clusters or draws.*joint=False"):
        fit.test_equal_slopes(se="boot", scheme="onestep", draws=8)


@pytest.mark.parametrize(
    ("restriction", "message"),
    [
        ("z = 0", "names 'z'"),
        ("a * b = 1", "linear equations"),
        ("a > 0", "linear equations"),
        ("a =", "linear equations"),
        ("", "empty"),
        ("a = 0, 2 * a = 0", "follow from the others"),
        (np.ones((1, 4)), "5 or 15 columns"),
        ((np.eye(5)[:2], [1, 2, 3]), "needs 2 values"),
        (np.full(5, np.nan), "finite"),
    ],
)
def test_bad_restrictions_name_their_cause(fit, restriction, message):
    with pytest.raises(ValueError, match=message):
        fit.test(restriction)


def test_impossible_tests_name_their_cause(fit, data):
    smaller = qrscale.rq("y ~ a", data, tau=TAU)
    requests = {
        "two or more quantiles": lambda: qrscale.rq("y ~ a", data).test_equal_slopes(),
        "not constant": lambda: qrscale.rq("y ~ 1", data, tau=TAU).test_equal_slopes(),
        "needs a covariance": lambda: fit.test("a = 0", se="rank"),
        "level cannot": lambda: fit.test("a = 0", level=0.9),
        "not nested": lambda: smaller.test_nested(fit),
        "nothing to test": lambda: fit.test_nested(fit),
        "same quantiles": lambda: fit.test_nested(qrscale.rq("y ~ a", data)),
        "same rows": lambda: fit.test_nested(qrscale.rq("y ~ a", data[1:], tau=TAU)),
        "same weights": lambda: fit.test_nested(qrscale.rq("y ~ a", data, tau=TAU, weights="a")),
        "score cannot": lambda: fit.test_nested(smaller, score="sign"),
        "cluster cannot": lambda: fit.test_nested(smaller, method="rank", cluster="g"),
    }
    for message, request in requests.items():
        with pytest.raises(ValueError, match=message):
            request()
