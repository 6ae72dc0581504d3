"""The Gaussian process whose mean is the fit."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import checks
from .._base.autodiff import known_value
from .._base.devices import require_room
from .._base.linalg import mm, sqrt
from .._base.programs import program
from .._base.pytree import Node
from .._base.tiles import map_blocks, tile_size
from .._data.grid import Grid
from .._data.layouts import layout_of
from .._kernels.closures import with_all_closures
from .._kernels.levels import levels_at
from .._ridge.arguments import warn_if_failed
from .._ridge.continuum import sampled_forms
from .._ridge.holding import in_own_precision, warn_if_rounded
from .._ridge.model import Model
from . import draws, functions
from .evaluate import covariance, guarded_by
from .functions import Draws
from .query import Independent, Positions, Query, Support, Variances, prior_at
from .solved import Design, Source

# The matrices that a square root holds, with the eigendecomposition's workspace.
_ROOT_COPIES = 7


class Posterior(Node):
    """What `posterior` returns: a fitted model, and how sure its predictions are.

    Attributes:
        model: The model that `fit` gives. Its predictions are the posterior mean.
        amplitude: σ², the factor on the kernel and on the noise.
        looseness: The share by which a standard deviation may exceed the exact one, from the
            low-rank bound of a large problem and from rounding. It does not cover the error of
            Nyström's model itself.
    """

    model: Model
    amplitude: Float[Array, ""]
    looseness: Float[Array, ""]
    _noise: Float[Array, " m"]
    _variances: Variances
    # With a shared intercept: a fit to ones without it, and the intercept's precision.
    _level: tuple[Model, Float[Array, ""]] | None
    # What derivatives in the kernel, the data and λ are taken from. It is not saved.
    _source: Source | None = None
    # What a draw needs of that. It is saved, but not under Nyström, which keeps no training rows.
    _design: Design | None = None

    @in_own_precision
    def variance(
        self, X: Any, task: Any = None, *, noise: bool = False, grid: Any = None
    ) -> Float[Array, "k *m"]:
        """The variance of the function at `X`, shaped like `model.predict(X, task, grid=grid)`.

        With `noise`, that of a new observation of weight 1. A task that was never observed has an
        infinite variance if it has an intercept of its own. On a `grid`, the noise and the
        intercept come from the known outputs that are alike, and the only derivatives are in `X`
        and `grid`.
        """
        given, X = X, self.model._read(X)
        if grid is not None:
            return _on_grid(self._local, X, self.model._read_grid(grid, X, task), bool(noise))
        task = self.model._read_task(task, len(X))
        whole_rows = bool(self.model._targets) and task is not None
        asked = None if whole_rows else task
        variance, cells = partial(_variance, noise=bool(noise)), self.model._locate(given, X)
        if cells is not None and self._variances.takes(cells):
            values = variance(self._local, X, asked, grid=cells)
        else:
            held = sum(leaf.size for leaf in jax.tree.leaves(self._variances))
            values = self.model._on_padded(variance, self._local, X, asked, held)
        return self.model._of_task(values, task) if whole_rows else values

    @in_own_precision
    def covariance(self, X: Any) -> Float[Array, "k m k m"]:
        """The function's covariance between every point of `X` and every output."""
        return _covariance(self._local, self.model._read(X))

    @in_own_precision
    def sample(self, X: Any, key: Array, num: int = 1) -> Float[Array, "num k m"]:
        """`num` joint draws of the function at `X`. They are differentiable in `X`.

        They are exact, for any kernel, but cost k³ and hold only at these k points. To optimise a
        draw, to ask it again elsewhere, or for more than a few thousand points, use `draw`.

        With independent tasks, or a separable kernel and no gaps, it factors one k × k matrix at a
        time. Otherwise, and for a derivative, it factors the whole covariance.
        """
        if key is None:
            raise TypeError("sample needs a key, such as jax.random.key(0).")
        return _sample(
            self._local, self.model._read(X), checks.read_key(key), checks.count(num, "num")
        )

    def draw(self, key: Array, num: int = 1, *, waves: int = 1024) -> Draws:
        """`num` draws that are functions: `f = post.draw(key, num)`, and `f(X)` is (num, k, m).

        `f` is a pytree, which passes through `jit`, `vmap`, `scan` and `grad`. It has one value at
        each point, whatever else is asked. Drawing costs a fit with `num` right-hand sides.

        Each term must be `Separable`, of `RBF`, `Matern`, `RationalQuadratic`, `Laplacian`,
        `Periodic` or `Linear`, their sums and multiples, products of all but `Linear`, or `Columns`
        or `Features` of these. For other kernels, use `sample`.

        Args:
            key: a JAX key.
            num: how many.
            waves: how many cosines stand for each stationary term of the prior. The draws' mean and
                covariance are exact for any number. More make each draw more nearly Gaussian.

        Example:
            >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
            >>> post = ovk.posterior(kernel, ovk.dataset([0.0, 1.0], [1.0, 2.0]), 1e-3)
            >>> f = post.draw(jax.random.key(0), 5)
            >>> jax.jacobian(f)(jnp.array([0.5])).shape
            (5, 1, 1, 1)
        """
        if key is None:
            raise TypeError("draw needs a key, such as jax.random.key(0).")
        checks.read_key(key)
        counts = checks.count(num, "num"), checks.count(waves, "waves")
        self.model._require_one()
        warn_if_rounded(self.model)
        source, model = self._source, self.model._local
        if source is None and self._design is None:
            raise ValueError(
                "draw needs the training rows and their weights, which are not stored with a "
                "posterior under Nystrom, or by releases up to 0.2.0. Draw before saving, and save "
                "the draws; or call ovk.posterior again; or use sample."
            )
        source = source or self._design.source(model)  # type: ignore[union-attr]
        drawn = functions.draw(
            model, source, self.amplitude, self._variances.unknown(), key, *counts
        )
        warn_if_failed(drawn.info, source.settings)
        return drawn._replace(model=self.model)

    def _padded(self, rows: int) -> "Posterior":
        """For an eager call, which takes no derivative."""
        return self._resized(rows)._replace(_source=None, _design=None)

    def _resized(self, rows: int) -> "Posterior":
        model, level = self.model._padded(rows), self._level
        if level is not None:
            level = level[0]._padded(rows), level[1]
        variances = self._variances.resized(
            len(model.X), layout_of(model.task, len(self._noise)).width
        )
        return self._replace(model=model, _variances=variances, _level=level)

    @property
    def _local(self) -> "Posterior":
        """As programs take it. All but its model are measured from the origin already."""
        return self._replace(model=self.model._local)

    @property
    def _support(self) -> Support:
        model = self.model
        kernel = with_all_closures(model.kernel, model.X)
        return lax.stop_gradient(Support(kernel, model.X, model.task, model._grid))

    def _independent(self, X: Array) -> Independent | None:
        correlated = self.model.lam.ndim == 2  # which ties even independent tasks together
        return None if correlated else self._variances.independent(self._support, X)

    def _unit(self, query: Query) -> Array:
        """The covariance per unit amplitude."""
        c = covariance(
            self._source and self._source.unshared, (self._variances, self._support), query
        )
        if self._level is None:
            return c
        return c + query.inner(self._of_level(query).reshape(*query.shape, 1))

    def _of_level(self, query: Query, positions: Array | None = None) -> Array:
        """How the function moves with one deviation of a shared intercept."""
        assert self._level is not None
        ones, precision = self._level
        if query.grid is None:
            fitted = ones.predict(query.X, query.task, grid=positions)
        else:
            fitted = ones._expansion.on_grid(query.X, query.layout, query.grid)
        return (1 - fitted) / jnp.sqrt(precision)


