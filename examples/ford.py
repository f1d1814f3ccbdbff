"""A median line passes through as many points as it has coefficients: eight Fords of 1993."""

import matplotlib.pyplot as plt
from common import read, save

import qrscale

cars = read("ford_cars")
fit = qrscale.rq("price ~ horsepower", cars)
on_line = cars[abs(fit.residuals) < 1e-9]
print("intercept {:.6f}, slope {:.6f}".format(*fit.coef))
print(f"the line passes through {len(on_line)} cars:\n{on_line}")

figure, ax = plt.subplots(figsize=(5, 3.5), layout="constrained")
fit.plot_lines(ax=ax)
ax.plot(on_line.horsepower, on_line.price, "o", color="C1")
save(figure, "ford")
