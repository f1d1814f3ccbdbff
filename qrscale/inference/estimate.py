"""What inference starts from."""

from dataclasses import dataclass, replace

import numpy as np

from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.sparsity import as_dense, is_sparse


@dataclass(frozen=True)
class Estimate:
    """An unpenalised fit, on a design without its collinear columns."""

    sample: Sample | Stream
    tau: np.ndarray  # (k,)
    coef: np.ndarray  # (k, rank)
    options: Options
    effects: np.ndarray | None = None  # (k, columns) of the sample's factors

    def dense(self) -> Estimate:
        """For the methods that hold all rows of a design in full."""
        if isinstance(self.sample, Stream) or not is_sparse(self.sample.X):
            return self
        return replace(self, sample=self.sample.redesigned(as_dense, self.sample.names))
