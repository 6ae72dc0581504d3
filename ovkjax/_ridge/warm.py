"""A fitted model as the first guess of another fit. A guess changes the passes, not the result."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base import checks, lapack
from .._base.padding import resized
from .._data.dataset import Dataset
from .._data.names import order_of
from .._gram.nystrom import NystromFeatures
from .model import Model
from .problem import FeatureProblem, Problem


def check_start(start: Any, data: Dataset) -> None:
    if not isinstance(start, Model) or start.intercept.ndim != 1:
        raise ValueError("start must be one fitted Model. Of a Path or a Tuned, pass its .model.")
    if start.X.shape[1] != data.X.shape[1] or len(start.intercept) > data.num_tasks:
        raise ValueError(
            f"start has {start.X.shape[1]} inputs and {len(start.intercept)} tasks, but data has "
            f"{data.X.shape[1]} and {data.num_tasks}. Only rows and tasks may be added."
        )
    if order_of(data._input_names, start._input_names, "X") is not None:
        raise ValueError(f"X must have its columns in the order of start's, {start._input_names}.")
    if not start._expansion.on_rows:
        return
    n, rule = len(start.X), "The rows of start must be the first rows of data"
    if n > len(data.X):
        raise ValueError(f"{rule}, but it has {n} and data only {len(data.X)}.")
    if (start.task is None) != (data.task is None):
        raise ValueError(f"{rule}, but only one of them was given task=.")
    pairs = [(start.X, data.X)] + ([] if data.task is None else [(start.task, data.task)])
    for old, new in [] if checks.is_traced(pairs) else pairs:
        differs = checks.ask(lambda xp, a, b: a.astype(b.dtype) != b[:n], old, new)
        if differs.any():
            raise ValueError(f"{rule}, but row {differs.reshape(n, -1).any(1).argmax()} differs.")


def _coefficients(start: Model, data: Dataset) -> Array:
    """The model's, with zeros for new rows and tasks, and for entries that have no weight."""
    coef = jnp.zeros_like(data.Y)
    if start._expansion.on_rows:
        old = start._expansion.entries[: len(coef)].astype(coef.dtype)
        coef = coef.at[: old.shape[0], : old.shape[1]].set(old)
    return jnp.where((data._entry_weights > 0) & jnp.isfinite(coef), coef, 0)


def guess_for_newton(start: Model | None, data: Dataset) -> tuple[Array, Array] | None:
    """Coefficients and intercepts, or None if the model does not tell them."""
    if start is None or not start._expansion.on_rows:
        return None
    intercept = resized(start.intercept.astype(data.Y.dtype), data.num_tasks)
    return _coefficients(start, data), intercept


def guess(start: Model | None, problem: Problem, data: Dataset) -> Array | None:
    """The problem's unknown, or None if the model does not tell it."""
    if start is None or not problem.route.max_iter:
        return None
    if not isinstance(problem, FeatureProblem):
        return _coefficients(start, data)
    features, V = problem.features, start._feature_weights
    if isinstance(features, NystromFeatures):  # the function that agrees with it at the centers
        values = start._replace(intercept=0 * start.intercept).predict(features.points)
        V = lapack.solve_lower(
            features.cholesky, values.reshape(len(values), -1).astype(data.Y.dtype)
        )
    if V is None or len(V) != problem.gram.structure.features:
        return None
    return jnp.pad(V.astype(data.Y.dtype), [(0, 0), (0, data.num_tasks - V.shape[1])])
