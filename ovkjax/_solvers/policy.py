"""The one place that chooses a route, from sizes, structure and a device's description.

It computes nothing on a device, so it can be asked about one that is not present.
"""

import math
from dataclasses import replace

from .._base import devices
from .._base.devices import Device
from . import limits
from .options import Options
from .route import Route
from .sizes import Sizes


def choose(sizes: Sizes, options: Options, device: Device) -> Route:
    """The route for a problem, or a `ValueError` if the one that is demanded cannot fit."""
    name = _name(sizes, options, device)
    aim, tol = limits.TOLERANCES[sizes.itemsize]
    route = Route(name, aim, tol, by_task=not sizes.uneven and sizes.purpose != "entries")
    if name in ("cg", "cg-joint", "feature-cg", "nystrom"):
        route = replace(route, max_iter=options.max_iter)
    if options.tol is not None:
        route = replace(route, aim=0.7 * options.tol, tol=options.tol)
    if sizes.purpose == "ranking" and options.method == "auto":
        route = loosened(route, min(tol / 2, limits.RANKING))
    if name in ("cg", "cg-joint"):
        route = _precondition(route, sizes, options, device)
    if name in ("feature-cg", "nystrom"):
        route = replace(route, factored=_factored(name, sizes, device))
    if "each" in name or route.factored == "apart":
        route = _each(route, sizes, device)
    once = sizes.solves == 1 and sizes.purpose != "inverse"
    if name == "task-cholesky" or (name in ("cholesky", "each-cholesky") and once):
        route = replace(route, small=True, shared=_for_many(name, sizes, device))
    return _share(route, sizes, device)


def loosened(route: Route, aim: float) -> Route:
    """The same route, solving no more accurately than this."""
    return replace(route, aim=max(route.aim, aim), tol=max(route.tol, 2 * aim))


def work(sizes: Sizes, options: Options, device: Device) -> tuple[str, float]:
    """A problem's route, and roughly its work, of which a Cholesky factor of order n takes n³."""
    name, n, m, p = _name(sizes, options, device), sizes.rows, sizes.tasks, sizes.structure.features
    once = {
        "eigen": limits.EIGEN_COST * n**3,
        "task-eigen": limits.EIGEN_COST * m * n**3,
        "cholesky": sizes.solves * sizes.observed**3,
        "task-cholesky": sizes.solves * _task_factors(sizes) * n**3,
        "feature-each": _each_work("each-thin", sizes),
        "each-thin": _each_work("each-thin", sizes),
        "each-cholesky": _each_work("each-cholesky", sizes),
        "thin": limits.PASSES_WORK * n * sizes.width * p * m,
    }
    columns = max(sizes.width * sizes.solves / 4, 1)
    passes = limits.PASSES_WORK * n * (p if name.startswith("feature") else n) * columns
    return name, once.get(name, passes) * sizes.itemsize / 4


