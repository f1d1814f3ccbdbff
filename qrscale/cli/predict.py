"""The command `qrscale predict`."""

from pathlib import Path
from typing import Any

import click

from qrscale.cli.options import (
    INPUT,
    READING,
    check_reading,
    check_targets,
    given,
    output_options,
    reading_options,
    scoring_options,
)
lazy import qrscale
lazy from qrscale.cli.formats import write_predictions
lazy from qrscale.cli.scoring import predictions

EXAMPLES = """\b
Examples:
  qrscale fit old.csv "price ~ bs(size, df=4)" --tau 0.05,0.95 --save model.json
  qrscale predict model.json new.csv.gz --keep id --output prices.csv
"""


@click.command(epilog=EXAMPLES, short_help="Apply a saved model to a CSV or Parquet file.")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("file", type=INPUT)
@scoring_options
@click.option("--trusted", is_flag=True, help="Let the model run its own code, if it has any.")
@output_options
@reading_options
def predict(model: Path, file: Path, trusted: bool, output: Path | None, **options: Any) -> None:
    """Give the quantiles of MODEL, which `fit --save` wrote, for each row of FILE: CSV (also
    gzipped), Parquet or a folder of Parquet files. FILE may be larger than memory.
    """
    reading, scoring = given(options, READING)
    check_reading(reading, [file])
    check_targets({"--output": output}, [model, file])
    result = qrscale.load(model, trusted=trusted)
    write_predictions(predictions(result, file, reading, **scoring), output)
