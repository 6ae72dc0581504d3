"""The effective dimension of De Vito and Caponnetto (2005), section 4."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._base import checks
from .._base.devices import budget
from .._base.linalg import divide, epsilon
from .._base.programs import program
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._gram.build import centered_for, check_pair
from .._kernels.operator import Kernel
from .._ridge.arguments import (
    Settings,
    read_lams,
    read_settings,
    warn_if_failed,
)
from .._solvers.options import CG, Solver, read_solver
from .._solvers.route import SolveInfo
from ._arguments import total_weight
from ._report import Estimate
from ._spectrum import clip, operator_spectrum


def effective_dimension(kernel: Kernel, data: Dataset, lam: Any) -> Float[Array, " *L"]:
    """tr[WG(WG + nλI)⁻¹], the sample's version of N(λ) = tr[(T + λ)⁻¹T], from exact eigenvalues.

    On average it is below the population's N(λ). It has a first derivative in every array. Where
    λ is so small that rounding in the eigenvalues would decide it, it is NaN, with a warning.

    Args:
        kernel: an operator-valued kernel.
        data: from `dataset`, in any layout and with any weights.
        lam: λ, a scalar or a grid (L,). A vector is never one λ a task.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(0.2), ovk.OutputKernel.identity(2))
        >>> data = ovk.dataset(np.linspace(0, 1, 50), np.zeros((50, 2)))
        >>> print(np.round(ovk.bounds.effective_dimension(kernel, data, [1e-1, 1e-3]), 1))
        [ 5.8 13.7]
    """
    check_pair(kernel, data)
    data = centered_for(kernel, data)
    value = _exact(kernel, data, _read_grid(lam, data))
    warn_if_unresolved(value)
    return value


def _read_grid(lam: Any, data: Dataset) -> Any:
    lam = read_lams(lam, data, "lam")
    if lam.ndim > 1 or lam.size == 0:
        raise ValueError(f"lam must be a scalar or a grid of shape (L,); got shape {lam.shape}.")
    return lam


@program
def _exact(kernel: Kernel, data: Dataset, lam: Array) -> Array:
    spectrum = operator_spectrum(kernel, data)
    return lax.map(partial(dimension_at, spectrum, data.num_tasks), lam.ravel()).reshape(lam.shape)


def dimension_at(spectrum: Float[Array, " r"], m: Any, lam: Float[Array, ""]) -> Float[Array, ""]:
    """Σ t/(t + λ) over the eigenvalues t of an operator with m tasks."""
    t = clip(spectrum)
    value = jnp.sum(t / (t + lam))
    # Rounding scatters zeros to both sides, so those below show how much those above have added.
    # A lone zero may fall above, so the least eigenvalue's own uncertainty counts too, once
    # for each task that shares it.
    below, noise = t - spectrum, epsilon(t) * jnp.max(t)
    least = jnp.maximum(jnp.min(t) - 4 * noise, 0)
    doubt = jnp.sum(below / (below + lam))
    doubt += m * noise / (noise + least + lam) * lam / (least + lam)
    resolved = doubt <= 0.01 * jnp.maximum(value, 1)
    return checks.poison(value, [checks.positive(lam, "lam"), (resolved, "")])


def warn_if_unresolved(dimension: Array) -> None:
    if not checks.is_traced(dimension) and np.isnan(dimension).any():
        wider = ", or use float64 data with jax_enable_x64" if dimension.dtype == np.float32 else ""
        checks.warn(
            f"The effective dimension is NaN: lam is below the {dimension.dtype} precision of the "
            f"eigenvalues, or the kernel is not positive semidefinite. Raise lam{wider}."
        )


def estimate_effective_dimension(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    draws: int = 32,
    solver: Solver | None = None,
    key: Array | None = None,
) -> Estimate:
    """`effective_dimension` without forming a matrix, from fits to random signs.

    The estimate is unbiased, and its standard error is at most about √(2N/draws). A λ whose solve
    fails is NaN, with a warning. The derivative in a weight of zero is not finite.

    Args:
        kernel: an operator-valued kernel.
        data: from `dataset`, in any layout and with any weights.
        lam: λ, a scalar or a grid (L,). All share the signs and the preconditioner.
        draws: how many sets of signs. They share each pass over the kernel.
        solver: `CG()` by default.
        key: seeds the signs. Without it the call is deterministic.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(0.2), ovk.OutputKernel.identity(2))
        >>> data = ovk.dataset(np.linspace(0, 1, 50), np.zeros((50, 2)))
        >>> estimate = ovk.bounds.estimate_effective_dimension(kernel, data, 1e-3)
        >>> bool(abs(estimate.value - 13.7) < 4 * estimate.standard_error)
        True
    """
    if read_solver(solver)._options.method == "nystrom":
        raise ValueError("Nystrom is another estimator, of another dimension. Use solver=ovk.CG().")
    solver = CG() if solver is None else solver
    settings = read_settings(kernel, data, solver, False, "squared", key)
    draws = checks.count(draws, "draws", 2)
    data = centered_for(kernel, data)
    estimate, info = _stochastic(kernel, data, _read_grid(lam, data), draws, settings)
    warn_if_failed(info, settings)
    return estimate


@partial(program, static_argnames="draws")
def _stochastic(
    kernel: Kernel, data: Dataset, lam: Array, draws: int, settings: Settings
) -> tuple[Estimate, SolveInfo]:
    keys = jax.random.split(settings.key, draws + 1)
    n, weights = total_weight(kernel, data), data._weights
    gram = settings.gram(kernel, data)
    problem = settings._replace(seed=keys[0]).pose(gram, weights, n * lam.min(), solves=lam.size)
    # The hat matrix is symmetric after scaling by √w, which gives the least variance.
    tasks = None if weights.tasks is None else jnp.sqrt(weights.tasks)
    root = weights._replace(rows=jnp.sqrt(weights.rows), tasks=tasks).dense(gram.layout.width)

    def at(lam: Array) -> tuple[Array, SolveInfo]:
        def draw(key: Array) -> tuple[Array, SolveInfo]:
            signs = jax.random.rademacher(key, root.shape, root.dtype)
            solution = problem.solve(divide(signs, root), n * lam)
            value = jnp.sum(root * signs * solution.values)
            return checks.poison(value, [(solution.info.converged, "")]), solution.info

        return map_batched(draw, keys[1:], max(budget() // (12 * root.nbytes), 1))

    values, info = lax.map(at, lam.ravel())
    return Estimate._of(values.reshape(*lam.shape, draws)), info
