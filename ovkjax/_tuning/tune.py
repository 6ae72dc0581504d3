"""Tuning every kernel parameter, and λ, by gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import checks, devices
from .._base.autodiff import forbid_derivative, known_value
from .._base.programs import is_eager, light, program
from .._base.pytree import Node, static
from .._data.copies import without_copies
from .._data.dataset import Dataset
from .._data.splits import read_splits
from .._evidence.bound import Bound
from .._evidence.exact import Evidence
from .._evidence.neighbors import NeighborEvidence
from .._evidence.probes import ProbedEvidence
from .._gram.build import origin_for
from .._kernels.custom import shaped
from .._kernels.operator import Kernel
from .._kernels.output import OutputKernel
from .._kernels.supplied import is_supplied
from .._loss import Loss
from .._optimize import loop
from .._optimize.optimum import at_optimum
from .._ridge.arguments import Settings, guarded, read_noise, read_settings, warn_if_failed
from .._ridge.criterion import Case, Criterion, ExactCriterion, Supplied, check_exact
from .._ridge.job import run_job
from .._ridge.model import Model
from .._ridge.noise import can_whiten, correlation_of
from .._ridge.padding import sizes_of
from .._solvers import limits, plans
from .._solvers.options import Nystrom, Solver
from .._solvers.sizes import Sizes
from .._validation.scores import Holdout, LeaveOneOut
from . import centers, stages, verdict
from .search import Search
from .starts import with_units
from .transforms import CORRELATION, Free, free_names, is_output

# The default tolerance, by the bytes of a number.
_TOLERANCES = {4: 1e-3, 8: 1e-4}
# What `Tuned` calls each of the policy's kinds of evidence.
_EVIDENCE = {"direct": "exact", "cg": "estimated", "neighbors": "neighbors", "nystrom": "bound"}
_ROOT = (
    "In a kernel of your own, a norm or a root has no gradient at x = z: write "
    "jnp.sqrt(jnp.sum(d**2) + 1e-12). "
)


class Tuned(Node):
    """The result of `tune`.

    Attributes:
        kernel, lam: the best found.
        model: their fit to all the data.
        objective: its value there, as `ovk.objectives` gives it, without any penalty.
        converged: whether it reached an optimum that explains more than noise does, with no task
            drowned by another's units, and the final solve converged.
        history: `objective` after each step of the last descent. Traced, it is padded with NaN to
            `max_steps`.
        steps: how many that last descent took. A rehearsal's are not counted.
        evidence: which it minimised: "exact", "estimated", "neighbors" or "bound". It is None for
            another objective.
    """

    kernel: Kernel
    lam: Float[Array, " *m"]
    model: Model
    objective: Float[Array, ""]
    converged: Bool[Array, ""]
    history: Float[Array, " steps"]
    steps: Int[Array, ""]
    evidence: str | None = static(default=None)


def tune(
    kernel: Kernel,
    data: Dataset,
    lam: Any = None,
    *,
    objective: Literal["evidence", "loo", "holdout"] | Callable[..., Any] = "evidence",
    cv: Any = None,
    fixed: Any = (),
    penalty: Callable[[OutputKernel], Any] | None = None,
    tol: float | None = None,
    optimizer: Any = None,
    max_steps: int = 500,
    progress: bool = True,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] | Loss = "squared",
    key: Array | None = None,
) -> Tuned:
    """Minimise one of `ovk.objectives` over the kernel's parameters and λ.

    It needs no good start: a coarse search proposes lengthscales and a noise level, and goes on
    from the given ones only if they are better. Only the parameters that the kernel was built from
    move: `OutputKernel.identity(m)` stays the identity, and `OutputKernel(np.eye(m))` becomes a
    free matrix. Pass `intercept=True` unless the outputs are centred.

    It works under `jit` and `vmap`. The result has first derivatives in the data and in what is
    held, by implicit differentiation, if the evidence is exact.

    A `KeyboardInterrupt` carries the best parameters so far, as its `kernel` and `lam`.

    Args:
        kernel: its form, and a starting point.
        data, intercept, loss: as in `fit`.
        lam: by default each task gets its own λ, but for those of under 20 entries, which follow
            the others. Or a start: a scalar to tune one λ, (m,) to tune one for each task, or
            (m, m), such as `1e-3 * np.eye(m)`, to tune the noise's correlations too.
        objective: "loo" needs a direct solve. "evidence" and "holdout" run at any n. A function
            `objective(kernel, data, lam)` is minimised as it is. `tol` is then in its units, so
            return the logarithm of an error.
        solver: for the evidence, `Direct()` makes it exact, `CG()` estimates it from random
            probes, and `Nystrom(centers)` bounds it. The default picks one of the first two by
            size, and beyond 100,000 rows takes the evidence by neighbours. `model` is then still
            exact, unless that is out of reach. Otherwise as in `fit`.
        key: seeds the probes and the coarse search, and all that it does in `fit`.
        cv: the splits for "holdout", as in `sweep`. The default is five folds.
        fixed: names to hold, as in `unconstrain`, and "lam".
        penalty: a function of an `OutputKernel`, such as `ovk.penalties.TraceInverse()`. Its value
            for each term is added to the evidence, or to the logarithm of the error. Shrinking B
            and λ together would shed any penalty and change no fit, so λ's geometric mean is
            then held.
        tol: stop once no gradient in the free parameters exceeds this. By default it is 1e-4 in
            float64 and 1e-3 in float32, and the gain that is left must also be negligible, or else
            lost in rounding. An estimated evidence stops once the gain is within the probes' noise.
        optimizer: any optax optimiser. The default takes Newton steps on the average information
            for the evidence with few parameters and no penalty, and is L-BFGS otherwise.
        max_steps: the most steps. A run that ends short of `tol` keeps its best, and warns.
        progress: whether a long eager run shows a progress bar, on a terminal or in a notebook.

    Example:
        >>> X = np.linspace(0, 6, 40)
        >>> data = ovk.dataset(X, np.sin(X) + np.random.default_rng(0).normal(0, 0.1, 40))
        >>> kernel = ovk.Separable(ovk.RBF(1e-3), ovk.OutputKernel.identity(1))
        >>> bool(ovk.tune(kernel, data).kernel.input.lengthscale > 1)
        True
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    dtype, lam_given = data.X.dtype, lam is not None
    lam, settings = read_noise(lam if lam_given else np.ones(data.num_tasks), data, settings)
    patience = np.asarray(1 if tol is None else np.inf, dtype)
    schedule = loop.read_schedule(
        optimizer, _TOLERANCES[dtype.itemsize] if tol is None else tol, max_steps
    )
    names = _read_names(kernel, fixed, lam if lam_given else None, penalty)
    sizes = sizes_of(kernel, data, settings)
    kind, criterion = _read_criterion(objective, cv, kernel, data, settings, sizes)
    if not is_eager(kernel, data, lam):
        # In Y and not in λ, or the coarse search would replace a bad start, and hide it.
        valid = checks.poison(jnp.ones((), dtype), [checks.finite(lam, "lam")])
        data = data._replace(Y=guarded(valid, kernel, data) * data.Y)

    label = "Tuning" if callable(objective) else f"Tuning by {objective}"

    def run(kernel: Kernel, data: Dataset, settings: Settings, lam: Array) -> Tuned:
        if not callable(objective) and objective != "holdout":
            data = without_copies(data)
        search = Search(criterion, Case(kernel, data, lam, settings), patience, names, penalty)
        if settings.correlated:
            case = search.case._replace(lam=lam.diagonal())
            search = search._replace(case=case, correlation=correlation_of(lam))
        return find(search, kind, schedule, lam_given, label if progress else None)

    exact = isinstance(criterion, ExactCriterion)
    purpose = "inverse" if exact else "entries" if kind == "cg" else "fit"
    return run_job(run, kernel, data, settings, lam, moving="all", purpose=purpose)


