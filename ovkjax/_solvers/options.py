"""The iterative solvers that users name."""

import numbers
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh

from .._base import checks
from .._base.devices import budget, read_memory
from .._base.printing import describe
from .._base.pytree import static
from .._base.sharding import read_mesh
from .cg import Rule
from .feature_system import PrimalSystem
from .krylov import block_size
from .plan import Plan, Solver, check_tolerance, default_rule, itemsize_of, too_large
from .precondition.features import FeatureEigen
from .precondition.woodbury import preconditioner
from .system import DualSystem, System


class CG(Solver):
    """Preconditioned conjugate gradients, over all outputs in each pass.

    Args:
        tol: the true relative residual to reach. By default the iteration aims at 1e-5 in
            float32 and 1e-9 in float64, and accepts 1e-3 and 1e-6 where rounding stops it short.
        max_iter: the most passes over the kernel.
        memory: the bytes that the n × n kernel matrix may take. A larger one is recomputed, a
            tile at a time, in each pass. The default is 1 GiB on a CPU, and an eighth of an
            accelerator's memory. It is capped at half of the device's.
        rank: of the preconditioner. The default grows as √n. The effective dimension is enough.
        basis: the most vectors in the Krylov basis that `sweep` and `learn_output_kernel` share
            between all λ and B when Y is complete, or 0 for none. Each solve starts from it, and
            iterates on if it was not enough. By default one is built where it is likely to pay.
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
            vars(self)["tol"] = check_tolerance(self.tol)
        vars(self)["max_iter"] = checks.count(self.max_iter, "max_iter")
        vars(self)["memory"] = read_memory(self.memory)
        if self.rank is not None:
            vars(self)["rank"] = checks.count(self.rank, "rank")
        if self.basis is not None:
            vars(self)["basis"] = checks.count(self.basis, "basis", 0)
        vars(self)["mesh"] = read_mesh(self.mesh)

    @property
    def _mesh(self) -> Mesh | None:
        return self.mesh

    def _basis_size(self, n: int, m: int, columns: int, itemsize: int) -> int:
        block = block_size(m)
        if block > n or columns <= m:
            return 0
        if self.basis is not None:
            return min(self.basis, n + block)
        size = min(2048, n // 2, max(self._memory, 2**28) // (2 * n * itemsize))
        # A preconditioned solve takes about five products for each of its columns.
        return size if size >= 8 * block and 5 * columns > 2 * size else 0

    @property
    def _memory(self) -> int:
        return budget(self.memory)

    def _rule(self, itemsize: int) -> Rule:
        if self.tol is None:
            return default_rule(itemsize, self.max_iter)
        return Rule(0.7 * self.tol, self.tol, self.max_iter)

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        system, rule = lax.stop_gradient(system), self._rule(itemsize_of(system))
        if isinstance(system, PrimalSystem):
            return Plan(FeatureEigen.of(system), rule)
        assert isinstance(system, DualSystem)
        key = jax.random.key(0) if key is None else key
        return Plan(preconditioner(system, self.rank, self._memory, solves, key), rule)


class Nystrom(Solver):
    """Minimise over the functions that M centers span: another estimator, for very large n.

    It solves by preconditioned conjugate gradients, in O(nM) time a pass and O(n + M²) memory.
    It takes one separable kernel and the squared loss, in `fit` and in validation on splits.

    Args:
        centers: M, to draw that many training rows uniformly with the call's `key`, or the
            centers themselves, (M, d). The model's `X` holds them.
        tol, max_iter, mesh: as in `CG`. The residual is that of the normal equations.
    """

    _points: Any
    _count: int = static()
    _iteration: CG

    def __init__(
        self, centers: Any, tol: float | None = None, max_iter: int = 300, mesh: Mesh | None = None
    ) -> None:
        if isinstance(centers, numbers.Number):
            points, count = None, checks.count(centers, "centers")
        else:
            points = checks.read_floats(centers, "centers")
            if points.ndim not in (1, 2) or points.size == 0:
                raise ValueError(f"centers must be a count or of shape (M, d); got {points.shape}.")
            checks.require([checks.finite(points, "centers")])
            points, count = points.reshape(len(points), -1), len(points)
        vars(self).update(_points=points, _count=count, _iteration=CG(tol, max_iter, mesh=mesh))

    def __repr__(self) -> str:
        centers = self._count if self._points is None else self._points
        return describe("Nystrom", {"centers": centers} | vars(self._iteration))

    @property
    def _mesh(self) -> Mesh | None:
        return self._iteration.mesh

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        assert isinstance(system, PrimalSystem)
        if refusal := too_large(len(system.moments.mean), 0, itemsize_of(system), eigen=True):
            raise ValueError(f"Nystrom {refusal}. Use fewer centers.")
        return self._iteration._plan(system, key)
