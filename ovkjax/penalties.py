"""Penalties on how tasks are coupled, from the Rademacher bounds of Maurer (2006).

`learn_output_kernel` minimises loss(f) + λ‖A^{1/2}V‖₂²·ρ(B) over f and B = A⁻¹. A `Penalty` is
the choice of ρ. The plain functions are for losses of your own.
"""

import math
import numbers
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ._base import checks, lapack
from ._base.autodiff import forbid_derivative
from ._base.linalg import divide, epsilon, mm
from ._base.pytree import Node, static
from ._kernels.operator import Separable, check_output
from ._kernels.output import OutputKernel
from ._ridge.model import Model

__all__ = [
    "Penalty",
    "Rank",
    "Schatten",
    "TraceInverse",
    "graph_regularizer",
    "schatten_norm",
    "trace_inverse",
]


def trace_inverse(output: OutputKernel) -> Float[Array, ""]:
    """tr(A⁻¹), which is tr(B): the factor in Theorem 2 (I)."""
    check_output(output)
    total = jnp.sum(output._resolve(output._dtype).diagonal())
    return checks.poison(total, output._conditions())


def schatten_norm(matrix: Any, q: float) -> Float[Array, ""]:
    """(Σᵢ σᵢ^q)^{1/q} over the singular values, for 1 ≤ q ≤ inf.

    The gradient is exact at repeated singular values. Where the norm has none, as at zero, it is
    the least subgradient. There are no second derivatives.

    Args:
        matrix: a 2-D array, or an `OutputKernel` for the norm of its B.
        q: a concrete number.

    Example:
        >>> float(ovk.penalties.schatten_norm(np.diag([3.0, -4.0]), 1))
        7.0
    """
    if not isinstance(q, numbers.Real) or not float(q) >= 1:
        raise ValueError(f"q must be a concrete number, at least 1; got {q!r}.")
    if isinstance(matrix, OutputKernel):
        matrix = checks.poison(matrix.matrix, matrix._conditions())
    matrix = checks.read_floats(matrix, "matrix")
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"matrix must be 2-D and not empty; got shape {matrix.shape}.")
    checks.require([checks.finite(matrix, "matrix")])
    return _schatten(jnp.asarray(matrix), float(q))


def _norm(values: Array, q: Any) -> Array:
    top = jnp.max(values)
    return top * jnp.sum(divide(values, top) ** q) ** (1 / q)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _schatten(matrix: Array, q: float) -> Array:
    return _norm(lapack.svdvals(matrix), q)


