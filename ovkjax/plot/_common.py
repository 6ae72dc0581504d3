"""What the pictures share."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from .._base import checks

GUIDE: dict[str, Any] = {"color": "0.35", "ls": "--", "lw": 1}
LEGEND: dict[str, Any] = {"framealpha": 0.9, "edgecolor": "none"}
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
BATCH = "This is a batch: draw jax.tree.map(lambda a: a[i], batch) for one i."


def on_host(result: Any, kind: Any, message: str, scalar: str | None = None) -> Any:
    """The result on the host. The field named by `scalar` has axes only in a batch."""
    if not isinstance(result, kind):
        raise ValueError(f"{message}; got {type(result).__name__}.")
    if checks.is_traced(result):
        raise ValueError("Traced values cannot be drawn: plot outside jit, vmap and grad.")
    if scalar is not None and np.ndim(getattr(result, scalar)):
        raise ValueError(BATCH)
    return jax.tree.map(np.asarray, result)


def read_names(names: Sequence[Any] | None, m: int) -> list[str]:
    if names is not None and (isinstance(names, str) or len(names) != m):
        raise ValueError(f"names must hold a name for each of the {m} tasks; got {names!r}.")
    return [str(name) for name in (range(m) if names is None else names)]


def legend_label(name: str) -> str:
    """Matplotlib reads text between dollars as a formula, and hides what starts with "_"."""
    return (" " if name[:1] in ("", "_") else "") + name.replace("$", r"\$")


def axes_of(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # choosing a back end is left to those who need one

    return pyplot.subplots(figsize=(5, 3.4), layout="constrained")[1]