@partial(program, static_argnames="noise")
def _variance(
    post: Posterior, X: Array, task: Array | None, noise: bool, grid: Grid | None = None
) -> Array:
    m = len(post._noise)
    query = Query(X, layout_of(task, m), grid=grid)
    require_room("The variances", query.shape, X.dtype, 2, "Ask for fewer rows at a time.")
    values = jnp.zeros(query.shape, X.dtype)
    if len(X):
        values = post._unit(query) + noise * query.spread(post._noise)
        values = query.layout.marked(X, _amplified(post, values))
    return values[:, 0] if task is not None or post.model._flat else values


def _amplified(post: Posterior, values: Array) -> Array:
    """An infinite variance stays so at an amplitude of 0, and spoils no derivative."""
    unknown = jnp.isinf(values)
    return jnp.where(unknown, jnp.inf, post.amplitude * jnp.where(unknown, 0, values))


@partial(program, static_argnames="noise")
def _on_grid(post: Posterior, X: Array, grid: Array, noise: bool) -> Float[Array, "k g"]:
    message = "A variance on a grid has no derivative in the kernel, the data or λ."
    variances, support = guarded_by((post._variances, post._support), post._source, message)
    forms, m = sampled_forms(support.kernel), len(post._noise)
    known = jnp.broadcast_to(~jnp.asarray(variances.unknown()), (m,))
    levels = levels_at(forms, post.model.intercept, known, grid)
    cross, own = zip(*((form.towards(grid), form.own(grid)) for form in forms), strict=True)
    at = Positions(cross, own, levels.weights.T)

    def block(X: Array) -> Array:
        spare = variances.rounding() * prior_at(support.kernel, X, at)
        return jnp.maximum(variances.at_positions(support, X, at), 0) + spare

    if not len(X):
        return jnp.zeros((0, len(grid)), X.dtype)
    values = map_blocks(block, X, max(tile_size() // m, 1))
    if post._level is not None:
        values += post._of_level(Query(X, layout_of(None, m)), grid) ** 2
    if noise:
        shares = jnp.maximum(levels_at(forms, post._noise, known, grid).weights, 0)
        values += (mm(shares, post._noise) / shares.sum(1))[None]
    return layout_of(None, m).marked(X, post.amplitude * values + levels.doubt[None])


def _require_whole(post: Posterior, X: Array, copies: int) -> None:
    remedy = "Ask for fewer points at a time, or for their variances."
    require_room("The covariance", (len(X), len(post._noise)) * 2, X.dtype, copies, remedy)


@program
def _covariance(post: Posterior, X: Array) -> Float[Array, "k m k m"]:
    _require_whole(post, X, 4)
    query = Query(X, layout_of(None, len(post._noise)), whole=True)
    if not len(X):
        return jnp.zeros(2 * query.shape, X.dtype)
    return _amplified(post, post._unit(query))


@partial(program, static_argnames="num")
def _sample(post: Posterior, X: Array, key: Array, num: int) -> Float[Array, "num k m"]:
    k, m = len(X), len(post._noise)
    require_room("The samples", (num, k, m), X.dtype, 4, "Draw fewer at a time.")
    if not k:
        return jnp.zeros((num, k, m), X.dtype)
    keys, plain = jax.random.split(key), post._replace(_level=None)
    inputs = plain, X, jax.random.normal(keys[0], (num, k, m), X.dtype)
    held, at, z = lax.stop_gradient(inputs)
    variances = held._unit(Query(at, layout_of(None, m)))
    if (parts := held._independent(at)) is None:
        noise = _from_whole(inputs)
    else:
        require_room("The covariance", (k, k), X.dtype, _ROOT_COPIES, "Ask for fewer points.")
        noise = known_value(_from_whole, inputs, draws.from_parts(parts, variances, z))
    if post._level is not None:
        level = post._of_level(Query(X, layout_of(None, m))).reshape(1, k, m)
        noise += jax.random.normal(keys[1], (num, 1, 1), X.dtype) * level
    noise = jnp.where(jnp.isinf(variances)[None], jnp.nan, sqrt(post.amplitude) * noise)
    return post.model.predict(X).reshape(1, k, m) + noise


def _from_whole(inputs: tuple[Posterior, Array, Array]) -> Float[Array, "num k m"]:
    post, X, z = inputs
    _require_whole(post, X, _ROOT_COPIES)
    query = Query(X, layout_of(None, len(post._noise)), whole=True)
    c = post._unit(query).reshape(z[0].size, -1)
    # The margin for rounding would be white noise.
    spare = lax.stop_gradient(post._variances.margin(post._support, query)).ravel()
    parts = post._independent(X)
    return draws.from_whole(c - jnp.diag(spare), parts, jnp.diagonal(c).reshape(z.shape[1:]), z)
