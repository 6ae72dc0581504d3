"""Theorem 5 of De Vito and Caponnetto (2005): the excess risk of regularised least squares."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base import checks
from .._base.autodiff import forbid_derivative
from .._base.linalg import epsilon
from .._base.programs import program
from .._base.pytree import Node, static
from .._data.dataset import Dataset
from .._gram.build import centered_for, check_pair
from .._kernels.operator import Kernel
from .._ridge.arguments import read_lam
from ._arguments import probability, read_scalar, source_exponent, total_weight
from ._dimension import dimension_at, effective_dimension, warn_if_unresolved
from ._kappa import has_constant_diagonal, sample_kappa
from ._report import Estimate, Report, Row
from ._search import argmin
from ._spectrum import operator_spectrum

_TERMS = ("C·A", "C·κ²B/(n²λ)", "C·κA/(nλ)", "C·κM/(n²λ)", "C·MN/n")
_exact_dimension = effective_dimension


class ExcessRisk(Report):
    """The bound (28) on I[f] - I[f_H], and whether it applies.

    Attributes:
        value: the sum of the terms.
        terms: the five of (28), in its order, each with the factor C = 128 ln²(8/δ).
        lam: λ.
        effective_dimension: N(λ). The bound and its condition use max(N, 1).
        kappa: κ.
        min_samples: the number of rows that condition (29) asks for.
        enough_samples: whether the data have that many.
        guaranteed: whether (29) holds, and N and κ are the population's, not a sample's. Then
            `value` bounds the excess risk with probability 1 - δ, if what the caller stated is so.
        vacuous: whether `value` is at least κᶜR², which bounds the excess risk of f = 0.
    """

    value: Float[Array, ""]
    terms: Float[Array, "5"]
    lam: Float[Array, ""]
    effective_dimension: Float[Array, ""]
    kappa: Float[Array, ""]
    min_samples: Float[Array, ""]
    enough_samples: Bool[Array, ""]
    guaranteed: Bool[Array, ""]
    vacuous: Bool[Array, ""]
    _sampled: tuple[str, ...] = static()

    def _rows(self) -> Iterator[Row]:
        yield "value", self.value, "Theorem 5, (28)"
        for i, name in enumerate(_TERMS):
            yield f"  {name}", self.terms[..., i], ""
        yield "lam", self.lam, ""
        for name in ("effective_dimension", "kappa"):
            yield name, getattr(self, name), "the sample's" if name in self._sampled else ""
        yield "min_samples", self.min_samples, "condition (29)"
        yield "enough_samples", self.enough_samples, ""
        needs = [] if jnp.all(self.enough_samples) else ["more rows"]
        needs += [f"the population's {name}" for name in self._sampled]
        yield "guaranteed", self.guaranteed, f"needs {' and '.join(needs)}" if needs else ""
        yield "vacuous", self.vacuous, "against the bound for predicting zero"


class _Theorem(Node):
    """All that (28) and (29) need, apart from λ and the functions of it."""

    n: Array
    R: Array
    M: Array
    c: Array
    C: Array
    kappa: Array
    sampled: tuple[str, ...] = static()

    def samples_needed(self, lam: Array, N: Array) -> Array:
        """(29). The proof's constants fall short at small N, so 1 stands for its √(2/C)."""
        return self.kappa / lam * (self.C / 2 * jnp.maximum(N, 1))

    def terms(self, lam: Array, N: Array, A: Array | None = None, B: Array | None = None) -> Array:
        """(28). The proof's last line drops a factor of 3, which N ≥ 1 and (29) make up for."""
        # A tiny kernel has a huge R, so only their products may be squared.
        A = (lam ** (self.c / 2) * self.R) ** 2 if A is None else A
        if B is None:
            scaled = (jnp.sqrt(self.kappa) * lam ** ((self.c - 1) / 2) * self.R) ** 2
        else:
            scaled = self.kappa * B
        ratio, noise = self.kappa / lam / self.n, self.M / self.n
        second = ratio * scaled / self.n
        return self.C * jnp.stack([A, second, ratio * A, ratio * noise, noise * jnp.maximum(N, 1)])

    @program
    def at(self, lam: Array, N: Array, A: Array | None, B: Array | None) -> ExcessRisk:
        valid = [checks.positive(lam, "lam"), checks.finite(self.n, "n")]
        terms = checks.poison(self.terms(lam, N, A, B), valid)
        needed = jnp.ceil(checks.poison(self.samples_needed(lam, N), valid))
        value, enough = terms.sum(), self.n >= needed
        guaranteed = enough & jnp.isfinite(value) & (not self.sampled)
        vacuous = ~(value < (self.kappa ** (self.c / 2) * self.R) ** 2)
        return ExcessRisk(
            value, terms, lam, N, self.kappa, needed, enough, guaranteed, vacuous, self.sampled
        )


