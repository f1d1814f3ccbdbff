"""One model of each kind. Run as a script, it writes the model file beside it."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import qrscale

KEPT = Path(__file__).with_name("model_1.json")
TAU = [0.1, 0.5, 0.9]
MANY_TERMS = (
    "log(y) ~ bs(x, df=4) + scale(z) * kind + size + I(z > z.mean()) + day + C(day.dt.month) | firm"
)

row = np.arange(240)
DATA = pd.DataFrame(
    {
        "x": 1 + row * 37 % 241 / 60,
        "z": row * 23 % 251 / 80 - 1,
        "kind": np.resize(["b", "a", "c"], len(row)),
        "size": pd.Categorical.from_codes(row // 3 % 2, ["small", "large"], ordered=True),
        "day": pd.Timestamp("2022-01-01", tz="Europe/Paris") + pd.to_timedelta(row * 7 % 80, "D"),
        "firm": row // 5 % 4,
        "w": row % 5,
        "person": [f"person {i}" for i in row],
    },
    index=[f"case {i}" for i in row],
)
DATA["d"] = DATA.z + row**2 % 97 / 100
DATA["y"] = 6 + DATA.x + DATA.z + row**3 % 257 / 101
X, Y = np.column_stack([np.ones(len(row)), DATA.x, DATA.z]), DATA.y.to_numpy()
# The last column repeats the second in the fitted rows, but not in all of the new ones.
TWICE, APART = np.c_[X, X[:, 1]], np.c_[X, X[:, 1] + (row % 50 == 0)]
GAPS = DATA.assign(x=DATA.x.mask(row == 5))
NO_CELL = DATA[(DATA.kind != "a") | (DATA.firm != 1)]


def estimator(name, **options):
    from qrscale import sklearn

    return getattr(sklearn, name)(quantile=TAU, **options).fit(DATA[["x", "z"]], Y)


def rq(formula, data=DATA, **options):
    return lambda: qrscale.rq(formula, data, TAU, **options)


# How to make each, and the new data to predict.
FITS = {
    "arrays": (lambda: qrscale.fit(X, Y, 0.3, DATA.w), X),
    "frame": (lambda: qrscale.fit(DATA[["z", "x"]], DATA.y, TAU), DATA),
    "collinear": (lambda: qrscale.fit(TWICE, Y, TAU), APART),
    "sparse": (lambda: qrscale.fit(csr_array(TWICE), Y, TAU), csr_array(APART)),
    "many terms": (rq(MANY_TERMS, GAPS), GAPS),
    "slopes by level": (rq("y ~ z | firm[x] + kind", weights="w"), DATA),
    "effects alone": (rq("y ~ 1 | kind"), DATA),
    "curve": (rq("y ~ s(x, shape='increasing', penalty=1) + lag(z)"), DATA),
    "lasso": (rq("y ~ x + kind * C(firm)", NO_CELL, penalty=1), DATA),
    "refit": (lambda: qrscale.fit(np.c_[X, row % 2], Y, TAU, penalty=9).refit(), np.c_[X, row]),
    "constraints": (rq("y ~ x + z", constraints="x + z <= 1.5"), DATA),
    "joint": (rq("y ~ x + z", joint="composite"), DATA),
    "censored": (rq("y ~ x + z", censored=(None, 12)), DATA),
    "instrumented": (lambda: qrscale.iv("y ~ x + [d ~ z]", DATA, TAU), DATA),
    "streamed": (rq("y ~ poly(x, 2) + kind * C(firm)", NO_CELL, stream=True), DATA),
    "stack": (lambda: qrscale.fit_batch(TWICE, np.array([Y, -Y]), TAU), APART),
    "path": (lambda: qrscale.lasso_path(X, Y, TAU, [10, 0]), X),
    "windows": (lambda: qrscale.rolling(X, Y, TAU, 100, 70), X),
    "groups": (rq("y ~ x + kind", NO_CELL, by=["firm", "size"], weights="w"), DATA),
    "lasso by group": (rq("y ~ x + kind", NO_CELL, by="firm", penalty=1), DATA),
    "effects by group": (rq("y ~ x | kind", GAPS, by="size"), DATA),
    "calibrated": (lambda: rq("y ~ x", DATA[:99], by="kind")().calibrate(DATA[99:]), DATA),
}
OTHERS = {
    "expectile": (lambda: qrscale.expectile(TWICE, Y, TAU), APART),
    "process": (lambda: qrscale.process(DATA[["x", "z"]][:40], Y[:40]), DATA, TAU),
    "estimator": (lambda: estimator("QuantileRegressor", alpha=0.01), DATA[["x", "z"]]),
    "chosen": (
        lambda: estimator("QuantileRegressorCV", cv=[(row[99:], row[:99])]),
        DATA[["x", "z"]],
    ),
}


if __name__ == "__main__":
    fit = FITS["many terms"][0]()
    fit.calibrate(DATA).save(KEPT, fit.summary())
