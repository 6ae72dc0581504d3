"""The one place that chooses a route, from sizes, structure and a device's description.

It computes nothing on a device, so it can be asked about one that is not present.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from .._base import devices
from .._base.devices import Device
from .._data.weights import Weights
from .._gram.operators import Gram, Structure
from .intercept import Intercept
from .options import Options
from .route import Route


class Limits(NamedTuple):
    """Where a direct solve stops being the cheaper one. CPU limits are measured. GPU limits are
    estimates from the rates of its factorisations and products, which `python bench/gpu` times."""

    # Rows of K to decompose, however few the columns. A GPU's `eigh` is slow beside its products.
    eigen_rows: int
    # Entries for one Cholesky factor, and for one at each λ of a grid or each step of a search.
    cholesky: int
    cholesky_each: int
    # With K stored, more columns in a pass than this buy nothing, and wait for the slowest λ.
    columns: float
    # A factorisation that holds more numbers than this fills the device without a batch.
    batched_factor: int


LIMITS = {
    "cpu": Limits(1500, 2000, 1000, 32, 2**21),
    "gpu": Limits(1024, 4096, 2048, math.inf, 2**25),
}

# An eigendecomposition costs about as much as conjugate gradients on n over this many columns.
_ROWS_A_COLUMN = 6
# Missing entries border the eigendecomposition, at the cost of their number squared times n. It
# beats a Cholesky factor while they are this share of the observed, and CG up to this many √n.
_BORDER_SHARE, _BORDER_ROOTS = 1 / 3, 16
# With this many coupled tasks or fewer, one factor of the joint Gram beats a factor a task.
_FEW_TASKS = 4
# The preconditioner's ranks, in units of √n, make its set-up cost about as much as twenty passes:
# for one solve, for at least `_MANY_SOLVES`, for masked tasks, and for the joint Gram matrix.
_RANK, _RANK_MANY, _RANK_MASKED, _RANK_JOINT = 8, 16, 5, 6
_MANY_SOLVES = 8
# Beyond this order, the small factorisations of a preconditioner or a basis take over.
_MOST_RANK = 2048
# Ranks are multiples of this, the number of pivots that are drawn at a time.
RANK_STEP = 32
# A preconditioner or a basis may take this many bytes, even where K is allowed none.
_LEAST_ROOM = 2**28
# A preconditioned solve takes about this many products for each of its columns.
_PRODUCTS = 5
# About how many arrays of Y's size one solve holds.
_VECTORS = 12
# Fewer columns than this make a slow product, however tall they are.
_LEAST_BLOCK = 256
# To rank a grid of λ takes no smaller a residual than this.
_RANKING = 1e-4
# The residuals to aim at and to accept, by the bytes of a number.
TOLERANCES = {4: (1e-5, 1e-3), 8: (1e-9, 1e-6)}


class Sizes(NamedTuple):
    """All that the choice depends on, besides the solver's options and the device.

    Attributes:
        rows, tasks, itemsize: n, m and the bytes of a number.
        width: the entries of a row, m or 1.
        missing, observed: bounds on the entries that a mask removes, and leaves.
        solves: about how many systems will share the route's factor.
        columns: how many columns they have in all, if their targets are the same.
        held_out: the rows on which the fit is to be scored, if every output is smoothed alike.
        purpose: "inverse" for what needs the exact inverse on entries, "entries" for a solve that
            feature space would ruin, and "ranking" for a grid of λ that is only compared.
    """

    rows: int
    tasks: int
    width: int
    itemsize: int
    structure: Structure
    missing: float
    observed: int
    intercept: Intercept = Intercept()
    devices: int = 1
    solves: int = 1
    columns: int = 0
    held_out: int = 0
    purpose: Literal["fit", "ranking", "entries", "inverse"] = "fit"

    @classmethod
    def of(cls, gram: Gram, weights: Weights, intercept: Intercept) -> "Sizes":
        layout, rows = gram.layout, weights.rows
        shape = len(rows), layout.count, layout.width, rows.dtype.itemsize
        counts = weights.missing(), weights.observed(layout.width)
        return cls(*shape, gram.structure, *counts, intercept, gram.shards.count)

    @property
    def complete(self) -> bool:
        """Whether the weighted operator is a Kronecker product."""
        return self.structure.kronecker and not self.missing

    @property
    def bordered(self) -> bool:
        """Whether it is one but for a few missing entries."""
        return self.structure.kronecker and self.missing <= _BORDER_SHARE * self.observed


def choose(sizes: Sizes, options: Options, device: Device) -> Route:
    """The route for a problem, or a `ValueError` if the one that is demanded cannot fit."""
    name = _name(sizes, options, device)
    aim, tol = TOLERANCES[sizes.itemsize]
    route = Route(name, aim, tol)
    if name in ("cg", "cg-joint", "feature-cg", "nystrom"):
        route = replace(route, max_iter=options.max_iter)
    if options.tol is not None:
        route = replace(route, aim=0.7 * options.tol, tol=options.tol)
    if sizes.purpose == "ranking" and options.method == "auto":
        route = loosened(route, min(tol / 2, _RANKING))
    if name in ("cg", "cg-joint"):
        route = _precondition(route, sizes, options, device)
    return _share(route, sizes, device)


def loosened(route: Route, aim: float) -> Route:
    """The same route, solving no more accurately than this."""
    return replace(route, aim=max(route.aim, aim), tol=max(route.tol, 2 * aim))


def storage(options: Options, device: Device) -> int:
    """The bytes that a stored kernel matrix may take."""
    if options.method == "direct":
        return device.memory // 8
    return devices.budget(options.memory, device)


def _name(sizes: Sizes, options: Options, device: Device) -> str:
    limits, p, m = LIMITS[device.platform], sizes.structure.features, sizes.tasks
    if options.method == "nystrom":
        if refusal := _too_large(p, sizes, device, eigen=True):
            raise ValueError(f"Nystrom {refusal}. Use fewer centers.")
        return "nystrom"
    moments = (1 if sizes.complete else m) * p**2 * sizes.itemsize
    if p and moments <= device.budget and sizes.purpose in ("fit", "ranking"):
        direct, order, limit = "feature-cholesky", p * m, limits.cholesky_each
        iterative = "feature-cg"
    else:
        if sizes.bordered:
            direct, order = "eigen", sizes.rows
            limit = max(limits.eigen_rows, _ROWS_A_COLUMN * m * sizes.solves)
            limit *= sizes.missing <= _BORDER_ROOTS * order**0.5
        else:
            direct, order = "cholesky", sizes.observed
            limit = limits.cholesky if sizes.solves == 1 else limits.cholesky_each
        by_task = sizes.complete or sizes.structure.independent or m > _FEW_TASKS
        iterative = "cg" if sizes.structure.kronecker and by_task else "cg-joint"

    if sizes.purpose == "inverse" and p:
        thin = sizes.rows * sizes.width * p * m
        if 2 * thin * p * m <= order**3 and not _too_large(p * m, sizes, device, True, 5 * thin):
            return "thin"
    border = 3 * int(sizes.missing) * order * m if direct == "eigen" else 0
    refusal = _too_large(order, sizes, device, direct == "eigen", border)
    if options.method != "direct" and sizes.purpose != "inverse":
        return direct if options.method == "auto" and order <= limit and not refusal else iterative
    if refusal:
        raise ValueError(
            f"A direct solve {refusal}. Use solver=ovk.CG(). Leave-one-out and the evidence have "
            "no such route: validate on folds or a hold-out set instead."
        )
    return direct


def _too_large(order: int, sizes: Sizes, device: Device, eigen: bool, extra: int = 0) -> str | None:
    reason = devices.factoring_shortfall(order, sizes.itemsize, device, eigen=eigen, extra=extra)
    return reason and f"factors a {order:,} × {order:,} matrix here. That needs {reason}"


def krylov_block(m: int) -> int:
    """Y's columns and at least eight random ones: columns are cheap, and passes are dear."""
    return -(-(m + 8) // 32) * 32


def _precondition(route: Route, sizes: Sizes, options: Options, device: Device) -> Route:
    n, m = sizes.rows, sizes.width
    # Numbers that the factor may hold, beside the copies that building it takes.
    room = max(storage(options, device), _LEAST_ROOM) // (4 * sizes.itemsize)
    shared_room = room * sizes.devices
    if route.name == "cg-joint":
        bounds = [_RANK_JOINT * (n * m) ** 0.5, shared_room / (n * m)]
    elif sizes.complete:
        bounds = [(_RANK if sizes.solves < _MANY_SOLVES else _RANK_MANY) * n**0.5, shared_room / n]
    else:  # each task decomposes a matrix of this order, which must cost no more than a few passes
        bounds = [_RANK_MASKED * n**0.5, 1.1 * n ** (2 / 3), shared_room / n, (room / m) ** 0.5]
    rank = options.rank or max(int(min(*bounds, _MOST_RANK)) // RANK_STEP * RANK_STEP, RANK_STEP)
    route = replace(route, rank=rank)
    if route.name == "cg" and not sizes.complete and not sizes.structure.independent:
        # As many as make factoring their system cost a few passes.
        order = min(int((4 * n * n * m) ** (1 / 3)), _MOST_RANK)
        route = replace(route, directions=min(order // min(rank, n), m - 1))

    block = krylov_block(m)
    if not sizes.complete or sizes.intercept.couples or block > n or sizes.columns <= m:
        return route
    if options.basis is not None:
        return replace(route, basis=min(options.basis, n + block))
    size = min(_MOST_RANK, n // 2, 2 * room // n)
    pays = size >= 8 * block and _PRODUCTS * sizes.columns > 2 * size
    return replace(route, basis=size if pays else 0)


def _share(route: Route, sizes: Sizes, device: Device) -> Route:
    """How many λ, and how many tasks, are solved together."""
    limits, n, m = LIMITS[device.platform], sizes.rows, sizes.tasks
    entries, order = n * sizes.width, sizes.structure.features * m
    held = {
        "eigen": 3 * sizes.missing * entries,
        "cholesky": 4 * sizes.observed**2,
        "thin": order * entries,
        "feature-cholesky": 4 * order**2,
        "cg": (m + 3 * route.directions**2) * route.rank**2 if route.directions else 0,
    }.get(route.name, 0)
    vectors = _VECTORS // 3 if route.name == "nystrom" else _VECTORS  # its unknown is small
    batch = device.budget // ((vectors * entries + held) * sizes.itemsize)
    if held > limits.batched_factor:
        batch = 1
    if route.max_iter and sizes.structure.kronecker and sizes.structure.stored:
        batch = min(batch, limits.columns / m)

    apart = sizes.complete and sizes.structure.independent and not sizes.intercept.couples
    apart = apart and not route.in_features
    block = max(4 * device.tile**2 // n, _LEAST_BLOCK)  # four tiles' worth of columns
    return replace(
        route,
        batch=max(int(batch), 1),
        block=block if apart and m > block and not route.basis else 0,
        # In feature space the coefficients cancel at small λ, and the usual route is cheap anyway.
        smoother=apart and 0 < 2 * sizes.held_out < m,
    )
