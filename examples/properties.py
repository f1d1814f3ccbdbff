"""Equivariance, robustness, the counts of residuals, and duality, each checked on one sample."""

import matplotlib.pyplot as plt
import numpy as np
from common import save
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import qrscale

rng = np.random.default_rng(0)
n, p, tau = 41, 2, 0.3
X = np.column_stack([np.ones(n), rng.uniform(0, 10, n)])
y = X @ [1, 2] + 2 * rng.normal(size=n)
fit = qrscale.fit(X, y, tau)


def b(tau, y, X=X):
    return qrscale.fit(X, y, tau).coef


g, A = np.array([5, -1]), np.array([[1, 2], [3, 4]])
assert_allclose(b(tau, 3 * y), 3 * b(tau, y))
assert_allclose(b(tau, -3 * y), -3 * b(1 - tau, y))
assert_allclose(b(tau, y + X @ g), b(tau, y) + g)
assert_allclose(b(tau, y, X @ A), np.linalg.solve(A, b(tau, y)))
print("equivariance: the fit follows scale, sign, shift and a change of basis")

ones = X[:, :1]
assert_allclose(b(tau, np.log(y + 10), ones), np.log(b(tau, y + 10, ones)))
error = np.log(np.mean(y + 10)) - np.mean(np.log(y + 10))
print(f"a monotone map: the quantile commutes with log, and the mean misses by {error:.3f}")

side = np.sign(fit.residuals.round(9))
below, on, above = (np.count_nonzero(side == sign) for sign in (-1, 0, 1))
assert below <= n * tau
assert above <= n * (1 - tau)
assert on == p
print(f"counts: {below} below (at most {n * tau:g}), {on} on the line, {above} above")

# Rank scores are 1 above the line and 0 below; X'z = (1 - tau) X'1 fixes those on it.
target, z = (1 - tau) * X.sum(axis=0), (side > 0).astype(float)
z[side == 0] = np.linalg.solve(X[side == 0].T, target - X.T @ z)
assert_allclose(z, linprog(-y, A_eq=X.T, b_eq=target, bounds=(0, 1)).x, atol=1e-9)
assert_allclose(y @ z - (1 - tau) * y.sum(), fit.objective)
print(f"duality: both optima are {fit.objective:.6f}; rank scores on the line: {z[side == 0]}")

far_X, far_y = X.copy(), y.copy()
far_X[fit.residuals.argmin(), 1] = 60
far_y[np.argsort(fit.residuals)[-3:]] += 60
assert_allclose(b(tau, far_y), fit.coef)
slopes = fit.coef[1], b(tau, far_y)[1], b(tau, y, far_X)[1]
print("robustness: slope {:.3f}; with far y {:.3f}; with a far x {:.3f}".format(*slopes))

figure, axes = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
cases = {"three y moved far up": (X, far_y), "one x moved far out": (far_X, y)}
for ax, (title, (design, response)) in zip(axes, cases.items(), strict=True):
    qrscale.fit(design, response, tau).plot_lines(ax=ax).set(title=title, xlabel="x")
    ax.axline((0, fit.coef[0]), slope=fit.coef[1], color="black", linestyle=":", label="before")
    ax.legend()
save(figure, "robustness")
