"""The checked data of one regression: in memory, or as a stream that is read anew in each pass."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.hosts import gathered
from qrscale.backend.tally import Combine, Tally, merged
from qrscale.inputs.sparsity import is_sparse, on_host
lazy from qrscale.inputs.factors import Factor

type Redesign = Callable[[Array], Array]  # from some rows of a design to those of another
type Factors = tuple[Factor, ...]  # an alias, since a dataclass evaluates its annotations


@dataclass(frozen=True)
class Sample:
    X: Array  # (n, p) float64, or CSR; the caller's own array where that needs no conversion
    y: np.ndarray  # (n,) finite
    weights: np.ndarray | None  # (n,) finite, at least 0 and not all 0
    names: tuple[str, ...]  # (p,)
    weight_type: str = "sampling"
    factors: Factors = ()  # whose effects are absorbed

    @property
    def n_rows(self) -> int:
        return self.y.shape[-1]

    @property
    def weighted(self) -> bool:
        return self.weights is not None

    @property
    def has_weight(self) -> bool:
        """A group of rows may have none."""
        return bool(self.n_rows and (self.weights is None or self.weights.any()))

    def take(self, rows: slice | np.ndarray) -> Sample:
        """These rows on the host, which a slice leaves uncopied."""
        weights = None if self.weights is None else self.weights[rows]
        factors = tuple(factor.take(rows) for factor in self.factors)
        return replace(
            self, X=on_host(self.X)[rows], y=self.y[rows], weights=weights, factors=factors
        )

    def redesigned(self, change: Redesign, names: tuple[str, ...]) -> Sample:
        return replace(self, X=change(self.X), names=names)

    def portable(self) -> Sample:
        # JAX would unpickle a float64 array as float32 wherever its 64-bit mode is off.
        return replace(self, X=on_host(self.X))


class Chunk(NamedTuple):
    X: Array  # (c, p)
    y: np.ndarray
    w: Array | None  # all positive


class Piece(NamedTuple):
    """Rows that one thread reads in order."""

    first: int  # the number of the first, among the rows of all processes
    length: int
    read: Callable[[], Iterable[Chunk]]


@dataclass(frozen=True)
class Stream:
    """Rows of positive weight that are never all in one place."""

    pieces: tuple[Piece, ...] | None  # this process's; a pickle has none
    n_rows: int  # of all processes
    mean_weight: float | None
    probe: Chunk  # some thousands of rows from all over, the same in every process
    names: tuple[str, ...]
    weight_type: str
    distributed: bool
    sharded: Chunk | None = None  # all rows, of any weight, where X is one JAX array on a mesh

    factors = ()

    @property
    def weighted(self) -> bool:
        return self.mean_weight is not None

    @property
    def _absent(self) -> Any:
        raise ValueError("this needs all rows in memory, but they are streamed; use stream=False")

    X = y = weights = _absent

    @property
    def _pieces(self) -> tuple[Piece, ...]:
        if self.pieces is None:
            raise ValueError("a streamed fit is pickled without its rows; fit again to do this")
        return self.pieces

    def redesigned(self, change: Redesign, names: tuple[str, ...]) -> Stream:
        def read(piece: Piece) -> Iterator[Chunk]:
            return (chunk._replace(X=change(chunk.X)) for chunk in piece.read())

        pieces = tuple(piece._replace(read=partial(read, piece)) for piece in self._pieces)
        probe = self.probe._replace(X=change(self.probe.X))
        return replace(self, pieces=pieces, probe=probe, names=names, sharded=None)

    def portable(self) -> Stream:
        return replace(self, pieces=None, sharded=None)

    def fold(
        self,
        work: Callable[[int, Chunk], Tally],
        backend: Backend,
        label: str,
        combine: Combine = np.add,
    ) -> Tally:
        """One pass: `work(first row, chunk)` on every process's chunks, merged."""

        def tallies(piece: Piece) -> Iterator[Tally]:
            first = piece.first
            for chunk in piece.read():
                if len(chunk.y):
                    yield work(first, chunk)
                first += len(chunk.y)
            if first != piece.first + piece.length:
                raise ValueError("the rows have changed since they were counted; fit again")

        def own() -> Tally:
            return backend.fold(lambda p: merged(tallies(p), combine), self._pieces, label, combine)

        return merged(gathered(own, self.distributed), combine)


def with_columns(sample: Sample | Stream, kept: np.ndarray) -> Sample | Stream:
    if kept.all():
        return sample
    names = tuple(name for name, keep in zip(sample.names, kept, strict=True) if keep)
    return sample.redesigned(
        lambda X: X[:, kept] if is_sparse(X) else np.asarray(X).compress(kept, axis=1), names
    )
