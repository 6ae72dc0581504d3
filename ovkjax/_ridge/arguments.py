"""The arguments that `fit` and its relatives share, and their warning for a failed solve."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks, devices
from .._base.linalg import symmetrize
from .._base.programs import is_eager, program
from .._base.pytree import Node, static
from .._base.sharding import Shards
from .._data.dataset import Dataset
from .._data.weights import Weights
from .._gram.build import check_pair, origin_for, pair_conditions
from .._gram.operators import Gram
from .._kernels.operator import Kernel
from .._loss import Loss, read_loss
from .._solvers import limits, policy
from .._solvers.intercept import Intercept, read_intercept
from .._solvers.options import Options, Solver, read_solver
from .._solvers.route import Route, SolveInfo
from .._solvers.sizes import Sizes
from .noise import matrix_conditions
from .problem import Problem


class Settings(Node):
    solver: Solver
    intercept: Intercept
    loss: Loss
    seed: Array | None
    shards: Shards
    correlated: bool = static(default=False)  # whether the call's λ is a matrix

    @property
    def options(self) -> Options:
        return self.solver._options

    @property
    def key(self) -> Array:
        return jax.random.key(0) if self.seed is None else self.seed

    @property
    def memory(self) -> int:
        return policy.storage(self.options, devices.current())

    def gram(self, kernel: Kernel, data: Dataset) -> Gram:
        return self.solver._gram(kernel, data, self.memory, self.shards, self.key)

    def route(self, gram: Gram, weights: Weights, **use: Any) -> Route:
        """The policy's choice. `use` says what the problem is for, in the fields of `Sizes`."""
        sizes = Sizes.of(gram, weights, self.intercept)._replace(**use)
        return policy.choose(sizes, self.options, devices.current())

    def pose(self, gram: Gram, weights: Weights, shift: Array, **use: Any) -> Problem:
        route = self.route(gram, weights, uniform=not shift.ndim and weights.tasks is None, **use)
        return Problem.pose(gram, weights, self.intercept, route, self.key, shift)


def read_settings(
    kernel: Kernel, data: Dataset, solver: Any, intercept: Any, loss: Any, key: Any
) -> Settings:
    """Check the arguments that every entry point shares."""
    check_pair(kernel, data)
    checks.fixed(intercept, "intercept")
    loss, solver, intercept = read_loss(loss), read_solver(solver), read_intercept(intercept)
    if not checks.is_traced(data):
        loss._check(data, intercept)
    solver._check(kernel, data)
    shards = Shards.of(data.X, mesh=solver._options.mesh)
    return Settings(solver, intercept, loss, checks.read_key(key), shards)


def localized(kernel: Kernel, data: Dataset, settings: Settings) -> tuple[Dataset, Settings, Any]:
    """The data and the settings as programs take them, and the origin of their inputs, or None."""
    origin = origin_for(kernel, data)
    return data._from(origin), settings._replace(solver=settings.solver._for(data, origin)), origin


def read_lams(lams: Any, data: Dataset, name: str) -> Any:
    """Positive values in the data's precision. A traced one that is not positive becomes NaN."""
    lams = checks.read_floats(lams, name)
    checks.require([checks.positive(lams, name)])
    with np.errstate(over="ignore"):
        lams = lams.astype(data.X.dtype)
    holds = (lams >= np.finfo(lams.dtype).tiny) & (lams < np.inf)
    checks.require([(holds, f"{name} is outside the range of {lams.dtype}.")])
    if not checks.is_traced(lams):
        return lams
    return lams * jnp.where((lams > 0) & (lams < np.inf), 1, jnp.nan).astype(lams.dtype)


def read_lam(lam: Any, data: Dataset, *, scalar: bool = False) -> Any:
    lam = checks.read_floats(lam, "lam")
    if lam.shape != () and (scalar or lam.shape != (data.num_tasks,)):
        m = data.num_tasks
        allowed = "a scalar" if scalar else f"a scalar, one a task, ({m},), or a matrix, ({m}, {m})"
        raise ValueError(
            f"lam must be {allowed}; got shape {lam.shape}. For a grid, use ovk.sweep or jax.vmap."
        )
    return read_lams(lam, data, "lam")


