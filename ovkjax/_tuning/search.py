"""What `tune` minimises, as a function of free parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from .._base import checks, devices, lapack, loops
from .._base.linalg import epsilon, full_precision, mm
from .._base.pytree import static
from .._base.tiles import map_batched
from .._gram.semidefinite import sample_conditions
from .._kernels.operator import Kernel, KernelSum, Separable
from .._kernels.output import OutputKernel
from .._optimize.objective import Evaluation, Local, Objective
from .._ridge.criterion import Case, Criterion, ExactCriterion
from .._ridge.noise import can_whiten
from .._solvers.limits import TOLERANCES
from .._solvers.system import DualSystem
from .prior import Prior
from .transforms import (
    CORRELATION,
    Free,
    correlation_from,
    from_free,
    is_input,
    is_output,
    with_values,
)

# Rounding moves K's eigenvalues by about eps·√n of its diagonal. The shift stays this far above.
_FLOOR = 30
# Noise gives large coefficients that cancel. Rounding them leaves a residual of about eps over the
# shift, times the noise's share and the root of a row's neighbours. Iterating needs a wider margin.
_MARGIN, _DIRECT_MARGIN = 20, 5
# In large data n is only the rows that one is related to, of which a survey may miss so many.
_UNSEEN = 1024
# A decrease is not worth a step if it is below this many nats, or this much for each entry.
_NATS, _SHARE = 0.05, 1e-5


class Strain(NamedTuple):
    """A solve's residual over its tolerance, and the share of the targets that its fit leaves."""

    residual: Float[Array, ""]
    misfit: Float[Array, ""]


