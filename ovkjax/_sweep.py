"""Choosing λ by cross-validation."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ._base import checks
from ._base.programs import program
from ._base.pytree import Node
from ._base.tiles import map_batched
from ._data.dataset import Dataset
from ._data.splits import Folds, Splits, read_splits
from ._kernels.custom import shaped
from ._kernels.operator import Kernel
from ._learning.output import (
    Goal,
    learn,
    learn_on_all,
    learning,
    pose_profile,
    read_goal,
    warn_if_unfinished,
)
from ._loss import Loss
from ._ridge.arguments import (
    Settings,
    explain_failure,
    guarded,
    read_lams,
    read_settings,
    warn_if_failed,
)
from ._ridge.criterion import check_exact, pose_exactly, serves_fit
from ._ridge.fit import fit_checked
from ._ridge.job import run_job
from ._ridge.model import Model
from ._ridge.padding import padded
from ._solvers.options import Solver
from ._solvers.route import SolveInfo
from ._validation.scores import (
    Score,
    loo_score,
    over_splits,
    refit_scores,
)
from .penalties import Penalty

# An error that falls by less than this share over a grid's last step has nowhere left to go.
_LEVEL = 1e-4


class Path(Node):
    """The result of `sweep`.

    Attributes:
        lams: the grid, (L,).
        errors: the weighted mean loss per held-out entry, (L,). It is NaN where a solve failed.
        task_errors: the same for each task, (L, m). It is NaN for a task with nothing held out.
        lam: the best λ, or with `per_task` the best for each task. It is NaN if all failed.
        at_edge: whether a best λ is the least or the greatest of the grid. That warns, unless the
            error has levelled off there.
        info: each λ's solves, the worst over the splits.
        model: the fit to all the data at `lam`, or None without `refit`.
    """

    lams: Float[Array, " l"]
    errors: Float[Array, " l"]
    task_errors: Float[Array, "l m"]
    lam: Float[Array, " *m"]
    at_edge: Bool[Array, ""]
    info: SolveInfo
    model: Model | None


def sweep(
    kernel: Kernel,
    data: Dataset,
    lams: Any,
    *,
    cv: Any = 5,
    per_task: bool = False,
    refit: bool = True,
    penalty: Penalty | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] | Loss = "squared",
    key: Array | None = None,
) -> Path:
    """Cross-validate a grid of λ, and fit at the best.

    Every split keeps the shift nλ of the full data. So n folds equal leave-one-out, and both equal
    scikit-learn's at a fixed `alpha`. That differs from `fit(train, lam)`, whose n is smaller.

    Args:
        kernel, data, solver, intercept, loss, key: as in `fit`.
        lams: the grid, (L,).
        cv: "loo", which leaves out one row at a time, exactly, and needs a direct solve. Or a
            number of folds: whole rows, shuffled by a fixed seed, each task spread evenly. Or a
            list of concrete (train, test) pairs, of row indices or of (n, m) masks of entries.
            Or a scikit-learn splitter that needs no labels.
        per_task: choose a λ for each task. The tasks must be independent: B is diagonal.
        refit: whether to fit `model`.
        penalty: learn the output kernel under this penalty, anew for each split and λ, as
            `learn_output_kernel` does. The errors then have first derivatives only.
        tol, max_steps: for that learning: 0.01 and 200 by default.

    Example:
        >>> X = np.linspace(0, 6, 40)
        >>> noise = np.random.default_rng(0).normal(0, 0.2, (40, 2))
        >>> data = ovk.dataset(X, np.c_[np.sin(X), np.cos(X)] + noise)
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> path = ovk.sweep(kernel, data, np.logspace(-6, 0, 7), cv="loo")
        >>> path.errors.shape, bool(path.at_edge)
        ((7,), False)
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    checks.fixed(per_task, "per_task")
    checks.fixed(refit, "refit")
    lams = read_lams(lams, data, "lams")
    if lams.ndim != 1 or len(lams) == 0:
        raise ValueError(f"lams must be a grid of shape (L,); got {lams.shape}.")
    goal = _read_goal(kernel, data, settings, penalty, tol, max_steps)
    lams = guarded(lams, kernel, data)
    if per_task:
        conditions = _independence(kernel, settings, goal)
        checks.require(conditions)
        lams = checks.poison(lams, conditions)
    splits = None if isinstance(cv, str) and cv == "loo" else read_splits(cv, data)
    if splits is None:
        check_exact(settings, "Leave-one-out")
        if goal is not None:
            raise ValueError('With a penalty, cv cannot be "loo": A would have seen every row.')

    use: dict[str, Any] = {"purpose": "inverse" if splits is None else "ranking"}
    use |= {"solves": len(lams), "columns": len(lams) * data.num_tasks}
    if goal is not None:
        use = learning(len(lams), data.num_tasks) | {"moving": "output"}
    run = partial(_run, splits=splits, per_task=bool(per_task), refit=bool(refit))
    return run_job(run, kernel, data, settings, lams, goal, **use)


