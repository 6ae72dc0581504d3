"""A preconditioner for a grid with gaps: fill them in, and take the whole grid's inverse H.

H alone is a poor one, since a gap in a smooth residual looks rough to it. The right filling leaves
the gaps no coefficient, and solves a system in H's block on them (Evans and Nair, 2018, "Exploiting
structure for fast kernel learning"). That block is close to the identity unless the gaps are wide.

A cell that has only a share s of the full weight is a partial gap. With t² = 1 - s, the inverse is
s^-½ [H - Ht(s + tHt)⁻¹tH] s^-½. That covers weights, repeated cells and Newton's steps too.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._base import loops
from ..._base.linalg import divide, epsilon
from ..._base.pytree import static
from ..._data.layouts import Layout
from ..exact.grid import GridSpectrum, WholeInverse
from ..system import DualSystem, Factor, Inverse

# The full weight is at most this many times the mean. Heavier cells cost a few more passes.
_HEAVY = 8
# A cell with less than this share counts as a gap.
_FAINT = 1e-3
# An exact H earns conjugate gradients, up to so many steps, and to this power of the rounding.
_MOST_STEPS, _ACCURACY = 200, 0.7
# Any other leaves the outer solve many passes anyway. So few plain steps fill narrow gaps.
_FIXED_STEPS = 4


class GridFactor(Factor):
    spectrum: GridSpectrum
    exact: bool = static()

    def inverse(self, system: DualSystem) -> "Filling":
        cells, layout = self.spectrum.cells, system.layout
        mass = cells.scatter(layout.scatter(system.scale))
        table = mass.reshape(-1, layout.count)
        mean = divide(table.sum(0), jnp.sum(table > 0, 0).astype(table.dtype))
        full = jnp.minimum(table.max(0), _HEAVY * mean)
        share = jnp.where(full[None] > 0, jnp.minimum(divide(table, full[None]), 1), 1)
        share = jnp.where(share > _FAINT, share, 0).reshape(mass.shape)
        of_rows = layout.gather(cells.gather(jnp.where(share > 0, mass, 0)))
        parts = jnp.sqrt(divide(system.scale, of_rows))
        return Filling(self.spectrum.whole(system, full), layout, share, parts, self.exact)


class _Fill(NamedTuple):
    z: Array
    residual: Array
    direction: Array
    square: Array
    steps: Array


class Filling(Inverse):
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
        cells, scale = self.whole.spectrum.cells, divide(1, jnp.sqrt(self.share))

        def on_entries(T: Array) -> Array:
            return self.parts * self.layout.gather(cells.gather(T))

        pooled = cells.scatter(self.layout.scatter(self.parts * r))
        return (r - on_entries(pooled)) + on_entries(scale * self._filled(scale * pooled))

    def _filled(self, v: Array) -> Array:
        """Hv - Ht(s + tHt)⁻¹tHv. The first step is Hv itself, so that H is compiled once."""
        t = jnp.sqrt(1 - self.share)

        def step(old: _Fill) -> _Fill:
            p, first = old.direction, old.steps == 0
            image = self.whole(jnp.where(first, -v, t * p))
            product = self.share * p + t * image
            length = divide(old.square, jnp.sum(p * product)) if self.exact else 1
            length = jnp.where(first, 1, length).astype(v.dtype)
            residual = old.residual - length * product
            square = jnp.sum(residual**2)
            direction = residual + divide(square, old.square) * p if self.exact else residual
            return _Fill(old.z - length * image, residual, direction, square, old.steps + 1)

        def unfinished(state: _Fill) -> Array:
            enough = epsilon(v) ** (2 * _ACCURACY) * jnp.sum(state.z**2) if self.exact else 0
            most = _MOST_STEPS if self.exact else _FIXED_STEPS
            return (state.steps == 0) | ((state.square > enough) & (state.steps <= most))

        zero = jnp.zeros_like(v)
        start = _Fill(zero, zero, zero, jnp.zeros((), v.dtype), jnp.int32(0))
        return loops.while_loop(unfinished, step, start).z
