"""The result of a regression at one or more quantiles."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from qrscale.inference.estimate import Estimate
from qrscale.inputs import fingerprints
from qrscale.inputs.frames import index_of
from qrscale.inputs.messages import listing
from qrscale.inputs.sample import Sample, with_columns
from qrscale.inputs.sparsity import on_host
from qrscale.results import tables
from qrscale.results.dependence import Dependence, breaks, dependence_of, determined, independent
from qrscale.results.outline import SAVE_SUMMARY, Outline, without_rows
from qrscale.results.result import Result
lazy from qrscale.fitting import solved
lazy from qrscale.inference.moments import Moments
lazy from qrscale.inference.panel import Panel
lazy from qrscale.inputs.formula.layout import in_empty_cells
lazy from qrscale.inputs.held_out import read_responses
lazy from qrscale.results.bootstrap import Bootstrap, bootstrap
lazy from qrscale.results.conformal import adjustments, usable_rows
lazy from qrscale.results.counterfactuals import counterfactual
lazy from qrscale.results.distribution import Distribution
lazy from qrscale.results.effects import contrast, marginal_effects
lazy from qrscale.results.estimates import Estimates
lazy from qrscale.results.hypotheses import FTest, test_equal_slopes, test_nested, test_restriction
lazy from qrscale.results.plots import plot_coefficients, plot_lines
lazy from qrscale.results.saved_summary import SavedSummary, figures_of
lazy from qrscale.results.statistics import Interval
lazy from qrscale.results.summary import Summary, predict_interval, pseudo_r1, summarize


class Fit(Result):
    """A quantile regression. It refers to the caller's arrays rather than copying them."""

    _remembered = ("dependence",)

    @property
    def rank(self) -> int:
        return int(self.kept.sum())

    @property
    def n_rows(self) -> int:
        return self.sample.n_rows

    @cached_property
    def dependence(self) -> Dependence | None:
        """How the columns that were dropped as collinear follow from the others."""
        if isinstance(self.sample, Outline):
            return self.sample.dependence
        if (kept := self._whole_kept()).all():
            return None
        if isinstance(self.sample, Sample):
            self.require_unchanged()
        return dependence_of(self.sample, kept, self.penalty)

    @cached_property
    def _sandwiches(self) -> dict[Any, Any]:
        """Those computed so far, by their options. Tests, plots and intervals share them."""
        return {}

    def predict(self, new: Any, rearrange: bool = False, *, unseen: str = "raise") -> np.ndarray:
        """The (rows, k) quantiles of new data. With `rearrange` they never cross.

        A level that the fit never saw is an error, or with `unseen="nan"` gives NaN.
        """
        return self._predictions(determined(*self._quantiles(new, unseen), unseen), rearrange)

    @property
    def fitted(self) -> Any:
        """(n, k) fitted quantiles, with the frame's index if the data had one."""
        self.require_unchanged()
        return self._indexed(self._fitted(), "fitted", self.source.rows)

    @property
    def residuals(self) -> Any:
        """(n, k) response less the fitted quantiles, with the frame's index if it had one."""
        self.require_unchanged()
        fitted = self._fitted()
        residuals = np.subtract(self.sample.y[:, None], fitted, out=fitted)
        return self._indexed(residuals, "residual", self.source.rows)

    @property
    def estimate(self) -> Estimate:
        """What inference starts from."""
        if self.penalty is not None:
            raise ValueError(
                "there is no inference for a fit with a penalty or a curve s(), which is biased; "
                "refit() gives one without"
            )
        self.require_unchanged()
        if not (kept := self.kept).any():
            raise ValueError(
                "there is no inference for a fit whose columns are all zero or absorbed"
            )
        sample = with_columns(self.sample, kept)
        coef, options = self.solution.coef[:, kept], self.options.with_columns(kept)
        return Estimate(sample, self.tau.reshape(-1), coef, options)

    def refit(self) -> Fit:
        """Without the penalty, on the columns that it left at any quantile."""
        if self.penalty is None:
            raise ValueError("refit is for a fit with a penalty, and this has none")
        self.require_unchanged()
        chosen = ((self.solution.coef != 0) | (self.penalty == 0)).any(axis=0) & self.kept
        if not chosen.any():
            raise ValueError("the penalty left no column to refit")
        sample = with_columns(self.sample, chosen)
        assert isinstance(sample, Sample)
        source = replace(self.source, offered=self.names, checksum=fingerprints.of_sample(sample))
        return solved(sample, source, self.tau, self.options.with_columns(chosen), None)

    @cached_property
    def panel(self) -> Panel:
        """What it starts from if effects are absorbed."""
        return Panel(self.estimate)

    @property
    def effects(self) -> dict[str, Any]:
        """Those of each absorbed factor."""
        return {}

    def row_labels(self, value: Any, name: str) -> np.ndarray:
        """A column name, or one label for each row of the data, as one for each fitted row."""
        return self.source.row_labels(value, name)

    def summary(self, se: str | None = None, **options: Any) -> Summary:
        """Standard errors, intervals and p-values.

        `se` is "nid", "iid", "ker", "rank" or "boot". The options are `cluster`, `level`,
        `lags`, `bandwidth` and `jackknife`; for the bootstrap, `draws`, `scheme`, `block`, `seed`.
        """
        if not isinstance(self.sample, Outline):
            return summarize(self, se, **options)
        if self.sample.summary is None or se or options:
            raise without_rows(SAVE_SUMMARY)
        return SavedSummary.of(self, self.sample.summary)

    def bootstrap(
        self,
        draws: int = 200,
        *,
        scheme: str = "weighted",
        cluster: Any = None,
        block: int | None = None,
        seed: Any = None,
    ) -> Bootstrap:
        """Refit on resamples that all quantiles share. A series is drawn in blocks of rows."""
        return bootstrap(self, draws, scheme=scheme, cluster=cluster, block=block, seed=seed)

    def contrast(self, combination: Any, **options: Any) -> Estimates:
        """Linear combinations of the coefficients, as in "a + 2 * b". Takes `summary`'s options."""
        return contrast(self, combination, **options)

    def marginal_effects(
        self, variables: Any = None, *, new: Any = None, **options: Any
    ) -> Estimates:
        """Average slopes and contrasts of the formula's variables. Takes `summary`'s options."""
        return marginal_effects(self, variables, new, **options)

    def counterfactual(self, new: Any = None, tau: Any = None, **options: Any) -> Estimates:
        """The unconditional quantiles of these rows, from a fit at a dense grid of quantiles.

        The options are the new rows' `weights`, `draws`, `cluster`, `seed` and `level`.
        """
        self._require_uncalibrated("counterfactual")
        return counterfactual(self, new, tau, **options)

    def test(self, restriction: Any, **options: Any) -> FTest:
        """Test linear restrictions on the coefficients. Takes the options of `summary`."""
        return test_restriction(self, restriction, **options)

    def test_equal_slopes(self, *, joint: bool = True, **options: Any) -> FTest:
        """Test that the slopes are the same at all quantiles. Takes the options of `summary`."""
        return test_equal_slopes(self, joint=joint, **options)

    def test_nested(self, smaller: Fit, *, method: str = "wald", **options: Any) -> FTest:
        """Test against a smaller fit to the same rows. Takes `score` and `summary`'s options."""
        return test_nested(self, smaller, method=method, **options)

    def predict_interval(
        self, new: Any, *, level: float = 0.95, unseen: str = "raise", **options: Any
    ) -> Interval:
        """Confidence limits for the predicted quantiles. Takes the options of `summary`."""
        self._require_uncalibrated("predict_interval")
        X = self.design(new, unseen=unseen)
        X = determined(X, breaks(X, self.dependence), unseen)
        return predict_interval(self, X[:, self.kept], level=level, **options)

    @property
    def pseudo_r1(self) -> Any:
        """(k,) share of the intercept-only objective that the model removes."""
        self.require_unchanged()
        return pseudo_r1(self)

    def distribution(self, new: Any, *, unseen: str = "raise") -> Distribution:
        """The conditional distribution of the response in each row of new data.

        A row that has no prediction is an error, or with `unseen="nan"` is NaN throughout.
        """
        values = determined(*self._quantiles(new, unseen), "nan")
        return self._distribution(values, index_of(new), unseen)

    def plot(self, columns: Any = None, **options: Any) -> Any:
        """Draw each coefficient across tau. Takes the options of `summary`."""
        return plot_coefficients(self, columns, **options)

    def plot_lines(self, x: Any = None, *, ax: Any = None) -> Any:
        """Draw the fitted quantiles over a scatter of the data."""
        self._require_uncalibrated("plot_lines")
        return plot_lines(self, x, ax=ax)

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if not (kept := self.kept).all():
            yield self._collinear_caveat([self.names[j] for j in np.flatnonzero(~kept)])
        if (unsolved := self._unsolved()).any():
            yield self._unsolved_caveat(unsolved)

    def _row_caveats(self) -> Iterator[str]:
        yield from super()._row_caveats()
        if names := self._placed_by_constraints:
            cause = "collinear or absorbed"
            yield f"{cause}, so the constraints and not the rows decide {listing(names)}"

    @cached_property
    def _placed_by_constraints(self) -> list[str]:
        free = self.options.constraints is None or self.penalty is not None
        if free or self.solution.unique.all() or not isinstance(self.sample, Sample):
            return []
        return [self.names[j] for j in np.flatnonzero(self.kept & ~independent(self.sample))]

    def _table(self) -> tables.Table:
        heading, columns = self._heading(self.title), tables.tau_labels(self.tau)
        return tables.of_coefficients(heading, self.names, columns, self.solution.coef.T)

    def _collinear_caveat(self, names: list[str]) -> str:
        return f"dropped as collinear, with NaN coefficients: {listing(names)}"

    def _quantiles(self, new: Any, unseen: str) -> tuple[np.ndarray, np.ndarray]:
        """(rows, k) of new data, and the rows that the fit leaves undetermined."""
        X = self.source.design(new, self.names, unseen, sparse=True)
        return self._quantiles_at(X), self._undetermined(X, self._level_codes(new))

    def _quantiles_at(self, X: Any) -> np.ndarray:
        return self._adjusted(X @ self._coef_or_zero().T)

    def _require_uncalibrated(self, what: str) -> None:
        if self.conformal is not None:
            raise ValueError(f"{what} cannot allow for calibration; use the fit from before it")

    def _adjustments(self, new: Any, y: Any, **options: Any) -> np.ndarray:
        y = read_responses(self.source, new, y)
        predicted = self.predict(new, **options).reshape(-1, self.tau.size)
        usable = usable_rows(y, predicted)
        return adjustments(y[usable], predicted[usable], self.tau.reshape(-1))

    def _outline(self) -> Outline:
        cells = {} if self.penalty is None else self._cells
        return replace(super()._outline(), dependence=self.dependence, cells=cells)

    def _summarised(self, outline: Outline, summary: Any) -> Outline:
        self._require_own(summary.fit if isinstance(summary, Summary) else None)
        return replace(outline, summary=figures_of(summary))

    def _whole_kept(self) -> np.ndarray:
        """For each column of `_whole_design`."""
        return self.kept

    def _whole_design(self) -> Any:
        """Of the fitted rows, with a column for each of `_coef_or_zero`."""
        return on_host(self.sample.X)

    def _undetermined(self, X: np.ndarray, codes: dict[str, np.ndarray]) -> np.ndarray:
        """Which rows, of this design and these levels, the fitted rows cannot predict."""
        broken = breaks(X, self.dependence)
        return broken | in_empty_cells(codes, self._cells) if codes else broken

    @cached_property
    def _cells(self) -> dict[tuple[str, ...], np.ndarray]:
        """Those of the formula's categories that have a row of positive weight."""
        if isinstance(self.sample, Outline):
            return self.sample.cells
        if (source := self.source).model is None:
            return {}
        live = slice(None) if self.sample.weights is None else self.sample.weights > 0
        fitted = {name: source.fitted_rows(of)[live] for name, of in source.level_codes.items()}
        return source.model.cells(fitted)

    def _fitted(self) -> np.ndarray:
        X, weights = self._whole_design(), self.sample.weights
        fitted = self._quantiles_at(X)
        if weights is not None and not weights.all():
            idle, source = np.flatnonzero(weights == 0), self.source
            codes = {name: source.fitted_rows(of)[idle] for name, of in source.level_codes.items()}
            fitted[idle[self._undetermined(X[idle], codes)]] = np.nan
        return fitted


class MomentFit(Fit):
    """A fit whose loss is not convex, and whose errors come from the equations that it solves."""

    is_plain = False

    @property
    def moments(self) -> Moments:
        raise NotImplementedError

    def _unsolved(self) -> np.ndarray:
        return np.zeros(self.tau.size, bool)