def excess_risk(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    source_norm: Any,
    squared_noise_bound: Any,
    delta: Any = 0.05,
    smoothness: Any = 1.0,
    effective_dimension: Any = None,
    kappa: Any = None,
    residual: Any = None,
    reconstruction_error: Any = None,
) -> ExcessRisk:
    """Bound the excess risk of `fit(kernel, data, lam)` over f_H, the best function in the space.

    The bound is C[A + κ²B/(n²λ) + κA/(nλ) + κM/(n²λ) + MN/n], if n ≥ CκN/(2λ). It is for the
    squared loss without an intercept or a Nyström solver, on independent rows with complete
    outputs, with the kernel and λ fixed before the rows were seen.

    Args:
        kernel: an operator-valued kernel.
        data: from `dataset`, complete and unweighted. Y's values are not used.
        lam: λ, a scalar.
        source_norm: R, where f_H = T^((c-1)/2) g and ‖g‖ ≤ R. For c = 1 it bounds ‖f_H‖.
        squared_noise_bound: M, a bound on ‖y - f_H(x)‖², summed over the outputs.
        delta: δ, the chance that the bound fails.
        smoothness: c, from 1 to 2.
        effective_dimension: the population's N(λ), or a bound on it. By default the sample's is
            computed, which guarantees nothing. An `Estimate` counts as the sample's too.
        kappa: κ, a bound on the Frobenius norm of K(x, x) at every x. A stationary kernel gives
            its own. For any other the default is the sample's largest, which guarantees nothing.
        residual: A(λ), if known. The default is its bound λᶜR².
        reconstruction_error: B(λ), if known. The default is its bound λᶜ⁻¹R².

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(0.2), ovk.OutputKernel.identity(2))
        >>> data = ovk.dataset(np.linspace(0, 1, 50), np.zeros((50, 2)))
        >>> risk = ovk.bounds.excess_risk(kernel, data, 1e-3, source_norm=1, squared_noise_bound=1)
        >>> print(risk.enough_samples, f"{risk.min_samples:.0e}")
        False 3e+07
    """
    stated = source_norm, squared_noise_bound, delta, smoothness, kappa
    sampled = effective_dimension is None or isinstance(effective_dimension, Estimate)
    theorem, lam = _pose(kernel, data, *stated, sampled), read_lam(lam, data, scalar=True)

    def read(value: Any, name: str) -> Any:
        return None if value is None else read_scalar(value, name, checks.nonnegative, lam.dtype)

    A, B = read(residual, "residual"), read(reconstruction_error, "reconstruction_error")
    if effective_dimension is None:
        return theorem.at(lam, _exact_dimension(kernel, data, lam), A, B)
    N = effective_dimension.value if sampled else effective_dimension
    return theorem.at(lam, read(N, "effective_dimension"), A, B)


def minimize_excess_risk(
    kernel: Kernel,
    data: Dataset,
    *,
    source_norm: Any,
    squared_noise_bound: Any,
    delta: Any = 0.05,
    smoothness: Any = 1.0,
    effective_dimension: Callable[[Array], Array] | None = None,
    kappa: Any = None,
) -> ExcessRisk:
    """`excess_risk` at the λ that minimises (28) among those that meet (29). That λ is `.lam`.

    A large enough λ always meets (29), so look at `.vacuous`. This λ is far larger than the one
    that predicts best: for that, use `sweep`. The search has no derivative.

    The arguments are those of `excess_risk`, but `effective_dimension` is a JAX function from a
    scalar λ to the population's N(λ), which must not rise with λ.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(0.2), ovk.OutputKernel.identity(2))
        >>> data = ovk.dataset(np.linspace(0, 1, 50), np.zeros((50, 2)))
        >>> risk = ovk.bounds.minimize_excess_risk(
        ...     kernel, data, source_norm=1, squared_noise_bound=1
        ... )
        >>> print(risk.enough_samples, risk.vacuous)
        True True
    """
    if effective_dimension is not None and not callable(effective_dimension):
        raise ValueError("effective_dimension must be a function of lam, since lam is searched.")
    stated = source_norm, squared_noise_bound, delta, smoothness, kappa
    theorem = _pose(kernel, data, *stated, effective_dimension is None)
    checks.require([checks.positive(theorem.R, "source_norm")])
    if effective_dimension is not None:
        return _minimize(theorem, jax.tree_util.Partial(effective_dimension))
    dimension = jax.tree_util.Partial(dimension_at, _spectrum(kernel, data), data.num_tasks)
    risk = _minimize(theorem, dimension)
    warn_if_unresolved(risk.effective_dimension)
    return risk


