"""The policy's answers for jobs of many solves. Like a route, each follows from sizes alone."""

import math
from collections.abc import Callable

from .._base.devices import Device, factoring_shortfall, shortfall
from . import limits
from .methods.base import Method
from .methods.direct import Dense, GridKronecker, Kronecker
from .options import Options
from .policy import lams_at_once, method_for, storage
from .sizes import Sizes


def has_neighbors(rows: int, sizes: Callable[[], Sizes], options: Options, device: Device) -> bool:
    """Whether a fit may take the neighbours' preconditioner. The sizes take time to find."""
    if rows < limits.NEIGHBOR_ROWS or options.method not in ("auto", "cg"):
        return False
    return method_for(sizes()._replace(local=True), options, device).neighbors > 0


def trial_passes(sizes: Sizes, options: Options, device: Device) -> int:
    """For how many passes an eager fit tries to fill a grid's gaps, before it turns to neighbours.
    Those take longer to set up, and do not mind wide gaps."""
    fills = method_for(sizes, options, device).filling
    return min(limits.FILLED_PASSES, options.max_iter) * bool(fills)


def members(
    method: Method, sizes: Sizes, options: Options, device: Device, apart: bool, centers: int
) -> int:
    """How many members of a caller's batch a job may take at once. If they are `apart`, each has
    a kernel matrix and a factor of its own."""
    n, width, grid = sizes.rows, sizes.width, sizes.purpose in ("ranking", "inverse")
    lams = min(sizes.solves, lams_at_once(method, sizes, device)) if grid else 1
    numbers = lams * (limits.VECTORS * n * width + method.held(sizes))
    numbers += limits.VECTORS * n * width * limits.PROBES * (sizes.purpose == "entries")
    numbers += 4 * method.subspace * n * (1 if method.by_rows else width) * (apart or grid)
    if sizes.purpose == "inverse":
        numbers += limits.INVERSE_COST * method.held(sizes)
    if apart and (features := centers or sizes.structure.features):
        numbers += features * (5 * features * sizes.moments + 2 * (device.tile if centers else n))
    elif apart and method.max_iter:
        whole = sizes.structure.terms * n**2
        stored = whole * (whole * sizes.itemsize <= storage(options, device))
        length = n * width if method.name == "cg-joint" else n
        factor = method.rank * (3 * length + 5 * method.rank * sizes.moments)
        numbers += stored + 2 * min(n, device.tile) ** 2 + factor
    elif apart:
        copies = 6 + sizes.structure.terms + sizes.tasks * (method.name == "task-eigen")
        numbers += copies * n**2 * (2 if sizes.purpose == "inverse" else 1)
    return device.budget // (numbers * sizes.itemsize)


def for_evidence(sizes: Sizes, options: Options, device: Device) -> str:
    """Whether to tune by the "direct" evidence, its estimate by "cg", that by "neighbors", or the
    "nystrom" bound."""
    if options.method != "auto":
        return options.method
    if _is_exact_cheap(sizes, device):
        return "direct"
    few_rows = sizes.rows <= limits.of(device).quadratic_rows
    return "cg" if few_rows or sizes.structure.features else "neighbors"


def for_many_searches(sizes: Sizes, device: Device) -> str:
    """The same for a job that tunes several kernels, and so has no time for passes over K."""
    return "direct" if _is_exact_cheap(sizes, device) else "neighbors"


def centers_of_table(sizes: Sizes, inputs: int, device: Device) -> int:
    """For an estimator's model, or zero for an exact fit. With many inputs that takes hundreds of
    passes, which neighbours do not shorten."""
    if inputs > limits.FEW_INPUTS and sizes.rows > limits.of(device).quadratic_rows // 4:
        return limits.SHARED_CENTERS * (sizes.structure.grid is None)
    return centers_of_model(sizes, device, separable=True)


def _exact_work(sizes: Sizes, device: Device) -> float:
    """Of a step by the exact evidence."""
    exact = sizes._replace(purpose="inverse")
    try:
        method = method_for(exact, Options(), device)
    except ValueError:  # it does not fit
        return math.inf
    if method.name == "thin":  # linear in n
        return 0
    # The gradient of a Cholesky factor's determinant needs the whole inverse.
    return method.work(exact) * (limits.INVERSE_COST if isinstance(method, Dense) else 1)


def _is_exact_cheap(sizes: Sizes, device: Device) -> bool:
    probed = sizes._replace(purpose="entries", solves=limits.PROBES)
    estimating = method_for(probed, Options("cg"), device).work(probed)
    cheap = limits.EIGEN_COST * limits.of(device).evidence_rows ** 3
    return _exact_work(sizes, device) <= max(cheap, estimating / 2)


def centers_of_model(sizes: Sizes, device: Device, separable: bool) -> int:
    """After a tuning by neighbours, or zero where the exact fit is in reach or the only one."""
    few_rows = sizes.rows <= limits.FIT_ROWS * limits.of(device).quadratic_rows
    if few_rows or sizes.structure.grid or not separable:
        return 0
    shared = sizes.complete and sizes.structure.terms == 1
    return limits.SHARED_CENTERS if shared else limits.CENTERS


