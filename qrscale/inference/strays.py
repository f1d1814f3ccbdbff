"""The last pass of a bootstrap: whether the rows outside a window kept their sides in each draw."""

from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend, namespace
from qrscale.backend.primitives import EPS, TINY, column_squares
from qrscale.backend.tally import Tally
from qrscale.design.block import Block
from qrscale.inference.resamples import Planes, chunked
from qrscale.simplex.finish import TIE_ROUNDINGS

SLACK = 1e-9  # far above the rounding of a bound on the draws' moves


class Held(NamedTuple):
    """The draws of one quantile, which were solved with the other rows held to their sides."""

    inner: np.ndarray  # the numbers of the window's rows, in order
    plane: Planes  # that gave the sides
    fitted: np.ndarray  # (p,)
    coef: np.ndarray  # (draws, p)


def have_strayed(design: Any, held: list[Held], sizes: np.ndarray, backend: Backend) -> np.ndarray:
    """(k, draws), for columns of these mean `sizes`."""
    draws = len(held[0].coef)
    filled = np.resize(np.arange(draws), backend.padded(draws, steps=4))
    shares = list(chunked(filled, 1, backend.members_at_once))
    bounds = [_enclosing(own.coef - own.fitted) for own in held]

    def farthest(block: Block, own: Held, bound: tuple[np.ndarray, ...]) -> list[Array]:
        outer, first = np.ones(len(block.X), bool), block.number[0, 0, 0]
        here = slice(*own.inner.searchsorted([first, first + len(outer)]))
        outer[own.inner[here] - first] = False
        rows = backend.run(_outer_rows, block, outer, own.plane, abs(own.fitted), sizes)
        if isinstance(rows, np.ndarray):  # a device checks all rows sooner than it picks some
            rows = rows[outer & _within_reach(rows, own.fitted, *bound)]
        return [backend.run(_farthest, rows, own.coef[some]) for some in shares]

    def work(block: Block) -> Tally:
        found = [farthest(block, *pair) for pair in zip(held, bounds, strict=True)]
        return (np.array([np.concatenate(parts) for parts in backend.to_host(found)]),)

    (passed,) = design.fold(work, backend, "checking", np.maximum)
    return ~(passed[:, :draws] <= TIE_ROUNDINGS * EPS)


def _enclosing(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R and the largest moves s: none (draws, p) shifts a row x by more than |Rx| + SLACK s'|x|."""
    Q, R = np.linalg.qr(moves)
    return R * np.linalg.norm(Q, axis=1).max(), abs(moves).max(0)


def _within_reach(
    rows: np.ndarray, fitted: np.ndarray, root: np.ndarray, largest: np.ndarray
) -> np.ndarray:
    X = rows[:, :-1]
    reach = np.sqrt(column_squares(root @ X.T)) + SLACK * (1 + abs(X) @ largest)
    return ~(rows @ np.append(fitted, 1) + reach < 0)


def _outer_rows(block: Block, outer: Array, plane: Planes, size: Array, sizes: Array) -> Array:
    """(m, p + 1): times (coef, 1), how far a plane has passed each outer row, beside its terms.

    Those are for coefficients of this `size` (p,), in columns of these mean `sizes`.
    """
    X, y, xp = block.X, block.y[0, 0], namespace(size)
    side = xp.where(plane.heights(X, y, block.number[0, 0])[0] < 0, -1, 1)
    terms = abs(y) + abs(X) @ size + sizes @ size
    terms = xp.where(terms > 0, terms, EPS * terms.max() + TINY)  # zeros, on a plane at 0
    scale = side * block.live(outer).ravel() / terms
    return xp.concatenate([X, -y[:, None]], axis=1) * scale[:, None]


def _farthest(rows: Array, coef: Array) -> Array:
    ones = namespace(coef).ones((len(coef), 1))
    return (namespace(coef).concatenate([coef, ones], axis=1) @ rows.T).max(-1, initial=0)
