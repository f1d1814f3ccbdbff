"""The joint covariance of coefficients across quantiles, and the tests and bands it gives."""

from dataclasses import dataclass, replace

import numpy as np

from qrscale.inputs.sizes import lengths, units_of

GAUSSIAN_DRAWS = 20_000  # a band's critical value is then good to half a percent
# A contrast is redundant if the others leave only this share of its standard deviation.
REDUNDANT = 1e-12


@dataclass(frozen=True)
class Covariance:
    """Cov(b(s), b(t)) = coupling[s, t] · factor[s] factor[t]'.

    Roots keep twice the digits of the matrix, and the (k·p)² entries are formed only on request.
    """

    factor: np.ndarray  # (k, p, m); NaN where there is no estimate
    coupling: np.ndarray  # (k, k)
    replicates: int | None = None  # how many clusters or draws it was estimated from
    density_df: np.ndarray | float = np.inf  # (k, p) degrees of freedom of the density estimates

    @property
    def se(self) -> np.ndarray:
        """(k, p)"""
        return np.sqrt(self.coupling.diagonal())[:, None] * lengths(self.factor)

    def matrix(self) -> np.ndarray:
        """(k, p, k, p); infinite or 0 where float64 cannot hold an entry."""
        k, p, m = self.factor.shape
        units = units_of(self.factor)
        flat = (self.factor / units).reshape(k * p, m)
        scaled = (flat @ flat.T).reshape(k, p, k, p) * self.coupling[:, None, :, None]
        with np.errstate(over="ignore"):
            return scaled * units[..., None] * units[..., 0]

    def of(self, contrasts: np.ndarray) -> Covariance:
        """The covariance of the (q, p) contrasts, taken at every quantile."""
        missing = (contrasts != 0) @ np.isnan(self.factor[..., :1])
        factor = np.where(missing, np.nan, contrasts @ np.nan_to_num(self.factor))
        each = np.broadcast_to(self.density_df, self.factor.shape[:2])[:, None]
        density_df = np.where(contrasts != 0, each, np.inf).min(axis=2)
        return replace(self, factor=factor, density_df=density_df)

    def roots(self) -> np.ndarray:
        """(k, p, m): a root of each quantile's own covariance."""
        return np.sqrt(self.coupling.diagonal())[:, None, None] * self.factor

    def joint_root(self) -> np.ndarray:
        """(k, p, ·): a root of `matrix()`."""
        mixing = root_of(self.coupling)
        return (mixing[:, None, :, None] * self.factor[:, :, None]).reshape(*self.se.shape, -1)

    def largest_deviation(self, level: float) -> np.ndarray:
        """(p,) the `level` quantile of a Gaussian's largest standardised deviation over tau."""
        k, p, _ = self.factor.shape
        normals = np.random.default_rng(0).standard_normal((k, GAUSSIAN_DRAWS))  # a fixed rule
        with np.errstate(invalid="ignore"):
            units = np.nan_to_num(self.factor / self.se[..., None], posinf=0, neginf=0)
        largest = np.empty(p)
        for j, unit in enumerate(units.swapaxes(0, 1)):
            root = root_of(unit @ unit.T * self.coupling)
            largest[j] = np.quantile(abs(root @ normals[: root.shape[1]]).max(axis=0), level)
        return largest


def of_draws(draws: np.ndarray, n_clusters: int | None) -> Covariance:
    """Of those (draws, k, p) that are not NaN."""
    valid = ~np.isnan(draws)
    count = np.where(valid.sum(axis=0) > 1, valid.sum(axis=0), np.nan)
    centred = draws - np.nansum(draws, axis=0) / count
    factor = np.moveaxis(np.where(valid, centred, 0) / np.sqrt(count - 1), 0, -1)
    replicates = min(int(np.nanmin(count, initial=len(draws))), n_clusters or len(draws))
    return Covariance(factor, np.ones((len(factor), len(factor))), replicates)


def root_of(matrix: np.ndarray) -> np.ndarray:
    """R with RR' = matrix, with no more columns than the matrix has rank."""
    values, vectors = np.linalg.eigh(matrix)
    keep = values > len(values) * np.finfo(float).eps * values[-1]
    return vectors[:, keep] * np.sqrt(values[keep])


def bridge(tau: np.ndarray) -> np.ndarray:
    """The covariance of the scores of one row at each pair of quantiles."""
    one, other = tau[..., None], tau[..., None, :]
    return np.minimum(one, other) - one * other


def chi_square(distance: np.ndarray, root: np.ndarray) -> float:
    """distance'(root root')⁻¹distance; NaN if that covariance is missing or singular."""
    norms = lengths(root)
    if len(root) > root.shape[1] or not (norms > 0).all():
        return np.nan
    triangle = np.linalg.qr(root.T / norms, mode="r")
    if abs(triangle.diagonal()).min() < REDUNDANT:
        return np.nan
    return float(np.sum(np.linalg.solve(triangle.T, distance / norms) ** 2))
