"""A search under a prior that only returns its best parameters, for callers that validate them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base import devices
from .._base.programs import light
from .._data.dataset import Dataset
from .._evidence.exact import Evidence
from .._evidence.neighbors import NeighborEvidence
from .._kernels.operator import Kernel
from .._optimize import loop
from .._ridge.arguments import read_settings
from .._ridge.criterion import Case
from .._ridge.padding import sizes_of
from .._solvers import plans
from . import stages
from .prior import Prior
from .search import Search, Strain
from .starts import starts, with_units
from .transforms import to_free

# A step must promise this many times the gain that `tune` asks for, which is half a nat.
_HASTE = 10
# Such callers search many times, so padding may add no more than this share to the work.
_PADDING = 0.45
_TOL, _MOST_STEPS = 3e-3, 40


def most_probable(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    intercept: Any,
    names: tuple[str, ...],
    prior: Prior,
    afresh: bool | None,
) -> tuple[Kernel, Array]:
    """The kernel and λ, by the exact evidence or that by neighbours. Unless it starts `afresh`, it
    takes no coarse search and no rehearsal. With None, its programs cannot take one either."""
    settings = read_settings(kernel, data, None, intercept, "squared", None)
    kind = plans.for_many_searches(sizes_of(kernel, data, settings), devices.current(data))
    criterion = Evidence() if kind == "direct" else NeighborEvidence()
    case, patience = Case(kernel, data, lam, settings), np.asarray(_HASTE, data.X.dtype)
    search = stages.padded_search(Search(criterion, case, patience, names, prior=prior), _PADDING)
    sizes = sizes_of(kernel, search.case.data, settings)
    schedule = loop.read_schedule(None, _TOL, _MOST_STEPS)
    # For so rough an optimum, Newton's steps save less time than they take to compile.
    search, course = stages.plan(search, sizes, kind, schedule, newton=False)
    course = course if afresh else course[-1:]
    search, begun = _begin(
        search, course[0].schedule, None if afresh is None else np.asarray(afresh)
    )
    ended = stages.descend(search, begun, course, None, retrying=False)[-1]
    found = loop.meaning(ended.search, ended.run.best)
    return found["kernel"], found["lam"]


@light
def _begin(
    search: Search, schedule: loop.Schedule, afresh: Array | None
) -> tuple[Search, loop.Run]:
    """For a kernel with no period, and targets in like units."""
    search = with_units(search._replace(rescaled=False), True)[0]._replace(periods={})
    (kernel, _, lam, _), prior = search.case, search.prior
    assert prior is not None
    given = to_free(kernel, search.names, nudge=0.1)
    given = prior.confined(
        given | ({"lam": search.encode(kernel, lam)} if search.has_floor else {})
    )
    rival = (
        None if afresh is None else lax.cond(afresh, lambda: starts(search, True)[2], lambda: given)
    )
    return search, loop.start(given, Strain(*jnp.zeros(2, lam.dtype)), schedule, lam.dtype, rival)
