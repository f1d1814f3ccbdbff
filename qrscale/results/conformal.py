"""Calibration on held-out rows, after Romano, Patterson and Candès."""

import math
from collections.abc import Iterable

import numpy as np

from qrscale.inputs.messages import counted
from qrscale.results.checks import announce

ROUNDING = 1e-15  # 1 - 0.9 falls short of a tenth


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
    tails, outward = np.minimum(tau, 1 - tau) + ROUNDING, np.where(tau < 0.5, -1, 1)
    if not (beyond := (tails * (len(y) + 1)).astype(int)).all():
        least = counted(math.ceil(1 / tails.min()) - 1, "held-out row")
        raise TooFewRows(
            f"calibrating tau = {tau[tails.argmin()]:g} needs at least {least}; got {len(y):,}"
        )
    y, predicted = outward * y[:, None], outward * predicted
    reach = y - predicted
    # Or rounding could leave a whole heap of equal responses just outside.
    reach = np.where(predicted + reach < y, np.nextafter(reach, np.inf), reach)
    return outward * np.sort(reach, axis=0)[-beyond, range(len(tau))]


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
