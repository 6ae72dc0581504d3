"""What every solver offers: a plan that serves all λ, and a rule for when to stop."""

from typing import Any

from jax import Array, lax
from jax.sharding import Mesh

from .._base import checks
from .._base.devices import default_budget, factoring_shortfall
from .._base.pytree import Node
from .cg import Inverter, Rule
from .exact.inverse import Factor
from .feature_system import PrimalSystem
from .system import System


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


def itemsize_of(system: Any) -> int:
    shift = system.shift if isinstance(system, PrimalSystem) else system.precision.shift
    return int(shift.dtype.itemsize)


def default_rule(itemsize: int, max_iter: int = 0) -> Rule:
    return Rule(1e-5, 1e-3, max_iter) if itemsize == 4 else Rule(1e-9, 1e-6, max_iter)


def check_tolerance(tol: Any) -> float:
    if checks.is_traced(tol) or checks.read(tol, "tol").ndim or not 0 < tol < 1:
        raise ValueError(f"tol must be a concrete number between 0 and 1; got {tol!r}.")
    return float(tol)


def too_large(order: int, extra: int, itemsize: int, eigen: bool) -> str | None:
    reason = factoring_shortfall(order, itemsize, eigen, extra)
    return reason and f"factors a {order:,} × {order:,} matrix here. That needs {reason}"
