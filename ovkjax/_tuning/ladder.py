"""A coarse search for the lengthscales' basin, and for the level of the noise.

The evidence is flat where everything is noise, and wherever a lengthscale is far from the inputs'
spacing, and no gradient leads away from there. So a ladder of lengthscales, from the distance
between neighbours up to the diameter, is scored on a few small groups of entries. One
eigendecomposition scores every λ (Rasmussen and Williams, 2006, section 5.4.1).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from .._base import lapack, loops
from .._base.linalg import divide, magnitude, mm
from .._base.pytree import select
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._data.layouts import PerTask
from .._evidence.formula import negative_log_evidence
from .._gram.build import build
from .._kernels.base import Parametric
from .._kernels.custom import Categorical
from .._kernels.forms import Sampled
from .._kernels.operator import Kernel
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import RBF, Periodic, Radial
from .._kernels.supplied import is_own
from .periods import span_of, suggested_periods
from .subsets import ANCHORS, groups_of_entries
from .transforms import Free, children, from_free, is_output

# Entries in a group. Its eigendecomposition takes a few milliseconds.
_GROUP = 256
# Rungs for all inputs together; and for each alone, if there are no more than `_FEW_INPUTS`.
_RUNGS, _RUNGS_EACH, _FEW_INPUTS = 14, 5, 8
# The variances of the noise that are tried, over the kernel's. Float32 resolves the least.
_RATIOS = np.geomspace(1e-4, 10, 21)
# Nats that a candidate pays for each factor of e from the inputs' spread, which settles ties.
_TOLL = 0.3
# A lengthscale of this many spreads still has a gradient.
_LONGEST = 10
# A periodic or categorical lengthscale has no unit. Below this its functions are mere spikes.
_SHORTEST_PERIODIC = 0.05
# Periods are first tried with the lengthscales so many times below the inputs' spread.
_BESIDE_PERIODS = 1, 2
# A parameter of a user's own may be a length to any of these powers, and has this many rungs each.
_POWERS, _RUNGS_OWN = (1, -1, 2, -2), 6
# An eigenvalue below minus this share of the greatest is not rounding.
_INDEFINITE = 1e-4


class Lengthscale(NamedTuple):
    name: str
    owner: Any
    value: Array
    inputs: Float[Array, "e d"]  # as its kernel sees them
    live: Bool[Array, " e"]

    @property
    def is_period(self) -> bool:
        return not is_own(self.owner) and self.name.endswith("period")


def lengthscales(
    node: Any, names: tuple[str, ...], X: Array, live: Array, path: str = ""
) -> Iterator[Lengthscale]:
    """Those that are free, periods among them. Any positive parameter of a user's own kernel may
    be one."""
    for name, domain, value in node._parameters() if isinstance(node, Parametric) else ():
        if path + name in names and (
            domain == "positive" if is_own(node) else name in ("lengthscale", "period")
        ):
            yield Lengthscale(path + name, node, value, X, live)
    if isinstance(node, Sampled):
        X, live = node.grid, jnp.ones(len(node.grid), bool)
    elif isinstance(node, ScalarKernel) and "base" in vars(node):
        X = node._replace(base=RBF())._embed(X)
    for inner, child in children(node, path):
        yield from lengthscales(child, names, X, live, inner)


def _spacing(X: Float[Array, "e d"], live: Array) -> Float[Array, ""]:
    """A short one among the distances from a row to the nearest that differs, at most one."""
    squares = lax.map(lambda x: jnp.sum((X - x[None]) ** 2, 1), X[:_GROUP])
    nearest = jnp.min(jnp.where((squares > 0) & live[None], squares, 1), 1, initial=1)
    nearest = jnp.sort(jnp.where(live[:_GROUP], nearest, 1))
    return jnp.sqrt(nearest[jnp.sum(live[:_GROUP]) // 4])


def _rungs(scale: Lengthscale) -> tuple[Array, Float[Array, "r ..."]]:
    """The logarithm of the lengthscale that spans the inputs, and of the ones to try."""
    if is_own(scale.owner):
        return _own_rungs(scale)
    given, X, live = jnp.log(scale.value), scale.inputs, scale.live[:, None]
    radial, d, unit = isinstance(scale.owner, Radial), X.shape[1], magnitude(X)
    X = (X - jnp.where(radial, X[:1], 0)) / unit
    squares = jnp.var(X, 0, where=live) if radial else jnp.mean(X**2, 0, where=live)
    squares = d * squares if given.size > 1 else jnp.sum(squares, keepdims=True)
    spread = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    natural = jnp.where(squares > 0, jnp.log(unit * spread), given.ravel())
    if isinstance(scale.owner, Periodic | Categorical):
        natural, low = jnp.zeros_like(natural), jnp.asarray(_SHORTEST_PERIODIC, X.dtype)
    elif radial:
        X /= spread[None]
        low = _spacing(X, scale.live)
    else:  # of an inner product, where it is only an amplitude
        return natural.reshape(given.shape), natural.reshape(1, *given.shape)
    rungs = [natural[None] + jnp.linspace(np.log(2), jnp.log(low), _RUNGS, dtype=X.dtype)[:, None]]
    if radial and 1 < given.size <= _FEW_INPUTS:
        lows = jnp.log(lax.map(lambda x: _spacing(x[:, None], scale.live), X.T))
        steps = jnp.linspace(0.3, 0.9, _RUNGS_EACH, dtype=X.dtype)[:, None, None]
        rungs.append(natural[None] + (steps * jnp.diag(lows)[None]).reshape(-1, d))
    return natural.reshape(given.shape), jnp.concatenate(rungs).reshape(-1, *given.shape)


def _own_rungs(scale: Lengthscale) -> tuple[Array, Float[Array, "r ..."]]:
    """Its unit is unknown, so the value given is the natural one. Its entries keep their ratios."""
    given = jnp.log(scale.value)
    lengths = _rungs(scale._replace(owner=RBF(), value=jnp.ones((), given.dtype)))[1]
    lengths = jnp.linspace(lengths[0], lengths[-1], _RUNGS_OWN)
    levels = jnp.concatenate([power * lengths for power in _POWERS]).astype(given.dtype)
    return given, jax.vmap(lambda level: given - given.mean() + level)(levels)


class Found(NamedTuple):
    """The logarithms of the best lengthscales, and of the longest that have a gradient; the
    noise's variance over the kernel's; and the span of the inputs along each period."""

    best: Free
    longest: Free
    ratio: Float[Array, ""]
    spans: Free


def _periods(period: Lengthscale, data: Dataset, y: Array) -> tuple[Array, Float[Array, "r ..."]]:
    """The span of its inputs, and the logarithms of the periods to try."""
    shape, columns = period.value.shape, period.inputs.T[: period.value.size]
    spans = jax.vmap(span_of, (0, None))(columns, period.live).reshape(shape)
    if is_output(period.name):
        return spans, jnp.log(period.value)[None]
    found = lax.map(lambda x: suggested_periods(x, data, y), columns)
    return spans, jnp.log(found.T).reshape(-1, *shape)


def climb(
    kernel: Kernel,
    data: Dataset,
    y: Array,
    names: tuple[str, ...],
    key: Array,
    completed: Callable[[Free], Free] = dict,
) -> Found:
    """`y` holds the targets, without their intercept and in a unit that the tasks share.
    `completed` adds the parameters that follow from a trial's."""
    count = min(-(-data._weights.observed(y.shape[1]) // _GROUP), ANCHORS)
    rows, columns, live = groups_of_entries(data, count, _GROUP, key)
    weights = jnp.where(live, data._entry_weights[rows, columns], 0)
    tasks = columns if data.task is None else data.task[rows]
    groups = data.X[rows], tasks, weights, y[rows, columns] / magnitude(y)
    seen = data.X[rows.ravel()], live.ravel()

    given, natural, rungs, longest = {}, {}, {}, {}
    for scale in lengthscales(kernel, names, *seen):
        given[scale.name] = jnp.log(scale.value)
        if not scale.is_period:
            natural[scale.name], rungs[scale.name] = _rungs(scale)
            longest[scale.name] = natural[scale.name] + np.log(_LONGEST).item()
    spans = {}
    if len(given) > len(natural):
        for scale in lengthscales(kernel, names, data.X, data._entry_weights.sum(1) > 0):
            if scale.is_period:
                spans[scale.name], rungs[scale.name] = _periods(scale, data, y)
    start, unravel = ravel_pytree(given | {n: jnp.minimum(given[n], longest[n]) for n in longest})

    def score(point: Array) -> tuple[Array, Array]:
        trial = unravel(point)
        tried = from_free(kernel, completed(trial))
        values, ratios = map_batched(lambda g: _score(tried, data, *g), groups, 1)
        toll = sum(jnp.abs(trial[name] - natural[name]).mean() for name in natural)
        return values.sum() + _TOLL * toll, jnp.exp(jnp.log(ratios).mean())

    def attempt(best: tuple[Array, Array, Array], change: tuple[Array, Array]) -> Any:
        point = jnp.where(*change, best[0])
        value, ratio = score(point)
        return select(value < best[1], (point, value, ratio), best)

    never = jnp.full((), jnp.inf, y.dtype)
    first = start.astype(y.dtype), never, jnp.ones_like(never)
    best, _, ratio = loops.fold(attempt, first, _changes(rungs, natural, first[0]))
    return Found(unravel(best.astype(start.dtype)), longest, ratio, spans)


def _changes(
    rungs: Free, natural: Free, start: Array
) -> tuple[Bool[Array, "c p"], Float[Array, "c p"]]:
    """Which parameters each attempt sets, and to what: first none, then all the lengthscales
    together, and then each alone. Together they are a rung apart, so that equal terms can come to
    differ. Each period is tried after those, and before them beside long lengthscales, at
    which no other term can take its cycles."""
    tables = {name: rungs[name].reshape(len(rungs[name]), -1) for name in sorted(rungs)}
    ends = dict(zip(tables, np.cumsum([t.shape[1] for t in tables.values()]), strict=True))

    def setting(chosen: dict[str, Array]) -> tuple[np.ndarray, Array]:
        count = max(map(len, chosen.values()), default=1)
        mask, values = (
            np.zeros((count, len(start)), bool),
            jnp.zeros((count, len(start)), start.dtype),
        )
        for name, table in chosen.items():
            columns = slice(int(ends[name]) - table.shape[1], int(ends[name]))
            mask[:, columns] = True
            values = values.at[:, columns].set(table.astype(start.dtype))
        return mask, values

    lengths = {name: table for name, table in tables.items() if name in natural}
    spanning, cycles = [], []
    for name in sorted(tables.keys() - natural.keys()):
        own, period = name.removesuffix("period") + "lengthscale", {name: tables[name]}
        smooth = period | {n: value.reshape(1, -1) for n, value in natural.items() if n == own}
        cycles += [smooth, period]
        for times in _BESIDE_PERIODS:
            level = {n: value.reshape(1, -1) - np.log(times).item() for n, value in natural.items()}
            spanning.append(level | smooth)
    together = []
    if sum(len(table) > 1 for table in lengths.values()) > 1:
        steps = [np.minimum(np.arange(_RUNGS) + i % 3, _RUNGS - 1) for i in range(len(lengths))]
        pairs = zip(lengths.items(), steps, strict=True)
        together = [{name: table[s % len(table)] for (name, table), s in pairs}]
    alone = [{name: table} for name, table in lengths.items()]
    masks, values = zip(*map(setting, [{}, *spanning, *together, *alone, *cycles]), strict=True)
    return jnp.asarray(np.vstack(masks)), jnp.vstack(values)


def _score(
    kernel: Kernel, data: Dataset, X: Array, tasks: Array, weights: Array, y: Array
) -> tuple[Array, Array]:
    """Minus one group's log evidence at its best ratio, and that ratio. Each task's kernel is
    brought to size one. A user's kernel that is indefinite at these parameters scores infinity."""
    layout, entries = PerTask(data.num_tasks, tasks), jnp.arange(len(X))
    G, live = build(kernel, X, layout).submatrix(entries, entries), (weights > 0).astype(y.dtype)
    sizes = divide(layout.total((weights * jnp.diagonal(G))[:, None]), layout.total(live[:, None]))
    root = jnp.sqrt(divide(weights, layout.spread(sizes)[:, 0]))
    values, vectors = lapack.eigh(root[:, None] * G * root[None])
    squares = mm(jnp.sqrt(weights / magnitude(weights)) * y, vectors) ** 2
    ratios = jnp.asarray(_RATIOS, y.dtype)
    growth = jnp.maximum(values, 0)[None] / ratios[:, None]
    quadratic = jnp.sum(squares[None] / (1 + growth), 1) + jnp.finfo(y.dtype).tiny
    count = jnp.maximum(live.sum(), 1)
    scores = count * negative_log_evidence(quadratic, jnp.log1p(growth).sum(1), count)
    indefinite = values[0] < -_INDEFINITE * values[-1]
    return jnp.where(indefinite, jnp.inf, scores.min()), ratios[scores.argmin()]
