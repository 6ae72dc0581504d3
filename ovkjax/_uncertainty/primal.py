"""Variances from the posterior of the weights of features: a linear kernel's, or Nyström's."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import lapack
from .._base.devices import require_room
from .._base.linalg import divide, einsum, epsilon, mm
from .._data.layouts import Shared
from .._evidence.whitened import Whitened
from .._gram.build import build, separable
from .._gram.matrix import KernelMatrix
from .._gram.nystrom import Streamed, lift_of
from .._gram.operators import Gram
from .._kernels.dot import Linear
from .._solvers.exact.normal import Coupled, factored
from .._solvers.system import DualSystem
from .query import Independent, Positions, Query, Support, Variances, prior_at, prior_of

# A sum over many rows or centers gathers about so many roundings.
_ROUNDINGS = 4


class FeatureVariances(Variances):
    """Output t is (φ(x) − mean)ᵀVₜ/dₜ plus its level, and V is linear in a standard normal z.

    `centers` holds the factor that whitens each term's Nyström features, and is empty for a linear
    kernel. `spread` maps z to V. It is a (p, p) matrix for each output in the basis Q where those
    are independent, and a (p, pm) one for each output where they are not.
    """

    centers: tuple[Float[Array, "c c"], ...]
    mean: Float[Array, "#m p"]
    spread: Float[Array, "#m p z"]
    Q: Float[Array, "m m"] | None
    d: Float[Array, " m"]
    levels: Float[Array, " m"]

    def between(self, support: Support, query: Query) -> Array:
        terms, features = self._terms(support, query.X)
        c = self._fitted(jnp.hstack(features), query) + query.levels(self.levels)
        if not self.centers:
            return c
        missing = prior_of(support.kernel, query)
        for term, F in zip(terms, features, strict=True):
            K = KernelMatrix(Linear(), Linear()._embed(F))
            missing -= query.prior(separable(query.layout, K, term.parts()[1], 0))
        return c + missing

    def _terms(self, support: Support, X: Array) -> tuple[tuple[Gram, ...], list[Array]]:
        """Each term's operator, and its features at X."""
        terms = build(support.kernel, support.X, Shared(len(self.d))).summands()
        return terms, [self._features(i, term.parts()[0], X) for i, term in enumerate(terms)]

    @property
    def _is_coupled(self) -> bool:
        return self.spread.shape[2] > self.spread.shape[1]

    def independent(self, support: Support, X: Array) -> Independent | None:
        if self._is_coupled:
            return None
        (terms, features), missing = self._terms(support, X), []
        for term, own in zip(terms, features, strict=True) if self.centers else ():
            K, B = term.parts()
            rows, B = K.kernel._embed(X), B.scaled(self.d)
            b = B.values if self.Q is None else jnp.sum(self.Q * B.apply(self.Q.T).T, 0)
            missing.append((b, K.kernel._block(rows, rows) - mm(own, own.T)))

        def covariance(j: Array) -> Array:
            F = jnp.hstack(features) - self.mean[j % len(self.mean)][None]
            u = mm(F, self.spread[j % len(self.spread)])
            fitted = mm(u, u.T) + self.levels[j] * self.d[j] ** 2
            return sum((b[j] * rest for b, rest in missing), fitted)

        return Independent(covariance, self.Q, self.d)

    def at_positions(self, support: Support, X: Array, at: Positions) -> Array:
        """A new output's weights are Va, with Ba its covariances, and a part that no entry sees."""
        terms, features = self._terms(support, X)
        c, mixes = prior_at(support.kernel, X, at), []
        for term, F, cross in zip(terms, features, at.cross, strict=True):
            b, Q = lapack.psd_eigh(term.parts()[1].values)
            gains = divide(1, jnp.where(b > 10 * epsilon(b) * b[-1], b, 0))
            a = mm(Q, gains[:, None] * mm(Q.T, cross))
            c -= jnp.outer(jnp.sum(F * F, 1), jnp.sum(a * cross, 0))
            mixes.append(jnp.broadcast_to(a[:, None], (len(a), F.shape[1], a.shape[1])))

        def fitted(position: tuple[Array, Array]) -> Float[Array, " k"]:
            a, w = position[0] / self.d[:, None], position[1] / self.d
            if self.Q is not None:
                a, w = mm(self.Q.T, a), mm(w, self.Q)
            offsets = einsum("sp,spz->sz", w[:, None] * self.mean, self.spread)
            if self._is_coupled:
                u = mm(jnp.hstack(features), einsum("sp,spz->pz", a, self.spread))
                return jnp.sum((u - offsets.sum(0)[None]) ** 2, 1)
            u = einsum("kp,spz->ksz", jnp.hstack(features), a[:, :, None] * self.spread)
            return jnp.sum((u - offsets[None]) ** 2, (1, 2))

        each = lax.map(fitted, (jnp.hstack(mixes).transpose(2, 0, 1), at.weights.T))
        return c + each.T + mm(jnp.where(self.unknown(), 0, self.levels), at.weights**2)[None]

    def bias(self, support: Support, query: Query) -> Array | float:
        total: Array | float = 0
        for i, (term, F) in enumerate(zip(*self._terms(support, query.X), strict=True)):
            K, B = term.parts()
            if self.centers:  # the lift of their matrix K adds about lift·‖K⁻¹k‖² to what they miss
                lifted = lift_of(K.dense()) * jnp.sum(
                    lapack.solve_upper(self.centers[i], F.T) ** 2, 0
                )
                total += lifted[:, None] * query.spread(B.diagonal())
            if not B.is_diagonal:  # B's least eigenvalue keeps some of the greatest one's rounding
                b, prior = B.eigh(self.d)[0], jnp.sum(F * F, 1, keepdims=True)
                unfitted = epsilon(b) * b[-1] / (1 + b[0] * jnp.mean(F * F)) ** 2
                total += unfitted * prior / query.spread(self.d) ** 2 / 2
        return total

    def unknown(self) -> Array:
        return jnp.isinf(self.levels)

    def _features(self, i: int, K: KernelMatrix, X: Array) -> Float[Array, "k p"]:
        rows = K.kernel._embed(X)
        if not self.centers:
            return K.kernel._features(rows)  # type: ignore[return-value]
        return lapack.solve_lower(self.centers[i], K.kernel._block(K.rows, rows)).T

    def _fitted(self, F: Float[Array, "k p"], query: Query) -> Array:
        def of_output(j: Array) -> Array:
            return mm(F - self.mean[j % len(self.mean)][None], self.spread[j])

        def own(j: Array) -> Array:
            u = of_output(j)
            return mm(u, u.T) if query.whole else jnp.sum(u * u, 1)

        outputs = jnp.arange(len(self.spread))
        if query.whole and self._is_coupled:
            return query.inner((lax.map(of_output, outputs) / self.d[:, None, None]).swapaxes(0, 1))
        c = jnp.moveaxis(lax.map(own, outputs), 0, -1)
        return query.mixed(jnp.broadcast_to(c, (*c.shape[:-1], len(self.d))), self.Q, self.d)

    def rounding(self) -> float:
        return _ROUNDINGS * epsilon(self.d) if self.centers else 0


