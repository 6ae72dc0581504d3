"""The solvers that users name. They only hold options: the policy turns those into a route."""

import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from .._base import checks
from .._base.devices import read_memory
from .._base.printing import describe
from .._base.pytree import Node, static
from .._base.sharding import Shards, read_mesh
from .._data.arrays import from_origin
from .._data.dataset import Dataset
from .._data.names import Names, column_names, order_of
from .._gram.build import build, gram_of
from .._gram.nystrom import on_points
from .._gram.operators import Gram
from .._gram.sampling import draw_centers
from .._kernels.operator import Kernel


class Options(NamedTuple):
    """What any solver asks for. The fields after `method` are `CG`'s."""

    method: Literal["auto", "direct", "cg", "nystrom"] = "auto"
    tol: float | None = None
    max_iter: int = 1000
    memory: int | None = None
    rank: int | None = None
    basis: int | None = None
    mesh: Mesh | None = None


class Solver(Node):
    """The default: direct where that is cheap, else conjugate gradients."""

    @property
    def _options(self) -> Options:
        return Options()

    @property
    def _centers(self) -> int:
        return 0

    @property
    def _on_entries(self) -> "Solver":
        """The solver to use where a system cannot be posed in feature space."""
        return self

    def _for(self, data: Dataset, origin: Any) -> "Solver":
        """With any inputs of its own in the data's order, and measured from this origin."""
        return self

    def _check(self, kernel: Kernel, data: Dataset) -> None:
        """Raise unless it can solve this problem."""

    def _gram(self, kernel: Kernel, data: Dataset, memory: int, shards: Shards, key: Array) -> Gram:
        return gram_of(kernel, data, memory, shards)


def read_solver(solver: Any) -> Solver:
    if solver is not None and not isinstance(solver, Solver):
        raise ValueError(
            f"solver must be ovk.CG(), ovk.Direct(), ovk.Nystrom(M) or None; got {solver!r}."
        )
    return Solver() if solver is None else solver


class Direct(Solver):
    """An exact factorisation.

    It takes the cheapest: Cholesky factors for a few λ, and the eigendecomposition of K where many
    share it. `model.info.route` says which.
    """

    @property
    def _options(self) -> Options:
        return Options("direct")


class CG(Solver):
    """Preconditioned conjugate gradients, over all outputs in each pass.

    Args:
        tol: the true relative residual to reach. By default the iteration aims at 1e-5 in
            float32 and 1e-9 in float64, and accepts 1e-3 and 1e-6 where rounding stops it short.
        max_iter: the most passes over the kernel.
        memory: the bytes that the n × n kernel matrix may take. A larger one is recomputed, a
            tile at a time, in each pass. The default is 1 GiB on a CPU, and an eighth of an
            accelerator's memory. It is capped at half of the device's.
        rank: the most for the preconditioner, which stops once it has explained enough of K. The
            default grows as √n. A few times the effective dimension is enough.
        basis: the most vectors in the subspace that `sweep` and `learn_output_kernel` share
            between all λ and B when Y is complete, or 0 for no subspace in any layout. Each solve
            starts from it, and iterates on if it was not enough. By default one is built where it
            is likely to pay.
        mesh: a `jax.sharding.Mesh`, over whose devices the kernel's rows are split.
    """

    tol: float | None = static(default=None)
    max_iter: int = static(default=1000)
    memory: int | None = static(default=None)
    rank: int | None = static(default=None)
    basis: int | None = static(default=None)
    mesh: Mesh | None = static(default=None)

    def __post_init__(self) -> None:
        if self.tol is not None:
            vars(self)["tol"] = checks.fraction(self.tol, "tol")
        vars(self)["max_iter"] = checks.count(self.max_iter, "max_iter")
        vars(self)["memory"] = read_memory(self.memory)
        if self.rank is not None:
            vars(self)["rank"] = checks.count(self.rank, "rank")
        if self.basis is not None:
            vars(self)["basis"] = checks.count(self.basis, "basis", 0)
        vars(self)["mesh"] = read_mesh(self.mesh)

    @property
    def _options(self) -> Options:
        return Options("cg", **vars(self))


class Nystrom(Solver):
    """Minimise over the functions that M centers span: another estimator, for very large n.

    It solves by preconditioned conjugate gradients, in O(nM) time a pass and O(n + M²) memory.
    It takes a separable kernel or a sum of them, with any loss. In a sum each term has weights of
    its own on the same centers.

    Args:
        centers: M, to draw that many training rows with the call's `key`, uniformly but none
            very close to another, or the centers themselves, (M, d). The model's `X` holds them.
        tol, max_iter, mesh: as in `CG`. The residual is that of the normal equations.
    """

    _points: Any
    _count: int = static()
    _iteration: CG
    _names: Names = static(default=None)

    def __init__(
        self, centers: Any, tol: float | None = None, max_iter: int = 300, mesh: Mesh | None = None
    ) -> None:
        if isinstance(centers, numbers.Number):
            points, count = None, checks.count(centers, "centers")
        else:
            points = checks.read_floats(centers, "centers")
            if points.ndim == 0:
                checks.fixed(points, "centers")
            if points.ndim not in (1, 2) or points.size == 0:
                raise ValueError(f"centers must be a count or of shape (M, d); got {points.shape}.")
            checks.require([checks.finite(points, "centers")])
            points, count = points.reshape(len(points), -1), len(points)
        vars(self).update(_points=points, _count=count, _iteration=CG(tol, max_iter, mesh=mesh))
        vars(self)["_names"] = column_names(centers)

    def __repr__(self) -> str:
        centers = self._count if self._points is None else self._points
        return describe("Nystrom", {"centers": centers} | vars(self._iteration))

    @property
    def _options(self) -> Options:
        return Options("nystrom", **vars(self._iteration))

    @property
    def _centers(self) -> int:
        return self._count

    @property
    def _on_entries(self) -> Solver:
        return Solver()

    def _for(self, data: Dataset, origin: Any) -> "Nystrom":
        points = self._points
        if (order := order_of(self._names, data._input_names, "centers")) is not None:
            points = points[:, order]
        if points is not None and origin is not None:
            points = from_origin(points, points.astype(data.X.dtype), origin, "centers")
        return self._replace(_points=points, _names=None)

    def _check(self, kernel: Kernel, data: Dataset) -> None:
        if not kernel._all_separable:
            raise ValueError("Nystrom takes Separable kernels and their sums. Use solver=ovk.CG().")
        if self._points is not None:
            if self._points.shape[1] != data.X.shape[1]:
                raise ValueError(
                    f"centers has {self._points.shape[1]} columns, but X has {data.X.shape[1]}."
                )
            checks.require(kernel._input_conditions(self._for(data, None)._points))

    def _gram(self, kernel: Kernel, data: Dataset, memory: int, shards: Shards, key: Array) -> Gram:
        if data._noise is not None:
            raise ValueError(
                "With a matrix lam, Nystrom needs a Y without gaps, and no shared intercept. "
                "Leave out solver=, or give one lam for each task."
            )
        if self._points is None:
            used, first = data._entry_weights.sum(1), jax.random.split(key)[0]
            points = data.X[draw_centers(data.X, used, self._count, shards, first)]
        else:
            points = jnp.asarray(self._points, data.X.dtype)
        return on_points(build(kernel, data.X, data._layout, 0, shards), points)
