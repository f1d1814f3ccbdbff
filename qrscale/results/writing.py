"""Writing of any length that is complete, or else fails aloud."""

import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex


def print_parts(parts: Iterable[bytes]) -> None:
    """Python's text layer drops the rest of a short write, as to a disk that is full."""
    with _naming("standard output"):
        if sys.stdout is None:
            raise OSError("it is closed")
        sys.stdout.flush()
        stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[stream.write(rest) :]


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Where to write a file. It takes the place of `path` only if the block ends without error."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".qrscale-{token_hex(8)}.part")
    with _naming(path):
        if path.exists() and not path.is_file():  # a pipe or a device
            yield path
            return
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copystat(target, draft)
                yield draft
                os.fsync(file.fileno())  # a network disk reports only now that it is full
            _replace(target, draft)
        finally:
            draft.unlink(missing_ok=True)


def _replace(target: Path, draft: Path) -> None:
    if not target.exists() or _identity(target) == _identity(draft):
        draft.replace(target)
    elif shutil.disk_usage(target).free < draft.stat().st_size - target.stat().st_size:
        raise OSError(os.strerror(errno.ENOSPC))
    else:
        shutil.copyfile(draft, target)


def _identity(path: Path) -> tuple[int, int, int]:
    """What a file would lose by being replaced: its hard links, its owner and its group."""
    status = path.stat()
    return status.st_nlink, status.st_uid, status.st_gid


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # its reader has had enough, which needs no words
    except OSError as error:
        raise OSError(f"cannot write to {place}: {error.strerror or error}") from error
