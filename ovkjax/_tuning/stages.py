"""The course of a tuning: its starts, a rehearsal on a part of large data, and all the rows."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base import devices
from .._base.programs import program
from .._base.pytree import assemble, select
from .._evidence.criteria import Evidence, ProbedEvidence
from .._kernels.operator import Separable
from .._optimize import loop
from .._optimize.newton import Newton
from .._solvers import plans
from .._solvers.options import Solver
from .._solvers.sizes import Sizes
from . import units
from .by_task import TaskSearch, own_names
from .search import Search
from .starts import starts
from .subsets import some_rows
from .transforms import Free

# A rehearsal stops this much sooner. Parameters that its few rows leave open would run far off.
_HASTE = 10
# Patches are worth a rehearsal of their own in data of this many times their rows. They set the
# start if they gain this much for each entry, which a kernel of the right form does not allow.
_DENSE, _PATCH_GAIN = 8, 0.1


class Course(NamedTuple):
    """`rows` is the size of the rehearsal, or zero for none. It is `exact`, or by the same
    criterion as the search."""

    rows: int
    exact: bool
    lam_given: bool


def plan(
    search: Search, sizes: Sizes, kind: str, params: Free, schedule: loop.Schedule, lam_given: bool
) -> tuple[Search, loop.Schedule, Course]:
    """`kind` is the policy's name for the evidence, and `params` has the parameters' shapes."""
    ours, device = schedule.method.ours, devices.current(search.data)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    evidence = ours and search.logarithmic
    informed = evidence and search.criterion.informed and search.penalty is None
    if informed and plans.informs(sizes, count, device):
        search, schedule = search._replace(curved=True), schedule._replace(method=Newton())
    own = sum(params[name].size for name in own_names(params))
    if informed and kind == "direct" and plans.informs_by_task(sizes, own, count - own, device):
        search = assemble(TaskSearch, vars(search) | {"curved": True})
        schedule = schedule._replace(method=Newton())
    rows = plans.rehearsal(sizes, kind) if evidence else 0
    return search, schedule, Course(rows, kind != "nystrom", lam_given)


def run(
    search: Search, schedule: loop.Schedule, course: Course, label: str | None
) -> tuple[Search, loop.Run]:
    """The search as it was run on all the rows, and how that ended."""
    search, first, run = _begin(search, schedule, course)
    if not course.rows:
        return first, loop.minimize(first, run, schedule, label)
    run = loop.minimize(first, run, schedule, label and f"{label}, on {course.rows:,} rows")
    if course.exact and len(search.data.X) >= _DENSE * course.rows:
        second, dense = _on_patches(search, run, schedule, course)
        dense = loop.minimize(second, dense, schedule, label and f"{label}, on dense patches")
        run = _either(run, dense)
    search, run = _go_on(search, run, schedule)
    return search, loop.minimize(search, run, schedule, label)


@partial(program, static_argnames="course")
def _begin(search: Search, schedule: loop.Schedule, course: Course) -> Any:
    search, params, rival = starts(search, course.lam_given)
    run = loop.start(params, None, schedule, search.lam.dtype, rival)
    if not course.rows:
        return search, _holding_input(search, params), run
    first = _on_part(search, course, "graded" if course.exact else "uniform")
    return search, _holding_input(first, params), run


def _on_part(search: Search, course: Course, how: Any) -> Search:
    settings, whole = search.settings, search.data
    data = some_rows(whole, course.rows, settings.key, how)
    patience = _HASTE * jnp.minimum(search.patience, 1)
    part = search._replace(
        data=data, stretch=whole.weights.sum() / data.weights.sum(), patience=patience
    )
    if course.exact:
        return part._replace(criterion=Evidence(), settings=settings._replace(solver=Solver()))
    return part


@partial(program, static_argnames="course")
def _on_patches(search: Search, run: loop.Run, schedule: loop.Schedule, course: Course) -> Any:
    # With the same fields as the first run, it shares that one's program.
    fresh = loop.start(run.best, None, schedule, search.lam.dtype)
    if run.rival is not None:
        fresh = fresh._replace(rival=run.best)
    return _holding_input(_on_part(search, course, "patches"), run.best), fresh


@program
def _either(sparse: loop.Run, dense: loop.Run) -> loop.Run:
    return select(dense.history[0] - dense.at.objective > _PATCH_GAIN, dense, sparse)


@program
def _go_on(search: Search, run: loop.Run, schedule: loop.Schedule) -> tuple[Search, loop.Run]:
    params = run.best
    if "lam" in params and search.penalty is None:
        # A few rows can look free of noise, and a λ that sank to its floor has no gradient there.
        found = search.decode(params)
        if isinstance(search.criterion, ProbedEvidence) and search.lam.dtype.itemsize == 4:
            search = search._replace(noise=_noise_share(search, run.at.objective))
        params = params | {"lam": search.encode(*found)}
    fresh = loop.start(params, None, schedule, search.lam.dtype)
    state = schedule.method.carry(params, run.state)
    return _holding_input(search, params), fresh._replace(state=state)


def _noise_share(search: Search, evidence: jax.Array) -> jax.Array:
    """The evidence is about the logarithm of the error in predicting an entry."""
    data = search.data
    spreads = units.spreads(data, units.deviations(data, search.settings.intercept))
    share = jnp.exp(evidence - jnp.mean(jnp.log(spreads), where=spreads > 0))
    return jnp.minimum(jnp.nan_to_num(share), 1)


def _holding_input(search: Search, params: Free) -> Search:
    """If only B and λ move, K is factored once."""
    if not isinstance(search.kernel, Separable) or any(n.startswith("input.") for n in params):
        return search
    kernel, lam = search.decode(params)
    arguments = kernel, search.data, lam * search.stretch, search.settings
    return search._replace(criterion=search.criterion.holding_input(*arguments))
