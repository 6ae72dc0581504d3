"""From a kernel and data to their Gram operator."""

from collections.abc import Iterator
from functools import partial
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .._base import checks
from .._base.devices import budget, current, read_memory, require_room
from .._base.programs import program
from .._base.pytree import Node, cast
from .._base.sharding import WHOLE, Shards
from .._data.arrays import check_rounding
from .._data.dataset import Dataset
from .._data.grid import Grid
from .._data.layouts import Layout, PerTask
from .._data.origin import centered, origin_of
from .._kernels.closures import with_closures
from .._kernels.custom import input_shape, shaped
from .._kernels.operator import Kernel
from .._kernels.task_matrix import TaskMatrix
from .blocks import BlockGram
from .gridded import common_groups, on_grid
from .matrix import KernelMatrix
from .noise import NoisyGram
from .operators import Gram, PerTaskGram, SeparableGram, SumGram
from .semidefinite import sample_conditions


def build(
    kernel: Kernel,
    X: Float[Array, "n d"],
    layout: Layout,
    memory: int = 0,
    shards: Shards = WHOLE,
    grid: Grid | None = None,
) -> Gram:
    """The operator, in X's precision, storing what fits in `memory` bytes on each device."""
    kernel, share = cast(kernel, X.dtype), memory // len(kernel.terms)
    matrices = {}
    for i, term in kernel._separable_terms.items():
        k = with_closures(term.input, X)
        matrices[i] = KernelMatrix(k, k._embed(X), shards)
    wide = {i: K for i, K in matrices.items() if grid is not None and K.features is None}
    if grid is not None and shards.count == 1:
        groups = common_groups([K.kernel for K in wide.values()], grid)
        matrices |= {i: on_grid(K, X, grid, groups, share, layout) for i, K in wide.items()}

    def of_term(i: int, term: Any) -> Gram:
        if i in matrices:
            return separable(layout, matrices[i], term.output._resolve(X.dtype), share)
        return BlockGram.build(layout, with_closures(term, X), X, share, shards)

    terms = tuple(starmap(of_term, enumerate(kernel.terms)))
    return terms[0] if len(terms) == 1 else SumGram(layout, terms)


def gram_of(kernel: Kernel, data: Dataset, memory: int = 0, shards: Shards = WHOLE) -> Gram:
    gram = build(kernel, data.X, data._layout, memory, shards, data._grid)
    return NoisyGram.of(gram, data.weights, data._noise)


def separable(layout: Layout, K: KernelMatrix, B: TaskMatrix, memory: int) -> Gram:
    if isinstance(layout, PerTask):
        return PerTaskGram.build(layout, K, B, memory)
    return SeparableGram(layout, K.stored_within(memory, B.values.dtype.itemsize), B)


def check_pair(kernel: Any, data: Any) -> None:
    """Raise unless this kernel can be used on these data."""
    if isinstance(kernel, Dataset):
        raise ValueError("The arguments are swapped: the kernel comes first, then the data.")
    if not isinstance(data, Dataset):
        raise ValueError(f"data must come from ovk.dataset(X, Y); got {type(data).__name__}.")
    if not isinstance(kernel, Kernel):
        raise ValueError(
            "kernel must be operator-valued, such as ovk.Separable(ovk.RBF(1.0), "
            f"ovk.OutputKernel.identity({data.num_tasks})); got {type(kernel).__name__}."
        )
    if data.X.ndim != 2:
        raise ValueError("This is a batch of data sets: call it under jax.vmap, or index it.")
    if data._shape and input_shape(kernel) != data._shape:
        raise ValueError(
            f"X must have shape (n, d) or (n,), but each input has shape {data._shape}. Flatten "
            f"them, or use ovk.Features(..., shape={data._shape})."
        )
    m = kernel._num_tasks(data.X.shape[1])
    if m != data.num_tasks:
        hint = "" if data.task is None else " If the last tasks have no rows, pass num_tasks=."
        raise ValueError(f"kernel has {m} tasks, but data has {data.num_tasks}.{hint}")
    checks.require(kernel._conditions())
    if not checks.is_traced(data):  # they may have been made under `jit`, which cannot raise
        checks.require(data._conditions())
    checks.require(kernel._input_conditions(data.X))
    if not checks.is_traced(kernel, data.X):
        checks.require(sample_conditions(kernel, data.X))


