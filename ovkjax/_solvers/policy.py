"""The default solver's choice, by shape."""

from typing import Any

from .direct import Direct, is_kronecker, missing_entries, order_of, refusal_of
from .options import CG
from .plan import Solver
from .system import DualSystem, System


class Automatic(Solver):
    """The default: direct where that is cheap, else conjugate gradients."""

    def _for(self, system: System, solves: int) -> Solver:
        limit = 2000 if solves == 1 and isinstance(system, DualSystem) else 1000
        if is_kronecker(system):
            assert isinstance(system, DualSystem)
            # An eigendecomposition costs about as much as CG on n/6 columns.
            limit = max(1500, 6 * system.gram.tasks.count * solves)
            if missing_entries(system) > 16 * order_of(system) ** 0.5:
                return CG()
        return Direct() if order_of(system) <= limit and not refusal_of(system) else CG()


def read_solver(solver: Any) -> Solver:
    if solver is None:
        return Automatic()
    if not isinstance(solver, Solver):
        raise ValueError(
            f"solver must be ovk.CG(), ovk.Direct(), ovk.Nystrom(M) or None; got {solver!r}."
        )
    return solver
