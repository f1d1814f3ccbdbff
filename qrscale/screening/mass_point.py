"""Proving a plane that lies well within a mass point, as 0 does for a response that is often 0.

A row on the plane may have any dual between its bounds, so no band has to be solved. Newton's
method finds duals that are linear in x and nearly balance, and the sampled rows take up the rest.
"""

from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import store, taken
from qrscale.backend.primitives import EPS, apply, column_squares
from qrscale.design.block import Block, Sums
from qrscale.design.programme import Programme, largest, total
from qrscale.screening.band import outer_rhs
from qrscale.screening.direct import Solution, unproven
from qrscale.screening.plan import Plan
from qrscale.screening.sides import Coordinates, roundings
from qrscale.screening.subsample import SampleOptimum, Subsample
from qrscale.simplex.finish import TIE_ROUNDINGS
from qrscale.simplex.pivot import DUAL_ROUNDINGS

MAX_STEPS = 6  # on the sample, and again on all rows: each leaves about a tenth of the imbalance
SETTLED = 0.01  # of a dual's range: after so short a step, the sample's error is the larger
MOST_LEVERAGE = 0.3  # a direction that rests on fewer sampled rows has no mass point
SPANNING = 1e-8  # least eigenvalue over the greatest, of rows that hold the plane in place
ROOM_USED = 0.9  # of what each row has left, so that the optimum is unique too


class Tilted(NamedTuple):
    """The duals of B members' sampled rows."""

    white: Programme  # whose y is the residual
    tied: np.ndarray  # (B, m)
    tilt: np.ndarray  # (B, rank)

    def shares(self) -> np.ndarray:
        return _shares_above(self.white.y, self.tied, self.white.fitted(self.tilt))

    def move(self, imbalance: np.ndarray) -> np.ndarray:
        """Newton's step (B, rank), or NaN."""
        return apply(_inverse_gram(self.white, self.white.w * (self.shares() % 1 > 0)), imbalance)


def prove_on_mass_point(
    rows: Any, subsample: Subsample, optimum: SampleOptimum, plan: Plan, backend: Backend
) -> Solution:
    """Exact where the subsample's optimum is that of all rows, and such duals show it."""
    coef, coordinates = optimum.coef, subsample.coordinates
    solution, (some, tilted) = unproven(coef[:, 0]), _balanced_in_sample(subsample, optimum)
    before = np.full(len(some), np.inf)
    for _ in range(MAX_STEPS):
        if not len(some):
            break
        members, tilt = subsample.members.take(some), tilted.tilt[:, None] @ subsample.whitener.T
        arrays = members.variant[:, 0], members.tau[..., None], coef[some], tilt, coordinates
        sums = rows.placed(backend, 4 * len(some)).run(
            backend, _pass, *arrays, closely=plan.closely
        )
        loss, duals, score = backend.to_host(sums)
        rhs, terms = outer_rhs(members, score, duals, coordinates, plan.closely)
        imbalance, shares = -rhs[:, 0], tilted.shares()
        room = subsample.rows.w[some, 0] * np.minimum(shares, 1 - shares)
        done = _takes_up(tilted.white, room, imbalance, DUAL_ROUNDINGS * EPS * terms[:, 0])
        store(solution[1:], some[done], (loss.ravel()[done], 0, True, True))
        size, move = np.linalg.norm(imbalance, axis=-1), tilted.move(imbalance)
        left = ~done & (size < before / 2) & np.isfinite(move[:, 0])
        some, before = some[left], size[left]
        tilted = taken(tilted._replace(tilt=tilted.tilt - move), left)
    return solution


def _balanced_in_sample(subsample: Subsample, optimum: SampleOptimum) -> tuple[np.ndarray, Tilted]:
    """The members whose sampled rows such duals balance, and those duals."""
    sampled, coef, rank = subsample.rows, optimum.coef, subsample.whitener.shape[1]
    resid = sampled.residuals(coef)
    # So closely that every pass finds them on the plane, however it rounds.
    tied = abs(resid) <= roundings(sampled, coef, subsample.coordinates.sizes)
    white = subsample.whitened()._replace(y=resid[:, 0])
    tilted = Tilted(white, tied[:, 0], np.zeros((len(coef), rank)))
    for _ in range(MAX_STEPS):
        move = tilted.move(white.imbalance(white.w * (white.tau - 1 + tilted.shares())))
        tilted, size = tilted._replace(tilt=tilted.tilt - move), np.linalg.norm(move, axis=-1)
        if not (size >= SETTLED).any():
            break
    (some,) = np.nonzero(optimum.exact & (size < SETTLED))
    return some, taken(tilted, some)


def _shares_above(resid: Array, tied: Array, tilted: Array) -> Array:
    """How far each row's dual lies from its lower bound towards its upper one."""
    return (tilted + 0.5).clip(0, 1) * tied + ((resid > 0) & ~tied)


def _inverse_gram(white: Programme, weights: np.ndarray) -> np.ndarray:
    """NaN unless many rows bear on every direction."""
    values, vectors = np.linalg.eigh(white.gram(np.nan_to_num(weights)))
    values[~(values[:, 0] > SPANNING * values[:, -1])] = np.nan
    root = vectors / np.sqrt(values[:, None])
    root[largest(weights * column_squares(root.mT @ white.columns))[:, 0] >= MOST_LEVERAGE] = np.nan
    return root @ root.mT


def _takes_up(
    white: Programme, room: np.ndarray, imbalance: np.ndarray, rounding: np.ndarray
) -> np.ndarray:
    """Whether these rows' duals can cancel an imbalance, known within `rounding`, in their room."""
    inverse = _inverse_gram(white, room)
    responses = inverse @ white.columns
    used = abs(apply(responses.mT, imbalance)) + rounding * abs(responses).sum(-2)
    return (used * (room > 0)).max(-1) < ROOM_USED


def _pass(rows: Any, *arrays: Any, closely: bool) -> Sums:
    return rows.sweep(_sums, *arrays, closely=closely)[0]


def _sums(
    block: Block,
    variant: Array,
    tau: Array,
    coef: Array,
    tilt: Array,
    coordinates: Coordinates,
    *,
    closely: bool,
) -> tuple[Sums, None]:
    """The loss, the sum of the absolute duals, and the whitened sum of x times the duals."""
    block = block.of(variant)
    resid = block.residuals(coef)
    tied = abs(resid) <= TIE_ROUNDINGS * roundings(block, coef, coordinates.sizes)
    duals = block.weighted(_shares_above(resid, tied, block.fitted(tilt)) + (tau - 1))
    resid *= ~tied
    resid *= duals
    return (total(resid), total(abs(duals)), *coordinates.sums(block, (duals,), closely)), None
