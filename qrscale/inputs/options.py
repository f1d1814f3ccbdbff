"""How the members of a problem are to be solved, and what their solutions must satisfy."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a dataclass would resolve a lazy import, and the command's help load NumPy
    from qrscale.inputs.constraints import Constraints

METHODS = ("auto", "ipm", "smoothing", "simplex", "irls")
BACKENDS = ("auto", "jax", "numpy")
JOINT = (None, "noncrossing", "composite")


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


@dataclass(frozen=True)
class Options:
    method: str = "auto"
    backend: str = "auto"
    preprocess: bool = True
    tol: float | None = None
    progress: bool | None = None  # None: only in a terminal or a notebook
    joint: str | None = None
    constraints: Constraints | None = None

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_choice("backend", self.backend, BACKENDS)
        require_choice("joint", self.joint, JOINT)
        require_choice("preprocess", self.preprocess, (True, False))
        require_choice("progress", self.progress, (None, True, False))
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 < self.tol < 1):
            raise ValueError(f"tol must be None or a number between 0 and 1; got {self.tol!r}")

    @property
    def is_free(self) -> bool:
        """Whether each quantile is fitted alone, with any coefficients."""
        return self.joint is None and self.constraints is None

    @property
    def tied_columns(self) -> Any:
        """An index of those whose coefficients cannot be set to 0 on their own."""
        if self.joint:
            return slice(None)
        return slice(0) if self.constraints is None else self.constraints.matrix.any(axis=0)

    def with_columns(self, kept: Any) -> Options:
        """Where the other coefficients are 0."""
        if self.constraints is None:
            return self
        return replace(self, constraints=self.constraints.with_columns(kept))


ON_HOST = Options(backend="numpy", progress=False)  # for the small fits within other work
