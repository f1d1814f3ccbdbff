"""The command `qrscale fit`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from inspect import signature
from pathlib import Path
from typing import Any

import click

from qrscale.cli.options import (
    INPUT,
    OUTPUT,
    READING,
    SCORING,
    check_reading,
    check_targets,
    flags,
    given,
    output_options,
    reading_options,
    scoring_options,
)
from qrscale.inputs.options import BACKENDS, JOINT, METHODS
from qrscale.results.writing import drafted
lazy from qrscale.api import iv, rq
lazy from qrscale.cli.formats import write_predictions, write_report
lazy from qrscale.cli.scoring import predictions
lazy from qrscale.inputs.files import read_table
lazy from qrscale.inputs.formula.expressions import STRING_OR_BACKTICKS
lazy from qrscale.inputs.parquet import is_parquet
lazy from qrscale.inputs.penalties import RULES
lazy from qrscale.results import export

MOST_QUANTILES = 10_000  # a longer range is a slip in its step
INFERENCE = ("se", "cluster", "draws", "seed", "level", "jackknife")
LIMITS = ("censored_below", "censored_above")

EXAMPLES = """\b
Examples:
  qrscale fit flights.csv "arr_delay ~ dep_delay + origin" --tau 0.1:0.9:0.1
  qrscale fit wages.csv.gz "log(wage) ~ age" --weights wt --cluster state
  qrscale fit panel.csv "log(wage) ~ union | worker + year" --cluster worker
  qrscale fit wages.csv "log(wage) ~ age + [school ~ distance]" --se auto
  qrscale fit sales.parquet "units ~ price" --by store --output coef.csv
  qrscale fit old.csv "price ~ ." --tau 0.05,0.95 --penalty cv --save model.json
  qrscale predict model.json new.csv --keep id --output prices.csv
