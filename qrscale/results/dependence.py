"""Which new rows a fit with collinear columns can predict."""

import warnings
from typing import NamedTuple

import numpy as np

from qrscale.backend import Backend
from qrscale.design.whitening import whiten
from qrscale.inputs.sample import Chunk, Sample, Stream, with_columns
from qrscale.inputs.sparsity import as_dense, is_sparse, on_host
lazy from qrscale.models.layouts import Layout

DEPARTURE = 1e-6  # from a dependence among columns, beside their sizes: more than rounding
SPARE_ROWS = 1024  # of a sketch, beyond two for each column
COPIES = 3  # of each row in a sketch, so that rare rows cannot hide each other


class Dependence(NamedTuple):
    """How the dropped columns followed from the kept ones in every fitted row."""

    relations: np.ndarray  # (p, dropped): times these, a row over `sizes` gave 0
    slack: np.ndarray  # (dropped,) or at most this
    sizes: np.ndarray  # (p,) and 0 for a column of zeros

    def breaks(self, X: np.ndarray) -> np.ndarray:
        """The rows whose prediction depends on a coefficient that the data left open."""
        zero = self.sizes == 0
        scaled = X * (1 / np.where(zero, np.inf, self.sizes))
        allowed = DEPARTURE * as_dense(abs(scaled).max(axis=1).reshape(-1, 1)) + self.slack
        departs = abs(scaled @ self.relations) > allowed
        return departs.any(axis=1) | (abs(X) @ zero > 0)


def dependence_of(
    sample: Sample | Stream, kept: np.ndarray, penalty: np.ndarray | None = None
) -> Dependence | None:
    """Among the columns of the sample's factors, and then of X."""
    if kept.all():
        return None
    if isinstance(sample, Sample) and (sample.factors or is_sparse(sample.X)):
        return _among_sparse(sample, penalty)
    if isinstance(sample, Stream):
        (rows,) = sample.fold(lambda at, chunk: (_sketch(chunk, at),), Backend(progress=False), "")
    else:
        X, w = np.asarray(sample.X), sample.weights
        rows = _sketch(Chunk(X, sample.y, w), 0) if len(X) > _sketch_rows(X) else _live(X, w)
    sizes = abs(rows).max(axis=0)
    scaled = rows / np.where(sizes > 0, sizes, 1)
    relations = np.zeros((len(kept), np.count_nonzero(~kept)))
    relations[~kept] = np.eye(relations.shape[1])
    relations[kept] = -np.linalg.lstsq(scaled[:, kept], scaled[:, ~kept])[0]
    return Dependence(relations, np.linalg.norm(scaled @ relations, axis=0), sizes)


def independent(sample: Sample) -> np.ndarray:
    """(p,) the columns of X that a fit without constraints would keep."""
    live = None if sample.weights is None else sample.weights > 0
    with Backend().scope():
        if not (sample.factors or (is_sparse(sample.X) and sample.X.nnz)):
            return whiten(_live(as_dense(sample.X), sample.weights)).kept
        layout = Layout.of(on_host(sample.X), sample.factors).rows(live)
        return layout.restored(layout.without_last_collinear().kept)[-len(sample.names) :]


def _among_sparse(sample: Sample, penalty: np.ndarray | None) -> Dependence:
    """A few random relations stand for them all. A penalised column takes part in none."""
    spared = (
        np.ones(len(sample.names), bool) if penalty is None else np.atleast_2d(penalty == 0).all(0)
    )
    layout = Layout.of(with_columns(sample, spared).X, sample.factors)
    layout = layout.rows(None if sample.weights is None else sample.weights > 0)
    sizes = layout.sizes
    with Backend().scope():
        free = layout.absorbed().random_free if layout.sparse.nnz else np.zeros((1, len(sizes)))
    width = layout.sparse.shape[1]
    left = layout.sparse @ free[:, :width].T + layout.dense @ free[:, width:].T
    own = np.append(np.ones(len(sizes) - spared.sum(), bool), spared)
    relations, every = np.zeros((len(own), len(free))), np.ones(len(own))
    relations[own], every[own] = (layout.restored(free) * sizes).T, sizes
    return Dependence(relations, 2 * abs(left).max(axis=0), every)


def _live(X: np.ndarray, w: np.ndarray | None) -> np.ndarray:
    return X if w is None else X[w > 0]


def _sketch_rows(X: np.ndarray) -> int:
    return 2 * X.shape[1] + SPARE_ROWS


def _sketch(rows: Chunk, seed: int) -> np.ndarray:
    """Random sums of the rows. They keep every dependence, at far less cost than a QR."""
    X, w = np.asarray(rows.X), None if rows.w is None else np.asarray(rows.w)
    random, size = np.random.default_rng(seed), _sketch_rows(X)
    sums = np.zeros((size, X.shape[1]))
    for at in range(0, len(X), size):
        block = _live(X[at : at + size], None if w is None else w[at : at + size])
        for _ in range(COPIES):
            places = random.permutation(size)[: len(block)]
            sums[places] += random.uniform(-1, 1, (len(block), 1)) * block
    return sums


def warn_of_undetermined(where: str = "the fitted rows", stacklevel: int = 3) -> None:
    message = f"NaN is predicted for values, or combinations of levels, never seen in {where}"
    warnings.warn(message, stacklevel=stacklevel)


def breaks(X: np.ndarray, dependence: Dependence | None) -> np.ndarray:
    return np.zeros(X.shape[0], bool) if dependence is None else dependence.breaks(X)


def determined(X: np.ndarray, broken: np.ndarray, unseen: str = "raise") -> np.ndarray:
    """A design or predictions, with NaN in the rows that the fit cannot predict."""
    if not broken.any():
        return X
    if unseen != "nan":
        warn_of_undetermined(stacklevel=4)
    return np.where(broken[:, None], np.nan, X)
