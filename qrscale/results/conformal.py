"""Calibration on held-out rows, after Romano, Patterson and Candès."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from qrscale.inputs.messages import counted
from qrscale.results.checks import announce

LARGEST_DENOMINATOR = 10**9  # so that 0.95, and 1 - 0.05, are exactly 19 / 20


class TooFewRows(ValueError):
    """No rank among them is far enough out."""


def usable_rows(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Those that have a response (..., rows) and quantiles (..., rows, k). Warns of the others."""
    if y.shape != predicted.shape[:-1]:
        raise ValueError(
            f"y must have one value for each of the {predicted.shape[-2]:,} rows of new; "
            f"got {y.shape[-1]:,}"
        )
    usable = ~np.isnan(y) & ~np.isnan(predicted).any(axis=-1)
    if left := np.count_nonzero(~np.atleast_2d(usable).all(axis=0)):
        announce(
            [f"calibration leaves out {counted(left, 'row')} without a response or prediction"]
        )
    return usable


def adjustments(y: np.ndarray, predicted: np.ndarray, tau: np.ndarray) -> np.ndarray:
    """(k,) what to add to quantiles (rows, k), given the responses of their rows.

    A new row's residual is as likely to take any rank among these. Ranks are rounded away from
    the middle, so neither tail holds more than its share.
    """
    tails = [Fraction(min(t, 1 - t)).limit_denominator(LARGEST_DENOMINATOR) for t in tau.tolist()]
    if len(y) < (least := math.ceil(1 / (min(tails) or np.finfo(float).eps)) - 1):
        raise TooFewRows(
            f"calibrating tau = {tau[np.argmin(tails)]:g} needs at least "
            f"{counted(least, 'held-out row')}; got {len(y):,}"
        )
    found = np.empty(len(tau))
    for t, (tail, own) in enumerate(zip(tails, predicted.T, strict=True)):
        outward, beyond = 1 if tau[t] >= 0.5 else -1, math.floor(tail * (len(y) + 1))
        reach = outward * (y - own)
        # Or rounding could leave a whole heap of equal responses just outside.
        reach = np.where(outward * own + reach < outward * y, np.nextafter(reach, np.inf), reach)
        found[t] = outward * np.partition(reach, -beyond)[-beyond]
    return found


def adjustments_of_each(
    shares: Iterable[tuple[int, np.ndarray, np.ndarray]], size: int, tau: np.ndarray
) -> np.ndarray:
    """(B, k) from members' positions, responses and quantiles; NaN for one with too few."""
    found, failure = np.full((size, len(tau)), np.nan), TooFewRows("new has no usable rows")
    for member, y, predicted in shares:
        try:
            found[member] = adjustments(y, predicted, tau)
        except TooFewRows as error:
            failure = error
    if np.isnan(found).all():
        raise failure
    return found
