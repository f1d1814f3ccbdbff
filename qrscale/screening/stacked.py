"""Several planes as one sparse programme, whose rows and constraints each bear on one or two."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from qrscale.backend.primitives import GOLDEN, weighted_gram
from qrscale.design.columns import Compressed
from qrscale.design.constraints import Hard
from qrscale.design.elimination import Gram
from qrscale.design.programme import Guess, Programme, total
from qrscale.design.sparse import Operator, Sparse, SparseProgramme
from qrscale.ipm import interior_point
from qrscale.screening.absorbed import SETTLED, TIGHT, balanced
from qrscale.screening.sides import LONG_SUM
from qrscale.simplex.finish import Frames, finish
from qrscale.simplex.sparse_crossover import nearest_sparse_vertex

LOOSE = 1e-6  # mu beside a typical loss: a plane is then off by a row or so
NEAREST_PER_COLUMN = 3


class Entries(NamedTuple):
    """Rows that have entries in the same columns."""

    columns: np.ndarray  # (c,) in order
    raw: np.ndarray  # (m, c)
    white: np.ndarray
    y: np.ndarray  # (m,)
    w: np.ndarray | None = None  # a constraint has none


class Stacked(NamedTuple):
    rows: list[Entries]  # of a median
    constraints: list[Entries]
    places: np.ndarray  # (k, p) the column of each plane's coefficients
    whitener: np.ndarray  # (p, p) of each plane; upper triangular, so that slopes can be shared
    start: np.ndarray  # (k, p)
    rhs: np.ndarray  # (columns,) whitened
    weight: float  # of all rows, held ones too
    mean_row: np.ndarray  # (columns,) whitened


class Blocks(Compressed):
    """Rows whose Gram matrix, once they are whitened, is a few dense products."""

    def __init__(self, matrix: csr_array, parts: list[Entries]) -> None:
        super().__init__(matrix, 1)
        self.parts = parts

    def gram(self, weights: np.ndarray) -> Gram:
        gram, ends = (
            np.zeros((self.width, self.width)),
            np.cumsum([len(own.y) for own in self.parts]),
        )
        for part, own in zip(self.parts, np.split(weights, ends[:-1]), strict=True):
            gram[np.ix_(part.columns, part.columns)] += weighted_gram(part.white, own)
        return Gram(gram[0, :1], gram[:1, 1:], gram[1:, 1:])


def approximate(stacked: Stacked) -> np.ndarray | None:
    """The planes (k, p), closely enough to tell which rows they cross; None if they run off."""
    frames = _frames(stacked)
    assert frames.hard
    soft = frames.hard.softened(frames.white)
    step, dual = interior_point(soft, None, LOOSE)
    resid = soft.y - soft.fitted(step)
    if not total(soft.losses(resid) - dual * resid) <= SETTLED * total(
        frames.white.w * abs(soft.y)
    ):
        return None
    return stacked.start + step[0][stacked.places] @ stacked.whitener.T


def solve_stacked(stacked: Stacked) -> tuple[np.ndarray, bool, bool]:
    """The planes (k, p), whether they are proven, and whether they are unique."""
    frames = _frames(stacked)
    white, hard = frames.white, frames.hard
    assert hard
    step, dual = hard.guess(interior_point(hard.softened(white), None, TIGHT), white.tau)
    proof = finish(frames, Guess(step, balanced(white, dual, hard)), None, _nearest_vertex)
    return proof.coef[0][stacked.places], proof.exact.item(), proof.unique.item()


def _nearest_vertex(
    lp: Programme, resid: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From the nearest rows alone, if they hold one: eliminating fills in the others."""
    near = np.sort(np.argsort(abs(resid[0]))[: NEAREST_PER_COLUMN * lp.columns.shape[1]])
    some = SparseProgramme(lp.columns.take(near), lp.y[:, near], lp.w[:, near], lp.tau)
    basis, found = nearest_sparse_vertex(some, resid[:, near], lengths[:, near])
    return (near[basis], found) if found.item() else nearest_sparse_vertex(lp, resid, lengths)


def _frames(stacked: Stacked) -> Frames:
    parts, places, width = stacked.rows + stacked.constraints, stacked.places, len(stacked.rhs)
    y = np.concatenate([part.y for part in parts])
    w = np.concatenate([part.w for part in parts if part.w is not None])
    count = len(y) - len(w)
    w = np.append(w, np.full(count, w.min()))
    indices = np.concatenate([np.tile(part.columns, len(part.y)) for part in parts])
    lengths = np.concatenate([np.full(len(part.y), len(part.columns)) for part in parts])

    def columns(values: list[np.ndarray]) -> Sparse:
        entries = np.concatenate([own.ravel() for own in values])
        matrix = csr_array(
            (entries, indices.copy(), np.append(0, lengths.cumsum())), (len(y), width)
        )
        matrix.eliminate_zeros()
        return Sparse(Blocks(matrix, parts), np.zeros((len(y), 0)))

    def joined(planes: np.ndarray) -> np.ndarray:
        coef = np.empty(width)
        coef[places] = planes
        return coef

    half = np.full((1, 1), 0.5)
    raw = SparseProgramme(columns([part.raw for part in parts]), y[None], w[None], half)
    resid = raw.y - raw.fitted(joined(stacked.start)[None])
    white = SparseProgramme(
        columns([part.white for part in parts]), resid, raw.w, half, stacked.rhs[None]
    )
    whitener = Operator(lambda coef: joined(coef[places] @ stacked.whitener.T), (1, width, width))
    criterion = 1 + np.arange(width) * GOLDEN % 1
    terms = np.full((1, 1), LONG_SUM * stacked.weight / len(places))
    hard = Hard.last(count, white)
    return Frames(raw, white, whitener, stacked.mean_row[None], terms, criterion[None, None], hard)
