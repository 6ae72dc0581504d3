"""The four direct methods. Each says where it applies, and what it costs in work and memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..._base.devices import Device
from ..._data.weights import Counts
from .. import limits
from ..exact.dense import DenseGram
from ..exact.each import Turns
from ..exact.eigen import Spectrum
from ..exact.features import FeatureCholesky, FeatureEach
from ..exact.grid import GridSpectrum
from ..exact.mixed import Mixed
from ..exact.tasks import TaskCholesky, TaskSpectra
from ..exact.thin import ThinSpectrum
from ..sizes import Sizes
from ..system import Factor
from .base import DirectMethod, Method, too_large


@dataclass(frozen=True)
class Kronecker(DirectMethod):
    """The eigendecompositions of K and B, bordered by a few missing entries."""

    name: str = "eigen"

    @classmethod
    def offers(cls, sizes: Sizes, device: Device) -> Iterator[Self]:
        if sizes.bordered and not sizes.in_features(device):
            yield cls()

    def work(self, sizes: Sizes) -> float:
        border = 6 * sizes.solves * sizes.missing**2 * sizes.rows * sizes.tasks
        return limits.EIGEN_COST * sizes.rows**3 + border

    def beats_iterating(self, sizes: Sizes, device: Device) -> bool:
        limit = limits.of(device)
        most_rows = max(limit.eigen_rows, limit.rows_a_column * sizes.tasks * sizes.solves)
        return sizes.rows <= most_rows and sizes.missing <= limits.BORDER_ROOTS * sizes.rows**0.5

    def held(self, sizes: Sizes) -> int:
        return int(3 * sizes.missing * sizes.rows * sizes.tasks)

    def refusal(self, sizes: Sizes, device: Device) -> str | None:
        return too_large(sizes.rows, sizes, device, eigen=True, extra=self.held(sizes))

    def factor(self, system: Any, key: Any) -> Factor:
        return Spectrum.of(system)

    def for_lams(self, count: Any) -> Method | None:
        return self

    def padded_counts(self, counts: Counts, size: int) -> tuple[Counts | None, bool]:
        return Counts(counts.missing, size), True


@dataclass(frozen=True)
class GridKronecker(Kronecker):
    """The same with more factors: one for each axis of a whole grid."""

    @classmethod
    def offers(cls, sizes: Sizes, device: Device) -> Iterator[Self]:
        if sizes.factored:
            yield cls()

    def _sides(self, sizes: Sizes) -> tuple[int, ...]:
        assert sizes.structure.grid is not None
        return sizes.structure.grid.sides

    def work(self, sizes: Sizes) -> float:
        return limits.EIGEN_COST * sum(side**3 for side in self._sides(sizes))

    def beats_iterating(self, sizes: Sizes, device: Device) -> bool:
        grid = sizes.structure.grid
        return grid is not None and not grid.transformed and max(grid.sides) <= limits.SIDE

    def held(self, sizes: Sizes) -> int:
        return 3 * sizes.rows * sizes.tasks

    def refusal(self, sizes: Sizes, device: Device) -> str | None:
        return too_large(max(self._sides(sizes)), sizes, device, True, self.held(sizes))

    def factor(self, system: Any, key: Any) -> Factor:
        return GridSpectrum.of(system.gram)


@dataclass(frozen=True)
class Dense(DirectMethod):
    """One Cholesky factor of the observed entries."""

    name: str = "cholesky"
    small: bool = False

    @classmethod
    def offers(cls, sizes: Sizes, device: Device) -> Iterator[Self]:
        # K's eigendecomposition is worth more to a problem that is solved again, or has no gaps.
        rivalled = sizes.complete or (sizes.bordered and sizes.solves > 1)
        if not rivalled and not sizes.in_features(device):
            yield cls(small=sizes.once)

    def work(self, sizes: Sizes) -> float:
        # Against K's eigenvectors, which need no inverting, though their gradient is dear too.
        inverted = sizes.bordered and sizes.purpose == "inverse"
        return sizes.solves * sizes.observed**3 * (limits.INVERSE_COST / 2 if inverted else 1)

    def beats_iterating(self, sizes: Sizes, device: Device) -> bool:
        return sizes.observed <= _cholesky_order(sizes, device)

    def held(self, sizes: Sizes) -> int:
        return 4 * sizes.observed**2

    def refusal(self, sizes: Sizes, device: Device) -> str | None:
        return too_large(sizes.observed, sizes, device)

    def factor(self, system: Any, key: Any) -> Factor:
        return DenseGram.of(system)

    def padded_counts(self, counts: Counts, size: int) -> tuple[Counts | None, bool]:
        return Counts(size, counts.observed), False


@dataclass(frozen=True)
class EachTask(DirectMethod):
    """A factor of n rows for each task, or for each of B's directions if Y is complete.

    "task-cholesky" and "task-eigen" only solve, for one separable kernel. "each-cholesky" takes
    sums of kernels, and gives the evidence and leave-one-out too.

    Attributes:
        shared: from how many λ in a caller's `vmap` on, which other method serves them better.
    """

    turns: Turns = field(default_factory=Turns)
    small: bool = False
    shared: tuple[int, DirectMethod] | None = None

    @classmethod
    def offers(cls, sizes: Sizes, device: Device) -> Iterator[Self]:
        if sizes.in_features(device):
            return
        turns = turns_for(sizes.rows, sizes, device, reused=sizes.purpose == "inverse")
        if _needs_each(sizes) and sizes.width == sizes.tasks:
            yield cls("each-cholesky", turns, small=sizes.once)
        apart = sizes.complete or (sizes.structure.kronecker and sizes.structure.independent)
        if not apart or sizes.intercept.couples or sizes.purpose == "inverse":
            return
        spectral = cls("task-eigen")
        if sizes.solves >= limits.EIGEN_COST:
            yield spectral
            return
        method = cls("task-cholesky", turns, small=True)
        shared: tuple[int, DirectMethod] = limits.EIGEN_COST, spectral
        if sizes.complete:
            shared = math.ceil(limits.EIGEN_COST / method._count(sizes)), Kronecker()
        yield method if shared[1].refusal(sizes, device) else replace(method, shared=shared)

    def _count(self, sizes: Sizes) -> int:
        """How many factors one solve takes."""
        alike = sizes.structure.identity and sizes.uniform and not sizes.missing
        return 1 if alike and self.name != "task-eigen" else sizes.tasks

    def work(self, sizes: Sizes) -> float:
        each = limits.EIGEN_COST if self.name == "task-eigen" else sizes.solves
        return each * self._count(sizes) * sizes.rows**3 + _toll(self.name, sizes)

    def beats_iterating(self, sizes: Sizes, device: Device) -> bool:
        if self.name == "each-cholesky":
            return sizes.rows <= _mixed_order(sizes, device)
        return self.work(sizes) <= limits.of(device).cholesky ** 3

    def held(self, sizes: Sizes) -> int:
        if self.name == "task-eigen":  # every λ shares them
            return 0
        return self.turns.matrices(self._count(sizes)) * sizes.rows**2

    def refusal(self, sizes: Sizes, device: Device) -> str | None:
        spectral = self.name == "task-eigen"
        vectors = spectral * sizes.tasks * sizes.rows**2
        return too_large(sizes.rows, sizes, device, eigen=spectral, extra=vectors)

    def factor(self, system: Any, key: Any) -> Factor:
        if self.name == "task-eigen":
            return TaskSpectra.of(system)
        return TaskCholesky(self.turns) if self.name == "task-cholesky" else Mixed(self.turns)

    def for_lams(self, count: Any) -> Method | None:
        if self.shared is None:
            return self if self.name == "task-eigen" else None
        least, method = self.shared
        # An exported batch may have any size.
        return method if not isinstance(count, int) or count >= least else None


@dataclass(frozen=True)
class NormalEquations(DirectMethod):
    """For a kernel with fewer features than rows.

    "feature-cholesky" factors the p·m equations together, and "feature-each" the p of each
    independent task. "thin" and "each-thin" are the same two, as exact inverses on the entries.
    """

    turns: Turns | None = None  # if each task has a factor

    @classmethod
    def offers(cls, sizes: Sizes, device: Device) -> Iterator[Self]:
        p, exactly = sizes.structure.features, sizes.purpose == "inverse"
        if not p or sizes.purpose == "entries":
            return
        turns = turns_for(p, sizes, device, reused=exactly)
        if sizes.in_features(device):
            apart = _needs_each(sizes) and not sizes.intercept.couples
            yield cls("feature-each", turns) if apart else cls("feature-cholesky")
            return
        if exactly and not cls("thin").refusal(sizes, device):
            yield cls("thin")
        if _needs_each(sizes):
            yield cls("each-thin", turns)

    @property
    def in_features(self) -> bool:
        return self.name.startswith("feature")

    def _order(self, sizes: Sizes) -> int:
        return sizes.structure.features * (1 if self.turns else sizes.tasks)

    def work(self, sizes: Sizes) -> float:
        order = self._order(sizes)
        if self.name == "thin":
            # Against K's eigendecomposition, which also serves every B, it must win by more.
            return 2 * self.held(sizes) * order * (limits.EIGEN_COST if sizes.bordered else 1)
        moments = 6 * sizes.moments * sizes.rows * sizes.structure.features**2
        factors = (sizes.tasks if self.turns else 1) * order**3
        return sizes.solves * (factors + moments) + _toll(self.name, sizes)

    def beats_iterating(self, sizes: Sizes, device: Device) -> bool:
        if self.turns:
            return self._order(sizes) <= _mixed_order(sizes, device)
        # One term's preconditioner is found once, and serves every λ and B. Each would factor anew.
        limit = limits.of(device)
        reused = sizes.solves > 1 and sizes.structure.terms == 1 and not sizes.uneven
        return self._order(sizes) <= (limit.normal_each if reused else limit.cholesky_each)

    def held(self, sizes: Sizes) -> int:
        order = self._order(sizes)
        if self.name == "thin":
            return order * sizes.rows * sizes.width
        return (self.turns or Turns()).matrices(sizes.tasks) * order**2

    def refusal(self, sizes: Sizes, device: Device) -> str | None:
        thin = self.name == "thin"
        return too_large(self._order(sizes), sizes, device, thin, 5 * thin * self.held(sizes))

    def factor(self, system: Any, key: Any) -> Factor:
        if self.turns is None:
            return FeatureCholesky() if self.in_features else ThinSpectrum.of(system)
        return FeatureEach(self.turns) if self.in_features else Mixed(self.turns, thin=True)


def _needs_each(sizes: Sizes) -> bool:
    """Whether independent tasks differ in more than K's eigendecomposition can allow for."""
    with_gaps = sizes.purpose == "inverse" and not sizes.complete
    return sizes.structure.independent and (sizes.structure.terms > 1 or with_gaps)


def _toll(name: str, sizes: Sizes) -> float:
    """One term has more accurate inverses than these, and keeps them while they are cheap."""
    return limits.CHEAP_WORK if name.startswith("each") and sizes.structure.terms == 1 else 0


def _cholesky_order(sizes: Sizes, device: Device) -> int:
    limit = limits.of(device)
    return limit.cholesky if sizes.solves == 1 else limit.cholesky_each


def _mixed_order(sizes: Sizes, device: Device) -> int:
    """The largest Cholesky factor to take for each task, where each has its own mix of kernels."""
    many = sizes.tasks > limits.FEW_TASKS
    return _cholesky_order(sizes, device) * (limits.MIXED_ORDER if many else 1)


def turns_for(order: int, sizes: Sizes, device: Device, reused: bool) -> Turns:
    """How the tasks' own factors share the memory. They are kept only if they are `reused`."""
    room = device.budget // (order**2 * sizes.itemsize)
    together = min(max(room // 8, 1), sizes.tasks) if order <= device.most_batched else 1
    return Turns(kept=reused and sizes.tasks <= room, together=together)
