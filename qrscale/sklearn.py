"""A stand-in for scikit-learn's QuantileRegressor."""

import os
import warnings
from copy import copy
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import d2_pinball_score
from sklearn.model_selection import KFold, check_cv
from sklearn.utils.validation import check_is_fitted, validate_data

from qrscale.inputs import arrays
from qrscale.inputs.messages import listing
from qrscale.inputs.options import METHODS, Options, require_choice
from qrscale.inputs.penalties import Penalty
from qrscale.inputs.sample import Sample
from qrscale.inputs.sparsity import side_by_side
from qrscale.models import solve_quantiles
from qrscale.models.selection import chosen_penalty
from qrscale.results.conformal import adjustments
from qrscale.results.model_file import save
from qrscale.results.result import adjusted, rearranged

# scikit-learn's names for linear programming solvers, and the method of the same kind.
SOLVERS = {
    "highs": "auto",
    "highs-ds": "simplex",
    "highs-ipm": "ipm",
    "interior-point": "ipm",
    "revised simplex": "simplex",
    **{method: method for method in METHODS},
}
SOLVER_OPTIONS = ("backend", "preprocess", "tol", "progress")
SPARSE_FORMATS = ("csc", "csr", "coo")


class QuantileRegressor(RegressorMixin, BaseEstimator):
    """Minimise the mean pinball loss plus `alpha` times the L1 norm of `coef_`, exactly.

    Args:
        quantile: a number strictly between 0 and 1, or a list of k of them.
        alpha: the penalty. The default is scikit-learn's; 0 gives plain quantile regression.
        fit_intercept: whether to add an intercept, which is not penalised.
        solver: one of scikit-learn's solver names, or a `method` of `qrscale.fit`.
        solver_options: a dict of `backend`, `preprocess`, `tol` and `progress`, as in `fit`.
        ordered: fit several quantiles jointly, so that their predictions never cross.

    Attributes:
        coef_: (n_features,), or (k, n_features); 0 for a column that earlier ones determine.
        intercept_: a number, or (k,).
        exact_: whether optimality was proven, for each quantile.
        adjustment_: None, or what `calibrate` adds to the sorted predictions, as `intercept_`.
    """

    ordered = False  # in an estimator that was pickled by 0.1.0
    adjustment_: Any = None

    def __init__(
        self,
        *,
        quantile: Any = 0.5,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        solver: str = "highs",
        solver_options: dict[str, Any] | None = None,
        ordered: bool = False,
    ) -> None:
        self.quantile = quantile
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.solver_options = solver_options
        self.ordered = ordered

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, n_features), dense or sparse, and y (n,)."""
        return self._fit(X, y, sample_weight)

    def _fit(self, X: Any, y: Any, sample_weight: Any, **of_penalty: Any) -> Self:
        tau, options = self._checked_parameters()
        X, y = validate_data(self, X, y, accept_sparse=SPARSE_FORMATS, y_numeric=True)
        if isinstance(sample_weight, Real):
            sample_weight = np.full(len(y), sample_weight)
        first = int(self.fit_intercept)  # so that it is never the column dropped as collinear
        design = side_by_side(np.ones((len(y), 1)), X) if first else X
        sample = arrays.read_sample(design, y, sample_weight, sparse=True)
        penalty = self._penalty(sample, tau, options, **of_penalty)
        solution = solve_quantiles(
            sample.X, sample.y, sample.weights, tau.reshape(-1), options, penalty
        )
        if not (solved := solution.exact | (solution.gap < (options.tol or 0))).all():
            levels = listing(tau.reshape(-1)[~solved].tolist())
            message = f"not proven optimal at quantile = {levels}; another solver may succeed"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        coef = np.nan_to_num(solution.coef).reshape(*tau.shape, -1)
        self.coef_, self.intercept_ = coef[..., first:].copy(), coef[..., :first].sum(-1)
        self.exact_ = solution.exact.reshape(tau.shape)[()]
        self.adjustment_ = None
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The predicted quantiles: (n,), or (n, k)."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=SPARSE_FORMATS, reset=False)
        values = self._planes_at(X)
        if self.adjustment_ is not None:
            tau = np.ravel(self.quantile)
            return adjusted(values.reshape(-1, len(tau)), tau, self.adjustment_).reshape(
                values.shape
            )
        # Beyond the fitted rows, planes may still cross.
        return self._sorted(values) if self.ordered else values

    def calibrate(self, X: Any, y: Any) -> Self:
        """Move the predicted quantiles to cover these held-out rows as they should, until `fit`."""
        check_is_fitted(self)
        X, y = validate_data(self, X, y, accept_sparse=SPARSE_FORMATS, y_numeric=True, reset=False)
        tau = arrays.read_tau(self.quantile)
        predicted = self._sorted(self._planes_at(X)).reshape(len(y), -1)
        found = adjustments(y, predicted, tau.reshape(-1))
        self.adjustment_ = found.reshape(tau.shape)[()]
        return self

    def save(self, path: str | os.PathLike) -> None:
        """Write a model file for `qrscale.load`."""
        check_is_fitted(self)
        save(self, path)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as in scikit-learn. For a list of quantiles, the mean of their pinball D²."""
        if not np.ndim(self.quantile):
            return super().score(X, y, sample_weight)
        scores = [
            d2_pinball_score(y, predicted, sample_weight=sample_weight, alpha=level)
            for level, predicted in zip(self.quantile, self.predict(X).T, strict=True)
        ]
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _sorted(self, values: np.ndarray) -> np.ndarray:
        return rearranged(values, self.quantile) if values.ndim > 1 else values

    def _planes_at(self, X: Any) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_

    def _penalty(self, sample: Sample, tau: np.ndarray, options: Options) -> np.ndarray:
        if not (isinstance(self.alpha, Real) and 0 <= self.alpha < np.inf):
            raise ValueError(f"alpha must be a finite number, at least 0; got {self.alpha!r}")
        return (
            self.alpha
            * _total_weight(sample)
            * (np.arange(len(sample.names)) >= self.fit_intercept)
        )

    def _checked_parameters(self) -> tuple[np.ndarray, Options]:
        try:
            tau = arrays.read_tau(self.quantile)
        except (TypeError, ValueError) as error:
            raise ValueError(str(error).replace("tau", "quantile", 1)) from None
        for name in "fit_intercept", "ordered":
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False; got {value!r}")
        require_choice("solver", self.solver, tuple(SOLVERS))
        if not isinstance(self.solver_options, dict | None):
            raise ValueError(f"solver_options must be a dict or None; got {self.solver_options!r}")
        given = self.solver_options or {}
        if foreign := [name for name in given if name not in SOLVER_OPTIONS]:
            warnings.warn(
                f"solver_options {listing(foreign)} have no effect; "
                f"qrscale takes {listing(SOLVER_OPTIONS)}",
                stacklevel=3,
            )
        known = {name: given[name] for name in SOLVER_OPTIONS if name in given}
        joint = "noncrossing" if self.ordered else None
        return tau, Options(SOLVERS[self.solver], joint=joint, **known)


