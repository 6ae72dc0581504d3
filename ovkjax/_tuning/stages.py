"""The course of a tuning: its starts, a rehearsal on a part of large data, and all the rows."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base import devices
from .._base.programs import light, program
from .._base.pytree import assemble, select
from .._evidence.exact import Evidence
from .._evidence.probes import ProbedEvidence
from .._optimize import loop
from .._optimize.newton import Newton
from .._ridge.criterion import Criterion
from .._solvers import plans
from .._solvers.options import Solver
from .._solvers.sizes import Sizes
from . import units
from .by_task import TaskSearch, is_per_task
from .search import Search
from .starts import scales_tasks, starts, with_units
from .subsets import some_rows
from .transforms import Free, free_size, parameters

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
    search: Search, sizes: Sizes, kind: str, schedule: loop.Schedule, lam_given: bool
) -> tuple[Search, loop.Schedule, Course]:
    """`kind` is the policy's name for the evidence."""
    kernel, data, lam, _ = search.case
    everything = parameters(kernel) | {"lam": ("positive", lam)}
    free = {name: everything[name] for name in search.names}
    count = sum(free_size(*pair) for pair in free.values())
    own = sum(value.size for name, (_, value) in free.items() if is_per_task(name, value))

    # Independent tasks whose B cannot follow their units are brought to one unit. That changes no
    # fit, but otherwise the loudest task would set the amplitude for all.
    apart = sizes.structure.independent and sizes.tasks > 1 and not sizes.intercept.couples
    own_noise = search.criterion.logarithmic and lam.ndim == 1
    rescaled = apart and own_noise and not scales_tasks(kernel, search.names)

    device, evidence = devices.current(data), schedule.method.ours and search.criterion.logarithmic
    informed = evidence and search.criterion.informed and search.penalty is None
    by_task = (
        informed and kind == "direct" and plans.informs_by_task(sizes, own, count - own, device)
    )
    curved = by_task or (informed and plans.informs(sizes, count, device))
    fields = vars(search) | {"curved": curved, "rescaled": rescaled}
    search = assemble(TaskSearch if by_task else Search, fields)
    schedule = schedule._replace(method=Newton()) if curved else schedule
    rows = plans.rehearsal(sizes, kind) if evidence else 0
    return search, schedule, Course(rows, kind != "nystrom", lam_given)


def run(
    search: Search, schedule: loop.Schedule, course: Course, label: str | None
) -> tuple[Search, loop.Run, Array | None]:
    """The search as it was run on all the rows, how that ended, and the targets' divisors."""
    search, divisors, run = _begin(search, schedule, course.lam_given)

    def minimize(search: Search, run: loop.Run, where: str = "") -> tuple[Search, loop.Run]:
        if search.holds_input:
            search = search._replace(criterion=_factored(search, run.trial))
        return search, loop.minimize(search, run, schedule, label and label + where)

    if course.rows:
        part = _on_part(search, course, "graded" if course.exact else "uniform")
        run = minimize(part, run, f", on {course.rows:,} rows")[1]
        if course.exact and len(search.case.data.X) >= _DENSE * course.rows:
            patches = _on_part(search, course, "patches")
            run = _either(run, minimize(patches, _afresh(run, schedule), ", on dense patches")[1])
        search, run = _go_on(search, run, schedule)
    return *minimize(search, run), divisors


@partial(light, static_argnames="lam_given")
def _begin(search: Search, schedule: loop.Schedule, lam_given: bool) -> Any:
    search, divisors = with_units(search, lam_given)
    search, params, rival = starts(search, lam_given)
    return search, divisors, loop.start(params, None, schedule, search.case.lam.dtype, rival)


@partial(program, static_argnames=("course", "how"))
def _on_part(search: Search, course: Course, how: Any) -> Search:
    case = search.case
    case = case._replace(data=some_rows(case.data, course.rows, case.settings.key, how))
    part = search._replace(case=case, patience=_HASTE * jnp.minimum(search.patience, 1))
    if not course.exact:
        return part
    case = case._replace(settings=case.settings._replace(solver=Solver()))
    return part._replace(criterion=Evidence(), case=case)


@light
def _afresh(run: loop.Run, schedule: loop.Schedule) -> loop.Run:
    # With the same fields as the first run, it shares that one's programs.
    rival = None if run.rival is None else run.best
    return loop.start(run.best, None, schedule, run.history.dtype, rival)


@light
def _either(sparse: loop.Run, dense: loop.Run) -> loop.Run:
    return select(dense.history[0] - dense.at.objective > _PATCH_GAIN, dense, sparse)


@light
def _go_on(search: Search, run: loop.Run, schedule: loop.Schedule) -> tuple[Search, loop.Run]:
    params, dtype = run.best, search.case.lam.dtype
    if "lam" in params and search.penalty is None:
        # A few rows can look free of noise, and a λ that sank to its floor has no gradient there.
        found = search.decode(params)
        if isinstance(search.criterion, ProbedEvidence) and dtype.itemsize == 4:
            search = search._replace(noise=_noise_share(search, run.at.objective))
        params = params | {"lam": search.encode(*found)}
        params = params if search.prior is None else search.prior.confined(params)
    fresh = loop.start(params, None, schedule, dtype)
    return search, fresh._replace(state=schedule.method.carry(params, run.state))


def _noise_share(search: Search, evidence: Array) -> Array:
    """The evidence is about the logarithm of the error in predicting an entry."""
    data = search.case.data
    spreads = units.spreads(data, units.deviations(data, search.case.settings.intercept))
    share = jnp.exp(evidence - jnp.mean(jnp.log(spreads), where=spreads > 0))
    return jnp.minimum(jnp.nan_to_num(share), 1)


@program
def _factored(search: Any, params: Free) -> Criterion:
    return search.criterion.holding_input(search.at(*search.decode(params)))
