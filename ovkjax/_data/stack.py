"""Data sets of different sizes as one batch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._base import checks
from .._base.padding import resized
from .dataset import Dataset
from .weights import Counts


def stack(datasets: Sequence[Dataset]) -> Dataset:
    """One batch for `jax.vmap`, in which each member gives the results that it does alone.

    Shorter members are padded with rows of weight 0. They may differ in their rows, gaps and
    weights. They must have the same inputs and outputs, and all or none must have `task=`.

    Example:
        >>> batch = ovk.stack([ovk.dataset([0.0, 1.0], [1.0, 2.0]), ovk.dataset([0.5], [3.0])])
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
        >>> jax.vmap(lambda data: ovk.fit(kernel, data, 0.1).predict([0.5]))(batch).shape
        (2, 1)
    """
    members = [] if isinstance(datasets, Dataset) else list(datasets)
    if not members or not all(isinstance(d, Dataset) and d.X.ndim == 2 for d in members):
        raise ValueError("stack takes a list of data sets from ovk.dataset, with at least one.")
    first = members[0]
    for i, data in enumerate(members):
        for what, own in _outline(data).items():
            if own != (wanted := _outline(first)[what]):
                raise ValueError(
                    f"Data set {i} differs from the first in {what}: {own}, not {wanted}."
                )
    n, m = max(len(d.X) for d in members), max(d.num_tasks for d in members)
    masked, scaled, weighed, far = (
        any(getattr(d, name) is not None for d in members)
        for name in ("mask", "_scales", "_task_weights", "_rest")
    )
    inputs = next((d._input_names for d in members if d._input_names), None)
    outputs = next((d._output_names for d in members if d._output_names), None)
    members = [d._ordered(inputs, outputs, f"data set {i}") for i, d in enumerate(members)]

    flat = all(d._flat for d in members)

    def padded(data: Dataset) -> Dataset:
        def filled(array: jax.Array | None, wanted: bool, shape: tuple, dtype: Any) -> object:
            return jnp.ones(shape, dtype) if array is None and wanted else array

        tasks = filled(data._task_weights, weighed, (m,), data.Y.dtype)
        return data._replace(
            mask=filled(data.mask, masked, data.Y.shape, bool),
            num_tasks=m,
            _scales=filled(data._scales, scaled, data.Y.shape, data.Y.dtype),
            _task_weights=resized(tasks, m, constant_values=1),
            _rest=jnp.zeros_like(data.X) if far and data._rest is None else data._rest,
            _counts=None,
            _flat=flat,
        )._padded(n)

    members = list(map(padded, members))
    if len({jax.tree.structure(d._grid) for d in members}) > 1:
        members = [d._replace(_grid=None) for d in members]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    known = masked and not checks.is_traced(batch.mask)
    return batch._replace(_counts=Counts.of(batch.mask)) if known else batch


def _outline(data: Dataset) -> dict[str, object]:
    return {
        "having task=": data.task is not None or bool(data._targets),
        "the shape of an input": data._shape or data.X.shape[1:],
        "the number of outputs": data.Y.shape[1],
        "the targets of a task": data._targets,
        "precision": data.X.dtype.name,
    }
