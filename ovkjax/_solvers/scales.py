"""The scale on which each task's result is judged: the spread of its own targets.

One norm over all entries is ruled by the loudest output, by the heaviest rows, or by an offset, and
can be small while everything else is still wrong.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import divide, epsilon
from .._base.pytree import Node
from .._data.layouts import Layout
from .system import DualSystem

# Targets that differ by no more than this many eps are constant.
_CONSTANT = 4
# Fewer entries than this may lie close together by chance.
_FEW = 5


class Scales(Node):
    """`shares` is each entry's part in its task. A weight counts only until its entry is fitted
    closely, so that a few heavy rows weigh no more than the rest."""

    layout: Layout
    shares: Float[Array, "n k"]
    counts: Float[Array, " m"]
    prior: Float[Array, " m"]  # the kernel's standard deviation

    @classmethod
    def of(cls, system: DualSystem) -> "Scales":
        layout, scale = system.layout, system.scale
        live = (scale > 0).astype(scale.dtype)
        counts, trace = layout.totals(live, jnp.where(scale > 0, system.gram.diagonal(), 0))
        variance = divide(trace, counts)
        influence = scale / (1 + scale * layout.spread(variance))
        shares = divide(influence, layout.spread(layout.total(influence)))
        return cls(layout, shares, counts, jnp.sqrt(variance))

    def spread(self, v: Float[Array, "n k"]) -> tuple[Array, Array]:
        """Each task's standard deviation, and its mean magnitude."""
        layout, shares = self.layout, self.shares
        v = jnp.where(shares > 0, v, 0)
        size, mean = layout.totals(shares * jnp.abs(v), shares * v)
        v = divide(v - layout.spread(mean), layout.spread(size))
        # What rounding left of the mean is taken out too, or a constant would seem to vary.
        left, square = layout.totals(shares * v, shares * v * v)
        return size * jnp.sqrt(jnp.maximum(square - left**2, 0)), size

    def of_targets(self, y: Float[Array, "n k"], coupled: bool) -> Float[Array, " m"]:
        """A coupled task that cannot show its scale takes at least that of the quietest other."""
        spread, size = self.spread(y)
        shown = (self.counts >= _FEW) & (spread > _CONSTANT * epsilon(y) * size)
        if coupled:
            ratios = jnp.where(shown & (self.prior > 0), divide(spread, self.prior), jnp.inf)
            size = jnp.where(self.prior > 0, jnp.maximum(size, self.prior * ratios.min()), jnp.inf)
        return jnp.where(shown, spread, size)


class Yardstick(Node):
    """Measures a residual of Mz = r, in the units of y."""

    scales: Scales
    root: Float[Array, "n k"]
    own: Float[Array, " m"]

    @classmethod
    def of(cls, system: DualSystem, rhs: Array) -> "Yardstick":
        scales = Scales.of(system)
        own = scales.of_targets(divide(rhs, system.root), system.groups() is None)
        return cls(scales, system.root, own)

    def beside(self, fitted: Float[Array, "n k"]) -> "Yardstick":
        """A quiet task that is coupled to a loud one may be fitted far more widely than it lies."""
        return self._replace(own=jnp.maximum(self.own, self.scales.spread(fitted)[0]))

    def squares(self, r: Float[Array, "n k"]) -> tuple[Float[Array, " m"], ...]:
        """Each task's squared residual: on its own scale, and as it is."""
        layout = self.scales.layout
        in_units = r * divide(jnp.sqrt(self.scales.shares), self.root)
        return layout.totals(divide(in_units, layout.spread(self.own)) ** 2, r * r)
