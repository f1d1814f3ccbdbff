"""Linear constraints on the coefficients, from text or from SciPy's classes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrscale.inputs.relations import parse_relations
from qrscale.inputs.sparsity import as_dense, on_host
from qrscale.inputs.values import is_loaded_type, to_float

SIZE_ROWS = 1024  # enough to tell a column's order of magnitude
# Of the effects of all columns: with less slack a constraint is active, and a bound is met exactly.
AT_LIMIT, ROUNDED = 1e-12, 1e-15


class Constraints(NamedTuple):
    """lower <= matrix @ coef <= upper, at each quantile."""

    matrix: np.ndarray  # (q, p)
    lower: np.ndarray  # (q,) which may be infinite
    upper: np.ndarray
    labels: tuple[str, ...]
    sizes: np.ndarray  # (p,) of the design's columns; 0 if unknown

    def with_columns(self, kept: np.ndarray) -> Constraints:
        return self._replace(matrix=self.matrix[:, kept], sizes=self.sizes[kept])

    def active(self, coef: np.ndarray) -> np.ndarray:
        """(..., q) which of them hold with equality at planes (..., p)."""
        return np.logical_or(*self._at_limits(coef, AT_LIMIT))

    def snapped(self, coef: np.ndarray) -> np.ndarray:
        """With a coefficient that is at its own bound exactly there, and not a rounding off."""
        coef, single = coef.copy(), np.count_nonzero(self.matrix, axis=1) == 1
        sides = zip((self.lower, self.upper), self._at_limits(coef, ROUNDED), (1, -1), strict=True)
        for limits, reached, sign in sides:
            for i in np.flatnonzero(single & np.isfinite(limits)):
                j = abs(self.matrix[i]).argmax()
                own, entry = coef[..., j], self.matrix[i, j]
                beyond = sign * (entry * own - limits[i]) < 0
                own[(reached[..., i] | beyond) & ~np.isnan(own)] = limits[i] / entry + 0.0
        return coef

    def _at_limits(self, coef: np.ndarray, share: float) -> list[np.ndarray]:
        fitted, coef = ~np.isnan(coef).all(-1, keepdims=True), np.nan_to_num(coef)
        effects = abs(coef) @ self.sizes
        noise = abs(coef) + effects[..., None] / np.where(self.sizes > 0, self.sizes, np.inf)
        rounding = share * noise @ abs(self.matrix).T
        values = coef @ self.matrix.T
        return [fitted & (abs(values - limit) <= rounding) for limit in (self.lower, self.upper)]


class Row(NamedTuple):
    entries: np.ndarray  # (p,)
    lower: float
    upper: float
    label: str


def read_constraints(
    given: Any, names: tuple[str, ...], X: Any, implied: Sequence[Row] = ()
) -> Constraints | None:
    """Those `given` and those that a formula implies, for a design with rows such as X."""
    if not (rows := [*_rows(given, names), *implied]):
        return None
    entries, lower, upper, labels = zip(*rows, strict=True)
    sizes = _sizes(on_host(X if X.ndim == 2 else X[0]))
    return Constraints(np.array(entries, float), np.array(lower), np.array(upper), labels, sizes)


def _sizes(X: Any) -> np.ndarray:
    sizes = abs(as_dense(X[:: X.shape[0] // SIZE_ROWS + 1])).max(0)
    if (rare := sizes == 0).any():
        sizes[rare] = as_dense(abs(X[:, rare]).max(axis=0).reshape(1, -1))[0]
    return np.nan_to_num(sizes, posinf=0)


def _rows(given: Any, names: tuple[str, ...]) -> Iterator[Row]:
    if isinstance(given, list | tuple):
        for part in given:
            yield from _rows(part, names)
    elif isinstance(given, str):
        expected = "linear, with >=, <= or =, as in 'a >= 0, a + b = 1'"
        relations = parse_relations(given, names, "constraints", expected)
        for entries, value, sign, text in zip(*relations, strict=True):
            if not sign:
                raise ValueError(f"constraints must each be {expected}; got {text!r}")
            yield Row(
                entries, -np.inf if "<" in sign else value, np.inf if ">" in sign else value, text
            )
    elif is_loaded_type(given, "scipy.optimize", "Bounds"):
        yield from _limited(np.eye(len(names)), given, names)
    elif is_loaded_type(given, "scipy.optimize", "LinearConstraint"):
        yield from _limited(to_float(as_dense(given.A), "constraints"), given, names)
    elif given is not None:
        raise TypeError(
            "constraints must be text such as 'a >= 0, a + b = 1', SciPy's LinearConstraint or "
            f"Bounds, or a list of those; got {type(given).__name__}"
        )


def _limited(matrix: np.ndarray, given: Any, names: tuple[str, ...]) -> Iterator[Row]:
    limits = [to_float(part, "constraints").ravel() for part in (given.lb, given.ub)]
    columns = matrix.shape[1] if len(limits[0]) in (1, len(matrix)) else len(limits[0])
    if columns != len(names):
        raise ValueError(
            f"constraints must cover {len(names)} coefficients, any intercept included; "
            f"got {columns}"
        )
    lower, upper = (np.broadcast_to(part, len(matrix)).tolist() for part in limits)
    if not (np.isfinite(matrix).all() and max(lower) < np.inf and min(upper) > -np.inf):
        raise ValueError("constraints must have a finite matrix, and limits that can be reached")
    if np.isnan([lower, upper]).any():
        raise ValueError("constraints have a limit that is NaN; write inf or -inf for none")
    for entries, low, high in zip(matrix, lower, upper, strict=True):
        if (low, high) != (-np.inf, np.inf):
            yield Row(entries, low, high, _label(entries, low, high, names))


def _label(entries: np.ndarray, low: float, high: float, names: tuple[str, ...]) -> str:
    terms = (
        f"{'-' if entry < 0 else '+'} {f'{abs(entry):g} * ' * (abs(entry) != 1)}{name}"
        for entry, name in zip(entries.tolist(), names, strict=True)
        if entry
    )
    text = " ".join(terms).removeprefix("+ ") or "0"
    if low == high or high == np.inf:
        return f"{text} {'=' if low == high else '>='} {low:g}"
    return f"{low:g} <= " * (low > -np.inf) + f"{text} <= {high:g}"
