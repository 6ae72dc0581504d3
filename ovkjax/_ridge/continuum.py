"""What a fitted function gives beyond its m outputs: a potential, and values off the grid."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import checks
from .._base.devices import require_room
from .._base.linalg import mm
from .._base.programs import program
from .._base.pytree import cast
from .._base.tiles import map_blocks, tile_size
from .._data.arrays import from_origin, read_rows
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._gram.blocks import BlockGram
from .._kernels.fields import CurlFree
from .._kernels.forms import Sampled, common_origin
from .._kernels.levels import levels_at
from .._kernels.operator import Kernel
from .expansion import Expansion


@program
def potential(f: Expansion, intercept: Array, X: Float[Array, "p d"]) -> Float[Array, " p"]:
    values, layout = mm(X, intercept), layout_of(f.task, f.m)
    for term in f.kernel.terms:
        if not isinstance(term, CurlFree):
            raise ValueError(
                f"Only a CurlFree kernel has a potential, and this one has a {type(term).__name__} "
                "term. For the curl-free part of a sum, use model.terms[i].potential(X)."
            )
        values += BlockGram(layout, term, f.X).over_tiles(term._potential, X, f.entries)
    return jnp.where(jnp.all(jnp.isfinite(X), 1), values, jnp.nan)


def fill_intercept(kernel: Kernel, data: Dataset, intercept: Array) -> Float[Array, " m"]:
    """On a grid, a position with no observation takes its intercept from those like it."""
    forms = [term._sampled for term in kernel.terms if term._sampled is not None]
    if not forms or data.layout == "complete":
        return intercept
    forms = cast(
        [form for form in forms if form.grid.shape == forms[0].grid.shape], intercept.dtype
    )
    forms = _from_origin(forms)
    known = data._layout.total(data._entry_weights) > 0

    def filled() -> Array:
        levels = levels_at(forms, intercept, known, forms[0].grid)
        return jnp.where(known, intercept, mm(levels.weights, intercept))

    return lax.cond(known.all(), lambda: intercept, filled)


def _from_origin(forms: list[Sampled]) -> list[Sampled]:
    origin = common_origin(forms)
    return [form.measured_from(origin) for form in forms]


def sampled_forms(kernel: Kernel) -> list[Sampled]:
    """The terms' output kernels, for positions from `read_positions`."""
    return _from_origin(_forms(kernel))


def _forms(kernel: Kernel) -> list[Sampled]:
    forms = [term._sampled for term in kernel.terms if term._sampled is not None]
    if len(forms) < len(kernel.terms):
        raise ValueError(
            "grid= needs the output kernel of every term to come from OutputKernel.from_kernel: "
            "no other is defined between its tasks. For one term of a sum, use model.terms[i]."
        )
    return forms


def _grid_conditions(forms: list[Sampled], grid: Any) -> list[checks.Condition]:
    first, message = checks.concrete(forms[0].grid), "grid= needs all the terms to share one grid."
    checks.require((form.grid.shape == first.shape, message) for form in forms)
    conditions = [(checks.concrete(form.grid) == first, message) for form in forms]
    return conditions + [c for form in forms for c in form.kernel._input_conditions(grid)]


def read_positions(f: Expansion, X: Array, grid: Any) -> Float[Array, "g q"]:
    forms, (given, grid) = _forms(f.kernel), read_rows(grid, f.X.dtype, "grid")
    if len(grid) == 0 or grid.shape[1] != forms[0].grid.shape[1]:
        raise ValueError(
            f"grid must hold positions with {forms[0].grid.shape[1]} coordinates each, like the "
            f"output kernel's; got shape {grid.shape}."
        )
    checks.require(_grid_conditions(forms, grid))
    shape = max(len(X), f.m), len(grid)
    require_room("The prediction", shape, X.dtype, 2, "Predict fewer rows or positions at a time.")
    return from_origin(given, grid, common_origin(forms), "grid")


@program
def on_grid(f: Expansion, intercept: Array, X: Array, grid: Array) -> Array:
    """Σᵢₛ k(x, xᵢ)·cᵢₛ·κ(tₛ, t): the expansion is a function of t already, and needs no B⁻¹."""
    forms = sampled_forms(f.kernel)
    level = mm(levels_at(forms, intercept, jnp.ones(f.m, bool), grid).weights, intercept)
    level = jnp.where(jnp.all(jnp.isfinite(grid), 1), level, jnp.nan)
    level = checks.poison(level, _grid_conditions(forms, grid))
    parts = [
        (term.uncoupled(), form.towards(grid)) for term, form in zip(f.terms(), forms, strict=True)
    ]

    def block(X: Array) -> Array:
        values = sum((mm(uncoupled(X), B) for uncoupled, B in parts), level[None])
        return jnp.where(jnp.all(jnp.isfinite(X), 1)[:, None], values, jnp.nan)

    return map_blocks(block, X, tile_size()) if len(X) else jnp.zeros((0, len(grid)), X.dtype)
