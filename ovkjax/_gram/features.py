"""Feature maps Φ with K = ΦΦᵀ, and the moments through which a ridge problem sees them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base.linalg import divide, einsum, mm
from .._base.pytree import Node
from .._base.segments import lookup, segment_sum
from .._base.tiles import strip_height, sum_blocks
from .._data.layouts import Layout, PerTask
from .._data.weights import Weights


class Moments(Node):
    """Each task's total weight, and the weighted mean and covariance of its features."""

    mass: Float[Array, " m"]
    mean: Float[Array, "p #m"]
    covariance: Float[Array, "#m p p"]

    def covariance_times(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        if len(self.covariance) == 1:
            return mm(self.covariance[0], V)
        return einsum("mab,bm->am", self.covariance, V)

    def held(self) -> "Moments":
        """These moments, with products that read no rows."""
        return Moments(self.mass, self.mean, self.covariance)

    def second(self, centered: bool) -> Float[Array, "#m p p"]:
        """ΦᵀWΦ over the mass, about each task's mean or about zero."""
        if centered:
            return self.covariance
        mean = self.mean.T if len(self.covariance) > 1 else self.mean.mean(1)[None]
        return self.covariance + mean[:, :, None] * mean[:, None, :]


class FeatureMap(Node):
    """The functions ΦV, with a column of V for each task."""

    layout: Layout

    @property
    def support(self) -> Float[Array, "p d"] | None:
        """The inputs that a fitted function is expanded on, if not the training rows."""
        return None

    def expand(self, V: Float[Array, "p m"]) -> Float[Array, "n k"]:
        """The entries of ΦV."""
        raise NotImplementedError

    def contract(self, C: Float[Array, "n k"], mean: Array | None = None) -> Float[Array, "p m"]:
        """ΦᵀC. If each task's C sums to zero, the features' `mean` may be taken out first."""
        raise NotImplementedError

    def at(self, index: Int[Array, " a"]) -> Float[Array, "a p"]:
        """Some rows of Φ."""
        raise NotImplementedError

    def excess(self, V: Float[Array, "p m"]) -> Float[Array, "p m"] | None:
        """If ‖V‖² overstates the function's squared norm, half the gradient of the difference."""
        return None

    def is_crowded(self) -> Array | bool:
        """Whether so many features are lost to rounding that no fit on the rest is the exact
        one."""
        return False

    def missed(self, C: Array, Z: Array, index: Array) -> list[tuple[Array, Array]]:
        """If rounding has cost it features, for each term: (K - ΦΦᵀ)C at these rows, and the mean
        diagonal of that matrix. Z is ΦᵀC."""
        return []

    def moments(self, weights: Weights, need_mean: bool, key: Array, apart: bool) -> Moments:
        """A map that only estimates the covariance does so for each task if `apart`."""
        raise NotImplementedError

    def beside(self, *others: Any) -> "FeatureMap":
        """These features and then the others', which are of the same kind."""
        raise NotImplementedError

    def represent(self, C: Array, Z: Array, V: Array) -> tuple[Array, Array]:
        """A model's coefficients and weights, from C on the entries, Z = ΦᵀC and V = ZB."""
        return C, V


class StoredFeatures(FeatureMap):
    """Those of a kernel that has finitely many."""

    values: Float[Array, "n p"]

    def beside(self, *others: "StoredFeatures") -> FeatureMap:
        return self._replace(values=jnp.hstack([part.values for part in (self, *others)]))

    def expand(self, V: Array) -> Array:
        return self.layout.expand(self.values, V)

    def at(self, index: Array) -> Array:
        return self.values[index]

    def contract(self, C: Array, mean: Array | None = None) -> Array:
        # The mean adds nothing, but its rounding would be divided by λ.
        features = self.values if mean is None else self.values - self._at_rows(mean)
        return self.layout.contract(features, C)

    def _at_rows(self, mean: Float[Array, "p #m"]) -> Float[Array, "#n p"]:
        return mean.mean(1)[None]

    def moments(self, weights: Weights, need_mean: bool, key: Array, apart: bool) -> Moments:
        def summary(w: Float[Array, " n"]) -> tuple[Array, Array]:
            w = divide(w, w.sum())
            mean = mm(w, self.values)
            centered = self.values - mean[None]
            return mean, mm(centered.T * w[None], centered)

        W = weights.dense(self.layout.width)
        each = weights.rows[None] if weights.entries is None else W.T
        mean, covariance = lax.map(jax.checkpoint(summary), each)
        return Moments(self.layout.total(W), mean.T, covariance)


class PerTaskFeatures(StoredFeatures):
    layout: PerTask

    def _at_rows(self, mean: Array) -> Array:
        return lookup(mean.T, self.layout.ids)

    def moments(self, weights: Weights, need_mean: bool, key: Array, apart: bool) -> Moments:
        layout, W = self.layout, weights.dense(1)

        def scatter(rows: tuple[Array, Array], w: Array) -> Array:
            x, ids = rows
            return segment_sum((x * w)[:, :, None] * x[:, None, :], ids, layout.count)

        mass = layout.total(W)
        share = divide(W, layout.spread(mass))
        mean = self.contract(share)
        rows = self.values - self._at_rows(mean), layout.ids
        height = max(strip_height(4 * len(mean) ** 2), layout.count)
        return Moments(mass, mean, sum_blocks(scatter, rows, share, height))
