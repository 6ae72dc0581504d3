"""Theorem 2 (I) of Maurer (2006), and its graph bounds."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base import checks
from .._base.linalg import epsilon, symmetrize
from .._base.programs import program
from .._data.dataset import Dataset
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from ._arguments import read_scalar
from ._sample import Sample, check_sample, complexity
from ._spectrum import eigenvalues


def rademacher(
    kernel: Kernel, data: Dataset, radius: Any, *, sharp: bool = True
) -> Float[Array, ""]:
    """Theorem 2 (I): bound the empirical Rademacher complexity of {f: ‖f‖ ≤ R√m}.

    For a separable kernel ‖f‖ is ‖A^{1/2}V‖₂, and for a graph this bound is (3). The default is
    2R√m·√(Σ w²·Gₑₑ) over the entries, with w = 1/(m·nₗ), which holds for any kernel and sizes.

    Args:
        kernel: an operator-valued kernel, which gives A.
        data: from `dataset`, in any layout. Y's values are not used.
        radius: R. A model's own is `model.rkhs_norm / √m`.
        sharp: False for the printed (2R/√n)·√(tr(A⁻¹)/m), which is never smaller. It needs a
            separable kernel, n rows in every task, and k(x, x) ≤ 1.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(3))
        >>> data = ovk.dataset(np.arange(100.0), np.zeros((100, 3)))
        >>> print(f"{ovk.bounds.rademacher(kernel, data, radius=1.0):.3f}")
        0.200
    """
    data = check_sample(kernel, data, sharp=sharp)
    radius = read_scalar(radius, "radius", checks.nonnegative, data.X.dtype)
    return _coupled(kernel, data, radius, sharp)


@partial(program, static_argnames="sharp")
def _coupled(kernel: Kernel, data: Dataset, radius: Array, sharp: bool) -> Array:
    sample = Sample.of(kernel, data, sharp)
    if sharp:
        squared = jnp.sum(sample.w**2 * sample.gram.diagonal())
    else:
        squared = jnp.sum(sample.gram.parts()[1].diagonal() * sample.traces(sharp))
    return complexity(radius, data.num_tasks, squared)


def rademacher_graph(
    kernel: Kernel, data: Dataset, radius: Any, *, sharp: bool = True
) -> Float[Array, ""]:
    """The graph bound (4), (2R/√n)·√(1/λ₂ + 1/(mη)), with λ₂ the graph's algebraic connectivity.

    It shows what the graph contributes, and is never below `rademacher`, whose arguments it
    shares. The output kernel must be `from_graph`, with a connected graph, or `mean_coupled`.
    Where λ₂ repeats, the gradient is a subgradient.

    Example:
        >>> output = ovk.OutputKernel.mean_coupled(4, c=2.0, eta=0.5)
        >>> kernel = ovk.Separable(ovk.RBF(1.0), output)
        >>> data = ovk.dataset(np.arange(100.0), np.zeros((100, 4)))
        >>> print(f"{ovk.bounds.rademacher_graph(kernel, data, radius=1.0):.3f}")
        0.200
    """
    data = check_sample(kernel, data, sharp=sharp, separable="The graph bound")
    assert isinstance(kernel, Separable)
    if "eta" not in kernel.output.parameters or data.num_tasks < 2:
        raise ValueError(
            "The graph bound needs two or more tasks, coupled by OutputKernel.from_graph or "
            ".mean_coupled. For any other output kernel, use ovk.bounds.rademacher."
        )
    radius = read_scalar(radius, "radius", checks.nonnegative, data.X.dtype)
    value, connected = _graph(kernel, data, radius, sharp)
    message = (
        f"The bound (4) needs a connected graph, and to {value.dtype} precision this one is not. "
        "ovk.bounds.rademacher gives (3), which holds for any graph."
    )
    checks.require([(connected, message)])
    return value


@partial(program, static_argnames="sharp")
def _graph(kernel: Separable, data: Dataset, radius: Array, sharp: bool) -> tuple[Array, Array]:
    m, dtype = data.num_tasks, data.X.dtype
    second, connected = _connectivity(kernel.output, dtype)
    # This bounds each diagonal entry of A⁻¹, not just their mean, so sizes may differ.
    diagonal = 1 / second + 1 / (m * kernel.output.parameters["eta"].astype(dtype))
    squared = diagonal * Sample.of(kernel, data, sharp).traces(sharp).sum()
    return checks.poison(complexity(radius, m, squared), [(connected, "")]), connected


def _connectivity(output: OutputKernel, dtype: Any) -> tuple[Array, Array]:
    """λ₂ of the Laplacian, and whether it stands clear of zero."""
    if "c" in output.parameters:
        c = output.parameters["c"].astype(dtype)
        return c, c > 0
    edges = symmetrize(output.parameters["edge_weights"].astype(dtype))
    edges -= jnp.diag(jnp.diagonal(edges))
    values = eigenvalues(jnp.diag(edges.sum(1)) - edges)
    return values[1], values[1] > 100 * epsilon(values) * values[-1]
