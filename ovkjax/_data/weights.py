"""How much each entry weighs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.pytree import Node, static

# Comparing with so many rows takes no time, and compiles faster than a binary search.
_FEW_ROWS = 8192


class Counts(Node):
    """Upper bounds on a mask's zeros and ones, rounded so that similar masks share a trace."""

    missing: int = static()
    observed: int = static()

    @classmethod
    def of(cls, masks: Any) -> "Counts":
        """The bounds for one (n, m) mask, or for a stack of them."""
        size = masks.shape[-2] * masks.shape[-1]
        observed = checks.ask(lambda xp, masks: xp.count_nonzero(masks, axis=(-2, -1)), masks)
        return cls(_round_up(size - observed.min(), size), _round_up(observed.max(), size))


def _round_up(value: int, limit: int) -> int:
    step = 2 ** max(int(value).bit_length() - 3, 3)
    return min(-(-int(value) // step) * step, limit)


class Weights(Node):
    """The weight of an entry is the product of its row's, its task's and its own.

    Without `entries` the weights keep a Kronecker product's structure. `counts` is given only
    when `entries` is a mask of zeros and ones. With `equal`, the rows are the cells of a grid, once
    each and with one weight, and there are no `entries`.
    """

    rows: Float[Array, " n"]
    tasks: Float[Array, " m"] | None = None
    entries: Float[Array, "n m"] | None = None
    counts: Counts | None = None
    equal: bool = static(default=False)

    def dense(self, width: int) -> Float[Array, "n k"]:
        product = jnp.broadcast_to(self.rows[:, None], (len(self.rows), width))
        if self.tasks is not None:
            product *= self.tasks[None]
        return product if self.entries is None else product * self.entries

    def observed(self, width: int) -> int:
        """A bound on the number of entries that have weight."""
        size = len(self.rows) * width
        return size if self.entries is None or not self.counts else min(self.counts.observed, size)

    def missing(self) -> float:
        """A bound on the number of entries that the mask removes."""
        if self.entries is None:
            return 0
        return np.inf if self.counts is None else self.counts.missing

    def times(self, factor: Float[Array, "n #k"], counts: Counts | None = None) -> "Weights":
        """Scale by a factor per row, or per entry. `counts` describes the resulting mask."""
        if factor.shape[1] == 1:
            return self._replace(rows=self.rows * factor[:, 0], equal=False)
        entries = factor if self.entries is None else self.entries * factor
        return self._replace(entries=entries, counts=counts, equal=False)


def evenly(used: Bool[Array, " n"], count: int, offset: float = 0.5) -> Int[Array, " count"]:
    """So many rows, spread evenly through those that are used. The first is `offset` steps in."""
    ranks = jnp.cumsum(used, dtype=jnp.int32)
    shares = (np.arange(count, dtype=np.float32) + offset) / count
    wanted = (shares * ranks[-1].astype(np.float32)).astype(jnp.int32)
    return jnp.searchsorted(
        ranks, wanted, side="right", method="compare_all" if len(used) <= _FEW_ROWS else "scan"
    )
