"""Whether Nyström's centers lose much, on rows that are held out of a second fit.

The bound cannot tell, since it may have chosen parameters that take a fast signal for noise. So the
centers are set beside predictions from neighbours, at the parameters that those found.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.linalg import divide
from .._base.programs import program
from .._base.sharding import WHOLE
from .._data.dataset import Dataset
from .._evidence.bound import Bound
from .._evidence.neighbors import NeighborEvidence
from .._gram.sampling import sample_rows
from .._ridge.criterion import Case
from .._ridge.model import Model
from .._solvers.intercept import TaskIntercept
from . import units

# The most entries to hold out, and the most as a share of the rows.
_HELD, _SHARE = 4096, 0.1
# The centers lose much if they add this share to the error, and this share of the targets'
# variance, beyond so many standard errors.
_MORE, _OF_VARIANCE, _CHANCE = 0.1, 1e-3, 2


class Comparison(NamedTuple):
    """Mean squared errors, as shares of each task's variance."""

    centers: Float[Array, ""]
    neighbors: Float[Array, ""]
    lost: Bool[Array, ""]


def tried(case: Case, near: Case) -> Comparison:
    """`near` has the same data, with the parameters that neighbours found."""
    training, rows = _split(case.data, case.settings.key)
    model = Bound().model(case._replace(data=training), training)
    return _compare(model, near._replace(data=training), case.data, rows)


@program
def _split(data: Dataset, key: Array) -> tuple[Dataset, Int[Array, " h"]]:
    n, width = data.Y.shape
    count = max(min(_HELD // width, int(_SHARE * n)), 1)
    rows = sample_rows(data._entry_weights.sum(1), count, WHOLE, jax.random.fold_in(key, 2))
    return data._replace(weights=data.weights.at[rows].set(0), _grid=None), rows


@program
def _compare(model: Model, near: Case, data: Dataset, rows: Int[Array, " h"]) -> Comparison:
    held, width = data._rows(rows, jnp.ones(len(rows), data.X.dtype)), data.Y.shape[1]
    entries = (rows[:, None] * width + jnp.arange(width, dtype=rows.dtype)[None]).ravel()
    of_neighbors = NeighborEvidence().errors(near, entries, data.Y)
    of_centers = held.Y - model._at(held._replace(_grid=None))

    spreads = held._layout.spread(units.spreads(data, units.deviations(data, TaskIntercept())))
    shares = divide(held._entry_weights, held._entry_weights.sum())
    centers, neighbors = (divide(errors, spreads) ** 2 for errors in (of_centers, of_neighbors))
    errors = jnp.sum(shares * centers), jnp.sum(shares * neighbors)
    excess = errors[0] - errors[1]
    chance = _CHANCE * jnp.linalg.norm(shares * (centers - neighbors - excess))
    return Comparison(*errors, excess - chance > jnp.maximum(_MORE * errors[1], _OF_VARIANCE))


def warn(trial: Comparison, count: int) -> None:
    checks.warn(
        f"Tuning did not converge to a good model: Nystrom's {count:,} centers miss part of the "
        f"signal. On held-out rows their squared error is {trial.centers:.2g} of Y's variance, and "
        f"that of predictions from neighbours is {trial.neighbors:.2g}. Use more centers, or fit "
        "exactly: with solver=ovk.CG(), and with ovk.cartesian if the rows lie on a grid.",
        checks.ConvergenceWarning,
    )
