"""The random part of each bootstrap: what a draw does to the weights, scores or responses.

Draw i has a random stream of its own, so it is the same however the draws are grouped.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qrscale.backend import Backend
from qrscale.inference.shared_band import blocks

# Streams start this far apart: the golden ratio of PCG64's period, as in `PCG64.jumped`.
STREAM_SPACING = 0x9E3779B97F4A7C15F39CC0605CEDC835
GOLDEN = (1 + 5**0.5) / 2
DENSITY_POINTS = 512  # quantiles that stand for the residuals in a pilot density


def _exponential_levels() -> np.ndarray:
    """256 equally likely values that follow Exp(1), with mean and variance 1.

    A weight then costs one random byte, which is several times cheaper than a logarithm.
    """
    tail = np.arange(256, 0, -1) / 256
    levels = -256 * np.diff(np.append(tail * (1 - np.log(tail)), 0))  # each interval's mean
    for _ in range(20):  # averaging lost a little variance
        levels = levels ** (levels.var() ** -0.25)
        levels /= levels.mean()
    return levels


EXPONENTIAL = _exponential_levels()


class Scheme:
    """Draws for n rows, or for their clusters. `counts` says how many rows each row stands for."""

    def __init__(
        self, name: str, n: int, counts: np.ndarray | None, clusters: np.ndarray | None, seed: Any
    ) -> None:
        self.name, self.clusters = name, clusters
        self.counts = counts if clusters is None else None
        self.units = n if clusters is None else int(clusters.max()) + 1
        self.entropy = np.random.SeedSequence(seed).entropy

    def streams(self, draws: np.ndarray) -> Iterator[np.random.Generator]:
        bits = np.random.PCG64(self.entropy)
        origin, random = bits.state, np.random.Generator(bits)
        for draw in draws.tolist():
            bits.state = origin
            bits.advance(draw * STREAM_SPACING % 2**128)
            yield random

    def codes(self, draws: np.ndarray) -> np.ndarray:
        """(draws, units) in a compact form that `multipliers` reads."""
        return np.stack([self._codes(random) for random in self.streams(draws)])

    def multipliers(self, codes: np.ndarray, rows: Any) -> np.ndarray:
        """What each draw multiplies these rows' weights by."""
        return self._values(codes[:, rows if self.clusters is None else self.clusters[rows]])

    def _values(self, codes: np.ndarray) -> np.ndarray:
        if self.name == "xy" or self.counts is not None:
            return codes.astype(float)
        return EXPONENTIAL.take(codes)

    def _codes(self, random: np.random.Generator) -> np.ndarray:
        units, counts = self.units, self.counts
        if self.name != "xy":
            if counts is not None:
                return random.standard_gamma(counts) / counts
            return random.bit_generator.random_raw(-(-units // 8)).view(np.uint8)[:units]
        if counts is not None:
            return random.multinomial(int(counts.sum()), counts / counts.sum()) / counts
        # No row is ever drawn 256 times: the chance is under 1e-500.
        return np.bincount(random.integers(units, size=units), minlength=units).astype(np.uint8)

    def sums(self, codes: np.ndarray, scale: np.ndarray, X: np.ndarray) -> np.ndarray:
        """Each draw's sum of multiplier * scale * x over all rows: (draws, p)."""
        if self.clusters is not None:
            by_cluster = [np.bincount(self.clusters, scale * column) for column in X.T]
            return self._values(codes) @ np.transpose(by_cluster)

        def block_sum(rows: slice) -> np.ndarray:
            return self._values(codes[:, rows]) @ (X[rows] * scale[rows, None])

        return np.sum(Backend(False).map(block_sum, list(blocks(len(X), len(codes))), ""), axis=0)

    def scores(self, random: np.random.Generator, tau: float, psi: np.ndarray) -> np.ndarray:
        """Parzen-Wei-Ying's random scores (n,); with clusters, Hagemann's wild gradient's."""
        uniform = random.random(self.units)
        if self.clusters is not None:
            return np.where(uniform < GOLDEN / 5**0.5, GOLDEN - 1, -GOLDEN)[self.clusters] * psi
        return (uniform < tau) - tau


def wild_sizes(resid: np.ndarray, leverage: np.ndarray, tau: float) -> np.ndarray:
    """Feng-He-Hu: each residual's size, corrected for the fit's pull towards its own rows."""
    points = np.quantile(resid, (np.arange(DENSITY_POINTS) + 0.5) / DENSITY_POINTS)
    quartiles = np.ptp(np.quantile(resid, [0.25, 0.75])) / 1.34
    width = 0.9 * (min(resid.std(), quartiles) or resid.std()) * len(resid) ** -0.2
    if width == 0:
        return abs(resid)
    pilot = np.exp(-(((points[:, None] - points) / width) ** 2) / 2).mean(1)
    pilot = np.interp(resid, points, pilot)
    widths = width * np.sqrt(np.exp(np.log(pilot).mean()) / pilot)
    density = np.mean(np.exp(-((resid / widths) ** 2) / 2) / widths) / np.sqrt(2 * np.pi)
    return abs(resid + leverage * (tau - (resid < 0)) / density)
