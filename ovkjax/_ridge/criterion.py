"""What judges a kernel and a λ, and the part that all exact criteria share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from .._base import checks
from .._base.autodiff import derivative_if, deviation
from .._base.programs import program
from .._base.pytree import Node, static
from .._data.dataset import Dataset
from .._data.names import Names
from .._data.origin import uncentered
from .._gram.build import gram_of
from .._gram.noise import NoisyGram
from .._gram.semidefinite import whole_conditions
from .._kernels.operator import Kernel
from .._kernels.supplied import explaining
from .._solvers.exact.inverse import rounding_of
from .._solvers.options import Direct
from .._solvers.route import SolveInfo
from .._solvers.system import DualSystem, Inverse
from .arguments import Settings
from .fit import fit_checked
from .model import Model
from .noise import Uncorrelated, uncorrelated
from .problem import Problem

# With a larger relative error in the inverse, a gradient may be off by 5%, and is NaN.
_MOST_ROUNDING = 0.02
# How a problem is used if K is factored once for many steps.
HELD: dict[str, Any] = {"solves": 2}


class Case(NamedTuple):
    """What is judged."""

    kernel: Kernel
    data: Dataset
    lam: Array
    settings: Settings

    @property
    def shift(self) -> Array:
        return self.data._shift(self.lam)

    def uncorrelated(self) -> tuple["Case", Uncorrelated]:
        """A case with the same evidence whose λ is no matrix, and the way back from it."""
        plain = uncorrelated(self.kernel, self.data, self.lam, self.settings.intercept)
        return Case(plain.kernel, plain.data, plain.lam, self.settings), plain

    @property
    def plain(self) -> "Case":
        return self.uncorrelated()[0]


class Examined(NamedTuple):
    value: Array
    info: SolveInfo
    worked: Any = None  # what the average information needs, from an `informed` criterion


class Criterion(Node):
    # Whether the value is a logarithm, which Y's units only shift.
    logarithmic = False
    # Whether it is a user's, and so is minimised as it is.
    supplied = False
    informed = False

    @property
    def use(self) -> dict[str, Any] | None:
        """How it uses its problem, in the words of `padded`. None if it takes no padding."""
        return None

    def examine(self, case: Case) -> Examined:
        """For a search, which is still served by a gradient that is a few percent off."""
        raise NotImplementedError

    def __call__(self, case: Case) -> tuple[Array, SolveInfo]:
        return self.examine(case)[:2]

    def prepared(self, case: Case) -> Self:
        """The same criterion, with the work done that serves every case like this one."""
        raise NotImplementedError

    def system(self, case: Case) -> DualSystem:
        """The system that it solves, storing nothing that a derivative would have to store too.
        The case must be plain."""
        kernel, data, _, settings = case
        gram = gram_of(kernel, data, 0, settings.shards)
        return DualSystem.of(gram, data._weights, settings.intercept, case.shift)

    def moving_system(self, case: Case) -> DualSystem:
        """The plain case's system, whose outputs stay the same combinations while λ moves."""
        if case.lam.ndim < 2:
            return self.system(case)
        held, plain = case._replace(lam=lax.stop_gradient(case.lam)).uncorrelated()
        system, change = self.system(held), deviation(case.data._covariance(case.shift))
        change = plain.targets(plain.targets(change).T)
        return system._replace(gram=NoisyGram.of(system.gram, system.weights.rows, change))

    def model(self, case: Case, data: Dataset) -> Model:
        """The fit to `data`, which the case holds with padding."""
        return fit_checked(case.kernel, data, case.lam, case.settings)


class Supplied(Criterion):
    function: Callable[[Kernel, Dataset, Array], Any] = static()
    # The function gets the data as they were given: with these names, and from zero.
    names: tuple[Names, Names] = static()
    origin: Any
    supplied = True

    def examine(self, case: Case) -> Examined:
        data = case.data._replace(_input_names=self.names[0], _output_names=self.names[1])
        if self.origin is not None:
            X, rest = uncentered(data.X, self.origin)
            data = data._replace(X=X, _rest=rest)
        with explaining("The objective"):
            value = jnp.asarray(self.function(case.kernel, data, case.lam), case.lam.dtype)
        if value.ndim:
            raise ValueError(f"objective must return a scalar; got shape {value.shape}.")
        return Examined(value, SolveInfo(jnp.isfinite(value), jnp.zeros_like(value), jnp.int32(0)))


