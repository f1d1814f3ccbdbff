"""The centre of a window that many variants share, and the reach of the rows around it."""

from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import joined
from qrscale.design.block import Block
from qrscale.design.leverage import Errors, Sketch
from qrscale.screening.attempt import fetched
from qrscale.screening.newton import Zone
from qrscale.screening.plan import Members
from qrscale.screening.refine import Refinement
from qrscale.screening.sides import Coordinates
from qrscale.screening.subsample import FEW, Plane, Subsample
from qrscale.screening.survey import Sample

MASS_BANDS = 3  # fewer tied rows are solved as quickly as they are screened
ALIKE = 10.0  # errors within this factor of what leverage tells need no reach of their own
CENTRED = 2.0  # times sqrt(n p) rows in doubt: the centre is then off by less than a draw moves


class Centre(NamedTuple):
    tau: np.ndarray  # (1, 1, 1)
    plane: Plane
    sample: Sample  # with the reach and the dither of this centre
    coordinates: Coordinates
    errors: Errors | None = None  # where leverage alone misjudges the reach

    def refined(self, refinement: Refinement) -> Centre:
        """Moved to its place within a dither if it lies on a mass point, and with its own reach."""
        coef, sampled, (n, p) = self.plane.coef, self.sample.rows, refinement.rows.shape
        member = Members(self.tau[0], np.zeros((1, 1), int))
        subsample = Subsample.of(self.sample, member, self.coordinates)
        tied, near = subsample.tied(coef), CENTRED * np.sqrt(n * p)
        mass = subsample.stands_for[tied].sum()
        if tied.sum() > p and mass > max(MASS_BANDS * refinement.plan.band, near):
            plane, errors, error = refinement.close_in(subsample, near)
        else:
            plane, errors, error = subsample.about(coef)
        if not np.isfinite(error):
            return self
        white = sampled.X @ self.coordinates.whitener
        ratios = (errors.nearness(sampled) * np.sqrt(np.vecdot(white, white)))[sampled.w > 0]
        least, most = np.quantile(ratios, [FEW, 1 - FEW])
        if not plane.dither.any() and most < ALIKE * least:
            return self
        errors = errors._replace(sketch=Sketch.of(self.coordinates.whitener, n))
        nearness = errors.nearness(sampled)
        sample = self.sample._replace(rows=plane.dithering(sampled._replace(nearness=nearness)))
        metric = (white.T * (sample.stands_for * nearness)[0]) @ white / n
        return Centre(self.tau, plane, sample, self.coordinates._replace(metric=metric), errors)

    def zone(self, rows: float) -> Zone:
        place = self.plane.coef, np.full((1, 1, 1), rows)
        zone = self.sample.zone(np.zeros(1, int), self.tau, *place, self.coordinates)
        # A reach of its own has followed the density already.
        return zone._replace(even=np.inf * zone.even) if self.errors else zone


def windows_around(rows: Any, backend: Backend, centres: list[Centre], sizes: Any) -> list[Block]:
    """About so many rows around each centre. Those with the design's own reach share a pass."""
    shared = [at for at, centre in enumerate(centres) if not centre.errors]
    found: dict[int, Block] = {}
    for some in filter(None, [shared, *([at] for at in range(len(centres)) if at not in shared)]):
        zone, first = joined([centres[at].zone(sizes[at]) for at in some]), centres[some[0]]
        dithered = first.plane.dithering(rows)
        windows = rows_within(dithered, backend, zone.coef, zone.width, first.errors)
        found.update(zip(some, windows, strict=True))
    return [found[at] for at in range(len(centres))]


def rows_within(
    rows: Any, backend: Backend, coef: np.ndarray, width: np.ndarray, errors: Errors | None = None
) -> list[Block]:
    """The rows of each zone in order, on the host, with X (m, p)."""
    nearness, marks, counts = rows.run(backend, _marked, errors, coef, width)
    rows = rows._replace(nearness=nearness) if errors else rows
    counts = np.maximum(backend.to_host(counts), 1).ravel()
    longest, found = int(counts.max()), {}
    capacity = backend.padded(longest, steps=1)
    together = max(backend.window_size // (capacity * rows.shape[1]), 1)
    for groups in backend.equal_shares(np.arange(len(counts)), together):
        block = fetched(rows, backend, marks, groups, 0 * groups, capacity, longest)
        for at, group in enumerate(groups.tolist()):
            order = block.number[at, 0, : counts[group]].argsort(kind="stable")
            vectors = (part[at, None].take(order, -1) for part in block[1:5])
            found[group] = Block._make([block.X[at, order], *vectors, block.dither])
    return list(found.values())


def _marked(rows: Any, errors: Errors | None, coef: Array, width: Array) -> tuple[Any, ...]:
    if errors is None:
        marks = rows.sweep(_within, coef, width)[1]
        return None, marks, rows.count(marks)
    rows, _, marks = rows.survey(errors, _within, coef, width)
    return rows.nearness, marks, rows.count(marks)


def _within(block: Block, coef: Array, width: Array) -> Any:
    return (), block.live(~(abs(block.distances(coef)) > width))
