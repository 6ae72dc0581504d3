"""The entries whose covariance is asked for, and what every form of a posterior answers."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base.linalg import einsum, mm
from .._base.pytree import Node, static
from .._data.grid import Grid
from .._data.layouts import Layout, PerTask, Shared, layout_of
from .._gram.build import build
from .._gram.gridded import Reach
from .._gram.operators import Gram
from .._kernels.operator import Kernel


class Query(Node):
    """Points, each with all m outputs or with one.

    A result is the (k, w) variances, or the (k, m, k, m) covariance if `whole`. The methods hide
    which, so that each formula is written once.
    """

    X: Float[Array, "k d"]
    layout: Layout
    whole: bool = static(default=False)
    grid: Grid | None = None  # on which the points lie, if the variances take it

    @property
    def task(self) -> Int[Array, " k"] | None:
        return self.layout.task

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X), self.layout.width

    def spread(self, values: Float[Array, " m"]) -> Float[Array, "k w"]:
        return jnp.broadcast_to(self.layout.spread(values), self.shape)

    def prior(self, gram: Gram) -> Array:
        """The covariance under a Gram operator on these entries."""
        if not self.whole:
            return jnp.broadcast_to(gram.diagonal(), self.shape)
        entries = jnp.arange(len(self.X) * self.layout.width)
        return gram.submatrix(entries, entries).reshape(2 * self.shape)

    def inner(self, u: Float[Array, "k w r"]) -> Array:
        """The covariance of uᵀz, for standard normal z."""
        return einsum("atr,bsr->atbs", u, u) if self.whole else jnp.sum(u * u, 2)

    def pairs(self, u: Reach, T: Float[Array, "r j"]) -> Array:
        """uᵀ diag(t) u between points, for each column t of T on the last axis."""
        if not self.whole:
            return u.squared().times(T)
        rows = u.dense()
        return lax.map(lambda t: mm(rows * t[None], rows.T), T.T).transpose(1, 2, 0)

    def products(self, h: Float[Array, "k j"]) -> Array:
        """hh′ between points, for each column."""
        return h[:, None] * h[None] if self.whole else h * h

    def mixed(self, c: Array, Q: Float[Array, "m m"] | None, d: Float[Array, " m"]) -> Array:
        """The covariance of Qf/d, where the fⱼ are independent with covariances c[..., j]."""
        if self.whole:
            if Q is None:
                return (c[..., None] * jnp.diag(1 / d**2)[None, None]).swapaxes(1, 2)
            M = Q / d[:, None]
            return mm(M[None, None] * c[:, :, None], M.T).swapaxes(1, 2)
        values = self.layout.gather(c) if Q is None else self.layout.expand(c, Q.T**2)
        return values / self.spread(d) ** 2

    def levels(self, variances: Float[Array, " m"]) -> Array:
        """The covariance of an independent constant for each task."""
        if not self.whole:
            return self.spread(variances)
        tasks = self.spread(jnp.arange(len(variances)))
        same = tasks[:, :, None, None] == tasks[None, None]
        return jnp.where(same, self.spread(variances)[None, None], 0)

    def beside(
        self, kernel: Kernel, X: Float[Array, "n d"], task: Int[Array, " n"] | None
    ) -> tuple[Gram, Int[Array, " kw"]]:
        """The Gram operator on the training rows and then these, and the index of these entries."""
        (k, w), n, m = self.shape, len(X), self.layout.count
        tasks = self.spread(jnp.arange(m))
        if task is None:
            index = (n + jnp.arange(k))[:, None] * m + tasks
            return build(kernel, jnp.vstack([X, self.X]), layout_of(None, m)), index.ravel()
        layout = layout_of(jnp.concatenate([task, tasks.ravel().astype(task.dtype)]), m)
        rows = jnp.vstack([X, jnp.repeat(self.X, w, 0)])
        return build(kernel, rows, layout), n + jnp.arange(k * w)


class Support(Node):
    """The kernel and the rows that a model expands on."""

    kernel: Kernel
    X: Float[Array, "n d"]
    task: Int[Array, " n"] | None
    grid: Grid | None


class Positions(Node):
    """g outputs that were not fitted, and the weights of the known intercepts in theirs."""

    cross: tuple[Float[Array, "m g"], ...]  # each term's covariances with the m that were
    own: tuple[Float[Array, " g"], ...]
    weights: Float[Array, "m g"]


class Independent(NamedTuple):
    """The outputs are Qf/d, for independent fⱼ. `covariance(j)` is one's, between the points."""

    covariance: Callable[[Array], Float[Array, "k k"]]
    Q: Float[Array, "m m"] | None
    d: Float[Array, " m"]


class Variances(Node):
    """What turns the prior covariance into the posterior's."""

    def between(self, support: Support, query: Query) -> Array:
        raise NotImplementedError

    def at_positions(self, support: Support, X: Array, at: Positions) -> Float[Array, "k g"]:
        raise NotImplementedError

    def independent(self, support: Support, X: Array) -> Independent | None:
        """The posterior as independent functions, if it has that form."""
        m = support.kernel._num_tasks(X.shape[1])
        if not build(support.kernel, X, Shared(m)).structure.independent:
            return None

        def covariance(j: Array) -> Array:
            query = Query(X, PerTask(m, jnp.full(len(X), j)), whole=True)
            return self.between(support, query)[:, 0, :, 0]

        return Independent(covariance, None, jnp.ones(m, X.dtype))

    def takes(self, grid: Grid) -> bool:
        """Whether it gives the variances on this grid all at once."""
        return False

    def margin(self, support: Support, query: Query) -> Float[Array, "k w"]:
        """What is added to a variance so that rounding does not understate it."""
        return self.rounding() * prior_of(support.kernel, query._replace(whole=False))

    def bias(self, support: Support, query: Query) -> Array | float:
        """By about how much the form overstates these variances, beyond the margin for rounding."""
        return 0

    def unknown(self) -> Array | bool:
        """Which tasks have an intercept that no entry tells."""
        return False

    def resized(self, rows: int, width: int) -> "Variances":
        """For so many training rows, of which those that come or go have no weight."""
        return self

    def rounding(self) -> Array | float:
        """How much of the prior variance rounding may cost, where the form subtracts from it."""
        raise NotImplementedError


def prior_of(kernel: Kernel, query: Query) -> Array:
    return query.prior(build(kernel, query.X, query.layout))


def prior_at(kernel: Kernel, X: Array, at: Positions) -> Float[Array, "k g"]:
    terms = build(kernel, X, layout_of(None, len(at.weights))).summands()
    each = [term.parts()[0].diagonal() for term in terms]
    return mm(jnp.stack(each, 1), jnp.stack(at.own))
