"""Periods that the data suggest: the peaks of their periodogram, and multiples of those.

The evidence has a narrow basin at a period, one cycle wide over the whole span, so no ladder would
land in it. The targets are summed on a fine lattice, and one FFT gives every frequency's power.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import loops
from .._base.linalg import divide, magnitude
from .._data.dataset import Dataset

# Cells of the lattice for each row, the most cells, and frequencies for each cycle over the span.
_CELLS, _MOST_CELLS, _FINE = 4, 2**18, 8
# The most tasks whose powers are summed.
_TASKS = 4
# A peak is compared with this many cycles on each side, which takes a trend's power out.
_AROUND = 10
# So many of the highest peaks are tried, and of those that stand out most. Any may be a harmonic,
# of up to this order.
_PEAKS, _HARMONICS = 2, 3
# The degree of the polynomial that stands in for a trend.
_DEGREE = 6
# With fewer cycles than this, a period cannot be told from a trend.
_FEWEST_CYCLES = 1.5


def span_of(x: Float[Array, " n"], live: Array) -> Float[Array, ""]:
    span = x.max(where=live, initial=-jnp.inf) - x.min(where=live, initial=jnp.inf)
    return jnp.where(span > 0, span, 1)


def suggested_periods(x: Float[Array, " n"], data: Dataset, y: Array) -> Float[Array, " c"]:
    """Along one input, for targets `y` that are zero where they are absent."""
    live = data._entry_weights.sum(1) > 0
    span = span_of(x, live)
    u = jnp.where(live, (x - x.min(where=live, initial=jnp.inf)) / span, 0)
    cells = min(1 << (_CELLS * len(x) - 1).bit_length(), _MOST_CELLS)
    place = jnp.round(u * cells).astype(jnp.int32)
    task = jnp.arange(y.shape[1])[None] if data.task is None else data.task[:, None]

    # Beyond half as many cycles as there are distinct inputs, evenly spaced ones have only aliases.
    distinct = jnp.zeros(cells + 1, jnp.float32).at[place].set(1).sum()
    cycles = jnp.arange(_FINE * cells // _CELLS, dtype=jnp.float32) / _FINE
    possible = (cycles >= _FEWEST_CYCLES) & (cycles <= distinct / 2)

    def peaks(y: Array) -> Array:
        table = jnp.zeros((min(data.num_tasks, _TASKS), cells + 1), jnp.float32)
        table = table.at[task, place[:, None]].add(y.astype(jnp.float32), mode="drop")
        power = jnp.sum(jnp.abs(jnp.fft.rfft(table, _FINE * cells)) ** 2, 0)
        power = jnp.log(power[: len(cycles)] + 1e-30)
        peak = possible & (power == _windows(power, lax.max, -jnp.inf, _FINE))
        around = _windows(power, lax.add, 0.0, _AROUND * _FINE) / (2 * _AROUND * _FINE + 1)
        return lax.top_k(
            jnp.where(peak[None], jnp.stack([power, power - around]), -jnp.inf), _PEAKS
        )[1]

    found = cycles[lax.map(peaks, _detrended(u, data, y / magnitude(y))).ravel()]
    fundamentals = found[None] / jnp.arange(1, _HARMONICS + 1, dtype=jnp.float32)[:, None]
    # Without a peak of its own, a period must repeat more often to be believed.
    fundamentals = jnp.where(fundamentals >= 2 * _FEWEST_CYCLES, fundamentals, found[None])
    return span / jnp.maximum(fundamentals, _FEWEST_CYCLES).ravel().astype(x.dtype)


def _windows(values: Array, combine: Any, start: float, reach: int) -> Array:
    return lax.reduce_window(
        jnp.pad(values, reach, "reflect"), start, combine, (2 * reach + 1,), (1,), "VALID"
    )


def _detrended(u: Float[Array, " n"], data: Dataset, y: Array) -> Float[Array, "2 n k"]:
    """Less each task's straight line, and less its polynomial. At uneven inputs a slow trend has
    power at every frequency, but a polynomial also takes most of a few cycles."""
    layout, seen = data._layout, (data._entry_weights > 0).astype(y.dtype)

    def without(values: Array, direction: Array) -> Array:
        slopes = divide(layout.total(values * direction), layout.total(direction**2))
        return values - layout.spread(slopes) * direction

    def remove(state: tuple[Array, Array, Array], _: Array) -> Any:
        y, last, polynomial = state
        y = without(y, polynomial)
        following = without(without(4 * u[:, None] * polynomial, polynomial), last)
        return (y, polynomial, following), None

    line = loops.scan(remove, (y, jnp.zeros_like(y), seen), jnp.arange(2))[0]
    return jnp.stack([line[0], loops.scan(remove, line, jnp.arange(_DEGREE - 1))[0][0]])
