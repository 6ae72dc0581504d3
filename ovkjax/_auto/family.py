"""The kernels that `OVKRidgeCV` searches, and their tuning by evidence.

Most candidates are one kernel, (Matérn + linear)·(WWᵀ + diagonal), with some parameters held. So
one compiled gradient serves them all, where `tune` would compile one for each.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from .._base import checks
from .._base.programs import light, program
from .._base.pytree import Node, parameter, static
from .._data.dataset import Dataset
from .._evidence.exact import Evidence
from .._kernels.base import Parameter
from .._kernels.dot import Linear
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import Matern, Radial
from .._ridge.arguments import read_settings
from .._ridge.criterion import Case, pose_exactly
from .._ridge.fit import fit
from .._ridge.model import Model
from .._solvers.options import Direct
from .._validation.loo import leave_one_out

# All but "factor", "nu" and "leeway" are logarithms. Those that are tuned are zero at a neutral
# guess. "leeway" widens the prior of "relevance".
Params = dict[str, Any]

# A logarithm that switches its term off.
OFF = -40.0
# The least and greatest noise variance, relative to the signal's. The least keeps solves accurate.
NOISE_RANGE = (1e-7, 1e4)
# The noise variance to start from.
_NOISE = 0.1
_MAX_RANK = 8
# Above this many rows, optimising the gradient's program takes less time than it saves.
_OPTIMIZED = 256
# A tuning run ends after this many evaluations, or once two steps gain less log likelihood than
# this in all, or than that for each entry.
_MAX_EVALUATIONS, _LEAST_GAIN, _LEAST_EACH = 40, 0.3, 2e-4


class _Prior(NamedTuple):
    deviation: float
    low: float
    high: float


# Normal about zero. Those of "relevance" and "factor" keep many parameters from fitting noise.
_PRIORS = {
    "length": _Prior(3, -9, 7),
    "relevance": _Prior(0.5, -6, 6),
    "slope": _Prior(3, -12, 6),
    "offset": _Prior(3, -12, 10),
    "noise": _Prior(5, *np.log(np.divide(NOISE_RANGE, _NOISE))),
    "noises": _Prior(2, -5, 5),
    "gains": _Prior(2, -8, 5),
    "mean": _Prior(3, -8, 8),
    "factor": _Prior(1, -10, 10),
    "eta": _Prior(3, -8, 8),
    "own": _Prior(3, -12, 5),
    "own_length": _Prior(3, -7, 7),
}


class _AnyMatern(Radial):
    """`Matern` with a traced ν, so that all three share their programs."""

    nu: Parameter = parameter("positive", default=1.5)

    def _profile(self, r2: Array) -> Array:
        s = jnp.where(r2 > 0, jnp.sqrt(2 * self.nu * jnp.where(r2 > 0, r2, 1)), 0)
        return (1 + (self.nu > 1) * s + (self.nu > 2) * s * s / 3) * jnp.exp(-s)


def public(tree: Any) -> Any:
    """A kernel or a model, with `Matern` for each stand-in."""

    def stands_in(node: Any) -> bool:
        return isinstance(node, _AnyMatern)

    def swap(node: Any) -> Any:
        return Matern(node.lengthscale, nu=float(node.nu)) if stands_in(node) else node

    return jax.tree.map(swap, tree, is_leaf=stands_in)


class Family(Node):
    """The map from parameters to kernels. It takes NumPy arrays or tracers.

    Attributes:
        graph: the eigenvalues and eigenvectors of the task graph's Laplacian.
        inputs: how many inputs there are, the constant aside.
        pooled: whether tasks are too small for a scale, a noise level and an intercept of their
            own. X then ends in a column of ones, through which their offsets are shrunk.
        targets: how many each task has. Task t's target j counts as the task t·targets + j.
        own: whether each task adds a Matérn term of its own, with another lengthscale.
        apart: whether the tasks are independent, and known to be so by the solvers.
    """

    graph: tuple[Any, Any] | None
    inputs: int = static()
    tasks: int = static()
    pooled: bool = static()
    targets: int = static(default=1)
    own: bool = static(default=False)
    apart: bool = static(default=False)

    @property
    def intercept(self) -> Any:
        return "shared" if self.pooled else True

    @property
    def levels(self) -> int:
        """How many noise levels there are."""
        return self.targets if self.pooled else self.tasks

    def _each(self, logs: Any) -> Any:
        return checks.namespace(logs).exp(logs)[np.arange(self.tasks) % self.levels]

    @property
    def basics(self) -> tuple[str, ...]:
        """The parameters that every candidate tunes."""
        names = ["noise", "length", "slope"]
        if self.pooled:
            names += ["offset"]
        if self.levels > 1:
            names += ["noises", "gains"]
        return tuple(names)

    def start(self) -> Params:
        """Independent tasks, and one lengthscale."""
        m = self.tasks
        shapes = {"relevance": self.inputs} | dict.fromkeys(("noises", "gains", "own"), self.levels)
        params: Params = {name: np.zeros(shapes.get(name, ())) for name in _PRIORS}
        params["factor"] = np.zeros((m, min(m, _MAX_RANK)))
        params["nu"], params["leeway"] = np.array(1.5), np.array(1.0)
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
        curve = _AnyMatern(xp.append(lengths, 1.0) if self.pooled else lengths, params["nu"])
        return curve * xp.exp(params["curve"]) + self.linear(params)

    def output(self, params: Params) -> OutputKernel:
        xp = checks.namespace(params)
        diagonal = self._each(params["gains"])
        means = np.tile(np.eye(self.targets), (self.tasks // self.targets, 1))
        if self.pooled:
            means = xp.sqrt(diagonal)[:, None] * means
        columns = [xp.exp(params["mean"] / 2) * means, params["factor"]]
        if self.graph is not None:
            # (I + L/η)⁻¹ at a mean diagonal of one, which takes the diagonal's place when on.
            values, vectors = self.graph
            spectrum, on = 1 / (1 + values * xp.exp(-params["eta"])), xp.exp(params["edges"])
            root = vectors * xp.sqrt(on * spectrum / spectrum.mean())[None]
            columns.append(xp.sqrt(diagonal)[:, None] * root)
            diagonal = diagonal * (1 - on)
        return OutputKernel.from_factor(xp.hstack(columns), diagonal)

    def kernel(self, params: Params, output: OutputKernel, scales: Any = 1.0) -> Kernel:
        """With this output kernel, for targets that are divided by `scales`."""
        if self.apart:
            output = OutputKernel.from_diagonal(output.parameters["diagonal"])
        kernel = Separable(self.input(params), output)
        if not self.own:
            return kernel
        lengths = self.lengthscales(params) * checks.namespace(params).exp(params["own_length"])
        own = OutputKernel.from_diagonal(self._each(params["own"]) / scales**2)
        return kernel + Separable(_AnyMatern(lengths, params["nu"]), own)

    def noise(self, params: Params) -> Any:
        """Each task's nλ, for weights that average one."""
        return _NOISE * self._each(params["noise"] + params["noises"])


