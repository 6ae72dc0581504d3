"""The Gaussian process whose mean is the fit."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._base import checks, devices
from .._base.autodiff import known_value
from .._base.devices import require_room
from .._base.linalg import mm, sqrt
from .._base.programs import is_eager, program, tiny
from .._base.pytree import Node, take
from .._base.tiles import map_blocks, tile_size
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._kernels.closures import with_all_closures
from .._kernels.custom import shaped
from .._kernels.levels import levels_at
from .._kernels.operator import Kernel
from .._ridge.arguments import Settings, guarded, read_lam, read_settings, warn_if_failed
from .._ridge.continuum import sampled_forms
from .._ridge.fit import fit_checked
from .._ridge.holding import in_own_precision
from .._ridge.job import run_job
from .._ridge.model import Model
from .._ridge.padding import padded, sizes_of
from .._solvers import plans
from .._solvers.exact.inverse import noise_of
from .._solvers.intercept import Intercept
from .._solvers.options import Solver
from . import draws
from .evaluate import covariance, guarded_by, margin, projection_for, variances_of
from .low_rank import Projection
from .query import Positions, Query, Support, Variances, prior_at
from .solved import Source

_TOO_LOOSE = 0.05
_CHECKED_ROWS = 32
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
        X = self.model._read(X)
        if grid is not None:
            return _on_grid(self._local, X, self.model._read_grid(grid, X, task), bool(noise))
        task = self.model._read_task(task, len(X))
        whole_rows = bool(self.model._targets) and task is not None
        asked = None if whole_rows else task
        held = sum(leaf.size for leaf in jax.tree.leaves(self._variances))
        values = self.model._on_padded(
            partial(_variance, noise=bool(noise)), self._local, X, asked, held
        )
        return self.model._of_task(values, task) if whole_rows else values

    @in_own_precision
    def covariance(self, X: Any) -> Float[Array, "k m k m"]:
        """The function's covariance between every point of `X` and every output."""
        return _covariance(self._local, self.model._read(X))

    @in_own_precision
    def sample(self, X: Any, key: Array, num: int = 1) -> Float[Array, "num k m"]:
        """`num` joint draws of the function at `X`. They are differentiable in `X`.

        With independent tasks, or a separable kernel and no gaps, it factors one k × k matrix at a
        time. Otherwise, and for a derivative, it factors the whole covariance.
        """
        if key is None:
            raise TypeError("sample needs a key, such as jax.random.key(0).")
        return _sample(
            self._local, self.model._read(X), checks.read_key(key), checks.count(num, "num")
        )

    def _padded(self, rows: int) -> "Posterior":
        """For an eager call, which takes no derivative."""
        return self._resized(rows)._replace(_source=None)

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
        return lax.stop_gradient(Support(kernel, model.X, model.task))

    def _unit(self, query: Query) -> Array:
        """The covariance per unit amplitude."""
        c = covariance(self._source, (self._variances, self._support), query)
        if self._level is None:
            return c
        return c + query.inner(self._of_level(query.X, query.task).reshape(*query.shape, 1))

    def _of_level(self, X: Array, task: Array | None = None, grid: Array | None = None) -> Array:
        """How the function moves with one deviation of a shared intercept."""
        assert self._level is not None
        ones, precision = self._level
        return (1 - ones.predict(X, task, grid=grid)) / jnp.sqrt(precision)


