"""The three criteria that judge a kernel and a λ."""

import jax.numpy as jnp
from jax import Array

from .._base.programs import program
from .._base.pytree import Node, take
from .._data.dataset import Dataset
from .._data.splits import Splits
from .._kernels.operator import Kernel, Separable
from .._ridge.arguments import Settings, shift_of, total_weight
from .._ridge.fit import fit_checked
from .._ridge.model import Model
from .._ridge.problem import Problem
from .._solvers.route import SolveInfo
from .evidence import negative_log_evidence, noise_terms
from .scores import loo_score, over_splits, pose_exactly, refit_scores


class Criterion(Node):
    # Whether the value is a logarithm, which Y's units only shift.
    logarithmic = False

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        raise NotImplementedError

    def holding_input(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> "Criterion":
        """The same criterion, faster, for separable kernels with this one's input kernel."""
        return self

    def model(self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> Model:
        """The fit to all the data."""
        return fit_checked(kernel, data, lam, settings)


class _Exact(Criterion):
    def of(self, problem: Problem, y: Array, shift: Array) -> tuple[Array, SolveInfo]:
        raise NotImplementedError

    def _simplest(self, problem: Problem, y: Array, shift: Array) -> "_Factored":
        return _Factored(self, problem, problem, y, jnp.zeros((), y.dtype))

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        shift = shift_of(total_weight(kernel, data), lam)
        return self.of(pose_exactly(kernel, data, shift, settings), data.Y, shift)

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

    def __call__(
        self, kernel: Kernel, data: Dataset, lam: Array, settings: Settings
    ) -> tuple[Array, SolveInfo]:
        assert isinstance(kernel, Separable)
        shift = shift_of(total_weight(kernel, data), lam)
        problem = self.problem.with_output(kernel.output._resolve(shift.dtype), shift)
        value, info = self.criterion.of(problem, self.y, shift)
        return value + self.offset, info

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

    def of(self, problem: Problem, y: Array, shift: Array) -> tuple[Array, SolveInfo]:
        return negative_log_evidence(problem, y, shift)

    def _simplest(self, problem: Problem, y: Array, shift: Array) -> _Factored:
        reduced, y = problem.reduced(y, shift)
        count, before = noise_terms(problem, shift)
        return _Factored(
            self, problem, reduced, y, (before - noise_terms(reduced, shift)[1]) / (2 * count)
        )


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
