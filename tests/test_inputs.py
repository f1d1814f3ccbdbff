import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import qrscale

N = 60
rng = np.random.default_rng(1)
X = np.column_stack([np.ones(N), rng.integers(0, 50, (N, 2))])
Y = X @ [1, 2, -1] + rng.standard_t(3, N)
NAMES = ["one", "a", "b"]


def with_entry(array, position, value):
    array = np.array(array, dtype=object if isinstance(value, str) else float)
    array[position] = value
    return array


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda X: X.astype(np.float16),
        lambda X: X.astype(np.uint8),
        lambda X: X.astype(">f8"),
        lambda X: X.repeat(2, axis=0)[::2],
        np.ma.array,
        lambda X: pd.DataFrame(X, columns=NAMES).astype({"one": bool, "a": "Int32"}),
        lambda X: pl.DataFrame(X, NAMES),
        lambda X: pl.DataFrame(X, NAMES).to_arrow(),
    ],
)
def test_every_kind_of_design_gives_the_same_fit(convert):
    fit = qrscale.fit(convert(X), list(Y))
    np.testing.assert_allclose(fit.coef, qrscale.fit(X, Y).coef, rtol=1e-10)
    np.testing.assert_allclose(fit.predict(convert(X)), X @ fit.coef)


def test_a_lazy_frame_is_refused_by_name():
    lazy = pl.DataFrame(X, NAMES).lazy()
    with pytest.raises(TypeError, match=r"X must be .* got LazyFrame; collect"):
        qrscale.fit(lazy, Y)
    with pytest.raises(TypeError, match=r"data must be .* got LazyFrame; collect"):
        qrscale.rq("a ~ b", lazy)


def test_labels_are_not_mistaken_for_the_attributes_of_a_frame():
    names = ("one", "column_names", "columns")
    fit = qrscale.fit(pd.DataFrame(X, columns=names), Y)
    assert fit.names == names
    np.testing.assert_allclose(fit.predict(pd.Series(X[0], names)), X[:1] @ fit.coef)


def test_jax_arrays_choose_jax_and_give_float64():
    import jax.numpy as jnp

    fit = qrscale.fit(jnp.asarray(X, jnp.float32), Y)
    assert fit.options.backend == "jax"
    assert type(fit.coef) is np.ndarray
    np.testing.assert_allclose(fit.coef, qrscale.fit(X, Y).coef, rtol=1e-10)
    assert qrscale.fit(jnp.asarray(X), Y, backend="numpy").options.backend == "numpy"


def test_a_float64_jax_design_is_kept_and_survives_pickling():
    import jax

    with jax.enable_x64(True):
        design = jax.numpy.asarray(X / 3)
    fit = qrscale.fit(design, Y, backend="numpy")
    assert fit.sample.X is design
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).residuals, fit.residuals)


def test_inputs_are_neither_copied_nor_written():
    arrays = X.copy(), Y.copy(), np.array([0.7, 0.2]), np.arange(N, dtype=float)
    for array in arrays:
        array.flags.writeable = False
    assert qrscale.fit(*arrays).sample.X is arrays[0]


def test_shapes_follow_tau_in_the_callers_order():
    one, many = qrscale.fit(X, Y, 0.2), qrscale.fit(X, Y, [0.8, 0.2, 0.8])
    assert (one.coef.shape, one.objective.shape, one.predict(X[:4]).shape) == ((3,), (), (4,))
    assert (many.coef.shape, many.exact.shape, many.predict(X[0]).shape) == ((3, 3), (3,), (1, 3))
    assert qrscale.fit(X, Y, [0.2]).coef.shape == (1, 3)
    np.testing.assert_allclose(many.coef[1], one.coef)
    np.testing.assert_allclose(many.fitted + many.residuals, np.tile(Y[:, None], 3))
    frame = many.to_frame()
    assert list(frame) == ["term", "tau", "estimate"]
    assert frame.iloc[5].tolist() == ["x2", 0.2, many.coef[1, 2]]


