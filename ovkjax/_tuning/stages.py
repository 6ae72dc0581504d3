"""The course of a tuning: its starts, rehearsals by a cheaper evidence, and the search itself."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import devices
from .._base.programs import light, program
from .._base.pytree import assemble
from .._evidence.exact import Evidence
from .._evidence.neighbors import NeighborEvidence
from .._optimize import loop
from .._optimize.newton import Newton
from .._ridge.criterion import HELD, Case, Criterion
from .._ridge.padding import padded
from .._solvers import limits, plans
from .._solvers.options import Solver
from .._solvers.sizes import Sizes
from . import retries
from .by_task import TaskSearch, is_per_task
from .search import Search, Strain
from .starts import scales_tasks, starts, with_units
from .subsets import some_rows
from .transforms import CORRELATION, Free, free_size, parameters

# A rehearsal stops this much sooner. Parameters that it leaves open would run far off.
_HASTE = 10
# Sampled terms leave more noise than this in a gradient. The gain that is left decides instead.
_SAMPLED_TOL = 1e-2
# On large data a wrong model puts the information far off, and so longer steps correct it too.
_FAR = 0.5


class Stage(NamedTuple):
    """One minimisation.

    Attributes:
        form: the class of its search, which is `curved` if it takes Newton's steps.
        where: what a rehearsal adds to the progress bar's label. The search itself adds nothing.
        rows: on how many it runs, or zero for all.
        refloored: whether it sets λ's floor by the last stage's noise, and starts clear of that.
    """

    criterion: Criterion
    schedule: loop.Schedule
    form: type[Search]
    curved: bool
    where: str = ""
    rows: int = 0
    refloored: bool = True

    def of(self, search: Search) -> Search:
        search = assemble(self.form, vars(search))
        search = search._replace(criterion=self.criterion, curved=self.curved)
        if self.where:
            search = search._replace(patience=_HASTE * search.patience.clip(max=1))
        return _on_part(search, self.rows) if self.rows else search


class Ended(NamedTuple):
    search: Search
    run: loop.Run


def padded_search(search: Search, share: float = 0) -> Search:
    """On rows that are padded to a few sizes, if its criterion takes that."""
    kernel, data, _, settings = search.case
    if (use := search.criterion.use) is None:
        return search
    use |= HELD if search.holds_input else {}
    rows = padded(kernel, data, settings, repeats=limits.SEARCH_REPEATS, share=share, **use)
    return search._replace(case=search.case._replace(data=rows))


def plan(
    search: Search, sizes: Sizes, kind: str, schedule: loop.Schedule, newton: bool = True
) -> tuple[Search, list[Stage]]:
    """`kind` is the policy's name for the evidence. `newton` allows Newton's steps."""
    kernel, data, lam, settings = search.case
    everything = parameters(kernel) | {"lam": ("positive", lam)}
    everything[CORRELATION] = "real", np.empty(lam.size * (lam.size - 1) // 2 * settings.correlated)
    free = {name: everything[name] for name in search.names}
    count = sum(free_size(*pair) for pair in free.values())
    own = sum(value.size for name, (_, value) in free.items() if is_per_task(name, value))
    device, evidence = devices.current(data), schedule.method.ours and search.criterion.logarithmic
    newton = newton and evidence and search.penalty is None
    rehearsal = plans.rehearsal(sizes, kind, device, data.X.shape[1], count * newton) * evidence

    def stage(criterion: Criterion, *more: Any) -> Stage:
        informed = newton and criterion.informed
        exact, sampled = isinstance(criterion, Evidence), isinstance(criterion, NeighborEvidence)
        by_task = informed and exact and plans.informs_by_task(sizes, own, count - own, device)
        curved = by_task or (informed and plans.informs(sizes, count, device, sampled))
        large = sampled or (bool(rehearsal) and not exact)
        method = Newton(near=_FAR) if large else Newton()
        steps = schedule._replace(method=method) if curved else schedule
        if sampled and steps.method.ours:
            steps = steps._replace(tol=max(steps.tol, _SAMPLED_TOL))
        return Stage(criterion, steps, TaskSearch if by_task else Search, curved, *more)

    # Independent tasks whose B cannot follow their units are brought to one unit. That changes no
    # fit, but otherwise the loudest task would set the amplitude for all.
    apart = sizes.structure.independent and sizes.tasks > 1 and not sizes.intercept.couples
    own_noise = search.criterion.logarithmic and lam.ndim == 1
    rescaled = apart and own_noise and not scales_tasks(kernel, search.names)
    search = search._replace(
        rescaled=rescaled, solves_directly=plans.solves_directly(sizes, kind, device)
    )

    rehearsals = []
    if rehearsal == "rows":
        rehearsals = [stage(Evidence(), f", on {limits.REHEARSAL:,} rows", limits.REHEARSAL)]
    if rehearsal == "neighbors":
        rehearsals = [stage(NeighborEvidence(), ", from neighbours")]
    if rehearsals and kind in ("cg", "neighbors") and lam.dtype.itemsize == 4:
        search = search._replace(noise=jnp.zeros((), lam.dtype))
        if kind == "cg":  # the floor may move the optimum far, which cheap steps can follow
            return search, [*rehearsals * 2, stage(search.criterion)._replace(refloored=False)]
    return search, [*rehearsals, stage(search.criterion)]


def run(
    search: Search, stages: list[Stage], lam_given: bool, label: str | None
) -> tuple[list[Ended], Array | None]:
    """How each stage ended, and the targets' divisors."""
    search, divisors, begun = _begin(search, stages[0].schedule, lam_given)
    return descend(search, begun, stages, label), divisors


