"""Making a posterior's variances, and reading them with the right derivatives."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import devices
from .._base.autodiff import forbid_derivative, moving_leaves, tangent_of
from .._base.programs import is_eager, program
from .._base.tiles import map_blocks, tile_size
from .._solvers import limits, plans
from .._solvers.sizes import Sizes
from .._solvers.system import DualSystem
from .dual import JointVariances, KroneckerVariances
from .gridded import GridVariances
from .low_rank import InNoiseUnits, Projection, subspace
from .nearby import NearVariances, from_neighbors
from .primal import from_features
from .query import Query, Support, Variances
from .solved import Source, solved

# Beyond this τ at the first rank, no affordable rank is likely to be tight.
_HOPELESS = 4.0
# The excess of a variance, for 5% in a deviation.
_LOOSE = 0.1


class Bounded(NamedTuple):
    """Variances that are complete already, and the share by which they may be too large."""

    variances: Variances
    excess: Float[Array, ""]


def bound_for(source: Source, sizes: Sizes, whole_rows: bool) -> Projection | Bounded | None:
    """What bounds the variances: a subspace, or nearby entries unless `whole_rows` are needed.
    None if they are to be exact."""
    settings, eager = source.settings, is_eager(source)
    if sizes.structure.features or settings.options.method == "nystrom":
        return None
    ranks = plans.for_variances(sizes, settings.options, devices.current(source), eager)
    if not ranks[0]:
        return None
    scaled, key = _in_noise_units(source)
    if not eager or not ranks[-1] or whole_rows or settings.options.rank:
        return subspace(scaled, ranks, key)
    first, further = plans.ranks_beside_neighbors(sizes, ranks, devices.current(source))
    if (space := subspace(scaled, first, key, _HOPELESS)) and space.excess <= _LOOSE:
        return space
    near = Bounded(*from_neighbors(source, limits.NEARBY, _LOOSE))
    if space is None and further and near.excess > _LOOSE:
        space = subspace(scaled, further, key)
    return space if space is not None and space.excess < near.excess else near


def _form(system: DualSystem, source: Source) -> Any:
    sizes = Sizes.of(system.gram, system.weights, system.intercept)
    if plans.by_axes(sizes, source.settings.options, devices.current()):
        return GridVariances
    return KroneckerVariances if sizes.complete else JointVariances


@program
def _in_noise_units(source: Source) -> tuple[InNoiseUnits, Array]:
    system = lax.stop_gradient(source).system()
    return _form(system, source).scaled(system), source.settings.key


def variances_of(
    source: Source, space: Projection | Bounded | None
) -> tuple[Variances, Float[Array, ""]]:
    """The form that suits the problem, and the share by which they may be too large."""
    if isinstance(space, Bounded):
        return space
    system = lax.stop_gradient(source).system()
    if system.gram.structure.features:
        return from_features(system, source.settings.key)
    return _form(system, source).of(system, space)


def _held(variances: Variances, support: Support, query: Query) -> Array:
    def tile(part: Query) -> Array:
        c, spare = variances.between(support, part), variances.margin(support, part)
        if not part.whole:
            return jnp.maximum(c, 0) + spare
        c = c.reshape(spare.size, spare.size)
        own = jnp.maximum(jnp.diagonal(c), 0) + spare.ravel()
        c = jnp.where(jnp.eye(len(c), dtype=bool), own[None], (c + c.T) / 2)
        return c.reshape(2 * part.shape)

    if query.whole or query.grid is not None:
        return tile(query)
    width = query.layout.width if isinstance(variances, JointVariances | NearVariances) else 1
    return map_blocks(tile, query, max(tile_size() // width, 1))


@jax.custom_jvp
def covariance(source: Source | None, held: tuple[Variances, Support], query: Query) -> Array:
    """The covariance per unit amplitude. `held` was made from `source`, and has no derivative."""
    return _held(*held, query)


@partial(covariance.defjvp, symbolic_zeros=True)
def _covariance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    source, held, query = primals
    if moving_leaves(tangents[1]):
        raise TypeError(
            "A posterior's own arrays have no derivative. Call ovkjax.posterior inside the "
            "function, and differentiate in its arguments."
        )
    if moving_leaves(tangents[0]):
        slope = tangent_of(lambda pair: solved(*pair), (source, query), tangents[::2])
    else:
        held = guarded_by(
            held,
            source,
            "A variance's derivative in X has no derivative in the kernel, the data or λ. "
            "Differentiate in X last, or in all of them at once.",
        )
        slope = tangent_of(partial(_held, *held), query, tangents[2])
    return covariance(*primals), slope


def guarded_by(held: Any, source: Source | None, message: str) -> Any:
    """`held`, which raises if what it was made from is differentiated."""
    return lax.optimization_barrier((held, forbid_derivative(source, message)))[0]
