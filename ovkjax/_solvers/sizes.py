"""A problem, as the policy sees it."""

import math
from typing import Any, Literal, NamedTuple

from .._base.devices import Device
from .._data.weights import Weights
from .._gram.operators import Gram, Structure
from .intercept import Intercept
from .limits import BORDER_SHARE

# How a step of Newton's method uses its problem. Each factors anew, which counts as a second solve.
NEWTON: dict[str, Any] = {"solves": 2, "uneven": True}


class Sizes(NamedTuple):
    """All that the choice depends on, besides the solver's options and the device.

    Attributes:
        rows, tasks, itemsize: n, m and the bytes of a number.
        width: the entries of a row, m or 1.
        missing, observed: bounds on the entries that a mask removes, and leaves.
        uniform: whether all tasks have one λ and one weight.
        uneven: whether the weights span many orders, as in a step of Newton's method.
        local: whether the kernel may be too short for a low rank, and it is worth compiling for.
        equal: whether the rows are the cells of a grid, once each and with one weight.
        probed: whether random probes are drawn from the preconditioner.
        solves: about how many systems will share the route's factor.
        columns: how many columns they have in all, if their targets are the same.
        held_out: the rows on which the fit is to be scored, if every output is smoothed alike.
        purpose: "inverse" for what needs the exact inverse on entries, "entries" for a solve that
            feature space would ruin, and "ranking" for a grid of λ that is only compared.
    """

    rows: int
    tasks: int
    width: int
    itemsize: int
    structure: Structure
    missing: float
    observed: int
    intercept: Intercept = Intercept()
    devices: int = 1
    uniform: bool = True
    solves: int = 1
    columns: int = 0
    held_out: int = 0
    purpose: Literal["fit", "ranking", "entries", "inverse"] = "fit"
    uneven: bool = False
    local: bool = False
    equal: bool = False
    probed: bool = False

    @classmethod
    def of(cls, gram: Gram, weights: Weights, intercept: Intercept) -> "Sizes":
        layout, rows = gram.layout, weights.rows
        shape = len(rows), layout.count, layout.width, rows.dtype.itemsize
        counts = weights.missing(), weights.observed(layout.width)
        return cls(
            *shape, gram.structure, *counts, intercept, gram.shards.count, equal=weights.equal
        )

    @property
    def complete(self) -> bool:
        """Whether the weighted operator is a Kronecker product."""
        return self.structure.kronecker and not self.missing

    @property
    def factored(self) -> bool:
        """Whether its K is in turn one Kronecker product, of a matrix for each axis."""
        grid = self.structure.grid
        single = grid is not None and grid.products == 1 and len(grid.sides) > 1
        return self.complete and self.equal and single

    @property
    def bordered(self) -> bool:
        """Whether it is one but for a few missing entries."""
        return self.structure.kronecker and self.missing <= BORDER_SHARE * self.observed

    @property
    def once(self) -> bool:
        """Whether a factor would serve only one solve."""
        return self.solves == 1 and self.purpose != "inverse"

    @property
    def moments(self) -> int:
        """How many second moments the features have: one, if all tasks weigh the rows alike."""
        return 1 if self.width == self.tasks and not self.missing else self.tasks

    def for_newton(self) -> "Sizes":
        """A step of Newton's method, which weighs each entry on its own."""
        missing = math.inf if self.width > 1 else 0
        observed = self.rows * self.width
        return self._replace(missing=missing, observed=observed, equal=False, **NEWTON)

    def in_features(self, device: Device) -> bool:
        """Whether to solve for the weights of features, which needs room for those moments."""
        needed = self.moments * self.structure.features**2 * self.itemsize
        return 0 < needed <= device.budget and self.purpose in ("fit", "ranking")
