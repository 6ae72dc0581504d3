"""The one place that chooses a route, from sizes, structure and a device's description.

It computes nothing on a device, so it can be asked about one that is not present.
"""

from dataclasses import replace

from .._base import devices
from .._base.devices import Device
from . import limits
from .methods.base import Method
from .methods.conjugate import ConjugateGradients
from .methods.direct import Dense, EachTask, GridKronecker, Kronecker, NormalEquations
from .options import Options
from .route import Route
from .sizes import Sizes

# Of two that take the same work, the earlier is chosen.
_DIRECT = NormalEquations, GridKronecker, Kronecker, Dense, EachTask


def method_for(sizes: Sizes, options: Options, device: Device) -> Method:
    """The cheapest method that is allowed, or a `ValueError` if one that is demanded cannot fit."""
    demanded = options.method == "direct" or sizes.purpose == "inverse"
    if demanded or options.method == "auto":
        offers = [method for kind in _DIRECT for method in kind.offers(sizes, device)]
        offers.sort(key=lambda method: method.work(sizes))
        fitting = [method for method in offers if not method.refusal(sizes, device)]
        if demanded and not fitting:
            raise ValueError(
                f"A direct solve {offers[0].refusal(sizes, device)}. Use solver=ovk.CG(), which "
                "also estimates the evidence. Leave-one-out has no such route: validate on folds "
                "or a hold-out set instead."
            )
        if demanded or any(method.beats_iterating(sizes, device) for method in fitting):
            return fitting[0]
    return ConjugateGradients.of(sizes, options, device)


def choose(sizes: Sizes, options: Options, device: Device) -> Route:
    """The method, with its tolerances and the batches that it works in."""
    method = method_for(sizes, options, device)
    aim, tol = limits.TOLERANCES[sizes.itemsize]
    if options.tol is not None:
        aim, tol = 0.7 * options.tol, options.tol
    independent = sizes.complete and sizes.structure.independent and not sizes.intercept.couples
    # In feature space the coefficients cancel at small λ, and the usual route is cheap anyway.
    apart = independent and not method.in_features
    route = Route(
        method,
        aim,
        tol,
        by_task=not sizes.uneven and sizes.purpose != "entries",
        batch=lams_at_once(method, sizes, device),
        block=_tasks_at_once(method, sizes, device) if apart else 0,
        smoother=apart and 0 < 2 * sizes.held_out < sizes.tasks,
    )
    if sizes.purpose == "ranking" and options.method == "auto":
        return loosened(route, min(tol / 2, limits.RANKING))
    return route


def in_eigenbasis(itemsize: int) -> Route:
    """The route for a problem whose K is diagonal."""
    return Route(Kronecker(), *limits.TOLERANCES[itemsize])


def loosened(route: Route, aim: float) -> Route:
    """The same route, solving no more accurately than this."""
    return replace(route, aim=max(route.aim, aim), tol=max(route.tol, 2 * aim))


def solves_at_once(sizes: Sizes, device: Device) -> int:
    """How many right-hand sides of one system a pass may take."""
    return max(device.budget // (limits.VECTORS * sizes.rows * sizes.width * sizes.itemsize), 1)


def members_at_once(method: Method, sizes: Sizes, device: Device) -> int:
    """How many members of a caller's batch to solve together, if each has its own factor. Zero
    means that not even a batch of one is worth forming."""
    order = sizes.observed if isinstance(method, Dense) else sizes.rows
    if order > device.most_batched:
        return 0
    # Each member has a kernel matrix too, and may decompose it for every task.
    held = max(method.held(sizes), (4 + sizes.tasks) * sizes.rows**2)
    return device.budget // ((held + limits.VECTORS * sizes.rows * sizes.width) * sizes.itemsize)


def storage(options: Options, device: Device) -> int:
    """The bytes that a stored kernel matrix may take."""
    if options.method == "direct":
        return device.memory // 8
    return devices.budget(options.memory, device)


def lams_at_once(method: Method, sizes: Sizes, device: Device) -> int:
    held, limit = method.held(sizes), limits.of(device)
    if held > limit.batched_factor:
        return 1
    # Most of Nyström's vectors have only the centers' length.
    vectors = limits.VECTORS // 3 if method.name == "nystrom" else limits.VECTORS
    batch = device.budget // ((vectors * sizes.rows * sizes.width + held) * sizes.itemsize)
    if method.max_iter and sizes.structure.kronecker and not method.in_features:
        # Where each pass computes K, it takes enough more columns to make that a fifth of its work.
        columns = limit.columns + 3 * limit.free_columns * (not sizes.structure.stored)
        batch = int(min(batch, columns / sizes.tasks))
    return max(batch, 1)


def _tasks_at_once(method: Method, sizes: Sizes, device: Device) -> int:
    """Four tiles' worth of columns, or zero for all. A shared space needs them all."""
    block = max(4 * device.tile**2 // sizes.rows, limits.LEAST_BLOCK)
    return block if sizes.tasks > block and not method.subspace else 0
