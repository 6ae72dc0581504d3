"""From clean rows to a fitted model, and an account of how it was chosen."""

from typing import Any, NamedTuple

import numpy as np

from .._kernels.dot import Linear
from .._kernels.operator import Separable
from .._kernels.output import OutputKernel
from .._ridge.fit import fit
from .._ridge.model import Model
from .family import Family, public
from .final import Final, finish
from .rows import Rows
from .search import Choice, search
from .spread import record
from .trials import Pairs, Plan, plan
from .units import Units, Views, own_moments

# Tasks have their own noise levels and intercepts if most have this many rows in the tuning
# sample, and all have the second number.
_OWN, _LEAST = 20, 5


class Chosen(NamedTuple):
    """`lengthscales` are in the units of the warped inputs. `training` is what `record` gives."""

    model: Model
    units: Units
    training: dict[str, Any]
    lengthscales: np.ndarray
    coupling: str
    errors: dict[str, float]
    summary: str


def choose(
    rows: Rows, splits: Pairs | None, edges: np.ndarray | None, targets: int, *, labels: bool
) -> Chosen:
    """`edges` are between tasks, and `targets` is as in `Views`. `labels` says that Y is ±1."""
    trials = plan(rows, splits)
    pooled = rows.task is not None and (labels or _are_small(rows, trials.sample))
    views = Views(rows, pooled, targets)
    if not (varies := views.varies).any():
        return _constants(rows, views.units())
    if edges is not None:
        edges = np.kron(edges, np.eye(targets))[np.ix_(varies, varies)]
    graph = None if edges is None else _spectrum(edges)
    family = Family(graph, rows.X.shape[1], int(varies.sum()), pooled, targets)
    choice = search(family, trials, views)
    family, units = choice.winner.family, views.units(*choice.winner.traits)
    rows = units.standard(rows)
    final = finish(family, choice.params, rows, splits, varies)
    if final.relearned is not None:
        choice = _with_relearned(choice, *final.relearned)

    units = units._replace(y_scale=units.y_scale * final.scales)
    rows = rows._replace(Y=rows.Y / rows.spread(final.scales))
    lengths = np.inf if choice.winner.input == "linear" else family.lengthscales(final.params)
    return Chosen(
        public(final.model),
        units,
        record(rows, family.intercept, final.route.solver, units.y_scale * varies),
        units.x_scale * lengths,
        choice.winner.coupling.replace("relearned", "learned"),
        choice.errors,
        _summary(choice, final, trials, rows.size),
    )


def _are_small(rows: Rows, sample: Rows) -> bool:
    counts = sample.total(np.ones(1))
    return bool(np.median(counts) < _OWN or counts.min() < _LEAST or not own_moments(rows)[1].all())


def _constants(rows: Rows, units: Units) -> Chosen:
    rows = units.standard(rows)._replace(Y=0 * rows.Y)
    model = fit(Separable(Linear(), OutputKernel.identity(rows.num_tasks)), rows.dataset(), 1.0)
    training = record(rows, False, None, np.zeros(rows.num_tasks))
    summary = "Chose a constant for each task, since y does not vary."
    return Chosen(model, units, training, units.x_scale * np.inf, "independent", {}, summary)


def _spectrum(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the graph's Laplacian, scaled to a mean eigenvalue of one."""
    values, vectors = np.linalg.eigh(np.diag(edges.sum(1)) - edges)
    return np.maximum(values, 0) / (values.mean() or 1), vectors


def _with_relearned(choice: Choice, wins: bool, ratio: float) -> Choice:
    candidate = choice.winner._replace(coupling="relearned")
    errors = choice.errors | {candidate.name: choice.errors[choice.winner.name] * ratio}
    return choice._replace(winner=candidate if wins else choice.winner, errors=errors)


def _summary(choice: Choice, final: Final, trials: Plan, n: int) -> str:
    seen = sum(part.size for part in trials.parts)
    unit = "rows" if choice.winner.family.targets == 1 else "entries"
    lines = [f"Chose {choice.winner.name}, tuned on {seen} of {n} {unit}."]
    if len(choice.errors) > 1:
        lines.append(f"Relative error on {trials.description}:")
        for name, error in choice.errors.items():
            lines.append(f"  {'*' if name == choice.winner.name else ' '} {error:.3f}  {name}")
    elif not trials.trials:
        lines.append("There are too few rows to validate anything else.")
    lam = float(final.model.lam)
    return "\n".join([*lines, f"λ = {lam:.3g} {final.route.description}."])
