"""Scalar kernels made of a user's function, network or matrix."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base import checks
from .._base.linalg import full_precision
from .._base.pytree import parameter, static
from .base import Parameter, check_square, symmetric
from .scalar import Rows, ScalarKernel, check_scalar_kernel
from .supplied import explaining


def check_function(value: Any, name: str) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be a function; got {value!r}.")


def pairwise(function: Callable[..., Any], params: Any, a: Array, b: Array) -> Array:
    """A user's function of two rows, at every pair."""

    def one(x: Array, z: Array) -> Array:
        return jnp.asarray(function(x, z) if params is None else function(params, x, z), a.dtype)

    with full_precision(), explaining("The kernel's function"):
        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(a, b)


class Custom(ScalarKernel):
    """A kernel given by your own function, which must be symmetric and positive semidefinite.

    Args:
        function: `function(x, z)`, or `function(params, x, z)` if there are `params`: a scalar
            from two rows of shape (d,), in JAX. A new function object means a new compilation.
        params: a pytree of arrays. `tune` moves these, and `save` stores them.

    Example:
        >>> laplace = ovk.Custom(lambda g, x, z: jnp.exp(-g * jnp.abs(x - z).sum()), 0.5)
        >>> laplace(np.zeros((3, 2))).shape
        (3, 3)
    """

    function: Callable[..., Any] = static()
    params: Any = parameter("tree", default=None)
    _supplied = True

    def _check_structure(self) -> None:
        check_function(self.function, "function")

    def _block(self, a: Rows, b: Rows) -> Array:
        values = pairwise(self.function, self.params, a, b)
        if values.ndim != 2:
            raise ValueError(f"function must return a scalar; got shape {values.shape[2:]}.")
        return values


class Features(ScalarKernel):
    """base(φ(x), φ(z)), a kernel on the outputs φ of a network, differentiable in its weights.

    Args:
        base: the scalar kernel on the features.
        apply: `apply(params, X)` maps inputs (n, d) to features (n, p). It must treat each row on
            its own: no batch statistics.
        params: the network's parameters, a pytree of arrays.

    Example:
        >>> deep = ovk.Features(ovk.RBF(1.0), lambda W, X: jnp.tanh(X @ W), np.ones((2, 8)))
        >>> deep(np.zeros((3, 2))).shape
        (3, 3)
    """

    base: ScalarKernel
    apply: Callable[[Any, Array], Array] = static()
    params: Any = parameter("tree")

    def _check_structure(self) -> None:
        check_scalar_kernel(self.base, "base")
        check_function(self.apply, "apply")

    def _embed(self, X: Array) -> Rows:
        with full_precision(), explaining("The feature map"):
            features = jnp.asarray(self.apply(self.params, X), X.dtype)
        if features.ndim not in (1, 2) or len(features) != len(X):
            raise ValueError(
                f"apply must map inputs of shape {X.shape} to features of shape ({len(X)}, p); "
                f"got {features.shape}."
            )
        return self.base._embed(features.reshape(len(X), -1))

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.base._block(a, b)

    def _features(self, a: Rows) -> Array | None:
        return self.base._features(a)


class Precomputed(ScalarKernel):
    """k(i, j) = matrix[i, j]. The inputs, in training and prediction, are indices into it.

    Args:
        matrix: the positive semidefinite kernel matrix of all the points, training and test.

    Example:
        >>> ovk.Precomputed([[2.0, 1.0], [1.0, 3.0]])([1], [0, 1]).tolist()
        [[1.0, 3.0]]
    """

    matrix: Parameter
    _supplied = True

    def __post_init__(self) -> None:
        vars(self)["matrix"] = checks.read_floats(self.matrix, "matrix")
        check_square(self.matrix, "matrix")
        checks.require(symmetric(self.matrix, "matrix"))

    def _input_conditions(self, X: Array) -> Iterator[checks.Condition]:
        n = len(self.matrix)
        message = f"With a precomputed kernel, X must be one column of indices from 0 to {n - 1}."
        yield X.shape[1] == 1, message
        yield checks.ask(lambda xp, X: xp.all((X >= 0) & (X < n) & (X % 1 == 0)), X), message

    def _embed(self, X: Array) -> Rows:
        valid = (X >= 0) & (X < len(self.matrix)) & (X % 1 == 0)
        return jnp.where(valid, X, len(self.matrix)).astype(jnp.int32)[:, 0]

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.matrix.at[a[:, None], b[None]].get(mode="fill", fill_value=jnp.nan)
