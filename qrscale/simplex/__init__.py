"""The batched simplex: a solver of its own, and the exact finish of the others."""
