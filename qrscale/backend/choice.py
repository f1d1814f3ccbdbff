"""Choosing the backend that finishes sooner, compiling included, without starting JAX to ask."""

import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
lazy import jax

from qrscale.backend.memory import has_address_cap
from qrscale.backend.runner import Backend
lazy from qrscale.backend import jax_runner

COMPILE_SECONDS = 8.0  # about what importing JAX and compiling a fit take
GPU_COMPILE_SECONDS = 30.0  # and on a GPU, which then saves nearly all the time
MOST_SHAPES = 1024  # whose cost is remembered

_spent: dict[Hashable, float] = defaultdict(float)  # NumPy's seconds on each shape
_forked = {"at all": False, "after JAX started": False}


def choose_backend(
    name: str, shape: Hashable, seconds: float, saved: float, progress: bool | None
) -> Backend:
    """The backend of that name, or for "auto" the one to finish first.

    NumPy would take about so many `seconds`, of which JAX on a CPU would have `saved` this share.
    """
    if name == "numpy" or (name == "auto" and not _repays_jax(shape, seconds, saved)):
        return Backend(progress)
    if _forked["after JAX started"]:
        raise RuntimeError(
            'JAX does not survive a fork: start this worker with "spawn", or pass backend="numpy"'
        )
    return jax_runner.jax_backend(progress)


def _repays_jax(shape: Hashable, seconds: float, saved: float) -> bool:
    if len(_spent) > MOST_SHAPES:
        _spent.clear()
    before, _spent[shape] = _spent[shape], _spent[shape] + seconds
    on_cpu = saved > 0 and (before >= COMPILE_SECONDS or seconds * saved >= COMPILE_SECONDS)
    repaid = {"cpu": on_cpu, "gpu": max(before, seconds) >= GPU_COMPILE_SECONDS}
    if not any(repaid.values()):
        return False
    return repaid.get(_platform(), False) and not (_is_forked() or has_address_cap())


def _platform() -> str:
    """JAX's default platform if it has started, and otherwise the one that it is set up for."""
    if _has_started():
        return sys.modules["jax"].default_backend().lower()
    wanted = os.environ.get("JAX_PLATFORMS", "")
    return "cpu" if wanted.startswith("cpu") else _installed_platform()


@cache
def _installed_platform() -> str:
    plugins = " ".join(plugin.name for plugin in entry_points(group="jax_plugins"))
    if "metal" in plugins:
        return "metal"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return "gpu" if "cuda" in plugins and visible and Path("/dev/nvidiactl").exists() else "cpu"


def _has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")  # JAX has no public way to ask without starting
    return bool(getattr(bridge, "_backends", False))


def _is_forked() -> bool:
    """Also where this module was first imported in the child."""
    child = multiprocessing.parent_process() is not None
    return _forked["at all"] or (
        child and multiprocessing.get_start_method(allow_none=True) == "fork"
    )


def describe_devices() -> str:
    devices = "".join(f"\n  {device.id}: {device.device_kind}" for device in jax.local_devices())
    return (
        f"jax {jax.__version__} on {jax.default_backend()}. Batches are shared among:{devices}\n"
        f'NumPy {np.__version__} takes work that would not repay compiling, unless backend="jax".'
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: _forked.update({"at all": True, "after JAX started": _has_started()})
    )
