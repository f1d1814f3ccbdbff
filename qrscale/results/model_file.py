"""The file of a model: JSON with a version, a checksum and a limit on its size."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from qrscale.inputs.formula.trust import Untrusted
from qrscale.results.model_records import decoded, encoded
from qrscale.results.writing import drafted

FORMAT, VERSION = "qrscale model", 1
MOST_BYTES = 250_000_000  # some ten million numbers, which take a gigabyte to read


def save(model: Any, path: str | os.PathLike) -> None:
    """Write a model that has no rows."""
    content = encoded(model)
    whole = {"format": FORMAT, "version": VERSION, "sha256": _digest(content), "model": content}
    text = _compact(whole) + b"\n"
    _require_size(len(text), "the model")
    with drafted(Path(path)) as draft:
        draft.write_bytes(text)


def read_model(file: BinaryIO, path: object, trusted: bool) -> Any:
    _require_size(os.fstat(file.fileno()).st_size, path)
    text = file.read(MOST_BYTES + 1)
    _require_size(len(text), path)  # a pipe tells no size
    content = _content(text, path)
    try:
        return decoded(content, trusted)
    except Untrusted, ImportError:
        raise
    except Exception as error:  # a false record can fail in any way
        raise ValueError(f"{path} is damaged: {error}") from error


def _content(text: bytes, path: object) -> Any:
    try:
        whole = json.loads(text)
        if not isinstance(whole, dict) or whole.get("format") != FORMAT:
            raise ValueError("it is JSON of another kind")
        version, digest = whole.get("version"), _digest(whole.get("model"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole model file of qrscale: {error}") from None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} has format {version}, of a later version of qrscale; upgrade to open it"
        )
    if version != VERSION or whole.get("sha256") != digest:
        raise ValueError(f"{path} is damaged, or was edited after it was saved")
    return whole.get("model")


def _require_size(size: int, what: object) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{what} is too large: a model file has at most {MOST_BYTES / 1e6:g} MB")


def _compact(content: Any, sort_keys: bool = False) -> bytes:
    return json.dumps(content, allow_nan=False, separators=(",", ":"), sort_keys=sort_keys).encode()


def _digest(content: Any) -> str:
    """Whatever the file's layout and encoding."""
    return hashlib.sha256(_compact(content, sort_keys=True)).hexdigest()
