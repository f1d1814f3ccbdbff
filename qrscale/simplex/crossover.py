"""From any point to a nearby vertex."""

from typing import NamedTuple

from qrscale.backend.loops import only_if, while_loop
from qrscale.backend.primitives import TINY, Array, added, apply, argmax, pick, pivot_rows
from qrscale.design.programme import Programme, total

# A row is independent of the chosen ones if this share of its squared length lies outside them.
INDEPENDENT = 1e-11
# Rows nearer than this share of a typical residual count as equally near, so that the most
# independent of them is taken.
EQUALLY_NEAR = 1e-9
# From so many columns, a pass over the rows for each costs more than the interior point did.
MANY_COLUMNS = 100
CLOSENESS_RANGE = 1e-7  # so that what rounding leaves of a near row never beats a far one


class Walk(NamedTuple):
    basis: Array  # (B, p) the rows met so far
    free: Array  # (B, p, p) projects onto the moves that keep them on the plane
    outside: Array  # (B, m) each row's squared length under that projection
    resid: Array  # (B, m)
    met: Array  # (B, 1) how many
    active: Array  # (B, 1)


def nearest_vertex(lp: Programme, resid: Array, lengths: Array) -> tuple[Array, Array]:
    """Independent rows (B, p) near the plane, and whether p were found."""
    if lp.columns.shape[1] < MANY_COLUMNS:
        return _walk(lp, resid, lengths)
    found = _eliminate(lp, resid, lengths)
    return only_if(lp.xp, ~found[1].all(), lambda: _walk(lp, resid, lengths), found)


def _eliminate(lp: Programme, resid: Array, lengths: Array) -> tuple[Array, Array]:
    """Gaussian elimination takes the largest rows first, so scale each by its closeness."""
    near = CLOSENESS_RANGE * lp.typical(resid)
    closeness = (near / (abs(resid) + near) + CLOSENESS_RANGE) * (lp.w > 0)
    basis, pivots = pivot_rows((lp.columns * (closeness / (lengths + TINY))[:, None]).mT)
    return basis, (pivots > INDEPENDENT**0.5 * pick(closeness, basis)).all(-1, keepdims=True)


def _walk(lp: Programme, resid: Array, lengths: Array) -> tuple[Array, Array]:
    """Move to the nearest row p times over.

    No residual changes sign on the way, so from an optimum this ends at an optimal vertex.
    """
    xp, count, p = lp.xp, len(resid), lp.columns.shape[1]
    squares = xp.broadcast_to(lengths**2, resid.shape)
    dependent = xp.where(lp.w > 0, INDEPENDENT * squares, xp.inf)
    near = EQUALLY_NEAR * lp.typical(resid)
    slots = xp.arange(p)

    def meet_row(walk: Walk) -> Walk:
        nearness = (near / (abs(walk.resid) + near)) ** 2
        closeness = xp.where(walk.outside > dependent, walk.outside, 0) * nearness
        row = argmax(closeness)
        move = apply(walk.free, lp.row(row))
        square, active = total(move * move), walk.active & (pick(closeness, row) > 0)
        # After a narrow angle, the running lengths can make a dependent row look independent.
        met = active & (square > pick(dependent, row))
        size = xp.where(met, xp.sqrt(square), xp.inf)
        move, count = move / size, walk.met + met
        shift = lp.fitted(move)
        return Walk(
            xp.where((slots == walk.met) & met, row, walk.basis),
            walk.free - move[:, :, None] * move[:, None, :],
            added(walk.outside - shift * shift, row, -xp.inf),
            walk.resid - pick(walk.resid, row) / size * shift,
            count,
            active & (count < p),
        )

    free, none = xp.broadcast_to(xp.eye(p), (count, p, p)), xp.zeros((count, 1), int)
    start = Walk(xp.zeros((count, p), int), free, squares, resid, none, none == 0)
    walk = while_loop(xp, lambda walk: walk.active.any(), meet_row, start)
    return walk.basis, walk.met == p
