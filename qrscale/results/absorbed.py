"""Fits whose factors are absorbed: `coef` has the other terms, and `effects` the levels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from qrscale.inference.estimate import Estimate
from qrscale.inputs.factors import Factor, Labelled, dummies, read_absorb, spans
from qrscale.inputs.frames import as_table, index_of
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.sample import Sample
from qrscale.inputs.sparsity import on_host, side_by_side
from qrscale.results.batch import Groups, rows_by_group
from qrscale.results.dependence import determined
from qrscale.results.fit import Fit
from qrscale.results.outline import Outline, has_sparse_design
lazy from qrscale.results.distribution import Distribution


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedFit(Fit):
    sample: Sample
    level_coef: np.ndarray  # (k, columns) of `dummies`; NaN for one that the others determine

    @property
    def effects(self) -> dict[str, Any]:
        """For each factor and each slope by level, a Series, or a column for each tau.

        The factor with most levels has the intercept, and the first level of each other is 0.
        """
        found, blanks = {}, self._blanks()
        for (factor, columns), blank in zip(spans(self.sample.factors), blanks, strict=True):
            values = np.nan_to_num(self.level_coef.T[columns])
            values[0] -= (values[1:] * factor.centres[..., None]).sum(axis=0)
            values[blank] = np.nan
            for name, own in zip(factor.names, values, strict=True):
                frame = pd.DataFrame(own, factor.levels, pd.Index(self.tau.reshape(-1), name="tau"))
                found[name] = frame if self.tau.ndim else frame.iloc[:, 0].rename(name)
        return {name: found[name] for factor in self.sample.factors for name in factor.names}

    @property
    def estimate(self) -> Estimate:
        return replace(super().estimate, effects=self.level_coef)

    def predict(
        self, new: Any, rearrange: bool = False, *, unseen: str = "raise", absorb: Any = None
    ) -> np.ndarray:
        """`Fit.predict`. A fit to arrays needs the new rows' labels, as `absorb` had them."""
        values = determined(*self._quantiles(new, unseen, absorb), unseen)
        return self._predictions(values, rearrange)

    def distribution(self, new: Any, *, unseen: str = "raise", absorb: Any = None) -> Distribution:
        """`Fit.distribution`, with `absorb` as in `predict`."""
        values = determined(*self._quantiles(new, unseen, absorb), "nan")
        return self._distribution(values, index_of(new), unseen)

    def row_labels(self, value: Any, name: str) -> np.ndarray:
        given = {factor.names[0]: factor for factor in self.sample.factors}
        if self.source.model is None and isinstance(value, str) and value in given:
            return given[value].levels.to_numpy()[given[value].codes]
        return super().row_labels(value, name)

    def predict_interval(self, new: Any, **options: Any) -> Any:
        raise ValueError(
            "absorbed effects have no standard errors, so predictions have no limits; "
            "write the factors as terms, as in C(firm)"
        )

    def plot_lines(self, x: Any = None, *, ax: Any = None) -> Any:
        raise ValueError("with absorbed effects each level has lines of its own; draw `predict`")

    def _row_caveats(self) -> Iterator[str]:
        yield from super()._row_caveats()
        factors = self.sample.factors
        spare = np.isnan(self.level_coef[0]).sum() - (len(factors) - 1)
        for factor in factors:
            rows, name = self._rows_in(factor), factor.names[0]
            if idle := np.count_nonzero(rows == 0):
                yield f"dropped {counted(idle, 'level')} of {name} without weight, with NaN effects"
            if single := np.count_nonzero(rows == 1):
                yield (
                    f"{name} has {counted(single, 'level')} of a single row: such a row is fitted "
                    "exactly, and tells nothing of the coefficients"
                )
            spare -= idle
            for name, slope in zip(factor.names[1:], factor.slopes, strict=True):
                flat = ~self._varies(factor, slope)
                spare -= flat.sum()
                if constant := np.count_nonzero(flat & (rows > 0)):
                    levels = counted(constant, "level")
                    yield f"{name} is NaN in {levels} where its variable is constant"
        if spare > 0:
            names = listing([name for factor in factors for name in factor.names])
            yield (
                f"the effects {names} overlap, or are nested or not connected, so "
                f"{counted(spare, 'more level')} had to be set to 0, which changes no slope"
            )

    def _collinear_caveat(self, names: list[str]) -> str:
        cause = "collinear or absorbed by the effects"
        return f"dropped as {cause}, with NaN coefficients: {listing(names)}"

    def _outline(self) -> Outline:
        return replace(super()._outline(), blanks=self._blanks())

    def _blanks(self) -> tuple[np.ndarray, ...]:
        """For each of `spans`, (1 + slopes, levels) the effects that no row tells of."""
        if isinstance(self.sample, Outline):
            return self.sample.blanks
        return tuple(
            ~np.array([self._rows_in(own) > 0, *(self._varies(own, at) for at in own.slopes)])
            for own, _ in spans(self.sample.factors)
        )

    def _rows_in(self, factor: Factor) -> np.ndarray:
        """(levels,) of positive weight, where a frequency weight counts as so many."""
        w = self.sample.weights
        copies = w if w is None or self.sample.weight_type == "frequency" else w > 0
        return np.bincount(factor.codes, copies, len(factor.levels))

    def _varies(self, factor: Factor, slope: np.ndarray) -> np.ndarray:
        """(levels,) among the rows of positive weight."""
        live = slice(None) if self.sample.weights is None else self.sample.weights > 0
        codes, slope, some = factor.codes[live], slope[live], np.zeros(len(factor.levels))
        some[codes] = slope
        return np.bincount(codes, slope != some[codes], len(some)) > 0

    def _coef_or_zero(self) -> np.ndarray:
        return np.nan_to_num(np.hstack([self.level_coef, self.solution.coef]).copy("C"))

    def _whole_kept(self) -> np.ndarray:
        return np.append(~np.isnan(self.level_coef[0]), self.kept)

    def _whole_design(self) -> Any:
        return side_by_side(dummies(self.sample.factors), on_host(self.sample.X))

    def _quantiles(
        self, new: Any, unseen: str, absorb: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        X, model = self.source.design(new, self.names, unseen, sparse=True), self.source.model
        if (absorb is None) == (model is None):
            raise ValueError(
                "the formula finds the levels in new, so absorb cannot be used"
                if model
                else "absorb must give the levels of the new rows, as it gave those of the fit"
            )
        if model:
            given, usable = model.labelled_in(as_table(new, "new"), unseen)
        else:
            given, usable = (
                self._matched(read_absorb(absorb, X.shape[0], new=new)),
                np.ones(X.shape[0], bool),
            )
        values, broken = np.full((len(usable), self.tau.size), np.nan), np.zeros(len(usable), bool)
        if usable.any():
            codes = {name: own[usable] for name, own in self._level_codes(new).items()}
            values[usable], broken[usable] = self._at(X[usable], given, codes, unseen)
        return values, broken

    def _matched(self, given: list[Labelled]) -> list[Labelled]:
        """By name if they have the fit's names, and else by position."""
        names, by_name = [f.names[0] for f in self.sample.factors], {g.name: g for g in given}
        if len(given) != len(names):
            raise ValueError(f"absorb must give {counted(len(names), 'factor')}: {listing(names)}")
        return [by_name[name] for name in names] if by_name.keys() == set(names) else given

    def _at(
        self, X: Any, given: list[Labelled], codes: dict[str, np.ndarray], unseen: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """`_quantiles` of a design and the factors in its rows."""
        factors = [own.on(new, unseen) for own, new in zip(self.sample.factors, given, strict=True)]
        known = np.all([factor.codes >= 0 for factor in factors], axis=0)
        X = side_by_side(dummies(factors), X)
        values = np.where(known[:, None], self._quantiles_at(X), np.nan)
        return values, self._undetermined(X, codes) & known


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedGroups(Groups):
    """Each group has effects of its own, which `groups[key].effects` gives."""

    level_coef: tuple[np.ndarray, ...]

    def _fit_at(self, i: int) -> AbsorbedFit:
        return AbsorbedFit(**vars(super()._fit_at(i)), level_coef=self.level_coef[i])

    def _doubtful(self, codes: dict[str, np.ndarray]) -> np.ndarray:
        return ~self.empty

    def _quantiles(
        self, table: Any, unseen: str, own: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        model = self.source.model
        assert model is not None
        X = model.design(table, unseen, own, has_sparse_design(self.sample))
        codes = self._level_codes(table, own)
        given, usable = model.labelled_in(table, unseen)
        values, broken = np.full((len(own), self.tau.size), np.nan), np.zeros(len(own), bool)
        place = usable.cumsum() - 1
        for group, rows in rows_by_group(np.where(usable, groups, -1), self._doubtful(codes)):
            theirs = [factor.take(place[rows]) for factor in given]
            levels = {name: levels[rows] for name, levels in codes.items()}
            values[rows], broken[rows] = self._fit_at(group)._at(X[rows], theirs, levels, unseen)
        return values, broken
