"""A progress bar that appears only once the work has turned out to be long."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

QUIET_SECONDS = 1.0


def with_progress(
    items: Iterable[Item], total: int, label: str, show: bool | None
) -> Iterator[Item]:
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    start, remaining = time.monotonic(), iter(items)
    for done, item in enumerate(remaining, 1):
        yield item
        if show and done < total and time.monotonic() - start > QUIET_SECONDS:
            from tqdm.auto import tqdm

            yield from tqdm(remaining, label, total, leave=False, initial=done)
