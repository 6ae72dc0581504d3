"""Nyström's upper bound on the evidence objective (Titsias, 2009, "Variational learning of inducing
variables in sparse Gaussian processes").

With Q ⪯ G the kernel that the centers span, and S the noise, it is the objective at Q plus
tr(S⁻¹(G - Q))/2N. That is a bound because yᵀHy only grows as G falls to Q, while the
log-determinant, being concave, falls by at most tr(H(G - Q)), and H ⪯ S⁻¹. An intercept restricts
every matrix to the same subspace, where all three still hold.

The value takes one pass of np² work and three of np. The gradient takes one more of each.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base.autodiff import known_value
from .._base.linalg import divide, epsilon
from .._base.programs import program
from .._base.pytree import Node, take
from .._data.dataset import Dataset
from .._kernels.task_matrix import Blocks
from .._ridge.criterion import Case, Criterion, Examined
from .._ridge.model import Model
from .._ridge.problem import Problem, Solution
from .._solvers.exact.inverse import noise_of
from .._solvers.exact.normal import Apart, Coupled, factored
from .._solvers.route import SolveInfo
from .._solvers.system import DualSystem, Factor
from .formula import negative_log_evidence, standardized
from .whitened import Whitened


class Bound(Criterion):
    """For settings that hold a `Nystrom` solver. Its solves are direct, and ignore `tol`."""

    amplitude: Array | None = None  # or else the best

    logarithmic = True

    def examine(self, case: Case) -> Examined:
        return Examined(*_solve(case.plain, self.amplitude)[:2])

    def model(self, case: Case, data: Dataset) -> Model:
        """The fit that a bound rests on. Centers that lie too close are lifted apart in both."""
        return _model(case)


def _solve(
    case: Case, amplitude: Array | None = None
) -> tuple[Array, SolveInfo, Callable[[], Solution]]:
    (kernel, data, _, settings), shift = case, case.shift
    gram = settings.gram(kernel, data)
    # N jumps as a weight leaves zero, so there is no derivative there: the row stays absent.
    weights = data._weights
    weights = weights._replace(rows=jnp.where(weights.rows > 0, weights.rows, 0))
    route = settings.route(gram, weights)
    problem = Problem(gram, weights, settings.intercept, route, settings.key, Factor())
    sparse = _Sparse.of(problem, shift)
    count, noise = noise_of(sparse.entries)
    y, unit = standardized(sparse.entries, data.Y, amplitude)
    quadratic, complexity, residual, normal, z = _terms(sparse, y)
    profiled = amplitude is None
    value = jnp.log(unit) + negative_log_evidence(quadratic, complexity + noise, count, profiled)

    # The value is off by about the residual's square.
    converged = (residual <= epsilon(y) ** 0.25) & jnp.isfinite(complexity)
    info = SolveInfo(converged, residual, jnp.int32(0), route.code)

    def solution() -> Solution:
        V, Z = unit * normal.lift(z) / sparse.d[None], unit * normal.dual(z) * sparse.d[None]
        values = sparse.features.map.expand(V)
        left = jnp.where(sparse.entries.scale > 0, data.Y - values, 0)
        found = Solution(sparse.entries.weigh(left), sparse.entries.mean(left), values, V, info)
        return found.through(gram.features(), Z)

    return value, info, solution


@program
def _model(case: Case) -> Model:
    case, plain = case.uncorrelated()
    return plain.restored(Model._of(case.kernel, case.data, case.lam, _solve(case)[2]()))


class _Fit(Node):
    """The minimiser of Σ s(y - ΦV)² + ‖z‖², with V = Rz/d. The minimum is yᵀHy."""

    z: Float[Array, "p m"]
    residuals: Float[Array, "n k"]
    gain: Float[Array, ""]  # what refining took off, and so a measure of the rounding


class _Sparse(Node):
    """The problem at Q. Each task's d² is its total weight over its shift."""

    entries: DualSystem
    features: Whitened
    outputs: Blocks  # dBd, for each term
    d: Float[Array, " m"]

    @classmethod
    def of(cls, problem: Problem, shift: Array) -> "_Sparse":
        entries, weights = problem.on_entries(shift), problem.weights
        mass = problem.gram.layout.total(entries.scale)
        d = jnp.sqrt(jnp.where(mass == 0, epsilon(mass) ** 2 * jnp.max(mass), mass))
        features = Whitened.of(problem.gram.features(), weights, problem.intercept.per_task)
        return cls(entries, features, problem.gram.outputs().scaled(d), d)

    def inner(self, a: _Fit, b: _Fit) -> Float[Array, ""]:
        """xᵀHy, from the fits to x and y. Unlike yᵀS⁻¹y less what is fitted, it cannot cancel."""
        return jnp.sum(self.entries.scale * a.residuals * b.residuals) + jnp.sum(a.z * b.z)

    def fit(
        self, normal: Apart | Coupled, mean: Array, y: Float[Array, "n k"], moment: Array
    ) -> _Fit:
        """Solve from the moment ΦᵀS⁻¹y, and refine once on the stored residuals, which keeps the
        digits that the gradient needs when the noise is small. No shared constant is fitted."""
        scale, d = self.entries.scale, self.d[None]

        def less(y: Array, z: Array) -> Array:
            residuals = y - self.features.map.expand(normal.lift(z) / d)
            return self.entries.center(residuals) if self.features.centered else residuals

        z = normal.solve(normal.lower(moment / d))
        residuals = less(y, z)
        totals = self.entries.layout.total(scale * residuals)
        pull = self.features.map.contract(scale * residuals) - mean * totals[None]
        slope = normal.lower(pull / d) - z
        # Where the prior outweighs the data, the slope is only the pass's rounding over λ.
        step = normal.solve(slope)
        step -= normal.solve(step)
        return _Fit(z + step, less(residuals, step), jnp.abs(jnp.sum(slope * step)))

    def amplitudes(self) -> Float[Array, "g terms"]:
        """The diagonal of each dBd, summed over the tasks that share their moments."""
        diagonals = jnp.stack([B.diagonal() for B in self.outputs.parts], 1)
        return diagonals.sum(0, keepdims=True) if self.features.pooled else diagonals


