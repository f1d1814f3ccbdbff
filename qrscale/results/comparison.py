"""Several models side by side, as a paper shows them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from qrscale.inputs.arrays import read_tau
from qrscale.inputs.messages import listing
from qrscale.inputs.options import require_choice
from qrscale.results import tables
from qrscale.results.entries import FIGURES, PROVEN, Entry, called, entries_of
from qrscale.results.terms import INTERCEPT, Term, matching, no_such_term, read_labels

BENEATH = ("se", "interval", None)
STARS = (0.1, 0.05, 0.01)  # the custom in economics
ESTIMATE_DIGITS = 3  # significant ones, of the largest number of a term
ERROR_DIGITS = 2  # and of its smallest standard error
MOST_DECIMALS = 7  # more zeros than these are hard to count, so an exponent takes over
NEGLIGIBLE = 1e-6  # an error that is this share of its estimate is only rounding

type Shown = dict[str, int]  # the places of a model's terms, by their labels


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `table` returns. It prints whole, and shows as HTML in a notebook."""

    _table: tables.Table

    def to_text(self) -> str:
        """In blocks that fit the terminal."""
        return self._table.whole_text()

    def to_latex(self) -> str:
        """A `tabular` above its notes. It needs the booktabs package."""
        return self._table.latex()

    def to_html(self) -> str:
        """A `table` with its style and notes."""
        return self._table.html()

    def to_markdown(self) -> str:
        """A pipe table above its notes."""
        return self._table.markdown()

    __repr__ = to_text
    _repr_html_ = to_html


def table(
    models: Any,
    *,
    tau: Any = None,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] = (),
    labels: Mapping[str, str] | None = None,
    beneath: str | None = "se",
    stars: bool | Sequence[float] = False,
    decimals: int | None = None,
    notes: str | Sequence[str] = (),
    **summary_options: Any,
) -> Comparison:
    """Fits, summaries, bootstraps or effects side by side: one, a list, or a dict by their names.

    `keep` and `drop` name terms or variables. Fits get their errors from `summary`, with the
    other options. docs/papers.md has the details.
    """
    require_choice("beneath", beneath, BENEATH)
    if decimals is not None and (
        isinstance(decimals, bool) or not isinstance(decimals, Integral) or decimals < 0
    ):
        raise ValueError(f"decimals must be None or a whole number, at least 0; got {decimals!r}")
    thresholds, notes = _read_stars(stars), _texts(notes, "notes")
    with_errors = bool(beneath or thresholds or summary_options)
    entries = _at_quantiles(entries_of(models, with_errors, summary_options), tau)
    terms = [term for entry in entries for term in entry.terms]
    others = {name for entry in entries for name in (entry.response, *entry.absorbed) if name}
    labels = read_labels({} if labels is None else labels, terms, others)
    order, shown = _chosen(entries, keep, drop, labels)

    body = [
        row
        for label in order
        for row in _rows(label, entries, shown, decimals, beneath, thresholds)
    ]
    header = ["", *chain.from_iterable(tables.tau_labels(entry.tau) for entry in entries)]
    groups = ["", *(entry.name for entry in entries for _ in entry.tau)]
    key = "; ".join(f"{'*' * n} p < {limit:g}" for n, limit in enumerate(thresholds, start=1))
    notes = [
        *_notes(entries, shown, labels, beneath, bool(thresholds)),
        *[f"{key}."] * bool(key),
        *notes,
    ]
    footer = _footer(entries, shown, labels)
    return Comparison(tables.Table([], header, body, footer, notes, groups * any(groups)))


def _read_stars(stars: Any) -> list[float]:
    if isinstance(stars, bool):
        return list(STARS * stars)
    limits = np.atleast_1d(stars)
    if limits.ndim > 1 or limits.dtype.kind != "f" or not ((limits > 0) & (limits < 1)).all():
        raise ValueError(f"stars must be True, False or p-values such as {STARS}; got {stars!r}")
    return np.unique(limits)[::-1].tolist()


def _texts(given: Any, argument: str) -> list[str]:
    texts = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{argument} must be text or a list of texts; got {given!r}")
    return texts


def _at_quantiles(entries: list[Entry], tau: Any) -> list[Entry]:
    if tau is None:
        return entries
    wanted, narrowed = read_tau(tau).reshape(-1), []
    for entry in entries:
        same = np.isclose(wanted[:, None], entry.tau, rtol=1e-9, atol=0)  # as 0.3 and 3 * 0.1 are
        if len(absent := wanted[~same.any(axis=1)]):
            raise ValueError(
                f"tau: {called(entry.name)} was not fitted at {listing(absent.tolist())}"
            )
        narrowed.append(entry.at(same.argmax(axis=1)))
    return narrowed


