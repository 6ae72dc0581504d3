"""Theorem 2 (II) of Maurer (2006): Schatten norms, and the rank-d class of its section 1.3.

An exponent is held as t = 2/p = 2 - 2/q, which runs from 0 at q = 1 to 1 at q = 2.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._base import checks
from .._base.autodiff import forbid_derivative
from .._base.linalg import epsilon, magnitude, sqrt
from .._base.programs import program
from .._base.pytree import Node, static
from .._data.dataset import Dataset
from .._gram.matrix import KernelMatrix
from .._kernels.operator import Kernel
from .._kernels.scalar import Rows, ScalarKernel
from ._arguments import read_scalar
from ._report import Report, Row
from ._sample import Sample, check_sample, complexity
from ._search import argmin
from ._spectrum import clip, first_order, input_spectrum, second_moments

_TILED = "q = 4/3 and q = 2 need no such matrix."


class RankBound(Report):
    """A bound on the complexity of the rank-d class.

    Attributes:
        value: the bound.
        q: the Schatten exponent that gave it. At 2 the limit on the rank gained nothing.
    """

    value: Float[Array, ""]
    q: Float[Array, ""]

    def _rows(self) -> Iterator[Row]:
        yield "value", self.value, "Theorem 2 (II)"
        yield "q", self.q, "the Schatten exponent"


class Exponent(Node):
    """t. A concrete one is `known` while tracing, so that q = 4/3 and 2 can skip the spectrum."""

    known: float | None = static(default=None)
    traced: Float[Array, ""] | None = None

    def value(self, dtype: Any) -> Float[Array, ""]:
        return jnp.asarray(self.known if self.traced is None else self.traced, dtype)


def read_exponent(q: Any, *, proved: bool = True) -> Exponent:
    """A traced q for which a concrete one would be refused gives NaN."""
    q = checks.concrete(checks.read(q, "q"))
    if q.ndim:
        raise ValueError(f"q must be one number from 1 to 2; got shape {q.shape}.")
    xp = checks.namespace(q)
    q = q if checks.is_traced(q) else np.float64(q)
    t = xp.where(abs(q - 4 / 3) < 1e-7, 0.5, 2 - 2 / xp.maximum(q, 1))
    conditions = [((q >= 1) & (q <= 2), f"q must be a number from 1 to 2; got {q}.")]
    if proved:
        message = (
            f"Theorem 2 (II) is proved for q from 1 to 4/3, and for q = 2; got {q}. "
            "The bound at q = 2 covers this class too."
        )
        conditions.append(((t <= 0.5) | (t == 1), message))
    checks.require(conditions)
    if not checks.is_traced(q):
        return Exponent(known=float(t))
    t = forbid_derivative(t, "The Schatten q has no derivative.")
    return Exponent(traced=checks.poison(t, conditions))


def power_norm(values: Float[Array, " r"], t: Any) -> Float[Array, ""]:
    """(Σ values^(1/t))^t, which is the largest at t = 0."""
    unit, flat = magnitude(values), jnp.where(t > 0, t, 1)
    total = jnp.sum((clip(values) / unit) ** (1 / flat))
    norm = jnp.where(total == 0, 0, unit * jnp.where(total == 0, 1, total) ** flat)
    return jnp.where(t > 0, norm, jnp.max(values)) + 0 * t  # a t of NaN gives NaN


class _Squared(ScalarKernel):
    base: ScalarKernel
    unit: Array

    def _block(self, a: Rows, b: Rows) -> Array:
        return (self.base._block(a, b) / self.unit) ** 2


def frobenius(sample: Sample) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """‖K̃‖_F, and Lemma 5's √Σₗ[(tr K̃ₗ)² + ‖K̃ₗ‖²_F], in one tiled pass."""
    K, tasks = sample.K, sample.gram.layout
    traces = sample.traces(sharp=True)
    unit = magnitude(traces)  # fourth powers of the weights would vanish in float32
    u = sample.w**2 / unit
    if (moments := second_moments(K, u, tasks)) is not None:
        whole, blocks = jnp.sum(moments.sum(0) ** 2), jnp.sum(moments**2)
    else:
        size = magnitude(K.diagonal())  # and so might the squares of a small kernel
        U = tasks.scatter(u * size)
        product = KernelMatrix(_Squared(K.kernel, size), K.rows).matmul(U)
        whole, blocks = jnp.sum(U.sum(1) * product.sum(1)), jnp.sum(U * product)
    return unit * sqrt(whole), unit * sqrt(jnp.sum((traces / unit) ** 2) + blocks)


