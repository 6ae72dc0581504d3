"""Task labels and estimators' settings that are neither JSON nor arrays, as lists of those."""

import datetime
import decimal
import importlib
import inspect
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Kind(NamedTuple):
    holds: Callable[[Any], bool]
    split: Callable[[Any], list[Any]]
    join: Callable[..., Any]


def _exactly(cls: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is cls


def _from(package: str, *names: str) -> Callable[[Any], bool]:
    """A test for another package's classes that does not import it."""
    return lambda v: type(v).__module__.split(".")[0] == package and type(v).__name__ in names


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _split_scalar(value: np.generic) -> list[Any]:
    return [value.dtype.str, (value.astype(np.int64) if value.dtype.kind in "mM" else value).item()]


def _join_objects(shape: list[int], *items: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _split_sparse(value: Any) -> list[Any]:
    value = value.tocoo()
    return [list(value.shape), value.data, value.row, value.col]


def _join_sparse(shape: list[int], data: np.ndarray, *places: np.ndarray) -> Any:
    return importlib.import_module("scipy.sparse").csr_array((data, places), tuple(shape))


_SPLITTERS = (
    *("KFold", "GroupKFold", "StratifiedKFold", "StratifiedGroupKFold", "TimeSeriesSplit"),
    *("ShuffleSplit", "GroupShuffleSplit", "StratifiedShuffleSplit", "PredefinedSplit"),
    *("LeaveOneOut", "LeavePOut", "LeaveOneGroupOut", "LeavePGroupsOut"),
    *("RepeatedKFold", "RepeatedStratifiedKFold"),
)


def _split_splitter(value: Any) -> list[Any]:
    known = vars(value) | getattr(value, "cvargs", {})
    names = inspect.signature(type(value)).parameters
    return [type(value).__name__, {name: known[name] for name in names}]


def _join_splitter(name: str, arguments: dict[str, Any]) -> Any:
    if name not in _SPLITTERS:
        raise TypeError(f"{name!r} is not a splitter")
    return getattr(importlib.import_module("sklearn.model_selection"), name)(**arguments)


def _text(cls: Any, write: Callable[[Any], str], read: Callable[[str], Any]) -> Kind:
    return Kind(_exactly(cls), lambda value: [write(value)], read)


# The tags, and the order of each one's items, are permanent.
KINDS = {
    "tuple": Kind(_exactly(tuple), list, lambda *items: items),
    "dict": Kind(_exactly(dict), lambda v: [list(p) for p in v.items()], lambda *p: dict(p)),
    "range": Kind(_exactly(range), lambda v: [v.start, v.stop, v.step], range),
    "float": _text(float, repr, float),  # JSON has no NaN or infinity
    "bytes": _text(bytes, bytes.hex, bytes.fromhex),
    "decimal": _text(decimal.Decimal, str, decimal.Decimal),
    "uuid": _text(uuid.UUID, str, uuid.UUID),
    "date": _text(datetime.date, str, datetime.date.fromisoformat),
    "time": _text(datetime.time, str, datetime.time.fromisoformat),
    "datetime": _text(datetime.datetime, str, datetime.datetime.fromisoformat),
    "numpy.scalar": Kind(
        lambda v: isinstance(v, np.generic) and v.dtype.char not in "gGFDV",
        _split_scalar,
        lambda dtype, item: np.array(item, dtype)[()],
    ),
    "numpy.objects": Kind(
        lambda v: type(v) is np.ndarray and v.dtype == object,
        lambda v: [list(v.shape), *v.flat],
        _join_objects,
    ),
    "pandas.timestamp": Kind(
        _from("pandas", "Timestamp"), lambda v: [v.isoformat()], lambda t: _pandas().Timestamp(t)
    ),
    "pandas.period": Kind(
        _from("pandas", "Period"),
        lambda v: [v.start_time.isoformat(), v.freqstr],
        lambda *items: _pandas().Period(*items),
    ),
    "pandas.interval": Kind(
        _from("pandas", "Interval"),
        lambda v: [v.left, v.right, v.closed],
        lambda *items: _pandas().Interval(*items),
    ),
    "pandas.series": Kind(
        _from("pandas", "Series"),
        lambda v: [np.asarray(v), np.asarray(v.index)],
        lambda *items: _pandas().Series(*items),
    ),
    "pandas.table": Kind(
        _from("pandas", "DataFrame"),
        lambda v: [np.asarray(v), np.asarray(v.index), np.asarray(v.columns)],
        lambda *items: _pandas().DataFrame(*items),
    ),
    "scipy.sparse": Kind(lambda v: hasattr(v, "tocoo"), _split_sparse, _join_sparse),
    "sklearn.splitter": Kind(_from("sklearn", *_SPLITTERS), _split_splitter, _join_splitter),
}
