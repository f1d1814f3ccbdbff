"""Equal rows of a window as one, so that heaps do not crowd the bands of its variants."""

import numpy as np

from qrscale.backend import Backend
from qrscale.design.block import Block
from qrscale.design.repeats import Repeats
from qrscale.screening.neighbours import Neighbours, Variants

MOST_LEFT = 0.8  # of the rows: summing the weights costs about what a smaller saving gains


def without_repeats(own: Neighbours) -> Neighbours:
    """For variants that share their response."""
    X, y, w, nearness, number, dither = window = own.window
    first, _ = repeats = Repeats.of(X, y[0, 0])
    if repeats.share > MOST_LEFT:
        return own

    def variants(_: Backend, filled: Block, some: np.ndarray) -> Variants:
        _, weights, rhs = own.variants(Backend(), window, some)
        filling = [(0, 0), (0, len(filled.X) - len(first))]
        return Variants(filled.y[0], np.pad(repeats.summed(weights), filling), rhs)

    kept = X[first], y[..., first], repeats.summed(w[0])[None], nearness[..., first]
    return own._replace(window=Block(*kept, number[..., first], dither), variants=variants)
