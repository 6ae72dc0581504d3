"""Conditioning the Gaussian process on the data: the `posterior` call."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._base import checks, devices
from .._base.programs import is_eager, tiny
from .._base.pytree import take
from .._data.dataset import Dataset
from .._data.layouts import PerTask
from .._kernels.closures import with_all_closures
from .._kernels.custom import shaped
from .._kernels.operator import Kernel
from .._ridge.arguments import (
    Settings,
    guarded,
    read_amplitude,
    read_noise,
    read_settings,
    warn_if_failed,
)
from .._ridge.fit import fit_checked
from .._ridge.job import run_job
from .._ridge.model import Model
from .._ridge.noise import uncorrelated
from .._ridge.padding import padded, sizes_of
from .._solvers import plans
from .._solvers.exact.inverse import noise_of
from .._solvers.options import Solver
from .evaluate import Bounded, bound_for, variances_of
from .low_rank import Projection
from .mixed import MixedVariances
from .nearby import NearVariances
from .posterior import Posterior
from .query import Query
from .solved import Design, Source

_TOO_LOOSE = 0.05
_CHECKED_ROWS = 32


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

    A small problem's variances are exact. A large one's come from a low-rank factor, or if the
    kernel is short from each point's nearest entries, and are never understated. `looseness` says
    how far above they may be, and a warning follows beyond 5%. Under `jit`, or with `CG(rank=)`,
    they always come from a factor, and that argument sets its least rank.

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
    lam, settings = read_noise(lam, data, settings)
    lam = guarded(lam, kernel, data)
    if amplitude is not None:
        amplitude = read_amplitude(amplitude, data)
    sizes = sizes_of(kernel, data, settings)
    exact = not plans.variances_method(sizes, settings.options, devices.current(data)).max_iter
    purpose = "inverse" if exact else "entries"
    result = run_job(_posterior, kernel, data, settings, lam, amplitude, purpose=purpose)
    origin = result.model._origin
    data, settings = (
        data._from(origin),
        settings._replace(solver=settings.solver._for(data, origin)),
    )
    source = _source(result.model._local, kernel, data, settings, lam)
    design = Design.of(data, settings.intercept) if source.centers is None else None
    return result._replace(_source=source, _design=design)


def _source(model: Model, kernel: Kernel, data: Dataset, settings: Settings, lam: Array) -> Source:
    centers = model.X if settings.options.method == "nystrom" else None
    return Source(with_all_closures(kernel, data.X), data, lam, settings, centers)


def _posterior(
    kernel: Kernel, data: Dataset, settings: Settings, lam: Array, amplitude: Any
) -> Posterior:
    plain = uncorrelated(kernel, data, lam, settings.intercept)
    whole_rows = plain.data._noise is not None or any(term._sampled for term in kernel.terms)
    result = _uncorrelated(*plain[:3], settings, amplitude, whole_rows)
    if plain.given is None:
        return result
    if plain.whitening is not None:
        mixed = MixedVariances(result._variances, *lax.stop_gradient(plain.whitening))
        result = result._replace(_variances=mixed)
    noise = jnp.diagonal(data._covariance(data._shift(lam)))
    return result._replace(model=plain.restored(result.model), _noise=noise)


def _uncorrelated(
    kernel: Kernel, data: Dataset, lam: Array, settings: Settings, amplitude: Any, whole_rows: bool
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
    space = bound_for(wide.unshared, sizes_of(kernel, rows, settings), whole_rows)
    result, count = _assemble(*models, wide, space, amplitude)
    if rows is not data:
        result = result._resized(len(data.X))
    if amplitude is None:
        message = "No entry is left to estimate the amplitude from. Pass amplitude=, or more rows."
        checks.require([(checks.concrete(count) > 0, message)])
    if is_eager(result.looseness) and not float(result.looseness) <= _TOO_LOOSE:
        _warn(float(result.looseness), exact=space is None)
    return result._replace(model=model)


def _of_ones(source: Source) -> Source:
    ones = np.ones(source.data.Y.shape, source.data.Y.dtype)
    return source.unshared._replace(data=source.data._replace(Y=ones))


@tiny
def _assemble(
    model: Model,
    ones: Model | None,
    source: Source,
    space: Projection | Bounded | None,
    amplitude: Any,
) -> tuple[Posterior, Array]:
    """The posterior, and how many entries are left after the intercepts."""
    system = source.system()
    noise, count = 1 / system.task_scale, noise_of(system)[0]
    if amplitude is None:
        amplitude = _energy(model, source) / count
    amplitude = jnp.where(amplitude >= 0, amplitude, jnp.nan).astype(noise.dtype)
    level = None if ones is None else (ones, _energy(ones, _of_ones(source)))
    variances, excess = variances_of(source.unshared, space)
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
    layout, held = take(data._layout, rows), post._variances
    if isinstance(held, NearVariances) and data.task is None:  # each entry is a solve of its own
        layout = PerTask(layout.count, jnp.arange(_CHECKED_ROWS) * layout.count // _CHECKED_ROWS)
    query = Query(data.X[rows], layout)
    spare, total = held.margin(post._support, query), post._unit(query)
    spare += held.bias(post._support, query) / 2  # which falls only one way
    rounding = jnp.max(jnp.where(spare == 0, 0, 2 * spare / jnp.maximum(total - spare, 0)))
    rounding = jnp.where(jnp.any(jnp.isnan(total)), jnp.inf, rounding)
    return jnp.sqrt(1 + post.looseness + rounding) - 1
