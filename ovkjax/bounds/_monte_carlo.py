"""The empirical Rademacher complexity itself, Definition 1 of Maurer (2006), by sampling."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base import checks
from .._base.devices import budget
from .._base.linalg import mm
from .._base.programs import program
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from ._arguments import read_scalar
from ._report import Estimate
from ._sample import Sample, check_sample, complexity
from ._schatten import Exponent, power_norm, read_exponent
from ._spectrum import eigenvalues, first_order


def estimate_rademacher(
    kernel: Kernel,
    data: Dataset,
    radius: Any,
    *,
    q: float | None = None,
    rank: int | None = None,
    draws: int = 256,
    key: Array | None = None,
) -> Estimate:
    """The complexity that a bound is for, from random signs. Each draw's supremum is exact.

    Args:
        kernel: an operator-valued kernel, which must be separable if `q` or `rank` is given.
        data: from `dataset`, in any layout. Y's values are not used.
        radius: R. With neither `q` nor `rank`, the class is that of `rademacher`.
        q: for the class of `rademacher_schatten`. Any q from 1 to 2 will do.
        rank: for the class of `rademacher_rank`.
        draws: how many sets of signs.
        key: seeds the signs. Without it the call is deterministic.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(5.0), ovk.OutputKernel.identity(3))
        >>> data = ovk.dataset(np.arange(100.0), np.zeros((100, 3)))
        >>> print(f"{ovk.bounds.estimate_rademacher(kernel, data, 1.0).value:.1f}")
        0.2
    """
    if q is not None and rank is not None:
        raise ValueError("q and rank each define a class: pass at most one.")
    data = check_sample(kernel, data, separable="" if q is None and rank is None else "This class")
    radius = read_scalar(radius, "radius", checks.nonnegative, data.X.dtype)
    t = None if q is None else read_exponent(q, proved=False)
    rank = None if rank is None else checks.count(rank, "rank")
    draws = checks.count(draws, "draws", 2)
    return _estimate(kernel, data, radius, t, rank, draws, checks.read_key(key))


@partial(program, static_argnames=("rank", "draws"))
def _estimate(
    kernel: Kernel,
    data: Dataset,
    radius: Array,
    t: Exponent | None,
    rank: int | None,
    draws: int,
    key: Array | None,
) -> Estimate:
    coupled, m = t is None and rank is None, data.num_tasks
    sample = Sample.of(kernel, data)
    sample = sample if coupled else first_order(sample)

    def squared_supremum(key: Array) -> Array:
        signs = sample.w * jax.random.rademacher(key, sample.w.shape, sample.w.dtype)
        if coupled:
            return jnp.sum(signs * sample.gram.matvec(signs))
        S = sample.gram.layout.scatter(signs)
        values = eigenvalues(mm(S.T, sample.K.matmul(S)))  # those of |W|²
        if t is not None:
            return power_norm(values, t.value(values.dtype))
        return jnp.sum(values[-(rank or m) :])

    numbers = sample.w.size if coupled else m * (len(data.X) + m)
    size = budget() // (8 * numbers * sample.w.dtype.itemsize)
    keys = jax.random.split(jax.random.key(0) if key is None else key, draws)
    return Estimate._of(complexity(radius, m, map_batched(squared_supremum, keys, size)))
