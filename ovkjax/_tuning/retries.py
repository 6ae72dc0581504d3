"""Second descents, for a search that has ended where it should not stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks, loops
from .._base.programs import light
from .._base.pytree import select
from .._kernels.scalar import Sum
from .._kernels.stationary import Radial
from .._optimize import loop
from .balance import balanced
from .search import Search
from .transforms import Free, is_output, nodes_of

# Two terms have merged if their lengthscales' logarithms are this close. One then starts again so
# many times shorter, and the other so many times longer.
_MERGED, _SHORTER, _LONGER = 0.4, 1.5, 10
# With a residual of this share of its tolerance, the next solve may fail.
_STRAINED = 0.3


@dataclass(frozen=True)
class Parting:
    """Two terms of one lengthscale act as one, and no gradient parts them. Nor does any lead two
    terms of different kinds to exchange the long scale for the short.

    Attributes:
        pairs: the names of two terms' lengthscales, and whether the terms are alike.
    """

    pairs: tuple[tuple[str, str, bool], ...]

    @classmethod
    def of(cls, search: Search) -> "Parting":
        nodes, pairs = nodes_of(search.case.kernel), []
        free = [
            p
            for p, node in nodes.items()
            if isinstance(node, Radial) and f"{p}lengthscale" in search.names and not is_output(p)
        ]
        for a, b in combinations(free, 2):
            joint = max((p for p in nodes if a.startswith(p) and b.startswith(p)), key=len)
            summed = isinstance(nodes[joint], Sum | tuple)
            if summed and nodes[a].lengthscale.shape == nodes[b].lengthscale.shape:
                alike = len({jax.tree.structure(nodes[p]) for p in (a, b)}) == 1
                pairs.append((f"{a}lengthscale", f"{b}lengthscale", alike))
        return cls(tuple(pairs))

    def is_needed(self, run: loop.Run) -> Any:
        return sum(_merged(run.best, a, b) | (not alike) for a, b, alike in self.pairs) > 0

    def start(self, search: Search, run: loop.Run) -> tuple[Search, Free, loop.Run]:
        """The search, its start, and the run that the new one must beat."""
        params, survey = dict(run.best), search.survey
        for a, b, alike in self.pairs:
            parted = params[a] - np.log(_SHORTER).item(), params[b] + np.log(_LONGER).item()
            others = (params[a], params[b]) if alike else (params[b], params[a])
            params[a], params[b] = select(_merged(params, a, b), parted, others)
        kernel, fitted = search.decode(params)[0], search.case.settings.intercept.fitted
        moving = {name: params[name] for name in params if name not in (search.periods or {})}
        return search, params | balanced(kernel, moving, survey.centered(survey.X), fitted), run


def _merged(params: Free, a: str, b: str) -> Any:
    return abs(checks.concrete(params[a]) - checks.concrete(params[b])).max() < _MERGED


@dataclass(frozen=True)
class Retreat:
    """A long kernel of large amplitude can gain a little for ever, until solves fail. The search
    goes on above a floor for λ, which rests on the noise that it has found."""

    def is_needed(self, run: loop.Run) -> Any:
        strain, stuck, value = map(
            checks.concrete, (run.at.extra.residual, run.stuck, run.at.value)
        )
        return (stuck | (strain > _STRAINED)) & (value < np.inf)

    def start(self, search: Search, run: loop.Run) -> tuple[Search, Free, loop.Run]:
        beaten = run._replace(at=run.at._replace(value=run.at.value + jnp.inf))
        return *above_floor(search, run, noisy=True), beaten


def above_floor(search: Search, run: loop.Run, noisy: bool) -> tuple[Search, Free]:
    """A λ that sank to its floor has no gradient. If `noisy`, the floor follows the run's noise."""
    found = search.decode(run.best)
    if noisy:
        search = search._replace(noise=jnp.minimum(jnp.nan_to_num(run.at.extra.misfit), 1))
    params = run.best | {"lam": search.encode(*found)}
    return search, params if search.prior is None else search.prior.confined(params)


def minimize(
    search: Search,
    run: loop.Run,
    schedule: loop.Schedule,
    retries: Sequence[Any],
    label: str | None,
) -> tuple[Search, loop.Run]:
    """Under `jit` the descents share one loop, so that it is compiled once."""
    if retries and checks.is_traced(search, run):
        return _in_one_loop(search, run, schedule, retries)
    run = loop.minimize(search, run, schedule, label)
    for retry in retries:
        if retry.is_needed(run):
            with loop.offering_best(search, run):
                noise, fresh, run = _again(search, run, schedule, retry)
            search = search._replace(noise=noise)
            run = _better(loop.minimize(search, fresh, schedule, label), run)
    return search, run


@partial(light, static_argnames="retry")
def _again(search: Search, run: loop.Run, schedule: loop.Schedule, retry: Any) -> Any:
    search, params, run = retry.start(search, run)
    rival = None if run.rival is None else params  # the same fields, and so the same programs
    return search.noise, loop.start(params, run.at.extra, schedule, run.history.dtype, rival), run


@light
def _better(new: loop.Run, old: loop.Run) -> loop.Run:
    return select((new.steps > 0) & (new.at.value <= old.at.value), new, old)


def _in_one_loop(
    search: Search, run: loop.Run, schedule: loop.Schedule, retries: Sequence[Any]
) -> tuple[Search, loop.Run]:
    def following(retry: Any, noise: Array | None, kept: loop.Run) -> Any:
        idle = noise, kept._replace(steps=0 * kept.steps, stuck=jnp.asarray(True)), kept
        if retry is None:
            return idle
        return select(
            retry.is_needed(kept), _again(search._replace(noise=noise), kept, schedule, retry), idle
        )

    def descend(state: Any, turn: Array) -> Any:
        noise, fresh, kept = state
        kept = _better(loop.minimize(search._replace(noise=noise), fresh, schedule), kept)
        branches = [partial(following, retry, noise, kept) for retry in (*retries, None)]
        return loops.switch(turn, branches, like=kept)

    noise = search.noise
    if noise is None and any(isinstance(retry, Retreat) for retry in retries):
        noise = jnp.zeros_like(run.at.value)
    noise, _, run = loops.fold(descend, (noise, run, run), jnp.arange(len(retries) + 1))
    return search._replace(noise=noise), run
