"""The options that the commands share, and the checks of their files."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import click

lazy from qrscale.inputs.parquet import is_parquet

INPUT = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
SUFFIXES = {
    "--output": (".csv", ".json", ".parquet"),
    "--plot": (".png", ".svg", ".pdf"),
    "--save": (".json",),
}
READING = ("delimiter", "decimal", "encoding", "date_order")
SCORING = ("keep", "rearrange", "unseen")


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: reduce(lambda inner, add: add(inner), reversed(options), command)


def parse_delimiter(_context: click.Context, _option: Any, value: str | None) -> str | None:
    value = "\t" if value in ("tab", r"\t") else value
    if value is not None and len(value) != 1:
        raise click.BadParameter("give one character, or 'tab'")
    return value


scoring_options = together(
    click.option(
        "--keep",
        multiple=True,
        metavar="COLUMN",
        help="Copy a column, such as an id, beside the predictions; may be repeated.",
    ),
    click.option(
        "--rearrange", is_flag=True, default=None, help="Sort the quantiles so that none cross."
    ),
    click.option(
        "--unseen",
        type=click.Choice(["raise", "nan"]),
        help="With nan, a row with a level that the fit never saw is left empty. Default: raise.",
    ),
)
output_options = together(
    click.option(
        "--output", "-o", type=OUTPUT, help="Write the result to a .csv, .json or .parquet file."
    ),
    click.option("--progress/--no-progress", default=None, help="Default: only in a terminal."),
)
reading_options = together(
    click.option(
        "--delimiter", callback=parse_delimiter, help="Field separator. Default: detected."
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="Decimal mark. Default: detected."
    ),
    click.option("--encoding", help="Default: UTF-8, UTF-16 or Windows-1252, detected."),
    click.option(
        "--date-order",
        type=click.Choice(["dmy", "mdy", "ymd"]),
        help="Of day, month and year. Default: detected.",
    ),
)


def given(options: Mapping[str, Any], *groups: Collection[str]) -> list[dict[str, Any]]:
    """The options that were given: those of each group of names, and then the others."""
    rest = {name: value for name, value in options.items() if value not in (None, ())}
    return [*({name: rest.pop(name) for name in own if name in rest} for own in groups), rest]


def flags(names: Iterable[str]) -> str:
    return " and ".join(f"--{name.replace('_', '-')}" for name in names)


def check_reading(reading: Mapping[str, str], files: Sequence[Path]) -> None:
    if reading and all(map(is_parquet, files)):
        raise click.UsageError(f"{flags(reading)} cannot be used with Parquet")


def check_targets(targets: Mapping[str, Path | None], inputs: Sequence[Path]) -> None:
    """Refuse where results would go before the work rather than after it."""
    others = {f"the input {source}": source for source in inputs}
    if targets["--output"] is None:
        _refuse_redirection(inputs)
    for option, path in targets.items():
        if path is None:
            continue
        if path.suffix.lower() not in SUFFIXES[option]:
            raise click.UsageError(
                f"{option} must end in {' or '.join(SUFFIXES[option])}; got {path}"
            )
        if not path.parent.is_dir():
            raise click.UsageError(f"{option}: there is no folder {path.parent}")
        for name, other in others.items():
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or path.resolve().is_relative_to(other.resolve()):
                harm = "write into" if other.is_dir() else "overwrite"
                raise click.UsageError(f"{option} would {harm} {name}")
        others[f"the file of {option}"] = path


def _refuse_redirection(inputs: Sequence[Path]) -> None:
    """After `>> FILE`, the command would read its own output."""
    with suppress(AttributeError, OSError):  # a closed or replaced stream is no file
        printed = os.fstat(sys.stdout.fileno())
        for source in inputs:
            if os.path.samestat(printed, source.stat()):
                raise click.UsageError(f"standard output is the input {source}")
