"""Gram operators on entries. A solver sees a kernel only through this interface."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base.pytree import Node, static
from .._data.layouts import Tasks
from .._kernels.scalar import Rows, ScalarKernel
from .._kernels.task_matrix import TaskMatrix
from .matrix import KernelMatrix


class Gram(Node):
    """G, the kernel between all entries, observed or not. Flat indices run along the rows."""

    tasks: Tasks

    @property
    def independent(self) -> bool:
        """Whether G is zero between different tasks, by construction."""
        return False

    @property
    def separable(self) -> "SeparableGram | None":
        """Itself, if G is made of one K and one B."""
        return None

    @property
    def kronecker(self) -> "SeparableGram | None":
        """Itself, if G is K ⊗ B."""
        return self.separable if self.tasks.ids is None else None

    def matvec(self, C: Float[Array, "n k"]) -> Float[Array, "n k"]:
        raise NotImplementedError

    def diagonal(self) -> Float[Array, "n k"]:
        raise NotImplementedError

    def submatrix(self, i: Int[Array, " a"] | None, j: Int[Array, " b"]) -> Float[Array, "a b"]:
        """The columns j, at the entries i or at all."""
        raise NotImplementedError

    def cross(self, X: Float[Array, "a d"], C: Float[Array, "n k"]) -> Float[Array, "a m"]:
        """Σᵢ K(x, xᵢ)cᵢ at new inputs."""
        raise NotImplementedError

    def cross_at(self, X: Array, task: Int[Array, " a"], C: Array) -> Float[Array, "a 1"]:
        """`cross`, for one task a row."""
        return Tasks(task, self.tasks.count).gather(self.cross(X, C))


class SeparableGram(Gram):
    """C ↦ K C B, for tasks that share their inputs."""

    input: Any  # a KernelMatrix, or a DiagonalMatrix in its eigenbasis
    output: TaskMatrix

    @property
    def independent(self) -> bool:
        return self.output.is_diagonal

    @property
    def separable(self) -> "SeparableGram":
        return self

    def with_output(self, output: TaskMatrix) -> "SeparableGram":
        return self._replace(output=output)

    def matvec(self, C: Array) -> Array:
        return self.output.apply(self.input.matmul(C))

    def diagonal(self) -> Array:
        return self.input.diagonal()[:, None] * self.tasks.spread(self.output.diagonal())

    def submatrix(self, i: Array | None, j: Array) -> Array:
        rows, tasks = self.tasks.locate(j)
        if i is not None:
            at, of = self.tasks.locate(i)
            return self.input.submatrix(at, rows) * self.output.between(of, tasks)
        coupled = self.output.between(jnp.arange(self.tasks.count), tasks)
        return (self.input.submatrix(None, rows)[:, None] * coupled[None]).reshape(-1, len(j))

    def cross(self, X: Array, C: Array) -> Array:
        rows = self.input.kernel._embed(X)
        return self.output.apply(self.input.cross(rows, self.tasks.scatter(C)))


class _EntryKernel(ScalarKernel):
    """k(x, z)·B[s, t], a scalar kernel on pairs of an input and a task."""

    base: ScalarKernel
    output: TaskMatrix

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.base._block(a[0], b[0]) * self.output.between(a[1], b[1])


class PerTaskGram(SeparableGram):
    """Gᵢⱼ = k(xᵢ, xⱼ)·B[tᵢ, tⱼ]. A product costs n², not n²m."""

    joint: KernelMatrix
    memory: int = static()

    @classmethod
    def build(
        cls, tasks: Tasks, input: KernelMatrix, output: TaskMatrix, memory: int
    ) -> "PerTaskGram":
        joint = KernelMatrix(
            _EntryKernel(input.kernel, output), (input.rows, tasks.ids), input.mesh
        )
        if input.features is None:
            joint = joint.stored_within(memory, output.values.dtype.itemsize)
        return cls(tasks, input, output, joint, memory)

    def with_output(self, output: TaskMatrix) -> "PerTaskGram":
        return self.build(self.tasks, self.input, output, self.memory)

    def matvec(self, C: Array) -> Array:
        if (features := self.input.features) is None:
            return self.joint.matmul(C)
        return self.tasks.expand(features, self.output.apply(self.tasks.contract(features, C)))

    def submatrix(self, i: Array | None, j: Array) -> Array:
        return self.joint.submatrix(i, j)

    def cross_at(self, X: Array, task: Array, C: Array) -> Array:
        return self.joint.cross((self.input.kernel._embed(X), task), C)


class SumGram(Gram):
    terms: tuple[Gram, ...]

    def _sum(self, of: Callable[[Gram], Array]) -> Array:
        return reduce(jnp.add, map(of, self.terms))

    @property
    def independent(self) -> bool:
        return all(term.independent for term in self.terms)

    def matvec(self, C: Array) -> Array:
        return self._sum(lambda term: term.matvec(C))

    def diagonal(self) -> Array:
        return self._sum(lambda term: term.diagonal())

    def submatrix(self, i: Array | None, j: Array) -> Array:
        return self._sum(lambda term: term.submatrix(i, j))

    def cross(self, X: Array, C: Array) -> Array:
        return self._sum(lambda term: term.cross(X, C))

    def cross_at(self, X: Array, task: Array, C: Array) -> Array:
        return self._sum(lambda term: term.cross_at(X, task, C))
