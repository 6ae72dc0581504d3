"""Theorem 1 of Maurer (2006): a bound on a classifier's error from its training rows."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base import checks
from .._base.devices import require_room
from .._base.linalg import divide, sqrt
from .._base.programs import program
from .._base.pytree import cast
from .._data.dataset import Dataset
from .._gram.matrix import KernelMatrix
from .._gram.semidefinite import NOT_A_KERNEL, is_semidefinite
from .._kernels.operator import Separable
from .._kernels.supplied import is_supplied
from .._ridge.holding import warn_if_rounded
from .._ridge.model import Model
from . import _norms as norms
from ._arguments import probability, read_scalar
from ._report import Report, Row
from ._sample import Sample, check_sample, complexity
from ._schatten import frobenius, power_norm

# The union bound is valid only because these depend on nothing.
RADII = 2.0 ** (np.arange(-64, 64) / 4)
_EXPONENTS = (2, 4 / 3, 1)

_SHARED = (
    "A certificate needs independent tasks, but these share their inputs. Give each task rows of "
    "its own, and pass them as ovk.dataset(X, y, task=ids)."
)


class Certificate(Report):
    """With probability 1 - δ over the rows, the mean over tasks of P(sign f ≠ y) is below `value`.

    Attributes:
        value: the sum of the next three.
        ramp_loss: the mean ramp loss of f, rescaled to `radius`.
        complexity: Theorem 2's bound for the class of that radius.
        confidence: √(9 ln(2J/δ)/(2mh)), for J classes tried and the harmonic mean size h.
        error: the mean over tasks of the error on these rows.
        radius: the R of the class that gave the least value.
        q: its Schatten exponent.
        coupled: whether it is the class of Theorem 2 (I), with the model's A. Then q is 2.
        vacuous: whether `value` is no less than the error of always guessing each task's commoner
            label, on these rows.
    """

    value: Float[Array, ""]
    ramp_loss: Float[Array, ""]
    complexity: Float[Array, ""]
    confidence: Float[Array, ""]
    error: Float[Array, ""]
    radius: Float[Array, ""]
    q: Float[Array, ""]
    coupled: Bool[Array, ""]
    vacuous: Bool[Array, ""]

    def _rows(self) -> Iterator[Row]:
        yield "value", self.value, "Theorem 1: bounds the mean error over tasks"
        yield "  ramp_loss", self.ramp_loss, ""
        yield "  complexity", self.complexity, ""
        yield "  confidence", self.confidence, "with the union bound"
        yield "error", self.error, "on these rows"
        yield "radius", self.radius, ""
        yield "q", self.q, "with the model's coupling" if np.all(self.coupled) else ""
        yield "vacuous", self.vacuous, ""


def certify(
    model: Model,
    data: Dataset,
    *,
    kernel_candidates: int,
    delta: Any = 0.05,
    fixed_coupling: bool = False,
) -> Certificate:
    """Bound the error of the classifiers sign(f) on new rows, with no held-out data.

    It holds however the model was trained, and however λ and A were chosen. It takes the best of
    Theorem 1 over 128 fixed radii and the Schatten classes q = 2, 4/3 and 1, with a union bound.

    Args:
        model: with a separable kernel and no intercept. A kernel of your own is checked for being
            positive semidefinite on all the rows, which takes n³/3 operations.
        data: independent rows, usually those it was trained on, with labels ±1 and one task each.
        kernel_candidates: how many input kernels, listed beforehand, were compared on these rows.
            No number covers a kernel tuned by gradient, or inputs standardised, on these rows:
            use other rows for that.
        delta: δ, the chance that the bound fails.
        fixed_coupling: True states that A was fixed before these rows were seen, and adds its
            class. `kernel_candidates` then counts pairs of an input kernel and an A.

    Example:
        >>> y = np.tile([-1.0, 1.0], 500)
        >>> X = y + 0.1 * np.random.default_rng(0).normal(size=1000)
        >>> data = ovk.dataset(X, y, task=np.arange(1000) // 500)
        >>> model = ovk.fit(ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(2)), data, 0.01)
        >>> print(f"{ovk.bounds.certify(model, data, kernel_candidates=1).value:.1f}")
        0.3
    """
    arguments = read_arguments(model, data, kernel_candidates, delta, fixed_coupling)
    return _certify(*arguments, fixed_coupling)


def read_arguments(
    model: Any, data: Any, kernel_candidates: Any, delta: Any, fixed_coupling: Any
) -> tuple[Model, Dataset, Any, float, Array]:
    """The model, the data, whether the kernel is one, the candidates' logarithm, and δ."""
    if not isinstance(model, Model):
        raise ValueError(f"model must come from ovk.fit; got {type(model).__name__}.")
    check_sample(model.kernel, data, separable="A certificate")
    model, data = model._local, model._aligned(data, "data")
    if data.layout == "complete" and data.num_tasks > 1:
        raise ValueError(_SHARED)
    checks.require(conditions(model, data))
    if data.task is not None and not checks.is_traced(data):
        checks.require([(not _copied_across_tasks(data), _SHARED)])
    checks.fixed(fixed_coupling, "fixed_coupling")
    if not isinstance(fixed_coupling, bool):
        raise ValueError(f"fixed_coupling must be True or False; got {fixed_coupling!r}.")
    candidates = checks.count(kernel_candidates, "kernel_candidates")
    delta = read_scalar(delta, "delta", probability, data.X.dtype)
    warn_if_rounded(model)
    valid = _is_kernel(model, data)
    checks.require([(valid, NOT_A_KERNEL)])
    return model, data, valid, math.log(candidates), delta


