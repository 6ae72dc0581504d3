"""Which task each entry belongs to.

Inside the library a set of entries is always an (n, k) array: k is m when the tasks share their
inputs, and 1 when each row belongs to one task.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base.devices import require_room
from .._base.linalg import mm
from .._base.pytree import Node, static
from .._base.segments import lookup, segment_sum

# So many entries stay in the cache, and adding so many rows one by one loses few digits.
_FEW_ENTRIES, _FEW_ROWS = 2**14, 2**11


class Layout(Node, ABC):
    count: int = static()  # m

    @property
    @abstractmethod
    def width(self) -> int:
        """k."""

    @property
    def task(self) -> Int[Array, " n"] | None:
        """Each row's task, if it has only one."""
        return None

    def marked(self, X: Float[Array, "n d"], values: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """The values, with NaN in each row whose input or task is invalid."""
        return jnp.where(jnp.isfinite(X).all(1, keepdims=True), values, jnp.nan)

    @abstractmethod
    def per_row(self, values: Float[Array, " m"]) -> Float[Array, "#n k"]: ...

    def spread(self, values: Float[Array, " *m"]) -> Array:
        """A scalar, or a value per task, made to broadcast against entries."""
        return values if values.ndim == 0 else self.per_row(values)

    @abstractmethod
    def total(self, entries: Float[Array, "n k"]) -> Float[Array, " m"]:
        """Each task's sum."""

    def totals(self, *entries: Float[Array, "n k"]) -> tuple[Float[Array, " m"], ...]:
        """`total` of each, to a few digits and with no derivative."""
        return tuple(map(self.total, entries))

    @abstractmethod
    def largest(self, entries: Float[Array, "n k"]) -> Float[Array, " m"]: ...

    def ranked(
        self, entries: Float[Array, "n k"], seen: Array, rank: Callable[[Array], Array]
    ) -> tuple[Float[Array, " m"], Int[Array, " m"]]:
        """Each task's `rank(count)`-th smallest of the entries seen, from 1, and that count."""
        task = jnp.where(seen.ravel(), self.locate(jnp.arange(entries.size))[1], self.count)
        ordered = entries.ravel()[jnp.lexsort((entries.ravel(), task))]
        counts = jnp.bincount(task, length=self.count + 1)[: self.count]
        return ordered[jnp.cumsum(counts) - counts + rank(counts) - 1], counts

    def median(self, entries: Float[Array, "n k"], seen: Array) -> Float[Array, " m"]:
        """The lower one. It is zero for a task that has none seen."""
        middle, counts = self.ranked(entries, seen, lambda counts: (counts + 1) // 2)
        return jnp.where(counts > 0, middle, 0)

    @abstractmethod
    def scatter(self, entries: Float[Array, "n k"]) -> Float[Array, "n m"]:
        """Each entry in its task's column."""

    @abstractmethod
    def gather(self, values: Float[Array, "n m"]) -> Float[Array, "n k"]:
        """The transpose of `scatter`."""

    @abstractmethod
    def expand(self, features: Float[Array, "n p"], V: Float[Array, "p m"]) -> Float[Array, "n k"]:
        """The entries of ΦV."""

    @abstractmethod
    def contract(self, features: Float[Array, "n p"], C: Array) -> Float[Array, "p m"]:
        """The transpose of `expand`."""

    @abstractmethod
    def locate(self, flat: Int[Array, " e"]) -> tuple[Int[Array, " e"], Int[Array, " e"]]:
        """The row and the task of each position in the flattened entries."""


class Shared(Layout):
    """Every row has an entry for every task."""

    @property
    def width(self) -> int:
        return self.count

    def per_row(self, values: Array) -> Array:
        return values[None]

    def total(self, entries: Array) -> Array:
        return entries.sum(0)

    def totals(self, *entries: Array) -> tuple[Array, ...]:
        if entries[0].size > _FEW_ENTRIES or len(entries[0]) > _FEW_ROWS:
            return super().totals(*entries)
        # On a CPU, XLA compiles three loops for each sum, but only one for several together.
        zeros = tuple(jnp.zeros((), terms.dtype) for terms in entries)
        return lax.reduce(entries, zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,))

    def largest(self, entries: Array) -> Array:
        return entries.max(0)

    def scatter(self, entries: Array) -> Array:
        return entries

    def gather(self, values: Array) -> Array:
        return values

    def expand(self, features: Array, V: Array) -> Array:
        return mm(features, V)

    def contract(self, features: Array, C: Array) -> Array:
        return mm(C.T, features).T  # XLA would copy a transposed Φ

    def locate(self, flat: Array) -> tuple[Array, Array]:
        return jnp.divmod(flat, self.count)


class PerTask(Layout):
    """Each row is one entry, of the task that `ids` names."""

    ids: Int[Array, " n"]

    @property
    def width(self) -> int:
        return 1

    @property
    def task(self) -> Array:
        return self.ids

    def marked(self, X: Array, values: Array) -> Array:
        known = (self.ids >= 0) & (self.ids < self.count)
        return jnp.where(known[:, None], super().marked(X, values), jnp.nan)

    def per_row(self, values: Array) -> Array:
        return lookup(values, self.ids)[:, None]

    def total(self, entries: Array) -> Array:
        return segment_sum(entries[:, 0], self.ids, self.count)

    def largest(self, entries: Array) -> Array:
        return jax.ops.segment_max(entries[:, 0], self.ids, self.count)

    def scatter(self, entries: Array) -> Array:
        remedy = "Use fewer tasks or rows. fit, sweep and predict(X, task=) need no such table."
        shape = len(entries), self.count
        require_room("The table of rows by tasks", shape, entries.dtype, 3, remedy)
        return entries * jax.nn.one_hot(self.ids, self.count, dtype=entries.dtype)

    def gather(self, values: Array) -> Array:
        return jnp.take_along_axis(values, self.ids[:, None], 1)

    def expand(self, features: Array, V: Array) -> Array:
        return jnp.sum(features * lookup(V.T, self.ids), 1, keepdims=True)

    def contract(self, features: Array, C: Array) -> Array:
        return segment_sum(features * C, self.ids, self.count).T

    def locate(self, flat: Array) -> tuple[Array, Array]:
        return flat, self.ids[flat]


def layout_of(task: Int[Array, " n"] | None, count: int) -> Layout:
    return Shared(count) if task is None else PerTask(count, task)