@_schatten.defjvp
def _schatten_jvp(q: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (matrix,) = forbid_derivative(primals, "schatten_norm has no second derivatives.")
    U, values, Vt = lapack.svd(matrix)
    norm, noise = _norm(values, q), max(matrix.shape) * epsilon(matrix) * values[0]
    if q == math.inf:
        top = (values >= values[0] - noise).astype(values.dtype)
        slopes = top / top.sum()
    else:
        slopes = divide(values, norm) ** (q - 1)
    slopes = jnp.where(values <= noise, 0, slopes)
    return norm, jnp.sum(mm(U * slopes[None], Vt) * tangents[0])


@jax.custom_jvp
def _size(B: Float[Array, "m m"], r: Any) -> Float[Array, ""]:
    """(tr Bʳ)^{1/r} for a positive semidefinite B and 1 < r < inf, with second derivatives."""
    return _norm(jnp.maximum(lapack.eigvalsh(B), 0), r)


@_size.defjvp
def _size_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    size, r = _size(*primals), primals[1]
    return size, jnp.sum(_power(primals[0] / size, r - 1) * tangents[0])


def _spectrum(B: Array) -> tuple[Array, Array]:
    values, vectors = lapack.eigh(B)
    return jnp.where(values <= len(B) * epsilon(B) * values[-1], 0, values), vectors


@jax.custom_jvp
def _power(B: Float[Array, "m m"], p: Any) -> Float[Array, "m m"]:
    values, vectors = _spectrum(B)
    return mm(vectors * values[None] ** p, vectors.T)


@_power.defjvp
def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # In B's eigenbasis, each entry moves by a divided difference of xᵖ. Between two zero
    # eigenvalues that may be infinite, but a factor's step leaves those entries of B as they are.
    B, p = forbid_derivative(primals, "A penalty has no third derivatives.")
    values, Q = _spectrum(B)
    high, low = (pick(values[:, None], values[None]) for pick in (jnp.maximum, jnp.minimum))
    t = jnp.log(divide(low, high))
    ratio = divide(jnp.expm1(jnp.where(p == 0, 0, p * t)), jnp.expm1(t))
    slopes = divide(high**p, high) * jnp.where(t == 0, p, ratio)
    return _power(B, p), mm(Q, mm(slopes * mm(Q.T, mm(tangents[0], Q)), Q.T))


def graph_regularizer(functions: Any, output: OutputKernel) -> Float[Array, ""]:
    """(1/m) Σₛₜ Aₛₜ⟨fₛ, fₜ⟩, which is J(V) of section 3.

    For `OutputKernel.from_graph(ω, η)` that is (1/2m) Σₛₜ ωₛₜ‖fₛ - fₜ‖² + (η/m) Σₜ ‖fₜ‖².

    Args:
        functions: a fitted `Model` with a separable kernel, or V of shape (m, p), whose rows are
            the tasks' weight vectors.
        output: gives A.
    """
    check_output(output)
    if isinstance(functions, Model):
        if not isinstance(functions.kernel, Separable):
            raise ValueError("graph_regularizer needs a model with a separable kernel.")
        products, unit = functions._expansion.task_products()
        products *= unit**2
    else:
        V = checks.read_floats(functions, "functions")
        checks.require([checks.finite(V, "functions")])
        if V.ndim != 2:
            raise ValueError(f"functions must be a Model or have shape (m, p); got {V.shape}.")
        products = mm(V, V.T)
    if len(products) != output.num_tasks:
        raise ValueError(f"functions has {len(products)} tasks, but output has {output.num_tasks}.")
    total = jnp.sum(output.coupling.astype(products.dtype) * products) / len(products)
    return checks.poison(total, output._conditions())


class Penalty(Node):
    """A class of output kernels, with ρ(B) = 1. Calling it on an `OutputKernel` gives ρ(B)."""

    def __call__(self, output: OutputKernel) -> Float[Array, ""]:
        raise NotImplementedError

    def _check(self, m: int) -> None:
        """Raise unless the class makes sense for m tasks."""

    def _has_choice(self, m: int) -> bool:
        """Whether the class holds more than the identity."""
        raise NotImplementedError

    def _matrix(self, factor: Float[Array, "m r"]) -> Float[Array, "m m"]:
        """The member of the class that a free factor stands for."""
        raise NotImplementedError

    def _start(self, root: Float[Array, "m m"], products: Any) -> Float[Array, "m r"]:
        """The first factor, from a root of the starting B and a function that gives VVᵀ there."""
        return root

    def _support(self, M: Float[Array, "m m"]) -> Float[Array, ""] | None:
        """The greatest ⟨B, M⟩ in the class, if the class is convex."""
        return None


class Schatten(Penalty):
    """ρ(B) = (tr(Bʳ)/m)^{1/r}, with r = q/(2 - q).

    Minimising over A leaves the regulariser m^{1-2/q}‖V‖_q², the norm of Theorem 2 (II).

    Args:
        q: from 1, the trace norm, which favours few shared functions, to 2, independent tasks.
            `vmap` can sweep it. It has no derivative.
    """

    q: float = static()

    def __new__(cls, q: Any = None) -> Any:
        return _Swept(q) if isinstance(q, jax.Array) and not q.ndim else super().__new__(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.q, numbers.Real) or not 1 <= self.q <= 2:
            raise ValueError(f"q must be a number from 1 to 2; got {self.q!r}.")
        vars(self)["q"] = float(self.q)

    @property
    def _r(self) -> float:
        return math.inf if self.q == 2 else self.q / (2 - self.q)

    def __call__(self, output: OutputKernel) -> Float[Array, ""]:
        check_output(output)
        if self.q == 1:
            return trace_inverse(output) / output.num_tasks
        return schatten_norm(output, self._r) / output.num_tasks ** (1 / self._r)

    def _has_choice(self, m: int) -> bool:
        return m > 1 and self.q < 2

    def _matrix(self, factor: Array) -> Array:
        if self.q == 2:
            return jnp.eye(len(factor), dtype=factor.dtype)
        B = mm(factor, factor.T)
        size = jnp.trace(B) if self.q == 1 else _size(B, self._r)
        return B * (len(B) ** (1 / self._r) / size)

    def _support(self, M: Array) -> Array:
        conjugate = math.inf if self.q == 1 else 1 / (1 - 1 / self._r)
        return len(M) ** (1 / self._r) * _norm(jnp.maximum(lapack.eigvalsh(M), 0), conjugate)


class _Swept(Penalty):
    """`Schatten` at a q that may be traced, and so has no shortcut for either end."""

    q: Float[Array, ""]

    def __post_init__(self) -> None:
        checks.require(self._conditions())
        vars(self)["q"] = forbid_derivative(self.q * 1.0, "The Schatten q has no derivative.")

    def _conditions(self) -> list[checks.Condition]:
        q = checks.concrete(self.q)
        return [((q >= 1) & (q <= 2), "q must be a number from 1 to 2.")]

    def _r(self, dtype: Any) -> Array:
        q = checks.poison(self.q.astype(dtype), self._conditions())
        return q / jnp.maximum(2 - q, 1e-6)

    def _of(self, B: Array) -> Array:
        r = self._r(B.dtype)
        return _size(B, r) / len(B) ** (1 / r)

    def __call__(self, output: OutputKernel) -> Float[Array, ""]:
        check_output(output)
        return checks.poison(self._of(output.matrix), output._conditions())

    def _has_choice(self, m: int) -> bool:
        return m > 1

    def _matrix(self, factor: Array) -> Array:
        B = mm(factor, factor.T)
        return jnp.where(self.q == 2, jnp.eye(len(B), dtype=B.dtype), B / self._of(B))

    def _support(self, M: Array) -> Array:
        share = jnp.where(self.q == 2, 0, 1 / self._r(M.dtype))
        return len(M) ** share * _norm(jnp.maximum(lapack.eigvalsh(M), 0), 1 / (1 - share))


class TraceInverse(Schatten):
    """ρ(B) = tr(A⁻¹)/m, from Theorem 2 (I). It equals `Schatten(1)`."""

    def __init__(self) -> None:
        vars(self)["q"] = 1.0

    def __repr__(self) -> str:
        return "TraceInverse()"


class Rank(Penalty):
    """The tasks' functions span d dimensions: B is m/d times a projector (section 1.3).

    The class is not convex, so learning finds a local optimum, and has no duality gap.
    """

    d: int = static()

    def __post_init__(self) -> None:
        vars(self)["d"] = checks.count(self.d, "d")

    def __call__(self, output: OutputKernel) -> Float[Array, ""]:
        raise ValueError(
            "Rank(d) is a constraint, and has no value to add to an objective. Pass it to "
            "learn_output_kernel, or tune an OutputKernel.from_factor with d columns."
        )

    def _check(self, m: int) -> None:
        if self.d > m:
            raise ValueError(f"Rank({self.d}) exceeds the number of tasks, {m}.")

    def _has_choice(self, m: int) -> bool:
        return self.d < m

    def _matrix(self, factor: Array) -> Array:
        return (
            len(factor)
            / self.d
            * mm(mm(factor, lapack.spd_inverse(mm(factor.T, factor))), factor.T)
        )

    def _start(self, root: Array, products: Any) -> Array:
        return lapack.psd_eigh(products())[1][:, -self.d :]
