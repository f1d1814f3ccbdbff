"""Equal rows of a window as one, so that heaps do not crowd the bands of its variants."""

import numpy as np
lazy from scipy.sparse import csr_array

from qrscale.backend import Backend
from qrscale.design.block import Block, noise
from qrscale.screening.neighbours import Neighbours, Variants

MOST_LEFT = 0.8  # of the rows: summing the weights costs about what a smaller saving gains


def without_repeats(own: Neighbours) -> Neighbours:
    """For variants that share their response."""
    X, y, w, nearness, number, dither = window = own.window
    rows = np.column_stack([X, y[0, 0]])
    keys = (rows * (noise(np.arange(1, rows.shape[1] + 1)) / (abs(rows).mean(0) + 1e-300))).sum(1)
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) > MOST_LEFT * len(X) or (rows[first][codes] != rows).any():
        return own
    sums = csr_array((np.ones(len(X)), (codes, np.arange(len(X)))))

    def variants(_: Backend, filled: Block, some: np.ndarray) -> Variants:
        _, weights, rhs = own.variants(Backend(), window, some)
        merged = np.zeros((len(weights), len(filled.X)))
        merged[:, : len(first)] = (sums @ weights.T).T
        return Variants(filled.y[0], merged, rhs)

    kept = X[first], y[..., first], (sums @ w[0, 0])[None, None], nearness[..., first]
    return own._replace(window=Block(*kept, number[..., first], dither), variants=variants)
