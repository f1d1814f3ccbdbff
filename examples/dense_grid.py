"""A dense grid of quantiles describes the whole conditional distribution."""

import matplotlib.pyplot as plt
import numpy as np
from common import save
from scipy.stats import gamma

import qrscale

rng = np.random.default_rng(0)


def simulate(n):
    x = rng.uniform(0, 4, n)
    return {"x": x, "y": 2 * x + (1 + x) * rng.gamma(3, size=n)}


fit = qrscale.rq("y ~ x", simulate(20_000), tau=np.arange(1, 100) / 100)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")

x, y = np.array([[0.5], [2], [3.5]]), np.linspace(0, 50, 400)
law, truth = fit.distribution({"x": x[:, 0]}), gamma(3, loc=2 * x, scale=1 + x)
law.plot_density([f"x = {value:g}" for value in x.flat], ax=left)
left.plot(y, truth.pdf(y).T, ":", color="black", linewidth=1)
left.set(title="densities, with the truth dotted", xlim=(0, 50))
cdf_error = abs(law.cdf(y[None]) - truth.cdf(y)).max()

new = simulate(5000)
law = fit.distribution(new)
law.plot_calibration(new["y"], ax=right).set_title("calibration on new rows")
coverage = law.coverage(new["y"], 0.9)
print(f"largest error of the cdf: {cdf_error:.3f}; 90% intervals cover {coverage:.1%}")
save(figure, "distribution")
