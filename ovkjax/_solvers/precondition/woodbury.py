"""Preconditioners from a low-rank factor, which is found once and serves every λ."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import lapack
from ..._base.devices import require_room
from ..._base.linalg import divide, einsum, epsilon, mm
from ..._base.pytree import Node, static
from ..._kernels.task_matrix import Basis, TaskMatrix
from ..cg import Inverse
from ..exact.inverse import Factor
from ..system import DualSystem, EntryRoot

_BLOCK = 32
# With this many coupled tasks or fewer, one factor of the joint Gram beats a factor a task.
_FEW_TASKS = 4
_LOWER_RANK = "Lower CG's rank."


def pivoted_cholesky(
    diagonal: Float[Array, " n"],
    columns: Callable[[Array], Float[Array, "n b"]],
    weights: Float[Array, " n"],
    rank: int,
    key: Array,
) -> tuple[Float[Array, "r n"], Float[Array, ""]]:
    """F with FᵀF ≈ √w K √w, and the mean of the diagonal that it leaves.

    Pivots are drawn a block at a time, in proportion to the diagonal that is left.
    """
    n, root = len(diagonal), jnp.sqrt(weights)
    diagonal = diagonal * weights
    block = min(_BLOCK if rank < 512 else 2 * _BLOCK, rank, n)
    steps = -(-min(rank, n) // block)
    require_room("The preconditioner", (steps * block, n), diagonal.dtype, 3, _LOWER_RANK)
    noise = 100 * epsilon(diagonal)
    draws = jax.random.exponential(key, (n,), jnp.float32) + 1e-9

    def extend(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        F, left = state
        _, pivots = lax.top_k(left.astype(jnp.float32) / jnp.roll(draws, i), block)
        new = root[pivots, None] * columns(pivots).T * root[None] - mm(F[:, pivots].T, F)
        unit = divide(1, jnp.sqrt(diagonal[pivots]))
        values, vectors = lapack.eigh(unit[:, None] * new[:, pivots] * unit[None])
        gain = jnp.where(values > noise, lax.rsqrt(jnp.maximum(values, noise)), 0)
        new = mm(gain[:, None] * vectors.T * unit[None], new)
        left = jnp.maximum(left - jnp.sum(new**2, 0), 0)
        return lax.dynamic_update_slice_in_dim(F, new, i * block, 0), left

    start = jnp.zeros((steps * block, n), diagonal.dtype), diagonal
    F, left = lax.fori_loop(0, steps, extend, start)
    return F, divide(left.sum(), jnp.sum(weights > 0).astype(left.dtype))


class Eigen(Node):
    """Eigendecompositions of small matrices: one for all columns, or one for each."""

    values: Float[Array, "#m r"]
    vectors: Float[Array, "#m r r"]

    def filter(self, gains: Float[Array, "m r"], t: Float[Array, "r m"]) -> Float[Array, "r m"]:
        """Scale each column's components along its eigenvectors."""
        if len(self.vectors) == 1:
            return mm(self.vectors[0], gains.T * mm(self.vectors[0].T, t))
        return einsum("mab,mb->am", self.vectors, gains * einsum("mab,am->mb", self.vectors, t))


class Woodbury(Inverse):
    """For each column j, the inverse of (1 + bⱼ·rest)I + bⱼFⱼᵀFⱼ, where Fⱼ is F times `mask`."""

    factor: "LowRank"
    b: Float[Array, " m"]
    basis: Basis

    @property
    def floor(self) -> Float[Array, " m"]:
        return 1 + self.b * self.factor.rest

    @property
    def gains(self) -> Float[Array, "m r"]:
        return 1 / (self.floor[:, None] + self.b[:, None] * self.factor.eigen.values)

    def _pull(self, t: Float[Array, "r m"]) -> Float[Array, "r m"]:
        return t * self.b[None]

    def __call__(self, r: Array) -> Array:
        F, mask = self.factor.F, self.factor.mask
        R = self.basis.into(r.reshape(F.shape[1], -1))
        t = self._pull(mm(F, R if mask is None else mask * R))
        fitted = mm(self.factor.eigen.filter(self.gains, t).T, F).T
        R -= fitted if mask is None else mask * fitted
        return self.basis.back(R / self.floor[None]).reshape(r.shape)


class CoupledWoodbury(Woodbury):
    """The same for masked tasks, with B taken as diag(b) + WWᵀ, so that its leading directions
    still couple them. Those add a system of their own, on F's rank times W's."""

    W: Float[Array, "m k"]
    cholesky: Float[Array, "e e"] | None = None

    @classmethod
    def of(cls, factor: "LowRank", B: TaskMatrix, scale: Array, k: int) -> "CoupledWoodbury":
        values, basis = B.eigh(jnp.sqrt(scale))
        assert basis.vectors is not None
        W = basis.vectors[:, -k:] * jnp.sqrt(jnp.maximum(values[-k:] - values[:-k].mean(), 0))[None]
        own = cls(factor, jnp.maximum(B.diagonal() * scale - jnp.sum(W**2, 1), 0), Basis(None), W)
        V = factor.eigen.vectors
        inner = einsum("mac,mbc->mab", V * (factor.eigen.values * own.gains)[:, None], V)
        size = k * V.shape[1]
        joint = einsum("mij,mab->iajb", W[:, :, None] * W[:, None], inner).reshape(size, size)
        return own._replace(cholesky=lapack.cholesky(joint + jnp.eye(size, dtype=W.dtype)))

    @property
    def floor(self) -> Array:
        return 1 + (self.b + jnp.sum(self.W**2, 1)) * self.factor.rest

    def _pull(self, t: Array) -> Array:
        assert self.cholesky is not None
        shared = mm(self.factor.eigen.filter(self.gains, t), self.W).T
        shared = lapack.cho_solve(self.cholesky, shared.ravel()).reshape(shared.shape)
        return t * self.b[None] + mm(self.W, shared).T * self.floor[None]


