"""Kernels of the inner product."""

from jax import Array

from .._base import checks
from .._base.linalg import mm
from .._base.pytree import parameter, static
from .base import Parameter, check_scalar
from .scalar import Rows, ScalarKernel, check_per_input, per_input


class Linear(ScalarKernel):
    """x·z. With fewer inputs than rows it is fitted in feature space, at a cost linear in n.

    Args:
        lengthscale: a scalar, or one per input, to divide the inputs by. With None the kernel
            has nothing to tune.
    """

    lengthscale: Parameter = parameter("positive", default=None)
    _over_inputs = "sum"

    def _check_structure(self) -> None:
        check_per_input(self.lengthscale, "lengthscale")

    def _embed(self, X: Array) -> Rows:
        return X if self.lengthscale is None else X / per_input(self.lengthscale, X, "lengthscale")

    def _block(self, a: Rows, b: Rows) -> Array:
        return mm(a, b.T)

    def _features(self, a: Rows) -> Array:
        return a

    @property
    def _is_linear(self) -> bool:
        return True


class Polynomial(ScalarKernel):
    """(x·z/lengthscale² + offset)^degree.

    Args:
        degree: a whole number.
        offset: not negative.
        lengthscale: a scalar, or one per input.
    """

    degree: int = static(default=2)
    offset: Parameter = parameter("nonnegative", default=1.0)
    lengthscale: Parameter = parameter("positive", default=1.0)

    def _check_structure(self) -> None:
        vars(self)["degree"] = checks.count(self.degree, "degree")
        check_scalar(self.offset, "offset")
        check_per_input(self.lengthscale, "lengthscale")

    def _embed(self, X: Array) -> Rows:
        return X / per_input(self.lengthscale, X, "lengthscale")

    def _block(self, a: Rows, b: Rows) -> Array:
        return (mm(a, b.T) + self.offset) ** self.degree
