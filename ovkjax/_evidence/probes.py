"""An unbiased estimate of the evidence and its gradient, from conjugate gradients alone.

Random probes z, whose covariance is the preconditioner P, are solved beside y (Gardner, Pleiss,
Bindel, Weinberger and Wilson, 2018, "GPyTorch"). Then log det M is log det P, which is known, plus
the mean of zᵀlog(P⁻¹M)P⁻¹z, so that P is a control variate and only what it misses is random
(Wenger, Pleiss, Hennig, Cunningham and Gardner, 2022, "Preconditioning for scalable Gaussian
process hyperparameter optimization"). For the covariance C, tr(H·dC) is the mean of (Hz)ᵀdC(P⁻¹z).
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import lapack
from .._base.autodiff import known_value
from .._base.linalg import divide, einsum, log
from .._base.pytree import Node, static
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._ridge.criterion import Case, Criterion, Examined
from .._ridge.fit import fit_checked
from .._ridge.model import Model
from .._ridge.problem import Problem
from .._solvers import cg, limits
from .._solvers.exact.inverse import noise_of
from .._solvers.precondition.neighbors import Better, Neighbors
from .._solvers.precondition.woodbury import Woodbury
from .._solvers.route import SolveInfo, worst_of
from .._solvers.system import DualSystem
from .formula import negative_log_evidence, standardized
from .information import Worked


class ProbedEvidence(Criterion):
    """With `rough`, solves are only as accurate as comparing kernels needs."""

    probes: int = static()
    rough: bool = static(default=False)
    amplitude: Array | None = None  # or else the best

    logarithmic = informed = True

    def examine(self, case: Case) -> Examined:
        case = case.plain
        system = self.system(case)
        kernel, data, shift = lax.stop_gradient((case.kernel, case.data, system.shift))
        settings = case.settings
        use = {"purpose": "entries", "solves": self.probes, "local": True, "probed": True}
        problem = settings.pose(settings.gram(kernel, data), data._weights, shift, **use)
        if self.rough and settings.options.tol is None:
            problem = problem.aiming_at(limits.RANKING)
        inverse = problem.inverse(shift)
        y, unit = standardized(problem.on_entries(shift), data.Y, self.amplitude)
        y, profiled = lax.stop_gradient(y), self.amplitude is None
        found = _estimate(problem, inverse, y, shift, self.probes, profiled)

        linearized = partial(_linearized, problem.solves_at_once())
        refusal = "The estimate of the evidence has no second derivatives. The exact evidence has."
        value = known_value(linearized, (system, case.data.Y / unit, found), found.value, refusal)
        variance = 1 / (found.count * self.probes)
        worked = Worked(problem, inverse, shift, y, found.solved[0], found.error, variance)
        return Examined(jnp.log(unit) + value, found.info, worked)

    def model(self, case: Case, data: Dataset) -> Model:
        return fit_checked(case.kernel, data, case.lam, case.settings, local=True)


class _Probed(Node):
    """`error` is the standard error of `value`. `solved` holds Hy and then each Hz, and `near`
    holds Hy and then each P⁻¹z."""

    value: Float[Array, ""]
    error: Float[Array, ""]
    info: SolveInfo
    count: Float[Array, ""]  # N
    solved: Float[Array, "p n k"]
    near: Float[Array, "p n k"]
    squares: Float[Array, " p"]  # N times the amplitude, and then each zᵀP⁻¹z


def _estimate(
    problem: Problem, inverse: Any, y: Array, shift: Array, probes: int, profiled: bool
) -> _Probed:
    """The problem must be posed for conjugate gradients on entries. There is no derivative."""
    system = problem.on_entries(shift)
    drawn, known = _draw(system, inverse, probes, jax.random.fold_in(problem.key, 1))

    def solve(rhs: Array) -> Any:
        (z, product, info, _), near, form = cg.solve_with_logarithm(
            system, inverse, problem.route, rhs
        )
        # The greatest 2rᵀz - zᵀMz, which is off by only the square of z's error.
        quadratic = jnp.sum(z * (2 * rhs - z - system.lower(product)))
        return system.lift(z), system.lift(near), info, form, quadratic, jnp.sum(rhs * near)

    columns = jnp.concatenate([system.lower(y)[None], drawn])
    results = map_batched(solve, columns, problem.solves_at_once())
    solved, near, infos, logs, quadratics, squares = results
    count, noise = noise_of(system)
    value = negative_log_evidence(quadratics[0], known + logs[1:].mean() + noise, count, profiled)
    error = logs[1:].std() / probes**0.5 / (2 * count)
    near = near.at[0].set(solved[0])
    squares = squares.at[0].set(quadratics[0] if profiled else count)
    return _Probed(value, error, worst_of(infos), count, solved, near, squares)


def _draw(system: DualSystem, P: Any, probes: int, key: Array) -> tuple[Array, Array]:
    """Probes in the subspace of solutions, and the log-determinant of their covariance there."""
    if isinstance(P, Better):
        of_near, of_low = (partial(f, system, probes, key) for f in (_of_neighbors, _of_low_rank))
        return lax.cond(P.local, lambda: of_near(P.near), lambda: of_low(P.low))
    return _of_low_rank(system, probes, key, P)


def _of_low_rank(system: DualSystem, probes: int, key: Array, P: Woodbury) -> tuple[Array, Array]:
    """It has a constant for each task built in, and knows nothing of a shared one."""
    counts = system.layout.total((system.root > 0).astype(system.root.dtype))
    log_det = P.log_determinant(jnp.maximum(counts - system.intercept.per_task, 0))
    drawn, lost = _conditioned(system, probes, key, P.root, P.root_shapes, system.intercept.couples)
    return drawn, log_det - lost


def _of_neighbors(system: DualSystem, probes: int, key: Array, P: Neighbors) -> tuple[Array, Array]:
    shapes = (system.root.shape,)
    drawn, lost = _conditioned(system, probes, key, P.root, shapes, system.intercept.fitted)
    return drawn, P.log_determinant() - lost


def _conditioned(
    system: DualSystem, probes: int, key: Array, root: Any, shapes: Any, constrained: bool
) -> tuple[Array, Array]:
    """Draws of `root`, given Eᵀz = 0 for the intercept's directions E if `constrained`, and the
    log-determinant of Eᵀz's covariance. Random signs leave no variance where M is diagonal."""
    shape, dtype, layout = system.root.shape, system.root.dtype, system.layout

    def shaped(*parts: Array) -> Array:
        return root(*parts).reshape(shape)

    signs = [
        jax.random.rademacher(k, (probes, *s), jnp.int8).astype(dtype)
        for k, s in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]
    lost = jnp.zeros((), dtype)
    if constrained:
        served = system.intercept.columns(jnp.arange(layout.count), layout.count).astype(dtype)
        E = jax.vmap(lambda tasks: system.root * layout.spread(tasks))(served.T)
        E = divide(E, jnp.sqrt(jnp.sum(E**2, (1, 2), keepdims=True)))
        along = jax.vmap(jax.vjp(shaped, *(s[0] for s in signs))[1])(E)
        inner = partial(einsum, "gab,hab->gh")
        covariance = reduce(jnp.add, map(inner, along, along))
        absent = (jnp.diagonal(covariance) == 0).astype(dtype)
        L = lapack.cholesky(covariance + jnp.diag(absent))
        shares = lapack.cho_solve(L, reduce(jnp.add, map(inner, along, signs)))
        signs = [s - einsum("gp,gab->pab", shares, a) for s, a in zip(signs, along, strict=True)]
        lost = lapack.log_determinant(L)
    return jax.vmap(lambda *s: system.project(shaped(*s)))(*signs), lost


def _linearized(batch: int, inputs: tuple[DualSystem, Array, _Probed]) -> Array:
    """A function of the system and y whose derivative estimates the evidence's."""
    system, y, found = inputs[0], inputs[1], lax.stop_gradient(inputs[2])
    live, count, probes = system.root > 0, found.count, len(found.squares) - 1
    shares = jnp.full(probes + 1, 1 / (probes * count)).at[0].set(-1 / found.squares[0])
    left = shares[:, None, None] * found.solved / 2
    # The mean of zᵀP⁻¹z is N. Taking out its excess keeps the evidence's indifference to scale.
    excess = (found.squares[1:].mean() - count) / (2 * count * jnp.sum(live).astype(count.dtype))
    scale = jnp.where(live, system.scale, 0)
    noise = divide(jnp.sum(left * found.near, 0), lax.stop_gradient(scale)) - excess

    of_kernel = jnp.sum(left * map_batched(system.product, found.near, batch))
    of_y = jnp.sum(found.solved[0] * jnp.where(live, y, 0)) / found.squares[0]
    return of_kernel + of_y - jnp.sum(noise * log(scale))
