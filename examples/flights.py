"""The pictures of the README and the tutorial: flights from New York in 2013."""

import matplotlib.pyplot as plt
import numpy as np
from common import read, save

import qrscale

flights = read("flights_sample")
mainland = flights.query("distance < 3000")
grid = np.arange(1, 20) / 20

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
qrscale.rq("air_time ~ distance", mainland, [0.05, 0.5, 0.95]).plot_lines(ax=left)
left.set(title="Quantiles of flying time", xlabel="miles", ylabel="minutes in the air")
qrscale.rq("air_time ~ distance", mainland, grid).plot("distance", ax=right)
right.set(title="The slope at each quantile", ylabel="minutes per mile")
right.legend()
save(figure, "readme")

fit = qrscale.rq("arr_delay ~ dep_delay + I(distance / 1000) + origin", flights, grid)
save(fit.plot()[0].figure, "tutorial_coefficients")

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
by_hour = qrscale.rq("arr_delay ~ bs(hour, df=4)", flights, [0.1, 0.5, 0.75, 0.9])
by_hour.plot_lines(ax=ax).set_ylim(-60, 150)
save(figure, "tutorial_lines")