def test_rearranged_predictions_rise_with_tau():
    fit, far = qrscale.fit(X, Y, [0.6, 0.4, 0.5, 0.4]), np.array([[1, 1e4, 0], [1, -1e4, 0]])
    raw, rising = fit.predict(far), fit.predict(far, rearrange=True)
    assert (np.diff(raw[:, [1, 2, 0]]) < 0).any()
    np.testing.assert_array_equal(rising[:, [1, 2, 0]], np.sort(raw[:, :3]))
    np.testing.assert_array_equal(rising[:, 1], rising[:, 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": with_entry(X, (7, 2), np.nan)}, "column 'x2' of X, at row 7, is nan"),
        ({"X": with_entry(X, (7, 1), -np.inf)}, "column 'x1' of X, at row 7, is -inf"),
        ({"X": with_entry(X, (7, 1), "oops")}, "'x1' of X, at row 7, is 'oops', not a number"),
        ({"X": pd.DataFrame(with_entry(X, (7, 1), "?"), columns=NAMES)}, "'a' of X, at row 7"),
        ({"X": np.ma.masked_equal(X, X[0, 1])}, "at row 0, is nan"),
        ({"X": X + 0j}, "real numbers"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": X[:, :0]}, "no columns"),
        ({"X": X[None]}, r"shape \(n, p\)"),
        ({"X": pd.DataFrame(X), "y": pd.Series(Y)[::-1]}, "different indexes"),
        ({"y": with_entry(Y, 3, np.inf)}, "y, at row 3, is inf"),
        ({"y": Y[1:]}, "y must have length 60"),
        ({"tau": 0}, "strictly between"),
        ({"tau": [0.5, 50]}, "got 50"),
        ({"tau": np.nan}, "got nan"),
        ({"tau": []}, "tau must be"),
        ({"tau": "median"}, "tau is 'median'"),
        ({"weights": with_entry(np.ones(N), 4, -1)}, "row 4, is -1.0; weights must not be neg"),
        ({"weights": with_entry(np.ones(N), 4, np.nan)}, "row 4, is nan"),
        ({"weights": np.zeros(N)}, "all zero"),
        ({"weights": np.ones(3)}, "weights must have length 60"),
        ({"weights": np.full(N, 1.5), "weight_type": "frequency"}, "whole numbers"),
        ({"weight_type": "frequency"}, "needs weights"),
        ({"weight_type": "survey"}, "weight_type must be one of"),
        ({"method": "br"}, "method must be one of"),
        ({"tol": -1}, "tol must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        qrscale.fit(**{"X": X, "y": Y, **change})


def test_sparse_windows_are_refused():
    with pytest.raises(TypeError, match="dense"):
        qrscale.rolling(scipy.sparse.csr_array(X), Y)


def test_frames_keep_their_names_and_index():
    frame = pd.DataFrame(X, np.arange(N)[::-1], NAMES)
    fit = qrscale.fit(frame, Y, [0.3, 0.6])
    assert fit.names == tuple(NAMES)
    assert fit.residuals.index.equals(frame.index)
    np.testing.assert_allclose(fit.predict(frame[NAMES[::-1]].assign(other="x")), fit.fitted)
    with pytest.raises(ValueError, match="no column 'b'"):
        fit.predict(frame[["one", "a"]])
    with pytest.raises(ValueError, match="3 columns"):
        fit.predict(X[:, :2])


def test_one_warning_names_the_collinear_columns():
    frame = pd.DataFrame(X, columns=NAMES).assign(total=lambda f: f.a + f.b, nothing=0.0)
    with pytest.warns(UserWarning, match="collinear.*'total', 'nothing'") as caught:
        fit = qrscale.fit(frame, Y, [0.3, 0.6])
    assert [warning.filename for warning in caught] == [__file__]
    assert fit.rank == 3
    assert fit.estimate.sample.names == tuple(NAMES)
    np.testing.assert_allclose(fit.predict(frame), qrscale.fit(X, Y, [0.3, 0.6]).predict(X))


def test_unproven_quantiles_are_named_unless_within_tol():
    fit = qrscale.fit(X, Y, [0.2, 0.5, 0.8])
    solution = fit.solution._replace(exact=np.array([1, 0, 0], bool), gap=np.array([0, 1e-6, 0.1]))
    fit = replace(fit, solution=solution)
    assert "optimal at tau = 0.5, 0.8 " in next(fit.caveats())
    loose = replace(fit, options=replace(fit.options, tol=1e-4))
    assert "within tol at tau = 0.8 " in next(loose.caveats())


@pytest.mark.parametrize("changed", [0, 1, 2])
@pytest.mark.parametrize("member", ["residuals", "fitted", "estimate"])
def test_data_changed_after_the_fit_is_noticed(changed, member):
    arrays = X.copy(), Y.copy(), np.ones(N)
    fit = qrscale.fit(*arrays[:2], weights=arrays[2])
    arrays[changed][:10] += 0.25
    with pytest.raises(ValueError, match="changed after the fit"):
        getattr(fit, member)


def test_rounding_is_not_taken_for_a_change():
    fit = qrscale.fit(X + np.array([0, 1e9, 0]), Y + 1e12)
    assert (abs(fit.residuals) < 1e-2).sum() >= 3


def test_printed_forms():
    fit = qrscale.fit(pd.DataFrame(X, columns=["<i>", "a", "b"]), Y, np.arange(1, 20) / 20)
    assert "60 rows, 3 coefficients, 19 quantiles, exact" in str(fit)
    assert all(f"{value:.6g}" in str(fit) for value in fit.coef.ravel())
    assert "&lt;i&gt;" in fit._repr_html_()
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_a_small_fit_imports_numpy_alone():
    code = """
import sys, qrscale
assert "numpy" not in sys.modules
str(qrscale.fit([[1, 0], [1, 1], [1, 3]], [1, 2, 2]))
print(*{"jax", "scipy", "pandas", "formulaic", "pyarrow", "narwhals"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_a_request_too_large_for_memory_is_refused_with_its_size():
    script = """
import resource, numpy as np, pytest, qrscale
resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, -1))
y = np.random.default_rng(0).normal(size=100_000)
for request in [
    lambda: qrscale.rq("y ~ C(g)", d := {"y": y, "g": np.arange(len(y)) // 10}).design(d),
    lambda: qrscale.fit(np.ones((3, 20_000)), y[:3], penalty=np.ones(20_000), preprocess=False),
    lambda: qrscale.fit(y[:, None], y**2).bootstrap(10**9),
]:
    with pytest.raises(MemoryError, match=r"needs about [0-9,.]+ GB of memory, and there are"):
        request()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
