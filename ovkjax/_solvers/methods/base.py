"""What the policy asks of a way to solve the system."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from jax import Array

from ..._base import devices
from ..._base.devices import Device
from ..._data.weights import Counts
from ..sizes import Sizes
from ..system import Factor


@dataclass(frozen=True)
class Method:
    """A method with its options. It is plain data, and `name` is the route that results report."""

    name: str

    # The most steps of conjugate gradients, or zero if its inverse is exact.
    max_iter = 0
    # Whether it factors anew within each solve, so that it can adapt to a caller's `vmap`.
    small = False
    # Whether it needs each task's own second moment of the features.
    by_task = False
    # What the options of conjugate gradients are for every other method.
    rank = neighbors = subspace = 0
    by_rows = False
    filling = ""

    @property
    def in_features(self) -> bool:
        """Whether it solves for the weights of features, and not for coefficients on entries."""
        return False

    def work(self, sizes: Sizes) -> float:
        """Of all the solves, roughly. A Cholesky factor of order n takes n³."""
        raise NotImplementedError

    def held(self, sizes: Sizes) -> int:
        """The numbers that it holds for each λ, besides vectors."""
        raise NotImplementedError

    def factor(self, system: Any, key: Array | None) -> Factor:
        """The work that serves every λ."""
        raise NotImplementedError

    def for_lams(self, count: Any) -> "Method | None":
        """The method that shares one factor, if that is better for so many λ under `vmap`."""
        return None

    def padded_counts(self, counts: Counts, size: int) -> tuple[Counts | None, bool]:
        """For a mask that is padded to `size` entries: the bounds to go with it, and whether to
        show the padding as observed. A count that the work depends on must not grow."""
        return None, True


@dataclass(frozen=True)
class DirectMethod(Method):
    @classmethod
    def offers(cls, sizes: Sizes, device: Device) -> Iterator[Self]:
        """The forms of this method that can solve such a problem."""
        raise NotImplementedError

    def beats_iterating(self, sizes: Sizes, device: Device) -> bool:
        """By measured limits, since the passes of conjugate gradients are not known beforehand."""
        raise NotImplementedError

    def refusal(self, sizes: Sizes, device: Device) -> str | None:
        """Why the device has no room for it, if it has none."""
        raise NotImplementedError


def too_large(
    order: int, sizes: Sizes, device: Device, eigen: bool = False, extra: int = 0
) -> str | None:
    """Why a matrix cannot be factored beside `extra` other numbers, if it cannot."""
    reason = devices.factoring_shortfall(order, sizes.itemsize, device, eigen=eigen, extra=extra)
    return reason and f"factors a {order:,} × {order:,} matrix here. That needs {reason}"
