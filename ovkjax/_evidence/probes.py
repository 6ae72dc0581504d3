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
from .._base.autodiff import forbid_derivative, tangent_of
from .._base.linalg import divide, einsum
from .._base.pytree import Node
from .._base.tiles import map_batched
from .._ridge.problem import Problem
from .._solvers import cg
from .._solvers.precondition.neighbors import Better, Neighbors
from .._solvers.precondition.woodbury import Woodbury
from .._solvers.route import SolveInfo, worst_of
from .._solvers.system import DualSystem
from .exact import noise_terms
from .information import centered


class Probed(Node):
    """`error` is the standard error of `value`. `solved` holds Hy and then each Hz, and `near`
    holds Hy and then each P⁻¹z."""

    value: Float[Array, ""]
    error: Float[Array, ""]
    info: SolveInfo
    unit: Float[Array, ""]  # that y was divided by
    count: Float[Array, ""]  # N
    solved: Float[Array, "p n k"]
    near: Float[Array, "p n k"]
    squares: Float[Array, " p"]  # yᵀHy, and then each zᵀP⁻¹z


def estimate(
    problem: Problem, inverse: Any, y: Array, shift: Array, probes: int, batch: int
) -> Probed:
    """The problem must be posed for conjugate gradients on entries. There is no derivative."""
    system = problem.on_entries(shift)
    y, unit = centered(system, y)
    drawn, known = _draw(system, inverse, probes, jax.random.fold_in(problem.key, 1))

    def solve(rhs: Array) -> Any:
        z, product, info, near, log = cg.solve_with_logarithm(system, inverse, problem.route, rhs)
        # The greatest 2rᵀz - zᵀMz, which is off by only the square of z's error.
        quadratic = jnp.sum(z * (2 * rhs - z - system.lower(product)))
        return system.lift(z), system.lift(near), info, log, quadratic, jnp.sum(rhs * near)

    columns = jnp.concatenate([system.lower(y)[None], drawn])
    solved, near, infos, logs, quadratics, squares = map_batched(solve, columns, batch)
    count, noise = noise_terms(problem, shift)
    log_det = known + logs[1:].mean() + noise
    value = jnp.log(unit) + (jnp.log(quadratics[0] / count) + log_det / count) / 2
    error = logs[1:].std() / probes**0.5 / (2 * count)
    near, squares = near.at[0].set(solved[0]), squares.at[0].set(quadratics[0])
    return Probed(value, error, worst_of(infos), unit, count, solved, near, squares)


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
        lost = 2 * jnp.sum(jnp.log(jnp.diagonal(L)))
    return jax.vmap(lambda *s: system.project(shaped(*s)))(*signs), lost


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_gradient(batch: int, system: DualSystem, y: Array, found: Probed) -> Float[Array, ""]:
    """`found.value`, with the estimate of its derivative in the system and y."""
    return found.value


def _jvp(batch: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    message = "The estimate of the evidence has no second derivatives. The exact evidence has."
    system, y, found = forbid_derivative(primals, message)
    live, count, probes = system.root > 0, found.count, len(found.squares) - 1
    shares = jnp.full(probes + 1, 1 / (probes * count)).at[0].set(-1 / found.squares[0])
    left = shares[:, None, None] * found.solved / 2
    # The mean of zᵀP⁻¹z is N. Taking out its excess keeps the evidence's indifference to scale.
    excess = (found.squares[1:].mean() - count) / (2 * count * jnp.sum(live).astype(count.dtype))

    def linearized(inputs: tuple[DualSystem, Array]) -> Array:
        system, y = inputs
        scale = jnp.where(live, system.scale, 0)
        of_kernel = jnp.sum(left * map_batched(system.product, found.near, batch))
        noise = divide(jnp.sum(left * found.near, 0), lax.stop_gradient(scale)) - excess
        of_y = jnp.sum(found.solved[0] * jnp.where(live, y, 0)) / (found.squares[0] * found.unit)
        return of_kernel + of_y - jnp.sum(noise * jnp.log(jnp.where(live, scale, 1)))

    return found.value, tangent_of(linearized, (system, y), tangents[:2])


with_gradient.defjvp(_jvp, symbolic_zeros=True)
