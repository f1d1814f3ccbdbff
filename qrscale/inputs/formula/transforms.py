"""The transforms that learn constants from all rows, and then act on each row alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from formulaic.materializers.types import FactorValues
from formulaic.transforms import basis_spline, cubic_spline

from qrscale.inputs.formula.arithmetic import real
from qrscale.inputs.formula.curves import curve, learn_curve
from qrscale.inputs.sizes import lengths, units_of

# One pass over a transform's argument: a function's results on each chunk, joined.
type Scan = Callable[[Callable[[np.ndarray], np.ndarray]], np.ndarray]
type State = dict[str, Any]

WITHIN_BOUNDS = ("clip", "na", "zero")  # the extrapolations whose knots ignore rows beyond them
STRIDE = 256  # between marks: they, and the values near a quantile, are each a small share
SPENT = 1e-18  # of the variance: a polynomial that grows by less is rounding error


class Transform(NamedTuple):
    learn: Callable[..., State]  # from a scan and the other arguments
    apply: Callable[..., Any]  # to values and that state

    def __call__(self, values: Any, *args: Any, **options: Any) -> Any:
        x = real(values)
        return self.apply(x, **self.learn(lambda work: work(x), *args, **options))


def _total(scan: Scan, term: Callable[[np.ndarray], np.ndarray]) -> Any:
    return scan(lambda x: term(x).sum(axis=0, keepdims=True)).sum(axis=0)


def _count(scan: Scan) -> int:
    return int(scan(lambda x: np.array([len(x)])).sum())


def _length(scan: Scan, center: Any) -> Any:
    return lengths(scan(lambda x: lengths((x - center).T)[None]).T)


def learn_scale(scan: Scan, center: Any = True, scale: Any = True, ddof: int = 1) -> State:
    count = _count(scan)
    if isinstance(center, bool):
        center = _total(scan, np.asarray) / count if center else 0.0
    center = real(center)
    if isinstance(scale, bool):
        scale = _length(scan, center) / np.sqrt(count - ddof) if scale else 1
    return {"center": center, "scale": real(scale)}


def learn_standardize(scan: Scan, center: Any = True, rescale: Any = True, ddof: int = 0) -> State:
    return learn_scale(scan, center, rescale, ddof)


def scaled(x: np.ndarray, center: Any, scale: Any) -> np.ndarray:
    return (x - center) / scale


def learn_poly(scan: Scan, degree: int = 1, raw: bool = False) -> State:
    """The three-term recurrence of the polynomials that are orthogonal on these rows."""
    if not isinstance(degree, int) or degree < 1:
        raise ValueError("the degree must be a whole number, at least 1")
    if raw:
        return {"degree": degree}
    alpha: list[float] = []
    norms: list[float] = []
    unit = units_of(scan(lambda x: np.array([x.min(), x.max()]))).item()  # so powers stay finite

    def moments(x: np.ndarray) -> np.ndarray:
        x = x / unit
        squares = _recurrence(x, alpha, norms)[-1] ** 2
        return np.array([[squares.sum(), (x * squares).sum()]])

    for k in range(degree + 1):
        norm, moment = scan(moments).sum(axis=0).tolist()
        norms.append(norm)
        if k and norm <= SPENT * norms[k - 1] * norms[1] / norms[0]:
            raise ValueError("the degree must be less than the number of different values")
        alpha.append(moment / norm)
    return {"degree": degree, "alpha": alpha[:-1], "norms": norms, "unit": unit}


def _recurrence(x: np.ndarray, alpha: list[float], norms: list[float]) -> list[np.ndarray]:
    columns = [np.ones(len(x))]
    for k, middle in enumerate(alpha):
        earlier = norms[k] / norms[k - 1] * columns[k - 1] if k else 0
        columns.append((x - middle) * columns[k] - earlier)
    return columns


def polynomials(
    x: np.ndarray, degree: int, alpha: Any = None, norms: Any = None, unit: float = 1
) -> Any:
    if alpha is None:
        return np.array([x**k for k in range(1, degree + 1)]).T
    columns = np.array(_recurrence(x / unit, alpha, norms)[1:]).T / np.sqrt(norms[1:])
    return FactorValues(columns, column_names=tuple(range(1, degree + 1)))


def _bounds(scan: Scan, df: Any, knots: Any, lower: Any, upper: Any) -> tuple[float, float]:
    if df is not None and knots is not None:
        raise ValueError("give df or knots, not both")
    ends = scan(lambda x: np.array([x.min(), x.max()]))
    lower, upper = ends.min() if lower is None else lower, ends.max() if upper is None else upper
    return real(lower).item(), real(upper).item()


def _quantiles(scan: Scan, count: int) -> np.ndarray:
    """So many evenly spaced quantiles, exactly, from the few values that lie near them."""
    sizes = scan(lambda x: np.array([len(x)]))
    ranks = np.linspace(0, 1, count + 2)[1:-1] * (sizes.sum() - 1)
    # The marks tell a value's rank to within one stride for each chunk.
    marks = np.append(np.sort(scan(lambda x: np.sort(x)[::STRIDE].copy())), np.inf)
    at = ranks.astype(int) // STRIDE
    brackets = list(zip(marks[at], marks.take(at + len(sizes) + 1, mode="clip"), strict=True))
    below = scan(lambda x: np.array([np.count_nonzero(x <= low) for low, _ in brackets]))
    near = np.sort(scan(lambda x: x[np.any([(a < x) & (x < b) for a, b in brackets], axis=0)]))
    ranks = ranks - below.reshape(-1, count).sum(axis=0)
    runs = (np.r_[low, near[(low < near) & (near < high)], high] for low, high in brackets)
    return np.array(
        [np.interp(r + 1, range(len(run)), run) for r, run in zip(ranks, runs, strict=True)]
    )


def learn_bs(
    scan: Scan,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    extrapolation: str = "extend",
) -> State:
    lower, upper = _bounds(scan, df, knots, lower_bound, upper_bound)
    count = 0 if df is None else df - degree - include_intercept
    if count < 0:
        raise ValueError(f"df must be at least {degree + include_intercept}")
    if count:

        def scan_within(work: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return scan(lambda x: work(x[(lower <= x) & (x <= upper)]))

        knots = _quantiles(scan_within if extrapolation in WITHIN_BOUNDS else scan, count)
    inner = np.sort(real(() if knots is None else knots)).tolist()
    if inner and not lower <= inner[0] <= inner[-1] <= upper:
        raise ValueError(f"the knots must lie between {lower:g} and {upper:g}")
    return {
        "knots": [lower, *inner, upper],
        "degree": degree,
        "include_intercept": include_intercept,
        "extrapolation": extrapolation,
    }


def b_splines(
    x: np.ndarray, knots: list[float], degree: int, include_intercept: bool, extrapolation: str
) -> Any:
    lower, *inner, upper = knots

    def basis(x: np.ndarray, inner: list[float]) -> dict[int, np.ndarray]:
        return dict(basis_spline(x, None, inner, degree, True, lower, upper, extrapolation))

    columns, beyond = basis(x, inner), (x < lower) | (x > upper)
    if extrapolation == "extend" and lower < upper and beyond.any():
        # Knots that tie with a bound leave an empty last piece, so extend the one before it.
        proper = basis(x[beyond], [knot for knot in inner if lower < knot < upper])
        for j, column in columns.items():
            column[beyond] = proper.get(j - inner.count(lower), 0)
    if not include_intercept:
        del columns[0]
    return FactorValues(columns, spans_intercept=include_intercept, drop_field=0)


def learn_cubic(
    cyclic: bool,
    scan: Scan,
    df: int | None = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
    extrapolation: str = "extend",
) -> State:
    lower, upper = _bounds(scan, df, knots, lower_bound, upper_bound)
    centred = isinstance(constraints, str) and constraints == "center"
    if knots is None:
        if df is None:
            raise ValueError("give df or knots")
        count = df - 2 + cyclic + (0 if constraints is None else len(np.atleast_2d(constraints)))
        if count < 1:
            raise ValueError(f"df must be at least {df - count + 1}")
        distinct = np.unique(scan(np.unique))
        distinct = distinct[(lower <= distinct) & (distinct <= upper)]
        knots = np.quantile(distinct, np.linspace(0, 1, count + 2)[1:-1])
    state: State = {"knots": [lower, *real(knots).tolist(), upper], "extrapolation": extrapolation}
    if centred:
        sums = _total(scan, lambda x: real(cubic_splines(cyclic, x, constraints=None, **state)))
        constraints = sums / _count(scan)
    return {**state, "constraints": constraints}


def cubic_splines(
    cyclic: bool, x: np.ndarray, knots: list[float], constraints: Any, extrapolation: str
) -> Any:
    lower, *inner, upper = knots
    columns = cubic_spline.cubic_spline(
        x, None, inner, lower, upper, constraints, cyclic, extrapolation, _state={}
    )
    # The free columns add up to 1, so beside an intercept one must go.
    spans = constraints is None and extrapolation != "zero"
    return FactorValues(columns, spans_intercept=spans, drop_field=len(columns))


NATURAL = Transform(partial(learn_cubic, False), partial(cubic_splines, False))
TRANSFORMS = {
    "scale": Transform(learn_scale, scaled),
    "center": Transform(lambda scan: learn_scale(scan, scale=False), scaled),
    "standardize": Transform(learn_standardize, scaled),
    "s": Transform(learn_curve, curve),
    "poly": Transform(learn_poly, polynomials),
    "bs": Transform(learn_bs, b_splines),
    "cr": NATURAL,
    "cs": NATURAL,
    "cc": Transform(partial(learn_cubic, True), partial(cubic_splines, True)),
}
