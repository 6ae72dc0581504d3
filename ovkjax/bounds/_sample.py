"""The sample as Maurer (2006) sees it: m tasks that count equally, whatever their sizes."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base import checks
from .._base.linalg import divide, epsilon, sqrt
from .._base.programs import program
from .._base.pytree import Node
from .._data.dataset import Dataset
from .._gram.build import build, centered_for, check_pair, gram_of, pair_conditions
from .._gram.matrix import KernelMatrix
from .._gram.operators import Gram
from .._kernels.operator import Kernel, Separable

_MESSAGES = (
    "A task has no rows, so the mean over tasks is not defined. Drop it from data and the kernel.",
    "These bounds count each row as one draw, so weights must not differ within a task, apart "
    "from 0 for padding. Pass the data without weights.",
    "sharp=False is Theorem 2 as printed, which needs tasks of equal size. Use sharp=True.",
    "sharp=False is Theorem 2 as printed, which needs k(x, x) ≤ 1. Use sharp=True, or rescale.",
)


class Sample(Node):
    """`w` is 1/(m·nₗ) at task l's entries and zero elsewhere. `sizes` holds the nₗ.

    Both are NaN if traced input is invalid.
    """

    gram: Gram
    w: Float[Array, "n k"]
    sizes: Float[Array, " m"]

    @classmethod
    def of(cls, kernel: Kernel, data: Dataset, sharp: bool = True, memory: int = 0) -> "Sample":
        tasks, used = data._layout, used_entries(data).astype(data.X.dtype)
        conditions = [*pair_conditions(kernel, data), *_conditions(kernel, data, sharp)]
        sizes = checks.poison(tasks.total(used), conditions)
        w = used / (tasks.count * tasks.spread(sizes))
        return cls(gram_of(kernel, data, memory), w, sizes)

    @property
    def K(self) -> KernelMatrix:
        return self.gram.parts()[0]

    def traces(self, sharp: bool) -> Float[Array, " m"]:
        """tr K̃ₗ for each task, where K̃ = diag(w) K diag(w), or its bound from k(x, x) ≤ 1."""
        k = self.K.diagonal()[:, None] if sharp else 1
        return self.gram.layout.total(self.w**2 * k)


def used_entries(data: Dataset) -> Array:
    return data._entry_weights > 0


def check_sample(kernel: Any, data: Any, *, sharp: Any = True, separable: str = "") -> Dataset:
    """The data to work on, if Theorem 2 applies. `separable` names what needs such a kernel."""
    check_pair(kernel, data)
    checks.fixed(sharp, "sharp")
    if not isinstance(sharp, bool):
        raise ValueError(f"sharp must be True or False; got {sharp!r}.")
    if (separable or not sharp) and not isinstance(kernel, Separable):
        raise ValueError(
            f"{separable or 'sharp=False'} needs one Separable kernel, whose tasks share a "
            "feature space. ovk.bounds.rademacher, with sharp=True, takes any kernel."
        )
    if data._scales is not None or (data.layout == "complete" and data._task_weights is not None):
        raise ValueError("These bounds are for tasks that count equally, not weighted outputs.")
    checks.require(_conditions(None if sharp else kernel, data, sharp))
    return centered_for(kernel, data)


def _conditions(kernel: Kernel | None, data: Dataset, sharp: bool) -> Iterator[checks.Condition]:
    return zip(_tests(None if sharp else kernel, data), _MESSAGES, strict=False)


@program
def _tests(kernel: Kernel | None, data: Dataset) -> list[Array]:
    """Whether each message's demand is met. The printed form's are tested if there is a kernel."""
    tasks, used = data._layout, used_entries(data)
    W, sizes = data._weights.dense(tasks.width), tasks.total(used.astype(jnp.int32))
    even = divide(W, tasks.spread(tasks.largest(W))) >= 1 - 8 * epsilon(W)
    tests = [jnp.all(sizes > 0), jnp.all(even | ~used)]
    if kernel is None:
        return tests
    within = build(kernel, data.X, tasks).parts()[0].diagonal()[:, None] <= 1 + 16 * epsilon(W)
    return [*tests, jnp.all(sizes == sizes[0]), jnp.all(within | ~used)]


def complexity(radius: Array, m: int, squared: Array) -> Array:
    """2R√m·E‖W‖, as in Lemma 1, from the square of a bound on E‖W‖."""
    return 2 * radius * sqrt(m * squared)
