"""Learning the output kernel under a penalty."""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import lapack
from .._base.autodiff import known_value
from .._base.devices import require_room
from .._base.linalg import divide, mm
from .._base.programs import program
from .._base.pytree import Node
from .._data.dataset import Dataset
from .._kernels.custom import shaped
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.task_matrix import TaskMatrix
from .._optimize import loop
from .._optimize.objective import Evaluation, Objective
from .._optimize.optimum import ONCE, at_optimum
from .._ridge.arguments import Settings, guarded, read_lam, read_settings
from .._ridge.job import run_job
from .._ridge.model import Model
from .._ridge.newton import NewtonFit
from .._ridge.padding import padded
from .._solvers.options import Solver
from ..penalties import Penalty, TraceInverse
from .profiles import MarginProfile, Profile, SquaredProfile

# About how many solves one run takes, for the choice of solver.
_SOLVES = 20
# A pass with few columns costs as much as one with this many.
_LEAST_COLUMNS = 20
# About how many matrices of B's size a run holds. Most are L-BFGS's memory.
_COPIES = 100


class Learned(Node):
    """The result of `learn_output_kernel`.

    Attributes:
        kernel: the kernel with the learned B, scaled to ρ(B) = 1.
        model: its fit.
        objective: J(B), the regularised loss of that fit.
        gap: a bound on how far `objective` is above the least there is. NaN for `Rank`.
        converged: whether the tolerance was met, and the final solve converged.
        history: the best objective after each step. Traced, it is padded with NaN to `max_steps`.
        steps: the number of steps.
    """

    kernel: Separable
    model: Model
    objective: Float[Array, ""]
    gap: Float[Array, ""]
    converged: Bool[Array, ""]
    history: Float[Array, " steps"]
    steps: Int[Array, ""]


class Goal(Node):
    penalty: Penalty
    schedule: loop.Schedule


