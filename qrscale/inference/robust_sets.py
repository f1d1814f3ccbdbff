"""Confidence sets that hold however weak the instruments: the values that a test leaves."""

from collections.abc import Callable

import numpy as np
lazy from scipy.special import fdtrc

from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import chi_square
from qrscale.inference.inverse import Inverse
from qrscale.inference.rows import Rows
from qrscale.inference.scores import meat_of

POINTS = 61  # on each line through the estimate, ever further apart
LINES = 12  # in a plane: an ellipse then loses under 1% of its projection
BISECTIONS = 7  # which leave under half a percent of the way to an end
FAR = 1e3  # times the spread of y over that of d: a value that stands for infinity


def score_tests(
    inverse: Inverse,
    rows: Rows,
    values: np.ndarray,
    tau: np.ndarray,
    clusters: Clusters | None,
    lags: int | None,
) -> tuple[np.ndarray, float]:
    """The F statistics (m,) that the instruments tell nothing of the sides of y − a'd; their df."""
    q, squares, spare = inverse.Z.shape[1], [], float(rows.n - rows.p)
    for (_, resid), level in zip(inverse.fits(inverse.X, values, tau), tau, strict=True):
        beyond, psi = inverse.partialled(resid, level, inverse.Z)[0], inverse.duals(resid, level)
        scores = psi[:, None] * beyond
        total = rows.whole.weight @ scores
        if clusters is None and lags is None:
            sizes = np.sqrt(level * (1 - level) * rows.whole.weight * rows.whole.scale)
            squares.append(chi_square(total, beyond.T * sizes))
            continue
        # About their mean, the scores give Hotelling's test.
        root, count = meat_of(rows, (scores - total / rows.n).__getitem__, q, clusters, lags)
        spare = (count or rows.n) - q
        squares.append(chi_square(total, root) * spare / (spare + q - 1))
    return np.array(squares) / q, spare


def accepted_pieces(
    tests: Callable[[np.ndarray], tuple[np.ndarray, float]],
    q: int,
    level: float,
    centre: np.ndarray,
    root: np.ndarray,
    units: np.ndarray,
) -> list[list[tuple[float, float]]]:
    """Of each coefficient, along lines through the estimate (d,) that its errors (d, d) space."""
    angles = np.pi * np.arange(LINES if len(centre) > 1 else 1) / LINES
    ways = np.column_stack([np.cos(angles), np.sin(angles)])[:, : len(centre)] @ root.T
    reach = np.arcsinh(np.maximum(FAR / abs(ways / units).max(axis=1), FAR))

    def accepts(line: np.ndarray, place: np.ndarray) -> np.ndarray:
        statistics, df = tests(centre + np.sinh(place)[:, None] * ways[line])
        return ~(fdtrc(q, df, statistics) < 1 - level)

    even = np.linspace(-1, 1, POINTS)
    places = np.outer(reach, even * (1 + even**2) / 2)
    inside = accepts(np.arange(len(ways)).repeat(POINTS), places.ravel()).reshape(places.shape)
    line, at = np.nonzero(np.diff(np.pad(inside, [(0, 0), (1, 1)]), axis=1))
    ends = np.pad(places, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    ends, entering = np.array([ends[line, at], ends[line, at + 1]]), np.arange(len(at)) % 2 == 0
    for _ in range(BISECTIONS * bool(len(finite := np.flatnonzero(np.isfinite(ends).all(0))))):
        middle = ends[:, finite].mean(axis=0)
        ends[1 * (accepts(line[finite], middle) == entering[finite]), finite] = middle
    outer = np.sinh(np.where(entering, *ends))
    with np.errstate(invalid="ignore"):  # 0 times infinity, on a line along the other axis
        moves = np.where(ways[line] == 0, 0, outer[:, None] * ways[line])
    return [_merged(np.sort(own.reshape(-1, 2))) for own in (centre + moves).T]


def _merged(pieces: np.ndarray) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
    for low, high in sorted(pieces.tolist()):
        if merged and low <= merged[-1][1]:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        merged.append((low, high))
    return merged