def _terms(sparse: _Sparse, y: Array) -> tuple[Array, Array, Array, Apart | Coupled, Array]:
    """yᵀHy; what Q and the trace add to the noise's log-determinant; a relative residual; and
    the normal equations with their solution."""
    held = lax.stop_gradient(sparse)
    shared = held.entries.intercept.couples
    targets = [lax.stop_gradient(y)] + [jnp.ones_like(y)] * shared
    summary, moments = held.features.summary([held.entries.scale * t for t in targets])
    normal = factored(summary.second, held.outputs, held.entries.alike)
    fits = jax.vmap(partial(held.fit, normal, summary.mean.T))(
        jnp.stack(targets), jnp.stack(moments)
    )
    residual = jnp.sqrt(divide(fits.gain, jax.vmap(held.inner)(fits, fits)).max())
    fit, constant = take(fits, 0), None
    complexity = normal.log_determinant() + jnp.sum(held.amplitudes() * summary.unexplained)
    if shared:  # y loses its projection on the constant, and the determinant gains 1ᵀH1
        constant = take(fits, 1)
        precision = held.inner(constant, constant)
        level = held.inner(fit, constant) / precision
        fit = fit._replace(
            z=fit.z - level * constant.z, residuals=fit.residuals - level * constant.residuals
        )
        complexity += jnp.log(precision / jnp.sum(held.entries.scale))
    values, posterior = (held.inner(fit, fit), complexity), (summary, normal, fit, constant)
    refusal = "Nystrom's bound has no second derivatives."
    quadratic, complexity = known_value(_linearized, (sparse, y, posterior), values, refusal)
    return quadratic, complexity, residual, normal, fit.z


def _linearized(inputs: tuple[_Sparse, Array, Any]) -> tuple[Array, Array]:
    """A function with the first derivatives of `_terms`. Each of those is a minimum over the
    posterior of V, which may therefore be held."""
    sparse, y = inputs[:2]
    summary, normal, fit, constant = lax.stop_gradient(inputs[2])
    scale, held = sparse.entries.scale, lax.stop_gradient(sparse)

    fits = [fit] if constant is None else [fit, constant]
    pairs = [(held.entries.scale * f.residuals, normal.lift(f.z) / held.d[None]) for f in fits]
    of_moments, of_outputs = normal.slopes()
    complexity, fitted = sparse.features.linearized(summary, of_moments, held.amplitudes(), pairs)

    def minimum(fit: _Fit, fitted: Array) -> Array:
        # The penalty is VᵀB⁻¹V, and here B is dBd with the change in d taken out again.
        Z = normal.dual(fit.z) * (held.d / sparse.d)[None]
        penalty = jnp.sum(Z * sparse.outputs.apply(Z))
        return jnp.sum(scale * fit.residuals**2) - 2 * fitted - penalty

    complexity += jnp.sum(sparse.amplitudes() * summary.unexplained)
    for slope, B in zip(of_outputs, sparse.outputs.parts, strict=True):
        complexity += jnp.sum(slope * B.values)
    if constant is not None:
        precision = minimum(constant, fitted[1])
        complexity += precision / held.inner(constant, constant) - jnp.log(scale.sum())
    return minimum(fit, fitted[0]) + 2 * jnp.sum(pairs[0][0] * y), complexity
