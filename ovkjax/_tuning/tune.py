"""Tuning every kernel parameter, and λ, by gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import checks, devices
from .._base.autodiff import forbid_derivative, known_value
from .._base.programs import program
from .._base.pytree import Node, cast
from .._data.dataset import Dataset
from .._data.splits import read_splits
from .._evidence.bound import Bound
from .._evidence.criteria import (
    Criterion,
    Evidence,
    Holdout,
    LeaveOneOut,
    ProbedEvidence,
    Supplied,
)
from .._gram.build import pair_conditions
from .._kernels.custom import shaped
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.supplied import is_supplied
from .._optimize import loop
from .._optimize.optimum import at_optimum
from .._ridge.arguments import Settings, read_lam, read_settings, warn_if_failed
from .._ridge.model import Model
from .._ridge.padding import sizes_of
from .._solvers import limits, plans
from .._solvers.options import Nystrom, Solver
from .._solvers.sizes import Sizes
from .._validation.scores import check_exact
from ..losses import Loss
from . import stages, verdict
from .search import Search
from .starts import with_units
from .transforms import Free, free_names, to_free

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
        history: `objective` after each step. Traced, it is padded with NaN to `max_steps`.
        steps: the number of steps on all the rows.
    """

    kernel: Kernel
    lam: Float[Array, " *m"]
    model: Model
    objective: Float[Array, ""]
    converged: Bool[Array, ""]
    history: Float[Array, " steps"]
    steps: Int[Array, ""]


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
    held, by implicit differentiation, unless the evidence is estimated or bounded.

    Args:
        kernel: its form, and a starting point.
        data, intercept, loss: as in `fit`.
        lam: by default each task gets its own λ, but for those of under 20 entries, which follow
            the others. Or a start: a scalar to tune one λ, or (m,) to tune one for each task.
        objective: "loo" needs a direct solve. "evidence" and "holdout" run at any n. A function
            `objective(kernel, data, lam)` is minimised as it is. `tol` is then in its units, so
            return the logarithm of an error.
        solver: for the evidence, `Direct()` makes it exact, `CG()` estimates it from random
            probes, and `Nystrom(centers)` bounds it. The default picks by size, and `model` is a
            Nyström model if it picks that. Otherwise as in `fit`.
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
    lam = read_lam(lam if lam_given else np.ones(data.num_tasks), data)
    patience = np.asarray(1 if tol is None else np.inf, dtype)
    if tol is None:
        tol = 1e-3 if dtype.itemsize == 4 else 1e-4
    schedule = loop.read_schedule(optimizer, tol, max_steps)
    names = free_names(kernel, fixed, ["lam"])
    if not lam_given and "lam" not in names:
        raise ValueError('fixed holds "lam", so lam must be given.')
    if not names:
        raise ValueError("fixed holds every parameter, so there is nothing to tune. Use ovk.fit.")
    if penalty is not None:
        if not callable(penalty):
            raise ValueError(f"penalty must be a function of an OutputKernel; got {penalty!r}.")
        if not any(".output." in f".{name}" for name in names):
            raise ValueError("penalty acts on the output kernel, which has no free parameters.")
    sizes = sizes_of(kernel, data, settings.intercept)
    kind, criterion, settings = _read_criterion(objective, cv, kernel, data, settings, sizes)
    if checks.is_traced(kernel, lam):  # or the coarse search would replace a bad start, and hide it
        valid = [*pair_conditions(kernel, data), checks.positive(lam, "lam")]
        data = data._replace(Y=checks.poison(data.Y, valid))

    given = Search(
        criterion,
        kernel,
        data,
        lam,
        settings,
        pooled=None,
        levels=lam,
        stretch=np.ones((), dtype),
        patience=patience,
        names=names,
        penalty=penalty,
        logarithmic=criterion.logarithmic,
        curved=False,
    )
    shapes = _shapes.eval_shape(given)
    given, schedule, course = stages.plan(given, sizes, kind, shapes, schedule, lam_given)
    search, divisors = _prepare(given, lam_given, kind)
    held, traced = _held(search), checks.is_traced(search)
    label = "Tuning" if callable(objective) else f"Tuning by {objective}"
    ran, run = stages.run(held, schedule, course, label if progress else None)

    params, value = run.best, run.at.objective
    if traced:  # what the run has factored has no derivative
        ran = search._replace(noise=ran.noise, lam=search.lam if lam_given else ran.lam)
        params = at_optimum(_gradient, params, ran, run.converged)
    kernel, lam = _decode(ran, params)
    model = ran.criterion.model(kernel, data, lam, settings)
    found = _judge(*_held((ran, params, value, model, data)))
    if traced or (divisors is not None and np.any(np.asarray(divisors) != 1)):
        value = _in_own_units(criterion, (kernel, data, lam, settings), value, divisors)
        run = run._replace(history=run.history + _held(value) - run.at.objective)
    tuned = Tuned(kernel, lam, model, value, run.converged, run.past(), run.steps)
    if not checks.is_traced(found) and np.isfinite(run.at.objective) and any(found):
        verdict.warn(found, lam.ndim == 0)
    else:
        loop.warn_unless_converged(_held(tuned), schedule, "Tuning", _ROOT * is_supplied(kernel))
    warn_if_failed(model.info, settings)
    converged, solved, noise, mixed = map(
        checks.concrete, (run.converged, model.info.converged, *found)
    )
    return tuned._replace(converged=jnp.asarray(converged & solved & ~noise & ~mixed))


