"""How the simplex method's pivots grow with the size of 69 Netlib problems."""

import matplotlib.pyplot as plt
import numpy as np
from common import read, save

import qrscale

problems = read("netlib_iterations")
size = problems.m + problems.n
X = np.column_stack([np.full(len(size), np.log(2)), np.log(size)])
y = np.log(problems.iterations)
fits = {"least squares": np.linalg.lstsq(X, y)[0], "median": qrscale.fit(X, y).coef}

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
ax.loglog(size, problems.iterations, ".", color="0.5")
ends = np.array([size.min(), size.max()])
for (name, (alpha, beta)), style in zip(fits.items(), ["--", "-"], strict=True):
    law = f"{2**alpha:.3f} (m + n)^{beta:.3f}"
    print(f"{name}: alpha = {alpha:.5f}, beta = {beta:.5f}, so T = {law}")
    ax.plot(ends, 2**alpha * ends**beta, style, label=f"{name}: {law}")
ax.set(xlabel="constraints and variables, m + n", ylabel="pivots")
ax.legend()
save(figure, "netlib")
