"""The contrasts that a hypothesis means, however the columns are spelt."""

from dataclasses import replace

import numpy as np
lazy from scipy.linalg import qr

from qrscale.backend.primitives import powers_of_two
from qrscale.inference.estimate import Estimate
from qrscale.inference.rows import Rows, probe
from qrscale.inputs.arrays import constant_columns
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.sizes import lengths
from qrscale.inputs.sparsity import as_dense

NEGLIGIBLE = 1e-8  # of a column's size: what rounding leaves when other columns make it up


def slopes_of(rows: Rows) -> tuple[np.ndarray, list[str]]:
    """The (q, p) contrasts that a shift of the response leaves alone, and their names.

    With an intercept they are the other columns. Where the dummies of all levels add up to one,
    they are each level's difference from the first.
    """
    names, ones = rows.estimate.sample.names, constant_columns(rows.at_hand.X).astype(float)
    if not ones.any():
        if rows.constant_share < 1 - NEGLIGIBLE:
            return np.eye(rows.p), list(names)
        ones = rows.basis @ rows.influence.constant
        ones[abs(ones) < NEGLIGIBLE * lengths(rows.basis) * np.sqrt(rows.n)] = 0
    first = np.flatnonzero(ones)[0]
    contrasts, others = np.eye(rows.p), np.flatnonzero(np.arange(rows.p) != first)
    contrasts[:, first] -= ones / ones[first]
    labels = [names[j] + (f" against {names[first]}" if ones[j] else "") for j in others]
    return contrasts[others], labels


def respelt(
    estimate: Estimate, smaller: Sample | Stream
) -> tuple[Estimate, np.ndarray, np.ndarray]:
    """The same fit in columns that include the smaller design's.

    Also (p,) True for the other columns, and the contrasts of the fit's own that they stand for.
    """
    estimate = estimate.dense()
    sample, p = estimate.sample, estimate.coef.shape[1]
    X, extra = np.asarray(sample.X), np.ones(p, bool)
    for column in as_dense(smaller.X).T:
        alike = np.flatnonzero((probe(X) == probe(column)[:, None]).all(axis=0))
        extra[[j for j in alike if np.array_equal(X[:, j], column)]] = False
    if p - extra.sum() == len(smaller.names):
        return estimate, extra, np.eye(p)[extra]
    sizes, kept = lengths(X.T), len(smaller.names)
    recipes = recipes_for(Rows(estimate), smaller) * sizes[:, None]  # of columns of length 1
    extra[:] = True
    extra[qr(recipes.T, mode="r", pivoting=True)[1][:kept]] = False
    change = np.eye(p)
    change[:, ~extra] = recipes
    change, back = change / sizes[:, None], np.linalg.inv(change) * sizes
    sample = sample.redesigned(lambda X: np.asarray(X) @ change, sample.names)
    return replace(estimate, sample=sample, coef=estimate.coef @ back.T), extra, back[extra]


def recipes_for(rows: Rows, smaller: Sample | Stream) -> np.ndarray:
    """(p, p0) the combinations of the fit's columns that give the smaller design's, rescaled."""
    columns, Z = as_dense(smaller.X)[rows.used], rows.whole.X @ rows.basis
    columns = columns / powers_of_two(columns)
    recipes = np.linalg.solve(Z.T * rows.whole.weight @ Z, Z.T * rows.whole.weight @ columns)
    left, size = np.linalg.norm([columns - Z @ recipes, columns], axis=1)
    if (lacking := left > NEGLIGIBLE * size).any():
        name = smaller.names[lacking.argmax()]
        raise ValueError(f"smaller is not nested: the larger fit lacks its column {name!r}")
    return rows.basis @ recipes
