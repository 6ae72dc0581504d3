"""The kernel on the outputs: the matrix B = A⁻¹ that couples the tasks."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from .. import _checks as checks
from .._data import read_inputs
from .._linalg import epsilon, mm, psd_eigh, spd_inverse, symmetrize
from .._pytree import Node, assemble, cast, parameter, static
from .base import Parameter, Parametric, check_scalar, check_square, eigenvalues
from .curves import read_grid
from .scalar import ScalarKernel, check_kernel


class TaskMatrix(Node):
    """B as numbers: the matrix, or only its diagonal if the rest is zero by construction."""

    values: Float[Array, " m"] | Float[Array, "m m"]

    @property
    def is_diagonal(self) -> bool:
        return self.values.ndim == 1

    def diagonal(self) -> Float[Array, " m"]:
        return self.values if self.is_diagonal else jnp.diagonal(self.values)

    def dense(self) -> Float[Array, "m m"]:
        return jnp.diag(self.values) if self.is_diagonal else self.values

    def bound(self) -> Float[Array, ""]:
        """At least the greatest eigenvalue."""
        return jnp.max(self.values if self.is_diagonal else jnp.abs(self.values).sum(1))

    def apply(self, C: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return C * self.values[None] if self.is_diagonal else mm(C, self.values)

    def between(self, s: Int[Array, " a"], t: Int[Array, " b"]) -> Float[Array, "a b"]:
        if self.is_diagonal:
            return jnp.where(s[:, None] == t[None], self.values[s, None], 0)
        return self.values[:, t][s]

    def eigh(self, scale: Float[Array, " m"]) -> tuple[Float[Array, " m"], "Basis"]:
        """The eigenvalues and eigenvectors of diag(scale)·B·diag(scale)."""
        if self.is_diagonal:
            return self.values * scale**2, Basis(None)
        values, vectors = psd_eigh(scale[:, None] * self.values * scale[None])
        return values, Basis(vectors)


class Basis(Node):
    """An orthonormal basis of the outputs. None stands for the identity."""

    vectors: Float[Array, "m m"] | None

    def into(self, C: Float[Array, "*n m"]) -> Float[Array, "*n m"]:
        return C if self.vectors is None else mm(C, self.vectors)

    def back(self, C: Float[Array, "*n m"]) -> Float[Array, "*n m"]:
        return C if self.vectors is None else mm(C, self.vectors.T)

    def compose(self, values: Float[Array, " m"]) -> TaskMatrix:
        """The matrix with these eigenvectors and eigenvalues."""
        return TaskMatrix(
            values if self.vectors is None else self.back(self.vectors * values[None])
        )


class Form(Parametric):
    """One way to parametrise B."""

    @property
    def size(self) -> int:
        return len(next(self._parameters())[2])

    def values(self) -> Array:
        """B, or its diagonal."""
        raise NotImplementedError

    def inverse(self) -> Array | None:
        """A, if the parameters give it without inverting B."""
        return None


class Identity(Form):
    m: int = static()

    @property
    def size(self) -> int:
        return self.m

    def values(self) -> Array:
        return jnp.ones(self.m)


class Diagonal(Form):
    diagonal: Parameter = parameter("nonnegative")

    def _check_structure(self) -> None:
        if self.diagonal.ndim != 1 or self.diagonal.size == 0:
            raise ValueError(f"diagonal must have shape (m,); got {self.diagonal.shape}.")

    def values(self) -> Array:
        return self.diagonal


class Full(Form):
    matrix: Parameter = parameter("semidefinite")

    def _check_structure(self) -> None:
        check_square(self.matrix, "matrix")

    def values(self) -> Array:
        return symmetrize(self.matrix)


class Coupling(Form):
    coupling: Parameter = parameter("definite")

    def _check_structure(self) -> None:
        check_square(self.coupling, "coupling")

    def values(self) -> Array:
        return spd_inverse(self.inverse())

    def inverse(self) -> Array:
        return symmetrize(self.coupling)


class Factor(Form):
    factor: Parameter = parameter("factor")
    diagonal: Parameter = parameter("nonnegative", default=None)

    def _check_structure(self) -> None:
        if self.factor.ndim != 2 or self.factor.size == 0:
            raise ValueError(f"factor must have shape (m, rank); got {self.factor.shape}.")
        if self.diagonal is not None and self.diagonal.shape not in ((), (self.size,)):
            raise ValueError(
                f"diagonal must be a scalar or of shape ({self.size},); got {self.diagonal.shape}."
            )

    def values(self) -> Array:
        B = mm(self.factor, self.factor.T)
        if self.diagonal is None:
            return B
        return B + jnp.diag(jnp.broadcast_to(self.diagonal, (self.size,)))


class Graph(Form):
    edge_weights: Parameter = parameter("graph")
    eta: Parameter = parameter("positive")

    def _check_structure(self) -> None:
        check_square(self.edge_weights, "edge_weights")
        check_scalar(self.eta, "eta")

    def values(self) -> Array:
        # The constant vector has eigenvalue eta, which may be lost in rounding beside the edges:
        # lift it for the inversion, and put its exact inverse back.
        A, m = self.inverse(), self.size
        lift = jnp.trace(A) / m
        return spd_inverse(A + lift / m) + (1 / self.eta - 1 / (self.eta + lift)) / m

    def inverse(self) -> Array:
        edges = symmetrize(self.edge_weights)
        edges -= jnp.diag(jnp.diagonal(edges))
        return jnp.diag(edges.sum(1) + self.eta) - edges


class Mean(Form):
    m: int = static()
    c: Parameter = parameter("nonnegative")
    eta: Parameter = parameter("positive")

    def _check_structure(self) -> None:
        check_scalar(self.c, "c")
        check_scalar(self.eta, "eta")

    @property
    def size(self) -> int:
        return self.m

    def values(self) -> Array:
        return (jnp.eye(self.m, dtype=self.c.dtype) + self.c / self.eta / self.m) / (
            self.c + self.eta
        )

    def inverse(self) -> Array:
        return (self.c + self.eta) * jnp.eye(self.m, dtype=self.c.dtype) - self.c / self.m


class Sampled(Form):
    kernel: ScalarKernel
    grid: Float[Array, "m p"]

    def _check_structure(self) -> None:
        check_kernel(self.kernel, "kernel")
        vars(self)["grid"] = read_grid(self.grid)

    def _own_conditions(self) -> Iterator[checks.Condition]:
        yield checks.finite(self.grid, "grid")
        yield from self.kernel._input_conditions(self.grid)

    def check_rounding(self, dtype: Any) -> None:
        """Warn if this precision would merge positions."""
        read_inputs(self.grid, dtype, "grid")

    @property
    def size(self) -> int:
        return len(self.grid)

    def towards(self, grid: Float[Array, "g p"]) -> Float[Array, "m g"]:
        return self.kernel._block(self.kernel._embed(self.grid), self.kernel._embed(grid))

    def values(self) -> Array:
        return symmetrize(self.towards(self.grid))


class OutputKernel(Parametric):
    """The matrix B of the kernel k(x, z)·B. Its inverse A weighs the regulariser Σ Aₛₜ⟨fₛ, fₜ⟩.

    It keeps the parameters it was built from, so a tuned graph is still a graph. No constructor
    rescales.

    Args:
        matrix: B, symmetric and positive semidefinite, (m, m).

    Example:
        >>> ovk.OutputKernel.mean_coupled(2, c=2.0, eta=1.0).coupling.tolist()
        [[2.0, -1.0], [-1.0, 2.0]]
    """

    _form: Form

    def __init__(self, matrix: Any) -> None:
        vars(self)["_form"] = Full(matrix)

    @classmethod
    def _of(cls, form: Form) -> "OutputKernel":
        return assemble(cls, {"_form": form})

    @classmethod
    def identity(cls, m: int) -> "OutputKernel":
        """Independent tasks. No m × m matrix is ever formed."""
        return cls._of(Identity(checks.count(m, "m")))

    @classmethod
    def from_diagonal(cls, diagonal: Any) -> "OutputKernel":
        """Independent tasks, each with its own amplitude: B = diag(diagonal)."""
        return cls._of(Diagonal(diagonal))

    @classmethod
    def from_coupling(cls, coupling: Any) -> "OutputKernel":
        """B = A⁻¹, for a symmetric and positive definite A."""
        return cls._of(Coupling(coupling))

    @classmethod
    def from_factor(cls, factor: Any, diagonal: Any = None) -> "OutputKernel":
        """B = WWᵀ + diag(diagonal), for a factor W of shape (m, rank)."""
        return cls._of(Factor(factor, diagonal))

    @classmethod
    def from_graph(cls, edge_weights: Any, eta: Any) -> "OutputKernel":
        """A = L + eta·I, with L the Laplacian of a task graph (Maurer 2006, section 3).

        `edge_weights` is symmetric and not negative, (m, m). Its diagonal has no effect.
        """
        return cls._of(Graph(edge_weights, eta))

    @classmethod
    def mean_coupled(cls, m: int, c: Any, eta: Any) -> "OutputKernel":
        """A = c(I - 11ᵀ/m) + eta·I, which draws each task to the mean of all with strength c."""
        return cls._of(Mean(checks.count(m, "m"), c, eta))

    @classmethod
    def from_kernel(cls, kernel: ScalarKernel, grid: Any) -> "OutputKernel":
        """Bₛₜ = kernel(grid[s], grid[t]), for outputs that are samples of a function.

        `grid` holds distinct positions, (m,) or (m, p), at any spacing. `tune` moves the scalar
        kernel's parameters, and `Model.predict` takes other positions as `grid=`.
        """
        return cls._of(Sampled(kernel, grid))

    @property
    def num_tasks(self) -> int:
        return self._form.size

    @property
    def parameters(self) -> dict[str, Any]:
        """The constructor's arrays and kernels, by name."""
        if isinstance(self._form, Sampled):
            return {"kernel": self._form.kernel, "grid": self._form.grid}
        return {name: value for name, _, value in self._form._parameters()}

    @property
    def matrix(self) -> Float[Array, "m m"]:
        """B."""
        return self._resolve(self._dtype).dense()

    @property
    def coupling(self) -> Float[Array, "m m"]:
        """A = B⁻¹. A singular B has none: that is a `ValueError`, or NaN when traced."""
        given = cast(self._form, self._dtype).inverse()
        if given is not None:
            return given
        B = self.matrix
        conditions = list(_invertible(B))
        checks.require(conditions)
        return checks.poison(spd_inverse(B), conditions)

    @property
    def _dtype(self) -> DTypeLike:
        return jnp.result_type(float, *jax.tree.leaves(self._form))

    def _resolve(self, dtype: DTypeLike) -> TaskMatrix:
        return TaskMatrix(cast(self._form, dtype).values().astype(dtype))


def _invertible(B: Array) -> Iterator[checks.Condition]:
    message = "This output kernel is singular, so it has no coupling A = B⁻¹. Use .matrix."
    B = checks.concrete(B)
    diagonal = B.diagonal()
    yield diagonal > 0, message
    scale = checks.namespace(B).where(diagonal > 0, diagonal, 1) ** -0.5
    spectrum = eigenvalues(scale[:, None] * B * scale[None])
    yield spectrum[0] > 4 * epsilon(B) * spectrum[-1], message
