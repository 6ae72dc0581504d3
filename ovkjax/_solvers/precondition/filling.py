"""A preconditioner for a grid with gaps: fill them in, and take the whole grid's inverse H.

H alone is a poor one, since a gap in a smooth residual looks rough to it. The right filling leaves
the gaps no coefficient, and solves a system in H's block on them (Evans and Nair, 2018, "Exploiting
structure for fast kernel learning"). That block is close to the identity unless the gaps are wide.

A cell that has only a share s of the full weight is a partial gap. With t² = 1 - s, the inverse is
s^-½ [H - Ht(s + tHt)⁻¹tH] s^-½. That covers weights, repeated cells and Newton's steps too. A cell
of more than the full weight is given the noise of a full one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._base import loops
from ..._base.linalg import divide, epsilon, log
from ..._base.pytree import static
from ..._data.layouts import Layout
from ..exact.grid import GridSpectrum, WholeInverse
from ..system import NEGLIGIBLE, DualSystem, Factor, Inverse

# The full weight is at most this many times the typical one, or a few rows would make all others
# gaps.
_HEAVY = 32
# An exact H earns conjugate gradients, up to so many steps, and to this power of the rounding.
_MOST_STEPS, _ACCURACY = 200, 0.7
# Any other leaves the outer solve many passes anyway. So few plain steps fill narrow gaps.
_FIXED_STEPS = 4


class GridFactor(Factor):
    spectrum: GridSpectrum
    exact: bool = static()

    def inverse(self, system: DualSystem) -> "Filled":
        cells, layout = self.spectrum.cells, system.layout
        mass = cells.scatter(layout.scatter(system.scale))
        table = mass.reshape(-1, layout.count)
        counted = table > NEGLIGIBLE / system.gram.diagonal().max()
        logs = divide(jnp.sum(log(table), 0, where=counted), counted.sum(0, table.dtype))
        full = jnp.minimum(table.max(0), jnp.where(counted.any(0), _HEAVY * jnp.exp(logs), jnp.inf))
        share = jnp.where(full[None] > 0, divide(table, full[None]), 1).reshape(mass.shape)
        parts = jnp.sqrt(divide(system.scale, layout.gather(cells.gather(mass))))
        return Filled(self.spectrum.whole(system, full), layout, share, parts, self.exact)


class _Fill(NamedTuple):
    z: Array
    filling: Array
    residual: Array
    direction: Array
    square: Array
    steps: Array


class Filled(Inverse):
    """`parts` maps the entries onto their cells, and keeps norms. M is the identity on the rest."""

    whole: WholeInverse
    layout: Layout
    share: Float[Array, "*shape m"]
    parts: Float[Array, "n k"]
    exact: bool = static()

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return not self.exact

    def __call__(self, r: Array) -> Array:
        cells = self.whole.spectrum.cells

        def on_entries(T: Array) -> Array:
            return self.parts * self.layout.gather(cells.gather(T))

        pooled = cells.scatter(self.layout.scatter(self.parts * r))
        return (r - on_entries(pooled)) + on_entries(self._on_cells(pooled))

    def _on_cells(self, r: Array) -> Array:
        """A light cell's filling starts where it cancels r/√s, so nothing small is divided by."""
        light, root = self.share < 0.5, jnp.sqrt(self.share)
        t = jnp.sqrt(jnp.maximum(1 - self.share, 0))
        scaled = r / jnp.where(light, t, root)
        end = self._filled(jnp.where(light, 0, scaled), jnp.where(light, root * scaled, 0), t)
        return jnp.where(light, scaled + root * end.filling, end.z) / jnp.where(light, t, root)

    def _filled(self, v: Array, offset: Array, t: Array) -> _Fill:
        """The u with (s + tHt)u = tHv - offset, and z = H(v - tu). The first step finds Hv, so that
        H is compiled once."""

        def step(old: _Fill) -> _Fill:
            p, first = old.direction, old.steps == 0
            image = self.whole(jnp.where(first, -v, t * p))
            product = jnp.minimum(self.share, 1) * p + t * image
            length = divide(old.square, jnp.sum(p * product)) if self.exact else 1
            length = jnp.where(first, 1, length).astype(v.dtype)
            residual = old.residual - length * product
            square = jnp.sum(residual**2)
            direction = residual + divide(square, old.square) * p if self.exact else residual
            z, filling = old.z - length * image, old.filling + length * p
            return _Fill(z, filling, residual, direction, square, old.steps + 1)

        def unfinished(state: _Fill) -> Array:
            enough = epsilon(v) ** (2 * _ACCURACY) * jnp.sum(state.z**2) if self.exact else 0
            most = _MOST_STEPS if self.exact else _FIXED_STEPS
            return (state.steps == 0) | ((state.square > enough) & (state.steps <= most))

        zero = jnp.zeros_like(v)
        start = _Fill(zero, zero, -offset, zero, jnp.zeros((), v.dtype), jnp.int32(0))
        return loops.while_loop(unfinished, step, start)