def learn_output_kernel(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    penalty: Penalty | None = None,
    tol: float = 1e-3,
    optimizer: Any = None,
    max_steps: int = 200,
    progress: bool = True,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] = "squared",
    key: Array | None = None,
) -> Learned:
    """Minimise loss(f) + λ‖A^{1/2}V‖₂²·ρ(A⁻¹) over the function f and the coupling A.

    The scale of A cancels, so B = A⁻¹ is kept at ρ(B) = 1, which B = I meets. The learned B
    usually wants a larger λ than independent tasks do: choose it with `sweep(penalty=)`.

    It works under `jit`, and under `vmap` over `lam`. The kernel, the model and the objective
    have first derivatives, which are those of the optimum, to about the accuracy that `tol` gives
    B. They are NaN if the run did not converge. `gap` and `history` count as constants.

    A `KeyboardInterrupt` carries the best kernel so far, as its `kernel`.

    Args:
        kernel: a `Separable` kernel. Its output kernel is only the starting point.
        data, solver, intercept, loss, key: as in `fit`.
        lam: λ, a scalar.
        penalty: `TraceInverse()`, the default, `Schatten(q)` or `Rank(d)`, from `ovk.penalties`.
        tol: stop once the duality gap is this fraction of the objective. `Rank` has no gap, and
            stops once the gradient is that small, relative to the objective.
        optimizer: any optax optimiser. It minimises log J over a factor of B. The default is
            L-BFGS, at one solve a step.
        max_steps: the most steps. A run that ends short of `tol` keeps its best B, and warns.
        progress: whether a long eager run shows a progress bar.

    Example:
        >>> X = np.linspace(0, 6, 40)
        >>> data = ovk.dataset(X, np.c_[np.sin(X), -np.sin(X)])
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> learned = ovk.learn_output_kernel(kernel, data, lam=1e-2)
        >>> print(np.round(learned.kernel.output.matrix, 1))
        [[ 1. -1.]
         [-1.  1.]]
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    goal = read_goal(kernel, data, settings, penalty or TraceInverse(), tol, optimizer, max_steps)
    lam = guarded(read_lam(lam, data, scalar=True), kernel, data)
    run, use = partial(learn_on_all, progress=progress), learning(1, data.num_tasks)
    learned = run_job(run, kernel, data, settings, lam, goal, moving="output", **use)
    warn_if_unfinished(learned, goal)
    return learned


def learn_on_all(
    kernel: Kernel,
    data: Dataset,
    settings: Settings,
    lam: Array,
    goal: Goal,
    progress: bool = False,
) -> Learned:
    rows = padded(
        kernel._replace(output=_free(data)), data, settings, **learning(1, data.num_tasks)
    )
    profile = pose_profile(kernel, rows, None, lam, settings, goal)
    learned = learn(kernel, rows, profile, lam, settings, goal, progress)
    return learned._replace(model=learned.model._without_padding(data, rows))


def _free(data: Dataset) -> OutputKernel:
    """A full matrix, as the B to be learned is, for the policy to look at."""
    return OutputKernel._holding(np.eye(data.num_tasks, dtype=data.X.dtype))


def learning(lams: int, m: int) -> dict[str, Any]:
    """How runs at so many λ use their problem."""
    return {"solves": _SOLVES * lams, "columns": _SOLVES * lams * max(m, _LEAST_COLUMNS)}


def read_goal(
    kernel: Kernel,
    data: Dataset,
    settings: Settings,
    penalty: Any,
    tol: Any,
    optimizer: Any,
    max_steps: Any,
) -> Goal:
    if not isinstance(kernel, Separable):
        raise ValueError(
            f"Learning A under a penalty needs one Separable kernel, and a {type(kernel).__name__} "
            "has no single A. Use ovk.tune, which learns any kernel's parameters."
        )
    if not (settings.loss._is_squared or settings.loss._on_labels):
        raise ValueError(
            f"The duality gap is not known for the {settings.loss._name} loss. Use ovk.tune with "
            'objective="holdout" and penalty=.'
        )
    if settings.options.method == "nystrom":
        raise ValueError(
            "Nystrom is another estimator, to which the duality gap does not apply. Learn A with "
            'CG, on a subsample if need be, or use ovk.tune with objective="holdout".'
        )
    if not isinstance(penalty, Penalty):
        raise ValueError(
            f"penalty must be TraceInverse(), Schatten(q) or Rank(d), from ovk.penalties; "
            f"got {penalty!r}."
        )
    m = kernel.output.num_tasks
    penalty._check(m)
    remedy = "Learn it for fewer tasks, such as Y's leading principal components."
    require_room("The B to learn", (m, m), data.X.dtype, _COPIES, remedy)
    return Goal(penalty, loop.read_schedule(optimizer, tol, max_steps))


def warn_if_unfinished(learned: Learned, goal: Goal) -> None:
    # Without their derivatives, the results of an eager `grad` are concrete.
    loop.warn_unless_converged(
        lax.stop_gradient(learned), goal.schedule, "Learning the output kernel"
    )


@program
def pose_profile(
    kernel: Kernel, data: Dataset, n: Array | None, lams: Array, settings: Settings, goal: Goal
) -> Profile:
    """The work that serves every λ and every B. `n` replaces the data's own total weight."""
    assert isinstance(kernel, Separable)
    n = data.weights.sum() if n is None else n
    gram = settings.gram(kernel, data)
    gram = gram.with_output(TaskMatrix(jnp.eye(data.num_tasks, dtype=n.dtype)))
    if not settings.loss._is_squared:
        return MarginProfile(n, jnp.ones_like(n), NewtonFit(gram, data._weights, data.Y, settings))
    least = n * lams.min() / data.num_tasks  # no eigenvalue of B will exceed m
    problem = settings.pose(gram, data._weights, least, **learning(lams.size, data.num_tasks))
    return SquaredProfile.of(problem, data.Y, n, goal.schedule.tol / 100, least)


class _Objective(Objective):
    profile: Profile
    shift: Array
    penalty: Penalty
    kernel: Kernel

    def meaning(self, factor: Array) -> dict[str, Any]:
        output = OutputKernel._holding(self.penalty._matrix(factor))
        return {"kernel": self.kernel._replace(output=output)}

    def evaluate(self, factor: Array, extra: tuple[Any, Array]) -> Evaluation:
        B, pullback = jax.vjp(self.penalty._matrix, factor)
        upper, slack, gradient, solved, start = self.profile.bracket(B, self.shift, extra[0])
        # f is optimal for B, so J's gradient is the regulariser's at a fixed f: no second solve.
        level = jnp.maximum(upper - slack, jnp.finfo(upper.dtype).tiny)
        (grad,) = pullback(gradient / level)
        support = self.penalty._support(-gradient)
        if support is None:
            gap, distance = jnp.nan * upper, jnp.linalg.norm(grad) * jnp.linalg.norm(factor)
        else:
            gap = jnp.maximum(support + jnp.sum(B * gradient), 0) + slack
            distance = gap / level
        value, area = jnp.where(solved, jnp.log(level), jnp.nan), self.profile.unit**2
        return Evaluation(value, grad, distance, upper * area, (start, gap * area))


