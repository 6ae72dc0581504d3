"""The evidence by neighbours (Vecchia, 1988, "Estimation and model identification for continuous
spatial processes").

The density of y is the product of each entry's, given the earlier ones in a random order. Here an
entry is given only the nearest of those. With z its standardised residual and s its deviation, the
objective is ½ log mean(z²) + mean(log s), and a sample of the terms estimates it at a cost that
does not grow with n. The early entries have far neighbours and tell of the long scales, so they
are sampled more often, and weigh less. It is no bound, and can lie below the exact objective.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base import lapack
from .._base.linalg import divide, magnitude, mm
from .._base.pytree import Node, static, take
from .._base.sharding import WHOLE
from .._base.tiles import map_blocks
from .._data.dataset import Dataset
from .._gram.build import build
from .._gram.noise import NoisyGram
from .._gram.operators import Gram, SeparableGram, SumGram
from .._gram.sampling import by_priority
from .._kernels.task_matrix import TaskMatrix
from .._ridge.criterion import Case, Criterion, Examined
from .._ridge.fit import fit_checked
from .._ridge.model import Model
from .._solvers import limits
from .._solvers.exact.inverse import noise_of
from .._solvers.nearest import Catalog, Wanted, height_for, residual_weights
from .._solvers.route import SolveInfo
from .._solvers.system import DualSystem
from .formula import negative_log_evidence, standardized

# The directions in which the information differentiates a block of terms at once.
_DIRECTIONS = 4
# It takes one of so many terms, since Newton's steps forgive a rough matrix.
_STRIDE = 3


class Terms(NamedTuple):
    """`members` holds each term's neighbours, or -1, and then its own entry. The `shares` of all
    the entries that the terms stand for sum to one."""

    members: Int[Array, "t k"]
    shares: Float[Array, " t"]


class NeighborEvidence(Criterion):
    """From so many terms. Each has `count` neighbours in its own task, or if the tasks are coupled
    two thirds as many there and in the others. Once `prepared`, it keeps its terms while the
    kernel moves."""

    terms: int = static(default=limits.TERMS)
    count: int = static(default=limits.CONDITIONING)
    held: Terms | None = None

    logarithmic = informed = True

    def system(self, case: Case) -> DualSystem:
        kernel, data, _, settings = case
        gram = NoisyGram.of(build(kernel, data.X, data._layout), data.weights, data._noise)
        return DualSystem.of(gram, data._weights, settings.intercept, case.shift)

    def prepared(self, case: Case) -> Self:
        system = lax.stop_gradient(self.system(case.plain))
        order, sample, partners = jax.random.split(case.settings.key, 3)
        system = system._replace(gram=_fully_coupled(system.gram))
        catalog = Catalog.of(system, order)
        chances = lax.rsqrt(catalog.turns.ravel()).astype(system.root.dtype)
        places, shares = by_priority(chances, self.terms, WHOLE, sample)
        shares = divide(shares, chances[places])
        entries, turns = catalog.entries.ravel()[places], catalog.turns.ravel()[places]
        members = self._around(system, catalog, entries, turns, partners)
        return self._replace(held=Terms(members, shares / shares.sum()))

    def _around(
        self, system: DualSystem, catalog: Catalog, entries: Array, turns: Array, key: Array
    ) -> Int[Array, "t k"]:
        """Each term favours another task at random, so that every pair's coupling shows."""
        gram, m = system.gram, system.layout.count
        if gram.structure.independent or m == 1:
            wanted = Wanted(jnp.array([True]), turns[:, None])
        else:
            steps = jax.random.randint(key, entries.shape, 1, m, jnp.int32)
            favored = (system.layout.locate(entries)[1].astype(jnp.int32) + steps) % m
            wanted = Wanted(jnp.array([True, False]), jnp.stack([turns, turns], 1), favored)
        count = self.count if wanted.favored is None else 2 * self.count // 3
        places = catalog.nearest(gram, entries, wanted, count)
        neighbors = jnp.where(places < 0, -1, catalog.entries.ravel()[places])
        return jnp.hstack([neighbors, entries[:, None]])

    def examine(self, case: Case) -> Examined:
        case = case.plain
        terms, system = self.held or self.prepared(case).held, self.system(case)
        assert terms is not None
        y, unit = standardized(lax.stop_gradient(system), case.data.Y)
        weights, deviations = _whiteners(system, terms.members)
        value, y = _evidence(system, terms, weights, deviations, y)
        info = SolveInfo(jnp.isfinite(value), jnp.zeros_like(value), jnp.int32(0))
        # An entry's coefficient is about its residual over its variance.
        coef, scale = (
            jnp.sum(weights * y, 1) / deviations**2,
            system.scale.ravel()[terms.members[:, -1]],
        )
        squares = divide(coef**2, scale), scale * y[:, -1] ** 2
        misfit = jnp.sqrt(jnp.sum(terms.shares * squares[0]) / jnp.sum(terms.shares * squares[1]))
        stride = _STRIDE if len(y) == self.terms else 1
        worked = _Conditionals(take(terms, slice(0, None, stride)), y[::stride], misfit)
        return Examined(jnp.log(unit) + value, info, lax.stop_gradient(worked))

    def of_noise(self, case: Case) -> tuple[Array, Array]:
        """On the same terms, so that their sampling cancels."""
        terms, system = self.held or self.prepared(case).held, self.system(case)
        assert terms is not None
        y, unit = standardized(system, case.data.Y)
        own = terms.members[:, -1:]
        deviations = lax.rsqrt(jnp.where(terms.shares > 0, system.scale.ravel()[own[:, 0]], 1))
        alone = Terms(own, terms.shares)
        value = _evidence(system, alone, jnp.ones(own.shape, y.dtype), deviations, y)[0]
        return jnp.log(unit) + value, 1 / jnp.sum(terms.shares**2)

    def model(self, case: Case, data: Dataset) -> Model:
        return fit_checked(case.kernel, data, case.lam, case.settings, local=True)

    def errors(self, case: Case, entries: Int[Array, " e"], y: Array) -> Float[Array, "h k"]:
        """In predicting these entries of y, whole rows that have no weight, from neighbours."""
        case, plain = case.uncorrelated()
        system, key, y = self.system(case), case.settings.key, plain.targets(y)
        last = jnp.ones(len(entries), jnp.float32)
        members = self._around(system, Catalog.of(system, key), entries, last, key)
        errors = jnp.sum(_whiteners(system, members)[0] * system.center(y).ravel()[members], 1)
        return plain.residuals(errors.reshape(-1, y.shape[1]))


