"""Values computed by R's quantreg, with the data they were computed from."""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import qrscale

SMALL = (
    "engel",
    "engel_weighted",
    "engel_frequency",
    "stackloss",
    "barro",
    "cps1988_2k",
    "cps_wages_2k",
    "cps_wages_2k_weighted",
)
LARGE = ("cps1988", "diamonds", "flights", "cps_wages", "cps_wages_weighted")


class Reference(NamedTuple):
    values: dict  # the JSON file
    data: pd.DataFrame
    weights: np.ndarray | None

    def fit(self, tau=None, *, formula=None, **options):
        """Fit the reference model, by default at all of its quantiles."""
        if self.weights is not None:
            options.update(weights=self.weights, weight_type=self.values["weights"]["kind"])
        tau = self.values["taus"] if tau is None else tau
        return qrscale.rq(formula or self.values["formula_py"], self.data, tau=tau, **options)


@cache
def load_reference(shared, name):
    """Load a model by name. The result is cached, so leave it unchanged."""
    values = json.loads((shared / "reference" / f"{name}.json").read_text())
    data = pd.read_csv(shared / "data" / values["data"], engine="pyarrow")
    weights = values["weights"] and np.asarray(data.eval(values["weights"]["py"]), float)
    return Reference(values, data, weights)
