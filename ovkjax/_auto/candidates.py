"""The kernels that the estimators try, and their tuning by the search that `tune` uses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.linalg import sqrt
from .._kernels.columns import Columns
from .._kernels.distance import absolute_distance, squared_distance
from .._kernels.dot import Linear
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.scalar import per_input
from .._kernels.stationary import RBF, Laplacian, Matern, Radial
from .._tuning.prior import Prior
from .._tuning.quiet import most_probable
from .._tuning.transforms import free_size, is_input, nodes_of, parameters
from .members import matrix_of
from .rows import Rows
from .units import BENT, PLAIN, RANGES, RANKS


class Shape(NamedTuple):
    """A stationary kernel, how it sees the inputs, and its lengthscales over the first kernel's,
    given how many inputs matter."""

    make: Callable[[Any], Radial]
    view: str
    stretch: Callable[[float], float]


_MATERN = partial(Matern, nu=1.5)
# The first one chooses the coupling and the targets' transform for all. Inputs that share one
# lengthscale take the last two beside it, which need no differences between rows.
SHAPES = {
    "Matérn-3/2 on asinh of inputs": Shape(_MATERN, BENT, lambda inputs: 1),
    "Matérn-1/2": Shape(partial(Matern, nu=0.5), PLAIN, lambda inputs: 3),
    "RBF": Shape(RBF, PLAIN, lambda inputs: 0.6),
    "Laplacian on asinh of inputs": Shape(Laplacian, BENT, lambda inputs: 2 * inputs**0.5),
    "Laplacian on ranks": Shape(Laplacian, RANKS, lambda inputs: 2 * inputs**0.5),
    "Matérn-3/2 on ranges": Shape(_MATERN, RANGES, lambda inputs: 1),
    "RBF on ranges": Shape(RBF, RANGES, lambda inputs: 0.6),
}
_MAKERS = list(dict.fromkeys(shape.make for shape in SHAPES.values()))
# The least and the greatest variance of the noise, for targets of variance one, and the start.
_NOISES, _NOISE = (1e-7, 1e4), 0.1
_MAX_RANK = 8
# A logarithm that switches its term off.
_OFF = -40
# Of standardised inputs.
_SHORT = 0.5
# Among more inputs than this, no rows lie close enough to show a short lengthscale.
_SEARCHED = 8
# Each input has a lengthscale, unless a kernel matrix would take more differences than this. Labels
# are not Gaussian, and their evidence misjudges more inputs than the second number.
_MOST_DIFFERENCES, _OF_LABELS = 1e8, 32
# The prior's deviation of a lengthscale's logarithm from the others': at most the first, and the
# second over the root of their number.
_RELEVANCE = 1.5, 4.0


class _AnyShape(Radial):
    """The shape at a traced place, so that all share their programs."""

    place: Any = 0

    def _block(self, a: Any, b: Any) -> Any:
        return _any_block(self.place, 1 / per_input(self.lengthscale, a, "lengthscale"), a, b)


@jax.jit
def _any_block(place: Any, scale: Any, a: Any, b: Any) -> Any:
    """Each of `_MAKERS` is (1 + s)exp(-s) or exp(-s), for its own distance s."""
    kinds = squared_distance, partial(squared_distance, exact=True), absolute_distance
    # Or a gradient would fill in what the other distances keep for theirs.
    measure = jax.checkpoint(partial(jax.lax.switch, jnp.array([0, 1, 0, 2])[place], kinds))
    total = measure(a, b, scale)
    s = jnp.array([3**0.5, 1, 0.5, 1])[place] * jnp.where(place < 2, sqrt(total), total)
    return (1 + (place == 0) * s) * jnp.exp(-s)


def _is_curve(node: Any) -> bool:
    return isinstance(node, Radial)


def _with_curves(kernel: Kernel, make: Callable[[Any], Radial]) -> Kernel:
    def swapped(node: Any) -> Any:
        return make(node.lengthscale) if _is_curve(node) else node

    return jax.tree.map(swapped, kernel, is_leaf=_is_curve)


class Candidate(NamedTuple):
    """A kernel for some standardised rows, with each task's noise, nλ.

    Attributes:
        pooled: whether tasks are too small for a scale, a noise level and an intercept of their
            own. X then ends in a column of ones, through which their offsets are shrunk.
        targets: how many each task has. Task t's target j counts as the task t·targets + j.
        dense: whether gaps make every solve a dense one, so that a second term adds little work.
    """

    kernel: Kernel
    noise: np.ndarray
    pooled: bool
    targets: int
    coupling: str = "independent"
    shape: str = next(iter(SHAPES))
    dense: bool = False

    @classmethod
    def first(cls, rows: Rows, pooled: bool, targets: int, labels: bool = False) -> "Candidate":
        """Independent tasks, under the first shape plus a linear kernel."""
        (n, d), m = rows.X.shape, rows.num_tasks
        each = n * n * d <= _MOST_DIFFERENCES and not (labels and d > _OF_LABELS)
        curve = next(iter(SHAPES.values())).make(np.full(d if each else (), d**0.5))
        k = curve + Linear(d**0.5)
        if pooled:
            k += Columns(Linear(1.0), -1)
        levels = targets if pooled else m
        B = OutputKernel.from_diagonal(np.ones(levels)) if levels > 1 else OutputKernel.identity(1)
        if pooled:
            tasks = OutputKernel.identity(m // targets)
            B = OutputKernel.kron(tasks, B) if targets > 1 else tasks
        return cls(Separable(k, B), np.full(m if levels > 1 else (), _NOISE), pooled, targets)

    @property
    def intercept(self) -> Any:
        return "shared" if self.pooled else True

    @property
    def has_neighbors(self) -> bool:
        """Among so many inputs that they share a lengthscale, no row is near enough to another
        for the evidence by neighbours, and a sample tells that one number well."""
        return bool(curve_of(self.kernel).lengthscale.ndim)

    @property
    def other_shapes(self) -> list[str]:
        names = list(SHAPES)
        return names[1:-2] if self.has_neighbors else names[-2:]

    def coupled(self, coupling: str, rows: Rows, edges: np.ndarray | None) -> "Candidate":
        """With a start at which the tasks share about half of their variance."""
        kernel: Any = self.kernel
        tasks, sizes = rows.num_tasks // self.targets, matrix_of(kernel.output).diagonal()
        if coupling == "learned":
            factor = np.sqrt(sizes / 2)[:, None] * _leading_directions(rows)
            B = OutputKernel.from_factor(factor, sizes / 2)
        elif edges is None or coupling == "mean":
            B = OutputKernel.mean_coupled(tasks, 1.0, 1 / tasks)
        else:
            B = OutputKernel.from_graph(edges / (edges.sum(1).mean() or 1), 0.5)
        if self.targets > 1:
            B = OutputKernel.kron(B, OutputKernel.from_diagonal(sizes[: self.targets]))
        return self._replace(kernel=Separable(kernel.input, B), coupling=coupling)

    def with_own_terms(self, share: float = 0.25) -> "Candidate":
        """Each task adds a term of its own, with other lengthscales."""
        kernel: Any = self.kernel
        curve = curve_of(kernel)
        own = OutputKernel.from_diagonal(share * matrix_of(kernel.output).diagonal())
        # The longer of two scales is the easier to miss beside a short one, and the reverse.
        stretch = 10 if curve.lengthscale.min() < _SHORT else 1 / 4
        term = Separable(curve._replace(lengthscale=stretch * curve.lengthscale), own)
        return self._replace(kernel=kernel + term)

    def in_shape(self, shape: str, inputs: int) -> "Candidate":
        rates = np.broadcast_to(1 / curve_of(self.kernel).lengthscale, inputs)
        relevant = np.sum(rates) ** 2 / np.sum(rates**2)
        make, _, stretch = SHAPES[shape]
        kernel = _with_curves(self.kernel, lambda lengths: make(stretch(relevant) * lengths))
        return self._replace(kernel=kernel, shape=shape)

    @property
    def general(self) -> Kernel:
        """The same kernel, in a structure that the other candidates share, and so their programs.
        What this one lacks of that is zero."""
        kernel: Any = self.with_own_terms(0).kernel if self._lacks("1.") else self.kernel
        first, *others = kernel.terms
        if self._lacks("factor"):
            diagonal = first.output.parameters["diagonal"]
            factor = np.zeros((len(diagonal), min(len(diagonal), _MAX_RANK)))
            first = Separable(first.input, OutputKernel.from_factor(factor, diagonal))
        place = np.int32(_MAKERS.index(SHAPES[self.shape].make))
        return _with_curves(sum(others, first), partial(_AnyShape, place=place))

    def _lacks(self, name: str) -> bool:
        """Whether only the general kernel has a parameter of this name."""
        single = len(self.kernel.terms) == 1
        if name.startswith("1."):
            return single and self.dense
        free = self.coupling == "independent" and self.noise.ndim > 0 and not self.pooled
        return name.endswith("factor") and free and (single or self.dense)

    def particular(self, kernel: Kernel) -> Kernel:
        """From the general structure back to this one's."""
        first, *others = kernel._separable_terms.values()
        if self._lacks("factor") and "factor" in (parts := first.output.parameters):
            first = Separable(first.input, OutputKernel.from_diagonal(parts["diagonal"]))
        kernel = first if self._lacks("1.") else sum(others, first)
        return _with_curves(kernel, SHAPES[self.shape].make)

    def tuned(self, rows: Rows, afresh: bool = False, once: bool = False) -> "Candidate":
        """At the most probable parameters. `afresh`, a coarse search proposes another start. If
        rows of this size are tuned on only `once`, there is no program to share."""
        kernel = self.kernel if once else self.general
        names = [name for name in parameters(kernel) if not name.endswith((".c", "weights"))]
        searches = rows.X.shape[1] <= _SEARCHED and not once
        kernel, noise = self._search(kernel, [*names, "lam"], rows, afresh if searches else None)
        return self._replace(kernel=self.particular(kernel), noise=noise)

    def retuned(self, rows: Rows) -> Kernel:
        """With lengthscales that only these rows have told apart. B and the noise are held."""

        def evened(node: Any) -> Any:
            logs = np.log(node.lengthscale)
            return node._replace(lengthscale=np.exp(0 * logs + logs.mean()))

        kernel = jax.tree.map(
            lambda node: evened(node) if _is_curve(node) else node, self.kernel, is_leaf=_is_curve
        )
        return self._search(kernel, [*filter(is_input, parameters(kernel))], rows, None)[0]

    def _search(self, kernel: Kernel, names: list[str], rows: Rows, afresh: bool | None) -> Any:
        if rows.num_tasks == 1:  # as entries it takes a Cholesky factor, not eigenvectors
            rows = rows._replace(task=np.zeros(rows.size, int))
        prior, n = self._prior(kernel, sorted(names), rows), rows.weights.sum()
        problem = kernel, rows.dataset(), np.asarray(self.noise / n), self.intercept
        kernel, lam = jax.device_get(most_probable(*problem, tuple(names), prior, afresh))
        return kernel, lam * n

    def _prior(self, kernel: Kernel, names: list[str], rows: Rows) -> Prior:
        """On the free parameters, which are logarithms but for B's factor."""
        nodes, known, d = nodes_of(kernel), parameters(kernel), rows.X.shape[1]
        usual, columns = np.log(d) / 2, []
        for group, name in enumerate(names):
            # The mean, the deviation, the bounds, and the group about whose own mean it lies.
            if name == "lam":
                size, bounds = self.noise.size, np.log(_NOISES) - np.log(rows.weights.sum())
                alike = len(names) + np.arange(size) % self.targets
                row: Any = (0, 0.3, *bounds, alike) if self.pooled else (0, 2, *bounds, group)
            else:
                size, owner = free_size(*known[name]), nodes[name.rpartition(".")[0] + "."]
                if isinstance(owner, Radial):
                    deviation = min(_RELEVANCE[0], _RELEVANCE[1] / d**0.5)
                    row = 0, deviation, usual - 12, 2 * usual + 8, group
                elif isinstance(owner, Linear):
                    row = usual, 2, -3, usual + 6, -1
                else:
                    row = (0, 1, -10, 10, -1) if name.endswith("factor") else (0, 3, -14, 8, -1)
            free = not self._lacks(name)
            if not free and name.endswith("diagonal"):
                row = _OFF, *row[1:]
            columns.append([np.broadcast_to(value, size) for value in (*row, free)])
        mean, deviation, low, high, groups, moves = np.hstack(columns)
        return Prior(mean, deviation**-2, low, high, moves > 0, groups.astype(int))


def curve_of(kernel: Kernel) -> Radial:
    """The first stationary kernel in it."""
    return next(node for node in nodes_of(kernel).values() if isinstance(node, Radial))


def _leading_directions(rows: Rows) -> np.ndarray:
    """A factor of the targets' correlations. Tasks with rows of their own are taken to be alike."""
    similarity = np.ones((rows.num_tasks,) * 2)
    if rows.task is None:
        Y, seen = np.nan_to_num(rows.Y), rows.observed.astype(float)
        similarity = Y.T @ Y / np.maximum(seen.T @ seen, 1)
    values, vectors = np.linalg.eigh(similarity)
    # A column of zeros has no gradient, and would stay so.
    return (vectors * np.sqrt(np.maximum(values, 0.05)))[:, -_MAX_RANK:]