def find(
    search: Search, kind: str, schedule: loop.Schedule, lam_given: bool, label: str | None = None
) -> Tuned:
    """Run a search. `kind` is the policy's name for how its criterion is computed."""
    given = search.case
    search = stages.padded_search(search)
    sizes = sizes_of(given.kernel, search.case.data, given.settings)
    search, course = stages.plan(search, sizes, kind, schedule)
    ended, divisors = stages.run(_held(search), course, lam_given, label)
    with loop.offering_best(*ended[-1]):
        return _finish(search, given.data, kind, course[-1].schedule, lam_given, ended, divisors)


def _finish(
    search: Search,
    data: Dataset,
    kind: str,
    schedule: loop.Schedule,
    lam_given: bool,
    ended: list[stages.Ended],
    divisors: Array | None,
) -> Tuned:
    """The model of the best parameters, and the verdict. `search` holds the data with padding."""
    (ran, run), criterion = ended[-1], search.criterion
    params, traced = run.best, checks.is_traced(search)
    if traced:  # what the run has worked out has no derivative
        moving = _differentiable(search, lam_given, kind)
        lam = moving.case.lam if lam_given else ran.case.lam
        moving = moving._replace(noise=ran.noise, periods=ran.periods)
        ran = moving._replace(case=moving.case._replace(lam=lam))
        params = at_optimum(_gradient, params, ran, run.converged)
    kernel, lam, noise, disparity = _conclude(ran, params, run.at.objective)
    best = Case(kernel, search.case.data, lam, search.case.settings)
    model, settings, trial = _model(ran.criterion, best, data, kind, ended)
    mixed = verdict.mixed_units(disparity, _held(model), _held(data), settings.shards)

    value = run.at.objective
    if traced or (divisors is not None and np.any(np.asarray(divisors) != 1)):
        value, history = _in_own_units(criterion, best, value, run.history, divisors)
        run = run._replace(history=history)
    evidence = _EVIDENCE[kind] if criterion.logarithmic else None
    tuned = Tuned(kernel, lam, model, value, run.converged, run.past(), run.steps, evidence)
    lost = np.False_ if trial is None else trial.lost
    judged = not checks.is_traced(noise, mixed, lost, _held(value)) and np.isfinite(_held(value))
    if judged and mixed:
        verdict.warn_of_units(one_lam=lam.ndim == 0)
    elif judged and trial is not None and lost:
        centers.warn(trial, settings.solver._centers)
    elif judged and noise:
        verdict.warn_of_noise()
    else:
        loop.warn_unless_converged(_held(tuned), schedule, "Tuning", _ROOT * is_supplied(kernel))
    warn_if_failed(model.info, settings)
    good = (~checks.concrete(fault) for fault in (noise, mixed, lost))
    return tuned._replace(converged=loop.all_of(run.converged, model.info.converged, *good))


