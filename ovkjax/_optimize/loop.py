"""Running an optimiser: step by step with a progress bar when eager, in one loop when traced."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks, loops
from .._base.linalg import full_precision
from .._base.programs import program
from .._base.pytree import Node, select, static
from .objective import Evaluation, Objective


class Schedule(Node):
    method: Any = static()
    tol: float = static()
    max_steps: int = static()


def read_schedule(optimizer: Any, tol: Any, max_steps: Any) -> Schedule:
    from .descent import read_optimizer  # optax is slow to import

    steps = checks.count(max_steps, "max_steps")
    return Schedule(read_optimizer(optimizer), checks.fraction(tol, "tol"), steps)


class Run(NamedTuple):
    """`best` and `at` describe the best parameters so far; `trial` is evaluated next."""

    best: Any
    at: Evaluation
    trial: Any
    state: Any
    steps: Array
    converged: Array
    stuck: Array
    history: Array

    def unfinished(self, schedule: Schedule) -> Any:
        steps, converged, stuck = map(checks.concrete, (self.steps, self.converged, self.stuck))
        return (steps < schedule.max_steps) & ~converged & ~stuck

    def past(self) -> Array:
        """The history, without its padding if the number of steps is known."""
        if checks.is_traced(self):
            return self.history
        return jax.device_put(np.asarray(self.history)[: int(self.steps)])


def start(params: Any, extra: Any, schedule: Schedule, dtype: Any) -> Run:
    nan, no = jnp.full((), jnp.nan, dtype), jnp.asarray(False)
    at = Evaluation(nan, jax.tree.map(jnp.zeros_like, params), nan, nan, extra)
    history = jnp.full(schedule.max_steps, nan)
    return Run(params, at, params, schedule.method.init(params), jnp.int32(0), no, no, history)


@program
def resume(run: Run, extra: Any, schedule: Schedule) -> Run:
    """Go on with another objective, which takes the last step again from the best parameters."""
    fresh = start(run.best, extra, schedule, run.history.dtype)
    return fresh._replace(steps=run.steps - 1, history=run.history)


@program
def _step(objective: Objective, run: Run, schedule: Schedule) -> Run:
    at = objective.evaluate(run.trial, run.at.extra)

    @jax.custom_jvp
    def value(params: Any) -> Array:
        return objective.evaluate(params, at.extra).value

    @value.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        there = objective.evaluate(primals[0], at.extra)
        terms = jax.tree.map(lambda g, t: jnp.sum(g * t), there.grad, tangents[0])
        return there.value, sum(jax.tree.leaves(terms), jnp.zeros_like(there.value))

    with full_precision(), jax.numpy_dtype_promotion("standard"):  # optax mixes integer types
        trial, state, stuck = schedule.method.move(run.trial, at, run.state, lambda p: value(p))
    # A flat place that is worse than the best so far is no optimum.
    converged = at.is_finite() & (at.distance <= schedule.tol)
    converged &= ~(at.value > run.at.value + schedule.tol)
    better = converged | (at.is_finite() & ~(at.value > run.at.value))
    best, kept = select(better, (run.trial, at), (run.best, run.at))
    history = run.history.at[run.steps].set(kept.objective)
    state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, run.state)
    return Run(best, kept, trial, state, run.steps + 1, converged, stuck, history)


def minimize(objective: Objective, run: Run, schedule: Schedule, label: str | None = None) -> Run:
    """Step until done. An eager run with a label shows a bar, once it has taken two seconds."""
    if checks.is_traced(objective, run):
        return loops.while_loop(
            lambda run: run.unfinished(schedule), lambda run: _step(objective, run, schedule), run
        )
    from tqdm import tqdm

    first = run
    # Most runs end long before max_steps, so a time to go would mislead.
    style = "{desc}: |{bar:20}| step {n} of at most {total} [{elapsed}{postfix}]"
    options = {"disable": not label, "delay": 2, "leave": False, "bar_format": style}
    with tqdm(total=schedule.max_steps, desc=label, **options) as bar:
        # The first step is not asked for, so that it compiles while the set-up still runs.
        while run is first or run.unfinished(schedule):
            run = _step(objective, run, schedule)
            bar.set_postfix_str(f"objective {float(run.at.objective):.6g}", refresh=False)
            bar.update()
    return run


def warn_unless_converged(result: Any, schedule: Schedule, what: str) -> None:
    """`result` has `converged`, `steps` and `objective`."""
    if checks.is_traced(result) or result.converged:
        return
    if not np.isfinite(result.objective):
        cause = (
            "the objective is not finite at the start. If a solve failed, start from a larger "
            "lam; otherwise Y is constant, or too little of it is observed"
        )
    elif result.steps >= schedule.max_steps:
        cause = f"it took all {schedule.max_steps} steps. Raise max_steps or tol"
    else:
        cause = (
            f"after {result.steps} steps, a step failed, went non-finite or found nothing better. "
            "Standardise X and Y, raise tol, take smaller steps, or use float64 precision"
        )
    checks.warn(
        f"{what} did not converge: {cause}. The result holds the best parameters so far.",
        checks.ConvergenceWarning,
    )
