"""Exact inverses on entries for independent tasks, each with its own mix of the terms' kernels.

With a diagonal B in every term, task t is the system Mₜ = I + Dₜ(Σⱼ bⱼₜKⱼ)Dₜ of n rows, and the
matrix of all the entries is never formed. For linear terms on groups of columns this is banded
ridge regression. With fewer features than rows, Woodbury's identity leaves a system of the
features' order (Rasmussen and Williams, 2006, sections 2.1 and 5.4, and appendix A.3).

A shared intercept is one constraint uᵀz = 0 on the tasks' inverse H₀, which gives H₀ - RRᵀ with
R = H₀u/√(uᵀH₀u).
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.autodiff import deviation
from ..._base.linalg import divide, epsilon, log, mm, plus_identity
from ..._base.pytree import static, take
from ..._gram.operators import Gram
from ..._kernels.task_matrix import Basis
from ..intercept import Intercept
from ..system import DualSystem, Factor
from .each import Factors, Matrices, Turns, inverse_of
from .inverse import ExactInverse, covariance_change, noise_change, row_products
from .normal import strength
from .tasks import ByColumn, amplitudes


class Mixed(Factor):
    """Each λ factors for itself."""

    turns: Turns
    thin: bool = static(default=False)  # whether the factors have the features' order

    def inverse(self, system: DualSystem) -> "MixedInverse":
        apart = system._replace(intercept=Intercept()) if system.intercept.couples else system
        tasks = (_ByFeatures if self.thin else _ByRows).of(apart, self.turns)
        if not system.intercept.couples:
            return tasks
        u = system.root / jnp.linalg.norm(system.root)
        solved = tasks(u)
        precision = jnp.sum(u * solved)
        return tasks._replace(border=solved * lax.rsqrt(precision), precision=precision)


class MixedInverse(ExactInverse):
    """A subclass gives H₀. `system` has no shared intercept."""

    system: DualSystem
    factors: Factors
    border: Float[Array, "n k"] | None = None  # R
    precision: Float[Array, ""] | None = None

    def _solve(self, r: Array) -> Array:
        raise NotImplementedError

    def _diagonal(self) -> Float[Array, "n k"]:
        raise NotImplementedError

    def _first_order(self, system: DualSystem) -> Float[Array, ""]:
        raise NotImplementedError

    def _diagonal_near(self, system: DualSystem) -> Float[Array, "n k"]:
        """Of H₀ΔH₀."""
        raise NotImplementedError

    @property
    def _copies(self) -> int:
        """How many tasks share each factor."""
        return self.system.layout.count // self.factors.count

    def __call__(self, r: Array) -> Array:
        z = self._solve(r)
        return z if self.border is None else z - self.border * jnp.sum(self.border * r)

    def log_determinant(self) -> Array:
        each = self.factors.map(lambda U, _: lapack.log_determinant(U))
        total = self._copies * jnp.sum(each)
        return total if self.precision is None else total + jnp.log(self.precision)

    def diagonal(self) -> Array:
        return self._diagonal() if self.border is None else self._diagonal() - self.border**2

    def first_order(self, system: DualSystem) -> Array:
        if self.border is None:
            return self._first_order(system)
        x, logs = self.system.root * self.border, log(system.scale)
        return self._first_order(system) - jnp.sum(x * system.product(x) - self.border**2 * logs)

    def trace_with(self, gram: Gram) -> Array:
        return self.first_order(self.system._replace(gram=gram))

    def rows_near(self, system: DualSystem, z: Array) -> Array:
        own = self._diagonal_near(system) * z
        if (R := self.border) is None:
            return own
        moved = covariance_change(system, R)
        g = lax.custom_linear_solve(lambda x: x, moved, lambda _, r: self._solve(r), symmetric=True)
        return own - row_products(R[None], (g - R * jnp.sum(R * moved) / 2)[None], z)

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        gains = jnp.where(used, divide(1, self._diagonal()), 0)
        if (R := self.border) is None:
            return lambda z: gains * z
        rest = 1 - jnp.sum(gains * R**2, 1, keepdims=True)  # Sherman and Morrison's formula
        return lambda z: gains * (z + R * divide(jnp.sum(gains * R * z, 1, keepdims=True), rest))


class _ByRows(MixedInverse):
    @classmethod
    def of(cls, system: DualSystem, turns: Turns) -> MixedInverse:
        return cls(system, ByColumn.of(system, turns).factors)

    def _solve(self, r: Array) -> Array:
        return ByColumn(self.factors, Basis(None))(r)

    def _inverse(self, U: Array, d: Array) -> Float[Array, "n n"]:
        """A task's H, where it has weight."""
        if not self.system.intercept.per_task:
            return inverse_of(U)
        # Rounding ties the constant to the rest, and G's mean is large: it must be projected out.
        constant, whole = divide(d, jnp.linalg.norm(d)), inverse_of(U)
        along = mm(whole, constant)
        along -= constant * jnp.sum(constant * along) / 2
        return whole - jnp.outer(constant, along) - jnp.outer(along, constant)

    def _on_entries(self, diagonals: Float[Array, "#m n"]) -> Float[Array, "n m"]:
        return jnp.where(self.system.root > 0, diagonals.T, 0)

    def _diagonal(self) -> Array:
        each = self.factors.map(lambda U, own: jnp.diagonal(self._inverse(U, own[0])))
        return self._on_entries(each)

    def _first_order(self, system: DualSystem) -> Array:
        def slopes(U: Array, own: tuple[Array, Array]) -> Any:
            (d, b), H = own, self._inverse(U, own[0])
            P, kernels = d[:, None] * H * d[None], self.factors.matrices.kernels
            traces = jnp.stack([mm(P.ravel(), K.ravel()) for K in kernels])
            return (traces, jnp.diagonal(H)), [b[j] * P for j in range(len(b))]

        (traces, diagonals), pulls = self.factors.map_and_sum(slopes)
        total = jnp.sum(traces.T * amplitudes(system.gram))
        for pull, term in zip(pulls, system.gram.summands(), strict=True):
            total += self._copies * jnp.sum(pull * term.parts()[0].dense())
        return total - jnp.sum(self._on_entries(diagonals) * log(system.scale))

    def _diagonal_near(self, system: DualSystem) -> Array:
        held = self.factors.matrices.kernels
        changes = [deviation(term.parts()[0].dense()) for term in system.gram.summands()]

        def one(U: Array, own: tuple[Array, Array], db: Array, noise: Array) -> Array:
            (d, b), H = own, self._inverse(U, own[0])
            dK = reduce(jnp.add, (db[j] * K + b[j] * changes[j] for j, K in enumerate(held)))
            return jnp.sum(mm(H * d[None], dK) * H * d[None], 1) + mm(H**2, noise)

        moving = deviation(amplitudes(system.gram)).T, noise_change(system.scale).T
        return self._on_entries(self.factors.map(one, *take(moving, slice(self.factors.count))))


