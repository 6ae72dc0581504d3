"""Pictures of sweeps, searches, kernels and bounds."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._base.programs import program
from .._data.dataset import Dataset
from .._gram.build import check_pair
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._learning.output import Learned
from .._ridge.arguments import read_lam
from .._ridge.model import Model
from .._sweep import Path
from .._tuning.tune import Tuned
from ..bounds._certificate import Certificate
from ..bounds._dimension import dimension_at, warn_if_unresolved
from ..bounds._risk import _TERMS, ExcessRisk
from ..bounds._spectrum import operator_spectrum
from ._common import BATCH, GUIDE, LEGEND, LITERAL, axes_of, legend_label, on_host, read_names

_FAILED: dict[str, Any] = {"marker": "x", "color": "C3", "ls": "", "label": "did not converge"}
# Beyond these numbers of tasks, text would overlap.
_MOST_VALUES, _MOST_LABELS = 8, 30


def lam_path(path: Path, *, names: Sequence[Any] | None = None, ax: Axes | None = None) -> Axes:
    """The held-out error against λ, with the chosen λ and any failed solves marked.

    Args:
        path: from `sweep`.
        names: a name for each task, to draw each task's error too. That is also done if each task
            has chosen its own λ.
        ax: where to draw.
    """
    path = on_host(path, Path, "path must come from ovk.sweep", "at_edge")
    order, m = np.argsort(path.lams), path.task_errors.shape[1]
    lams, labels = np.asarray(path.lams)[order], read_names(names, m)
    ax = axes_of(ax)
    mean = ax.plot(lams, path.errors[order], ".-", label="all tasks", zorder=3)[0]
    shown = {legend_label(name): name for name in labels}
    if names is not None or path.lam.ndim:
        mean.set_color("black")
        for t, errors in enumerate(path.task_errors[order].T):
            label = legend_label(labels[t]) if m <= _MOST_VALUES else None
            line = ax.plot(lams, errors, lw=1, label=label)[0]
            if path.lam.ndim:
                chosen = lams == path.lam[t]
                ax.plot(lams[chosen], errors[chosen], "o", color=line.get_color())
    if path.lam.ndim == 0 and np.isfinite(path.lam):
        ax.axvline(float(path.lam), label=f"λ = {path.lam:.2g}", **GUIDE)
    if len(failed := np.asarray(path.lams)[~path.info.converged]):
        ax.plot(failed, np.full(len(failed), 0.96), transform=ax.get_xaxis_transform(), **_FAILED)
    ax.set(xscale="log", xlabel="λ", ylabel="held-out error")
    legend = ax.legend(title="best λ is at an edge" if path.at_edge else None, **LEGEND)
    for text in legend.get_texts():
        if text.get_text() in shown:
            text.set(text=shown[text.get_text()], **LITERAL)
    return ax


def task_correlation(
    kernel: OutputKernel | Kernel | Model,
    *,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Bₛₜ/√(BₛₛBₜₜ), the correlation that the kernel assumes. A task with Bₜₜ = 0 is grey.

    Args:
        kernel: an output kernel, a `Separable` kernel, or a model or fitted estimator with one.
        names: a name for each task. An estimator knows its own.
        ax: where to draw.
    """
    if names is None and hasattr(kernel, "tasks_"):
        tasks, targets = vars(kernel)["tasks_"], vars(kernel).get("_targets", [0])
        names = [f"{t}: {j}" if len(targets) > 1 else t for t in tasks for j in targets]
    output: Any = getattr(kernel, "model_", kernel)
    output = output.kernel if isinstance(output, Model) else output
    output = output.output if isinstance(output, Separable) else output
    message = "kernel must be an OutputKernel, or one Separable kernel such as kernel.terms[0]"
    output = on_host(output, OutputKernel, message)
    if output._form.batch:
        raise ValueError(BATCH)
    B = np.asarray(output.matrix, float)
    m, size = len(B), np.sqrt(np.where(B.diagonal() > 0, B.diagonal(), np.nan))
    correlation, labels = B / size[:, None] / size[None], read_names(names, m)
    ax = axes_of(ax)
    image = ax.imshow(correlation, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="task correlation", ticks=[-1, 0, 1])
    ticks = range(0, m, 1 if m <= _MOST_LABELS else -(-m // 10))
    shown = [labels[t] for t in ticks]
    rotation = 90 if len(shown) * max(map(len, shown)) > 24 else 0
    ax.set_xticks(ticks, shown, rotation=rotation, **LITERAL)
    ax.set_yticks(ticks, shown, **LITERAL)
    ax.set_facecolor("0.7")
    for s, t in np.argwhere(np.isfinite(correlation)) if m <= _MOST_VALUES else ():
        color = "white" if abs(correlation[s, t]) > 0.6 else "black"
        ax.text(t, s, f"{correlation[s, t]:z.2f}", ha="center", va="center", color=color, size=8)
    return ax


def convergence(result: Path | Model, *, ax: Axes | None = None) -> Axes:
    """The final residual of each solve against λ, and on a second axis its iterations.

    Args:
        result: from `sweep`, a model, or models from `vmap` over a scalar λ.
        ax: where to draw.
    """
    result = on_host(result, (Path, Model), "result must come from ovk.sweep or ovk.fit")
    lams, info = np.asarray(result.lams if isinstance(result, Path) else result.lam), result.info
    if lams.ndim > 1 or lams.shape != info.residual.shape:
        raise ValueError("result must have one scalar λ for each solve. Read result.info instead.")
    order = np.argsort(lams.ravel())
    lams, residual, steps, converged = (
        np.ravel(a)[order] for a in (lams, info.residual, info.iterations, info.converged)
    )
    ax = axes_of(ax)
    # An exact zero has no place on a logarithmic axis.
    residual = np.where(residual == 0, np.finfo(residual.dtype).eps, residual)
    ax.plot(lams, residual, ".-", color="C0", label="residual")
    placed = np.isfinite(residual)
    if (missed := ~converged & placed).any():
        ax.plot(lams[missed], residual[missed], ms=9, **_FAILED)
    if not placed.all():
        style: dict[str, Any] = _FAILED | {"marker": "^", "label": "not finite"}
        ax.plot(
            lams[~placed], 0.96 + 0 * lams[~placed], transform=ax.get_xaxis_transform(), **style
        )
    ax.set(xscale="log", yscale="log" if placed.any() else "linear")
    ax.set(xlabel="λ", ylabel="relative residual")
    lines = list(ax.lines)
    if steps.any():
        twin = ax.twinx()
        lines += twin.plot(lams, steps, "s:", ms=3, color="C1", label="iterations")
        twin.set(ylabel="iterations", ylim=(0, 1.1 * steps.max()))
        twin.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(handles=lines, **LEGEND)
    return ax


def history(result: Learned | Tuned, *, ax: Axes | None = None) -> Axes:
    """The objective after each step, and the least that the duality gap allows, if there is one.

    Args:
        result: from `learn_output_kernel` or `tune`.
        ax: where to draw.
    """
    message = "result must come from ovk.learn_output_kernel or ovk.tune"
    result = on_host(result, (Learned, Tuned), message, "steps")
    values, ax = result.history[: int(result.steps)], axes_of(ax)
    label = "converged" if result.converged else "did not converge"
    ax.plot(np.arange(1, len(values) + 1), values, ".-", label=label)
    if isinstance(result, Learned) and np.isfinite(result.gap):
        ax.axhline(float(result.objective - result.gap), label="lower bound", **GUIDE)
    ax.set(xlabel="step", ylabel="objective")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(**LEGEND)
    return ax


def spectrum(kernel: Kernel, data: Dataset, lam: Any, *, ax: Axes | None = None) -> Axes:
    """The eigenvalues t of WG/n, with λ and the effective dimension Σ t/(t + λ).

    It costs what `bounds.effective_dimension` does. Eigenvalues lost in rounding are left out.

    Args:
        kernel, data: as in `fit`.
        lam: λ, a scalar.
        ax: where to draw.
    """
    check_pair(kernel, data)
    lam = read_lam(lam, data, scalar=True)
    values, dimension = jax.device_get(_spectrum(kernel, data, lam))
    warn_if_unresolved(dimension)
    floor = max(np.finfo(values.dtype).eps * values.max(), -2 * values.min())
    values, ax = np.sort(values[values > floor])[::-1], axes_of(ax)
    ax.plot(np.arange(1, len(values) + 1), values, ".-", ms=3, lw=1)
    ax.axhline(float(lam), label=f"λ = {lam:.2g}", **GUIDE)
    if dimension > 0:
        ax.axvline(dimension, color="C1", lw=1, label=f"effective dimension {dimension:.1f}")
    ax.set(xscale="log", yscale="log", xlabel="rank", ylabel="eigenvalue")
    ax.legend(**LEGEND, loc="lower left")
    return ax


@program
def _spectrum(kernel: Kernel, data: Dataset, lam: Any) -> tuple[jax.Array, jax.Array]:
    values = operator_spectrum(kernel, data)
    return values, dimension_at(values, data.num_tasks, lam)


def bound_terms(bound: Certificate | ExcessRisk, *, ax: Axes | None = None) -> Axes:
    """A bar for each term of a bound and for their sum. The title says if it promises nothing.

    Args:
        bound: from `bounds.certify`, `bounds.excess_risk` or `bounds.minimize_excess_risk`.
        ax: where to draw.
    """
    message = "bound must come from ovk.bounds.certify or ovk.bounds.excess_risk"
    bound = on_host(bound, (Certificate, ExcessRisk), message, "value")
    caveats, ax = ["vacuous"] if bound.vacuous else [], axes_of(ax)
    if isinstance(bound, Certificate):
        title, names = "Error", ["ramp loss", "complexity", "confidence"]
        terms = [bound.ramp_loss, bound.complexity, bound.confidence]
        ax.axvline(0.5, **GUIDE)
        ax.set_xlabel("mean error over tasks (a coin has 0.5)")
    else:
        title, names, terms = "Excess risk", list(_TERMS), list(bound.terms)
        caveats += [] if bound.guaranteed else ["not guaranteed"]
        ax.set(xscale="log", xlabel="squared error")
    colors = ["C0"] * len(terms) + ["0.35"]
    bars = ax.barh([*names, "sum"], np.array([*terms, bound.value]), color=colors)
    ax.bar_label(bars, fmt="%.3g", padding=3)
    ax.margins(x=0.2)
    ax.yaxis.set_inverted(True)
    ax.set_title(f"{title} ≤ {bound.value:.3g}" + (f" ({', '.join(caveats)})" if caveats else ""))
    return ax
