"""The context in which an estimator calls the rest of the library."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from sklearn import exceptions

from .._base import checks


class EstimatorConvergenceWarning(checks.ConvergenceWarning, exceptions.ConvergenceWarning):
    """Both ovkjax's warning and scikit-learn's, so that a filter for either catches it."""


@contextmanager
def as_estimator() -> Iterator[None]:
    """With 64-bit types, whatever JAX's own setting is."""
    token = checks.convergence_category.set(EstimatorConvergenceWarning)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        checks.convergence_category.reset(token)
