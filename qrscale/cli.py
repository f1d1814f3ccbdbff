"""The qrscale command. Everything heavy is imported after the arguments are read."""

import sys
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import click

from qrscale.inputs.options import BACKENDS, METHODS
from qrscale.results.output import print_whole, write_whole
lazy from qrscale.api import rq
lazy from qrscale.backend import describe_devices
lazy from qrscale.inputs.files import read_table
lazy from qrscale.inputs.parquet import is_parquet
lazy from qrscale.results import export

MOST_QUANTILES = 10_000  # a longer range is a slip in its step
INFERENCE = ("se", "cluster", "draws", "seed", "level", "jackknife")
READING = ("delimiter", "decimal", "encoding", "date_order")
INPUT = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)

EXAMPLES = """\b
Examples:
  qrscale fit flights.csv "arr_delay ~ dep_delay + origin" --tau 0.1:0.9:0.1
  qrscale fit wages.csv.gz "log(wage) ~ age" --weights wt --cluster state
  qrscale fit panel.csv "log(wage) ~ union | worker + year" --cluster worker
  qrscale fit sales.parquet "units ~ price" --by store --output coef.csv
  qrscale fit old.csv "price ~ bs(size, df=4)" --tau 0.05,0.95 --predict new.csv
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


def parse_delimiter(_context: click.Context, _option: Any, value: str | None) -> str | None:
    value = "\t" if value in ("tab", r"\t") else value
    if value is not None and len(value) != 1:
        raise click.BadParameter("give one character, or 'tab'")
    return value


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=EXAMPLES)
@click.version_option(package_name="qrscale")
def command() -> None:
    """Exact linear quantile regression."""


@command.command()
def devices() -> None:
    """List the devices that JAX can compute on."""
    print_whole(describe_devices())


@command.command(epilog=EXAMPLES, short_help="Fit a formula to a CSV or Parquet file.")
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
@click.option("--penalty", type=float, help="Lasso penalty on all but the intercept.")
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
@click.option("--predict", type=INPUT, help="Report the quantiles of this file's rows.")
@click.option("--rearrange", is_flag=True, help="Sort those quantiles so that they never cross.")
@click.option(
    "--unseen",
    type=click.Choice(["raise", "nan"]),
    help="With nan, a row with a level that the fit never saw is left empty. Default: raise.",
)
@click.option("--output", "-o", type=OUTPUT, help="Write the result to a .csv or .json file.")
@click.option("--plot", type=OUTPUT, help="Draw the coefficients to a .png, .svg or .pdf file.")
@click.option("--method", type=click.Choice(METHODS), default="auto", help="The solver.")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="What it runs on.")
@click.option("--tol", type=float, help="Stop at this proven relative gap. Default: exact.")
@click.option(
    "--stream/--no-stream", default=None, help="Read Parquet in passes. Default: if over 512 MB."
)
@click.option("--progress/--no-progress", default=None, help="Default: only in a terminal.")
@click.option("--delimiter", callback=parse_delimiter, help="Field separator. Default: detected.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Decimal mark. Default: detected.")
@click.option("--encoding", help="Default: UTF-8, UTF-16 or Windows-1252, detected.")
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy", "ymd"]),
    help="Of day, month and year. Default: detected.",
)
def fit(
    file: Path,
    formula: str,
    predict: Path | None,
    rearrange: bool,
    unseen: str | None,
    output: Path | None,
    plot: Path | None,
    **options: Any,
) -> None:
    """Fit FORMULA, such as "y ~ x + C(group)", to FILE: CSV (also gzipped), Parquet
    or a folder of Parquet files.

    Write column names with spaces in `backticks`, inside single quotes.
    """
    options = {name: value for name, value in options.items() if value not in (None, ())}
    inference = {name: options.pop(name) for name in INFERENCE if name in options}
    reading = {name: options.pop(name) for name in READING if name in options}
    for conflict, message in (
        ("weight_type" in options and "weights" not in options, "--weight-type needs --weights"),
        (
            inference.keys() & {"draws", "seed"} and inference.get("se", "boot") != "boot",
            "--draws and --seed need --se boot",
        ),
        (rearrange and not predict, "--rearrange needs --predict"),
        (unseen and not predict, "--unseen needs --predict"),
        (plot and "by" in options, "--plot draws one fit, so it cannot be used with --by"),
        (inference and options.get("penalty"), "there are no standard errors with --penalty"),
        (inference and predict and not plot, "--predict reports no standard errors"),
    ):
        if conflict:
            raise click.UsageError(message)
    check_target("--output", output, (".csv", ".json"), (file, predict))
    check_target("--plot", plot, (".png", ".svg", ".pdf"), (file, predict))
    if "draws" in inference or "seed" in inference:
        inference.setdefault("se", "boot")
    if inference.get("se") == "auto":
        inference["se"] = None

    if plot or "cluster" in inference or inference.get("se") in ("iid", "rank"):
        if options.get("stream"):
            raise click.UsageError("--plot, --cluster, --se iid and --se rank need --no-stream")
        options["stream"] = False
    if reading and all(map(is_parquet, filter(None, [file, predict]))):
        raise click.UsageError(
            "--delimiter, --decimal, --encoding and --date-order do not apply to Parquet"
        )
    columns = [*options.get("by", ()), options.get("weights", ""), *inference.get("cluster", ())]
    data = file if is_parquet(file) else read_table(file, formula, columns, **reading)
    like = None if isinstance(data, Path) else data
    new = None if predict is None else read_table(predict, formula, columns, like=like, **reading)
    result: Any = rq(formula, data, **options)
    contents = {} if plot is None else {plot: export.picture(result, plot.suffix, inference)}
    if new is not None:
        report = export.predictions(result, new, rearrange, unseen or "raise")
    else:
        report = result.summary(**inference) if inference else result
    if output is None and new is None and "by" not in options:
        text = str(report)
    else:
        frame = report if new is not None else report.to_frame()
        text = (export.as_json if is_json(output) else export.as_csv)(frame)
    write_whole(contents if output is None else {**contents, output: text.encode()})
    if output is None:
        print_whole(text)


def is_json(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".json"


def check_target(
    option: str, path: Path | None, suffixes: Sequence[str], inputs: Sequence[Path | None]
) -> None:
    """Refuse an output path before the fit rather than after it."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise click.UsageError(f"{option} must end in {' or '.join(suffixes)}; got {path}")
    if not path.parent.is_dir():
        raise click.UsageError(f"{option}: there is no folder {path.parent}")
    if path.exists() and any(source and path.samefile(source) for source in inputs):
        raise click.UsageError(f"{option} would overwrite the input {path}")


def say(kind: str, message: object) -> None:
    click.echo(f"qrscale: {kind}: {' '.join(str(message).split())}", err=True)


def fail(message: object, status: int) -> NoReturn:
    say("error", message)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, with one line on standard error for each warning and for a failure."""
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        try:
            command.main(arguments, "qrscale", standalone_mode=False)
        except click.exceptions.NoArgsIsHelpError as request:
            click.echo(request.format_message())
        except click.ClickException as error:
            fail(error.format_message(), error.exit_code)
        except click.Abort:
            fail("interrupted", 130)
        except Exception as error:
            plain = isinstance(error, ValueError | OSError | ImportError)
            fail(error if plain else f"{type(error).__name__}: {error}", 1)
