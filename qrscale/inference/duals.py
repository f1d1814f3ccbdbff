"""The scores of the rows that lie on a fit, which its optimal dual gives."""

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import apply, weighted_grams
from qrscale.inference.rows import Part, Rows, gram_cells


def duals(rows: Rows) -> np.ndarray:
    """(k, p) c such that with psi = tau - 1/2 + c'z on the plane, all scores sum to zero.

    That is the optimal dual, which is the same for -y at 1 - tau. Tied rows share it evenly.
    """
    sums = rows.sum(_sums, gram_cells(len(rows.tau), rows.p), rows.coef, rows.zero, rows.basis)
    off = sums[..., -1, :] + (rows.tau[:, None] - 0.5) * rows.influence.constant[..., None, :]
    return -apply(np.linalg.pinv(sums[..., :-1, :], hermitian=True), off)


def _sums(part: Part, coef: Array, zero: Array, basis: Array) -> Array:
    """(k, p + 1, p) the Gram matrix of the rows on each plane, and the sum of the others' sides."""
    Z, sides, weight = part.whitened(basis), part.sides(coef, zero), part.weight[..., None, :]
    tied, off = weighted_grams(Z, (sides == 0) * weight), (sides * weight) @ Z.mT / 2
    return namespace(Z).concatenate([tied, off[..., None, :]], axis=-2)


def leanings(part: Part, coef: Array, zero: Array, tilt: Array) -> Array:
    """(k, rows): 1 above the fit and -1 below it. On it, between them as c'z = x'tilt says."""
    sides, leaning = part.sides(coef, zero), part.fitted(2 * tilt).clip(-1, 1)
    leaning *= sides == 0
    leaning += sides
    return leaning
