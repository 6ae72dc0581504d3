"""Outputs that are functions, sampled on a grid."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from .._base import checks


def read_grid(grid: Any) -> Any:
    """Positions of shape (m, p), unrounded."""
    grid = checks.read_floats(grid, "grid")
    if grid.ndim not in (1, 2) or grid.size == 0:
        raise ValueError(f"grid must have shape (m,) or (m, p); got {grid.shape}.")
    grid = grid.reshape(len(grid), -1)
    checks.require([checks.finite(grid, "grid")])
    return grid


def quadrature(grid: Any) -> Float[Array, " m"]:
    """The trapezoid rule's weights for positions on a line, in any order and at any spacing.

    As the `task_weights` of a `dataset` they make the loss the squared L² distance between
    curves, so that the fit and the meaning of λ do not depend on the grid.

    Args:
        grid: at least two distinct positions, (m,). The weights sum to the length they span.

    Example:
        >>> ovk.quadrature([0.0, 1.0, 4.0]).tolist()
        [0.5, 2.0, 1.5]
    """
    grid = read_grid(grid)
    if grid.shape[1] != 1 or len(grid) < 2:
        raise ValueError(
            f"grid must be two or more positions on a line; got shape {grid.shape}. For a "
            "rectangular grid, multiply the axes' weights: np.outer(w1, w2).ravel()."
        )
    if not checks.is_traced(grid) and len(np.unique(grid)) < len(grid):
        raise ValueError("grid repeats a position. Give repeated measurements a row each.")
    xp = checks.namespace(grid)
    order = xp.argsort(grid[:, 0])
    gaps = xp.diff(grid[order, 0])
    weights = (xp.pad(gaps, (0, 1)) + xp.pad(gaps, (1, 0)))[xp.argsort(order)] / 2
    return checks.poison(weights, [(gaps > 0, "")]) if checks.is_traced(grid) else weights
