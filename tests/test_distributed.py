"""Several devices and several processes reach what one does. Each test starts new processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

DATA = """
import os, sys, jax, numpy as np, pandas as pd, pytest, qrscale
from jax.sharding import Mesh, NamedSharding, PartitionSpec

random, n, tau = np.random.default_rng(0), 40_000, [0.1, 0.5, 0.9]
X = np.column_stack([np.ones(n), random.normal(size=(n, 3))])
y = X.sum(1) + random.standard_t(3, n)
X, y = X[y.argsort()], np.sort(y)
expected = qrscale.fit(X, y, tau)

def check(fit, expected=expected):
    assert fit.exact.all()
    np.testing.assert_allclose(fit.objective, expected.objective, rtol=1e-12)

def sharded(array):
    rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    with jax.enable_x64(True):
        return jax.make_array_from_callback(array.shape, rows, array.__getitem__)
"""
JOIN = """
me, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(
    address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate",
    heartbeat_timeout_seconds=10,
)
mine = slice(3_000) if me == 0 else slice(3_000, None)
"""


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"JAX_PLATFORMS": "cpu", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_succeed(results):
    assert not any(status for _, status in results), "\n".join(text for text, _ in results)


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def in_two_processes(address, script, *arguments):
    script = DATA + JOIN + dedent(script)
    return finish(*(start("-c", script, number, address, *arguments) for number in "01"))


def on_four_devices(script):
    script = DATA + "assert jax.device_count() == 4\n" + dedent(script)
    assert_succeed(finish(start("-c", script, JAX_NUM_CPU_DEVICES="4")))


@pytest.mark.exhaustive
def test_one_program_on_shards_under_the_callers_mesh():
    on_four_devices("""
    from qrscale.design.streamed import Streamed
    w = random.poisson(1, n)
    weighted = qrscale.fit(X, y, tau, w)
    Streamed.sweep = None  # so that only the compiled program can answer
    with jax.enable_x64(True), jax.set_mesh(mesh := jax.make_mesh((2, 2), ("rows", "other"))):
        placed = jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows")))
        check(fit := qrscale.fit(placed, y, tau, w), weighted)
        np.testing.assert_allclose(fit.summary().se, weighted.summary().se, rtol=1e-6)
    check(qrscale.fit(sharded(X), sharded(y), tau, stream=False, backend="numpy"))
    """)


@pytest.mark.exhaustive
def test_ties_committed_arrays_and_batches_on_four_devices():
    on_four_devices("""
    check(qrscale.fit(sharded(X), sharded(y.round()), tau), qrscale.fit(X, y.round(), tau))
    with jax.enable_x64(True), jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        check(qrscale.fit(jax.device_put(X, jax.devices()[2]), y, tau))
    stack = X.reshape(50, 800, 4, order="F"), y.reshape(50, 800, order="F")
    check(qrscale.fit_batch(*stack, backend="jax"), qrscale.fit_batch(*stack))
    """)


@pytest.mark.exhaustive
def test_one_program_in_two_processes(address):
    script = """
    from qrscale.design.streamed import Streamed
    Streamed.sweep = None
    check(qrscale.fit(sharded(X), sharded(y), tau))
    with pytest.raises(ValueError, match="same quantiles"):
        qrscale.fit(sharded(X), sharded(y), 0.4 + me / 10)
    """
    assert_succeed(in_two_processes(address, script))


def test_two_processes_with_unequal_shards_sorted_by_y(address, tmp_path):
    script = """
    fit = qrscale.fit(X[mine], y[mine], tau, distributed=True)
    check(fit)
    np.testing.assert_allclose(fit.summary().se, expected.summary().se, rtol=1e-6)
    draws = fit.bootstrap(4, seed=5).coef
    np.testing.assert_allclose(draws, expected.bootstrap(4, seed=5).coef, rtol=1e-9)
    assert np.isfinite(fit.bootstrap(4).coef).all()
    check(qrscale.fit(sharded(X), sharded(y), tau, backend="numpy"))

    frame = pd.DataFrame({"y": y, "x": X[:, 1], "half": np.where(y < 0, "low", "high")})
    whole = qrscale.rq("y ~ x + half", frame, tau)
    check(qrscale.rq("y ~ x + half", frame[mine], tau, distributed=True), whole)
    frame.to_parquet(path := f"{sys.argv[3]}/{me}.parquet", row_group_size=15_000)
    check(qrscale.rq("y ~ x + half", path, tau, distributed=True), whole)

    with pytest.raises(ValueError, match="same quantiles"):
        qrscale.fit(X[mine], y[mine], 0.4 + me / 10, distributed=True)
    with pytest.raises((ValueError, RuntimeError), match="strictly between"):
        qrscale.fit(X[mine], y[mine], 0.5 + me, distributed=True)
    check(qrscale.fit(X[mine], y[mine], tau, distributed=True))
    y[5_000] = np.nan
    with pytest.raises((ValueError, RuntimeError), match="y, at row 2000"):
        qrscale.fit(X[mine], y[mine], distributed=True)
    """
    assert_succeed(in_two_processes(address, script, str(tmp_path)))


def test_the_other_process_stops_when_one_is_killed(address):
    script = """
    from qrscale.screening import window
    if me == 1:
        window.narrow = lambda *_: os.kill(os.getpid(), 9)
    qrscale.fit(X[mine], y[mine], tau, distributed=True)
    """
    (text, status), _ = in_two_processes(address, script)
    assert status != 0
    assert "lost contact with another process" in text


def test_the_example(address):
    script = Path(__file__).parents[1] / "examples" / "distributed.py"
    results = finish(*(start(script, address, "2", number, "--rows=20000") for number in "01"))
    assert_succeed(results)
    assert "40,000 rows" in results[0][0]