class Search(Objective):
    """The parameters are those of `unconstrain`, and "lam", the logarithm of λ above its floor.

    Of a matrix λ that is the diagonal, as is the case's, and `CORRELATION` is the rest.

    Attributes:
        case: its kernel and λ supply what is held. Its data may be a part of the whole.
        patience: what multiplies the decrease that counts as negligible.
        curved: whether evaluations bring a stand-in for the Hessian.
        rescaled: whether each task's targets are divided by a unit of its own.
        solves_directly: whether the last stage and the model do.
        survey: of all the data. `with_units` fills in this and the next two.
        pooled: the tasks whose λ follows the others', in proportion to `levels`.
        noise: an earlier descent's `Strain.misfit`, or None if no floor rests on it.
        periods: each free period's start, and its cycles over the data. Its parameter is by how
            many cycles it has moved, in which the evidence is about as curved as in the others.
        correlation: that of a matrix λ, as it was given.
    """

    criterion: Criterion
    case: Case
    patience: Any
    names: tuple[str, ...] = static()
    penalty: Callable[[OutputKernel], Any] | None = static(default=None)
    prior: Prior | None = None
    curved: bool = static(default=False)
    rescaled: bool = static(default=False)
    solves_directly: bool = static(default=False)
    survey: Any = None
    pooled: Bool[Array, " m"] | None = None
    levels: Any = None
    noise: Float[Array, ""] | None = None
    periods: dict[str, tuple[Array, Array]] | None = None
    correlation: Float[Array, "m m"] | None = None

    @property
    def holds_input(self) -> bool:
        """Whether only B and λ move, under a criterion that can then factor K once."""
        moves = any(name.startswith("input.") for name in self.names)
        kernel, data, _, settings = self.case
        exact = isinstance(self.criterion, ExactCriterion)
        whole = self.correlation is None or can_whiten(kernel, data, settings.intercept)
        return exact and isinstance(kernel, Separable) and whole and not moves

    @property
    def has_floor(self) -> bool:
        return "lam" in self.names and self.penalty is None

    def floor(self, kernel: Kernel) -> Array:
        """The least λ that the precision can tell from zero. Finitely many features need none."""
        X = self.case.data.X
        return self._resolved([term for term in kernel.terms if not 0 < term._width(X) < len(X)])

    def _resolved(self, terms: Sequence[Kernel]) -> Array:
        survey = self.survey
        size = jnp.zeros_like(survey.weights)
        for term in terms:
            roundings = _FLOOR * jnp.sqrt(survey.rows)
            if self.noise is not None:
                related = survey.rows * survey.relatedness(term) ** 2
                roundings = _FLOOR * jnp.sqrt(jnp.minimum(survey.rows, related + _UNSEEN))
                margin = _DIRECT_MARGIN if self.solves_directly else _MARGIN
                roundings += margin / self._tolerance * self.noise * jnp.sqrt(related)
            size += roundings * survey.diagonal(term)
        least = epsilon(size) * size * survey.weights / survey.n
        return least if self.case.lam.ndim else least.max()

    def encode(self, kernel: Kernel, lam: Array) -> Array:
        """The parameter "lam" for this λ, or for one just above the floor."""
        floor = 0 if self.penalty is not None else self.floor(kernel)
        return jnp.log(jnp.maximum(_diagonal(lam) - floor, floor))

    def decode(self, params: Free) -> tuple[Kernel, Array]:
        if self.prior is not None:
            params = self.prior.holding(params)
        kernel, lam = from_free(self.case.kernel, params), self.case.lam
        for name, (start, cycles) in (self.periods or {}).items():
            kernel = with_values(kernel, {name: start * jnp.exp(params[name] / cycles)})
        if "lam" not in params:
            return kernel, self._correlated(lam, params)
        logs = params["lam"]
        if self.pooled is not None:
            levels, leading = jnp.log(self.levels), ~self.pooled | self.pooled.all()
            logs = jnp.where(self.pooled, levels + jnp.mean(logs - levels, where=leading), logs)
        if self.penalty is None:
            lam, floor = self._correlated(jnp.exp(logs), params), self.floor(kernel)
            return kernel, lam + (floor if self.correlation is None else jnp.diag(floor))
        change = logs - jnp.log(lam)
        return kernel, self._correlated(lam * jnp.exp(change - change.mean()), params)

    def _correlated(self, lam: Array, params: Free) -> Array:
        if self.correlation is None:
            return lam
        correlation = self.correlation
        if CORRELATION in params:
            correlation = correlation_from(params[CORRELATION], len(lam))
        return jnp.outer(jnp.sqrt(lam), jnp.sqrt(lam)) * correlation

    def meaning(self, params: Free) -> dict[str, Any]:
        params = params if self.prior is None else self.prior.confined(params)
        return dict(zip(("kernel", "lam"), self.decode(params), strict=True))

    def at(self, kernel: Kernel, lam: Array) -> Case:
        """The case to judge. A part of the data has the same shift nλ as the whole."""
        stretch = self.survey.n / self.case.data.weights.sum()
        return self.case._replace(kernel=kernel, lam=lam * stretch)

    @property
    def _tolerance(self) -> float:
        return TOLERANCES[self.case.lam.dtype.itemsize][1]

    @property
    def _entries(self) -> Array:
        return jnp.sum(self.case.data._entry_weights > 0).astype(self.case.lam.dtype)

    def _total(self, params: Free, nudges: dict[int, Array]) -> tuple[Array, Any]:
        """`nudges` are zeros that are added to some terms' B, for the gradient in that."""
        kernel, lam = self.decode(params)
        # The library's own kernels are valid at any parameters, but a user's may not be.
        valid = checks.poison(lam, sample_conditions(kernel, self.case.data.X))
        found = self.criterion.examine(self.at(_nudged(kernel, nudges), valid))
        as_it_is = self.criterion.logarithmic or self.criterion.supplied
        value = found.value if as_it_is else jnp.log(found.value)
        if self.penalty is not None:
            with full_precision():
                for term in kernel._separable_terms.values():
                    value += jnp.asarray(self.penalty(term.output), value.dtype)
        if self.prior is not None:
            value += self.prior.cost(params, self._entries)
        return value, (found, kernel, lam)

    def gradient(self, params: Free) -> Free:
        return jax.grad(self._total, has_aux=True)(params, {})[0]

    def evaluate(self, params: Free, extra: Strain) -> Evaluation:
        nudges = jax.tree.map(jnp.zeros_like, self._outputs(params)) if self.curved else {}
        both = jax.value_and_grad(self._total, (0, 1), has_aux=True)
        (value, (found, kernel, lam)), (grad, in_outputs) = both(params, nudges)
        negligible = self.patience * jnp.maximum(_NATS / self._entries, _SHARE)
        local = Local(negligible, rounding=jnp.max(self._resolved(kernel.terms) / _diagonal(lam)))
        if found.worked is not None:
            local = local._replace(error=found.worked.error, variance=found.worked.variance)
        if self.curved:
            information, bend = self._curvature(params, grad, in_outputs, found.worked)
            local = local._replace(information=information, bend=bend)
        value = jnp.where(found.info.converged, value, jnp.nan)
        steepest = jnp.max(jnp.abs(ravel_pytree(grad)[0]))
        misfit = extra.misfit if found.worked is None else found.worked.misfit
        strain = Strain(found.info.residual.astype(lam.dtype) / self._tolerance, misfit)
        return Evaluation(value, grad, steepest, found.value, strain, local)

    def _curvature(
        self, params: Free, grad: Free, in_outputs: dict[int, Array], worked: Any
    ) -> tuple[Array, Array]:
        """The information, and what the parametrisation adds to the Hessian, in magnitude. That is
        all that there is near a singular B, or for an input that does not matter."""
        information = worked.information(partial(self._changes, params, worked.batch))
        # A logarithm adds its own gradient. B's parameters add what the Hessian below holds.
        of_logs = {
            name: jax.tree.map(jnp.zeros_like, slope) if is_output(name) else slope
            for name, slope in grad.items()
        }
        bend = jnp.diag(self._own_bend(params, of_logs))
        if not in_outputs:
            return information, bend
        point, unravel = ravel_pytree(params)

        def linear(point: Array) -> Array:
            terms = jax.tree.map(jnp.multiply, self._outputs(unravel(point)), in_outputs)
            return jnp.sum(ravel_pytree(terms)[0])

        values, vectors = lapack.eigh(jax.hessian(linear)(point))
        return information, bend + mm(vectors * jnp.abs(values)[None], vectors.T)

    def _own_bend(self, params: Free, of_logs: Free) -> Float[Array, " p"]:
        bend = jnp.abs(ravel_pytree(of_logs)[0])
        return bend if self.prior is None else bend + self.prior.curvature(params, self._entries)

    def _outputs(self, params: Free) -> dict[int, Array]:
        """B, or its diagonal, for each term in which it is free."""
        if self.prior is not None:
            params = self.prior.holding(params)
        kernel = from_free(self.case.kernel, {k: v for k, v in params.items() if is_output(k)})
        found = {}
        for i, term in kernel._separable_terms.items():
            prefix = "output." if len(kernel.terms) == 1 else f"{i}.output."
            if any(name.startswith(prefix) for name in params):
                found[i] = term.output._resolve(self.case.lam.dtype).values
        return found

    def _changes(self, params: Free, batch: int, f: Callable[[DualSystem], Array]) -> Array:
        """The derivative of f in each parameter. Those of B and λ never differentiate K."""
        device, rows = devices.current(), {}
        tiles = device.budget // (8 * device.tile**2 * self.case.lam.dtype.itemsize)

        def derivatives(part: Free) -> Array:
            point, unravel = ravel_pytree(part)

            def moved(point: Array) -> Array:
                return f(
                    self.criterion.moving_system(self.at(*self.decode(params | unravel(point))))
                )

            def along(direction: Array) -> Array:
                return jax.jvp(moved, (point,), (direction,))[1]

            directions = loops.vary(jnp.eye(len(point), dtype=point.dtype), like=point)
            return map_batched(along, directions, min(batch, max(tiles, 1)))

        cheap = {name: value for name, value in params.items() if not is_input(name)}
        dear = {name: value for name, value in params.items() if name not in cheap}
        for part in filter(None, (dear, cheap)):
            found = derivatives(part)
            for name in sorted(part):
                size = sum(leaf.size for leaf in jax.tree.leaves(part[name]))
                rows[name], found = found[:size], found[size:]
        return jnp.concatenate([rows[name] for name in sorted(rows)])


def _diagonal(lam: Array) -> Array:
    return jnp.diagonal(lam) if lam.ndim == 2 else lam


def _nudged(kernel: Kernel, nudges: dict[int, Array]) -> Kernel:
    terms = list(kernel.terms)
    for i, nudge in nudges.items():
        term = kernel._separable_terms[i]
        values = term.output._resolve(nudge.dtype).values + nudge
        terms[i] = term._replace(output=OutputKernel._holding(values))
    return terms[0] if len(terms) == 1 else KernelSum(tuple(terms))
