"""Noticing a response that was cut off at a highest value."""

from collections.abc import Iterator

import numpy as np

from qrscale.inputs.sample import Sample, Stream

LEAST_SHARE = 0.02  # of the weight; a smaller mass moves only quantiles that few ask for
LEAST_ROWS = 10  # in a smaller mass, ties are chance
NEIGHBOURS = 10  # values just below; a response with fewer is a scale, whose top is often heavy
ROWS_SORTED = 2**14  # enough to compare shares of a few percent
EXCESS = 3  # times the mass of the heaviest of them


def top_coding_caveats(sample: Sample | Stream) -> Iterator[str]:
    y, w = sample.probe[1:] if isinstance(sample, Stream) else (sample.y, sample.weights)
    if y.ndim > 1:  # each problem of a stack speaks for itself
        return
    if w is not None and not w.all():
        y, w = y[w > 0], w[w > 0]
    at_top = y == (top := y.max())
    count = np.count_nonzero(at_top)
    mass, total = (count, len(y)) if w is None else (w[at_top].sum(), w.sum())
    rows = mass if sample.weight_type == "frequency" else count
    if rows < LEAST_ROWS or mass < LEAST_SHARE * total:
        return
    some = slice(None, None, len(y) // ROWS_SORTED + 1)
    values, codes = np.unique(y[some], return_inverse=True)
    shares = np.bincount(codes, None if w is None else w[some])
    below = (shares / shares.sum())[values < top][-NEIGHBOURS:]
    if len(below) == NEIGHBOURS and mass / total > EXCESS * below.max():
        yield (
            f"{mass / total:.0%} of the response is at its maximum, {top + 0:g}, which is probably "
            "top-coding: quantiles that reach it are too low, and their slopes too flat; "
            "the option censored allows for that"
        )