def _fully_coupled(gram: Gram) -> Gram:
    """With each correlation between tasks at one, so that only the inputs say what is near."""

    def of_term(term: Gram) -> Gram:
        if not isinstance(term, SeparableGram):
            return term
        root = jnp.sqrt(term.output.diagonal())
        return term.with_output(TaskMatrix(jnp.outer(root, root)))

    if gram.structure.independent:
        return gram
    return SumGram(gram.layout, tuple(map(of_term, gram.noiseless.summands())))


def _whiteners(system: DualSystem, members: Int[Array, "t k"]) -> tuple[Array, Array]:
    """The weights on each term's members that give its residual, and the deviation of that."""
    noise = divide(1, system.scale.ravel()[members])

    def one(members: Array, noise: Array) -> tuple[Array, Array]:
        entries = jnp.maximum(members, 0)
        C = system.gram.submatrix(entries, entries) + jnp.diag(noise)
        weights = residual_weights(C, members >= 0)
        variance = mm(weights, mm(C, weights))
        return weights, jnp.sqrt(jnp.where(noise[-1] > 0, variance, 1))

    rows = _DIRECTIONS * members.shape[1]
    height = height_for(system.gram, rows * members.shape[1], rows)
    return map_blocks(lambda block: jax.vmap(one)(*block), (members, noise), height)


def _evidence(
    system: DualSystem, terms: Terms, weights: Array, deviations: Array, y: Array
) -> tuple[Array, Float[Array, "t k"]]:
    """The objective, and the members' targets without their intercept. The intercept's columns are
    whitened as y is, which gives the restricted likelihood."""
    entries, count = jnp.sum(system.root > 0).astype(y.dtype), noise_of(system)[0]
    copies, y = entries * terms.shares, y.ravel()[terms.members]
    whiten = weights * (jnp.sqrt(lax.stop_gradient(copies)) / deviations)[:, None]
    log_det = 2 * jnp.sum(copies * jnp.log(deviations))
    if system.intercept.fitted:
        m, tasks = system.layout.count, system.layout.locate(jnp.maximum(terms.members, 0))[1]
        constants = 1 if system.intercept.couples else m
        which = jnp.minimum(tasks, constants - 1)
        term = jnp.arange(len(y))[:, None]
        # With one constant the indices are known, and XLA would take seconds to check them.
        E = jnp.zeros((len(y), constants), y.dtype)
        E = E.at[term, which].add(whiten, mode="promise_in_bounds")
        unit = magnitude(E)
        normal = mm(E.T / unit, E / unit)
        known = (jnp.diagonal(normal) > 0).astype(y.dtype)
        L = lapack.cholesky(normal + jnp.diag(1 - known))
        levels = lapack.cho_solve(L, mm(jnp.sum(whiten * y, 1) / unit, E / unit))
        y -= lax.stop_gradient(levels)[which]
        log_det += lapack.log_determinant(L) + 2 * known.sum() * jnp.log(unit)
    return negative_log_evidence(jnp.sum(jnp.sum(whiten * y, 1) ** 2), log_det, count), y


class _Conditionals(Node):
    """What the information needs. It is Fisher's, of each entry given its neighbours' values."""

    terms: Terms
    y: Float[Array, "t k"]
    misfit: Float[Array, ""]

    error = variance = 0.0
    batch = _DIRECTIONS

    def information(self, changes: Callable[[Callable[[DualSystem], Array]], Array]) -> Array:
        shares = self.terms.shares / self.terms.shares.sum()

        def moments(system: DualSystem) -> Float[Array, "2 t"]:
            """Each term's residual and log deviation, in units in which they tell as much. The
            amplitude takes the mean of the second."""
            weights, deviations = _whiteners(system, self.terms.members)
            z, logs = (
                jnp.sum(weights * self.y, 1) / lax.stop_gradient(deviations),
                jnp.log(deviations),
            )
            spread = lax.stop_gradient(jnp.sqrt(jnp.sum(shares * z**2)))
            both = jnp.stack([z / spread, 2**0.5 * (logs - jnp.sum(shares * logs))])
            return both * jnp.sqrt(shares)[None]

        slopes = changes(moments)
        slopes = slopes.reshape(len(slopes), -1)
        return mm(slopes, slopes.T)
