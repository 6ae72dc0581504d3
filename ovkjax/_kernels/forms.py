"""The ways to parametrise B."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base import checks, lapack
from .._base.linalg import mm, symmetrize
from .._base.pytree import parameter, static
from .._data.arrays import from_origin, read_rows
from .._data.origin import centered, needs_rest, origin_of, rest_of
from .base import Parameter, Parametric, check_scalar, check_square
from .curves import read_grid
from .scalar import ScalarKernel, check_scalar_kernel


class Form(Parametric):
    """One way to parametrise B."""

    # How many axes the first parameter has, outside a batch.
    _axes = 2

    @property
    def size(self) -> int:
        return int(next(self._parameters())[2].shape[-self._axes])

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axes that `vmap` has added."""
        shape = next((np.shape(value) for _, _, value in self._parameters()), ())
        return shape[: len(shape) - self._axes]

    def _conditions(self) -> Iterator[checks.Condition]:
        yield not self.batch, "This is a batch of kernels: call it under jax.vmap, or index it."
        yield from super()._conditions()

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
    _axes = 1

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
        return lapack.spd_inverse(self.inverse())

    def inverse(self) -> Array:
        return symmetrize(self.coupling)


class Factored(Form):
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
        return lapack.spd_inverse(A + lift / m) + (1 / self.eta - 1 / (self.eta + lift)) / m

    def inverse(self) -> Array:
        edges = symmetrize(self.edge_weights)
        edges -= jnp.diag(jnp.diagonal(edges))
        return jnp.diag(edges.sum(1) + self.eta) - edges


class Mean(Form):
    m: int = static()
    c: Parameter = parameter("nonnegative")
    eta: Parameter = parameter("positive")
    _axes = 0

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
    # What float32 leaves of positions that are far from zero, as for a data set's inputs.
    _rest: Float[Array, "m p"] | None = None

    def _check_structure(self) -> None:
        check_scalar_kernel(self.kernel, "kernel")
        vars(self)["grid"] = grid = read_grid(self.grid)
        if needs_rest(grid, rounded := grid.astype(np.float32)):
            vars(self)["_rest"] = rest_of(grid, rounded)

    def _own_conditions(self) -> Iterator[checks.Condition]:
        yield checks.finite(self.grid, "grid")
        yield from self.kernel._input_conditions(self.grid)

    def check_rounding(self, dtype: Any) -> None:
        """Warn if this precision would merge positions."""
        given, rounded = read_rows(self.grid, dtype, "grid")
        from_origin(given, rounded, common_origin([self._replace(grid=rounded)]), "grid")

    def measured_from(self, origin: Any) -> "Sampled":
        grid = self.grid if origin is None else centered(self.grid, self._rest, origin)
        return self._replace(grid=grid, _rest=None)

    @property
    def size(self) -> int:
        return self.grid.shape[-2]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.grid.shape[:-2]

    def towards(self, grid: Float[Array, "g p"]) -> Float[Array, "m g"]:
        return self.kernel._block(self.kernel._embed(self.grid), self.kernel._embed(grid))

    def own(self, grid: Float[Array, "g p"]) -> Float[Array, " g"]:
        return self.kernel._diagonal(self.kernel._embed(grid))

    def values(self) -> Array:
        local = self.measured_from(common_origin([self]))
        return symmetrize(local.towards(local.grid))


def common_origin(forms: list[Sampled]) -> Any:
    """From where to measure the float32 positions that these share, or None if from zero."""
    grid = forms[0].grid
    if grid.dtype != np.float32 or any(form._rest is None for form in forms):
        return None
    anchored = np.logical_or.reduce([form.kernel._anchored(grid.shape[1]) for form in forms])
    return origin_of(grid, ~anchored)


class Kron(Form):
    tasks: Any  # each is an OutputKernel
    targets: Any

    @property
    def size(self) -> int:
        return int(self.tasks.num_tasks * self.targets.num_tasks)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.tasks._form.batch or self.targets._form.batch)

    def values(self) -> Array:
        parts = self.tasks._form.values(), self.targets._form.values()
        if parts[0].ndim != parts[1].ndim:
            return jnp.kron(*(part if part.ndim == 2 else jnp.diag(part) for part in parts))
        return jnp.kron(*parts)
