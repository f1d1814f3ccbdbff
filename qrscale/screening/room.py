"""Newton steps that keep to the constraints, by the primal-dual active set method."""

from typing import NamedTuple

from qrscale.backend.loops import while_loop
from qrscale.backend.primitives import Array, gram_solver, namespace
from qrscale.design.constraints import Inequalities

STIFFNESS = 1e8  # beside the Hessian: an active constraint then gives way by next to nothing
MOST_CHANGES = 12  # of the active set, which seldom takes over four, but can cycle
TOUCHING = 0.05  # of a zone's width: a nearer constraint may take up the score


class Room(NamedTuple):
    """normals @ step >= least, for whitened steps (B, rank). Without constraints, both are None."""

    normals: Array = None  # (q, rank)
    least: Array = None  # (B, q)

    @classmethod
    def left(
        cls, constraints: Inequalities | None, whitener: Array, coef: Array, width: Array
    ) -> Room:
        """For steps from planes (G, s, p), in units of their `width`."""
        if not constraints:
            return cls()
        (columns,), bound = constraints.scaled(whitener[None])
        least = (bound - coef @ columns) / width
        return cls(columns.T @ whitener, least.reshape(-1, bound.size))

    def along(self, score: Array) -> Array:
        """What the constraints that the plane touches leave of its score."""
        if self.normals is None:
            return score
        xp, rank = namespace(score), score.shape[-1]
        cone = self._replace(least=xp.where(self.least > -TOUCHING, 0, -xp.inf))
        return cone.step(xp.broadcast_to(xp.eye(rank), (len(score), rank, rank)), score)

    def step(self, hessian: Array, score: Array) -> Array:
        """To the least of a quadratic, within this room."""
        if self.normals is None:
            return gram_solver(hessian)(score)
        xp, (normals, least) = namespace(score), self
        stiffness = STIFFNESS * xp.linalg.trace(hessian)[:, None] / score.shape[-1]

        def revise(state: tuple[Array, ...]) -> tuple[Array, ...]:
            changes, _, active, _ = state
            springs = stiffness * active
            solve = gram_solver(hessian + normals.T * springs[:, None] @ normals)
            step = solve(score + (springs * xp.where(active, least, 0)) @ normals)
            pressed = step @ normals.T < least
            return changes + 1, step, pressed, (pressed != active).any()

        first = xp.asarray(0), 0 * score, least > -TOUCHING, xp.asarray(True)
        return while_loop(xp, lambda state: (state[0] < MOST_CHANGES) & state[3], revise, first)[1]
