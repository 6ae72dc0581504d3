"""Eigenvalues of Gram operators, with a first derivative that is right where they repeat."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from .._base import lapack
from .._base.autodiff import forbid_derivative
from .._base.devices import budget, current, factoring_shortfall
from .._base.linalg import epsilon, mm
from .._base.tiles import sum_blocks
from .._data.dataset import Dataset
from .._data.layouts import Layout
from .._gram.build import build
from .._gram.matrix import KernelMatrix
from .._gram.operators import Gram
from .._kernels.operator import Kernel, Separable
from .._kernels.task_matrix import TaskMatrix
from ._arguments import total_weight

T = TypeVar("T")

# How many rows to add up at a time.
RUN = 4096

_ONCE = "This bound comes from eigenvalues or a search, and has a first derivative only."
_MATRIX_FREE = "ovk.bounds.estimate_effective_dimension needs no such matrix."


def first_order(tree: T) -> T:
    """The identity, which raises when differentiated twice."""
    return jax.tree.map(_first_order, tree)


@jax.custom_jvp
def _first_order(x: Array) -> Array:
    return x


@_first_order.defjvp
def _first_order_jvp(primals: Any, tangents: Any) -> Any:
    return forbid_derivative(primals[0], _ONCE), tangents[0]


def eigenvalues(G: Float[Array, "e e"], w: Float[Array, " e"] | None = None) -> Float[Array, " e"]:
    """Those of √w G √w, ascending, with rounding below zero left in.

    The derivative is right for any symmetric function of them, at a zero weight too.
    """
    w = jnp.ones(len(G), G.dtype) if w is None else w
    return _eigenvalues(G, w, jnp.sqrt(lax.stop_gradient(w)))


def _times(W: Array, X: Array) -> Array:
    """(W ⊗ I)X, for a matrix W or its diagonal."""
    blocks = X.reshape(len(W), -1)
    return (W[:, None] * blocks if W.ndim == 1 else mm(W, blocks)).reshape(X.shape)


@jax.custom_jvp
def _eigenvalues(G: Array, W: Array, root: Array) -> Array:
    """Of (W ⊗ I)G, given the symmetric root of W."""
    return lapack.eigvalsh(_times(root, _times(root, G).T))


def _eigenvalues_jvp(primals: Any, tangents: Any) -> Any:
    (G, _, root), (dG, dW, _) = forbid_derivative(primals, _ONCE), tangents
    values, U = lapack.eigh(_times(root, _times(root, G).T))
    right, change = _times(root, U), jnp.zeros_like(values)
    if not isinstance(dG, SymbolicZero):
        change += jnp.sum(right * mm(dG, right), 0)
    if not isinstance(dW, SymbolicZero):
        # The root has no derivative at a singular W, so use the left eigenvectors of WG. What
        # they leave of the trace's change belongs to the zero eigenvalues, which are alike.
        left, large = mm(G, right), values > 30 * epsilon(G) * values[-1]
        gain = jnp.where(large, 1 / jnp.where(large, values, 1), 0)
        moved = gain * jnp.sum(left * _times(dW, left), 0)
        change += moved.at[0].add(jnp.trace(_times(dW, G)) - moved.sum())
    return values, change


_eigenvalues.defjvp(_eigenvalues_jvp, symbolic_zeros=True)


def clip(values: Array) -> Array:
    """Raise rounding below zero to zero. The derivative stays, since a true zero can grow."""
    return values - lax.stop_gradient(jnp.minimum(values, 0))


def check_order(order: int, like: Array, remedy: str) -> None:
    if reason := factoring_shortfall(order, like.dtype.itemsize, current(), eigen=True):
        raise ValueError(
            f"The eigenvalues of a {order:,} × {order:,} matrix need {reason}. {remedy}"
        )


def input_spectrum(K: KernelMatrix, w: Float[Array, " n"], remedy: str) -> Float[Array, " r"]:
    """The eigenvalues of √w K √w, less the zeros that a kernel with few features must have."""
    if (features := K.features) is not None:
        check_order(features.shape[1], w, remedy)
        return eigenvalues(mm(features.T * w[None], features))
    check_order(K.size, w, remedy)
    return eigenvalues(K.dense(), w)


def second_moments(
    K: KernelMatrix, W: Float[Array, "n k"], tasks: Layout
) -> Float[Array, "m p p"] | None:
    """ΦᵀWΦ for each task, if the kernel has features and these fit in memory."""
    features = K.features
    if features is None:
        return None
    if tasks.count * features.shape[1] ** 2 * W.dtype.itemsize > budget():
        return None

    def block(rows: tuple[Array, Layout], W: Array) -> Array:
        phi, tasks = rows
        return lax.map(jax.checkpoint(lambda f: tasks.contract(phi, W * f[:, None])), phi.T).T

    return sum_blocks(block, (features, tasks), W, RUN)


def operator_spectrum(kernel: Kernel, data: Dataset) -> Float[Array, " r"]:
    """The eigenvalues of the empirical operator (23), which are those of WG/n, in any order."""
    gram, weights = build(kernel, data.X, data._layout), data._weights
    n = total_weight(kernel, data)
    if gram.structure.kronecker and weights.entries is None:
        K, B = gram.parts()
        s = input_spectrum(K, weights.rows, _MATRIX_FREE)
        return jnp.outer(s, _output_spectrum(B, weights.tasks)).ravel() / n
    W, order = data._entry_weights, weights.observed(gram.layout.width)
    if isinstance(kernel, Separable) and (values := _by_task(gram, W, order)) is not None:
        return values.ravel() / n
    check_order(order, W, _MATRIX_FREE)
    # Observed entries of zero weight stay, for the sake of the derivative in that weight.
    observed = jnp.ones_like(W) if weights.entries is None else weights.entries
    index = jnp.argsort(observed.ravel() == 0)[:order]
    return eigenvalues(gram.submatrix(index, index), W.ravel()[index]) / n


def _output_spectrum(B: TaskMatrix, weights: Float[Array, " m"] | None) -> Float[Array, " m"]:
    if B.is_diagonal:
        return B.values if weights is None else B.values * weights
    return eigenvalues(B.values, weights)


def _by_task(gram: Gram, W: Float[Array, "n k"], order: int) -> Array | None:
    """The eigenvalues of WG from each task's part, if that beats one matrix of this order."""
    (K, B), m = gram.parts(), gram.layout.count
    moments = second_moments(K, W, gram.layout)
    if moments is not None and B.is_diagonal:
        return B.values[:, None] * jax.vmap(eigenvalues)(moments)
    if moments is not None and (size := m * moments.shape[1]) < order:
        check_order(size, W, _MATRIX_FREE)
        blocks = moments[:, :, None, :] * jnp.eye(m, dtype=W.dtype)[:, None, :, None]
        b, Q = lapack.psd_eigh(lax.stop_gradient(B.values))
        return _eigenvalues(blocks.reshape(size, size), B.values, mm(Q * jnp.sqrt(b)[None], Q.T))
    if B.is_diagonal and gram.structure.kronecker and m * K.size**3 < order**3:
        check_order(K.size, W, _MATRIX_FREE)
        dense, W = first_order((K.dense(), W))
        return B.values[:, None] * lax.map(jax.checkpoint(lambda w: eigenvalues(dense, w)), W.T)
    return None
