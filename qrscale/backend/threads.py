"""Sharing work among threads, and keeping BLAS's own threads out of their way."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8  # beyond this, threads mostly wait for the interpreter lock


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Lasting threads, since a new one takes milliseconds to get a core. A fork needs its own."""
    return ThreadPoolExecutor(MAX_THREADS - 1, "qrscale")


@cache
def _blas(_with_scipy: bool) -> Any:
    """The BLAS libraries that are loaded. SciPy brings a second one."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """BLAS has one limit for the process, so the last of our callers to leave restores it."""

    def __init__(self) -> None:
        self.lock, self.limit, self.holders = threading.Lock(), ExitStack(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if not self.holders:
                self.limit.enter_context(_blas("scipy.linalg" in sys.modules).limit(limits=1))
            self.holders += 1
        try:
            yield
        finally:
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    self.limit.close()


# Threaded BLAS calls queue behind each other, and their workers then spin: that halves our speed.
serial_blas = _SerialBlas()


def map_threads(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    scope: Callable[[], AbstractContextManager[Any]],
    watch: Callable[[Iterator[int]], Iterator[int]],
) -> list[Result]:
    """`work` on each item, by other threads in `scope` and by this one, under `watch`."""
    results: list[Any] = [None] * len(items)
    waiting, helpers = iter(range(len(items))), min(len(items), thread_count()) - 1

    def drain(numbers: Iterator[int]) -> None:
        try:
            for number in numbers:
                results[number] = work(items[number])
        finally:
            list(waiting)  # so that after an error or Ctrl-C the others stop too

    def assist() -> None:
        with scope():
            drain(waiting)

    if helpers < 1:
        drain(watch(waiting))
        return results
    with serial_blas():
        shares = [_pool(os.getpid()).submit(assist) for _ in range(helpers)]
        try:
            drain(watch(waiting))
        finally:  # a share that never started, as when the pool is busy, has nothing left to do
            started = [share for share in shares if not share.cancel()]
            wait(started)
    for share in started:
        share.result()
    return results
