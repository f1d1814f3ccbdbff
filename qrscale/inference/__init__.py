"""Standard errors, tests and resampling, on NumPy arrays."""
