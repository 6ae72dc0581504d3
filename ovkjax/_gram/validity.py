"""Testing on a sample that a function is a kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks
from .._base.linalg import epsilon, symmetrize
from .._base.programs import program
from .._data.arrays import precision, read_inputs
from .._data.layouts import Layout, Shared
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.scalar import ScalarKernel
from .build import build

_MOST_ENTRIES = 2000


def check_kernel(kernel: Kernel | ScalarKernel, X: Any) -> None:
    """Raise `ValueError` unless the kernel is finite, symmetric and positive semidefinite on X.

    Symmetric means K(x, z) = K(z, x)ᵀ. The test is of the whole Gram matrix, not of each block,
    and forgives the rounding of X's precision. Passing on a sample is evidence, not proof.

    Args:
        kernel: an operator-valued or scalar kernel, with concrete parameters.
        X: inputs like those it will see, (n, d). Beyond 2,000 entries, n·m, rows are drawn by a
            fixed seed.

    Example:
        >>> ovk.check_kernel(ovk.CustomMatrix(lambda x, z: jnp.outer(x, z)), np.eye(3))
        >>> ovk.check_kernel(ovk.CustomMatrix(lambda x, z: jnp.outer(z, x)), np.eye(3))
        Traceback (most recent call last):
        ValueError: The kernel is not positive semidefinite: with its diagonal scaled to one, the \
Gram matrix of 3 rows has eigenvalues from -1 to 1.
    """
    if isinstance(kernel, ScalarKernel):
        kernel = Separable(kernel, OutputKernel.identity(1))
    if not isinstance(kernel, Kernel):
        raise ValueError(
            f"kernel must be one of the library's kernels; got {type(kernel).__name__}. Wrap a "
            "function of your own in ovk.CustomMatrix or ovk.Custom."
        )
    X = checks.read(X, "X")
    if checks.is_traced(kernel, X):
        raise ValueError("check_kernel needs concrete values: call it outside jit, vmap and grad.")
    X = read_inputs(np.asarray(X), precision(X, X))
    if len(X) == 0:
        raise ValueError("X has no rows.")
    m = kernel._num_tasks(X.shape[1])
    checks.require([*kernel._conditions(), *kernel._input_conditions(X)])
    rows = np.sort(np.random.default_rng(0).permutation(len(X))[: max(_MOST_ENTRIES // m, 2)])
    G = np.asarray(_dense(kernel, X[rows], Shared(m)), np.float64)

    def pair(badness: np.ndarray) -> str:
        i, j = np.unravel_index(np.argmax(badness), badness.shape)
        return f"x = X[{rows[i // m]}], z = X[{rows[j // m]}]"

    if not np.isfinite(G).all():
        raise ValueError(f"The kernel is not finite at {pair(~np.isfinite(G))}.")
    # Scaling keeps both properties, and stops a large output from hiding a small one's fault.
    size = np.sqrt(abs(G.diagonal()))
    size = np.where(size > 0, size, size.max() or abs(G).max() ** 0.5 or 1)
    G, slack = G / np.outer(size, size), 100 * epsilon(X)
    if abs(G - G.T).max() > 10 * slack * abs(G).max():
        raise ValueError(
            f"The kernel is not symmetric: K(x, z) differs from K(z, x)ᵀ at {pair(abs(G - G.T))}."
        )
    spectrum = np.linalg.eigvalsh(symmetrize(G))
    if spectrum[0] < -slack * max(spectrum[-1], len(G) ** 0.5):
        raise ValueError(
            "The kernel is not positive semidefinite: with its diagonal scaled to one, the Gram "
            f"matrix of {len(rows)} rows has eigenvalues from {spectrum[0]:.3g} to "
            f"{spectrum[-1]:.3g}."
        )


@program
def _dense(kernel: Kernel, X: Array, layout: Layout) -> Array:
    return build(kernel, X, layout).submatrix(None, jnp.arange(len(X) * layout.count))
