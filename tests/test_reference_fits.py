"""Fits to real data agree with R's quantreg."""

import numpy as np
import pytest

from tests.reference import LARGE, SMALL, load_reference
from tests.solvers import runs


def quick(method, backend, name):
    return backend == "numpy" and (method == "auto" or name in SMALL)


@pytest.mark.parametrize(("method", "backend", "name"), runs(quick, SMALL + LARGE))
def test_reference_fit(shared, method, backend, name):
    reference = load_reference(shared, name)
    fit = reference.fit(method=method, backend=backend)
    expected = reference.values["fits"]

    assert list(fit.names) == reference.values["columns"]
    assert fit.exact.all()
    np.testing.assert_allclose(fit.objective, [each["objective"] for each in expected], rtol=1e-10)
    np.testing.assert_array_equal(fit.unique, [each["unique"] for each in expected])

    residuals = np.asarray(fit.residuals)
    losses = residuals * (fit.tau - (residuals < 0))
    total = losses.sum(0) if reference.weights is None else reference.weights @ losses
    np.testing.assert_allclose(total, fit.objective, rtol=1e-10)

    for coef, each in zip(fit.coef, expected, strict=True):
        low, high = ("coef", "coef") if each["unique"] else ("coef_min", "coef_max")
        np.testing.assert_allclose(coef, coef.clip(each[low], each[high]), rtol=1e-8, atol=1e-10)
