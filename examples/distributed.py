"""One regression on the rows of several processes. Start it once for each:

python examples/distributed.py 127.0.0.1:7711 2 0 &
python examples/distributed.py 127.0.0.1:7711 2 1
"""

import argparse

import jax
import numpy as np

import qrscale


def own_rows(process, rows):
    """Stands for reading this process's part of the data."""
    random = np.random.default_rng(process)
    X = np.column_stack([np.ones(rows), random.normal(size=(rows, 9))])
    return X, X.sum(1) + random.standard_t(3, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("coordinator", help="host:port of process 0")
    parser.add_argument("processes", type=int)
    parser.add_argument("process", type=int, help="this one's number, from 0")
    parser.add_argument("--rows", type=int, default=500_000, help="in each process")
    arguments = parser.parse_args()
    jax.distributed.initialize(
        arguments.coordinator,
        arguments.processes,
        arguments.process,
        coordinator_bind_address=arguments.coordinator,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )
    X, y = own_rows(arguments.process, arguments.rows)
    fit = qrscale.fit(X, y, [0.1, 0.5, 0.9], distributed=True)
    report = str(fit.summary())  # every process takes part in this too
    if arguments.process == 0:
        print(report)


if __name__ == "__main__":
    main()
