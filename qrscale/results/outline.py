"""What a saved model has in place of its sample: the few things that follow from the rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrscale.inputs.sample import Factors, Sample, Stream
from qrscale.inputs.sparsity import is_sparse
from qrscale.results.dependence import Dependence

SAVE_SUMMARY = "summary(), without options, gives only one that was passed to `save`"


def without_rows(remedy: str = "use the fit itself, or its pickle") -> ValueError:
    return ValueError(f"this needs the fitted rows, which a model file does not hold; {remedy}")


@dataclass(frozen=True)
class Outline:
    n_rows: int
    names: tuple[str, ...]
    weighted: bool
    weight_type: str
    sparse: bool
    factors: Factors = ()  # with their levels, but no rows
    notes: tuple[str, ...] = ()
    dependence: Dependence | None = None
    cells: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    blanks: tuple[np.ndarray, ...] = ()  # for each factor, the effects that no row tells of
    summary: dict[str, Any] | None = None
    members: dict[int, Outline] = field(default_factory=dict)  # of a batch: those that need one

    @classmethod
    def of(cls, sample: Sample | Stream, **found: Any) -> Outline:
        factors = tuple(
            factor._replace(codes=factor.codes[:0], slopes=factor.slopes[:, :0])
            for factor in sample.factors
        )
        described = sample.n_rows, sample.names, sample.weighted, sample.weight_type
        return cls(*described, has_sparse_design(sample), factors, **found)

    @property
    def _absent(self) -> Any:
        raise without_rows()

    X = y = weights = _absent

    def member(self, position: int, n_rows: int) -> Outline:
        return self.members.get(position) or replace(self, n_rows=n_rows, notes=(), members={})

    def portable(self) -> Outline:
        return self


def has_sparse_design(sample: Sample | Stream | Outline) -> bool:
    if isinstance(sample, Outline):
        return sample.sparse
    return isinstance(sample, Sample) and is_sparse(sample.X)