def descend(
    search: Search, run: loop.Run, stages: list[Stage], label: str | None, retrying: bool = True
) -> list[Ended]:
    ended: list[Ended] = []
    for i, stage in enumerate(stages):
        with loop.offering_best(search, run):
            if i:
                alike = stage.curved == stages[i - 1].curved
                search, run = _go_on(search, run, stage.schedule, alike, stage.refloored)
            staged = stage.of(search)
            if staged.holds_input or isinstance(stage.criterion, NeighborEvidence):
                staged = staged._replace(criterion=_prepared(staged, run.trial))
            again = _retries(staged, stage.schedule, i == 0, i == len(stages) - 1) * retrying
            where = label and label + stage.where
            staged, run = retries.minimize(staged, run, stage.schedule, again, where)
        ended.append(Ended(staged, run))
    return ended


def _retries(search: Search, schedule: loop.Schedule, first: bool, last: bool) -> list[Any]:
    """Only our own optimisers start again, and only on the evidence."""
    if not (schedule.method.ours and search.criterion.logarithmic):
        return []
    parting = retries.Parting.of(search)
    retreats = last and search.has_floor and isinstance(search.criterion, Evidence)
    return [parting] * (first and bool(parting.pairs)) + [retries.Retreat()] * retreats


@partial(light, static_argnames="lam_given")
def _begin(search: Search, schedule: loop.Schedule, lam_given: bool) -> Any:
    search, divisors = with_units(search, lam_given)
    search, params, rival = starts(search, lam_given)
    dtype = search.case.lam.dtype
    return (
        search,
        divisors,
        loop.start(params, Strain(*jnp.zeros(2, dtype)), schedule, dtype, rival),
    )


@partial(program, static_argnames="rows")
def _on_part(search: Search, rows: int) -> Search:
    kernel, data, lam, settings = search.case
    part = some_rows(data, rows, settings.key)
    return search._replace(case=Case(kernel, part, lam, settings._replace(solver=Solver())))


@partial(light, static_argnames=("alike", "refloored"))
def _go_on(
    search: Search, run: loop.Run, schedule: loop.Schedule, alike: bool, refloored: bool
) -> tuple[Search, loop.Run]:
    """From the best of the last stage. If the optimisers are `alike`, curvature carries over."""
    params = run.best
    if search.has_floor and refloored:
        search, params = retries.above_floor(search, run, noisy=search.noise is not None)
    fresh = loop.start(params, run.at.extra, schedule, search.case.lam.dtype)
    if alike:
        fresh = fresh._replace(state=schedule.method.carry(params, run.state))
    return search, fresh


@program
def _prepared(search: Search, params: Free) -> Criterion:
    return search.criterion.prepared(search.at(*search.decode(params)))
