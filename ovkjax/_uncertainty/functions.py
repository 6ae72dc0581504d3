"""Draws of the posterior that are functions.

A draw is the mean, plus a draw g of the prior, less the fit to g and a draw of the noise (Wilson,
Borovitskiy, Terenin, Mostowsky and Deisenroth, 2020, "Efficiently sampling functions from Gaussian
process posteriors"). The fit is the library's own, and only g is approximate. Each draw has
frequencies of its own, so that over many draws the covariance is exact.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._base import lapack
from .._base.devices import require_room
from .._base.linalg import divide, mm, sqrt
from .._base.programs import program
from .._base.pytree import Node, cast
from .._base.tiles import length, map_batched, map_blocks, strip_height, tile_size
from .._data.layouts import Layout, layout_of
from .._kernels.operator import Kernel
from .._kernels.task_matrix import TaskMatrix
from .._kernels.waves import Summand, Waves, features, refusal, summands
from .._ridge.holding import in_own_precision
from .._ridge.model import Model
from .._solvers.route import SolveInfo, worst_of
from . import draws
from .solved import Source

# The fields in which two fits to the same rows differ.
_FITTED = "coef", "intercept", "_feature_weights", "_center_weights"


class PriorDraw(Node):
    """For each term of the kernel and each of its summands: the waves, and standard normal
    weights. Those on waves are many, and half precision leaves them as normal as they were."""

    waves: tuple[tuple[Waves | None, ...], ...]
    weights: tuple[tuple[Float[Array, "f m"], ...], ...]

    @classmethod
    def of(cls, kernel: Kernel, X: Array, m: int, count: int, key: Array) -> "PriorDraw":
        def of_summand(summand: Summand, key: Array) -> tuple[Waves | None, Array]:
            first, second = jax.random.split(key)
            if summand.is_linear:
                return None, jax.random.normal(
                    first, (features(summand, None).shape[1], m), X.dtype
                )
            weights = jax.random.normal(first, (count, m), jnp.float32).astype(jnp.float16)
            return Waves.of(summand, second, count), weights

        def of_term(parts: list[Summand], key: Array) -> Any:
            return zip(*map(of_summand, parts, jax.random.split(key, len(parts))), strict=True)

        terms = _summands(kernel, X[:1])
        return cls(*zip(*map(of_term, terms, jax.random.split(key, len(terms))), strict=True))

    def at(self, kernel: Kernel, roots: tuple[Array, ...], X: Array, layout: Layout) -> Array:
        def block(rows: tuple[Array, Layout]) -> Array:
            total: Any = 0
            terms = zip(_summands(kernel, rows[0]), self.waves, self.weights, roots, strict=True)
            for parts, waves, weights, root in terms:
                pairs = zip(map(features, parts, waves), weights, strict=True)
                white = reduce(jnp.add, (mm(F, W.astype(F.dtype)) for F, W in pairs))
                total += TaskMatrix(root).apply(white)
            return rows[1].gather(total)

        return map_blocks(block, (X, layout), tile_size())


def _summands(kernel: Kernel, X: Array) -> list[list[Summand]]:
    for i, term in enumerate(kernel.terms):
        if i not in kernel._separable_terms:
            raise refusal(type(term).__name__)
    return [summands(term.input, X) for term in kernel._separable_terms.values()]


class Draws(Node):
    """What `Posterior.draw` returns: `num` functions, which are called together.

    Attributes:
        model: the posterior's, whose predictions are the draws' mean.
        info: how the worst of the draws' solves ended.
    """

    model: Model
    info: SolveInfo
    _deviations: Float[Array, " m"]  # σ, and NaN for a task whose intercept no entry tells
    _roots: tuple[Array, ...]  # of each term's B
    # These two have a leading axis of draws.
    _priors: PriorDraw
    _fits: tuple[Array | None, ...]

    @in_own_precision
    def __call__(self, X: Any, task: Any = None) -> Float[Array, "num k *m"]:
        """Every draw at `X`, (num, k, m). With `task`, as in `predict`, it is (num, k)."""
        model = self.model
        X = model._read(X)
        task, local = model._read_task(task, len(X)), self._replace(model=model._local)
        if model._targets and task is not None:
            return jax.vmap(model._of_task, (0, None))(_values(local, X, None), task)
        return _values(local, X, task)


@program
def _values(drawn: Draws, X: Array, task: Array | None) -> Array:
    model, num, m = drawn.model, length(drawn._fits), len(drawn._deviations)
    layout = layout_of(task, m)
    shape = num, len(X), layout.width
    require_room("The draws' values", shape, X.dtype, 3, "Ask for fewer rows at a time.")

    def departure(draw: tuple[PriorDraw, Any]) -> Array:
        fit = model._replace(**dict(zip(_FITTED, draw[1], strict=True)))
        fitted = fit.predict(X, task)
        return draw[0].at(model.kernel, drawn._roots, X, layout) - fitted.reshape(shape[1:])

    values = jnp.zeros(shape, X.dtype)
    if len(X):
        batch = _at_once(drawn._priors, len(X))
        departures = map_batched(departure, (drawn._priors, drawn._fits), batch)
        mean = model.predict(X, task).reshape(1, *shape[1:])
        values = mean + layout.spread(drawn._deviations)[None] * departures
    return values if task is None else values[..., 0]


def _at_once(priors: PriorDraw, rows: int) -> int:
    """How many draws to evaluate together."""
    shapes = [weights.shape for weights in jax.tree.leaves(priors.weights)]
    return strip_height(sum(f * (m + min(rows, tile_size())) for _, f, m in shapes))


def _root(B: TaskMatrix) -> Array:
    return sqrt(B.values) if B.is_diagonal else draws.root_of(B.values)


@partial(program, static_argnames=("num", "count"))
def draw(
    model: Model,
    source: Source,
    amplitude: Float[Array, ""],
    unknown: Bool[Array, " m"] | bool,
    key: Array,
    num: int,
    count: int,
) -> Draws:
    """`count` is how many waves each summand has. The model is measured from its origin."""
    data, m = source.data, source.data.num_tasks
    kernel, dtype = cast(model.kernel, data.X.dtype), data.X.dtype
    parts = sum(map(len, _summands(kernel, data.X[:1])))
    shape = num, len(data.X) * data.Y.shape[1] + parts * count * (m + data.X.shape[1] + 2)
    require_room("The draws", shape, dtype, 1, "Draw fewer at a time.")
    of_priors, of_noise = jax.random.split(key, (2, num))
    prior = partial(PriorDraw.of, kernel, data.X, m, count)
    priors = map_batched(prior, of_priors, strip_height(parts * count * m))
    roots = tuple(_root(term.output._resolve(dtype)) for term in kernel._separable_terms.values())

    def targets(draw: tuple[PriorDraw, Array]) -> Array:
        g = draw[0].at(kernel, roots, data.X, data._layout)
        return jnp.where(data._entry_weights > 0, g + _noise(source, draw[1]), 0)

    fit, batch = source.fitter(local=True)

    def fitted(y: Array) -> tuple[Any, SolveInfo]:
        found = fit(y)
        return tuple(vars(found)[name] for name in _FITTED), found.info

    Y = map_batched(targets, (priors, of_noise), _at_once(priors, len(data.X)))
    fits, infos = map_batched(fitted, Y, batch)
    deviations = jnp.where(unknown, jnp.nan, jnp.full(m, sqrt(amplitude)))
    return Draws(model, worst_of(infos), deviations, roots, priors, fits)


def _noise(source: Source, key: Array) -> Float[Array, "n k"]:
    data, shift = source.data, source.shift
    z = jax.random.normal(key, data.Y.shape, data.Y.dtype)
    if shift.ndim < 2:
        return z * sqrt(divide(data._layout.spread(shift), data._entry_weights))
    root = lapack.cholesky(data._covariance(shift))
    return mm(z, root.T) * sqrt(divide(1, data.weights))[:, None]
