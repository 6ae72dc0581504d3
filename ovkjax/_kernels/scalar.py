"""Scalar kernels on the inputs: the interface, and sums, products and scalings."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base import checks
from .._base.devices import require_room
from .._base.printing import brief
from .._base.programs import program
from .._base.pytree import cast, parameter
from .._data.arrays import from_origin, precision, read_named, read_rows
from .._data.names import column_names
from .._data.origin import needs_rest, origin_of
from .base import Parameter, Parametric, check_scalar
from .jet import Jet, Vectors
from .supplied import pairwise

# What a kernel keeps of each row: a pytree of arrays whose leading axis runs over the rows.
Rows = Any


class ScalarKernel(Parametric):
    """A positive semidefinite function k(x, z).

    Kernels combine as `k1 + k2`, `k1 * k2` and `2.0 * k`. `k(X, Z)` is the matrix of values.

    For a kernel of your own, subclass this, declare its fields with `ovk.parameter`, and define
    `pair`. A subclass is a frozen dataclass and a pytree. Mark a setting that must not be traced
    with `dataclasses.field(metadata={"static": True})`.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to __rmul__
    # Whether it is a "product" or a "sum" of one kernel on each input. All its parameters are then
    # per input.
    _over_inputs: ClassVar[str | None] = None

    def __call__(self, X: Any, Z: Any = None) -> Float[Array, "n p"]:
        """k(X[i], Z[j]) for all i and j. Z is X by default."""
        X, Z = checks.read(X, "X"), None if Z is None else read_named(Z, column_names(X), "Z")
        Z = X if Z is None else Z
        dtype = precision(X, Z)
        first, second = read_rows(X, dtype), read_rows(Z, dtype, "Z")
        d, other = first[1].shape[1], second[1].shape[1]
        if d != other:
            raise ValueError(f"X has {d} columns, but Z has {other}.")
        far = [pair[1] for pair in (first, second) if needs_rest(*pair)]
        origin = origin_of(far[0], ~self._anchored(d)) if far else None
        X, Z = from_origin(*first, origin), from_origin(*second, origin, "Z")
        checks.require([*self._input_conditions(X), *self._input_conditions(Z)])
        remedy = "Take it a block at a time, or multiply by it with ovk.gram."
        require_room("The kernel matrix", (len(X), len(Z)), dtype, 2, remedy)
        return _evaluate(self, X, Z)

    def __add__(self, other: "ScalarKernel") -> "ScalarKernel":
        return Sum(self, other) if isinstance(other, ScalarKernel) else NotImplemented

    def __radd__(self, other: Any) -> "ScalarKernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __mul__(self, other: Any) -> "ScalarKernel":
        if isinstance(other, ScalarKernel):
            return Product(self, other)
        if isinstance(other, Parametric):
            raise ValueError("To join an input kernel to an output kernel, use ovk.Separable.")
        return Scaled(self, other)

    __rmul__ = __mul__

    def _input_conditions(self, X: Float[Array, "n d"]) -> Iterator[checks.Condition]:
        """What the inputs must satisfy, beyond being finite."""
        yield from ()

    def _anchored(self, d: int) -> np.ndarray:
        """For each of d inputs, whether its origin may matter to the kernel."""
        return np.ones(d, bool)

    def _embed(self, X: Float[Array, "n d"]) -> Rows:
        """The work that is done once a row, and not once a tile."""
        return X

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        """k(x, z) for two rows, in JAX. It must be symmetric and positive semidefinite."""
        if type(self)._block is ScalarKernel._block:
            raise NotImplementedError(f"{type(self).__name__} must define pair(self, x, z).")
        return self(x[None], z[None])[0, 0]

    @property
    def _supplied(self) -> bool:  # type: ignore[override]
        return not type(self).__module__.startswith("ovkjax.")

    def _block(self, a: Rows, b: Rows) -> Float[Array, "a b"]:
        values = pairwise(self.pair, None, a, b)
        if values.ndim != 2:
            raise ValueError(f"pair must return a scalar; got shape {values.shape[2:]}.")
        return values

    def _diagonal(self, a: Rows) -> Float[Array, " a"]:
        def one(row: Rows) -> Array:
            row = jax.tree.map(lambda leaf: leaf[None], row)
            return self._block(row, row)[0, 0]

        return jax.vmap(one)(a)

    def _coordinates(self, a: Rows) -> Float[Array, "a q"]:
        """Points that lie close where the kernel is large. They only guide a preconditioner."""
        leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(a)]
        return jnp.hstack(leaves, dtype=jnp.float32)

    def _features(self, a: Rows) -> Float[Array, "a p"] | None:
        """Φ with K = ΦΦᵀ, if the kernel has finitely many features."""
        return None

    @property
    def _is_linear(self) -> bool:
        """Whether its features are linear in the inputs."""
        return False

    def _check_hessian(self) -> None:
        """Raise unless the kernel is stationary and twice differentiable, and so has a `_jet`."""
        raise ValueError(
            "A field's kernel must be a twice-differentiable function of x - z alone, and "
            f"{type(self).__name__} is not known to be stationary. Use RBF, Matern, "
            "RationalQuadratic or Periodic, or write the matrix with ovk.CustomMatrix."
        )

    def _jet(self, delta: Vectors) -> Jet:
        raise NotImplementedError