def covariance_spectrum(sample: Sample) -> Float[Array, " r"]:
    """The eigenvalues of K̃, which are those of E|W|² in Lemma 4."""
    return input_spectrum(sample.K, jnp.sum(sample.w**2, 1), _TILED)


class Covariance(Node):
    """E|W|², by its trace and a spectrum with its Schatten norms, and a bound on |W|²'s spread."""

    trace: Float[Array, ""]
    spectrum: Float[Array, " r"]
    spread: Float[Array, ""]

    @classmethod
    def of(cls, sample: Sample, t: Exponent | None, sharp: bool) -> "Covariance":
        """As much as the exponent t needs, or as all do."""
        traces, known = sample.traces(sharp), t and t.known
        if known == 1:
            return cls(traces.sum(), traces, traces.sum())
        spectrum = None if known == 0.5 else covariance_spectrum(sample)
        norm, spread = frobenius(sample)
        if not sharp:
            spread = jnp.sqrt(2 / len(traces)).astype(norm.dtype) * traces.sum()
        return cls(traces.sum(), norm[None] if spectrum is None else spectrum, spread)

    def squared(self, t: Any, rank: int) -> Array:
        """The square of E‖W‖ₚ's bound, times that of the factor d^((p-2)/(2p)) for rank d."""
        bound = rank ** (1 - t) * (power_norm(self.spectrum, t) + self.spread)
        return jnp.where(t == 1, self.trace, bound)

    def bound(self, radius: Array, m: int, t: Exponent | None, rank: int) -> RankBound:
        rank, dtype = min(rank, m), self.trace.dtype
        if t is None:
            # Its logarithm is convex in t, and at the best t it is level or at a fixed end.
            self = first_order(self)
            fixed, half = lax.stop_gradient(self), jnp.asarray(0.5, dtype)
            best = argmin(lambda t: fixed.squared(t, rank), 0 * half, half)
            best = jnp.where(fixed.squared(best, rank) < fixed.trace, best, 1)
        else:
            best = t.value(dtype)
        value = complexity(radius, m, self.squared(best, rank))
        return RankBound(value, checks.poison(2 / (2 - best), [checks.finite(value, "value")]))


def rademacher_schatten(
    kernel: Kernel, data: Dataset, radius: Any, q: float = 4 / 3, *, sharp: bool = True
) -> Float[Array, ""]:
    """Theorem 2 (II): bound the empirical Rademacher complexity of {V: ‖V‖_q ≤ R√m}.

    The default is 2R√m·√(‖K̃‖_{p/2} + √Σₗ[(tr K̃ₗ)² + ‖K̃ₗ‖²_F]), where 1/p + 1/q = 1, K̃ is the
    kernel matrix with each side scaled by 1/(m·nₗ), and K̃ₗ is its block for task l.

    Args:
        kernel: a separable kernel. The class does not depend on its output kernel.
        data: from `dataset`, in any layout. Y's values are not used.
        radius: R.
        q: from 1 to 4/3, or 2. Below 4/3 it takes K's eigenvalues; otherwise memory is a tile.
        sharp: False for the printed (2R/√n)·√(‖Ĉ‖_{p/2} + √(2/m)), which is never smaller. It
            needs n rows in every task, and k(x, x) ≤ 1.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(0.01), ovk.OutputKernel.identity(50))
        >>> data = ovk.dataset(np.arange(100.0), np.zeros((100, 50)))
        >>> print(f"{ovk.bounds.rademacher_schatten(kernel, data, 1.0, sharp=False):.3f}")
        0.110
    """
    return rademacher_rank(kernel, data, radius, 1, q=_required(q), sharp=sharp).value