def informs(sizes: Sizes, parameters: int, device: Device, sampled: bool = False) -> bool:
    """Whether to tune by the information, which holds three columns for each parameter. Those of
    `sampled` terms are short."""
    held = 3 * parameters * sizes.rows * sizes.width * sizes.itemsize
    return parameters <= limits.FEW_PARAMETERS and (sampled or held <= device.budget)


def informs_by_task(sizes: Sizes, own: int, shared: int, device: Device) -> bool:
    """Whether to find the information of independent tasks' `own` parameters all at once."""
    apart = sizes.structure.independent and not sizes.intercept.couples and own > 0
    needed = sizes.structure.terms > 1 or not informs(sizes, own + shared, device)
    fits = not shared or (own + shared <= limits.MOST_RANK and informs(sizes, shared, device))
    return apart and needed and fits and sizes.tasks > limits.FEW_TASKS


def solves_directly(sizes: Sizes, evidence: str, device: Device) -> bool:
    """Whether the solves of a tuning and of its model rest on an exact inverse."""
    if evidence == "neighbors":
        return method_for(sizes, Options(), device).filling == "exact"
    return evidence == "direct"


def rehearsal(sizes: Sizes, evidence: str, device: Device, inputs: int, parameters: int) -> str:
    """Whether to tune first by "neighbors", exactly on some "rows", or not at all. Nyström's
    centers are judged at what neighbours find. `parameters` counts those of Newton's steps."""
    if evidence in ("neighbors", "nystrom"):
        return "neighbors"
    if sizes.structure.features:  # all the rows are cheap
        return ""
    # One decomposition sees every pair of tasks, but few rows misjudge the bulk of dense data.
    if sizes.complete and (sizes.tasks > limits.FEW_TASKS or sizes.rows < limits.NEIGHBOR_ROWS):
        return "rows" * (3 * limits.REHEARSAL <= 2 * sizes.rows)
    directions = parameters * informs(sizes, parameters, device, sampled=True)
    work = limits.TERMS_WORK + directions * limits.DIRECTION_WORK + inputs * limits.INPUT_WORK
    if evidence == "direct" and _exact_work(sizes, device) <= work:
        return ""
    seen = limits.TERMS >= limits.FEW_ENTRIES * sizes.tasks
    return "neighbors" * (sizes.observed >= limits.REHEARSAL_ENTRIES and seen)


def variances_method(sizes: Sizes, options: Options, device: Device) -> Method:
    """The method whose work is like that of the variances."""
    if sizes.structure.features or for_variances(sizes, options, device, eager=True)[0]:
        return method_for(sizes, Options("cg"), device)
    if by_axes(sizes, options, device):
        return GridKronecker()
    return Kronecker() if sizes.complete else Dense()


def by_axes(sizes: Sizes, options: Options, device: Device) -> bool:
    """Whether the variances come exactly from the eigenvectors of a grid's axes."""
    if not sizes.factored or GridKronecker().refusal(sizes, device):
        return False
    sides = sizes.structure.grid.sides  # type: ignore[union-attr]
    return options.method == "direct" or max(sides) <= limits.of(device).variance_rows


def for_variances(sizes: Sizes, options: Options, device: Device, eager: bool) -> tuple[int, ...]:
    """The ranks at which to try a bound on the variances, in turn. 0 asks for the exact ones."""
    if by_axes(sizes, options, device):
        return (0,)
    order = sizes.rows if sizes.complete else sizes.observed
    fits = not factoring_shortfall(order, sizes.itemsize, device, eigen=sizes.complete)
    small = order <= limits.of(device).variance_rows * (1 if sizes.complete else 2)
    if fits and (options.method == "direct" or (options.method == "auto" and small)):
        return (0,)
    ladder = limits.VARIANCE_RANKS if eager else limits.VARIANCE_RANKS[1:2]
    asked, entries = options.rank or 0, order
    ranks = sorted({max(rank, asked) for rank in ladder})

    def has_room(rank: int) -> bool:
        return not shortfall((4 * entries + 6 * rank) * rank * sizes.itemsize, device)

    ranks = [rank for rank in ranks if has_room(rank) or rank == asked]
    halved = (limits.VARIANCE_RANKS[0] >> times for times in range(1, 5))
    ranks = ranks or [next(filter(has_room, halved), limits.RANK_STEP)]
    return tuple(0 if fits and 2 * rank >= order else rank for rank in ranks)


def ranks_beside_neighbors(
    sizes: Sizes, ranks: tuple[int, ...], device: Device
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ranks to try before variances from neighbours, and the one to try if those are loose.
    A loose rank takes a product with each of its vectors, which must cost only a few fits."""
    order = sizes.rows if sizes.complete else sizes.observed
    room = device.budget // (2 * order * sizes.itemsize)
    first = ranks if ranks[0] <= room else (max(room, limits.RANK_STEP),)
    products = sizes.structure.grid is None and (sizes.complete or sizes.width <= limits.FEW_TASKS)
    return first, ranks[-1:] * products
