"""Operator-valued kernels."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base import checks
from .base import Parametric
from .forms import Sampled
from .output import OutputKernel
from .scalar import ScalarKernel, check_scalar_kernel


class Kernel(Parametric):
    """A kernel whose values K(x, z) are m × m matrices.

    Kernels add, `k1 + k2`, and `2.0 * k` gives each term of k a weight that `tune` can move.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to __rmul__

    @property
    def _separable_terms(self) -> dict[int, "Separable"]:
        """The terms that are k(x, z)·B, by their places."""
        return {i: term for i, term in enumerate(self.terms) if isinstance(term, Separable)}

    @property
    def _all_separable(self) -> bool:
        return len(self._separable_terms) == len(self.terms)

    def _diagonal(self, X: Float[Array, "n d"]) -> Float[Array, "n m"]:
        """Each task's K(x, x)."""
        raise NotImplementedError

    def __add__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return NotImplemented
        return KernelSum((*self.terms, *other.terms))

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __mul__(self, scale: Any) -> "Kernel":
        if isinstance(scale, Parametric):
            raise ValueError(
                "An operator-valued kernel can be multiplied only by a positive number. Multiply "
                "the scalar kernels inside it instead."
            )
        return self._scaled(scale)

    __rmul__ = __mul__

    def _scaled(self, scale: Any) -> "Kernel":
        raise NotImplementedError

    @property
    def _sampled(self) -> Sampled | None:
        """The kernel on the outputs' positions, if they are samples of a function."""
        return None

    @property
    def terms(self) -> tuple["Kernel", ...]:
        """The kernels that this one is the sum of, which may be only itself."""
        return (self,)

    def _num_tasks(self, num_inputs: int) -> int:
        raise NotImplementedError

    def _width(self, X: Float[Array, "n d"]) -> int:
        """How many features one term has, or zero if they are not finitely many."""
        return 0

    def _anchored(self, d: int) -> np.ndarray:
        """For each of d inputs, whether its origin may matter to the kernel."""
        return np.ones(d, bool)

    def _is_diagonal(self) -> Any:
        """Whether the tasks are independent. Traced, if it depends on traced values."""
        return False

    def _input_conditions(self, X: Float[Array, "n d"]) -> Iterator[checks.Condition]:
        yield from ()


class Separable(Kernel):
    """K(x, z) = k(x, z)·B.

    Args:
        input: the scalar kernel k.
        output: the `OutputKernel` B.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(lengthscale=2.0), ovk.OutputKernel.identity(3))
        >>> kernel.output.num_tasks
        3
    """

    input: ScalarKernel
    output: OutputKernel

    def _check_structure(self) -> None:
        check_scalar_kernel(self.input, "input")
        check_output(self.output)

    def _num_tasks(self, num_inputs: int) -> int:
        return self.output.num_tasks

    def _width(self, X: Array) -> int:
        rows = jax.ShapeDtypeStruct(X.shape, X.dtype)
        features = jax.eval_shape(lambda k, X: k._features(k._embed(X)), self.input, rows)
        return 0 if features is None else features.shape[1]

    def _anchored(self, d: int) -> np.ndarray:
        return self.input._anchored(d)

    def _scaled(self, scale: Any) -> Kernel:
        return Separable(self.input * scale, self.output)

    def _diagonal(self, X: Array) -> Array:
        of_rows = self.input._diagonal(self.input._embed(X))
        return of_rows[:, None] * self.output._resolve(X.dtype).diagonal()[None]

    @property
    def _sampled(self) -> Sampled | None:
        return self.output._form if isinstance(self.output._form, Sampled) else None

    def _is_diagonal(self) -> Any:
        with jax.ensure_compile_time_eval():
            B = checks.concrete(self.output._resolve(self.output._dtype).values)
        xp = checks.namespace(B)
        return B.ndim == 1 or xp.all(xp.diag(B.diagonal()) == B)

    def _input_conditions(self, X: Array) -> Iterator[checks.Condition]:
        if self._sampled is not None:
            self._sampled.check_rounding(X.dtype)
        return self.input._input_conditions(X)


class KernelSum(Kernel):
    _terms: tuple[Kernel, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))

    @property
    def terms(self) -> tuple[Kernel, ...]:
        return self._terms

    def _anchored(self, d: int) -> np.ndarray:
        return np.logical_or.reduce([term._anchored(d) for term in self.terms])

    def _scaled(self, scale: Any) -> Kernel:
        return KernelSum(tuple(term._scaled(scale) for term in self.terms))

    def _diagonal(self, X: Array) -> Array:
        first, *others = (term._diagonal(X) for term in self.terms)
        return sum(others, first)

    def _num_tasks(self, num_inputs: int) -> int:
        sizes = [term._num_tasks(num_inputs) for term in self.terms]
        if len(set(sizes)) > 1:
            raise ValueError(f"The kernel's terms have different numbers of tasks: {sizes}.")
        return sizes[0]

    def _input_conditions(self, X: Array) -> Iterator[checks.Condition]:
        for term in self.terms:
            yield from term._input_conditions(X)


def check_output(output: Any) -> None:
    if not isinstance(output, OutputKernel):
        raise ValueError(
            "output must be an OutputKernel, which says whether the matrix is B or A = B⁻¹: "
            "OutputKernel(B), OutputKernel.from_coupling(A), or for independent tasks "
            f"OutputKernel.identity(m). Got {type(output).__name__}."
        )
