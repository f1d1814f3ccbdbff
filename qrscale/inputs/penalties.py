"""The penalty that a call asks for: given, or to be chosen from the data."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array
from qrscale.inputs.arrays import constant_columns
from qrscale.inputs.constraints import Row
from qrscale.inputs.frames import index_of
from qrscale.inputs.messages import listing
from qrscale.inputs.options import require_choice
from qrscale.inputs.sample import Sample
from qrscale.inputs.values import to_float

RULES = ("auto", "cv", "bic")
FOLDS = 5

type Split = tuple[np.ndarray, np.ndarray]  # the rows to fit, and those to score


class Curve(NamedTuple):
    """A term s(x) of a formula."""

    columns: np.ndarray
    knots: np.ndarray  # those of them that are penalised
    penalty: float | None  # None is to be chosen
    shape: list[Row]


class Penalty(NamedTuple):
    given: np.ndarray | None = None  # (p,)
    rule: str | None = None  # that chooses one for the columns outside the curves
    scad: bool = False
    folds: Any = FOLDS  # their number, "forward", a group's code for each row, or the splits
    curves: Sequence[Curve] = ()

    @property
    def depends_on_data(self) -> bool:
        return bool(self.rule or self.scad or self.curves)

    def of_rows(self, rows: slice) -> Penalty:
        return self._replace(folds=self.folds[rows]) if isinstance(self.folds, np.ndarray) else self

    def splits(self, live: np.ndarray) -> list[Split]:
        """Of the rows that have weight. They are dealt out at random, but alike in every call."""
        if isinstance(folds := self.folds, list):
            return folds
        if isinstance(folds, str):
            blocks = np.array_split(live, min(FOLDS + 1, len(live)))
            return [(np.concatenate(blocks[:at]), blocks[at]) for at in range(1, len(blocks))]
        grouped = isinstance(folds, np.ndarray)
        distinct, unit = np.unique(folds[live] if grouped else live, return_inverse=True)
        count = min(FOLDS if grouped else folds, len(distinct))
        fold = np.random.default_rng(0).permutation(len(distinct))[unit] % count
        return [(live[fold != at], live[fold == at]) for at in range(count if count > 1 else 0)]


def read_request(
    penalty: Any, penalty_type: str, folds: Any, sample: Sample, curves: Sequence[Curve]
) -> Penalty:
    """`folds` that were labels have been made codes."""
    rule = penalty if isinstance(penalty, str) else None
    given = None if rule else read_penalty(penalty, sample)
    if given is not None and not np.ndim(penalty):
        for curve in curves:
            given[curve.columns] = 0
    return Penalty(given, rule, penalty_type == "scad", FOLDS if folds is None else folds, curves)


def check_choices(penalty: Any, penalty_type: str, folds: Any) -> None:
    require_choice("penalty_type", penalty_type, ("lasso", "scad"))
    if isinstance(penalty, str):
        require_choice("penalty, if it is not numbers,", penalty, RULES)
    if penalty is None and penalty_type != "lasso":
        raise ValueError(f"penalty_type={penalty_type!r} needs a penalty")
    if folds is not None and not (isinstance(penalty, str) and penalty == "cv"):
        raise ValueError("folds cannot be used without penalty='cv'")
    if isinstance(folds, Real) and not (isinstance(folds, Integral) and int(folds) >= 2):
        raise ValueError(f"folds must be at least 2, 'forward' or labels; got {folds!r}")


def read_strengths(value: Any, name: str) -> np.ndarray:
    strengths = to_float(value, name).copy()
    if (bad := strengths[~(np.isfinite(strengths) & (strengths >= 0))]).size:
        raise ValueError(f"{name} must be finite and not negative; got {listing(bad.tolist())}")
    return strengths


def read_penalty(penalty: Any, sample: Sample) -> np.ndarray | None:
    """One penalty per column, or None if nothing is penalised."""
    if penalty is None:
        return None
    if isinstance(penalty, str):
        raise ValueError(
            f"penalty must be numbers here; fit and rq can choose one; got {penalty!r}"
        )
    labels, X = index_of(penalty), sample.X
    if labels is not None and list(labels) != list(range(len(labels))):
        if sorted(map(str, labels)) != sorted(sample.names):
            raise ValueError(
                f"penalty's labels must be the columns' names: {listing(sample.names)}"
            )
        penalty = penalty.rename(str)[list(sample.names)]
    strengths = read_strengths(penalty, "penalty")
    if strengths.shape not in ((), X.shape[-1:]):
        raise ValueError(
            f"penalty must be a number, or {X.shape[-1]} numbers, one for each column; "
            f"got shape {strengths.shape}"
        )
    if not strengths.ndim:
        strengths = strengths * ~constant_columns(X)
    return strengths if strengths.any() else None


def read_penalties(penalties: Any, X: Array) -> tuple[np.ndarray, np.ndarray]:
    """A path of penalties as given, and as (m, p)."""
    path = read_strengths(penalties, "penalties")
    if not path.ndim or not path.size or path.shape[1:] not in ((), X.shape[-1:]):
        raise ValueError(f"penalties must have shape (m,) or (m, {X.shape[-1]}); got {path.shape}")
    return path, path if path.ndim == 2 else np.outer(path, ~constant_columns(X))