def posterior(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    amplitude: Any = None,
    loss: Literal["squared"] = "squared",
    key: Array | None = None,
) -> Posterior:
    """Fit, and keep what says how sure the predictions are.

    The fit is the mean of a Gaussian process with the prior σ²K, noise of variance σ²nλₜ/w on an
    entry of weight w, and a flat prior on intercepts. The variances are that process's, so they are
    as good as the kernel and λ: `tune` them by the evidence, or calibrate with `conformal`.

    A small problem's variances are exact. A large one's come from a low-rank factor, and are never
    understated. `looseness` says how far above they may be, and a warning follows beyond 5%. The
    rank grows as needed outside `jit`. `CG(rank=)` sets the least rank, and so the one under `jit`.

    Under `Nystrom` they are the sparse model's, with the prior variance that the centers miss added
    back. Far from the centers that returns to the prior. Near them it can be too small.

    A derivative in the query points costs what a variance does. One in the kernel, the data or λ
    costs a solve for each entry asked for.

    Args:
        kernel: As in `fit`.
        data: As in `fit`.
        lam: As in `fit`.
        solver: As in `fit`.
        intercept: As in `fit`.
        amplitude: σ². By default the value of greatest evidence, yᵀc/(N − intercepts).
        loss: Only the squared loss has a posterior.
        key: As in `fit`.

    Example:
        >>> import jax.numpy as jnp, ovkjax as ovk
        >>> X = jnp.linspace(0, 3, 20)[:, None]
        >>> data = ovk.dataset(X, jnp.hstack([jnp.sin(X), jnp.cos(X)]))
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> near, far = ovk.posterior(kernel, data, 1e-3).variance(jnp.array([[1.5], [9.0]]))
        >>> bool(jnp.all(near < far / 100))
        True
    """
    if not (isinstance(loss, str) and loss == "squared"):
        raise ValueError(
            f"Only the squared loss has a posterior, not {loss!r}. For a band around any model, "
            "use ovkjax.conformal."
        )
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    lam = guarded(read_lam(lam, data), kernel, data)
    if amplitude is not None:
        amplitude = checks.read_floats(amplitude, "amplitude")
        checks.require([checks.positive(amplitude, "amplitude")])
        if jnp.ndim(amplitude):
            raise ValueError("amplitude is one number. The output kernel scales each task.")
    sizes = sizes_of(kernel, data, settings)
    exact = not plans.variances_method(sizes, settings.options, devices.current(data)).max_iter
    purpose = "inverse" if exact else "entries"
    result = run_job(_posterior, kernel, data, settings, lam, amplitude, purpose=purpose)
    origin = result.model._origin
    data, settings = (
        data._from(origin),
        settings._replace(solver=settings.solver._for(data, origin)),
    )
    return result._replace(
        _source=_unshared(_source(result.model._local, kernel, data, settings, lam))
    )


def _source(model: Model, kernel: Kernel, data: Dataset, settings: Settings, lam: Array) -> Source:
    centers = model.X if settings.options.method == "nystrom" else None
    return Source(with_all_closures(kernel, data.X), data, lam, settings, centers)


def _posterior(
    kernel: Kernel, data: Dataset, settings: Settings, lam: Array, amplitude: Any
) -> Posterior:
    model = fit_checked(kernel, data, lam, settings)
    warn_if_failed(model.info, settings)
    source = _source(model, kernel, data, settings, lam)
    ones = None
    if settings.intercept.couples:
        flat = _of_ones(source)
        ones = fit_checked(kernel, flat.data, lam, flat.settings)
        warn_if_failed(ones.info, settings)

    choose = partial(plans.variances_method, options=settings.options, device=devices.current(data))
    rows = padded(kernel, data, settings, choose=choose)
    wide, models = source._replace(data=rows), (model, ones)
    if rows is not data:
        models = model._padded(len(rows.X)), ones and ones._padded(len(rows.X))
    space = projection_for(_unshared(wide), sizes_of(kernel, rows, settings))
    result, count = _assemble(*models, wide, space, amplitude)
    if rows is not data:
        result = result._resized(len(data.X))
    if amplitude is None:
        message = "No entry is left to estimate the amplitude from. Pass amplitude=, or more rows."
        checks.require([(checks.concrete(count) > 0, message)])
    if is_eager(result.looseness) and not float(result.looseness) <= _TOO_LOOSE:
        _warn(float(result.looseness), exact=space is None)
    return result._replace(model=model)


def _unshared(source: Source) -> Source:
    """Without a shared intercept, whose variance is added on its own."""
    if not source.settings.intercept.couples:
        return source
    return source._replace(settings=source.settings._replace(intercept=Intercept()))


def _of_ones(source: Source) -> Source:
    ones = np.ones(source.data.Y.shape, source.data.Y.dtype)
    return _unshared(source)._replace(data=source.data._replace(Y=ones))