_spectrum = program(operator_spectrum)


@program
def _minimize(theorem: _Theorem, dimension: Callable[[Array], Array]) -> ExcessRisk:
    message = "minimize_excess_risk has no derivative: differentiate excess_risk at its .lam."
    theorem, dimension = forbid_derivative((theorem, dimension), message)
    n = theorem.n * (1 - 16 * epsilon(theorem.n))  # so that rounding cannot undo (29)

    def N(lam: Array) -> Array:
        return jnp.asarray(dimension(lam), lam.dtype)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        lam = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        met = theorem.samples_needed(lam, N(lam)) <= n
        return jnp.where(met, ends[0], lam), jnp.where(met, lam, ends[1])

    # (29) reads λ ≥ floor·max(N, 1), and N falls as λ grows.
    floor = theorem.C * theorem.kappa / (2 * n)
    least = lax.fori_loop(0, 60, halve, (floor, floor * jnp.maximum(N(floor), 1)))[1]

    def bound(log_ratio: Array) -> Array:
        lam = least * jnp.exp(log_ratio)
        return theorem.terms(lam, N(lam)).sum()

    # Beyond this the first term alone exceeds the bound at the least λ.
    terms = theorem.terms(least, N(least))
    span = jnp.log(terms.sum() / terms[0]) / theorem.c
    lam = least * jnp.exp(argmin(bound, jnp.zeros_like(span), span))
    lam = forbid_derivative(lam, message)
    return theorem.at(lam, N(lam), None, None)


def _pose(
    kernel: Kernel, data: Dataset, R: Any, M: Any, delta: Any, c: Any, kappa: Any, sampled: bool
) -> _Theorem:
    check_pair(kernel, data)
    data = centered_for(kernel, data)
    if data.layout != "complete":
        raise ValueError(
            f"Theorem 5 is for rows that each hold every output, but data is {data.layout}. "
            "effective_dimension and the Rademacher bounds take any layout."
        )
    checks.require([_unweighted(data)])
    read = partial(read_scalar, dtype=data.X.dtype)
    names: tuple[str, ...] = ("effective_dimension",) if sampled else ()
    n, largest = _measure(kernel, data)
    if kappa is None:
        kappa = largest
        names += () if has_constant_diagonal(kernel) else ("kappa",)
    else:
        kappa = read(kappa, "kappa", checks.positive)
        message = "kappa is below the Frobenius norm of K(x, x) at a row of data."
        covers = [(kappa >= largest * (1 - 100 * epsilon(largest)), message)]
        checks.require(covers)
        n = checks.poison(n, covers)
    return _Theorem(
        n=n,
        R=read(R, "source_norm", checks.nonnegative),
        M=read(M, "squared_noise_bound", checks.nonnegative),
        c=read(c, "smoothness", source_exponent),
        C=128 * jnp.log(8 / read(delta, "delta", probability)) ** 2,
        kappa=kappa,
        sampled=names,
    )


def _unweighted(data: Dataset) -> checks.Condition:
    w = checks.concrete(data.weights)
    message = "Theorem 5 counts each row as one draw, so weights must be 1, or 0 for padding."
    return (w == 0) | (w == 1), message


@program
def _measure(kernel: Kernel, data: Dataset) -> tuple[Array, Array]:
    n = checks.poison(total_weight(kernel, data), [_unweighted(data)])
    return n, sample_kappa(kernel, data)
