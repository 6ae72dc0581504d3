"""What all kernels share: parameters that are read and checked by their declared domain."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._base import checks, lapack
from .._base.linalg import epsilon, symmetrize
from .._base.pytree import Node, fields_of

# An array, or anything that converts to one.
Parameter = Any


class Parametric(Node):
    """A node whose `parameter` fields are checked on construction, and again at each use.

    The second check catches what an optimiser or a transformation put in the leaves.
    """

    # Whether a user's function or table gives its values, which may then be no kernel's.
    _supplied = False

    def __post_init__(self) -> None:
        for name, domain, value in self._parameters():
            if domain != "tree":
                vars(self)[name] = checks.read_floats(value, name)
        for field in fields_of(self):
            if field.metadata.get("static"):
                checks.fixed(getattr(self, field.name), field.name)
        self._check_structure()
        checks.require(self._own_conditions())

    def _parameters(self) -> Iterator[tuple[str, str, Any]]:
        for field in fields_of(self):
            value = getattr(self, field.name)
            if "domain" in field.metadata and not (value is None and field.default is None):
                yield field.name, field.metadata["domain"], value

    def _check_structure(self) -> None:
        """Raise for wrong shapes, types and static settings."""

    def _own_conditions(self) -> Iterator[checks.Condition]:
        for name, domain, value in self._parameters():
            yield from _DOMAINS[domain](value, name)

    def _conditions(self) -> Iterator[checks.Condition]:
        yield from self._own_conditions()
        children = jax.tree.leaves(list(vars(self).values()), lambda x: isinstance(x, Parametric))
        for child in children:
            if isinstance(child, Parametric):
                yield from child._conditions()


def check_scalar(value: Any, name: str) -> None:
    if value.ndim != 0:
        raise ValueError(f"{name} must be a scalar; got shape {value.shape}.")


def check_square(value: Any, name: str) -> None:
    if value.ndim != 2 or value.shape[0] != value.shape[1] or value.size == 0:
        raise ValueError(f"{name} must be a square matrix; got shape {value.shape}.")


def _slack(value: Any) -> float:
    """Relative rounding to forgive. A float64 matrix may well have been computed in float32."""
    return 2e-5 if epsilon(value) > 1e-10 else 1e-6


def symmetric(value: Any, name: str) -> Iterator[checks.Condition]:
    value = checks.concrete(value)
    yield checks.finite(value, name)
    close = abs(value - value.T) <= _slack(value) * abs(value).max()
    yield close, f"{name} must be symmetric."


def eigenvalues(value: Any) -> Any:
    if checks.is_traced(value):
        return lapack.eigvalsh(jax.lax.stop_gradient(value))
    return np.linalg.eigvalsh(symmetrize(np.asarray(value)))


def _semidefinite(value: Any, name: str) -> Iterator[checks.Condition]:
    yield from symmetric(value, name)
    spectrum = eigenvalues(value)
    yield (
        spectrum[0] >= -_slack(value) * spectrum[-1],
        f"{name} must be positive semidefinite, but it has a negative eigenvalue.",
    )


def _definite(value: Any, name: str) -> Iterator[checks.Condition]:
    yield from symmetric(value, name)
    spectrum = eigenvalues(value)
    yield (
        spectrum[0] > epsilon(value) * spectrum[-1],
        f"{name} must be positive definite, but it has a zero or negative eigenvalue.",
    )


def _graph(value: Any, name: str) -> Iterator[checks.Condition]:
    yield checks.nonnegative(value, name)
    yield from symmetric(value, name)


_DOMAINS = {
    "real": lambda value, name: [checks.finite(value, name)],
    "factor": lambda value, name: [checks.finite(value, name)],
    "positive": lambda value, name: [checks.positive(value, name)],
    "nonnegative": lambda value, name: [checks.nonnegative(value, name)],
    "tree": lambda value, name: [checks.finite(leaf, name) for leaf in jax.tree.leaves(value)],
    "semidefinite": _semidefinite,
    "definite": _definite,
    "graph": _graph,
}