@program
def _evaluate(kernel: ScalarKernel, X: Array, Z: Array) -> Array:
    kernel = cast(kernel, X.dtype)
    return checks.poison(kernel._block(kernel._embed(X), kernel._embed(Z)), kernel._conditions())


def check_scalar_kernel(value: Any, name: str) -> None:
    if not isinstance(value, ScalarKernel):
        raise ValueError(
            f"{name} must be a scalar kernel such as ovk.RBF(1.0); got {value!r}. "
            "Wrap a function of your own in ovk.Custom."
        )


class _Pair(ScalarKernel):
    left: ScalarKernel
    right: ScalarKernel

    def _input_conditions(self, X: Array) -> Iterator[checks.Condition]:
        yield from self.left._input_conditions(X)
        yield from self.right._input_conditions(X)

    def _anchored(self, d: int) -> np.ndarray:
        return self.left._anchored(d) | self.right._anchored(d)

    def _embed(self, X: Array) -> Rows:
        return self.left._embed(X), self.right._embed(X)

    def _coordinates(self, a: Rows) -> Array:
        return jnp.hstack([self.left._coordinates(a[0]), self.right._coordinates(a[1])])

    def _check_hessian(self) -> None:
        self.left._check_hessian()
        self.right._check_hessian()


class Sum(_Pair):
    def __repr__(self) -> str:
        return f"({self.left} + {self.right})"

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.left._block(a[0], b[0]) + self.right._block(a[1], b[1])

    def _diagonal(self, a: Rows) -> Array:
        return self.left._diagonal(a[0]) + self.right._diagonal(a[1])

    def _jet(self, delta: Vectors) -> Jet:
        return self.left._jet(delta) + self.right._jet(delta)

    def _features(self, a: Rows) -> Array | None:
        left, right = self.left._features(a[0]), self.right._features(a[1])
        return None if left is None or right is None else jnp.hstack([left, right])

    @property
    def _is_linear(self) -> bool:
        return self.left._is_linear and self.right._is_linear


class Product(_Pair):
    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.left._block(a[0], b[0]) * self.right._block(a[1], b[1])

    def _jet(self, delta: Vectors) -> Jet:
        return self.left._jet(delta) * self.right._jet(delta)


class Scaled(ScalarKernel):
    base: ScalarKernel
    scale: Parameter = parameter("positive")

    def __repr__(self) -> str:
        return f"{brief(self.scale)} * {self.base}"

    def _check_structure(self) -> None:
        check_scalar(self.scale, "A kernel's scale")

    def _input_conditions(self, X: Array) -> Iterator[checks.Condition]:
        return self.base._input_conditions(X)

    def _anchored(self, d: int) -> np.ndarray:
        return self.base._anchored(d)

    def _embed(self, X: Array) -> Rows:
        return self.base._embed(X)

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.scale * self.base._block(a, b)

    def _coordinates(self, a: Rows) -> Array:
        return self.base._coordinates(a)

    def _check_hessian(self) -> None:
        self.base._check_hessian()

    def _jet(self, delta: Vectors) -> Jet:
        return self.base._jet(delta).scaled(self.scale)

    def _features(self, a: Rows) -> Array | None:
        features = self.base._features(a)
        return None if features is None else jnp.sqrt(self.scale) * features

    @property
    def _is_linear(self) -> bool:
        return self.base._is_linear


def check_per_input(value: Any, name: str) -> None:
    if value is not None and (value.ndim > 1 or value.size == 0):
        raise ValueError(f"{name} must be a scalar or one value an input; got shape {value.shape}.")


def per_input(value: Array, X: Float[Array, "n d"], name: str) -> Float[Array, "1 d"]:
    """A scalar or per-input parameter, as a row that broadcasts against X."""
    if value.shape not in ((), (1,), X.shape[1:]):
        raise ValueError(f"{name} has shape {value.shape}, but there are {X.shape[1]} inputs.")
    return jnp.broadcast_to(value, (1, X.shape[1]))
