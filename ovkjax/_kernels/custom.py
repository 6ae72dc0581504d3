"""Scalar kernels made of a user's function, network, matrix or categories."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base import checks
from .._base.linalg import full_precision
from .._base.printing import describe
from .._base.pytree import parameter, static
from .base import Parameter, check_square, symmetric
from .columns import Columns
from .forms import Sampled
from .networks import each_row, only_arrays, restored
from .scalar import Rows, ScalarKernel, check_per_input, check_scalar_kernel, per_input
from .supplied import explaining, pairwise

_MODULE = ...  # in place of params, where `apply` holds its own


def check_function(value: Any, name: str) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be a function; got {value!r}.")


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
            its own: no batch statistics. A Flax Linen module serves too, with its variables as
            `params`. Without `params`, it is an Equinox or Flax NNX module, which maps one input.
        params: the network's parameters, a pytree. A module that was given as `apply` is found
            here, and so is a tuned one.
        shape: that of one input, such as (28, 28). `fit` and its relatives take it from the data.

    Example:
        >>> deep = ovk.Features(ovk.RBF(1.0), lambda W, X: jnp.tanh(X @ W), np.ones((2, 8)))
        >>> deep(np.zeros((3, 2))).shape
        (3, 3)
    """

    base: ScalarKernel
    apply: Callable[[Any, Array], Array] = static()
    params: Any = parameter("tree", default=_MODULE)
    shape: tuple[int, ...] | None = static(default=None)

    def __post_init__(self) -> None:
        check_function(self.apply, "apply")
        apply, params = self.apply, self.params
        if hasattr(apply, "init") and hasattr(apply, "apply"):
            if params is _MODULE:
                raise ValueError("A Linen module needs params: its variables, from module.init.")
            apply = apply.apply
        elif params is _MODULE:
            apply, params = each_row, apply
        shape = self.shape and tuple(checks.count(size, "shape") for size in self.shape)
        vars(self).update(apply=apply, params=only_arrays(params), shape=shape)
        super().__post_init__()

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "shape" or value}
        return describe("Features", shown)

    def _check_structure(self) -> None:
        check_scalar_kernel(self.base, "base")

    def _apply(self, X: Array) -> Array:
        if self.shape and math.prod(self.shape) != X.shape[1]:
            raise ValueError(f"Features has shape={self.shape}, but X has {X.shape[1]} columns.")
        inputs = X.reshape(len(X), *self.shape) if self.shape else X
        with full_precision(), explaining("The feature map"):
            return jnp.asarray(self.apply(restored(self.params), inputs), X.dtype)

    def _select(self, X: Array) -> Array:
        features = self._apply(X)
        if features.ndim not in (1, 2) or len(features) != len(X):
            raise ValueError(
                f"apply must map inputs of shape {(len(X), *(self.shape or X.shape[1:]))} to "
                f"features of shape ({len(X)}, p); got {features.shape}."
            )
        return features.reshape(len(X), -1)

    def _embed(self, X: Array) -> Rows:
        return self.base._embed(self._select(X))

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.base._block(a, b)

    def _features(self, a: Rows) -> Array | None:
        return self.base._features(a)


def _reads_inputs(node: Any) -> bool:
    return isinstance(node, Features | Columns | Sampled)


def input_shape(kernel: Any) -> tuple[int, ...] | None:
    """The shape in which the kernel's feature map takes one input, if that is not a vector."""
    nodes = jax.tree.leaves(kernel, _reads_inputs)
    return next((node.shape for node in nodes if isinstance(node, Features) and node.shape), None)


def shaped(kernel: Any, data: Any) -> Any:
    """The kernel, with its feature maps told the shape of the data's inputs."""

    def told(node: Any) -> Any:
        untold = isinstance(node, Features) and not node.shape
        return node._replace(shape=data._shape) if untold else node

    return (
        jax.tree.map(told, kernel, is_leaf=_reads_inputs) if getattr(data, "_shape", 0) else kernel
    )


class Categorical(ScalarKernel):
    """exp(-Σⱼ [xⱼ ≠ zⱼ]/ℓⱼ), for inputs that are codes. Only whether two are equal matters.

    Args:
        lengthscale: ℓ, one in all or one for each input. The longer, the more alike its categories.

    Example:
        >>> print(ovk.Categorical(1.0)([3], [3, 4, 90]).round(2))
        [[1.   0.37 0.37]]
    """

    lengthscale: Parameter = parameter("positive", default=1.0)
    _over_inputs = "product"

    def _check_structure(self) -> None:
        check_per_input(self.lengthscale, "lengthscale")

    def _block(self, a: Rows, b: Rows) -> Array:
        rates = 1 / per_input(self.lengthscale, a, "lengthscale")
        return jnp.exp(-jnp.sum(jnp.where(a[:, None] != b[None], rates[None], 0), 2))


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
