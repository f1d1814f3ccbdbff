"""The joint variance of the rows' scores at all quantiles, as they were observed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array

from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import root_of
from qrscale.inference.rows import Rows, chunks

# Lazarus, Lewis, Stock and Watson: Bartlett's weights over so long a span are worth so many blocks.
BLOCKS_PER_SPAN = 1.5

type Scores = Callable[[slice], np.ndarray]  # of some rows, (rows, width), without their weights


class Meat(NamedTuple):
    root: np.ndarray  # (width, m)
    replicates: int | None


def meat_of(
    rows: Rows, scores: Scores, width: int, clusters: Clusters | None, lags: int | None
) -> Meat:
    """For independent rows, for clusters, or for a series, as Newey and West weight it."""
    whole, parts = rows.whole, chunks(rows.length, width)
    if clusters is not None:
        members = csc_array((whole.weight.copy(), clusters.codes, np.arange(rows.length + 1)))
        sums, count = sum(members[:, some] @ scores(some) for some in parts), len(clusters)
        return Meat(np.linalg.qr(sums, mode="r").T * (count / (count - 1)) ** 0.5, count)
    span, size = (lags or 0) + 1, np.sqrt(whole.copies) * whole.scale
    gram, earlier = np.zeros((width, width)), np.zeros((span, width))
    # The squares of moving sums have just those weights. They run on past the last row.
    for some in (*parts, None):
        new = np.zeros((span - 1, width)) if some is None else scores(some) * size[some, None]
        totals = (recent := np.vstack([earlier, new])).cumsum(axis=0)
        moving, earlier = totals[span:] - totals[:-span], recent[-span:]
        gram += moving.T @ moving
    # The fit makes the scores sum to 0, which takes a span's worth from each moving sum.
    share = (1 - rows.p / rows.n) * (1 - (span - 1) / rows.n)
    replicates = int(BLOCKS_PER_SPAN * rows.n / span) + 1 if lags else None
    root = root_of(gram / span / share) if gram.any() else np.zeros((width, 1))
    return Meat(root, replicates)