def origin_for(kernel: Kernel, data: Dataset) -> Any:
    """From where to measure inputs that are far from zero, or None. It warns if rounding blurs
    them even so."""
    if data._rest is None:
        return None
    anchored = kernel._anchored(data.X.shape[1])
    origin = origin_of(data.X, ~anchored)
    if not checks.is_traced(data.X, data._rest):
        exact = np.asarray(data.X, float) - origin[None] + np.asarray(data._rest)
        check_rounding(exact, centered(data.X, data._rest, origin), "X", moved=origin != 0)
    return None if anchored.all() else origin


def centered_for(kernel: Kernel, data: Dataset) -> Dataset:
    return data._from(origin_for(kernel, data))


def pair_conditions(kernel: Kernel, data: Dataset) -> Iterator[checks.Condition]:
    yield from kernel._conditions()
    yield from data._conditions()
    yield from sample_conditions(kernel, data.X)


class GramOperator(Node):
    """The kernel between the observed entries of a data set, as made by `gram`."""

    _gram: Gram
    _mask: Float[Array, "n k"]

    def matvec(self, C: Any) -> Array:
        """G applied to C, which is (n, m), or (n,) if each row has one target.

        Entries that are not observed count as zero, and are zero in the result.
        """
        C = C if isinstance(C, jax.Array) and jnp.isrealobj(C) else checks.read(C, "C")
        if C.shape != self._mask.shape and (*C.shape, 1) != self._mask.shape:
            raise ValueError(f"C must have the shape of Y, {self._mask.shape}; got {C.shape}.")
        return self._matvec(C)

    @program
    def _matvec(self, C: Array) -> Array:
        kept = jnp.where(self._mask == 0, 0, C.astype(self._mask.dtype).reshape(self._mask.shape))
        return (self._mask * self._gram.matvec(kept)).reshape(C.shape)

    @program
    def dense(self) -> Float[Array, "e e"]:
        """The matrix for which `dense() @ C.ravel()` is `matvec(C).ravel()`."""
        mask = self._mask.ravel()
        require_room("The Gram matrix", mask.shape * 2, mask.dtype, 2, "Use .matvec.")
        return mask[:, None] * self._gram.submatrix(None, jnp.arange(len(mask))) * mask[None]


def gram(kernel: Kernel, data: Dataset, *, memory: int | None = None) -> GramOperator:
    """The Gram operator, with `.matvec(C)` and `.dense()`. Row weights play no part in it.

    Args:
        kernel: an operator-valued kernel.
        data: from `dataset`.
        memory: the bytes that the n × n kernel matrix may take. A larger one is recomputed, a
            tile at a time, in each product.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> ovk.gram(kernel, ovk.dataset(np.zeros(3), np.zeros((3, 2)))).dense().shape
        (6, 6)
    """
    kernel = shaped(kernel, data)
    check_pair(kernel, data)
    memory = budget(read_memory(memory), current(data))
    return _operator(kernel, centered_for(kernel, data), memory, Shards.of(data.X))


@partial(program, static_argnames="memory")
def _operator(kernel: Kernel, data: Dataset, memory: int, shards: Shards) -> GramOperator:
    observed: Bool[Array, "n k"] | bool = True if data.mask is None else data.mask
    mask = jnp.broadcast_to(observed, data.Y.shape).astype(data.Y.dtype)
    mask = checks.poison(mask, pair_conditions(kernel, data._replace(Y=mask)))
    return GramOperator(gram_of(kernel, data, memory, shards), mask)
