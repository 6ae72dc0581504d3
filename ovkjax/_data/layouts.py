"""Which task each entry belongs to, and how much it weighs.

Inside the library a set of entries is always an (n, k) array: k is m when the tasks share their
inputs, and 1 when each row belongs to one task.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._base.devices import require_room
from .._base.linalg import mm
from .._base.pytree import Node, static


class Tasks(Node):
    ids: Int[Array, " n"] | None
    count: int = static()

    @property
    def width(self) -> int:
        return self.count if self.ids is None else 1

    def spread(self, values: Float[Array, " *m"]) -> Array:
        """A scalar, or a value per task, made to broadcast against entries."""
        if values.ndim == 0:
            return values
        return values[None] if self.ids is None else values[self.ids, None]

    def total(self, entries: Float[Array, "n k"]) -> Float[Array, " m"]:
        if self.ids is None:
            return entries.sum(0)
        return self.sum_rows(entries[:, 0])

    def sum_rows(self, values: Float[Array, "n *s"]) -> Float[Array, "m *s"]:
        """In the per-task layout, the sum of each task's rows."""
        assert self.ids is not None
        # A scatter adds one row at a time, so in float32 it drifts unless taken in runs.
        run = max(1024, 16 * self.count)
        runs = -(-len(values) // run)
        slots = self.ids + self.count * (jnp.arange(len(values), dtype=jnp.int32) // run)
        sums = jax.ops.segment_sum(values, slots, runs * self.count)
        return sums.reshape(runs, self.count, *values.shape[1:]).sum(0)

    def scatter(self, entries: Float[Array, "n k"]) -> Float[Array, "n m"]:
        """Each entry in its task's column."""
        if self.ids is None:
            return entries
        remedy = "Use fewer tasks or rows. fit, sweep and predict(X, task=) need no such table."
        shape = len(entries), self.count
        require_room("The table of rows by tasks", shape, entries.dtype, 3, remedy)
        return entries * jax.nn.one_hot(self.ids, self.count, dtype=entries.dtype)

    def gather(self, values: Float[Array, "n m"]) -> Float[Array, "n k"]:
        return values if self.ids is None else jnp.take_along_axis(values, self.ids[:, None], 1)

    def expand(self, features: Float[Array, "n p"], V: Float[Array, "p m"]) -> Float[Array, "n k"]:
        """The entries of ΦV."""
        if self.ids is None:
            return mm(features, V)
        return jnp.sum(features * V.T[self.ids], 1, keepdims=True)

    def contract(self, features: Float[Array, "n p"], C: Array) -> Float[Array, "p m"]:
        """The transpose of `expand`."""
        if self.ids is None:
            return mm(C.T, features).T  # XLA would copy a transposed Φ
        return self.sum_rows(features * C).T

    def locate(self, flat: Int[Array, " e"]) -> tuple[Int[Array, " e"], Int[Array, " e"]]:
        """The row and the task of each position in the flattened entries."""
        return jnp.divmod(flat, self.count) if self.ids is None else (flat, self.ids[flat])


class Counts(Node):
    """Upper bounds on a mask's zeros and ones, rounded so that similar masks share a trace."""

    missing: int = static()
    observed: int = static()

    @classmethod
    def of(cls, masks: np.ndarray) -> "Counts":
        """The bounds for one (n, m) mask, or for a stack of them."""
        size = masks.shape[-2] * masks.shape[-1]
        observed = np.count_nonzero(masks, axis=(-2, -1))
        return cls(_round_up(size - observed.min(), size), _round_up(observed.max(), size))


def _round_up(value: int, limit: int) -> int:
    step = 2 ** max(int(value).bit_length() - 3, 3)
    return min(-(-int(value) // step) * step, limit)


class Weights(Node):
    """The weight of an entry is the product of its row's, its task's and its own.

    Without `entries` the weights keep a Kronecker product's structure. `counts` is given only
    when `entries` is a mask of zeros and ones.
    """

    rows: Float[Array, " n"]
    tasks: Float[Array, " m"] | None = None
    entries: Float[Array, "n m"] | None = None
    counts: Counts | None = None

    def dense(self, width: int) -> Float[Array, "n k"]:
        product = jnp.broadcast_to(self.rows[:, None], (len(self.rows), width))
        if self.tasks is not None:
            product *= self.tasks[None]
        return product if self.entries is None else product * self.entries

    def times(self, factor: Float[Array, "n #k"], counts: Counts | None = None) -> "Weights":
        """Scale by a factor per row, or per entry. `counts` describes the resulting mask."""
        if factor.shape[1] == 1:
            return self._replace(rows=self.rows * factor[:, 0])
        entries = factor if self.entries is None else self.entries * factor
        return self._replace(entries=entries, counts=counts)