def solves_at_once(sizes: Sizes, device: Device) -> int:
    """How many right-hand sides of one system a pass may take."""
    return max(device.budget // (limits.VECTORS * sizes.rows * sizes.width * sizes.itemsize), 1)


def storage(options: Options, device: Device) -> int:
    """The bytes that a stored kernel matrix may take."""
    if options.method == "direct":
        return device.memory // 8
    return devices.budget(options.memory, device)


def _name(sizes: Sizes, options: Options, device: Device) -> str:
    column, p, m = limits.OF[device.platform], sizes.structure.features, sizes.tasks
    if options.method == "nystrom":
        if refusal := _too_large(p, sizes, device, eigen=True):
            raise ValueError(f"Nystrom {refusal}. Use fewer centers.")
        return "nystrom"
    mixed = sizes.structure.terms > 1 and sizes.structure.independent
    moments = _moments(sizes) * p**2 * sizes.itemsize
    if p and moments <= device.budget and sizes.purpose in ("fit", "ranking"):
        direct, order, limit = "feature-cholesky", p * m, column.cholesky_each
        iterative = "feature-cg"
        if mixed and not sizes.intercept.couples:
            direct, order, limit = "feature-each", p, _mixed_order(sizes, device)
    else:
        if sizes.bordered:
            direct, order = "eigen", sizes.rows
            limit = max(column.eigen_rows, limits.ROWS_A_COLUMN * m * sizes.solves)
            limit *= sizes.missing <= limits.BORDER_ROOTS * order**0.5
        else:
            direct, order = "cholesky", sizes.observed
            limit = column.cholesky if sizes.solves == 1 else column.cholesky_each
        # Compare the direct routes by their work, in which a Cholesky factor of order n takes n³.
        own = _task_factors(sizes) * min(sizes.solves, limits.EIGEN_COST) * sizes.rows**3
        if own < order**3 * (limits.EIGEN_COST if sizes.bordered else sizes.solves):
            cheap = order <= limit or own <= column.cholesky**3
            direct = "task-cholesky" if sizes.solves < limits.EIGEN_COST else "task-eigen"
            order, limit = sizes.rows, sizes.rows * cheap
        by_task = sizes.complete or sizes.structure.independent or m > limits.FEW_TASKS
        iterative = "cg" if sizes.structure.kronecker and by_task else "cg-joint"

    # The work of the direct route so far, for the routes below to beat.
    usual: float = sizes.solves * order**3
    if direct == "eigen":
        usual = limits.EIGEN_COST * order**3 + 6 * sizes.solves * sizes.missing**2 * order * m
    thin = sizes.rows * sizes.width * p * m
    takes_thin = sizes.purpose == "inverse" and p and 2 * thin * p * m <= order**3
    takes_thin = takes_thin and not _too_large(p * m, sizes, device, True, 5 * thin)
    usual = 2 * thin * p * m if takes_thin else usual
    # One term has more accurate routes, and keeps them while they are cheap.
    dear = sizes.purpose == "inverse" and not sizes.complete and usual > column.cholesky**3
    if sizes.structure.independent and (mixed or dear) and not direct.startswith("feature"):
        each = min(("each-thin", "each-cholesky"), key=lambda name: _each_work(name, sizes))
        if _each_work(each, sizes) < usual:
            direct, order, takes_thin = each, _each_order(each, sizes), False
            limit = _mixed_order(sizes, device)
    if takes_thin:
        return "thin"
    refusal = _too_large(order, sizes, device, direct.endswith("eigen"), _held(direct, sizes))
    if options.method != "direct" and sizes.purpose != "inverse":
        return direct if options.method == "auto" and order <= limit and not refusal else iterative
    if refusal:
        raise ValueError(
            f"A direct solve {refusal}. Use solver=ovk.CG(), which also estimates the evidence. "
            "Leave-one-out has no such route: validate on folds or a hold-out set instead."
        )
    return direct


def _moments(sizes: Sizes) -> int:
    """How many second moments the features have: one, if all tasks weigh the rows alike."""
    return 1 if sizes.width == sizes.tasks and not sizes.missing else sizes.tasks


def _mixed_order(sizes: Sizes, device: Device) -> int:
    """The largest Cholesky factor to take for each task, where each has its own mix of kernels."""
    column = limits.OF[device.platform]
    limit = column.cholesky if sizes.solves == 1 else column.cholesky_each
    return limit * (limits.MIXED_ORDER if sizes.tasks > limits.FEW_TASKS else 1)


def _factored(name: str, sizes: Sizes, device: Device) -> str:
    """How to precondition in feature space, where one eigendecomposition would do it badly."""
    structure, m = sizes.structure, sizes.tasks
    p, estimated = structure.features, name == "nystrom" and sizes.uneven
    if (structure.terms == 1 and not estimated) or m * p**2 * sizes.itemsize > device.budget:
        return ""
    fits = p * m <= limits.MOST_JOINT and not _too_large(p * m, sizes, device, False)
    return "joint" if fits and not structure.independent else "apart"


def _each_order(name: str, sizes: Sizes) -> int:
    return sizes.rows if name == "each-cholesky" else sizes.structure.features


def _each_work(name: str, sizes: Sizes) -> float:
    """Of a factor for each task, on the features or on the rows. Infinite if it cannot serve."""
    order, by_rows = _each_order(name, sizes), name == "each-cholesky"
    if sizes.width < sizes.tasks if by_rows else (not order or sizes.purpose == "entries"):
        return math.inf
    if not by_rows:
        return sizes.solves * (sizes.tasks * order + 6 * _moments(sizes) * sizes.rows) * order**2
    alike = sizes.structure.identity and sizes.uniform and not sizes.missing
    return sizes.solves * (1 if alike else sizes.tasks) * order**3


def _each(route: Route, sizes: Sizes, device: Device) -> Route:
    """How the tasks' own factors share the memory."""
    room = device.budget // (_each_order(route.name, sizes) ** 2 * sizes.itemsize)
    reused = bool(route.factored) or sizes.purpose == "inverse"
    # On a CPU, one task's matrices stay in the cache.
    together = 1 if device.platform == "cpu" else min(max(room // 8, 1), sizes.tasks)
    return replace(route, kept=reused and sizes.tasks <= room, together=together)


def _task_factors(sizes: Sizes) -> float:
    """How many Cholesky factors of K one solve takes, if its columns are systems of their own."""
    structure = sizes.structure
    apart = sizes.complete or (structure.kronecker and structure.independent)
    if not apart or sizes.intercept.couples or sizes.purpose == "inverse":
        return math.inf
    return 1 if sizes.complete and structure.identity and sizes.uniform else sizes.tasks


def _for_many(name: str, sizes: Sizes, device: Device) -> tuple[int, str] | None:
    if name != "task-cholesky" or _too_large(sizes.rows, sizes, device, True, _held(name, sizes)):
        return None
    if sizes.complete:
        return math.ceil(limits.EIGEN_COST / _task_factors(sizes)), "eigen"
    return limits.EIGEN_COST, "task-eigen"


def _held(name: str, sizes: Sizes) -> int:
    """The numbers that a direct route holds for each λ, besides vectors and one factorisation."""
    if name == "eigen":
        return int(3 * sizes.missing * sizes.rows * sizes.tasks)
    return int(_task_factors(sizes) * sizes.rows**2) if name.startswith("task") else 0


def _too_large(order: int, sizes: Sizes, device: Device, eigen: bool, extra: int = 0) -> str | None:
    reason = devices.factoring_shortfall(order, sizes.itemsize, device, eigen=eigen, extra=extra)
    return reason and f"factors a {order:,} × {order:,} matrix here. That needs {reason}"


def krylov_block(m: int) -> int:
    """Y's columns and at least eight random ones: columns are cheap, and passes are dear."""
    return -(-(m + 8) // 32) * 32


def _precondition(route: Route, sizes: Sizes, options: Options, device: Device) -> Route:
    n, m = sizes.rows, sizes.width
    # Numbers that the factor may hold, beside the copies that building it takes.
    room = max(storage(options, device), limits.LEAST_ROOM) // (4 * sizes.itemsize)
    shared_room = room * sizes.devices
    if route.name == "cg-joint":
        bounds = [limits.RANK_JOINT * (n * m) ** 0.5, shared_room / (n * m)]
    elif sizes.complete:
        bounds = [
            (limits.RANK if sizes.solves < limits.MANY_SOLVES else limits.RANK_MANY) * n**0.5,
            shared_room / n,
        ]
    else:
        bounds = [
            limits.RANK_MASKED * n**0.5,
            limits.RANK_EIGEN * n ** (2 / 3),
            shared_room / n,
            (room / m) ** 0.5,
        ]
    rank = options.rank or max(
        int(min(*bounds, limits.MOST_RANK)) // limits.RANK_STEP * limits.RANK_STEP, limits.RANK_STEP
    )
    route = replace(route, rank=rank)
    if route.name == "cg" and not sizes.complete and not sizes.structure.independent:
        order = min(int((limits.COUPLING_PASSES * n * n * m) ** (1 / 3)), limits.MOST_RANK)
        route = replace(route, directions=min(order // min(rank, n), m - 1))

    held = (limits.NEIGHBORS + 2 * limits.BLOCK) * n * m * sizes.itemsize
    large = n >= limits.NEIGHBOR_ROWS and sizes.devices == 1 and not sizes.structure.features
    constants = sizes.tasks * sizes.intercept.per_task  # each conditions the evidence's probes
    if sizes.local and large and held <= device.budget and constants <= limits.RANK_STEP:
        route = replace(route, neighbors=limits.NEIGHBORS)
    return _basis(route, sizes, options, device, shared_room)


def _basis(route: Route, sizes: Sizes, options: Options, device: Device, room: int) -> Route:
    """The space, if any, that the solves share: Krylov's for many columns, else a preconditioned
    one for a grid."""
    n, m, block = sizes.rows, sizes.width, krylov_block(sizes.width)
    if sizes.complete and not sizes.intercept.couples and block <= n and sizes.columns > m:
        size = min(limits.MOST_RANK, n // 2, 2 * room // n)
        if options.basis is not None:
            return replace(route, basis=min(options.basis, n + block))
        if size >= limits.LEAST_PASSES * block and limits.PRODUCTS * sizes.columns > 2 * size:
            return replace(route, basis=size)
    # With K stored, keeping the subspace costs more than the columns that it saves. With
    # `directions`, each λ's preconditioner has a factorisation, too dear to repeat in each pass.
    if sizes.purpose != "ranking" or sizes.structure.stored or route.directions:
        return route
    width = min(
        max(limits.OF[device.platform].free_columns // m, 2), limits.WIDEST_PASS, sizes.solves // 4
    )
    width *= options.basis != 0 and sizes.solves * m > limits.SUBSPACE_FROM
    size = min(limits.SUBSPACE, n // 2, room // (n * m), width * (route.max_iter // 2))
    return (
        replace(route, subspace=size, pass_width=width)
        if 0 < limits.LEAST_PASSES // 2 * width <= size
        else route
    )


def _share(route: Route, sizes: Sizes, device: Device) -> Route:
    """How many λ, and how many tasks, are solved together."""
    column, n, m = limits.OF[device.platform], sizes.rows, sizes.tasks
    entries, order = n * sizes.width, sizes.structure.features * m
    held = {
        "task-eigen": 0,  # every λ shares them
        "cholesky": 4 * sizes.observed**2,
        "thin": order * entries,
        "feature-cholesky": 4 * order**2,
        "cg": (m + 3 * route.directions**2) * route.rank**2 if route.directions else 0,
    }.get(route.name, _held(route.name, sizes))
    if route.factored == "joint":
        held = 4 * order**2
    elif route.factored or "each" in route.name:
        held = (m * route.kept + 4 * route.together) * _each_order(route.name, sizes) ** 2
    vectors = (
        limits.VECTORS // 3 if route.name == "nystrom" else limits.VECTORS
    )  # its unknown is small
    batch = device.budget // ((vectors * entries + held) * sizes.itemsize)
    if held > column.batched_factor:
        batch = 1
    if route.max_iter and sizes.structure.kronecker and sizes.structure.stored:
        batch = int(min(batch, column.columns / m))

    apart = sizes.complete and sizes.structure.independent and not sizes.intercept.couples
    apart = apart and not route.in_features
    blocked = apart and not (route.basis or route.subspace)
    block = max(4 * device.tile**2 // n, limits.LEAST_BLOCK)  # four tiles' worth of columns
    return replace(
        route,
        batch=max(batch, 1),
        block=block if blocked and m > block else 0,
        # In feature space the coefficients cancel at small λ, and the usual route is cheap anyway.
        smoother=apart and 0 < 2 * sizes.held_out < m,
    )