class QuantileRegressorCV(QuantileRegressor):
    """`QuantileRegressor` with a cross-validated penalty, whatever the features' units.

    Args:
        cv: a number of shuffled folds, a scikit-learn splitter, or (train, test) pairs of rows.

    Attributes:
        alpha_: each feature's penalty, in proportion to its spread; shaped as `coef_`.
    """

    def __init__(
        self,
        *,
        quantile: Any = 0.5,
        cv: Any = 5,
        fit_intercept: bool = True,
        solver: str = "highs",
        solver_options: dict[str, Any] | None = None,
        ordered: bool = False,
    ) -> None:
        self.quantile = quantile
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.solver_options = solver_options
        self.ordered = ordered

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """`groups` go to the splitter."""
        if isinstance(self.cv, Integral) and groups is not None:
            raise ValueError("groups need a splitter that takes them, such as cv=GroupKFold()")
        return self._fit(X, y, sample_weight, groups=groups)

    def save(self, path: str | os.PathLike) -> None:
        """Write a model file for `qrscale.load`. Of `cv` it holds only a number."""
        cv = self.cv if isinstance(self.cv, Integral | None) else "not saved"
        QuantileRegressor.save(copy(self).set_params(cv=cv), path)

    def _penalty(
        self, sample: Sample, tau: np.ndarray, options: Options, groups: Any = None
    ) -> np.ndarray:
        shuffled = isinstance(self.cv, Integral)
        splitter = KFold(self.cv, shuffle=True, random_state=0) if shuffled else check_cv(self.cv)
        splits = [
            tuple(map(np.asarray, pair)) for pair in splitter.split(sample.X, sample.y, groups)
        ]
        if sample.weights is not None and not (sample.weights % 1).any():
            sample = replace(sample, weight_type="frequency")  # as scikit-learn takes them
        penalty = chosen_penalty(sample, tau.reshape(-1), options, Penalty(rule="cv", folds=splits))
        alpha = penalty[:, int(self.fit_intercept) :] / _total_weight(sample)
        self.alpha_ = alpha.reshape(*tau.shape, -1)
        return penalty


def _total_weight(sample: Sample) -> float:
    return sample.n_rows if sample.weights is None else sample.weights.sum()
