"""The scalar arguments that the bounds share."""

from collections.abc import Callable
from typing import Any

from jax import Array

from .._base import checks
from .._data.dataset import Dataset
from .._gram.build import pair_conditions
from .._kernels.operator import Kernel

Rule = Callable[[Any, str], checks.Condition]


def probability(value: Any, name: str) -> checks.Condition:
    value = checks.concrete(value)
    return (value > 0) & (value < 1), f"{name} must lie strictly between 0 and 1."


def source_exponent(value: Any, name: str) -> checks.Condition:
    value = checks.concrete(value)
    return (value >= 1) & (value <= 2), f"{name} must lie between 1 and 2."


def read_scalar(value: Any, name: str, rule: Rule, dtype: Any) -> Array:
    """A scalar in the given precision. A traced one that breaks its rule becomes NaN."""
    value = checks.read_floats(value, name)
    if value.ndim:
        raise ValueError(f"{name} must be a scalar; got shape {value.shape}. Use jax.vmap.")
    condition = rule(value, name)
    checks.require([condition])
    value = value.astype(dtype)
    return checks.poison(value, [condition]) if checks.is_traced(value) else value


def total_weight(kernel: Kernel, data: Dataset) -> Array:
    """n, the sum of the row weights. It is NaN if traced input is invalid, and so is all else."""
    return checks.poison(data.weights.sum(), pair_conditions(kernel, data))
