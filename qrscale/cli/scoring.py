"""A fit's predictions for a file of any length."""

import sys
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from qrscale.backend.blas import serial_blas
from qrscale.backend.progress import QUIET_SECONDS
from qrscale.cli.needs import needs_of
from qrscale.inputs.blocks import Block, read_blocks
from qrscale.inputs.messages import counted

MOST_ROWS = 2**16  # in a block: enough to hide the cost of a call
FEWEST_ROWS = 2**12
MOST_CELLS = 2**22  # of a block's design and predictions, between those lengths


def predictions(
    result: Any,
    file: Path,
    reading: Mapping[str, str],
    keep: Sequence[str] = (),
    rearrange: bool = False,
    unseen: str = "raise",
    progress: bool | None = None,
) -> Iterator[pa.Table]:
    """For each block: the rows' numbers, the columns to `keep`, and a column for each quantile."""
    needs, quantiles = needs_of(result), [f"q{tau}" for tau in np.ravel(result.tau).tolist()]
    if clashes := set(keep) & set(quantiles):
        raise ValueError(f"--keep {min(clashes)} has the name of a predicted quantile")
    size = sys.maxsize if needs.looks_ahead else _block_size(result)
    blocks = read_blocks(file, needs.columns, list(dict.fromkeys(keep)), size, **reading)
    predict = partial(result.predict, rearrange=rearrange, unseen=unseen)
    hidden = None if progress is None else not progress  # None: unless in a terminal
    bar = tqdm(unit=" rows", unit_scale=True, leave=False, delay=QUIET_SECONDS, disable=hidden)
    empty = 0
    with bar:
        for block, new in _after_earlier_rows(blocks, needs.lag, needs.groups):
            with serial_blas():  # or the last digit would depend on the number of threads
                values = _naming_the_row(predict, new, file).reshape(len(new), len(quantiles))
            values = values[len(new) - len(block.values) :]
            empty += int(np.isnan(values).any(axis=1).sum())
            bar.update(len(values))
            columns = [pa.array(own, from_pandas=True) for own in values.T]
            yield pa.table(
                {"row": block.values.index.to_numpy(), **block.verbatim}
                | dict(zip(quantiles, columns, strict=True))
            )
    if empty:
        warnings.warn(
            f"no prediction for {counted(empty, 'row')} with missing values, or values that the "
            "fit never saw or left undetermined",
            stacklevel=1,
        )


def _block_size(result: Any) -> int:
    """Each call looks through all absorbed levels, so a block has at least as many rows."""
    width = len(result.names) + np.size(result.tau)
    rows = min(max(MOST_CELLS // width, FEWEST_ROWS), MOST_ROWS)
    return max([rows, *(len(factor.levels) for factor in result.sample.factors)])


def _after_earlier_rows(
    blocks: Iterable[Block], lag: int, groups: list[str]
) -> Iterator[tuple[Block, pd.DataFrame]]:
    """Each block, and its values below those of the earlier rows that a lag may read."""
    earlier = None
    for block in blocks:
        new = pd.concat([earlier, block.values])
        yield block, new
        if lag:
            earlier = (new.groupby(groups) if groups else new).tail(lag)


def _naming_the_row(
    predict: Callable[[pd.DataFrame], np.ndarray], new: pd.DataFrame, file: Path
) -> np.ndarray:
    """If the rows cannot be predicted, raise what the first bad one does."""

    def error_of(count: int) -> ValueError | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                predict(new.iloc[:count])
        except ValueError as error:
            return error
        return None

    try:
        return predict(new)
    except ValueError:
        count = bisect_left(range(len(new)), True, key=lambda count: bool(error_of(count)))
        if not count:
            raise
        place = f"row {new.index[count - 1]} of {file}"
        raise ValueError(f"cannot predict {place}: {error_of(count)}") from None