def _is_kernel(model: Model, data: Dataset) -> Any:
    """Whether a supplied kernel is semidefinite on all the rows, the model's too. If it is not, the
    model has no norm, and coin flips can be certified."""
    assert isinstance(model.kernel, Separable)
    if not is_supplied(model.kernel.input):
        return True
    own = model.X is data.X or (
        not checks.is_traced(model.X, data.X) and np.array_equal(model.X, data.X)
    )
    rows = (data.X,) if own else (data.X, model.X)
    n, remedy = sum(map(len, rows)), "Certify on fewer rows, or with a kernel of the library's."
    require_room("The Gram matrix, which must be checked,", (n, n), data.X.dtype, 3, remedy)
    return _is_semidefinite(model.kernel, rows)


@program
def _is_semidefinite(kernel: Separable, rows: tuple[Array, ...]) -> Array:
    X = jnp.concatenate(rows, dtype=rows[0].dtype)
    k, X = lax.stop_gradient((cast(kernel.input, X.dtype), X))
    return is_semidefinite(KernelMatrix(k, k._embed(X)).dense())


def conditions(model: Model, data: Dataset) -> Iterator[checks.Condition]:
    used = checks.concrete(data.weights)[:, None] > 0
    if data.mask is not None:
        used = used & checks.concrete(data.mask)
        yield used.sum(1) <= 1, _SHARED
    labels = abs(checks.concrete(data.Y)) == 1
    yield labels | ~used, "A certificate needs labels -1 and +1. For labels 0 and 1, pass 2*y - 1."
    yield checks.finite(model.coef, "model.coef")
    yield (
        checks.concrete(model.intercept) == 0,
        "An intercept is not penalised, so no class bounds it. Fit with intercept=False, and "
        "for a linear kernel add a constant input.",
    )


