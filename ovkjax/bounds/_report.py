"""Results that print as tables."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base import checks
from .._base.linalg import magnitude, sqrt
from .._base.pytree import Node

# A label, a value and a remark.
Row = tuple[str, Any, str]


class Report(Node):
    def _rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def __repr__(self) -> str:
        name = type(self).__name__
        leaves = jax.tree.leaves(list(vars(self).values()), is_leaf=lambda leaf: leaf is None)
        if checks.is_traced(leaves) or any(np.asarray(leaf).dtype == object for leaf in leaves):
            return f"{name}(...)"
        rows = [(label, _format(value), remark) for label, value, remark in self._rows()]
        left, middle = (max(len(row[i]) for row in rows) for i in (0, 1))
        lines = (f"  {a:<{left}}  {b:>{middle}}  {c}".rstrip() for a, b, c in rows)
        return "\n".join([name, *lines])


def _format(value: Any) -> str:
    value = np.asarray(value)
    if value.ndim:
        items = [_format(item) for item in value]
        return f"[{' '.join(items if len(items) <= 8 else [*items[:3], '...', *items[-3:]])}]"
    if value.dtype == bool:
        return "yes" if value else "no"
    return f"{value:.4g}" if value.dtype.kind == "f" else str(value)


class Estimate(Report):
    """A mean over random draws. It is not a bound.

    Attributes:
        value: the mean.
        standard_error: of that mean, over the draws and not over the data.
    """

    value: Float[Array, " *L"]
    standard_error: Float[Array, " *L"]

    @classmethod
    def _of(cls, draws: Float[Array, "*L draws"]) -> "Estimate":
        unit = magnitude(jnp.where(jnp.isfinite(draws), draws, 0))
        return cls(draws.mean(-1), unit * sqrt(jnp.var(draws / unit, -1, ddof=1) / draws.shape[-1]))

    def _rows(self) -> Iterator[Row]:
        yield "value", self.value, ""
        yield "standard_error", self.standard_error, ""