def _posed(params: Params, family: Family, data: Dataset) -> tuple[Kernel, Dataset, Array]:
    lam = family.noise(params) / data.weights.sum()
    return family.kernel(params, family.output(params)), data, lam


@jax.value_and_grad
def _slope(params: Params, family: Family, data: Dataset) -> Array:
    kernel, _, lam = _posed(params, family, data)
    settings = read_settings(kernel, data, None, family.intercept, "squared", None)
    value, info, _ = Evidence().examine(Case(kernel, data, lam, settings))
    return value * jnp.where(info.converged, 1, jnp.nan).astype(value.dtype)


_SLOPES = light(_slope), program(_slope)


def _evidence(params: Params, family: Family, data: Dataset) -> tuple[Array, Params]:
    return _SLOPES[len(data.X) > _OPTIMIZED](params, family, data)


@light
def fitted(params: Params, family: Family, data: Dataset) -> Model:
    return fit(*_posed(params, family, data), solver=Direct(), intercept=family.intercept)


@light
def left_out(params: Params, family: Family, data: Dataset) -> tuple[Array, Array]:
    """Each entry's value by a fit without its row, and whether the solve converged."""
    kernel, _, lam = _posed(params, family, data)
    settings = read_settings(kernel, data, None, family.intercept, "squared", None)
    shift = lam * data.weights.sum()
    problem = pose_exactly(kernel, data, shift, settings)
    residuals, weights, info = leave_one_out(problem, data.Y, shift)
    return jnp.where(weights > 0, data.Y - residuals, 0), info.converged


def tuned(
    family: Family, starts: list[Params], free: Iterable[str], parts: list[tuple[Dataset, int]]
) -> Params:
    """The most probable values of the `free` parameters, given data sets and their entries' counts.

    Only the start with the best evidence is followed, unless tasks have terms of their own: there
    the best is the one whose new term does least, and it goes nowhere.
    """
    if starts[1:] and not family.own:
        values = [_evidence(one, family, parts[0][0])[0] for one in starts]
        starts = [starts[np.argmin(np.nan_to_num(values, nan=np.inf))]]
    return min((_descend(family, one, free, parts) for one in starts), key=itemgetter(0))[1]


def _descend(
    family: Family, start: Params, free: Iterable[str], parts: list[tuple[Dataset, int]]
) -> tuple[float, Params]:
    count = sum(entries for _, entries in parts)
    names = sorted(set(free))
    sizes = [start[name].size for name in names]
    deviation, low, high = np.repeat([_PRIORS[name] for name in names], sizes, 0).T
    deviation *= np.where(np.repeat(names, sizes) == "relevance", start["leeway"], 1)
    # L-BFGS does best when all curvatures are alike. A parameter that acts on one input or one
    # task of many has a small share of the likelihood's.
    unit = np.repeat([size**0.25 for size in sizes], sizes)
    best, trail = (np.inf, start), []

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        x = z * unit
        pieces = zip(names, np.split(x, np.cumsum(sizes)[:-1]), strict=True)
        params = start | {name: part.reshape(start[name].shape) for name, part in pieces}
        value, slope = np.sum((x / deviation) ** 2) / (2 * count), x / deviation**2 / count
        for data, entries in parts:
            own, grad = _evidence(params, family, data)
            value += entries / count * float(own)
            slope += entries / count * np.concatenate([np.ravel(grad[name]) for name in names])
        if not np.isfinite(value + slope.sum()):
            # The solve failed. A higher value makes the line search step back.
            return (best[0] + 1 if best[0] < np.inf else 0.0), np.zeros_like(z)
        if value < best[0]:
            best = value, params
        return value, slope * unit

    def stop_when_level(_: Any) -> None:
        trail.append(best[0])
        if len(trail) > 2 and trail[-3] - trail[-1] < max(_LEAST_GAIN / count, _LEAST_EACH):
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
    return best
