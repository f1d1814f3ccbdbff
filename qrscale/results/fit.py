"""The result of a regression at one or more quantiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.inference.estimate import Estimate
from qrscale.inputs import fingerprints
from qrscale.inputs.frames import as_table, index_of
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.options import Options, require_choice
from qrscale.inputs.sample import Sample, Stream, with_columns
from qrscale.inputs.source import UNSEEN, Source
from qrscale.inputs.sparsity import on_host
from qrscale.models import Solution
from qrscale.results import tables
from qrscale.results.dependence import Dependence, breaks, dependence_of, determined
from qrscale.results.stored import Stored
from qrscale.results.top_coding import top_coding_caveats
lazy from qrscale.fitting import solved
lazy from qrscale.inference.moments import Moments
lazy from qrscale.inference.panel import Panel
lazy from qrscale.results.bootstrap import Bootstrap, bootstrap
lazy from qrscale.results.counterfactuals import counterfactual
lazy from qrscale.results.distribution import Distribution
lazy from qrscale.results.effects import contrast, marginal_effects
lazy from qrscale.results.estimates import Estimates
lazy from qrscale.results.hypotheses import FTest, test_equal_slopes, test_nested, test_restriction
lazy from qrscale.results.plots import plot_coefficients, plot_lines
lazy from qrscale.results.statistics import Interval
lazy from qrscale.results.summary import Summary, predict_interval, pseudo_r1, summarize

BROOM = {
    "estimate": "coef",
    "std.error": "se",
    "statistic": "statistic",
    "p.value": "pvalue",
    "conf.low": "lower",
    "conf.high": "upper",
}


def rearranged(predictions: np.ndarray, tau: np.ndarray) -> np.ndarray:
    """Predictions (..., k) sorted to rise with tau, whatever its order and repeats."""
    _, distinct, back = np.unique(tau, return_index=True, return_inverse=True)
    return np.sort(predictions[..., distinct], axis=-1)[..., back]


def tidy(
    names: tuple[str, ...], tau: np.ndarray, shape: tuple[int, ...], columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """A row for each entry of arrays (..., k, terms)."""
    terms = np.broadcast_to(np.array(names, dtype=object), shape)
    columns = {"term": terms, "tau": np.broadcast_to(tau.reshape(-1, 1), shape), **columns}
    return pd.DataFrame({name: values.flatten() for name, values in columns.items()})


def sample_facts(sample: Sample | Stream) -> list[str]:
    """For a heading."""
    absorbed = (
        f"absorbed {' and '.join(factor.names)} ({counted(len(factor.levels), 'level')})"
        for factor in sample.factors
    )
    weights = [f"{sample.weight_type} weights"] * sample.weighted
    return [counted(sample.n_rows, "row"), *weights, *absorbed]


@dataclass(frozen=True, eq=False, repr=False)
class Result(Stored):
    """What fits and batches share. A batch adds a leading axis; a scalar tau drops its own."""

    solution: Solution  # always with the quantile axis
    tau: np.ndarray  # () or (k,)
    sample: Sample | Stream
    source: Source
    options: Options
    penalty: np.ndarray | None  # (p,), or shaped as `coef` where it was chosen

    title = "Quantile regression"
    is_plain = True  # it minimises a check loss, which is convex

    @property
    def coef(self) -> np.ndarray:
        """(k, p); NaN in a column dropped as collinear."""
        return self._as_asked(self.solution.coef, axis=-2)

    @property
    def objective(self) -> np.ndarray:
        """(k,) summed weighted check loss, plus the penalty term."""
        return self._as_asked(self.solution.objective)

    @property
    def gap(self) -> np.ndarray:
        """(k,) proven bound on the relative distance from the least objective."""
        return self._as_asked(self.solution.gap)

    @property
    def exact(self) -> np.ndarray:
        """(k,) whether optimality was proven on all rows."""
        return self._as_asked(self.solution.exact)

    @property
    def unique(self) -> np.ndarray:
        """(k,) whether no other coefficients reach the objective."""
        return self._as_asked(self.solution.unique)

    @property
    def kept(self) -> np.ndarray:
        """(p,) False for a column dropped as collinear."""
        return ~np.isnan(self.solution.coef).any(axis=-2)

    @property
    def constraints(self) -> tuple[str, ...]:
        """Each of them in words."""
        return () if self.options.constraints is None else self.options.constraints.labels

    @property
    def active(self) -> np.ndarray:
        """(k, constraints) whether each holds with equality."""
        if self.options.constraints is None:
            return np.zeros((*self.coef.shape[:-1], 0), bool)
        return self.options.constraints.active(self.coef)

    @property
    def names(self) -> tuple[str, ...]:
        return self.sample.names

    @property
    def formula(self) -> str | None:
        return self.source.model.formula if self.source.model else None

    @property
    def response(self) -> str:
        return self.source.model.response if self.source.model else "y"

    @property
    def n_dropped(self) -> int:
        """How many rows were left out for missing values."""
        return self.source.n_dropped

    def design(self, new: Any, *, unseen: str = "raise") -> np.ndarray:
        """The (rows, p) design of new data."""
        return self.source.design(new, self.names, unseen)

    def to_frame(self) -> pd.DataFrame:
        """The coefficients as a tidy frame: term, tau, estimate."""
        return self.tidy(estimate=self.coef)

    def tidy(self, **columns: np.ndarray) -> pd.DataFrame:
        """A frame with one row for each entry of arrays that are shaped as `coef`."""
        return tidy(self.names, self.tau, self.solution.coef.shape, columns)

    def tidy_inference(self, summary: Any) -> pd.DataFrame:
        """`tidy` of a summary's arrays, under the names that R's broom gives them."""
        return self.tidy(**{column: getattr(summary, name) for column, name in BROOM.items()})

    def titled(self, title: str | None = None) -> str:
        return (title or self.title) + (f": {self.formula}" if self.formula else "")

    def require_unchanged(self) -> None:
        if changed := self.source.changed_arrays(self.sample):
            raise ValueError(f"{' and '.join(changed)} changed after the fit; fit again")

    def caveats(self) -> Iterator[str]:
        """What the caller must be told, each in one message."""
        if self.n_dropped:
            gaps = listing(list(self.source.gaps.items()), lambda gap: "{} ({:,})".format(*gap))
            where = f" in {gaps}" if gaps else ""
            yield f"dropped {counted(self.n_dropped, 'row')} with missing values{where}"
        yield from self._response_caveats()

    def _response_caveats(self) -> Iterator[str]:
        return top_coding_caveats(self.sample)

    def _state(self) -> dict[str, Any]:
        source = self.source
        if isinstance(self.sample, Stream):
            source = replace(source, table=None, checksum=None, column_checksums={})
        portable = {"sample": self.sample.portable(), "source": source.toggled(self.sample)}
        return super()._state() | portable

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Any:
        return cls(**state | {"source": state["source"].toggled(state["sample"])})

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> tables.Table:
        raise NotImplementedError

    def _unsolved(self) -> np.ndarray:
        if self.options.tol is None:
            return ~self.solution.exact
        return ~(self.solution.exact | (self.solution.gap <= self.options.tol))

    def _unsolved_caveat(self, unsolved: np.ndarray) -> str:
        goal = "optimal" if self.options.tol is None else "within tol"
        tau = listing(self.tau.reshape(-1)[unsolved].tolist())
        return f"not proven {goal} at tau = {tau} (see `gap`; another method may succeed)"

    def _level_codes(self, new: Any, groups: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Those of new data, if a penalty keeps a cell without rows from showing as collinear."""
        if self.penalty is None or self.source.model is None or not self.source.level_codes:
            return {}
        return self.source.model.level_codes(as_table(new, "new"), groups)

    def _coef_or_zero(self) -> np.ndarray:
        return np.where(np.isnan(self.solution.coef), 0.0, self.solution.coef)

    def _predictions(self, values: np.ndarray, rearrange: bool) -> np.ndarray:
        if rearrange not in (True, False):
            raise ValueError(f"rearrange must be True or False; got {rearrange!r}")
        return self._as_asked(rearranged(values, self.tau.reshape(-1)) if rearrange else values)

    def _distribution(
        self,
        values: np.ndarray,
        index: Any,
        unseen: str,
        place: Callable[[int], str] = "new, at row {}".format,
    ) -> Distribution:
        require_choice("unseen", unseen, UNSEEN)
        if unseen == "raise" and (absent := np.isnan(values[:, 0])).any():
            raise ValueError(
                f"{place(int(absent.argmax()))}, has no distribution: it lacks a value, or has "
                "values or levels never seen in the fitted rows; unseen='nan' gives it NaN"
            )
        return Distribution(self.tau.reshape(-1), values, index)

    def _indexed(self, values: np.ndarray, name: str, rows: np.ndarray | None) -> Any:
        """Values (m, k) of these rows of the data, or of all, with their labels if they had any."""
        if self.source.index is None:
            return self._as_asked(values)
        index = self.source.index if rows is None else self.source.index[rows]
        if not self.tau.ndim:
            return pd.Series(values[:, 0], index, name=name, copy=False)
        return pd.DataFrame(values, index, pd.Index(self.tau, name="tau"), copy=False)

    def _as_asked(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        return values if self.tau.ndim else values.squeeze(axis)[()]

    def _heading(self, title: str) -> list[str]:
        rows, *others = sample_facts(self.sample)
        sizes = counted(len(self.names), "coefficient"), counted(self.tau.size, "quantile")
        facts = [rows, *sizes, *others]
        if self.penalty is not None:
            facts.append("lasso")
        if self.options.joint:
            facts.append(self.options.joint)
        if self.constraints:
            active = self.active.reshape(-1, len(self.constraints)).any(axis=0).sum()
            facts.append(f"{counted(len(self.constraints), 'constraint')} ({active} active)")
        if self.solution.exact.all():
            facts.append("exact")
        elif not self.is_plain:
            facts.append("not convex, so not proven")
        elif not self._unsolved().any():
            facts.append(f"relative gap at most {self.solution.gap.max():.1e}")
        caveats = [f"Note: {caveat}" for caveat in self.caveats()]
        return [self.titled(title), ", ".join(facts), *caveats]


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
        if self.kept.all():
            return None
        if isinstance(self.sample, Sample):
            self.require_unchanged()
        return dependence_of(self.sample, self.kept, self.penalty)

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
        return summarize(self, se, **options)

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
        return plot_lines(self, x, ax=ax)

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if not (kept := self.kept).all():
            yield self._collinear_caveat([self.names[j] for j in np.flatnonzero(~kept)])
        if (unsolved := self._unsolved()).any():
            yield self._unsolved_caveat(unsolved)

    def _table(self) -> tables.Table:
        heading, columns = self._heading(self.title), tables.tau_labels(self.tau)
        return tables.of_coefficients(heading, self.names, columns, self.solution.coef.T)

    def _collinear_caveat(self, names: list[str]) -> str:
        return f"dropped as collinear, with NaN coefficients: {listing(names)}"

    def _quantiles(self, new: Any, unseen: str) -> tuple[np.ndarray, np.ndarray]:
        """(rows, k) of new data, and the rows that the fit leaves undetermined."""
        X = self.source.design(new, self.names, unseen, sparse=True)
        return X @ self._coef_or_zero().T, self._undetermined(X, self._level_codes(new))

    def _whole_design(self) -> Any:
        """Of the fitted rows, with a column for each of `_coef_or_zero`."""
        return on_host(self.sample.X)

    def _undetermined(self, X: np.ndarray, codes: dict[str, np.ndarray]) -> np.ndarray:
        """Which rows, of this design and these levels, the fitted rows cannot predict."""
        broken, source = breaks(X, self.dependence), self.source
        if not codes or source.model is None:
            return broken
        live = slice(None) if self.sample.weights is None else self.sample.weights > 0
        fitted = {name: source.fitted_rows(of)[live] for name, of in source.level_codes.items()}
        return broken | source.model.in_empty_cells(codes, fitted)

    def _fitted(self) -> np.ndarray:
        X, weights = self._whole_design(), self.sample.weights
        fitted = X @ self._coef_or_zero().T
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