@tiny
def _assemble(
    model: Model, ones: Model | None, source: Source, space: Projection | None, amplitude: Any
) -> tuple[Posterior, Array]:
    """The posterior, and how many entries are left after the intercepts."""
    system = source.system()
    noise, count = 1 / system.task_scale, noise_of(system)[0]
    if amplitude is None:
        amplitude = _energy(model, source) / count
    amplitude = jnp.where(amplitude >= 0, amplitude, jnp.nan).astype(noise.dtype)
    level = None if ones is None else (ones, _energy(ones, _of_ones(source)))
    variances, excess = variances_of(_unshared(source), space)
    result = Posterior(model, amplitude, excess, noise, variances, level)
    return result._replace(looseness=_looseness(result, source.data)), count


def _warn(looseness: float, exact: bool) -> None:
    share = f"{looseness:.0%}" if looseness < 1 else "over 100%"
    message = f"The standard deviations may be {share} too large, though never too small. "
    if exact:
        message = f"Rounding may put the standard deviations off by {share}. "
    remedy = "" if exact else "Raise the rank with solver=CG(rank=), or use Direct(). "
    checks.warn(f"{message}{remedy}In float32, raise λ or use float64.", checks.ConvergenceWarning)


def _energy(model: Model, source: Source) -> Float[Array, ""]:
    """yᵀHy, which is the least value of the fit's objective in units of the noise."""
    data, layout = source.data, source.data._layout
    scale = data._weights.dense(layout.width) / layout.spread(source.shift)
    if model._expansion.weights is None:  # the coefficients are accurate
        y = jnp.where(scale > 0, data.Y - layout.spread(model.intercept), 0)
        return jnp.maximum(jnp.sum(y * model._expansion.entries), 0)
    residuals = jnp.where(scale > 0, data.Y - model._at(data), 0)
    return jnp.sum(scale * residuals**2) + model.rkhs_norm**2


def _looseness(post: Posterior, data: Dataset) -> Float[Array, ""]:
    """In a standard deviation, with the margin for rounding, which counts most at the data."""
    post, data = lax.stop_gradient((post, data))
    rows = data._evenly(_CHECKED_ROWS)
    query, held = Query(data.X[rows], take(data._layout, rows)), post._variances
    spare, total = margin(held, post._support, query), post._unit(query)
    spare += held.bias(post._support, query) / 2  # which falls only one way
    rounding = jnp.max(jnp.where(spare == 0, 0, 2 * spare / jnp.maximum(total - spare, 0)))
    rounding = jnp.where(jnp.any(jnp.isnan(total)), jnp.inf, rounding)
    return jnp.sqrt(1 + post.looseness + rounding) - 1


@partial(program, static_argnames="noise")
def _variance(post: Posterior, X: Array, task: Array | None, noise: bool) -> Array:
    m = len(post._noise)
    query = Query(X, layout_of(task, m))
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
        values += post._of_level(X, grid=grid) ** 2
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
    if (parts := held._variances.independent(held._support, at)) is None:
        noise = _from_whole(inputs)
    else:
        require_room("The covariance", (k, k), X.dtype, _ROOT_COPIES, "Ask for fewer points.")
        noise = known_value(_from_whole, inputs, draws.from_parts(parts, variances, z))
    if post._level is not None:
        noise += jax.random.normal(keys[1], (num, 1, 1), X.dtype) * post._of_level(X).reshape(
            1, k, m
        )
    noise = jnp.where(jnp.isinf(variances)[None], jnp.nan, sqrt(post.amplitude) * noise)
    return post.model.predict(X).reshape(1, k, m) + noise


def _from_whole(inputs: tuple[Posterior, Array, Array]) -> Float[Array, "num k m"]:
    post, X, z = inputs
    _require_whole(post, X, _ROOT_COPIES)
    query = Query(X, layout_of(None, len(post._noise)), whole=True)
    c = post._unit(query).reshape(z[0].size, -1)
    # The margin for rounding would be white noise.
    spare = lax.stop_gradient(margin(post._variances, post._support, query)).ravel()
    parts = post._variances.independent(post._support, X)
    return draws.from_whole(c - jnp.diag(spare), parts, jnp.diagonal(c).reshape(z.shape[1:]), z)