class _Features(Matrices):
    """N = I + √b·S·√b, with S = ΦᵀΩΦ. A task's own arrays are its Ω, and √b for each feature."""

    values: Float[Array, "n p"]
    common: Float[Array, "p p"] | None  # S over the sum of Ω, if all tasks have the same
    centered: bool = static()

    def deviations(self, scale: Float[Array, " n"]) -> Float[Array, "n p"]:
        if self.common is not None or not self.centered:
            return self.values
        return self.values - mm(divide(scale, scale.sum()), self.values)[None]

    def second(self, scale: Float[Array, " n"]) -> Float[Array, "p p"]:
        if self.common is not None:
            return scale.sum() * self.common
        F = self.deviations(scale)
        return mm(F.T * scale[None], F)

    def at(self, own: tuple[Array, Array]) -> Array:
        scale, root = own
        return plus_identity(strength(self.second(scale), root))


class _ByFeatures(MixedInverse):
    """H₀ = Π - LᵀΦ√b·N⁻¹·√bΦᵀL."""

    @classmethod
    def of(cls, system: DualSystem, turns: Turns) -> MixedInverse:
        F, layout = system.gram.stored_features(), system.layout
        centered = system.intercept.per_task
        share, scale = system.weights.rows / system.weights.rows.sum(), layout.scatter(system.scale)
        F = F - mm(share, F)[None] if centered else F
        alike = system.weights.entries is None and layout.width == layout.count
        matrices = _Features(F, mm(F.T * share[None], F) if alike else None, centered)
        # An amplitude of zero is raised to one that changes nothing, which keeps its derivative.
        least = epsilon(F) ** 2 * divide(1, mm(F.T**2, scale))
        b = system.gram.outputs().spread(amplitudes(system.gram))
        root = jnp.sqrt(jnp.where(b == 0, least, b))
        return cls(system, Factors.of(matrices, (scale.T, root.T), turns))

    def _solve(self, r: Array) -> Array:
        system, F = self.system, self.factors.matrices.values
        moment = system.layout.contract(F, system.lift(system.project(r)))
        V = self.factors.map(
            lambda U, own, v: own[1] * lapack.solve_factored(U, own[1] * v), moment.T
        )
        return r - system.lower(system.layout.expand(F, V.T))

    def _diagonal(self) -> Array:
        def leverage(U: Array, own: tuple[Array, Array]) -> Float[Array, " n"]:
            scale, root = own
            F = self.factors.matrices.deviations(scale) * root[None]
            spread = jnp.sum(lapack.solve_lower(U.T, F.T) ** 2, 0)
            return scale * (spread + divide(float(self.system.intercept.per_task), scale.sum()))

        fitted = self.system.layout.gather(self.factors.map(leverage).T)
        return jnp.where(self.system.root > 0, 1 - fitted, 0)

    def _first_order(self, system: DualSystem) -> Array:
        matrices, held, layout = self.factors.matrices, self.system, self.system.layout

        def slopes(U: Array, own: tuple[Array, Array]) -> Any:
            (scale, root), inverse = own, inverse_of(U)
            traces = divide(mm(inverse * matrices.second(scale), root), root)  # of S(I + bS)⁻¹
            A = strength(inverse, root)
            if matrices.common is not None:
                return traces, scale.sum() * A
            return traces, scale[:, None] * mm(matrices.deviations(scale), A)

        traces, pull = self.factors.map_and_sum(slopes)
        if matrices.common is not None:
            share = held.weights.rows / held.weights.rows.sum()
            pull = share[:, None] * mm(matrices.values, pull)
        b = system.gram.outputs().spread(amplitudes(system.gram))
        total = jnp.sum(traces.T * b) + 2 * jnp.sum(pull * system.gram.stored_features())
        # A shift needs only its task's trace of H. Only weights that move pay for the diagonal.
        count = layout.total((held.root > 0).astype(total.dtype))
        count -= jnp.minimum(count, float(held.intercept.per_task))
        unfitted = count - jnp.sum(traces * self.factors.own[1] ** 2, 1)
        logs = log(system.weights.dense(layout.width))
        return total + jnp.sum(unfitted * jnp.log(system.shift)) - jnp.sum(self._diagonal() * logs)

    def _diagonal_near(self, system: DualSystem) -> Array:
        layout, dF = system.layout, deviation(system.gram.stored_features())

        def one(U: Array, own: tuple[Array, Array], db: Array, noise: Array) -> Array:
            (scale, root), d = own, jnp.sqrt(own[0])[:, None]
            F = d * self.factors.matrices.deviations(scale) * root[None]
            Z = lapack.solve_lower(U.T, F.T).T
            solved = lapack.solve_upper(U.T, Z.T).T  # H₀F
            if self.system.intercept.per_task:
                Z = jnp.hstack([Z, divide(d, jnp.linalg.norm(d))])
            # Now H₀ = I - ZZᵀ.
            moved = d * dF * root[None]
            moved -= mm(Z, mm(Z.T, moved))
            of_kernel = mm(divide(solved, root[None]) ** 2, db) + 2 * jnp.sum(solved * moved, 1)
            spread = mm(Z, mm(Z.T * noise[None], Z)) - 2 * noise[:, None] * Z
            return of_kernel + noise + jnp.sum(spread * Z, 1)

        db = deviation(system.gram.outputs().spread(amplitudes(system.gram)))
        db = jnp.broadcast_to(db.T, self.factors.own[1].shape)
        noise = layout.scatter(noise_change(system.scale)).T
        return layout.gather(self.factors.map(one, db, noise).T)
