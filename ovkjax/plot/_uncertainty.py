"""Pictures of how sure the predictions are."""

import warnings
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._base import checks
from .._data.dataset import Dataset
from .._ridge.model import Model
from .._uncertainty.conformal import Band, conformal, model_of, read_coverage
from .._uncertainty.posterior import Posterior
from ._common import GUIDE, LEGEND, LITERAL, axes_of, on_host, read_names

_MOST_PANELS = 24


def bands(
    result: Posterior | Band,
    X: Any,
    *,
    data: Dataset | None = None,
    coverage: float | None = None,
    column: int = 0,
    tasks: Sequence[int] | None = None,
    names: Sequence[Any] | None = None,
    axes: Sequence[Axes] | None = None,
) -> list[Axes]:
    """Predictions with the band for a new observation, a panel for each task.

    Args:
        result: from `posterior`, for a Gaussian band, or from `conformal`.
        X: the points to draw at.
        data: observations to draw as dots.
        coverage: of a posterior's band, 0.9 by default. A conformal band has its own.
        column: the input that runs along the horizontal axis.
        tasks: which tasks to draw, by position. The default is all of them, up to 24.
        names: a name for each of the model's tasks.
        axes: where to draw, one for each task drawn.
    """
    on_host(result, (Posterior, Band), "result must come from ovk.posterior or ovk.conformal")
    if isinstance(result, Band) and coverage is not None:
        raise ValueError("A conformal band has its own coverage: pass that to ovk.conformal.")
    model = model_of(result)
    points, m = np.asarray(model._read_rows(X)[0]), len(model.intercept)
    if tasks is None and m > _MOST_PANELS:
        raise ValueError(f"{m} panels are too many to read: choose some with tasks=.")
    tasks, labels = list(range(m) if tasks is None else tasks), read_names(names, m)
    if not tasks or not set(tasks) <= set(range(m)):
        raise ValueError(f"tasks must hold positions from 0 to {m - 1}; got {tasks}.")
    level = result.coverage if isinstance(result, Band) else 0.9 if coverage is None else coverage
    points, level = points[np.argsort(points[:, column])], float(read_coverage(level))
    ends = result.interval(points) if isinstance(result, Band) else _gaussian(result, points, level)
    mean, low, high = (np.reshape(a, (len(points), m)) for a in (model.predict(points), *ends))
    panels, x = _panels(axes, len(tasks)), points[:, column]
    for ax, t in zip(panels, tasks, strict=True):
        ax.plot(x, mean[:, t], color="C0", lw=1.2, label="prediction")
        shade = {"color": "C0", "alpha": 0.25, "lw": 0, "label": f"{100 * level:g}% band"}
        ax.fill_between(x, low[:, t], high[:, t], **shade)  # type: ignore[arg-type]
        if np.isinf(high[:, t]).any():
            ax.text(0.02, 0.05, "the band is infinite", transform=ax.transAxes, color="C3")
        if data is not None:
            data = _matched(data, model, "data")
            seen, values = _observed(data, m)
            at = _inputs(data)[seen[:, t], column]
            ax.plot(at, values[seen[:, t], t], ".", color="0.15", ms=3, label="observed")
        ax.set_title(labels[t] if names is not None else f"task {t}", size=10, **LITERAL)
    panels[0].legend(fontsize=8, **LEGEND)
    return panels


def field(post: Posterior, X: Any, *, data: Dataset | None = None, ax: Axes | None = None) -> Axes:
    """A field in the plane: arrows for its mean, over its root mean squared error.

    Args:
        post: from `posterior`, with two inputs. Its first two outputs are drawn.
        X: the points to draw at, such as a grid's.
        data: the training rows, whose places are drawn as dots.
        ax: where to draw.
    """
    on_host(post, Posterior, "post must come from ovk.posterior", "amplitude")
    points = np.asarray(post.model._read_rows(X)[0])
    if points.shape[1] != 2 or len(post.model.intercept) < 2:
        raise ValueError("A field needs two inputs, and at least two outputs.")
    if np.linalg.matrix_rank(points - points.mean(0)) < 2:
        raise ValueError("X must cover an area: its points lie on one line.")
    mean, error = np.asarray(post.model.predict(points)), np.asarray(post.variance(points))
    ax = axes_of(ax)
    x, y, deviation = *points.T, error[:, :2].sum(1) ** 0.5
    shade = ax.tripcolor(x, y, deviation, shading="gouraud", cmap="YlOrBr")
    ax.figure.colorbar(shade, ax=ax, label="standard deviation")
    ax.quiver(*points.T, *mean[:, :2].T, angles="xy", pivot="middle")
    if data is not None:
        data = _matched(data, post.model, "data")
        ax.plot(*_inputs(data)[_observed(data, mean.shape[1])[0].any(1)].T, ".", ms=2)
    ax.set_aspect("equal")
    return ax


