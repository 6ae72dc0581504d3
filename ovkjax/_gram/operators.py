"""Gram operators on entries. A solver sees a kernel only through this interface."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base.pytree import Node, static
from .._base.sharding import Shards
from .._data.grid import Grid
from .._data.layouts import Layout, PerTask
from .._kernels.scalar import Rows, ScalarKernel
from .._kernels.task_matrix import Blocks, TaskMatrix
from .features import FeatureMap, PerTaskFeatures, StoredFeatures
from .matrix import Gridded, KernelMatrix


class Structure(NamedTuple):
    """What is known of an operator by construction, for the policy to choose by.

    Attributes:
        kronecker: whether G is K ⊗ B.
        independent: whether G is zero between different tasks.
        features: how many `features()` has, or zero if the operator offers none.
        stored: whether a product reads the kernel from memory, and does not compute it.
        identity: whether B is the identity, in every term.
        terms: how many kernels it is the sum of.
        grid: its form on a grid, if every term has one or else has few features.
    """

    kronecker: bool = False
    independent: bool = False
    features: int = 0
    stored: bool = False
    identity: bool = False
    terms: int = 1
    grid: Gridded | None = None


class Gram(Node):
    """G, the kernel between all entries, observed or not. Flat indices run along the rows."""

    layout: Layout

    @property
    def structure(self) -> Structure:
        return Structure()

    @property
    def shards(self) -> Shards:
        raise NotImplementedError

    def parts(self) -> tuple[Any, TaskMatrix]:
        """K and B, of an operator that is made of one of each."""
        raise ValueError("This needs one Separable kernel, whose tasks share a feature space.")

    def with_output(self, output: TaskMatrix) -> "Gram":
        """Such an operator with another B."""
        raise NotImplementedError

    def summands(self) -> tuple["Gram", ...]:
        """The operators that this one is the sum of, which may be only itself."""
        return (self,)

    def features(self) -> FeatureMap:
        raise NotImplementedError

    def stored_features(self) -> Float[Array, "n p"]:
        """Φ, of an operator whose terms all have finitely many features."""
        return jnp.hstack([term.parts()[0].features for term in self.summands()])

    def outputs(self) -> Blocks:
        """The B that goes with each of `features()`."""
        terms = self.summands()
        sizes = tuple(term.structure.features for term in terms)
        return Blocks(tuple(term.parts()[1] for term in terms), sizes)

    @property
    def noiseless(self) -> "Gram":
        """The kernel's own part, if it also holds some of the noise."""
        return self

    def on_entries(self) -> "Gram":
        """The operator whose products on entries agree with `features()`."""
        return self

    def matvec(self, C: Float[Array, "n k"]) -> Float[Array, "n k"]:
        raise NotImplementedError

    def diagonal(self) -> Float[Array, "n k"]:
        raise NotImplementedError

    def coordinates(self) -> Float[Array, "n q"]:
        """A point for each row, which lies close to those that the kernel ties it to."""
        raise NotImplementedError

    def submatrix(self, i: Int[Array, " a"] | None, j: Int[Array, " b"]) -> Float[Array, "a b"]:
        """The columns j, at the entries i or at all."""
        raise NotImplementedError

    def among(self, index: Int[Array, " e"]) -> Float[Array, "e e"]:
        """G at some entries. If they are all, they must be in order."""
        return self.submatrix(index, index)

    def cross(self, X: Float[Array, "a d"], C: Float[Array, "n k"]) -> Float[Array, "a m"]:
        """Σᵢ K(x, xᵢ)cᵢ at new inputs."""
        raise NotImplementedError

    def cross_at(self, X: Array, task: Int[Array, " a"], C: Array) -> Float[Array, "a 1"]:
        """`cross`, for one task a row."""
        return PerTask(self.layout.count, task).gather(self.cross(X, C))


class SeparableGram(Gram):
    """C ↦ K C B, for tasks that share their inputs."""

    input: Any  # a KernelMatrix, or a DiagonalMatrix in its eigenbasis
    output: TaskMatrix

    @property
    def structure(self) -> Structure:
        features = self.input.features
        p = 0 if features is None else features.shape[1]
        B, grid = self.output, self.input.gridded
        stored = self.input.values is not None or grid is not None
        return Structure(True, B.is_diagonal, p, stored, B.is_identity, grid=grid)

    @property
    def shards(self) -> Shards:
        return self.input.shards

    def parts(self) -> tuple[Any, TaskMatrix]:
        return self.input, self.output

    def features(self) -> FeatureMap:
        return StoredFeatures(self.layout, self.input.features)

    def with_output(self, output: TaskMatrix) -> "SeparableGram":
        return self._replace(output=output)

    def matvec(self, C: Array) -> Array:
        return self.output.apply(self.input.matmul(C))

    def diagonal(self) -> Array:
        return self.input.diagonal()[:, None] * self.layout.spread(self.output.diagonal())

    def coordinates(self) -> Array:
        return self.input.kernel._coordinates(self.input.rows)

    def submatrix(self, i: Array | None, j: Array) -> Array:
        rows, tasks = self.layout.locate(j)
        if i is not None:
            at, of = self.layout.locate(i)
            return self.input.submatrix(at, rows) * self.output.between(of, tasks)
        coupled = self.output.between(jnp.arange(self.layout.count), tasks)
        return (self.input.submatrix(None, rows)[:, None] * coupled[None]).reshape(-1, len(j))

    def cross(self, X: Array, C: Array, grid: Grid | None = None) -> Array:
        return self.output.apply(self.input.towards(X, self.layout.scatter(C), grid))