def read_noise(lam: Any, data: Dataset, settings: Settings) -> tuple[Any, Settings]:
    """A λ that may be a matrix, and settings that say whether it is."""
    lam = checks.read_floats(lam, "lam")
    if lam.shape != (data.num_tasks,) * 2:
        return read_lam(lam, data), settings
    what, remedy = "A matrix lam is the covariance of a row's noise", "one lam for each task"
    if not settings.loss._is_squared:
        raise ValueError(
            f"{what}, so it needs the squared loss, not {settings.loss._name}. Give {remedy}."
        )
    if data.task is not None:
        raise ValueError(
            f"{what}, but in the per-task layout a row has one output. Give {remedy}, or Y as an "
            "(n, m) table with NaN in its gaps, and no task=."
        )
    if data._scales is not None:
        raise ValueError(
            f"{what}, so it takes a weight for each row, and no entry weights. Give weights of "
            f"shape (n,), or {remedy}."
        )
    with np.errstate(over="ignore"):
        lam = lam.astype(data.X.dtype)
    checks.require(matrix_conditions(lam))
    if checks.is_traced(lam):
        lam = checks.poison(lam, matrix_conditions(lam))
    return symmetrize(lam), settings._replace(correlated=True)


def read_amplitude(amplitude: Any, data: Dataset) -> Any:
    amplitude = read_lams(amplitude, data, "amplitude")
    if amplitude.ndim:
        raise ValueError("amplitude is one number. The output kernel scales each task.")
    return amplitude


def guarded(value: Any, kernel: Kernel, data: Dataset) -> Any:
    """The value, or NaN if the kernel or the data are traced and invalid.

    Each entry point passes its λ through this, and nothing behind it checks again. An eager call
    has raised for such input already.
    """
    return value if is_eager(kernel, data) else _guarded(value, kernel, data)


@program
def _guarded(value: Array, kernel: Kernel, data: Dataset) -> Array:
    return checks.poison(value, pair_conditions(kernel, data))


def explain_failure(info: SolveInfo, settings: Settings) -> str:
    """Why a concrete solve, or the worst of several, did not converge, and what to do."""
    failed = ~np.asarray(info.converged)
    residual, steps = (np.asarray(v)[failed].max() for v in (info.residual, info.iterations))
    single = residual.dtype == np.float32
    wider = ", or use float64 data with jax_enable_x64" if single else ""
    met = residual <= (settings.options.tol or limits.TOLERANCES[residual.itemsize][1])
    if not settings.loss._is_squared and not (met and settings.options.method == "nystrom"):
        name = settings.loss._name
        hint = " Check that the loss is smooth, convex and bounded below." * (name == "custom")
        return (
            f"Newton's method for the {name} loss ended with a residual of {residual:.1e}, in "
            f"{residual.dtype} precision. Raise lam{wider}.{hint}"
        )
    if steps >= settings.options.max_iter:
        centered = settings.options.method == "nystrom"
        larger = "Nystrom's max_iter" if centered else "CG's max_iter or rank"
        hint = f" If the residual stops falling, float32 precision is the limit: raise lam{wider}."
        return (
            f"the residual was {residual:.1e} after all {steps} iterations. "
            f"Raise lam, or {larger}.{hint if single else ''}"
        )
    crowded = ""
    if settings.options.method == "nystrom":
        crowded = "Centers that it cannot tell apart act as fewer: spread them out, or use fewer. "
    if met:
        offset = "" if settings.intercept.fitted else "Pass intercept=True if Y is far from zero. "
        return (
            f"the residual is {residual:.1e} overall, but {residual.dtype} precision leaves some "
            f"task too inexact on the scale of its own targets. {offset}{crowded}Raise lam, put "
            f"the inputs, outputs and weights on similar scales{wider}."
        )
    return (
        f"the residual stalled at {residual:.1e}. The system is too ill-conditioned for "
        f"{residual.dtype} precision, or the kernel is not finite and positive semidefinite. "
        f"{crowded}Raise lam or the solver's tol{wider}."
    )


def warn_if_failed(info: SolveInfo, settings: Settings) -> None:
    if not checks.is_traced(info) and not np.asarray(info.converged).all():
        message = f"The solve did not converge: {explain_failure(info, settings)}"
        checks.warn(message, checks.ConvergenceWarning)