def _copied_across_tasks(data: Dataset) -> bool:
    """Whether inputs coincide between tasks far more often than independent draws could.

    Discrete inputs coincide by chance. But two tasks' chance of that is at most the geometric
    mean of their chances within themselves, by the Cauchy-Schwarz inequality.
    """
    used = np.asarray(data.weights) > 0
    X, task, m = np.asarray(data.X)[used], np.asarray(data.task)[used], data.num_tasks
    rows = np.ascontiguousarray(X).view(f"V{X.shape[1] * X.itemsize}")[:, 0]
    _, point, repeats = np.unique(rows, return_inverse=True, return_counts=True)
    cells, counts = np.unique(point * m + task, return_counts=True)
    sizes = np.bincount(task, minlength=m)
    within = np.bincount(cells % m, counts * (counts - 1.0), m)
    across = np.sum(repeats * (repeats - 1.0)) - within.sum()
    roots = sizes * np.sqrt(np.minimum((within + 2) / np.maximum(sizes * (sizes - 1.0), 1), 1))
    return bool(across > 3 * (roots.sum() ** 2 - np.sum(roots**2)) + 20)


def _classes(model: Model, sample: Sample, fixed_coupling: bool) -> tuple[Array, Array]:
    """For each class, the model's norm, and the square of Theorem 2's bound on E‖W‖."""
    values, traces = norms.singular_values(model), sample.traces(sharp=True)
    whole, spread = frobenius(sample)
    sizes = [power_norm(values, 1 / q) for q in _EXPONENTS]
    squares = [traces.sum(), whole + spread, norms.largest_eigenvalue(sample, whole) + spread]
    if fixed_coupling:
        norm, diagonal = norms.coupled_norm(model)
        sizes, squares = [*sizes, norm], [*squares, jnp.sum(diagonal * traces)]
    return jnp.stack(sizes), jnp.stack(squares)


def margins_of(model: Model, data: Dataset, sample: Sample) -> tuple[Array, Array]:
    """y·f(x) at each entry, and the same less what rounding may have added."""
    margins = data.Y * model._at(data)
    lengths = sqrt(sample.K.diagonal())[:, None]
    error = (
        norms.rounding(model.coef) * lengths * data._layout.spread(norms.uncancelled_norms(model))
    )
    return margins.astype(data.X.dtype), (margins - error).astype(data.X.dtype)


@partial(program, static_argnames="fixed_coupling")
def _certify(
    model: Model,
    data: Dataset,
    valid: Any,
    log_candidates: float,
    delta: Array,
    fixed_coupling: bool,
) -> Certificate:
    m, dtype = data.num_tasks, data.X.dtype
    sample, radii = Sample.of(model.kernel, data), jnp.asarray(RADII, dtype)
    w = checks.poison(sample.w, [*conditions(model, data), (valid, NOT_A_KERNEL)])
    sizes, squares = (v.astype(dtype) for v in _classes(model, sample, fixed_coupling))
    margins, least = margins_of(model, data, sample)

    def ramp_losses(radius: Array) -> Array:
        """Of f, rescaled to the edge of each class. That changes no sign."""
        scaled = divide(radius * m**0.5 * least[None], sizes[:, None, None])
        return jnp.sum(w[None] * jnp.clip(1 - scaled, 0, 1), (1, 2))

    ramps = lax.map(ramp_losses, radii)
    complexities = complexity(radii[:, None], m, squares[None])
    confidence = jnp.sqrt(4.5 * (log_candidates + jnp.log(2 * ramps.size / delta)) * jnp.sum(w**2))
    best = jnp.unravel_index(jnp.argmin(ramps + complexities), ramps.shape)
    value = ramps[best] + complexities[best] + confidence
    shares = (data._layout.total(jnp.where(label * data.Y > 0, w, 0)) for label in (1, -1))
    return Certificate(
        value=value,
        ramp_loss=ramps[best],
        complexity=complexities[best],
        confidence=confidence,
        error=jnp.sum(w * (margins <= 0).astype(dtype)),
        radius=radii[best[0]],
        q=jnp.asarray((*_EXPONENTS, 2), dtype)[best[1]],
        coupled=best[1] == len(_EXPONENTS),
        vacuous=~(value < jnp.sum(jnp.minimum(*shares))),
    )
