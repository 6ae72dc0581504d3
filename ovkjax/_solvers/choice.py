"""The solvers that users name, and the default's choice between them."""

import math
import numbers
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh

from .. import _checks as checks
from .._device import GIB, default_budget, on_cpu, total_memory
from .._pytree import Node, static
from .._sharding import read_mesh
from .dense import DenseGram, dense_size
from .exact import Factor
from .iterate import Inverter, Rule
from .kronecker import Spectrum
from .krylov import block_size
from .precondition import preconditioner
from .primal import FeatureCholesky, FeatureEigen, PrimalSystem
from .system import DualSystem, System


class Plan(Node):
    """A solver, with the work done that serves every λ."""

    factor: Factor
    rule: Rule

    def at(self, system: System) -> Inverter:
        system = lax.stop_gradient(system)
        root = system.root()
        return Inverter(system, root, self.factor.inverse(system, root), self.rule)


class Solver(Node):
    @property
    def _memory(self) -> int:
        return default_budget()

    @property
    def _mesh(self) -> Mesh | None:
        return None

    def _rule(self, itemsize: int) -> Rule:
        return default_rule(itemsize)

    def _basis_size(self, n: int, m: int, columns: int, itemsize: int) -> int:
        """The most vectors for a Krylov basis that serves this many columns of solves."""
        return 0

    def _for(self, system: System, solves: int) -> "Solver":
        """The solver to use, if about this many systems will share one factor."""
        return self

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        raise NotImplementedError


def _itemsize(system: Any) -> int:
    shift = system.shift if isinstance(system, PrimalSystem) else system.precision.shift
    return int(shift.dtype.itemsize)


def default_rule(itemsize: int, max_iter: int = 0) -> Rule:
    return Rule(1e-5, 1e-3, max_iter) if itemsize == 4 else Rule(1e-9, 1e-6, max_iter)


class CG(Solver):
    """Preconditioned conjugate gradients, over all outputs in each pass.

    Args:
        tol: the true relative residual to reach. By default the iteration aims at 1e-5 in
            float32 and 1e-9 in float64, and accepts 1e-3 and 1e-6 where rounding stops it short.
        max_iter: the most passes over the kernel.
        memory: the bytes that the n × n kernel matrix may take. A larger one is recomputed, a
            tile at a time, in each pass. The default is 1 GiB on a CPU, and an eighth of an
            accelerator's memory.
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
        if self.memory is not None:
            if not (isinstance(self.memory, numbers.Real) and self.memory >= 0):
                raise ValueError(f"memory must be a number of bytes; got {self.memory!r}.")
            vars(self)["memory"] = int(min(self.memory, 2**62))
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
        return default_budget() if self.memory is None else self.memory

    def _rule(self, itemsize: int) -> Rule:
        if self.tol is None:
            return default_rule(itemsize, self.max_iter)
        return Rule(0.7 * self.tol, self.tol, self.max_iter)

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        system, rule = lax.stop_gradient(system), self._rule(_itemsize(system))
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

    @property
    def max_iter(self) -> int:
        return self._iteration.max_iter

    @property
    def _mesh(self) -> Mesh | None:
        return self._iteration.mesh

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        assert isinstance(system, PrimalSystem)
        if refusal := _too_large(len(system.moments.mean), 0, _itemsize(system), eigen=True):
            raise ValueError(f"Nystrom {refusal}. Use fewer centers.")
        return self._iteration._plan(system, key)


def check_tolerance(tol: Any) -> float:
    if checks.is_traced(tol) or checks.read(tol, "tol").ndim or not 0 < tol < 1:
        raise ValueError(f"tol must be a concrete number between 0 and 1; got {tol!r}.")
    return float(tol)


class Direct(Solver):
    """An exact factorisation.

    For a separable kernel with complete outputs, or few missing, it is the eigendecomposition of
    K, which every λ shares. Otherwise it is a Cholesky factorisation on the observed entries.
    """

    @property
    def _memory(self) -> int:
        return total_memory() // 8

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        if refusal := _refusal(system):
            raise ValueError(refusal)
        system, rule = lax.stop_gradient(system), self._rule(_itemsize(system))
        if isinstance(system, PrimalSystem):
            return Plan(FeatureCholesky(), rule)
        assert isinstance(system, DualSystem)
        return Plan(Spectrum.of(system) if _is_kronecker(system) else DenseGram.of(system), rule)


def _missing(system: DualSystem) -> float:
    weights = system.precision.weights
    if weights.entries is None:
        return 0
    return math.inf if weights.counts is None else weights.counts.missing


def _is_kronecker(system: Any) -> bool:
    """Whether the eigendecomposition is the cheaper exact route."""
    if not isinstance(system, DualSystem) or system.gram.kronecker is None:
        return False
    return 3 * _missing(system) <= dense_size(system.precision)


def _order(system: Any) -> int:
    """The side of the matrix that a direct solve factors."""
    if isinstance(system, PrimalSystem):
        return len(system.moments.mean) * len(system.mass)
    if _is_kronecker(system):
        return len(system.precision.weights.rows)
    return dense_size(system.precision)


def _too_large(order: int, extra: int, itemsize: int, eigen: bool) -> str | None:
    needed, available = (5 * order**2 + extra) * itemsize, total_memory()
    if needed > 0.7 * available:
        reason = f"about {needed / GIB:,.0f} GiB, and the device has {available / GIB:.0f}"
    elif on_cpu() and eigen and order > 32766:
        reason = "an eigendecomposition, which on a CPU stops at 32,766 rows"
    else:
        return None
    return f"factors a {order:,} × {order:,} matrix here. That needs {reason}"


def _refusal(system: Any) -> str | None:
    order, eigen = _order(system), _is_kronecker(system)
    extra = 3 * int(_missing(system)) * order * system.gram.tasks.count if eigen else 0
    reason = _too_large(order, extra, _itemsize(system), eigen)
    return reason and (
        f"A direct solve {reason}. Use solver=ovk.CG(). Leave-one-out and the evidence have no "
        "such route: validate on folds or a hold-out set instead."
    )


class Automatic(Solver):
    """The default: direct where that is cheap, else conjugate gradients."""

    def _for(self, system: System, solves: int) -> Solver:
        limit = 2000 if solves == 1 and isinstance(system, DualSystem) else 1000
        if _is_kronecker(system):
            assert isinstance(system, DualSystem)
            # An eigendecomposition costs about as much as CG on n/6 columns.
            limit = max(1500, 6 * system.gram.tasks.count * solves)
            if _missing(system) > 16 * _order(system) ** 0.5:
                return CG()
        return Direct() if _order(system) <= limit and not _refusal(system) else CG()


def read_solver(solver: Any) -> Solver:
    if solver is None:
        return Automatic()
    if not isinstance(solver, Solver):
        raise ValueError(
            f"solver must be ovk.CG(), ovk.Direct(), ovk.Nystrom(M) or None; got {solver!r}."
        )
    return solver
