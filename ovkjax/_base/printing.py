"""Short printed forms: small arrays by their values, and large ones by their shapes."""

import textwrap
from typing import Any

import jax
import numpy as np

_WIDTH, _MOST_VALUES = 88, 9


def describe(name: str, fields: dict[str, Any]) -> str:
    """`name(field=value, ...)`, on several lines if it is long. None is left out."""
    parts = [f"{key}={brief(value)}" for key, value in fields.items() if value is not None]
    line = f"{name}({', '.join(parts)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return "\n".join([f"{name}(", *(textwrap.indent(f"{part},", "  ") for part in parts), ")"])


def brief(value: Any) -> str:
    if type(value) in (dict, list, tuple):  # a network's parameters
        return f"<{type(value).__name__} of {len(value)}>"
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return getattr(value, "__name__", None) or repr(value)
    traced = isinstance(value, jax.core.Tracer)
    if traced or value.size > _MOST_VALUES or getattr(value.dtype, "kind", "V") not in "biuf":
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if value.ndim:
        return f"[{', '.join(map(brief, np.asarray(value)))}]"
    return f"{value.item():.6g}" if value.dtype.kind == "f" else str(value.item())