def _model(
    criterion: Criterion, best: Case, data: Dataset, kind: str, ended: list[stages.Ended]
) -> tuple[Model, Settings, centers.Comparison | None]:
    """The fit, the settings that gave it, and how its centers fared if it has any."""
    kernel, settings, near = best.kernel, best.settings, _held(best)
    if kind == "neighbors":
        sizes, device = sizes_of(kernel, data, settings), devices.current(data)
        whole = not settings.correlated or can_whiten(kernel, data, settings.intercept)
        if count := plans.centers_of_model(sizes, device, kernel._all_separable and whole):
            criterion, settings = Bound(), settings._replace(solver=Nystrom(count))
    elif kind == "nystrom" and len(ended) > 1:
        search, run = ended[-2]
        near = near._replace(**loop.meaning(search, run.best))
    best = best._replace(settings=settings)
    # A factor of the rescaled data serves as well, since only the targets differ.
    model = criterion.model(best, data)
    return (
        model,
        settings,
        centers.tried(_held(best), near) if isinstance(criterion, Bound) else None,
    )


def _held(tree: Any) -> Any:
    return lax.stop_gradient(tree) if checks.is_traced(tree) else tree


def _read_names(kernel: Kernel, fixed: Any, lam: Any, penalty: Any) -> tuple[str, ...]:
    correlated = np.ndim(lam) == 2 and len(lam) > 1
    names = free_names(kernel, fixed, ["lam", *[CORRELATION] * correlated])
    if lam is None and "lam" not in names:
        raise ValueError('fixed holds "lam", so lam must be given.')
    if not names:
        raise ValueError("fixed holds every parameter, so there is nothing to tune. Use ovk.fit.")
    if penalty is not None and not callable(penalty):
        raise ValueError(f"penalty must be a function of an OutputKernel; got {penalty!r}.")
    if penalty is not None and not any(map(is_output, names)):
        raise ValueError("penalty acts on the output kernel, which has no free parameters.")
    return names


