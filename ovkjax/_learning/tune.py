"""Tuning every kernel parameter, and λ, by gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.autodiff import forbid_derivative
from .._base.linalg import full_precision
from .._base.programs import program
from .._base.pytree import Node, cast, static
from .._data.dataset import Dataset
from .._data.splits import read_splits
from .._inference.criteria import Criterion, Evidence, Holdout, LeaveOneOut
from .._inference.scores import check_exact
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._optimize import loop
from .._optimize.objective import Evaluation, Objective
from .._ridge.arguments import Settings, read_lam, read_settings, warn_if_failed
from .._ridge.model import Model
from .._solvers.options import Solver
from .plateau import stranded, warn_if_stranded
from .transforms import Free, free_names, from_free, to_free


class Tuned(Node):
    """The result of `tune`.

    Attributes:
        kernel, lam: the best found.
        model: their fit to all the data.
        objective: its value there, as `ovk.objectives` gives it, without any penalty.
        converged: whether the tolerance was met, and the final solve converged.
        history: `objective` after each step. Traced, it is padded with NaN to `max_steps`.
        steps: the number of steps.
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
    lam: Any,
    *,
    objective: Literal["evidence", "loo", "holdout"] = "evidence",
    cv: Any = None,
    fixed: Any = (),
    penalty: Callable[[OutputKernel], Any] | None = None,
    tol: float | None = None,
    optimizer: Any = None,
    max_steps: int = 500,
    progress: bool = True,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] = "squared",
    key: Array | None = None,
) -> Tuned:
    """Minimise one of `ovk.objectives` over the kernel's parameters and λ, to a local optimum.

    Only the parameters that the kernel was built from move: `OutputKernel.identity(m)` stays the
    identity, and `OutputKernel(np.eye(m))` becomes a free matrix. It works under `jit` and
    `vmap`. The result has no derivative.

    Start with lengthscales near the inputs' spread: one that is far off has no gradient, and is
    reported as not converged. Standardise outputs that have different units, since a scalar λ
    gives them one noise level, and pass `intercept=True` unless they are centred.

    Args:
        kernel: the starting point.
        data, solver, intercept, loss, key: as in `fit`.
        lam: the starting λ: a scalar to tune one, or (m,) to tune one for each task.
        objective: "evidence" and "loo" need a direct solve. "holdout" runs at any n.
        cv: the splits for "holdout", as in `sweep`. The default is five folds.
        fixed: names to hold, as in `unconstrain`, and "lam".
        penalty: a function of an `OutputKernel`, such as `ovk.penalties.TraceInverse()`. Its value
            for each term is added to the evidence, or to the logarithm of the error. Shrinking B
            and λ together would shed any penalty and change no fit, so λ's geometric mean is
            then held.
        tol: stop once no gradient in the free parameters exceeds this. The default is 1e-4 in
            float64 and 1e-3 in float32.
        optimizer: any optax optimiser. The default is L-BFGS.
        max_steps: the most steps. A run that ends short of `tol` keeps its best, and warns.
        progress: whether a long eager run shows a progress bar.

    Example:
        >>> X = np.linspace(0, 6, 40)
        >>> data = ovk.dataset(X, np.sin(X) + np.random.default_rng(0).normal(0, 0.1, 40))
        >>> kernel = ovk.Separable(ovk.RBF(0.3), ovk.OutputKernel.identity(1))
        >>> bool(ovk.tune(kernel, data, lam=1e-2).kernel.input.lengthscale > 1)
        True
    """
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    lam = read_lam(lam, data)
    if tol is None:
        tol = 1e-3 if lam.dtype.itemsize == 4 else 1e-4
    schedule = loop.read_schedule(optimizer, tol, max_steps)
    names = free_names(kernel, fixed, ["lam"])
    if not names:
        raise ValueError("fixed holds every parameter, so there is nothing to tune. Use ovk.fit.")
    if penalty is not None:
        if not callable(penalty):
            raise ValueError(f"penalty must be a function of an OutputKernel; got {penalty!r}.")
        if not any(".output." in f".{name}" for name in names):
            raise ValueError("penalty acts on the output kernel, which has no free parameters.")
    criterion = _read_criterion(objective, cv, data, settings)

    search = _Search(criterion, kernel, data, lam, settings, penalty, criterion.logarithmic)
    search, run = _start(search, names, schedule)
    run = loop.minimize(search, run, schedule, f"Tuning by {objective}" if progress else None)
    kernel, lam = _decode(search, run.best)
    flat = stranded(search.kernel, kernel, data, names)
    model = search.criterion.model(kernel, data, lam, settings)
    tuned = Tuned(kernel, lam, model, run.at.objective, run.converged, run.past(), run.steps)
    warn_if_stranded(flat, data)
    loop.warn_unless_converged(tuned, schedule, "Tuning")
    warn_if_failed(model.info, settings)
    converged = checks.concrete(run.converged) & checks.concrete(model.info.converged)
    return tuned._replace(converged=jnp.asarray(converged & ~checks.concrete(flat).any()))