class _EntryKernel(ScalarKernel):
    """k(x, z)·B[s, t], a scalar kernel on pairs of an input and a task."""

    base: ScalarKernel
    output: TaskMatrix

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.base._block(a[0], b[0]) * self.output.between(a[1], b[1])


class PerTaskGram(SeparableGram):
    """Gᵢⱼ = k(xᵢ, xⱼ)·B[tᵢ, tⱼ]. A product costs n², not n²m."""

    layout: PerTask
    joint: KernelMatrix
    memory: int = static()

    @classmethod
    def build(
        cls, layout: PerTask, input: KernelMatrix, output: TaskMatrix, memory: int
    ) -> "PerTaskGram":
        joint = KernelMatrix(
            _EntryKernel(input.kernel, output), (input.rows, layout.ids), input.shards
        )
        if input.features is None and input.gridded is None:
            joint = joint.stored_within(memory, output.values.dtype.itemsize)
        return cls(layout, input, output, joint, memory)

    @property
    def structure(self) -> Structure:
        stored = self.joint.values is not None or self.input.gridded is not None
        return super().structure._replace(kronecker=False, stored=stored)

    def features(self) -> FeatureMap:
        return PerTaskFeatures(self.layout, self.input.features)

    def with_output(self, output: TaskMatrix) -> "PerTaskGram":
        return self.build(self.layout, self.input, output, self.memory)

    def matvec(self, C: Array) -> Array:
        if self.input.gridded is not None:
            return self.layout.gather(super().matvec(self.layout.scatter(C)))
        if (features := self.input.features) is None:
            return self.joint.matmul(C)
        return self.layout.expand(features, self.output.apply(self.layout.contract(features, C)))

    def submatrix(self, i: Array | None, j: Array) -> Array:
        return self.joint.submatrix(i, j)

    def among(self, index: Array) -> Array:
        whole = len(index) == self.joint.size and self.joint.values is not None
        return self.joint.dense() if whole else super().among(index)

    def cross_at(self, X: Array, task: Array, C: Array) -> Array:
        if self.input.gridded is not None:
            return super().cross_at(X, task, C)
        return self.joint.cross((self.input.kernel._embed(X), task), C)


def _on_one_grid(terms: list[Structure]) -> Gridded | None:
    grids = [term.grid for term in terms if term.grid]
    if not grids or not all(term.grid or term.features for term in terms):
        return None
    products, work = sum(grid.products for grid in grids), sum(grid.work for grid in grids)
    return Gridded(grids[0].sides, max(grid.padded for grid in grids), products, work)


class SumGram(Gram):
    terms: tuple[Gram, ...]

    def _sum(self, of: Callable[[Gram], Array]) -> Array:
        return reduce(jnp.add, map(of, self.terms))

    @property
    def structure(self) -> Structure:
        each = [term.structure for term in self.terms]
        stored = all(one.stored or one.features for one in each)
        return Structure(
            independent=all(one.independent for one in each),
            features=self._width([one.features for one in each]),
            stored=stored,
            identity=all(one.identity for one in each),
            terms=len(each),
            grid=_on_one_grid(each),
        )

    def _width(self, features: list[int]) -> int:
        narrow = all(features) and sum(features) < self.terms[0].parts()[0].size
        return sum(features) if narrow else 0

    def summands(self) -> tuple[Gram, ...]:
        return self.terms

    def features(self) -> FeatureMap:
        first, *others = (term.features() for term in self.terms)
        return first.beside(*others)

    @property
    def shards(self) -> Shards:
        return self.terms[0].shards

    def matvec(self, C: Array) -> Array:
        return self._sum(lambda term: term.matvec(C))

    def diagonal(self) -> Array:
        return self._sum(lambda term: term.diagonal())

    def coordinates(self) -> Array:
        return jnp.hstack([term.coordinates() for term in self.terms])

    def submatrix(self, i: Array | None, j: Array) -> Array:
        return self._sum(lambda term: term.submatrix(i, j))

    def cross(self, X: Array, C: Array) -> Array:
        return self._sum(lambda term: term.cross(X, C))

    def cross_at(self, X: Array, task: Array, C: Array) -> Array:
        return self._sum(lambda term: term.cross_at(X, task, C))
