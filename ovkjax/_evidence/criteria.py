"""The criteria that judge a kernel and a λ."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._base import devices
from .._base.programs import program
from .._base.pytree import Node, static, take
from .._data.dataset import Dataset
from .._data.splits import Splits
from .._gram.build import build
from .._kernels.operator import Kernel, Separable
from .._kernels.supplied import explaining
from .._ridge.arguments import Settings, shift_of, total_weight
from .._ridge.fit import fit_checked
from .._ridge.model import Model
from .._ridge.problem import Problem
from .._solvers import limits, policy
from .._solvers.route import SolveInfo
from .._solvers.sizes import Sizes
from .._solvers.system import DualSystem
from .._validation.scores import (
    loo_score,
    over_splits,
    pose_exactly,
    refit_scores,
    within_precision,
)
from .exact import negative_log_evidence, noise_terms
from .information import Worked, centered
from .probes import estimate, with_gradient


class Criterion(Node):
    # Whether the value is a logarithm, which Y's units only shift.
    logarithmic = False
    # Whether it is a user's, and so is minimised as it is.
    supplied = False

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        raise NotImplementedError

    @property
    def informed(self) -> bool:
        """Whether `examine` gives what the average information needs."""
        return False

    def examine(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo, Worked | None]:
        return *self(kernel, data, lam, settings), None

    def system(self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> DualSystem:
        """The system that it solves, storing nothing that a derivative would have to store too."""
        gram = build(kernel, data.X, data._layout, 0, settings.shards)
        shift = shift_of(total_weight(kernel, data), lam)
        return DualSystem.of(gram, data._weights, settings.intercept, shift)

    def holding_input(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> "Criterion":
        """The same criterion, faster, for separable kernels with this one's input kernel."""
        return self

    def model(self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> Model:
        """The fit to all the data."""
        return fit_checked(kernel, data, lam, settings)


class Supplied(Criterion):
    function: Callable[[Kernel, Dataset, Array], Any] = static()
    supplied = True

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        with explaining("The objective"):
            value = jnp.asarray(self.function(kernel, data, lam), lam.dtype)
        if value.ndim:
            raise ValueError(f"objective must return a scalar; got shape {value.shape}.")
        return value, SolveInfo(jnp.isfinite(value), jnp.zeros_like(value), jnp.int32(0))


class _Exact(Criterion):
    def of(self, problem: Problem, y: Array, shift: Array) -> tuple[Array, SolveInfo]:
        raise NotImplementedError

    def _simplest(self, problem: Problem, y: Array, shift: Array) -> "_Factored":
        return _Factored(self, problem, problem, y, jnp.zeros((), y.dtype))

    def worked(self, problem: Problem, y: Array, shift: Array) -> Worked | None:
        return None

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        shift = shift_of(total_weight(kernel, data), lam)
        problem = pose_exactly(kernel, data, shift, settings)
        value, info = self.of(problem, data.Y, shift)
        # A search, which calls `examine`, is still served by a gradient that is a few percent off.
        return within_precision(value, problem, shift), info

    def examine(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo, Worked | None]:
        shift = shift_of(total_weight(kernel, data), lam)
        posed = pose_exactly(kernel, data, shift, settings), data.Y, shift
        return *self.of(*posed), self.worked(*lax.stop_gradient(posed))

    def holding_input(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> Criterion:
        shift = shift_of(total_weight(kernel, data), lam)
        return self._simplest(pose_exactly(kernel, data, shift, settings), data.Y, shift)


class _Factored(Criterion):
    """An exact criterion with K factored already."""

    criterion: _Exact
    whole: Problem
    problem: Problem  # the same, or its reduction to K's eigenbasis
    y: Array
    offset: Array

    @property
    def informed(self) -> bool:
        return self.criterion.informed

    def _posed(self, kernel: Kernel, data: Dataset, lam: Array) -> tuple[Problem, Array, Array]:
        assert isinstance(kernel, Separable)
        shift = shift_of(total_weight(kernel, data), lam)
        return self.problem.with_output(kernel.output._resolve(shift.dtype), shift), self.y, shift

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        value, info = self.criterion.of(*self._posed(kernel, data, lam))
        return value + self.offset, info

    def examine(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo, Worked | None]:
        posed = self._posed(kernel, data, lam)
        value, info = self.criterion.of(*posed)
        return value + self.offset, info, self.criterion.worked(*lax.stop_gradient(posed))

    def system(self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> DualSystem:
        problem, _, shift = self._posed(kernel, data, lam)
        return problem.on_entries(shift)

    def model(self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> Model:
        if settings.route(self.whole.gram, self.whole.weights).in_features:  # more accurate
            return super().model(kernel, data, lam, settings)
        return _refit(self.whole, kernel, data, lam)


@program
def _refit(problem: Problem, kernel: Separable, data: Dataset, lam: Array) -> Model:
    shift = shift_of(total_weight(kernel, data), lam)
    problem = problem.with_output(kernel.output._resolve(shift.dtype), shift)
    return Model._of(kernel, data, lam, problem.solve(data.Y, shift))


class Evidence(_Exact):
    logarithmic = True

    @property
    def informed(self) -> bool:
        return True

    def of(self, problem: Problem, y: Array, shift: Array) -> tuple[Array, SolveInfo]:
        return negative_log_evidence(problem, y, shift)

    def examine(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo, Worked]:
        shift = shift_of(total_weight(kernel, data), lam)
        posed = pose_exactly(kernel, data, shift, settings), data.Y, shift
        worked = self.worked(*lax.stop_gradient(posed))
        return *negative_log_evidence(*posed, worked.inverse), worked

    def worked(self, problem: Problem, y: Array, shift: Array) -> Worked:
        inverse, y = problem.inverse(shift), centered(problem.on_entries(shift), y)[0]
        coef, zero = problem.solve(y, shift, None, inverse).coef, jnp.zeros((), y.dtype)
        return Worked(problem, inverse, shift, y, coef, zero, zero, _at_once(problem))

    def _simplest(self, problem: Problem, y: Array, shift: Array) -> _Factored:
        reduced, y = problem.reduced(y, shift)
        count, before = noise_terms(problem, shift)
        return _Factored(
            self, problem, reduced, y, (before - noise_terms(reduced, shift)[1]) / (2 * count)
        )


class ProbedEvidence(Criterion):
    """The estimate by conjugate gradients. With `rough`, solves are only as accurate as comparing
    kernels needs."""

    probes: int = static()
    rough: bool = static(default=False)

    logarithmic = True

    @property
    def informed(self) -> bool:
        return True

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        return self.examine(kernel, data, lam, settings)[:2]

    def examine(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo, Worked]:
        system = self.system(kernel, data, lam, settings)
        kernel, held, shift = lax.stop_gradient((kernel, data, system.shift))
        use = {"purpose": "entries", "solves": self.probes, "local": True}
        problem = settings.pose(settings.gram(kernel, held), held._weights, shift, **use)
        if self.rough and settings.options.tol is None:
            problem = problem.aiming_at(limits.RANKING)
        inverse, batch = problem.inverse(shift), _at_once(problem)
        found = estimate(problem, inverse, held.Y, shift, self.probes, batch)
        y, variance = centered(problem.on_entries(shift), held.Y)[0], 1 / found.count / self.probes
        worked = Worked(problem, inverse, shift, y, found.solved[0], found.error, variance, batch)
        return with_gradient(batch, system, data.Y, found), found.info, worked

    def model(self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> Model:
        return fit_checked(kernel, data, lam, settings, local=True)


def _at_once(problem: Problem) -> int:
    sizes = Sizes.of(problem.gram, problem.weights, problem.intercept)
    return policy.solves_at_once(sizes, devices.current())


class LeaveOneOut(_Exact):
    def of(self, problem: Problem, y: Array, shift: Array) -> tuple[Array, SolveInfo]:
        score = loo_score(problem, y, shift)
        return score.mean(), score.info


class Holdout(Criterion):
    splits: Splits

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        n = total_weight(kernel, data)
        scores = over_splits(
            lambda train, test: refit_scores(kernel, train, test, n, lam[None], settings),
            self.splits,
            data,
        )
        return scores.mean()[0], take(scores.info, 0)
