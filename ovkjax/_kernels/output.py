"""The kernel on the outputs: the matrix B = A⁻¹ that couples the tasks."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from .._base import checks, lapack
from .._base.linalg import epsilon
from .._base.printing import describe
from .._base.pytree import assemble, cast
from .base import Parametric, eigenvalues
from .forms import Coupling, Diagonal, Factored, Form, Full, Graph, Identity, Kron, Mean, Sampled
from .scalar import ScalarKernel
from .task_matrix import TaskMatrix, require_square

_CONSTRUCTORS = {
    Full: "",
    Identity: ".identity",
    Diagonal: ".from_diagonal",
    Coupling: ".from_coupling",
    Factored: ".from_factor",
    Graph: ".from_graph",
    Mean: ".mean_coupled",
    Sampled: ".from_kernel",
    Kron: ".kron",
}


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
        if isinstance(matrix, int):
            raise ValueError(
                f"matrix must be (m, m). For {matrix} independent tasks, use .identity."
            )
        vars(self)["_form"] = Full(matrix)

    def __repr__(self) -> str:
        return describe(f"OutputKernel{_CONSTRUCTORS[type(self._form)]}", vars(self._form))

    @classmethod
    def _of(cls, form: Form) -> "OutputKernel":
        return assemble(cls, {"_form": form})

    @classmethod
    def _holding(cls, values: Any) -> "OutputKernel":
        """From B or its diagonal, which is known to be valid."""
        if values.ndim == 1:
            return cls._of(assemble(Diagonal, {"diagonal": values}))
        return cls._of(assemble(Full, {"matrix": values}))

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
        return cls._of(Factored(factor, diagonal))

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

        `grid` holds positions, (m,) or (m, p), at any spacing, or each task's features. `tune`
        moves the scalar kernel's parameters, and `predict` and `variance` take others as `grid=`.
        """
        return cls._of(Sampled(kernel, grid))

    @classmethod
    def kron(cls, tasks: "OutputKernel", targets: "OutputKernel") -> "OutputKernel":
        """B = tasks ⊗ targets, for m tasks with q targets each. Output tq + j is target j of t."""
        if not isinstance(tasks, OutputKernel) or not isinstance(targets, OutputKernel):
            raise ValueError("kron takes two output kernels. Wrap a matrix in ovk.OutputKernel.")
        return cls._of(Kron(tasks, targets))

    @property
    def num_tasks(self) -> int:
        return self._form.size

    @property
    def parameters(self) -> dict[str, Any]:
        """The constructor's arrays and kernels, by name."""
        if isinstance(self._form, Sampled | Kron):
            return {name: value for name, value in vars(self._form).items() if name != "_rest"}
        return {name: value for name, _, value in self._form._parameters()}

    @property
    def matrix(self) -> Float[Array, "m m"]:
        """B. That of a batch of models has the batch's axes first."""
        if self._form.batch:
            return jax.vmap(lambda one: one.matrix)(self)
        return self._resolve(self._dtype).dense()

    @property
    def coupling(self) -> Float[Array, "m m"]:
        """A = B⁻¹. A singular B has none: that is a `ValueError`, or NaN when traced."""
        if self._form.batch:
            return jax.vmap(lambda one: one.coupling)(self)
        require_square(self.num_tasks, self._dtype)
        given = cast(self._form, self._dtype).inverse()
        if given is not None:
            return given
        B = self.matrix
        conditions = list(_invertible(B))
        checks.require(conditions)
        return checks.poison(lapack.spd_inverse(B), conditions)

    @property
    def _dtype(self) -> DTypeLike:
        return jnp.result_type(float, *jax.tree.leaves(self._form))

    def _resolve(self, dtype: DTypeLike) -> TaskMatrix:
        if not isinstance(self._form, Identity | Diagonal):
            require_square(self.num_tasks, dtype)
        values = cast(self._form, dtype).values().astype(dtype)
        return TaskMatrix(values, isinstance(self._form, Identity))


def _invertible(B: Array) -> Iterator[checks.Condition]:
    message = "This output kernel is singular, so it has no coupling A = B⁻¹. Use .matrix."
    B = checks.concrete(B)
    diagonal = B.diagonal()
    yield diagonal > 0, message
    scale = checks.namespace(B).where(diagonal > 0, diagonal, 1) ** -0.5
    spectrum = eigenvalues(scale[:, None] * B * scale[None])
    yield spectrum[0] > 4 * epsilon(B) * spectrum[-1], message
