"""Chernozhukov and Hansen's inverse regression: the true y − a'd owes nothing to instruments."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from qrscale.design.whitening import whiten
from qrscale.inference.moments import densities, half_widths
from qrscale.inference.rows import ZERO_BESIDE_SPREAD, ZERO_BESIDE_TERMS
from qrscale.inputs.messages import listing
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample
from qrscale.inputs.sizes import lengths
from qrscale.models.plan import solver_for
from qrscale.models.single import solve_design
from qrscale.screening.plan import Members

RESPONSES_AT_ONCE = 2**23  # numbers
SOLVED = 1e-3  # a Wald statistic: the estimate is then within 0.03 standard errors of its root
STRAYED = 0.25  # one that is left so large sends the search over all values
MOST_STEPS, MOST_HALVINGS = 20, 4
SCANNED = {1: 41, 2: 13}  # values of each endogenous coefficient
REACH = 30  # times the spread of y over that of d, to each side: a scan goes no further


class Inverse:
    """Fits of y − D a on the exogenous columns X, and perhaps on instruments too."""

    def __init__(
        self, sample: Sample, endogenous: np.ndarray, instruments: np.ndarray, options: Options
    ) -> None:
        """Its rows are those of positive weight, and its instruments are not collinear."""
        live = slice(None) if sample.weights is None else sample.weights > 0
        own, self.options = sample.take(live), replace(options, progress=False)
        self.y, self.weights, self.D = own.y, own.weights, own.X[:, endogenous]
        self.w = np.ones(len(self.y)) if own.weights is None else own.weights / own.weights.mean()
        counted = own.weights is not None and own.weight_type == "frequency"
        self.n = own.weights.sum() if own.weights is not None and counted else len(self.y)
        self.squares = (
            self.w * len(self.y) / self.n if counted else self.w**2
        )  # of the scores' weights
        X, Z, names = (
            own.X[:, ~endogenous],
            instruments[live],
            np.array(own.names)[endogenous].tolist(),
        )
        self.kept, informative = np.split(whiten(np.hstack([X, Z])).kept, [X.shape[1]])
        self.X = X[:, self.kept]
        if not self.kept.any():
            raise ValueError("iv needs an intercept, or another exogenous term")
        if not whiten(np.hstack([self.X, self.D])).kept.all():
            raise ValueError(f"{listing(names)} is collinear with the other terms")
        self.Z = self._orthonormal(self._beyond(self._basis, Z[:, informative]))
        self.first_stage = self.Z.T * self.w @ self.D
        if informative.sum() < len(names) or not self.strength > 1e-20:
            raise ValueError(
                f"the instruments tell nothing of {listing(names)} beyond the other terms"
            )

    def _orthonormal(self, columns: np.ndarray) -> np.ndarray:
        root = np.sqrt(self.w)[:, None]
        return np.linalg.qr(columns * root)[0] / root

    def _beyond(self, orthonormal: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return columns - orthonormal @ (orthonormal.T * self.w @ columns)

    @cached_property
    def _unexplained(self) -> np.ndarray:
        """(n, 1 + d) y and D, beyond the exogenous columns."""
        return self._beyond(self._basis, np.column_stack([self.y, self.D]))

    @cached_property
    def strength(self) -> float:
        """Cragg and Donald's statistic, which for one endogenous column is the first stage's F."""
        left = self._beyond(self.Z, self._unexplained[:, 1:]) * np.sqrt(self.w)[:, None]
        stacked = np.linalg.qr(np.vstack([self.first_stage, left]))[0]
        share = np.linalg.svdvals(stacked[: self.Z.shape[1]]).min(initial=1) ** 2
        spare = self.n - self.X.shape[1] - self.Z.shape[1]
        return float(share / max(1 - share, 1e-300) * spare / self.Z.shape[1])

    @cached_property
    def projected(self) -> np.ndarray:
        """(n, d) the endogenous columns as the instruments predict them."""
        return self.D - self._unexplained[:, 1:] + self.Z @ self.first_stage

    @cached_property
    def units(self) -> np.ndarray:
        """(d,) a coefficient at which each endogenous column would explain all of y."""
        spreads = lengths(self._unexplained.T)
        return (spreads[0] or 1) / spreads[1:]

    def fits(
        self, design: np.ndarray, values: np.ndarray, tau: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The coefficients and residuals of each of the values (m, d), at its quantile (m,)."""
        for some in np.array_split(
            np.arange(len(tau)), min(len(tau) * len(self.y) // RESPONSES_AT_ONCE + 1, len(tau))
        ):
            y, members = self.y - values[some] @ self.D.T, Members(tau[some], np.arange(len(some)))
            solver = solver_for(self.options, len(some), *design.shape)
            planes = solve_design(design, y, self.weights, members, solver, self.options, None).coef
            for coef, own in zip(np.nan_to_num(planes), y, strict=True):
                resid = own - design @ coef
                rounding = (
                    ZERO_BESIDE_SPREAD * abs(resid).mean() + ZERO_BESIDE_TERMS * abs(own).mean()
                )
                yield coef, resid * (abs(resid) > rounding)

    def partialled(
        self, resid: np.ndarray, tau: float, Z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Z beyond what X explains of it near the plane, and each row's weighted density there."""
        density = self.w * densities(resid, half_widths(np.array(tau), self.n).item())
        (near,) = density.nonzero()
        basis, root = self._basis, np.sqrt(density[near, None])
        return Z - basis @ np.linalg.lstsq(basis[near] * root, Z[near] * root)[0], density

    @cached_property
    def _basis(self) -> np.ndarray:
        return self._orthonormal(self.X)

    def duals(self, resid: np.ndarray, tau: float) -> np.ndarray:
        """ψ of a fit on X, with which the rows on its plane balance the others."""
        psi, on = tau - 0.5 + np.sign(resid) / 2, resid == 0
        tied = self._basis[on]
        tilt = np.linalg.lstsq(tied.T * self.w[on] @ tied, -(self.w * psi) @ self._basis)[0]
        psi[on] += tied @ tilt
        return psi.clip(tau - 1, tau)

    def estimates(self, tau: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(k, d) at which the projected instruments count least, and their Wald statistics (k,).

        Newton's method starts at two-stage least squares. Where it fails, all values are scanned.
        """
        start = (
            np.linalg.lstsq(self.first_stage * self.units, self.Z.T * self.w @ self.y)[0]
            * self.units
        )
        values, wald = self._newton(np.tile(start, (len(tau), 1)), tau)
        if len(failed := np.flatnonzero(wald > STRAYED)):
            reach = np.arcsinh(REACH * 10)
            line = np.sinh(np.linspace(-reach, reach, SCANNED[len(start)])) / 10
            grid = np.array(list(product(line, repeat=len(start)))) * self.units
            scanned = self._steps(np.tile(grid, (len(failed), 1)), tau[failed].repeat(len(grid)))[0]
            again = self._newton(grid[scanned.reshape(len(failed), -1).argmin(axis=1)], tau[failed])
            better = again[1] < wald[failed]
            values[failed[better]], wald[failed[better]] = (part[better] for part in again)
        return values, wald

    def _newton(self, values: np.ndarray, tau: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (wald, steps), halvings = self._steps(values, tau), np.zeros(len(tau))
        for _ in range(MOST_STEPS):
            if not len(open_ := np.flatnonzero((wald > SOLVED) & (halvings < MOST_HALVINGS))):
                break
            tried = values[open_] + steps[open_] / 2 ** halvings[open_, None]
            lower, further = self._steps(tried, tau[open_])
            halvings[open_] += (worse := ~(lower < wald[open_]))
            moved = open_[~worse]
            values[moved], wald[moved], steps[moved] = tried[~worse], lower[~worse], further[~worse]
        return values, wald

    def _steps(self, values: np.ndarray, tau: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The instruments' Wald statistics (m,), and the steps (m, d) that should remove them."""
        walds, steps = [], []
        Z = self._orthonormal(self.Z @ self.first_stage)
        for (coef, resid), level in zip(
            self.fits(np.hstack([self.X, Z]), values, tau), tau, strict=True
        ):
            beyond, density = self.partialled(resid, level, Z)
            weighted = beyond.T * density
            score = weighted @ Z @ coef[-Z.shape[1] :]
            variance = level * (1 - level) * (beyond.T * self.squares @ beyond)
            walds.append(score @ np.linalg.solve(variance, score))
            steps.append(np.linalg.lstsq(weighted @ self.D * self.units, score)[0] * self.units)
        return np.array(walds), np.array(steps)