def _chosen(
    entries: list[Entry], keep: Any, drop: Any, labels: dict[str, str]
) -> tuple[list[str], list[Shown]]:
    """The rows' labels in order, and each model's terms among them."""

    def named(name: str, argument: str) -> list[tuple[int, int]]:
        found = [(i, j) for i, entry in enumerate(entries) for j in matching(entry.terms, name)]
        if not found:
            raise no_such_term(argument, name, (term for entry in entries for term in entry.terms))
        return found

    places = [(i, j) for i, entry in enumerate(entries) for j in range(len(entry.terms))]
    if keep is None:
        places.sort(key=lambda at: entries[at[0]].terms[at[1]].name == INTERCEPT)
    else:
        places = [at for name in _texts(keep, "keep") for at in named(name, "keep")]
        places = list(dict.fromkeys(places[::-1]))[::-1]  # an interaction follows its last variable
    dropped = {at for name in _texts(drop, "drop") for at in named(name, "drop")}
    if not (places := [at for at in places if at not in dropped]) and (dropped or keep is not None):
        raise ValueError("keep or drop leaves no term to show")
    order, shown = list[str](), [dict[str, int]() for _ in entries]
    spelt: dict[tuple[str, ...], str] = {}  # as an interaction first was, whatever its order
    for i, j in places:
        terms = entries[i].terms
        label = terms[j].label(labels)
        order.append(label := spelt.setdefault(tuple(sorted(label.split(" × "))), label))
        if (first := shown[i].setdefault(label, j)) != j:
            both = f"{terms[first].name!r} and {terms[j].name!r}"
            raise ValueError(f"labels must tell {both} apart; both would be {label!r}")
    return list(dict.fromkeys(order)), shown


def _format(alike: list[tuple[Entry, int]]) -> str:
    """One for all the numbers of a term that are in the same units."""
    coef, se = np.hstack([[entry.coef[:, j], entry.se[:, j]] for entry, j in alike])
    sizes = abs(np.append(coef, se))
    if not (largest := sizes.max(initial=0, where=np.isfinite(sizes))):
        return "z.0f"
    finest = se.min(initial=largest, where=se > NEGLIGIBLE * largest)
    digits = [ESTIMATE_DIGITS, ERROR_DIGITS] - np.floor(np.log10([largest, finest])) - 1
    if digits.max() > MOST_DECIMALS or largest >= tables.PLAIN_BELOW:
        return f"z.{ESTIMATE_DIGITS - 1}e"
    return f"z.{digits.max(initial=0):.0f}f"


def _rows(
    label: str,
    entries: list[Entry],
    shown: list[Shown],
    decimals: int | None,
    beneath: str | None,
    thresholds: list[float],
) -> tables.Rows:
    """A term's estimates, and what stands beneath them if anything does."""
    places = [(entry, own.get(label)) for entry, own in zip(entries, shown, strict=True)]
    held, cells = [(entry, j) for entry, j in places if j is not None], [(label, "")]
    for entry, j in places:
        if j is None:
            cells += [("", "")] * len(entry.tau)
            continue
        alike = [(other, at) for other, at in held if other.response == entry.response]
        form = _format(alike) if decimals is None else f"z.{decimals}f"
        cells += entry.cells(j, form, beneath, thresholds)
    return [list(row) for row in zip(*cells, strict=True) if any(row)]


def _footer(entries: list[Entry], shown: list[Shown], labels: dict[str, str]) -> tables.Rows:
    hidden = [
        [term for j, term in enumerate(entry.terms) if j not in own.values()]
        for entry, own in zip(entries, shown, strict=True)
    ]

    def effects(terms: list[Term]) -> list[str]:
        dummies = (term.parts for term in terms if term.is_dummy)
        return [":".join(part.stem for part in parts) for parts in dummies]

    def row(label: str, cells: Sequence[Any]) -> list[str]:
        """Marginal effects and the like have no figures of their fit, and are left blank."""
        pairs = zip(cells, entries, strict=True)
        spread = (
            np.broadcast_to(own if entry.figures else "", len(entry.tau)) for own, entry in pairs
        )
        return [label, *np.concatenate(list(spread)).tolist()]

    rows = []
    absorbed = (name for entry in entries for name in entry.absorbed)
    for name in dict.fromkeys([*absorbed, *effects(list(chain(*hidden)))]):
        has = [name in (*entry.absorbed, *effects(entry.terms)) for entry in entries]
        label = labels.get(name, " × ".join(labels.get(own, own) for own in name.split(":")))
        rows.append(row(f"{label} effects", ["Yes" if own else "No" for own in has]))
    others = [
        len({term.family for term in own if not term.is_dummy} - {INTERCEPT}) for own in hidden
    ]
    if any(others):
        rows.append(row("Other controls", list(map(str, others))))
    rows += [row(name, [entry.figures.get(name, "") for entry in entries]) for name in FIGURES]
    return [own for own in rows if ("No" in own if own[0] == PROVEN else any(own[1:]))]


def _notes(
    entries: list[Entry],
    shown: list[Shown],
    labels: dict[str, str],
    beneath: str | None,
    starred: bool,
) -> Iterator[str]:
    """What holds for all the models, and then what sets each apart."""
    told = {
        entry.name: entry.remarks(own.values(), labels, beneath, starred)
        for entry, own in zip(entries, shown, strict=True)
    }
    shared = [note for note in told[entries[0].name] if all(note in own for own in told.values())]
    key = ["standard errors in parentheses"] * any(e.beneath(beneath) == "se" for e in entries)
    paragraphs = {(*key, *shared): ["Notes"]}
    for name, own in told.items():
        paragraphs.setdefault(tuple(note for note in own if note not in shared), []).append(name)
    yield from (f"{', '.join(lead)}: {'; '.join(own)}." for own, lead in paragraphs.items() if own)