def _held(tree: Any) -> Any:
    return lax.stop_gradient(tree) if checks.is_traced(tree) else tree


def _read_criterion(
    objective: Any, cv: Any, kernel: Kernel, data: Dataset, settings: Settings, sizes: Sizes
) -> tuple[str, Criterion, Settings]:
    """The policy's name for how the criterion is computed, the criterion, and its settings."""
    if objective == "holdout":
        return "direct", Holdout(read_splits(5 if cv is None else cv, data)), settings
    if objective not in ("evidence", "loo") and not callable(objective):
        raise ValueError(
            f'objective must be "evidence", "loo" or "holdout", or a function; got {objective!r}.'
        )
    if cv is not None:
        raise ValueError(f'cv applies only to objective="holdout", not to "{objective}".')
    if callable(objective):
        return "direct", Supplied(objective), settings
    if objective == "loo" or settings.loss != "squared":
        check_exact(settings, f'objective="{objective}"')
        return "direct", LeaveOneOut(), settings
    separable = all(isinstance(term, Separable) for term in kernel.terms)
    kind = plans.for_evidence(sizes, settings.options, devices.current(data), separable)
    if kind == "nystrom" and settings.options.method == "auto":
        settings = settings._replace(solver=Nystrom(limits.CENTERS))
        return kind, Bound(plans.centers_of_model(sizes)), settings
    probed = ProbedEvidence(limits.PROBES, rough=True)
    return kind, {"direct": Evidence(), "cg": probed, "nystrom": Bound()}[kind], settings


@jax.jit
def _shapes(search: Search) -> Free:
    return to_free(search.kernel, search.names, 0.1) | {"lam": search.lam}


@partial(program, static_argnames=("lam_given", "kind"))
def _prepare(search: Search, lam_given: bool, kind: str) -> tuple[Search, Array | None]:
    if kind != "direct":
        message = (
            "A kernel that is tuned by an estimate or a bound of the evidence has no derivative. "
            "Pass solver=ovk.Direct(), or differentiate ovk.objectives instead."
        )
        search = forbid_derivative(search, message)
    return with_units(search._replace(kernel=cast(search.kernel, search.lam.dtype)), lam_given)


def _gradient(params: Free, search: Search) -> Free:
    return search.gradient(params)


def _value(inputs: tuple[Criterion, Any]) -> Array:
    criterion, arguments = inputs
    return criterion(*arguments)[0]


@program
def _in_own_units(criterion: Criterion, arguments: Any, value: Array, divisors: Any) -> Array:
    """The objective of the data as they were given, with its derivative."""
    inputs = criterion, arguments
    if divisors is not None:
        held = lax.stop_gradient(inputs)
        value = lax.cond(jnp.any(divisors != 1), lambda: _value(held), lambda: value)
    return known_value(_value, inputs, value)


_decode, _judge = program(Search.decode), program(verdict.judge)