def from_features(system: DualSystem, key: Array) -> tuple[FeatureVariances, Float[Array, ""]]:
    """The variances, and the share of one that rounding in the normal equations may cost."""
    mean, second, centers = _moments(system, key)
    mass = system.layout.total(system.scale)
    mass = jnp.broadcast_to(mass, (system.layout.count,))
    d = jnp.sqrt(jnp.where(mass > 0, mass, mass.max()))
    if len(second) > 1:
        second = jnp.where(mass[:, None, None] > 0, second, 0)
    normal = factored(second, system.gram.outputs().scaled(d), system.alike)
    p, m = normal.roots.shape
    if isinstance(normal, Coupled):
        whitening, error = _whitening(normal.strength)
        Q, spread = None, einsum("ati,aiz->taz", normal.R, whitening.reshape(p, m, p * m))
    else:
        count = normal.count
        require_room("The weights' covariances", (count, p, p), d.dtype, 2, "Use fewer centers.")
        whitening, error = lax.map(lambda j: _whitening(normal.block(j)), jnp.arange(count))
        Q, spread = normal.basis.parts[0].vectors, normal.roots.T[:count, :, None] * whitening
    levels = 1 / mass if system.intercept.fitted else jnp.zeros_like(mass)
    return FeatureVariances(centers, mean, spread, Q, d, levels), jnp.max(error)


def _moments(system: DualSystem, key: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    features, centered = system.gram.features(), system.intercept.fitted
    if isinstance(features, Streamed):
        summary = Whitened.of(features, system.weights, centered).summary([])[0]
        return summary.mean, summary.second, features.factors
    moments = features.moments(system.weights, centered, key, True)
    return moments.mean.T * centered, moments.second(centered), ()


def _whitening(strength: Float[Array, "p p"]) -> tuple[Float[Array, "p p"], Float[Array, ""]]:
    """W with WWᵀ = (I + strength)⁻¹, and an estimate of that inverse's relative error."""
    identity = jnp.eye(len(strength), dtype=strength.dtype)
    W = lapack.solve_lower(lapack.cholesky(strength + identity), identity).T
    # Each entry is rounded in proportion to its diagonal, so this is the inverse that amplifies it.
    # A weak direction is shared among the coordinates, and no one of them shows its whole size.
    scaled = jnp.sqrt(jnp.abs(jnp.diagonal(strength)))[:, None] * W
    return W, _ROUNDINGS * epsilon(W) * jnp.linalg.norm(mm(scaled, scaled.T))
