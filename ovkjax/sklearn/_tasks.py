"""Task labels of any type, and graphs over them."""

from collections import Counter
from typing import Any

import numpy as np

from .._base.checks import warn
from ._columns import word_of


def read_labels(labels: Any) -> np.ndarray:
    """One label a row, and None where it is missing."""
    array = np.asarray(labels)
    if hasattr(labels, "isna"):
        missing = np.asarray(labels.isna())
        array = np.asarray(labels.astype(object)) if missing.any() else array  # and not as floats
    else:
        missing = np.ma.getmask(labels) | (array != array)
    return np.where(missing, np.array(None), array.astype(object)) if missing.any() else array


def labelled(labels: np.ndarray, needed: np.ndarray | bool = True) -> np.ndarray:
    """Which rows have a task. Those that are `needed` must."""
    missing = np.equal(labels.astype(object), np.array(None))
    if (rows := np.flatnonzero(missing & needed)).size:
        raise ValueError(
            f"task_column has masked or missing values, {len(rows)} of them, first at position "
            f"{rows[0]}: every row needs a task, unless it has no target to fit."
        )
    return ~missing


def report_spellings(names: np.ndarray, what: str) -> None:
    """They stay apart, since such a difference may be meant."""
    first: dict[str, Any] = {}
    for name in names.tolist():
        if (other := first.setdefault(word_of(name), name)) != name:
            warn(
                f"The {what} {other!r} and {name!r} differ only in letter case, spaces or type, "
                "and count as two. If they are one, clean the column: "
                ".astype(str).str.strip().str.lower()."
            )
            return


def respelled(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A label that only one known name equals, but for case, spaces or type, becomes that name."""
    unknown = np.flatnonzero(locate(labels, known) < 0)
    if not unknown.size:
        return labels
    counts, labels = Counter(map(word_of, known)), labels.astype(object)
    names = {word_of(name): name for name in known if counts[word_of(name)] == 1}
    for i in unknown:
        labels[i] = names.get(word_of(labels[i]), labels[i])
    return labels


def distinct(labels: np.ndarray) -> np.ndarray:
    """The sorted labels. Those that cannot be compared are sorted by type, then as text."""
    if labels.dtype != object:
        return np.unique(labels)
    found = list(dict.fromkeys(labels))
    try:
        found.sort()
    except TypeError:
        found.sort(key=lambda label: (type(label).__name__, str(label)))
    alike = any(all(isinstance(label, kind) for label in found) for kind in (str, int, float))
    if alike and np.array(found).tolist() == found:  # NumPy may round long integers
        return np.array(found)
    return np.fromiter(found, object, len(found))


def locate(labels: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    """Each label's position among the tasks, or -1."""
    places = {label: place for place, label in enumerate(tasks)}
    return np.fromiter((places.get(label, -1) for label in labels), int, len(labels))


def listing(labels: np.ndarray) -> str:
    names = distinct(labels)
    return ", ".join(map(str, names[:5])) + (
        f" and {len(names) - 5} more" if names[5:].size else ""
    )


def graph_labels(graph: Any) -> np.ndarray | None:
    """The names of a labelled table's nodes, or None for a plain array."""
    if not hasattr(graph, "columns"):
        return None
    columns = np.asarray(graph.columns)
    index = np.asarray(getattr(graph, "index", columns))
    unique = len(set(columns)) == len(columns) == len(index)
    if not unique or set(index) != set(columns):
        raise ValueError("task_graph must name each task once in its rows and once in its columns.")
    return columns


def edge_weights(graph: Any, tasks: np.ndarray) -> np.ndarray:
    """The graph's matrix in the order of `tasks`."""
    columns, m = graph_labels(graph), len(tasks)
    edges = np.asarray(graph.toarray() if hasattr(graph, "toarray") else graph, float)
    if columns is None:
        if edges.shape != (m, m):
            raise ValueError(
                f"task_graph has shape {edges.shape}, but the data have {m} tasks. Pass a "
                "DataFrame whose rows and columns name the tasks, to have them matched by name."
            )
        return edges
    places = locate(tasks, columns)
    if (places < 0).any():
        raise ValueError(
            f"task_graph does not name the tasks {listing(tasks[places < 0])}. A task's name is "
            "its label in task_column, or its column in a DataFrame y."
        )
    if len(columns) > m:
        extra = columns[locate(columns, tasks) < 0]
        raise ValueError(f"task_graph names {listing(extra)}, for which y has no column.")
    return edges[np.ix_(locate(tasks, np.asarray(getattr(graph, "index", columns))), places)]
