"""What a fitted function measures: its linear weights, its norm and its singular values."""

from functools import reduce
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base import lapack
from .._base.linalg import magnitude, mm, sqrt, symmetrize
from .._base.programs import program
from .._data.layouts import layout_of
from .._gram.operators import Gram
from .._kernels.task_matrix import require_square

if TYPE_CHECKING:
    from .model import Model


@program
def primal_coef(model: "Model") -> Array:
    def of_term(term: "Model") -> Array:
        K, B = term._gram().parts()

        def features(X: Array) -> Array:
            return K.kernel._features(K.kernel._embed(X))

        if term._feature_weights is not None:
            V = term._feature_weights
        elif term._center_weights is not None:
            V = mm(features(term.X).T, term._center_weights)
        else:
            V = B.apply(
                layout_of(term.task, len(term.intercept)).contract(features(term.X), term._entries)
            )
        # The features are XA for some A, and W = AV.
        return jax.vjp(features, jnp.zeros((V.shape[1], term.X.shape[1]), V.dtype))[1](V.T)[0].T

    return reduce(jnp.add, map(of_term, model.terms))


def task_products(model: "Model") -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """VVᵀ = B CᵀKC B over a unit squared, and that unit."""
    require_square(len(model.intercept), model.X.dtype)
    if model._feature_weights is not None:
        unit = magnitude(model._feature_weights)
        return mm(model._feature_weights.T / unit, model._feature_weights / unit), unit
    gram, weights = model._gram(), model._center_weights
    K, B = gram.parts()
    if weights is None:
        weights = B.apply(gram.layout.scatter(model._entries))
    unit = magnitude(weights)
    return symmetrize(mm(weights.T / unit, K.matmul(weights / unit))), unit


@program
def singular_values(model: "Model") -> Array:
    products, unit = task_products(model)
    return unit * sqrt(lapack.eigenvalues(products)[::-1])


@program
def rkhs_norm(model: "Model") -> Array:
    unit, parts = magnitude(model.coef), model.terms if model._apart else (model,)
    return unit * sqrt(reduce(jnp.add, (_squared_norm(part, unit) for part in parts)))


def _squared_norm(model: "Model", unit: Array) -> Array:
    gram, C = model._gram(), model._entries / unit
    if model._feature_weights is None:
        return jnp.sum(C * gram.matvec(C))
    # ‖f‖² = max over Z of 2⟨V, Z⟩ - ⟨Z, ZB⟩, and the maximiser is ΦᵀC.
    V = model._feature_weights / unit
    Z = feature_coef(gram, V, C)
    return jnp.sum(Z * (2 * V - gram.parts()[1].apply(Z)))


def feature_coef(gram: Gram, V: Float[Array, "p m"], C: Array) -> Float[Array, "p m"]:
    """ΦᵀC. It cancels at small λ, so it is corrected from V."""
    return gram.parts()[1].corrected(gram.features().contract(C), V)
