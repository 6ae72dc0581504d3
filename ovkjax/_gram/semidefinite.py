"""Whether a kernel that the user supplied is positive semidefinite, which the library's own are.

Each test is one Cholesky factorisation of a Gram matrix, lifted by what is forgiven. Every call
tests a sample of its rows. A call that costs n³ anyway, and a certificate, test them all.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base import batches, checks, lapack
from .._base.linalg import epsilon, magnitude, symmetrize
from .._base.programs import light
from .._base.pytree import cast
from .._data.weights import Weights
from .._kernels.blocks import BlockKernel
from .._kernels.custom import Precomputed
from .._kernels.operator import Kernel, Separable
from .._kernels.supplied import explaining, is_supplied
from .operators import Gram

# A sample has a quarter of the entries, within these limits: a sixteenth of one pass over K.
_FEWEST, _MOST = 96, 512
# Its neighbours are sought among this many times as many rows.
_POOL = 16
# What a sample is forgiven, by bytes a number, over the matrix's norm. A user's formula may cancel,
# and a float64 table may have been computed in float32.
_SAMPLE_SLACK = {4: 1e-4, 8: 1e-6}
# What a whole matrix is forgiven: this many roundings of its norm, or this share of the shift.
_ROUNDINGS, _HARMLESS = 32, 1e-2

_REMEDY = (
    "ovk.check_kernel(kernel, X) gives details. If that is only rounding, add a little to the "
    "diagonal, or compute the kernel in float64."
)
NOT_A_KERNEL = f"The kernel is not finite, symmetric and positive semidefinite on X. {_REMEDY}"


def is_semidefinite(G: Float[Array, "e e"], slack: float = 0, lift: Any = 0) -> Bool[Array, ""]:
    """Whether no eigenvalue is below -lift, or -slack·‖G‖, or what rounding explains."""
    G, lift = lax.stop_gradient((G, lift))
    unit = magnitude(G)
    G = G / unit
    norm = jnp.maximum(jnp.sqrt(jnp.sum(G * G)), 1)
    lift = jnp.maximum(max(slack, _ROUNDINGS * epsilon(G)) * norm, lift / unit)
    factor = lapack.factor(symmetrize(G) + lift * jnp.eye(len(G), dtype=G.dtype))
    symmetric = jnp.max(jnp.abs(G - G.T)) <= jnp.maximum(lift, _SAMPLE_SLACK[G.itemsize])
    return symmetric & jnp.isfinite(jnp.diagonal(factor)).all()


def sample_conditions(kernel: Kernel, X: Float[Array, "n d"]) -> Iterator[checks.Condition]:
    for term in kernel.terms:
        if not isinstance(term, Separable):
            if is_supplied(term):
                yield _on_sample(term, X, term._num_tasks(X.shape[1])), NOT_A_KERNEL
            continue
        if is_supplied(term.input):
            yield _on_sample(term.input, X, 1), NOT_A_KERNEL
        if term._sampled is not None and is_supplied(term._sampled.kernel):
            message = NOT_A_KERNEL.replace("on X", "on the outputs' grid")
            yield _on_sample(term._sampled.kernel, term._sampled.grid.astype(X.dtype), 1), message


def _on_sample(kernel: Any, X: Any, width: int) -> Bool[Array, ""]:
    # A power of two, so that few sizes are compiled.
    entries = min(max(2 ** (len(X) * width).bit_length() // 8, _FEWEST), _MOST)
    size = max(entries // width, 4)
    if checks.namespace(X) is not np:
        return _test(kernel, X, size)
    rows = _sample(np, np.asarray(X), size)
    if isinstance(kernel, Precomputed) and checks.namespace(kernel) is np:
        index = rows[:, 0].astype(int)  # copying the whole table would cost far more than the test
        kernel = kernel._replace(matrix=np.asarray(kernel.matrix)[np.ix_(index, index)])
        rows = np.arange(size, dtype=X.dtype)[:, None]
    return _test(kernel, rows, None)


def _sample(xp: Any, X: Any, size: int) -> Any:
    """Rows by a fixed seed. Half are neighbours, since a narrow kernel is zero between the rest."""
    if len(X) <= size:
        return X[np.arange(size) % len(X)] if xp is np else X
    pool = X[np.random.default_rng(0).choice(len(X), min(_POOL * size, len(X)), replace=False)]
    scattered, rest = pool[: size // 2], pool[size // 2 :]
    nearest = xp.argsort(xp.abs(rest - rest[:1]).max(1))[: size - size // 2]
    return xp.concatenate([scattered, rest[nearest]])


def _test_rows(kernel: Any, X: Array, size: int | None) -> Array:
    kernel, X = lax.stop_gradient((cast(kernel, X.dtype), X))
    X = X if size is None else _sample(jnp, X, size)
    with explaining("The kernel"):
        if isinstance(kernel, BlockKernel):
            G = _balanced(kernel._blocks(X, X))
        else:
            G = kernel._block(*[kernel._embed(X)] * 2)
    return is_semidefinite(G, _SAMPLE_SLACK[X.dtype.itemsize])


_test = light(_test_rows, static_argnames="size")


def _balanced(blocks: Float[Array, "a m a m"]) -> Float[Array, "e e"]:
    """The matrix with each output in its own units, so that a large one hides no other's fault."""
    a, m = blocks.shape[:2]
    G = blocks.reshape(a * m, a * m)
    size = jnp.sqrt(jnp.abs(jnp.diagonal(G)).reshape(a, m).max(0))
    size = jnp.tile(jnp.where(size > 0, size, magnitude(size)), a)
    return G / size[:, None] / size[None]


def whole_conditions(
    kernel: Kernel, gram: Gram, weights: Weights, shift: Array
) -> Iterator[checks.Condition]:
    """That no negative eigenvalue matters beside the shift. A factor by `eigh` would hide one."""
    if not is_supplied(kernel):
        return
    W = weights.dense(gram.layout.width)
    # A batch of λ decides as one, or it could not share a factor.
    lift = batches.least(lax.stop_gradient(_HARMLESS / jnp.max(W / gram.layout.spread(shift))))
    for term, part in zip(kernel.terms, lax.stop_gradient(gram).summands(), strict=True):
        if isinstance(term, Separable):
            if is_supplied(term.input):
                K, B = part.parts()
                factors = K.factors()
                for factor in factors:
                    others = [other.diagonal().sum() for other in factors if other is not factor]
                    own = lift / reduce(jnp.multiply, others, B.bound())
                    yield is_semidefinite(factor.dense(), lift=own), NOT_A_KERNEL
        elif is_supplied(term):
            index = jnp.argsort(W.ravel() == 0)[: weights.observed(gram.layout.width)]
            yield is_semidefinite(part.submatrix(index, index), lift=lift), NOT_A_KERNEL
