"""backend="auto" takes whichever backend finishes sooner, and only where it is safe."""

import sys
from collections import defaultdict
from types import SimpleNamespace

import jax
import pytest

from qrscale.backend import choice, jax_runner
from tests.test_distributed import assert_succeed, finish, start

FIT = """
import os, sys, numpy as np, qrscale
from qrscale.backend import choice
X = np.random.default_rng(0).normal(size=(5_000, 3))
fit = lambda **options: qrscale.fit(X[:, 1:], X[:, 0], **options)
"""


def chosen(monkeypatch, platform, calls):
    monkeypatch.setattr(choice, "_spent", defaultdict(float))
    monkeypatch.setattr(choice, "_platform", lambda: platform)
    backends = [choice.choose_backend("auto", "shape", seconds, 1 / 3, None) for seconds in calls]
    return [isinstance(backend, jax_runner.JaxBackend) for backend in backends]


def test_a_cpu_compiles_for_one_heavy_call_or_once_many_have_cost_as_much(monkeypatch):
    assert chosen(monkeypatch, "cpu", [100]) == [True]
    assert chosen(monkeypatch, "cpu", [3] * 5) == [False, False, False, True, True]


def test_a_gpu_must_repay_its_longer_compiling_and_a_device_without_float64_cannot(monkeypatch):
    assert chosen(monkeypatch, "gpu", [100]) == [True]
    assert chosen(monkeypatch, "gpu", [0.01, 1, 15, 15, 1]) == [False] * 4 + [True]
    assert chosen(monkeypatch, "metal", [100]) == [False]


def test_devices_without_memory_statistics_or_float64(monkeypatch):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert jax_runner.jax_backend(None) == jax_runner.on_gpu(jax_runner.SMALL_GPU_BYTES)
    device.platform = "METAL"
    with pytest.raises(ValueError, match="needs float64"):
        jax_runner.jax_backend(None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and an address-space limit")
@pytest.mark.parametrize(
    "script",
    [
        "assert fit().exact and 'jax' not in sys.modules",
        """
import resource
choice.COMPILE_SECONDS = 0
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
assert fit().exact and 'jax' not in sys.modules
""",
        """
import jax, pytest
choice.COMPILE_SECONDS = 0
jax.numpy.ones(1) + 1
if not os.fork():
    with pytest.raises(RuntimeError, match="fork"):
        fit(backend="jax")
    os._exit(int(not fit().exact))
assert not os.wait()[1]
""",
    ],
    ids=["light", "capped", "forked"],
)
def test_numpy_is_chosen_without_using_jax(script):
    assert_succeed(finish(start("-c", FIT + script)))
