"""One preconditioned subspace, in which the systems of a whole grid of λ are solved.

All λ share the matrix A = LᵀGL, and their solutions lie close to a small space. Each pass takes a
few λ that are not solved yet, solves them within the space so far by Galerkin's condition, and adds
their preconditioned residuals. The products of the basis give every true residual, so no λ needs a
pass of its own. It is Davidson's (1975) method, for shifted linear systems.

Where Y is complete, A is √wK√w and all outputs share one space of n-vectors, which then serves
every B too. Otherwise a vector holds all entries, or those of one output if the outputs are
independent.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import batches, lapack, loops
from .._base.devices import require_room
from .._base.linalg import divide, epsilon, mm
from .._base.pytree import Node, static
from .._kernels.task_matrix import TaskMatrix
from .cg import Start
from .route import Route
from .scales import Yardstick
from .system import DualSystem, Factor
from .trials import STALLED, Target

# Residuals stall at a few times eps·‖A‖·‖u‖.
_ROUNDING = 30
# A space for every B is grown at so many shifts. Those between are then all but solved too.
_SHIFTS = 32
# Steps of the golden ratio visit an interval evenly, however many they are.
_GOLDEN = 0.618034


class _Form(Node):
    """How an array of entries becomes c vectors of length e, in each of g spaces."""

    shape: tuple[int, ...] = static()
    groups: int = static()
    by_rows: bool = static()

    def vectors(self, entries: Float[Array, "q n k"]) -> Float[Array, "g qc e"]:
        if self.by_rows:
            return entries.mT.reshape(1, -1, self.shape[0])
        return entries.reshape(len(entries), -1, self.groups).transpose(2, 0, 1)

    def entries(self, vectors: Float[Array, "g qc e"]) -> Float[Array, "q n k"]:
        if self.by_rows:
            return vectors.reshape(-1, *self.shape[::-1]).mT
        return vectors.transpose(1, 2, 0).reshape(-1, *self.shape)

    def map(self, function: Any, vectors: Array, *others: Array) -> Array:
        return self.vectors(jax.vmap(function)(self.entries(vectors), *others))


class Subspace(Node):
    """Orthonormal rows Q, of which those not reached are zero, their products GLQ, and the
    eigenpairs of QAQᵀ."""

    form: _Form
    Q: Float[Array, "g r e"]
    products: Float[Array, "g r e"]
    eigenvalues: Float[Array, "g r"]
    vectors: Float[Array, "g r r"]
    passes: Array

    @property
    def values(self) -> Float[Array, " r"]:
        """K's, in a space of n-vectors. With `live` and `into`, they stand in for its spectrum."""
        return self.eigenvalues[0]

    @property
    def live(self) -> Float[Array, " r"]:
        return jnp.ones_like(self.values)

    def into(self, R: Float[Array, "n m"]) -> Float[Array, "r m"]:
        return mm(self.vectors[0].T, mm(self.Q[0], R))

    def guess(self, system: DualSystem, y: Float[Array, "n k"]) -> Start:
        """The coefficients that solve the system within the space."""
        if self.form.by_rows:
            return self._guess_for_any_output(system, y)
        relative = system.relative()
        rhs = self.form.vectors(relative.lower(y)[None])
        along = mm(_overlaps(rhs, self.Q), self.vectors)
        u, product = self._expanded(
            mm(along / (self.eigenvalues + system.shift)[:, None], self.vectors.mT)
        )
        return Start(relative.lift(u), product, self.passes)

    def _guess_for_any_output(self, system: DualSystem, y: Float[Array, "n m"]) -> Start:
        root, B = jnp.sqrt(system.weights.rows)[:, None], system.gram.parts()[1]
        d = jnp.sqrt(system.task_scale)
        b, basis = B.eigh(d)
        z = basis.into(self.into(root * system.center(y)) * d[None])
        z = basis.back(z / (self.values[:, None] * b[None] + 1)) * d[None]
        u, product = self._expanded(mm(self.vectors[0], z).T[None])
        return Start(root * u, B.apply(product), self.passes)

    def _expanded(self, weights: Float[Array, "g c r"]) -> tuple[Array, Array]:
        u, product = mm(weights, self.Q), mm(weights, self.products)
        return self.form.entries(u)[0], self.form.entries(product)[0]


