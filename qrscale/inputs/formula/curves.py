"""s(x): a quadratic spline, whose penalty is the total variation of its second derivative.

Each knot's column is the jump in that derivative, so the penalty is a lasso. The first derivative
is linear between knots and the second is constant, so a shape is a few linear constraints.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from formulaic.materializers.types import FactorValues

KNOTS = 20  # the penalty leaves far fewer, so more seldom change the curve
MOST_KNOTS = 200
SMOOTH_COLUMNS = 2  # the line and the parabola, which have no penalty
SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}


def learn_curve(
    scan: Callable[..., np.ndarray],
    *,
    shape: Any = (),
    penalty: Any = None,
    knots: Any = KNOTS,
    **others: Any,
) -> dict[str, Any]:
    if others:
        raise ValueError(f"s takes shape, penalty and knots; got {', '.join(others)}")
    shapes = shape.replace(",", " ").split() if isinstance(shape, str) else list(shape or ())
    if not set(shapes) <= SHAPES.keys() or len({SHAPES[own][0] for own in shapes}) < len(shapes):
        raise ValueError(
            "shape must be 'increasing' or 'decreasing', 'convex' or 'concave', or one of each; "
            f"got {shape!r}"
        )
    if penalty is not None and not (isinstance(penalty, Real) and 0 <= float(penalty) < np.inf):
        raise ValueError(f"penalty must be a finite number, at least 0; got {penalty!r}")
    if not (isinstance(knots, Integral) and 0 <= int(knots) <= MOST_KNOTS):
        raise ValueError(f"knots must be a whole number from 0 to {MOST_KNOTS}; got {knots!r}")
    distinct = np.unique(scan(np.unique))
    if len(distinct) <= SMOOTH_COLUMNS or not np.isfinite(distinct).all():
        raise ValueError("a curve needs finite values, and at least three different ones")
    count, ends = min(int(knots), len(distinct) - SMOOTH_COLUMNS - 1), distinct[[0, -1]]
    inner = np.quantile(distinct, np.arange(1, count + 1) / (count + 1))
    places = (inner - ends[0]) / np.ptp(ends)
    return {"ends": ends.tolist(), "knots": places.tolist(), "shapes": shapes, "penalty": penalty}


def curve(x: np.ndarray, ends: list[float], knots: list[float], **_: Any) -> Any:
    """Beyond its ends it goes on straight, which keeps any shape."""
    place = (x - ends[0]) / (ends[1] - ends[0])
    within = place.clip(0, 1)
    columns = _derivative(within, knots, 0)
    if (beyond := place != within).any():
        columns[beyond] += (place - within)[beyond, None] * _derivative(within[beyond], knots, 1)
    return FactorValues(columns, column_names=tuple(range(1, columns.shape[1] + 1)))


def shape_rows(knots: list[float], shape: str) -> np.ndarray:
    """Rows whose products with the curve's coefficients are all at least 0 if it has this shape."""
    (order, sign), edges = SHAPES[shape], np.array([0, *knots, 1])
    return sign * _derivative(edges if order == 1 else (edges[:-1] + edges[1:]) / 2, knots, order)


def _derivative(place: np.ndarray, knots: list[float], order: int) -> np.ndarray:
    """(m, columns) of this order, on [0, 1]."""
    # Each piece points away from the middle knot, or the columns would be nearly collinear.
    side = np.where(np.arange(len(knots)) < len(knots) / 2, -1, 1)
    past, place = np.maximum((place[:, None] - knots) * side, 0), place[:, None]
    middle = place - (knots[len(knots) // 2] if knots else 0.5)
    if order == 0:
        return np.hstack([place, middle**2 / 2, past**2 / 2])
    if order == 1:
        return np.hstack([place**0, middle, past * side])
    return np.hstack([0 * place, place**0, past > 0])
