"""Variances from the entries nearest to each point, for a kernel too short for any low rank.

A posterior variance is the least error of any linear predictor, so the error of one that sees only
a few entries never understates it. Those are the nearest, and then the nearest in ever sparser
samples, which reach across wide gaps. A covariance is that of two such predictors' errors.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from .._base.devices import require_room
from .._base.linalg import epsilon, mm
from .._base.programs import program
from .._base.pytree import static
from .._base.tiles import map_blocks
from .._data.layouts import PerTask
from .._gram.operators import Gram
from .._solvers.nearest import Catalog, Wanted, height_for, residual_weights
from .query import Query, Support, Variances
from .solved import Source

# The four searches: whether each is in the entry's own task, and what share of the entries it sees.
_ALONE = (True, True, True, True), (1, 1 / 4, 1 / 16, 1 / 128)
_COUPLED = (True, True, False, False), (1, 1 / 16, 1, 1 / 16)
# The excess is measured at so many points, beside this many times the entries. Those leave some
# excess of their own, which the last factor allows for.
_POINTS, _MORE, _ALLOWANCE = 64, 4, 1.5
_ROUNDINGS = 16


class NearVariances(Variances):
    """Each search takes `count` entries. With intercepts, `unseen` is infinite for a task whose
    level no entry tells."""

    catalog: Catalog
    count: int = static()
    unseen: Float[Array, " m"] | None

    def between(self, support: Support, query: Query) -> Array:
        gram, entries = query.beside(support.kernel, support.X, support.task)
        own, shares = _ALONE if gram.structure.independent or gram.layout.count == 1 else _COUPLED
        wanted = Wanted(jnp.array(own), jnp.tile(jnp.array(shares, jnp.float32), (len(entries), 1)))
        places = self.catalog.nearest(lax.stop_gradient(gram), entries, wanted, self.count)
        members = jnp.hstack(
            [self.catalog.entries.ravel()[places], entries[:, None]], dtype=jnp.int32
        )
        places = jnp.pad(places, [(0, 0), (0, 1)], constant_values=-1)

        predictors = jax.vmap(partial(self._predictor, gram))
        height = height_for(gram, 4 * places.shape[1] ** 2, 4 * places.shape[1])
        weights, c = map_blocks(lambda block: predictors(*block), (members, places), height)
        if query.whole:
            c = self._covariance(gram, members, places, weights)
        c = c.reshape(query.shape * (2 if query.whole else 1))
        return c if self.unseen is None else c + query.levels(self.unseen)

    def _noise(self, places: Int[Array, "*k"]) -> Float[Array, "*k"]:
        return jnp.where(places < 0, 0, self.catalog.noise.ravel()[places])

    def _predictor(
        self, gram: Gram, members: Int[Array, " k"], places: Int[Array, " k"]
    ) -> tuple[Float[Array, " k"], Float[Array, ""]]:
        """The weights on the members that give the last one's error, and its variance. Under an
        intercept, only differences within a task tell anything."""
        C, present = gram.submatrix(members, members) + jnp.diag(self._noise(places)), places >= 0
        if self.unseen is None:
            weights = residual_weights(C, present)
        else:
            tasks, index = gram.layout.locate(members)[1], jnp.arange(len(members))
            first = jnp.argmax((tasks[:, None] == tasks[None]) & present.at[-1].set(True)[None], 1)
            rows = C - C[first]
            weights = residual_weights(rows - rows[:, first], present & (first != index))
            weights -= mm(weights, (first[:, None] == index[None]).astype(C.dtype))
        return weights, mm(weights, mm(C, weights))

    def _covariance(self, gram: Gram, members: Array, places: Array, weights: Array) -> Array:
        remedy = "Ask for fewer points at a time, or for their variances."
        require_room("The covariance", (members.shape[1], members.size), weights.dtype, 3, remedy)

        def row(own: tuple[Array, Array, Array]) -> Array:
            shared = own[1][:, None] == places.ravel()[None]
            C = gram.submatrix(own[0], members.ravel()) + jnp.where(
                shared, self._noise(own[1])[:, None], 0
            )
            return jnp.sum(mm(own[2], C).reshape(weights.shape) * weights, 1)

        return lax.map(jax.checkpoint(row), (members, places, weights))

    def unknown(self) -> Array | bool:
        return False if self.unseen is None else jnp.isinf(self.unseen)

    def rounding(self) -> float:
        return _ROUNDINGS * epsilon(self.catalog.noise)


def from_neighbors(
    source: Source, counts: tuple[int, ...], enough: float
) -> tuple[Variances, Array]:
    """With the first of `counts` whose excess is small `enough`, or else the last; and that."""
    variances, support, query = _prepared(source)
    found: dict[int, Any] = {}
    for count in counts:
        for size in {count, _MORE * count} - found.keys():
            found[size] = np.asarray(_at(variances._replace(count=size), support, query))
        known = np.isfinite(found[count]) & (found[_MORE * count] > 0)
        ratios = found[count][known] / found[_MORE * count][known]
        excess = _ALLOWANCE * (ratios.max(initial=1) - 1)
        if excess <= enough:
            break
    return variances._replace(count=count), jax.device_put(excess.astype(source.lam.dtype))


@program
def _prepared(source: Source) -> tuple[NearVariances, Support, Query]:
    """The points are training rows, and as many more that take each input from another row. Those
    fall in the gaps."""
    data, system = source.data, source.system()
    order, points, tasks = jax.random.split(source.settings.key, 3)
    unseen = None
    if system.intercept.fitted:
        unseen = jnp.where(system.layout.total(system.scale) == 0, jnp.inf, 0).astype(data.X.dtype)
    rows = jax.random.randint(points, (_POINTS, data.X.shape[1]), 0, len(data.X))
    rows = rows.at[: _POINTS // 2].set(rows[: _POINTS // 2, :1])
    task = jax.random.randint(tasks, (_POINTS,), 0, data.num_tasks, jnp.int32)
    query = Query(jnp.take_along_axis(data.X, rows, 0), PerTask(data.num_tasks, task))
    support = Support(source.kernel, data.X, data.task, None)
    return NearVariances(Catalog.of(system, order), 0, unseen), support, query


@program
def _at(variances: NearVariances, support: Support, query: Query) -> Array:
    return variances.between(support, query) + variances.margin(support, query)
