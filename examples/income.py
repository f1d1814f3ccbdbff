"""The mean minimises squared loss and the median absolute loss: US incomes in 1995."""

import matplotlib.pyplot as plt
import numpy as np
from common import read, save

import qrscale

brackets = read("income_1995")
brackets["income"] = 1000 * brackets.income_thousands / brackets.returns
mean = np.average(brackets.income, weights=brackets.returns)
(median,) = qrscale.rq("income ~ 1", brackets, weights="returns", weight_type="frequency").coef
print(f"mean: ${mean:,.0f}")
print(f"median: ${median:,.0f}, in {brackets.bracket[abs(brackets.income - median).idxmin()]}")

guesses = np.linspace(10_000, 50_000, 401)
errors = brackets.income.to_numpy() - guesses[:, None]
figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
losses = [("squared", errors**2, "mean", mean), ("absolute", abs(errors), "median", median)]
for ax, (kind, loss, name, best) in zip(axes, losses, strict=True):
    ax.plot(guesses, np.average(loss, axis=1, weights=brackets.returns))
    ax.axvline(best, color="0.35", linestyle="--")
    ax.set(xlabel="one income for all returns, in dollars", ylabel=f"mean {kind} error")
    ax.set_title(f"least at the {name}, {best:,.0f}")
save(figure, "income")
