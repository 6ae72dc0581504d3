"""The Gaussian process whose mean is the fit."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._base import checks, devices, lapack
from .._base.devices import require_room
from .._base.linalg import divide, epsilon, mm, sqrt
from .._base.programs import is_eager, program, tiny
from .._base.pytree import Node, take
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._kernels.closures import with_all_closures
from .._kernels.custom import shaped
from .._kernels.operator import Kernel
from .._ridge.arguments import Settings, guarded, read_lam, read_settings, warn_if_failed
from .._ridge.batching import within_budget
from .._ridge.fit import fit_checked
from .._ridge.holding import in_own_precision
from .._ridge.model import Model
from .._ridge.padding import padded, sizes_of
from .._solvers import plans
from .._solvers.exact.inverse import noise_of
from .._solvers.intercept import Intercept
from .._solvers.options import Solver
from .evaluate import covariance, margin, projection_for, variances_of
from .low_rank import Projection
from .query import Query, Support, Variances
from .solved import Source

_TOO_LOOSE = 0.05
_CHECKED_ROWS = 32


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
    def variance(self, X: Any, task: Any = None, *, noise: bool = False) -> Float[Array, "k *m"]:
        """The variance of the function at `X`, shaped like `model.predict(X, task)`.

        With `noise`, that of a new observation of weight 1. A task that was never observed has an
        infinite variance if it has an intercept of its own.
        """
        X = self.model._read(X)
        task = self.model._read_task(task, len(X))
        whole_rows = bool(self.model._targets) and task is not None
        asked = None if whole_rows else task
        held = sum(leaf.size for leaf in jax.tree.leaves(self._variances))
        values = self.model._on_padded(partial(_variance, noise=bool(noise)), self, X, asked, held)
        return self.model._of_task(values, task) if whole_rows else values

    @in_own_precision
    def covariance(self, X: Any) -> Float[Array, "k m k m"]:
        """The function's covariance between every point of `X` and every output."""
        return _covariance(self, self._read_few(X))

    @in_own_precision
    def sample(self, X: Any, key: Array, num: int = 1) -> Float[Array, "num k m"]:
        """`num` joint draws of the function at `X`. They are differentiable in `X`."""
        if key is None:
            raise TypeError("sample needs a key, such as jax.random.key(0).")
        return _sample(self, self._read_few(X), checks.read_key(key), checks.count(num, "num"))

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

    def _read_few(self, X: Any) -> Any:
        X = self.model._read(X)
        remedy = "Ask for fewer points at a time, or for their variances."
        require_room("The covariance", (len(X), len(self._noise)) * 2, X.dtype, 4, remedy)
        return X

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
        ones, precision = self._level
        unexplained = 1 - ones.predict(query.X, query.task).reshape(query.shape)
        return c + query.inner(unexplained[:, :, None]) / precision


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
    result = within_budget(_posterior, kernel, data, settings, lam, amplitude, purpose=purpose)
    centers = result.model.X if settings.options.method == "nystrom" else None
    source = Source(with_all_closures(kernel, data.X), data, lam, settings, centers)
    return result._replace(_source=_unshared(source))


def _posterior(
    kernel: Kernel, data: Dataset, settings: Settings, lam: Array, amplitude: Any
) -> Posterior:
    model = fit_checked(kernel, data, lam, settings)
    warn_if_failed(model.info, settings)
    centers = model.X if settings.options.method == "nystrom" else None
    source = Source(with_all_closures(kernel, data.X), data, lam, settings, centers)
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


@program
def _covariance(post: Posterior, X: Array) -> Float[Array, "k m k m"]:
    query = Query(X, layout_of(None, len(post._noise)), whole=True)
    if not len(X):
        return jnp.zeros(2 * query.shape, X.dtype)
    return _amplified(post, post._unit(query))


@partial(program, static_argnames="num")
def _sample(post: Posterior, X: Array, key: Array, num: int) -> Float[Array, "num k m"]:
    k, m = len(X), len(post._noise)
    require_room("The samples", (num, k, m), X.dtype, 3, "Draw fewer at a time.")
    if not k:
        return jnp.zeros((num, k, m), X.dtype)
    c = _covariance(post, X).reshape(k * m, k * m)
    unknown, c = jnp.isinf(jnp.diagonal(c)), jnp.where(jnp.isinf(c), 0, c)
    deviations, identity = sqrt(jnp.diagonal(c)), jnp.eye(k * m, dtype=c.dtype)
    correlation = divide(divide(c, deviations[:, None]), deviations[None])
    # Close points make the matrix singular, and rounding then makes it indefinite.
    values = lapack.eigvalsh(lax.stop_gradient(correlation))
    lift = 2 * jnp.maximum(-values[0], 0) + 8 * epsilon(c) * jnp.maximum(values[-1], 1)
    factor = deviations[:, None] * lapack.cholesky(correlation + lift * identity)
    draws = mm(jax.random.normal(key, (num, k * m), c.dtype), factor.T) / jnp.sqrt(1 + lift)
    draws = jnp.where(unknown[None], jnp.nan, draws)
    return post.model.predict(X).reshape(1, k, m) + draws.reshape(num, k, m)