@program
def _start(kernel: Separable, profile: Profile, lam: Array, goal: Goal) -> tuple[Array, loop.Run]:
    shift, cold = profile.n * lam, profile.cold_start()
    values, vectors = lapack.psd_eigh(kernel.output._resolve(lam.dtype).dense())
    # No step on a factor can raise its rank, so start from a full one.
    values = jnp.where(values[-1] > 0, jnp.maximum(values / values.mean(), 1e-2), 1)
    root = mm(vectors * jnp.sqrt(values)[None], vectors.T)

    def products() -> Array:
        B = mm(root, root)
        return -mm(B, mm(profile.bracket(B, shift, cold).gradient, B))

    factor = goal.penalty._start(root, products)
    run = loop.start(factor, (cold, jnp.full_like(lam, jnp.inf)), goal.schedule, lam.dtype)
    return shift, run


class _Optimum(NamedTuple):
    """What the best factor depends on, and where a solve near it may start."""

    objective: _Objective
    start: Any

    def exact(self, B: Array) -> tuple[Array, Array]:
        return self.objective.profile.exact(B, self.objective.shift, self.start)


def _gradient(factor: Array, optimum: _Optimum) -> Array:
    B, pullback = jax.vjp(optimum.objective.penalty._matrix, factor)
    value, gradient = optimum.exact(B)
    return pullback(divide(gradient, lax.stop_gradient(value)))[0]


def _least(inputs: tuple[_Optimum, Array, Array]) -> Array:
    """J at the best B, which may be held, since J is stationary there."""
    optimum, B, converged = inputs
    area = optimum.objective.profile.unit**2
    return optimum.exact(lax.stop_gradient(B))[0] * jnp.where(converged, area, jnp.nan)


@program
def _finish(
    kernel: Separable,
    data: Dataset,
    lam: Array,
    objective: _Objective,
    settings: Settings,
    best: Any,
) -> tuple[Model, Array]:
    factor, start, value, converged = best
    objective = objective._replace(shift=objective.profile.n * lam)
    optimum = _Optimum(objective, start)
    if objective.penalty._has_choice(len(factor)):
        factor = at_optimum(_gradient, factor, optimum, converged)
    B = objective.penalty._matrix(factor)
    solution = objective.profile.solve(B, objective.shift, start)
    kernel = kernel._replace(output=OutputKernel._holding(B))
    value = known_value(_least, (optimum, B, converged), value, ONCE)
    return Model._of(kernel, data, lam, solution, settings.loss._name), value


def learn(
    kernel: Kernel,
    data: Dataset,
    profile: Profile,
    lam: Array,
    settings: Settings,
    goal: Goal,
    progress: bool = False,
) -> Learned:
    held = lax.stop_gradient(profile)
    shift, run = _start(lax.stop_gradient(kernel), held, lax.stop_gradient(lam), goal)
    objective = _Objective(held, shift, goal.penalty, lax.stop_gradient(kernel))
    label = "Learning A" if progress else None
    if (rough := held.rough()) is not None:
        extra = run.at.extra
        run = run._replace(at=run.at._replace(extra=(rough.cold_start(), extra[1])))
        run = loop.minimize(objective._replace(profile=rough), run, goal.schedule, label)
        run = loop.resume(run, extra, goal.schedule)
    run = loop.minimize(objective, run, goal.schedule, label)
    start, gap = run.at.extra
    best = run.best, start, run.at.objective, run.converged
    with loop.offering_best(objective, run):
        objective = objective._replace(profile=profile)
        model, value = _finish(kernel, data, lam, objective, settings, best)
        converged = loop.all_of(run.converged, model.info.converged)
    return Learned(model.kernel, model, value, gap, converged, run.past(), run.steps)
