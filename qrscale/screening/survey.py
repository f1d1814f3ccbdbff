"""The first pass: each row's reach, a sample in which the important rows are likelier, and sums."""

from typing import Any, NamedTuple

from qrscale.backend.primitives import Array, inverse_factor, namespace
from qrscale.design.block import Block, Sums
from qrscale.design.leverage import Sketch
from qrscale.design.programme import total
from qrscale.design.whitening import MAGNITUDE_LIMIT, whiten_gram
from qrscale.screening.direct import Task
from qrscale.screening.newton import Zone, width_holding
from qrscale.screening.plan import TAIL_ROWS_PER_COLUMN
from qrscale.screening.sides import Coordinates

UNSEEN_ROWS = 0.1  # a direction that the probe lacks counts as held by so many of its rows
TELLING_ROWS = 24  # of the sample, within a distance, that tell the density there
EVEN = 0.8  # of the rows in the nearer tail: the density is much the same over a zone of so many
MASS_DENSITY = 50  # times the usual: smooth data stay under 10, and mass points reach hundreds
PROBE_ROWS = 1024  # enough to show how far a step moves the plane
OVERFLOW = 1.2  # of the sample's capacity: so many marked rows show that the probe misjudged them
FILL = 0.92  # of the sample's capacity, that is aimed at


class Sample(NamedTuple):
    rows: Block  # with X (m, p), and every variant of y and w
    stands_for: Array  # (1, 1, m) so many rows

    def resolved(self, tau: Array, rank: int) -> Array:
        """The nearest quantiles that have enough of these rows beyond them to place a plane by."""
        tail = min(TAIL_ROWS_PER_COLUMN * rank / len(self.rows.X), 0.5)
        return tau.clip(tail, 1 - tail)

    def task(self, variant: Array, tau: Array, rhs: Array | None, whitener: Array) -> Task:
        """The members' problems, as the sample shows them."""
        X, y, w = self.rows.of(variant)[:3]
        rhs = None if rhs is None else rhs[:, 0]
        return Task(X[None], y[:, 0], (w * self.stands_for)[:, 0], tau, whitener[None], rhs=rhs)

    @property
    def probe(self) -> Block:
        """A few of the rows."""
        rows = self.rows
        step = -(-len(rows.X) // PROBE_ROWS)
        return rows._replace(X=rows.X[::step], nearness=rows.nearness[..., ::step])

    def loss_and_duals(self, variant: Array, tau: Array, coef: Array) -> tuple[Array, Array]:
        """(G, s, 1) about the loss on all rows, and the sum of their absolute duals."""
        rows = self.rows.of(variant)
        resid = rows.residuals(coef)
        duals = rows.w * self.stands_for * (tau - (resid < 0))
        return total(resid * duals), total(abs(duals))

    def zone(
        self, variant: Array, tau: Array, coef: Array, rows: Array, coordinates: Coordinates
    ) -> Zone:
        """Zones around these planes that hold about so many of all rows."""
        xp, n = namespace(coef), total(self.stands_for)
        distances = abs(self.rows.of(variant).distances(coef))
        telling = xp.clip(rows, TELLING_ROWS * n / distances.shape[-1], n)
        guess = self._usual_width(distances, telling)
        width = width_holding(
            lambda width: total((distances < width) * self.stands_for), telling, guess
        )
        width *= rows / telling
        width = xp.maximum(width, coordinates.least_width(coef))
        return Zone(coef, width, rows, EVEN * n * xp.minimum(tau, 1 - tau))

    def is_on_mass_point(self, variant: Array, zone: Zone) -> Array:
        """(G, s, 1) whether a zone's rows lie far closer together than the others."""
        distances = abs(self.rows.of(variant).distances(zone.coef))
        return MASS_DENSITY * zone.width < self._usual_width(distances, zone.rows)

    def _usual_width(self, distances: Array, rows: Array) -> Array:
        """That holds so many rows, if the distances have a density much like the normal."""
        xp, n = namespace(distances), total(self.stands_for)
        return 3 * (total(xp.sqrt(distances) * self.stands_for) / n) ** 2 * rows / n


class Survey(NamedTuple):
    sample: Sample
    coordinates: Coordinates
    trusted: Array  # whether the design is of full rank by a clear margin


def survey_rows(rows: Any, size: int, whitener: Array | None) -> tuple[Any, Survey]:
    """The design with its rows' reach, and what was found. A known `whitener` is kept."""
    rate, mean_weight = FILL * size / rows.shape[0], rows.mean_weight()
    rough = _rough_whitener(rows.probe(size)) if whitener is None else whitener
    xp, sketch = namespace(rough), Sketch.of(rough, rows.shape[0])
    rows, _, marks = rows.survey(sketch, _census, rate, mean_weight)
    drawn = rows.gather(marks, xp.arange(rows.variants), size)
    drawn = drawn._replace(X=drawn.X[0, 0])
    chance = _as_sampled(drawn).chance(rate, mean_weight)
    stands_for = (drawn.w > 0).any(0, keepdims=True) / chance
    shares = stands_for[0] / stands_for.sum()
    trusted = xp.asarray(True)
    if whitener is None:
        whiteners, clear = whiten_gram(((drawn.X.T * shares) @ drawn.X)[None])
        whitener, trusted = whiteners[0], clear[0] & (rows.count(marks) <= OVERFLOW * size).all()
    coordinates = Coordinates(
        whitener, (shares @ abs(drawn.X))[0], mean_weight, xp.eye(whitener.shape[1])
    )
    return rows, Survey(Sample(drawn, stands_for), coordinates, trusted)


def _as_sampled(block: Block) -> Block:
    """For a sample that all variants share."""
    if block.w is None or len(block.w) == 1:
        return block
    return block._replace(w=block.w.mean(0, keepdims=True))


def _census(block: Block, rate: Array, mean_weight: Array) -> tuple[Sums, Array]:
    block = _as_sampled(block)
    return (), block.live(block.drawn(rate, mean_weight))


def _rough_whitener(probe: Block) -> Array:
    """Rows outside the probe's span get so much leverage that they are all sampled."""
    xp, X = namespace(probe.X), probe.X * (probe.w[0].T > 0)
    gram = X.T @ X / len(X)
    usable = (gram.diagonal() > MAGNITUDE_LIMIT**-2) & (gram.diagonal() < MAGNITUDE_LIMIT**2)
    scale = xp.where(usable, gram.diagonal(), 1) ** -0.5
    correlation = xp.where(usable & usable[:, None], gram * scale * scale[:, None], 0)
    ridge = UNSEEN_ROWS / len(X) * xp.eye(len(gram))
    return scale[:, None] * inverse_factor((correlation + ridge)[None])[0]
