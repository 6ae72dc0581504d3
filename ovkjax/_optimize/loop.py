"""Running an optimiser: step by step with a progress bar when eager, in one loop when traced."""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks, loops
from .._base.linalg import full_precision
from .._base.programs import light, program, tiny
from .._base.pytree import Node, select, static
from .descent import read_optimizer
from .objective import Evaluation, Local, Objective


class Schedule(Node):
    method: Any = static()
    tol: float = static()
    max_steps: int = static()


def read_schedule(optimizer: Any, tol: Any, max_steps: Any) -> Schedule:
    steps = checks.count(max_steps, "max_steps")
    return Schedule(read_optimizer(optimizer), checks.fraction(tol, "tol"), steps)


class Run(NamedTuple):
    """`best` and `at` describe the best parameters so far; `trial` is evaluated next.

    A `rival` is a second start. The second step tries it, and the better of the two goes on.
    """

    best: Any
    at: Evaluation
    trial: Any
    state: Any
    steps: Array
    converged: Array
    stuck: Array
    history: Array
    rival: Any = None

    def unfinished(self, schedule: Schedule) -> Any:
        steps, converged, stuck = map(checks.concrete, (self.steps, self.converged, self.stuck))
        return (steps < schedule.max_steps) & ~converged & ~stuck

    def past(self) -> Array:
        """The history, without its padding if the number of steps is known."""
        if checks.is_traced(self):
            taken = jnp.arange(len(self.history), dtype=jnp.int32) < self.steps
            return jnp.where(taken, self.history, jnp.nan)
        return jax.device_put(np.asarray(self.history)[: int(self.steps)])


def start(params: Any, extra: Any, schedule: Schedule, dtype: Any, rival: Any = None) -> Run:
    never, no = jnp.full((), jnp.inf, dtype), jnp.asarray(False)
    at = Evaluation(never, jax.tree.map(jnp.zeros_like, params), never, never, extra)
    history, state = jnp.zeros(schedule.max_steps, dtype), schedule.method.init(params)
    return Run(params, at, params, state, jnp.int32(0), no, no, history, rival)


@light
def resume(run: Run, extra: Any, schedule: Schedule) -> Run:
    """Go on with another objective, which takes the last step again from the best parameters."""
    fresh = start(run.best, extra, schedule, run.history.dtype)
    return fresh._replace(steps=run.steps - 1, history=run.history)


@tiny
def _evaluate(objective: Objective, params: Any, extra: Any) -> Evaluation:
    return objective.evaluate(params, extra)


def _step(objective: Objective, run: Run, schedule: Schedule) -> Run:
    """Our optimisers' own arithmetic is a program apart, which serves data of every size."""
    if not schedule.method.ours:
        return _step_with_search(objective, run, schedule)
    return _advance(run, _evaluate(objective, run.trial, run.at.extra), schedule)


@program
def _step_with_search(objective: Objective, run: Run, schedule: Schedule) -> Run:
    """A user's optimiser may evaluate the objective itself."""
    at = objective.evaluate(run.trial, run.at.extra)

    @jax.custom_jvp
    def value(params: Any) -> Array:
        return objective.evaluate(params, at.extra).value

    @value.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        there = objective.evaluate(primals[0], at.extra)
        terms = jax.tree.map(lambda g, t: jnp.sum(g * t), there.grad, tangents[0])
        return there.value, sum(jax.tree.leaves(terms), jnp.zeros_like(there.value))

    return _after(run, at, schedule, lambda params: value(params))


def _after(run: Run, at: Evaluation, schedule: Schedule, value_fn: Any = None) -> Run:
    """The run, once its trial has been evaluated."""
    with full_precision(), jax.numpy_dtype_promotion("standard"):  # optax mixes integer types
        move = schedule.method.move(run.trial, at, run.state, value_fn)
    local, at = at.local or Local(), at._replace(local=None)
    finite = at.is_finite()
    close = (at.distance <= schedule.tol) & ~jnp.greater(move.gain, local.negligible)
    # A flat place that is worse than the best so far is no optimum.
    level = at.value <= run.at.value + schedule.tol + 4 * local.error
    converged = finite & level & (close | move.settled)
    better = converged | (finite & (at.value <= run.at.value))
    best, kept = select(better, (run.trial, at), (run.best, run.at))
    kept = kept._replace(objective=jnp.where(jnp.isinf(kept.value), jnp.nan, kept.objective))
    history = run.history.at[run.steps].set(kept.objective)

    going = move.params, _like(move.state, run.state), converged, move.stuck
    if run.rival is not None:
        other, no = select(run.steps == 0, run.rival, best), jnp.asarray(False)
        restart = other, _like(schedule.method.init(other), run.state), no, no
        going = select((run.steps == 0) | ((run.steps == 1) & ~better), restart, going)
    trial, state, converged, stuck = going
    return Run(best, kept, trial, state, run.steps + 1, converged, stuck, history, run.rival)


# A pass over so many numbers takes under half a millisecond, even in unoptimised code.
_advance = program(_after, optimize_from=2**16)


def all_of(*flags: Any) -> Array:
    """Whether all hold. Concrete ones are joined on the host, which compiles nothing."""
    joined = reduce(operator.and_, map(checks.concrete, flags))
    return joined if checks.is_traced(joined) else jax.device_put(joined)


def _like(state: Any, old: Any) -> Any:
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, old)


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
    # With None, tqdm draws only on a terminal. A notebook is none, and yet someone is watching.
    hidden = not label or (False if "ipykernel" in sys.modules else None)
    options = {"disable": hidden, "delay": 2, "leave": False, "bar_format": style}
    with tqdm(total=schedule.max_steps, desc=label, **options) as bar:
        # The first step is not asked for, so that it compiles while the set-up still runs.
        while run is first or run.unfinished(schedule):
            with offering_best(objective, run):
                run = jax.block_until_ready(_step(objective, run, schedule))
            bar.set_postfix_str(f"objective {float(run.at.objective):.6g}", refresh=False)
            bar.update()
    return run


@contextmanager
def offering_best(objective: Objective, run: Run) -> Iterator[None]:
    """An interrupt gets the best parameters as its attributes, unless it has later ones."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if not hasattr(interrupt, "kernel") and not checks.is_traced(objective, run):
            found = meaning(objective, run.best)
            vars(interrupt).update(found)
            interrupt.add_note(f"The best so far is in this exception's {' and '.join(found)}.")
        raise


@light
def meaning(objective: Objective, params: Any) -> dict[str, Any]:
    return objective.meaning(params)


def warn_unless_converged(result: Any, schedule: Schedule, what: str, hint: str = "") -> None:
    """`result` has `converged`, `steps` and `objective`. `hint` may explain a failed start."""
    if checks.is_traced(result) or result.converged:
        return
    if not np.isfinite(result.objective):
        cause = (
            f"the objective is not finite at the start, or its gradient is not. {hint}If a solve "
            "failed, use float64 or start from a larger lam; otherwise Y is constant, or too "
            "little is observed"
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
