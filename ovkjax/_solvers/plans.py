"""The policy's answers for jobs of many solves. Like a route, each follows from sizes alone."""

import math

from .._base.devices import Device, factoring_shortfall, shortfall
from . import limits
from .options import Options
from .policy import work
from .sizes import Sizes


def for_evidence(sizes: Sizes, options: Options, device: Device, separable: bool) -> str:
    """Whether to tune by the "direct" evidence, its estimate by "cg", or the "nystrom" bound."""
    if options.method != "auto":
        return options.method
    column, unit = limits.OF[device.platform], sizes.itemsize / 4
    try:
        name, exact = work(sizes._replace(purpose="inverse"), Options("direct"), device)
    except ValueError:  # it does not fit
        name, exact = "", math.inf
    probed = sizes._replace(purpose="entries", solves=limits.PROBES)
    cheap = limits.EIGEN_COST * column.evidence_rows**3 * unit
    if name == "cholesky":  # its gradient needs the whole inverse
        exact *= limits.INVERSE_COST
    if name and (name == "thin" or exact <= max(cheap, work(probed, Options("cg"), device)[1] / 2)):
        return "direct"
    passes = sizes.rows <= column.quadratic_rows or sizes.structure.features or not separable
    return "cg" if passes else "nystrom"


def centers_of_model(sizes: Sizes) -> int:
    """After a tuning by the bound. One solve can afford more than each step, if all tasks share
    one decomposition."""
    shared = sizes.complete and sizes.structure.terms == 1
    return limits.MODEL_CENTERS if shared else limits.CENTERS


def informs(sizes: Sizes, parameters: int, device: Device) -> bool:
    """Whether to tune by the average information, which holds three columns for each parameter."""
    held = 3 * parameters * sizes.rows * sizes.width * sizes.itemsize
    return parameters <= limits.FEW_PARAMETERS and held <= device.budget


def informs_by_task(sizes: Sizes, own: int, shared: int, device: Device) -> bool:
    """Whether to find the information of independent tasks' `own` parameters all at once."""
    apart = sizes.structure.independent and not sizes.intercept.couples and own > 0
    needed = sizes.structure.terms > 1 or not informs(sizes, own + shared, device)
    fits = not shared or (own + shared <= limits.MOST_RANK and informs(sizes, shared, device))
    return apart and needed and fits and sizes.tasks > limits.FEW_TASKS


def rehearsal(sizes: Sizes, evidence: str) -> int:
    """On how many rows to tune first, or zero for none: by the bound if that is the evidence, and
    otherwise exactly."""
    if evidence == "nystrom":
        rows = limits.REHEARSAL_BOUND
    elif sizes.structure.features:  # all the rows are cheap
        return 0
    else:
        rows = limits.REHEARSAL if sizes.complete else limits.REHEARSAL_ENTRIES // sizes.width
    each = rows * sizes.observed / sizes.rows / sizes.tasks
    return rows if 3 * rows <= 2 * sizes.rows and each >= limits.FEW_ENTRIES else 0


def for_variances(sizes: Sizes, options: Options, device: Device, eager: bool) -> tuple[int, ...]:
    """The ranks at which to try a bound on the variances, in turn. 0 asks for the exact ones."""
    order = sizes.rows if sizes.complete else sizes.observed
    fits = not factoring_shortfall(order, sizes.itemsize, device, eigen=sizes.complete)
    small = order <= limits.OF[device.platform].variance_rows * (1 if sizes.complete else 2)
    if fits and (options.method == "direct" or (options.method == "auto" and small)):
        return (0,)
    ladder = limits.VARIANCE_RANKS if eager else limits.VARIANCE_RANKS[1:2]
    asked, entries = options.rank or 0, sizes.rows * (1 if sizes.complete else sizes.width)
    ranks = sorted({max(rank, asked) for rank in ladder})

    def has_room(rank: int) -> bool:
        return not shortfall((4 * entries + 6 * rank) * rank * sizes.itemsize, device)

    ranks = [rank for rank in ranks if has_room(rank) or rank == asked]
    halved = (limits.VARIANCE_RANKS[0] >> times for times in range(1, 5))
    ranks = ranks or [next(filter(has_room, halved), limits.RANK_STEP)]
    return tuple(0 if fits and 2 * rank >= order else rank for rank in ranks)