def _run(
    kernel: Kernel,
    data: Dataset,
    settings: Settings,
    lams: Array,
    goal: Goal | None,
    splits: Splits | None,
    per_task: bool,
    refit: bool,
) -> Path:
    rows = data
    if splits is None:
        rows = padded(kernel, data, settings, purpose="inverse", solves=len(lams))
    elif isinstance(splits, Folds) and goal is None:
        rows = padded(kernel, data, settings, folds=splits.count, solves=len(lams))
    path = _sweep(kernel, rows, lams, splits, settings, goal, per_task, refit)
    if path.model is not None:
        path = path._replace(model=path.model._without_padding(data, rows))
    if refit and path.model is None and goal is None:
        # Before any value is read, so that this compiles while the sweep still runs.
        path = path._replace(model=fit_checked(kernel, data, path.lam, settings))
    if not checks.is_traced(path):
        _warn(path, settings, goal)
    if refit and goal is not None:
        learned = learn_on_all(kernel, data, settings, path.lam, goal)
        warn_if_unfinished(learned, goal)
        path = path._replace(model=learned.model)
    if path.model is not None:
        warn_if_failed(path.model.info, settings)
    return path


def _read_goal(
    kernel: Kernel, data: Dataset, settings: Settings, penalty: Any, tol: Any, max_steps: Any
) -> Goal | None:
    if penalty is not None:
        tol, max_steps = 1e-2 if tol is None else tol, 200 if max_steps is None else max_steps
        return read_goal(kernel, data, settings, penalty, tol, None, max_steps)
    if tol is not None or max_steps is not None:
        raise ValueError(
            "tol and max_steps apply only with penalty=. For the solves, pass "
            "solver=ovk.CG(tol=, max_iter=)."
        )
    return None


def _independence(kernel: Kernel, settings: Settings, goal: Goal | None) -> list[checks.Condition]:
    message = (
        "per_task=True needs independent tasks, or one task's λ would change the others' errors: "
        "a diagonal B, and no penalty or shared intercept. For coupled tasks, use ovk.tune with "
        "a lam of shape (m,)."
    )
    return [
        (goal is None and not settings.intercept.couples, message),
        *((term._is_diagonal(), message) for term in kernel.terms),
    ]


@partial(program, static_argnames=("per_task", "refit"))
def _sweep(
    kernel: Kernel,
    data: Dataset,
    lams: Array,
    splits: Splits | None,
    settings: Settings,
    goal: Goal | None,
    per_task: bool,
    refit: bool,
) -> Path:
    n = data.weights.sum()
    if splits is None:
        problem = pose_exactly(kernel, data, n * lams.min(), settings, solves=len(lams))
        score = map_batched(
            lambda lam: loo_score(problem, data.Y, n * lam), lams, problem.route.batch
        )
        path = _choose(lams, score, per_task)
        if not refit or not serves_fit(problem, settings):
            return path
        solution = problem.solve(data.Y, n * path.lam)
        return path._replace(model=Model._of(kernel, data, path.lam, solution))

    def score_split(train: Dataset, test: Dataset) -> Score:
        if goal is None:
            return refit_scores(kernel, train, test, n, lams, settings)
        profile = pose_profile(kernel, train, n, lams, settings, goal)

        def relearn(lam: Array) -> Score:
            learned = learn(kernel, train, profile, lam, settings, goal)
            score = Score.of_model(learned.model, test, settings)
            return score._replace(info=score.info._replace(converged=learned.converged))

        return lax.map(relearn, lams)

    return _choose(lams, over_splits(score_split, splits, data), per_task)


def _choose(lams: Array, score: Score, per_task: bool) -> Path:
    def best(errors: Array, otherwise: Any) -> Array:
        index = jnp.argmin(jnp.where(jnp.isnan(errors), jnp.inf, errors), 0)
        return jnp.where(jnp.isnan(errors).all(0), otherwise, lams[index])

    errors, task_errors = score.mean(), score.task_means()
    lam = best(errors, jnp.nan)
    if per_task:
        lam = best(task_errors, lam)
    at_edge = jnp.any((lam == lams.min()) | (lam == lams.max())) & (len(lams) > 1)
    return Path(lams, errors, task_errors, lam, at_edge, score.info, None)


def _levels_off(path: Path) -> bool:
    """Whether each error that is least at an edge has all but stopped falling there."""
    errors = np.asarray(path.task_errors if np.ndim(path.lam) else path.errors)
    errors = errors[np.argsort(np.asarray(path.lams))].reshape(len(errors), -1)
    if len(errors) < 3:
        return False
    lams, lam = np.asarray(path.lams), np.atleast_1d(path.lam)
    edge, inner, third = np.where(lam == lams.min(), errors[:3], errors[:-4:-1])
    level = inner - edge <= np.minimum(_LEVEL * edge, (third - inner) / 2)
    return bool(np.all(level & (third > inner) | ~np.isin(lam, [lams.min(), lams.max()])))


def _warn(path: Path, settings: Settings, goal: Goal | None) -> None:
    failed = np.asarray(path.lams)[~np.asarray(path.info.converged)]
    if len(failed):
        cause = explain_failure(path.info, settings)
        if goal is not None:
            cause = "the learning or its solve fell short. Raise tol or max_steps."
        checks.warn(
            f"{len(failed)} of {len(path.lams)} values of λ, up to {failed.max():.1e}, did not "
            f"converge and were left out: {cause}",
            checks.ConvergenceWarning,
        )
    elif np.isnan(path.lam).any():
        raise ValueError("cv holds out no observed entry that can be scored.")
    if path.at_edge and not _levels_off(path):
        best, lams = np.asarray(path.lam), np.asarray(path.lams)
        low, high = np.sum(best == lams.min()), np.sum(best == lams.max())
        where = f"It is the least for {low} of {best.size} tasks, and the greatest for {high}"
        checks.warn(
            "The best λ is at an edge of the grid, and a better may lie beyond: widen lams. "
            f"{where if best.ndim else 'It is the ' + ('least' if low else 'greatest')}."
            + " A task that is only noise always takes the greatest."
            * bool(high)
        )
