"""The names of a frame's columns, by which other frames are matched to it."""

from typing import Any

import numpy as np

Names = tuple[str, ...] | None
_MOST_LISTED = 5


def column_names(value: Any) -> Names:
    """Those of a pandas, Polars or Arrow table. pandas' default labels are only positions."""
    if getattr(value, "ndim", 2) != 2:  # a Series has an attribute for each of its labels
        return None
    in_arrow = hasattr(type(value), "column_names")
    labels = list(value.column_names if in_arrow else getattr(value, "columns", ()))
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def order_of(given: Names, wanted: Names, name: str) -> np.ndarray | None:
    """Where each wanted column is among those given, or None if they are read by position."""
    if given is None or wanted is None or given == wanted:
        return None
    places = {label: i for i, label in enumerate(given)}
    if places.keys() == set(wanted) and len(places) == len(given) == len(wanted):
        return np.array([places[label] for label in wanted])
    lacking, other = [n for n in wanted if n not in places], [n for n in given if n not in wanted]
    causes = [f"it lacks {_listed(lacking)}"] * bool(lacking)
    causes += [f"it has {_listed(other)} besides"] * bool(other)
    raise ValueError(
        f"{name} must have the columns {_listed(wanted)}, but "
        f"{' and '.join(causes) or 'a name is repeated'}. Select or rename them, or pass an array, "
        "which is read by position."
    )


def _listed(names: Any) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more
