"""The kernels that `OVKRidgeCV` searches, and their tuning by evidence.

Every candidate is one kernel, (Matérn + linear)·(WWᵀ + diagonal), with some parameters held. So
one compiled gradient serves all candidates and folds, where `tune` would compile one for each.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.optimize import minimize

from .._base import checks
from .._base.programs import program
from .._base.pytree import Node, static
from .._data.dataset import Dataset
from .._kernels.dot import Linear
from .._kernels.operator import Separable
from .._kernels.output import OutputKernel
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import Matern
from ..objectives import evidence

# All but "factor" are logarithms, and all are zero at a neutral guess for standardised data.
Params = dict[str, Any]

# A logarithm that switches its term off.
OFF = -40.0
# The least and greatest noise variance, relative to the signal's. The least keeps solves accurate.
NOISE_RANGE = (1e-7, 1e4)
# The noise variance to start from.
_NOISE = 0.1
_MAX_RANK = 8
# A tuning run ends after this many evaluations, or once two steps gain less log likelihood.
_MAX_EVALUATIONS, _LEAST_GAIN = 40, 0.3


class _Prior(NamedTuple):
    deviation: float
    low: float
    high: float


# Normal about zero. Those of "relevance" and "factor" keep many parameters from fitting noise.
_PRIORS = {
    "length": _Prior(3, -9, 7),
    "relevance": _Prior(1, -6, 6),
    "slope": _Prior(3, -12, 6),
    "offset": _Prior(3, -12, 10),
    "noise": _Prior(5, *np.log(np.divide(NOISE_RANGE, _NOISE))),
    "noises": _Prior(2, -5, 5),
    "gains": _Prior(2, -8, 5),
    "mean": _Prior(3, -8, 8),
    "factor": _Prior(1, -10, 10),
    "eta": _Prior(3, -8, 8),
}


class Family(Node):
    """The map from parameters to kernels. It takes NumPy arrays or tracers.

    Attributes:
        graph: the eigenvalues and eigenvectors of the task graph's Laplacian.
        inputs: how many inputs there are, the constant aside.
        pooled: whether tasks are too small for a scale, a noise level and an intercept of their
            own. X then ends in a column of ones, through which their offsets are shrunk.
    """

    graph: tuple[Any, Any] | None
    inputs: int = static()
    tasks: int = static()
    pooled: bool = static()

    @property
    def intercept(self) -> Any:
        return "shared" if self.pooled else True

    @property
    def basics(self) -> tuple[str, ...]:
        """The parameters that every candidate tunes."""
        names = ["noise", "length", "slope"]
        if self.pooled:
            names += ["offset"]
        elif self.tasks > 1:
            names += ["noises", "gains"]
        return tuple(names)

    def start(self) -> Params:
        """Independent tasks, and one lengthscale."""
        m = self.tasks
        shapes = {"relevance": self.inputs, "noises": m, "gains": m}
        params: Params = {name: np.zeros(shapes.get(name, ())) for name in _PRIORS}
        params["factor"] = np.zeros((m, min(m, _MAX_RANK)))
        return params | {"curve": np.zeros(()), "mean": np.array(OFF), "edges": np.array(OFF)}

    def lengthscales(self, params: Params) -> Any:
        xp = checks.namespace(params)
        return self.inputs**0.5 * xp.exp(params["length"] + params["relevance"])

    def linear(self, params: Params) -> Linear:
        xp = checks.namespace(params)
        lengths = self.inputs**0.5 * xp.exp(params["relevance"] - params["slope"] / 2)
        return Linear(xp.append(lengths, xp.exp(-params["offset"] / 2)) if self.pooled else lengths)

    def input(self, params: Params) -> ScalarKernel:
        xp = checks.namespace(params)
        lengths = self.lengthscales(params)
        curve = Matern(xp.append(lengths, 1.0) if self.pooled else lengths, nu=1.5)
        return curve * xp.exp(params["curve"]) + self.linear(params)

    def output(self, params: Params) -> OutputKernel:
        xp = checks.namespace(params)
        ones = xp.ones((self.tasks, 1))
        columns = [xp.exp(params["mean"] / 2) * ones, params["factor"]]
        diagonal = xp.exp(params["gains"])
        if self.graph is not None:
            # (I + L/η)⁻¹ at a mean diagonal of one, which takes the diagonal's place when on.
            values, vectors = self.graph
            spectrum, on = 1 / (1 + values * xp.exp(-params["eta"])), xp.exp(params["edges"])
            root = vectors * xp.sqrt(on * spectrum / spectrum.mean())[None]
            columns.append(xp.sqrt(diagonal)[:, None] * root)
            diagonal = diagonal * (1 - on)
        return OutputKernel.from_factor(xp.hstack(columns), diagonal)

    def kernel(self, params: Params) -> Separable:
        return Separable(self.input(params), self.output(params))

    def noise(self, params: Params) -> Any:
        """Each task's nλ, for weights that average one."""
        return _NOISE * checks.namespace(params).exp(params["noise"] + params["noises"])


@partial(program, optimize=False)
@jax.value_and_grad
def _evidence(params: Params, family: Family, data: Dataset) -> Array:
    lam = family.noise(params) / data.weights.sum()
    return evidence(family.kernel(params), data, lam, intercept=family.intercept)


def tuned(family: Family, start: Params, free: Iterable[str], data: Dataset, count: int) -> Params:
    """The most probable values of the `free` parameters, given `count` observed entries."""
    names = sorted(set(free))
    sizes = [start[name].size for name in names]
    deviation, low, high = np.repeat([_PRIORS[name] for name in names], sizes, 0).T
    # L-BFGS does best when all curvatures are alike. A parameter that acts on one input or one
    # task of many has a small share of the likelihood's.
    unit = np.repeat([size**0.25 for size in sizes], sizes)
    best, trail = (np.inf, start), []

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        x = z * unit
        parts = zip(names, np.split(x, np.cumsum(sizes)[:-1]), strict=True)
        params = start | {name: part.reshape(start[name].shape) for name, part in parts}
        value, grad = _evidence(params, family, data)
        value = float(value) + np.sum((x / deviation) ** 2) / (2 * count)
        slope = np.concatenate([np.ravel(grad[name]) for name in names]) + x / deviation**2 / count
        if not np.isfinite(value + slope.sum()):
            # The solve failed. A higher value makes the line search step back.
            return (best[0] + 1 if best[0] < np.inf else 0.0), np.zeros_like(z)
        if value < best[0]:
            best = value, params
        return value, slope * unit

    def stop_when_level(_: Any) -> None:
        trail.append(best[0])
        if len(trail) > 2 and (trail[-3] - trail[-1]) * count < _LEAST_GAIN:
            raise StopIteration

    minimize(
        objective,
        np.clip(np.concatenate([start[name].ravel() for name in names]), low, high) / unit,
        jac=True,
        method="L-BFGS-B",
        bounds=np.c_[low / unit, high / unit],
        callback=stop_when_level,
        options={"maxfun": _MAX_EVALUATIONS, "maxcor": 20, "maxls": 8},
    )
    return best[1]
