"""Clusters in two ways, after Cameron, Gelbach and Miller."""

import numpy as np

from qrscale.inference.covariance import Covariance
from qrscale.inputs.sizes import units_of

SPANNED = 1e-12  # of the greatest variance: a direction with less has none
LEAST_SHARE = 0.5  # of the two one-way variances' sum: neither is more than the true one


def two_way(first: Covariance, second: Covariance, both: Covariance) -> Covariance:
    """The sum of the first two, less that of the cells which they share.

    In a sample that difference can be negative, so it is held between the mean and the sum.
    """
    factor = np.concatenate([first.factor, second.factor], axis=2)
    missing = np.isnan(factor).any(axis=(1, 2)) | np.isnan(both.factor).any(axis=(1, 2))
    units = units_of(factor := np.nan_to_num(factor))
    _, sizes, axes = found = np.linalg.svd(factor / units, full_matrices=False)
    inverse = np.where(sizes**2 > SPANNED * sizes[:, :1] ** 2, 1 / np.where(sizes > 0, sizes, 1), 0)
    shared = inverse[..., None] * (found.U.mT @ (np.nan_to_num(both.factor) / units))
    values, vectors = np.linalg.eigh(shared @ shared.mT)
    shrunk = vectors * np.sqrt(np.clip(1 - values, LEAST_SHARE, 1))[:, None] @ vectors.mT
    factor = units * (found.U * sizes[:, None]) @ shrunk @ axes
    factor[missing] = np.nan
    fewer = min(first, second, key=lambda covariance: covariance.replicates or 0)
    return Covariance(factor, first.coupling, fewer.replicates, fewer.density_df)