class _Basis(NamedTuple):
    Q: Float[Array, "g r e"]
    products: Float[Array, "g r e"]
    inner: Float[Array, "g r r"]  # QAQᵀ
    rhs: Float[Array, "g c r"]
    passes: Array


class _Progress(NamedTuple):
    chosen: Int[Array, " width"]  # the shifts of the next pass
    residuals: Float[Array, "g widthc e"]  # theirs
    unsolved: Bool[Array, " l"]
    norms: Float[Array, " l"]  # each shift's residual when it was last chosen
    ready: Array  # whether all that are chosen are unsolved


def grow(
    system: DualSystem, factor: Factor, route: Route, y: Array, shifts: Float[Array, " l"]
) -> Subspace:
    """The space for these targets and shifts, of at most the dimensions that the route allows."""
    method: Any = route.method
    system, y, shifts = lax.stop_gradient((system, y, jnp.sort(shifts)))
    aim, relative = route.aim, system.relative()
    if method.by_rows:
        relative = _of_kernel_alone(system)
        if not system.alike:
            aim, shifts = aim / 2, _for_any_output(system)
    groups = 1 if method.by_rows or system.groups() is None else y.shape[1]
    form = _Form(y.shape, groups, method.by_rows)

    whole = relative.project(relative.lower(y))
    whole = Target.of(relative, route, whole).rhs
    target = Target(relative, whole, whole, Yardstick.of(relative, whole))
    rhs = form.vectors(whole[None])
    width = method.pass_width
    block = width * rhs.shape[1]
    size = max(method.subspace // block, 1) * block
    shape = groups, size, rhs.shape[2]
    require_room("The subspace", shape, y.dtype, 6 / system.gram.shards.count, "Lower CG's basis.")

    def precondition(r: Array, shift: Array) -> Array:
        at = DualSystem.of(relative.gram, relative.weights, relative.intercept, shift)
        return factor.inverse(at)(r)

    def extend(old: _Basis, progress: _Progress) -> _Basis:
        def cleaned(V: Array, _: Array) -> Array:
            return _orthonormal(form.map(relative.project, V), old.Q)

        def put(array: Array, rows: Array, axis: int = 1) -> Array:
            return lax.dynamic_update_slice_in_dim(array, rows, old.passes * block, axis)

        new = form.map(precondition, progress.residuals, shifts[progress.chosen])
        # Twice, since the first round magnifies what rounding left of the old directions.
        new = loops.fold(cleaned, new, jnp.arange(2))
        products = form.map(lambda u: relative.product(relative.lift(u)), new)
        Q = system.gram.shards.place(put(old.Q, new), 2)
        all_products = system.gram.shards.place(put(old.products, products), 2)
        overlaps = _overlaps(form.map(relative.lower, products), Q)
        inner = put(put(old.inner, overlaps), overlaps.mT, 2)
        return _Basis(Q, all_products, inner, put(old.rhs, mm(rhs, new.mT), 2), old.passes + 1)

    def examine(basis: _Basis, old: _Progress) -> _Progress:
        chosen = _spread_over(old.unsolved, width, basis.passes)
        weights, floor = _galerkin(basis, shifts[chosen])
        u = form.entries(mm(weights, basis.Q))
        images = jax.vmap(relative.lower)(form.entries(mm(weights, basis.products)))
        residuals = whole[None] - shifts[chosen, None, None] * u - images
        # As each solve will judge them: every task also on the scale of its own targets.
        norms = jnp.sqrt(jax.vmap(lambda r: target.gauge(r)[0].max())(residuals))
        # A residual that has stopped falling is left to be judged, and perhaps to iterate alone,
        # if it is acceptable already or near the rounding of the small system.
        moving = (norms < STALLED * old.norms[chosen]) | (norms > jnp.maximum(route.tol, floor))
        unsolved = (norms > aim) & moving
        ready = unsolved.all()
        seen = jnp.where(ready, old.norms.at[chosen].set(norms), old.norms)
        return _Progress(
            chosen, form.vectors(residuals), old.unsolved.at[chosen].set(unsolved), seen, ready
        )

    def step(state: tuple[_Basis, _Progress]) -> tuple[_Basis, _Progress]:
        basis, progress = extend(*state), state[1]._replace(ready=jnp.asarray(False))
        return basis, loops.while_loop(
            lambda p: ~p.ready & p.unsolved.any(), lambda p: examine(basis, p), progress
        )

    def unfinished(state: tuple[_Basis, _Progress]) -> Array:
        return state[1].ready & (state[0].passes < size // block)

    def zeros(*sides: int) -> Array:
        return jnp.zeros((groups, *sides), y.dtype)

    rows, every, none = zeros(*shape[1:]), jnp.ones(len(shifts), bool), jnp.int32(0)
    empty = _Basis(rows, rows, zeros(size, size), zeros(rhs.shape[1], size), none)
    first = _spread_over(every, width, none), jnp.tile(rhs, (1, width, 1))
    start = _Progress(*first, every, jnp.ones_like(shifts), jnp.asarray(True))
    basis, _ = loops.while_loop(unfinished, step, (empty, start))
    eigenpairs = lapack.filled_eigh(basis.inner, basis.passes * block)
    return Subspace(form, basis.Q, basis.products, *eigenpairs, basis.passes)


def _of_kernel_alone(system: DualSystem) -> DualSystem:
    """The system with B = I, no weights on the tasks, and a shift of one."""
    one = jnp.ones((), system.shift.dtype)
    gram = system.gram.with_output(TaskMatrix(jnp.full(system.layout.count, one), is_identity=True))
    return DualSystem.of(gram, system.weights._replace(tasks=None), system.intercept, one)


def _for_any_output(system: DualSystem) -> Float[Array, " l"]:
    """Shifts from the least that a column may have, up to K's trace. A caller's batch shares
    them."""
    least = batches.least(system.hardest)
    trace = jnp.sum(system.weights.rows * system.gram.parts()[0].diagonal())
    return least * jnp.maximum(trace / least, 1) ** jnp.linspace(0, 1, _SHIFTS, dtype=least.dtype)


def _galerkin(basis: _Basis, shifts: Float[Array, " q"]) -> tuple[Float[Array, "g qc r"], Array]:
    """The solutions' weights on the basis, and about the residual that rounding leaves in them."""
    rounding = epsilon(shifts) * jnp.linalg.norm(basis.inner, axis=(1, 2))

    def solve(inner: Array, rhs: Array, shift: Array) -> Array:
        shifted = inner + shift * jnp.eye(len(inner), dtype=inner.dtype)
        return lapack.solve_factored(lapack.factor(shifted), rhs.T).T

    lifted = jnp.maximum(shifts[None], 4 * rounding[:, None])  # or the factor might be NaN
    weights = jax.vmap(jax.vmap(solve, (None, None, 0)))(basis.inner, basis.rhs, lifted)
    floor = _ROUNDING * jnp.max(rounding[:, None, None] * jnp.linalg.norm(weights, axis=3), (0, 2))
    return weights.reshape(len(weights), -1, weights.shape[3]), floor


def _spread_over(unsolved: Bool[Array, " l"], count: int, turn: Array) -> Int[Array, " count"]:
    """Positions spread evenly over the unsolved, and others in each turn. Neighbours would bring
    nearly the same direction."""
    rank = jnp.cumsum(unsolved, dtype=jnp.float32)
    shares = (jnp.arange(count, dtype=jnp.float32) + turn.astype(jnp.float32) * _GOLDEN % 1) / count
    wanted = jnp.minimum(shares * rank[-1], rank[-1] - 1)
    return jnp.sum(rank[None] <= wanted[:, None], 1, dtype=jnp.int32)


def _overlaps(V: Float[Array, "g q e"], Q: Float[Array, "g r e"]) -> Float[Array, "g q r"]:
    """VQᵀ. Without the barrier XLA would transpose Q, which is far larger."""
    return lax.optimization_barrier(mm(Q, V.mT)).mT


def _orthonormal(V: Float[Array, "g q e"], Q: Float[Array, "g r e"]) -> Float[Array, "g q e"]:
    """V's part outside Q, made orthonormal. Directions that are only rounding become zero."""
    before = jnp.max(jnp.abs(V), 2, keepdims=True)
    V -= mm(_overlaps(V, Q), Q)
    after = jnp.max(jnp.abs(V), 2, keepdims=True)
    V = divide(V, jnp.where(after > 10 * epsilon(V) * before, after, 0))
    values, vectors = lapack.psd_eigh(mm(V, V.mT))
    kept = values > 100 * epsilon(V) * values[:, -1:]
    return mm(jnp.where(kept, lax.rsqrt(values), 0)[:, :, None] * vectors.mT, V)