class LowRank(Factor):
    F: Float[Array, "r n"]
    eigen: Eigen
    rest: Float[Array, " #m"]
    mask: Float[Array, "n m"] | None = None
    directions: int = static(default=0)  # of B, that couple masked tasks

    def footprint(self, system: DualSystem) -> int:
        return (
            self.eigen.vectors.size + 3 * (self.directions * len(self.F)) ** 2
            if self.directions
            else 0
        )

    def inverse(self, system: DualSystem, root: EntryRoot) -> Woodbury:
        assert system.gram.kronecker is not None
        B, scale = system.gram.kronecker.output, system.precision.task_scale
        if self.mask is None:
            return Woodbury(self, *B.eigh(jnp.sqrt(scale)))
        if self.directions:
            return CoupledWoodbury.of(self, B, scale, self.directions)
        return Woodbury(self, B.diagonal() * scale, Basis(None))


class JointLowRank(LowRank):
    ignores_output = False

    def inverse(self, system: DualSystem, root: EntryRoot) -> Woodbury:
        return Woodbury(self, 1 / jnp.min(system.precision.shift)[None], Basis(None))


def _capacitance(inner: Array, total: Array, rest: Array) -> tuple[Eigen, Array]:
    """Woodbury's formula cancels: keep the floor above the rounding of the largest term."""
    values, vectors = lapack.psd_eigh(inner)
    largest = values[:, -1] + jnp.maximum(total - values.sum(1), 0)
    return Eigen(values, vectors), rest + 10 * epsilon(inner) * largest


def _of_inputs(system: DualSystem, rank: int, key: Array) -> LowRank:
    """One factor of K. Complete outputs share it in B's eigenbasis; else each task masks it."""
    assert system.gram.kronecker is not None
    K, weights = system.gram.kronecker.input, system.precision.weights
    F, rest = pivoted_cholesky(
        K.diagonal(), lambda j: K.submatrix(None, j), weights.rows, rank, key
    )

    def moments(entries: Array | None) -> tuple[Array, Array]:
        masked = F if entries is None else F * jnp.sqrt(entries)[None]
        inner = mm(masked, masked.T)
        total = jnp.trace(inner)
        if system.precision.intercept == "task":
            w = weights.rows if entries is None else weights.rows * entries
            along = mm(masked, jnp.sqrt(divide(w, w.sum())))
            inner -= jnp.outer(along, along)
        return inner, total

    if weights.entries is None:
        inner, total = moments(None)
        return LowRank(F, *_capacitance(inner[None], total[None], rest))
    entries = weights.entries
    require_room("The preconditioner", (entries.shape[1], len(F), len(F)), F.dtype, 3, _LOWER_RANK)
    typical = divide(entries.sum(0), jnp.sum(entries > 0, 0).astype(entries.dtype))
    inner, total = lax.map(moments, entries.T)
    eigen, rest = _capacitance(inner, total, rest * typical)
    n, m = entries.shape
    # As many as make factoring their system cost a few passes.
    directions = (
        0 if system.gram.independent else min(int((4 * n * n * m) ** (1 / 3)), 2048) // len(F)
    )
    return LowRank(F, eigen, rest, jnp.sqrt(entries), min(directions, m - 1))


def _of_entries(system: DualSystem, rank: int, key: Array) -> JointLowRank:
    """One factor of the whole of G, which any operator allows."""
    gram, precision = system.gram, system.precision.relative()
    scale = precision.scale
    F, rest = pivoted_cholesky(
        gram.diagonal().ravel(), lambda j: gram.submatrix(None, j), scale.ravel(), rank, key
    )
    total = jnp.sum(F**2)
    root = EntryRoot(precision, jnp.sqrt(scale), scale > 0)
    F = jax.vmap(lambda f: root.project(f.reshape(scale.shape)).ravel())(F)
    return JointLowRank(F, *_capacitance(mm(F, F.T)[None], total[None], rest))


def preconditioner(
    system: DualSystem, rank: int | None, memory: int, solves: int, key: Array
) -> LowRank:
    """The preconditioner that suits the system's layout, for about this many solves."""
    gram, weights = system.gram, system.precision.weights
    n, m = len(weights.rows), gram.tasks.width
    room = max(memory, 2**28) // (4 * weights.rows.dtype.itemsize)
    # The defaults make the set-up cost about as much as twenty passes.
    if gram.kronecker is not None and weights.entries is None:
        return _of_inputs(system, rank or _rank((8 if solves < 8 else 16) * n**0.5, room / n), key)
    if gram.kronecker is not None and (gram.independent or m > _FEW_TASKS):
        limits = 5 * n**0.5, 1.1 * n ** (2 / 3), room / n, (room / m) ** 0.5
        return _of_inputs(system, rank or _rank(*limits), key)
    return _of_entries(system, rank or _rank(6 * (n * m) ** 0.5, room / (n * m)), key)


def _rank(*limits: float) -> int:
    return max(int(min(*limits, 2048)) // _BLOCK * _BLOCK, _BLOCK)