class Held(NamedTuple):
    """A problem whose K is factored, and the one that stands in for it, which may be smaller."""

    whole: Problem
    problem: Problem
    y: Array
    offset: Any = 0  # of the whole problem's value from this one's


class ExactCriterion(Criterion):
    held: Held | None = None

    @property
    def use(self) -> dict[str, Any] | None:
        return {"purpose": "inverse"}

    def of(self, problem: Problem, y: Array, inverse: Any, plain: Uncorrelated) -> Examined:
        raise NotImplementedError

    def hold(self, problem: Problem, y: Array, shift: Array) -> Held:
        return Held(problem, problem, y)

    def prepared(self, case: Case) -> Self:
        """The same criterion, faster, for separable kernels with this one's input kernel."""
        plain = case.plain
        problem = pose_exactly(plain.kernel, plain.data, plain.shift, plain.settings, **HELD)
        return self._replace(held=self.hold(problem, case.data.Y, plain.shift))

    def _examine(self, case: Case) -> tuple[Examined, DualSystem, Any]:
        case, plain = case.uncorrelated()
        if self.held is None:
            problem = pose_exactly(case.kernel, case.data, case.shift, case.settings)
            y, offset = case.data.Y, 0
        else:
            problem = _with_output(self.held.problem, case)
            y, offset = plain.targets(self.held.y), self.held.offset
        inverse = problem.inverse(case.shift)
        found = self.of(problem, y, inverse, plain)
        return found._replace(value=found.value + offset), problem.on_entries(case.shift), inverse

    def examine(self, case: Case) -> Examined:
        return self._examine(case)[0]

    def __call__(self, case: Case) -> tuple[Array, SolveInfo]:
        (value, info, _), system, inverse = self._examine(case)
        return derivative_if(_is_precise, (system, inverse), value), info

    def system(self, case: Case) -> DualSystem:
        if self.held is None:
            return super().system(case)
        return _with_output(self.held.problem, case).on_entries(case.shift)

    def model(self, case: Case, data: Dataset) -> Model:
        if self.held is None or not serves_fit(self.held.whole, case.settings):
            return super().model(case, data)
        return _refit(self.held.whole, case)._without_padding(data, case.data)


def _is_precise(inputs: tuple[DualSystem, Inverse]) -> Array:
    return rounding_of(*inputs) <= _MOST_ROUNDING


def _with_output(problem: Problem, case: Case) -> Problem:
    output = case.kernel._separable_terms[0].output
    return problem.with_output(output._resolve(case.lam.dtype), case.shift)


@program
def _refit(problem: Problem, case: Case) -> Model:
    case, plain = case.uncorrelated()
    solution = _with_output(problem, case).solve(case.data.Y, case.shift)
    return plain.restored(Model._of(case.kernel, case.data, case.lam, solution))


def serves_fit(problem: Problem, settings: Settings) -> bool:
    """Whether its solution is as accurate as `fit`'s, which it is not if that is on features."""
    return not settings.route(problem.gram, problem.weights).in_features


def check_exact(settings: Settings, what: str) -> None:
    if not settings.loss._is_squared:
        raise ValueError(f"{what} is exact only for the squared loss. Validate on folds instead.")
    if settings.options.method not in ("auto", "direct"):
        raise ValueError(
            f"{what} needs an exact factorisation, which {type(settings.solver).__name__} does not "
            "have. Leave out solver=, or validate on folds or a hold-out set instead."
        )


def pose_exactly(
    kernel: Kernel, data: Dataset, shift: Array, settings: Settings, **use: Any
) -> Problem:
    settings = settings._replace(solver=Direct())
    gram, weights = settings.gram(kernel, data), data._weights
    rows = checks.poison(weights.rows, whole_conditions(kernel, gram.noiseless, weights, shift))
    return settings.pose(gram, weights._replace(rows=rows), shift, purpose="inverse", **use)
