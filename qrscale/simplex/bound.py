"""A proven bound on how far any point is from the optimum, for stopping early."""

from qrscale.backend.primitives import TINY, Array, gram_solver
from qrscale.problem.batch import Batch, largest, total

WIDTH_TRIALS = 3


def proven_gap(batch: Batch, resid: Array, shares: Array) -> tuple[Array, Array]:
    """Loss minus the objective of a feasible dual, if one is found, and whether that is allowed.

    The allowed gap is a share of each row's loss. The duals of rows near the plane are drawn in
    from their bounds, at a cost of about half of it, and that room is used to reach X'd = 0. The
    farthest row's stays at its bound.
    """
    xp, losses = batch.xp, batch.losses(resid)
    allowed = total(shares * losses)
    widest = largest(abs(resid) * (batch.w > 0)) / 2 + TINY

    def softened(width: Array) -> tuple[Array, Array]:
        side = xp.clip(resid / width, -1, 1) / 2
        return batch.w * (batch.tau - 0.5 + side), batch.w * (0.5 - abs(side))

    width = xp.minimum(batch.typical(resid), widest)
    for _ in range(WIDTH_TRIALS):  # the cost grows as the square of the width
        cost = total(losses - softened(width)[0] * resid)
        width = xp.clip(width * xp.sqrt(allowed / (2 * cost + TINY)), TINY, widest)
    dual, room = softened(width)
    used = batch.fitted(gram_solver(batch.gram(room))(batch.column_sums(dual)))
    dual = dual - room * used
    within = largest(abs(used) * (room > 0)) <= 1
    balanced = largest(abs(batch.column_sums(dual))) <= 1e-13 * total(abs(dual))
    gap = xp.where(within & balanced, total(losses - dual * resid), xp.inf)
    return gap, gap <= allowed