def rademacher_rank(
    kernel: Kernel,
    data: Dataset,
    radius: Any,
    rank: int,
    *,
    q: float | None = None,
    sharp: bool = True,
) -> RankBound:
    """Bound the empirical Rademacher complexity of {V: ‖V‖₂ ≤ R√m, rank V ≤ d}.

    This is `rademacher_schatten` at the radius R·d^((2-q)/(2q)), and by default at the best q.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(0.01), ovk.OutputKernel.identity(50))
        >>> data = ovk.dataset(np.arange(100.0), np.zeros((100, 50)))
        >>> print(f"{ovk.bounds.rademacher_rank(kernel, data, 1.0, rank=2).value:.2f}")
        0.11
    """
    data = check_sample(kernel, data, sharp=sharp, separable="Theorem 2 (II)")
    radius = read_scalar(radius, "radius", checks.nonnegative, data.X.dtype)
    t = None if q is None else read_exponent(q)
    return _empirical(kernel, data, radius, t, checks.count(rank, "rank"), sharp)


@partial(program, static_argnames=("rank", "sharp"))
def _empirical(
    kernel: Kernel, data: Dataset, radius: Array, t: Exponent | None, rank: int, sharp: bool
) -> RankBound:
    covariance = Covariance.of(Sample.of(kernel, data, sharp), t, sharp)
    return covariance.bound(radius, data.num_tasks, t, rank)


def _required(q: Any) -> Any:
    if q is None:
        raise ValueError("q defines the class, so it must be a number from 1 to 2; got None.")
    return q


def expected_rademacher_schatten(
    spectrum: Any, sizes: Any, radius: Any, q: float = 4 / 3
) -> Float[Array, ""]:
    """Theorem 2 (II) in expectation over the rows: (2R/√n)·√(‖C‖_{p/2} + √(3/m)).

    It assumes independent tasks and k(x, x) ≤ 1, and takes no data.

    Args:
        spectrum: all the eigenvalues of the population's covariance C in the kernel's feature
            space. C is the mean of the tasks' own, weighted by 1/nₗ.
        sizes: each task's number of rows nₗ, (m,).
        radius: R.
        q: from 1 to 4/3, or 2.

    Example:
        >>> sphere, sizes = np.full(20, 1 / 20), np.full(300, 100)
        >>> print(f"{ovk.bounds.expected_rademacher_schatten(sphere, sizes, 1.0, q=1):.3f}")
        0.077
    """
    return expected_rademacher_rank(spectrum, sizes, radius, 1, q=_required(q)).value


def expected_rademacher_rank(
    spectrum: Any, sizes: Any, radius: Any, rank: int, *, q: float | None = None
) -> RankBound:
    """`rademacher_rank` in expectation, from the arguments of `expected_rademacher_schatten`.

    Example:
        >>> sphere, sizes = np.full(20, 1 / 20), np.full(30_000, 100)
        >>> print(ovk.bounds.expected_rademacher_rank(sphere, sizes, 1.0, rank=2).q)
        1.0
    """
    spectrum, sizes = checks.read_floats(spectrum, "spectrum"), checks.read_floats(sizes, "sizes")
    for name, value, shape in (("spectrum", spectrum, "(r,)"), ("sizes", sizes, "(m,)")):
        if value.ndim != 1 or value.size == 0:
            raise ValueError(f"{name} must have shape {shape}; got {value.shape}.")
    checks.require(_population_conditions(spectrum, sizes))
    dtype = jax.dtypes.canonicalize_dtype(spectrum.dtype)
    radius = read_scalar(radius, "radius", checks.nonnegative, dtype)
    t = None if q is None else read_exponent(q)
    return _expected(spectrum, sizes.astype(dtype), radius, t, checks.count(rank, "rank"))


def _population_conditions(spectrum: Any, sizes: Any) -> Iterator[checks.Condition]:
    slack = epsilon(spectrum) ** 0.5
    yield spectrum >= -slack, "spectrum must be finite and not negative."
    yield spectrum.sum() <= 1 + slack, "spectrum must sum to at most 1, since k(x, x) ≤ 1."
    yield (sizes >= 1) & (sizes < float("inf")), "sizes must be finite, and at least 1."


@partial(program, static_argnames="rank")
def _expected(
    spectrum: Array, sizes: Array, radius: Array, t: Exponent | None, rank: int
) -> RankBound:
    m = len(sizes)
    traces = checks.poison(1 / sizes / m / m, _population_conditions(spectrum, sizes))
    spread = traces.sum() * jnp.sqrt(3 * jnp.sum((traces / traces.sum()) ** 2))
    return Covariance(traces.sum(), traces.sum() * spectrum, spread).bound(radius, m, t, rank)