def coverage(
    model: Posterior | Model,
    test: Dataset,
    *,
    held_out: Dataset | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The share of test entries that bands hold, against the share that they claim.

    Args:
        model: a posterior, for its Gaussian bands, or with `held_out` any model.
        test: rows that neither the fit nor `held_out` has.
        held_out: rows to make conformal bands from, which are then drawn too.
        ax: where to draw.
    """
    on_host(model, (Posterior, Model), "model must come from ovk.posterior or ovk.fit")
    if held_out is None and not isinstance(model, Posterior):
        raise ValueError("A model has no band of its own: pass held_out=, or a posterior.")
    m = len(model_of(model).intercept)
    test = _matched(test, model_of(model), "test")
    (seen, values), levels = _observed(test, m), np.r_[np.arange(1, 20) / 20, 0.99]
    task = None if test.task is None else np.asarray(test.task)

    def held(low: Any, high: Any) -> float:
        low, high = (np.reshape(end, (len(values), -1)) for end in (low, high))
        return float(np.mean(((low <= values) & (values <= high))[seen]))

    ax = axes_of(ax)
    ax.plot([0, 1], [0, 1], **GUIDE)
    if isinstance(model, Posterior):
        ends = zip(*_gaussian(model, _inputs(test), levels, task), strict=True)
        ax.plot(levels, [held(*pair) for pair in ends], ".-", label="Gaussian")
    if held_out is not None:
        with warnings.catch_warnings():  # a level that the rows are too few for is left out
            warnings.filterwarnings("ignore", "A coverage of")
            made = [conformal(model, held_out, level) for level in levels]
        made = [band for band in made if np.isfinite(band.radius)[seen.any(0)].all()]
        shares = [held(*band.interval(_inputs(test), task)) for band in made]
        ax.plot([float(band.coverage) for band in made], shares, ".-", label="conformal")
    ax.set(xlabel="nominal coverage", ylabel="coverage on the test rows", xlim=(0, 1), ylim=(0, 1))
    ax.legend(**LEGEND)
    return ax


def _gaussian(post: Posterior, X: Any, levels: Any, task: Any = None) -> tuple[Any, Any]:
    z = np.vectorize(NormalDist().inv_cdf)((1 + np.asarray(levels)) / 2)
    half = np.multiply.outer(z, np.asarray(post.variance(X, task, noise=True)) ** 0.5)
    mean = np.asarray(post.model.predict(X, task))
    return mean - half, mean + half


def _matched(data: Any, model: Model, name: str) -> Any:
    """Anything but a data set is left for `_observed` to refuse."""
    if not isinstance(data, Dataset):
        return data
    return data._ordered(model._input_names, model._output_names, name)


def _inputs(data: Dataset) -> np.ndarray:
    X = np.asarray(data.X)
    return X if data._rest is None else X + np.asarray(data._rest, float)


def _observed(data: Dataset, m: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of the (n, m) entries are observed, and their values."""
    if not isinstance(data, Dataset) or checks.is_traced(data):
        raise ValueError("The rows must be a Dataset, outside jit: use ovk.dataset(X, Y).")
    if data.num_tasks > m or (data.task is None and data.num_tasks < m):
        raise ValueError(f"The rows have {data.num_tasks} tasks, but the model has {m}.")
    seen = np.asarray(data._weights._replace(tasks=None).dense(data.Y.shape[1])) > 0
    if data.task is not None:
        seen = seen & (np.asarray(data.task)[:, None] == np.arange(m))
    return seen, np.broadcast_to(np.asarray(data.Y), seen.shape)


def _panels(axes: Any, count: int) -> list[Axes]:
    if axes is not None:
        if np.size(axes) != count:
            raise ValueError(f"axes must hold one panel for each of the {count} tasks drawn.")
        return list(np.ravel(axes))
    from matplotlib import pyplot

    across = min(count, 3)
    down = -(-count // across)
    figure = pyplot.figure(figsize=(max(3.7 * across, 5), 0.6 + 2.4 * down), layout="constrained")
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]
