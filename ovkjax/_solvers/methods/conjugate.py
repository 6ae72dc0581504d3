"""Conjugate gradients as a method: its preconditioner, and the space that a grid shares."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..._base import devices
from ..._base.devices import Device
from .. import limits
from ..exact.each import Turns
from ..exact.features import FeatureCholesky
from ..exact.grid import GridSpectrum
from ..options import Options
from ..precondition.features import FeatureApart, FeatureEigen
from ..precondition.filling import GridFactor
from ..precondition.woodbury import JointLowRank, LowRank
from ..sizes import Sizes
from ..system import Factor
from .base import Method, too_large
from .direct import turns_for


@dataclass(frozen=True)
class ConjugateGradients(Method):
    """On entries, "cg" is preconditioned by a low-rank factor of K, and "cg-joint" by one of G.
    "feature-cg" and "nystrom" iterate on the normal equations.

    Attributes:
        rank: of the low-rank factor.
        directions: how many of B's leading directions couple masked tasks in it.
        neighbors: how many each block of rows has, in a preconditioner that replaces that one
            where the kernel is short.
        subspace: the most dimensions of a space that all λ share, or zero for none.
        pass_width: how many λ add to it in a pass.
        by_rows: whether it is a space of n-vectors, which all outputs and every B share.
        by_task: whether each task has its own moments, of which Cholesky factors precondition the
            normal equations. One factor of them all does, unless there are `turns`.
        turns: for a factor of each task's normal equations.
        filling: on a grid, the inverse of the whole grid preconditions. It is "exact" or "near".
    """

    max_iter: int = 0
    rank: int = 0
    directions: int = 0
    neighbors: int = 0
    subspace: int = 0
    pass_width: int = 0
    by_rows: bool = False
    by_task: bool = False
    turns: Turns | None = None
    filling: str = ""

    @classmethod
    def of(cls, sizes: Sizes, options: Options, device: Device) -> Self:
        if options.method == "nystrom":
            if refusal := too_large(sizes.structure.features, sizes, device, eigen=True):
                raise ValueError(f"Nystrom {refusal}. Use fewer centers.")
            return cls("nystrom", options.max_iter)._on_features(sizes, device)
        if sizes.in_features(device):
            return cls("feature-cg", options.max_iter)._on_features(sizes, device)
        if _fills_grid(sizes) and options.rank is None:
            filled = cls("cg", options.max_iter)._on_grid(sizes)
            if filled.filling == "exact" or not _takes_neighbors(sizes, device):
                return filled
        apart = sizes.complete or sizes.structure.independent or sizes.tasks > limits.FEW_TASKS
        method = cls("cg" if sizes.structure.kronecker and apart else "cg-joint", options.max_iter)
        # The numbers that a factor may hold on a device, beside the copies that building it takes.
        least = min(limits.LEAST_ROOM, device.memory // 8)
        room = max(devices.budget(options.memory, device), least) // (4 * sizes.itemsize)
        method = replace(method, rank=options.rank or method._rank(sizes, room))
        method = method._on_entries(sizes, device)
        return method._sharing(sizes, options, device, room * sizes.devices)

    @property
    def in_features(self) -> bool:
        return self.name in ("feature-cg", "nystrom")

    def _on_features(self, sizes: Sizes, device: Device) -> Self:
        """One eigendecomposition suits neither a sum nor the uneven weights of a Newton step."""
        p, m = sizes.structure.features, sizes.tasks
        summed = sizes.structure.terms > 1
        uneven = self.name == "nystrom" and sizes.uneven
        by_task = (summed or uneven) and 0 < m * p**2 * sizes.itemsize <= device.budget
        if not p or not (summed or by_task):
            return self
        fits = by_task and p * m <= limits.MOST_JOINT and not too_large(p * m, sizes, device)
        if fits and not sizes.structure.independent:
            return replace(self, by_task=True)
        return replace(self, by_task=by_task, turns=turns_for(p, sizes, device, reused=True))

    def _on_grid(self, sizes: Sizes) -> Self:
        grid: Any = sizes.structure.grid
        if grid.products > 1 or grid.transformed:
            return replace(self, filling="near")
        return replace(self, filling="exact", max_iter=min(self.max_iter, limits.FILLED_PASSES))

    def _rank(self, sizes: Sizes, room: int) -> int:
        n, m = sizes.rows, sizes.width
        length = n * m if self.name == "cg-joint" else n
        if self.name == "cg-joint":
            worthwhile = limits.RANK_JOINT * length**0.5
        elif sizes.complete:
            many = sizes.solves >= limits.MANY_SOLVES
            worthwhile = (limits.RANK_MANY if many else limits.RANK) * n**0.5
        else:  # each task decomposes and keeps a matrix of the rank's order
            worthwhile = min(limits.RANK_MASKED * n**0.5, limits.RANK_EIGEN * n ** (2 / 3))
            worthwhile = min(worthwhile, (room / m) ** 0.5)
        rank = int(min(worthwhile, room * sizes.devices / length, limits.MOST_RANK))
        return max(rank - rank % limits.RANK_STEP, limits.RANK_STEP)

    def _on_entries(self, sizes: Sizes, device: Device) -> Self:
        n, m = sizes.rows, sizes.width
        directions = 0
        if self.name == "cg" and not sizes.complete and not sizes.structure.independent:
            order = min(int((limits.COUPLING_PASSES * n * n * m) ** (1 / 3)), limits.MOST_RANK)
            directions = min(order // min(self.rank, n), m - 1)
        neighbors = limits.NEIGHBORS * _takes_neighbors(sizes, device)
        return replace(self, directions=directions, neighbors=neighbors)

    def _sharing(self, sizes: Sizes, options: Options, device: Device, room: int) -> Self:
        """With a subspace, where a job has enough columns to solve for."""
        n, m, limit, stored = sizes.rows, sizes.width, limits.of(device), sizes.structure.stored
        by_rows = sizes.complete and not sizes.intercept.couples
        if sizes.columns <= sizes.tasks or options.basis == 0:
            return self
        # A space of entries serves one B. With K stored, keeping it costs more than the columns
        # that it saves. With `directions`, each λ's preconditioner has a factorisation, too dear
        # to repeat in each pass.
        if not by_rows and (sizes.purpose != "ranking" or stored or self.directions):
            return self
        vectors = m if by_rows else 1  # that each λ adds to a space
        width = max(min(limit.free_columns // m, limits.WIDEST_PASS, sizes.solves // 4), 1)
        most = min(width * vectors * (self.max_iter // 2), n * m // vectors + width * vectors)
        sharing = replace(self, pass_width=width, by_rows=by_rows)
        if by_rows and options.basis is not None:
            return replace(sharing, subspace=min(options.basis, most))
        wanted = limits.SUBSPACE + limits.SUBSPACE_A_VECTOR * (vectors - 1)
        size = min(wanted, limits.MOST_RANK, n // 2, room * vectors // (n * m), most)
        few = limits.STORED_SUBSPACE_FROM if stored else limits.SUBSPACE_FROM
        many = sizes.columns * m // sizes.tasks > few
        useful = size >= limits.LEAST_PASSES * width * vectors
        return replace(sharing, subspace=size) if many and useful else self

    def work(self, sizes: Sizes) -> float:
        length = sizes.structure.features if self.in_features else sizes.rows
        if sizes.structure.grid is not None:
            length = sizes.structure.grid.work // sizes.rows
        return limits.PASSES_WORK * sizes.rows * length * max(sizes.width * sizes.solves / 4, 1)

    def held(self, sizes: Sizes) -> int:
        p, m = sizes.structure.features, sizes.tasks
        if self.filling and sizes.structure.grid is not None:
            return limits.VECTORS * sizes.structure.grid.padded * m
        if self.turns:
            return self.turns.matrices(m) * p**2
        if self.by_task:
            return 4 * (p * m) ** 2
        return (m + 3 * self.directions**2) * self.rank**2 if self.directions else 0

    def factor(self, system: Any, key: Any) -> Factor:
        if self.filling:
            return GridFactor(GridSpectrum.of(system.gram, exact=False), self.filling == "exact")
        if self.turns:
            return FeatureApart(self.turns)
        if self.by_task:
            return FeatureCholesky(lifted=True)
        if self.in_features:
            return FeatureEigen.of(system)
        if self.name == "cg-joint":
            return JointLowRank.of(system, self.rank, key)
        return LowRank.of(system, self.rank, key)._replace(directions=self.directions)


def _takes_neighbors(sizes: Sizes, device: Device) -> bool:
    n, m = sizes.rows, sizes.width
    large = n >= limits.NEIGHBOR_ROWS and sizes.devices == 1 and not sizes.structure.features
    fits = (limits.NEIGHBORS + 2 * limits.BLOCK) * n * m * sizes.itemsize <= device.budget
    # Each constant conditions the evidence's probes.
    few_constants = sizes.tasks * sizes.intercept.per_task <= limits.RANK_STEP
    return sizes.local and large and fits and few_constants


def _fills_grid(sizes: Sizes) -> bool:
    """Whether the entries fill enough of a grid whose sides can be diagonalised."""
    grid = sizes.structure.grid
    if grid is None or sizes.probed:
        return False
    decomposed = sorted(grid.sides)[: -1 if grid.transformed else None]
    filled = limits.SPARSEST * sizes.observed >= grid.cells * sizes.tasks
    return filled and max(decomposed, default=0) <= limits.SIDE