def _read_criterion(
    objective: Any, cv: Any, kernel: Kernel, data: Dataset, settings: Settings, sizes: Sizes
) -> tuple[str, Criterion]:
    """The policy's name for how the criterion is computed, and the criterion."""
    if objective == "holdout":
        return "direct", Holdout(read_splits(5 if cv is None else cv, data))
    if objective not in ("evidence", "loo") and not callable(objective):
        raise ValueError(
            f'objective must be "evidence", "loo" or "holdout", or a function; got {objective!r}.'
        )
    if cv is not None:
        raise ValueError(f'cv applies only to objective="holdout", not to "{objective}".')
    if callable(objective):
        names = data._input_names, data._output_names
        return "direct", Supplied(objective, names, origin_for(kernel, data))
    if objective == "loo" or not settings.loss._is_squared:
        check_exact(settings, f'objective="{objective}"')
        return "direct", LeaveOneOut()
    kind = plans.for_evidence(sizes, settings.options, devices.current(data))
    criteria = {
        "direct": Evidence(),
        "cg": ProbedEvidence(limits.PROBES, rough=True),
        "neighbors": NeighborEvidence(),
        "nystrom": Bound(),
    }
    return kind, criteria[kind]


@partial(program, static_argnames=("lam_given", "kind"))
def _differentiable(search: Search, lam_given: bool, kind: str) -> Search:
    if kind != "direct":
        message = (
            "A kernel that is tuned by any evidence but the exact one has no derivative. "
            "Pass solver=ovk.Direct(), or differentiate ovk.objectives instead."
        )
        search = forbid_derivative(search, message)
    return with_units(search, lam_given)[0]


def _gradient(params: Free, search: Search) -> Free:
    return search.gradient(params)


@light
def _conclude(search: Search, params: Free, objective: Array) -> Any:
    """The kernel and λ, whether they explain no more than noise does, and the tasks' disparity."""
    kernel, lam = search.decode(params if search.prior is None else search.prior.confined(params))
    held, (its_kernel, its_lam) = lax.stop_gradient((search, (kernel, lam)))
    noise = verdict.all_noise(held, its_kernel, its_lam, objective)
    return kernel, lam, noise, verdict.disparity(held, its_kernel)


def _value(inputs: tuple[Criterion, Case]) -> Array:
    criterion, case = inputs
    return criterion(case)[0]


@program
def _in_own_units(
    criterion: Criterion, case: Case, found: Array, history: Array, divisors: Any
) -> tuple[Array, Array]:
    """The objective of the data as they were given, with its derivative, and its history."""
    inputs, value = (criterion, case), found
    if divisors is not None:
        held = lax.stop_gradient(inputs)
        value = lax.cond(jnp.any(divisors != 1), lambda: _value(held), lambda: found)
    return known_value(_value, inputs, value), history + (value - found)