"""


def quantiles_in(text: str) -> list[float]:
    """One number, or start:stop:step with both ends, in decimals so that 0.3 stays 0.3."""
    try:
        if ":" not in text:
            return [float(text)]
        start, stop, step = map(Decimal, text.split(":"))
        steps = (stop - start) / step
        if 0 <= steps < MOST_QUANTILES:
            return [float(start + i * step) for i in range(int(steps) + 1)]
    except ValueError, ArithmeticError:
        raise click.BadParameter(f"{text!r} is not a number or start:stop:step") from None
    raise click.BadParameter(f"{text!r} must give between 1 and {MOST_QUANTILES:,} quantiles")


def parse_tau(_context: click.Context, _option: Any, values: Sequence[str]) -> list[float]:
    levels = [tau for value in values for text in value.split(",") for tau in quantiles_in(text)]
    if outside := [tau for tau in levels if not 0 < tau < 1]:
        raise click.BadParameter(f"tau must lie strictly between 0 and 1; got {outside[0]:g}")
    return levels


def one_column(_context: click.Context, _option: Any, values: Sequence[str]) -> str | None:
    if len(values) > 1:
        raise click.BadParameter("give one column")
    return values[0] if values else None


def number_or_word(text: str) -> int | float | str:
    for number in int, float:
        with suppress(ValueError):
            return number(text)
    return text


def parse_penalty(text: str) -> float | str:
    if isinstance(penalty := number_or_word(text), str) and penalty not in RULES:
        raise ValueError(f"{text!r} is not a number, {', '.join(RULES)}")
    return penalty


@click.command(epilog=EXAMPLES, short_help="Fit a formula to a CSV or Parquet file.")
@click.argument("file", type=INPUT)
@click.argument("formula")
@click.option(
    "--tau",
    multiple=True,
    default=["0.5"],
    callback=parse_tau,
    metavar="QUANTILES",
    help="0.5 (the default), a list 0.1,0.9 or a range 0.1:0.9:0.1.",
)
@click.option("--by", multiple=True, metavar="COLUMN", help="Fit each group; may be repeated.")
@click.option(
    "--weights", multiple=True, callback=one_column, metavar="COLUMN", help="Row weights."
)
@click.option(
    "--weight-type", type=click.Choice(["sampling", "frequency"]), help="Default: sampling."
)
@click.option(
    "--penalty",
    type=parse_penalty,
    metavar="NUMBER|auto|cv|bic",
    help="Penalty on all but the intercept, or a rule that chooses it.",
)
@click.option("--penalty-type", type=click.Choice(["lasso", "scad"]), help="Default: lasso.")
@click.option(
    "--folds",
    type=number_or_word,
    metavar="NUMBER|forward|COLUMN",
    help="What --penalty cv holds out. Default: 5 folds of random rows.",
)
@click.option("--constraints", multiple=True, help="Such as 'a >= 0, a + b = 1'; may be repeated.")
@click.option("--joint", type=click.Choice(JOINT[1:]), help="Fit the quantiles as one problem.")
@click.option(
    "--censored-below",
    type=number_or_word,
    metavar="NUMBER|COLUMN",
    help="The lower limit at which the response was cut off.",
)
@click.option(
    "--censored-above", type=number_or_word, metavar="NUMBER|COLUMN", help="The upper limit."
)
@click.option(
    "--se",
    type=click.Choice(["auto", "nid", "iid", "ker", "rank", "boot"]),
    help="Add standard errors. Their options imply auto, or with --draws or --seed, boot.",
)
@click.option(
    "--cluster",
    multiple=True,
    metavar="COLUMN",
    help="Allow for dependence within clusters; twice for two ways.",
)
@click.option(
    "--jackknife", metavar="COLUMN", help="Correct the bias of a short panel, with this time."
)
@click.option("--draws", type=click.IntRange(2), help="Bootstrap draws.")
@click.option("--seed", type=click.IntRange(0), help="Seed of the bootstrap.")
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Confidence level. Default: 0.95.",
)
@click.option("--save", type=OUTPUT, help="Write the model to a .json file, for `predict`.")
@click.option("--predict", type=INPUT, help="Report the quantiles of this file's rows.")
@scoring_options
@output_options
@click.option("--plot", type=OUTPUT, help="Draw the coefficients to a .png, .svg or .pdf file.")
@click.option("--method", type=click.Choice(METHODS), default="auto", help="The solver.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="What it runs on.")
@click.option("--tol", type=float, help="Stop at this proven relative gap. Default: exact.")
@click.option(
    "--stream/--no-stream", default=None, help="Read Parquet in passes. Default: if over 512 MB."
)
@reading_options
def fit(
    file: Path,
    formula: str,
    save: Path | None,
    predict: Path | None,
    output: Path | None,
    plot: Path | None,
    **options: Any,
) -> None:
    """Fit FORMULA, such as "y ~ x + C(group)", to FILE: CSV (also gzipped), Parquet
    or a folder of Parquet files.

    Fixed effects follow a bar, as in "y ~ x | firm + year", and instruments stand in
    brackets, as in "y ~ x + [d ~ z]". Write column names with spaces in `backticks`,
    inside single quotes.
    """
    inference, reading, scoring, options = given(options, INFERENCE, READING, SCORING)
    if drawn := inference.keys() & {"draws", "seed"}:
        inference.setdefault("se", "boot")
    if inference and inference.get("se", "auto") == "auto":
        inference["se"] = "boot" if options.keys() & {"constraints", "joint"} else None
    all_rows = bool(plot or "cluster" in inference or inference.get("se") in ("iid", "rank"))
    for conflict, message in (
        ("weight_type" in options and "weights" not in options, "--weight-type needs --weights"),
        ("penalty_type" in options and "penalty" not in options, "--penalty-type needs --penalty"),
        ("folds" in options and options.get("penalty") != "cv", "--folds needs --penalty cv"),
        (drawn and inference["se"] != "boot", "--draws and --seed need --se boot"),
        (scoring and not predict, f"{flags(scoring)} needs --predict"),
        (plot and "by" in options, "--plot draws one fit, so it cannot be used with --by"),
        (inference and options.get("penalty"), "there are no standard errors with --penalty"),
        (inference and predict and not (plot or save), "--predict reports no standard errors"),
        (
            all_rows and options.get("stream"),
            "--plot, --cluster, --se iid and --se rank need --no-stream",
        ),
    ):
        if conflict:
            raise click.UsageError(message)
    inputs = [file, predict] if predict else [file]
    check_reading(reading, inputs)
    check_targets({"--output": output, "--plot": plot, "--save": save}, inputs)
    if all_rows:
        options["stream"] = False

    labels = [*inference.get("cluster", ()), inference.get("jackknife")]
    result = fitted(file, formula, options, labels, reading)
    summary = result.summary(**inference) if inference and (save or not predict) else None
    if save:
        result.save(save, summary=summary)
    if plot:
        picture = export.picture(result, plot.suffix, inference)
        with drafted(plot) as draft:
            draft.write_bytes(picture)
    if predict:
        tables = predictions(result, predict, reading, **scoring, progress=options.get("progress"))
        write_predictions(tables, output)
    else:
        write_report(result if summary is None else summary, "by" not in options, output)


def fitted(
    file: Path,
    formula: str,
    asked: Mapping[str, Any],
    labels: Sequence[str | None],
    reading: Mapping[str, str],
) -> Any:
    """The fit of `rq` or `iv`, to a table that also has the columns of some `labels`."""
    options, instrumented = dict(asked), STRING_OR_BACKTICKS.sub("", formula).count("~") > 1
    if instrumented:
        # It never streams or shows a bar, so --no-stream and --no-progress are already met.
        options = {name: own for name, own in asked.items() if own is not False}
        if unused := [name for name in options if name not in signature(iv).parameters]:
            raise click.UsageError(f"{flags(unused)} cannot be used with instruments")
    limits = [options.pop(name, None) for name in LIMITS]
    if limits != [None, None]:
        options["censored"] = limits
    named = [*labels, *limits, *options.get("by", ()), *map(options.get, ("weights", "folds"))]
    columns = [name for name in named if isinstance(name, str)]
    data = file if is_parquet(file) else read_table(file, formula, columns, **reading)
    return iv(formula, data, **options) if instrumented else rq(formula, data, **options)