def _read_criterion(objective: Any, cv: Any, data: Dataset, settings: Settings) -> Criterion:
    if objective == "holdout":
        return Holdout(read_splits(5 if cv is None else cv, data))
    if objective not in ("evidence", "loo"):
        raise ValueError(f'objective must be "evidence", "loo" or "holdout"; got {objective!r}.')
    if cv is not None:
        raise ValueError(f'cv applies only to objective="holdout", not to "{objective}".')
    check_exact(settings, f'objective="{objective}"')
    return Evidence() if objective == "evidence" else LeaveOneOut()


class _Search(Objective):
    criterion: Criterion
    kernel: Kernel
    data: Dataset
    lam: Array
    settings: Settings
    penalty: Callable[[OutputKernel], Any] | None = static()
    logarithmic: bool = static()

    def decode(self, params: Free) -> tuple[Kernel, Array]:
        change = params.get("lam", jnp.zeros_like(self.lam))
        if self.penalty is not None:
            change -= change.mean()
        return from_free(self.kernel, params), self.lam * jnp.exp(change)

    def evaluate(self, params: Free, extra: None) -> Evaluation:
        def total(params: Free) -> tuple[Array, Any]:
            kernel, lam = self.decode(params)
            objective, info = self.criterion(kernel, self.data, lam, self.settings)
            value = objective if self.logarithmic else jnp.log(objective)
            for term in kernel.terms:
                if self.penalty is not None and isinstance(term, Separable):
                    with full_precision():
                        value += jnp.asarray(self.penalty(term.output), value.dtype)
            return value, (objective, info.converged)

        (value, (objective, solved)), grad = jax.value_and_grad(total, has_aux=True)(params)
        steepest = jnp.max(jnp.concatenate([jnp.abs(g).ravel() for g in jax.tree.leaves(grad)]))
        return Evaluation(jnp.where(solved, value, jnp.nan), grad, steepest, objective, None)


_decode = program(_Search.decode)


@partial(program, static_argnames="names")
def _start(
    search: _Search, names: tuple[str, ...], schedule: loop.Schedule
) -> tuple[_Search, loop.Run]:
    message = "A tuned kernel has no derivative. Differentiate ovk.objectives instead."
    search = forbid_derivative(search, message)
    kernel, lam = cast(search.kernel, search.lam.dtype), search.lam
    params = to_free(kernel, names, nudge=0.1)
    if "lam" in names:
        params["lam"] = jnp.zeros_like(lam)
    criterion = search.criterion
    if isinstance(kernel, Separable) and not any(name.startswith("input.") for name in names):
        criterion = criterion.holding_input(kernel, search.data, lam, search.settings)
    run = loop.start(params, None, schedule, lam.dtype)
    return search._replace(criterion=criterion, kernel=kernel), run
