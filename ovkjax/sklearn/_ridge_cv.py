"""Regression that chooses its own settings."""

import numbers
from typing import Any, Self

import jax
import numpy as np
from sklearn.model_selection import KFold, check_cv

from .._auto.family import Family
from .._auto.final import Final, finish
from .._auto.routes import is_direct
from .._auto.rows import Rows, evaluate
from .._auto.scaling import canonical, moments, target_moments
from .._auto.search import Choice, search
from .._auto.spread import record
from .._auto.trials import Pairs, Plan, plan
from .._kernels.dot import Linear
from .._kernels.operator import Separable
from .._kernels.output import OutputKernel
from .._ridge.fit import fit
from ._base import Regressor
from ._tasks import edge_weights

# With fewer rows than this in the tuning sample, a task has no scale or noise level of its own.
_OWN_SCALE = 20


class OVKRidgeCV(Regressor):
    """Multi-task kernel ridge regression that chooses its kernel, its coupling and λ.

    It standardises X and y, and starts from a Matérn-3/2 plus a linear kernel with independent
    tasks. It then tries couplings, and a lengthscale for each input. Each candidate is tuned by
    evidence, and judged on held-out rows, or on held-out entries if y has gaps. A coupling must
    gain 1% and a standard error. Last, λ is validated on all the rows.

    Large data are tuned on a sample, and fitted by conjugate gradients or the Nyström method.
    It is deterministic, and always computes in float64.

    Args:
        cv: None, a number of shuffled folds, a scikit-learn splitter, or (train, test) pairs of
            row indices. The default takes the rows as exchangeable: give a splitter for time
            series, or for groups of rows.
        task_graph: as in `OVKRidge`. It is one more candidate, whose strength is tuned.
        task_column, unseen_task: as in `OVKRidge`.
        verbose: whether to print `summary_` after fitting.

    Attributes:
        summary_: what was chosen and why, in a few lines.
        coupling_: "independent", "mean", "graph" or "learned".
        lengthscale_: one for each input, in its own units. It is inf for a constant input, and
            for all if the linear kernel won.
        lam_: λ, for the standardised data.
        candidates_, errors_: the names of the candidates, and their held-out squared errors
            relative to the first's.
        model_: the `ovk.Model` from (x - x_mean_)/x_scale_ to (y - y_mean_)/y_scale_.
        tasks_: as in `OVKRidge`.

    Example:
        >>> from ovkjax.sklearn import OVKRidgeCV
        >>> X = np.linspace(0, 6, 60)[:, None]
        >>> Y = np.sin(X) * [1, 100] + np.random.default_rng(0).normal(0, 0.01, (60, 2))
        >>> bool(OVKRidgeCV().fit(X[::2], Y[::2]).score(X[1::2], Y[1::2]) > 0.99)
        True
    """

    def __init__(
        self,
        *,
        cv: Any = None,
        task_graph: Any = None,
        task_column: int | str | None = None,
        unseen_task: str = "error",
        verbose: bool = False,
    ) -> None:
        self.cv = cv
        self.task_graph = task_graph
        self.task_column = task_column
        self.unseen_task = unseen_task
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to y of shape (n,) or (n, m), in which NaN means "not observed".

        `groups` is passed to the splitter `cv`.
        """
        given = self._read(X, y, sample_weight)
        rows, places = canonical(given._replace(X=given.X.astype(float), Y=given.Y.astype(float)))
        splits = self._splits(given, groups, places)
        with jax.enable_x64(True):
            edges = self._edges()
            rows, varies = self._standardize(rows)
            if varies.any():
                self._select(rows, varies, edges, splits)
            else:
                self._fit_constants(rows)
        if splits is None and self.cv is not None:
            self.summary_ += "\ncv was not used: it holds out only copies of its training rows."
        if self.verbose:
            print(self.summary_)
        return self

    def _on_empty(self, message: str) -> None:
        raise ValueError(f"{message}, so nothing says how to predict it. Drop that column.")

    def _splits(self, rows: Rows, groups: Any, places: np.ndarray) -> Pairs | None:
        if self.cv is None:
            if groups is not None:
                raise ValueError("groups needs a splitter that uses them, such as cv=GroupKFold().")
            return None
        if isinstance(self.cv, str):
            raise ValueError(
                f"cv must be a number of folds, a splitter or pairs of rows; got {self.cv!r}. "
                "With cv=None, λ is chosen by leave-one-out wherever that is affordable."
            )
        folds = isinstance(self.cv, numbers.Integral)
        splitter = KFold(self.cv, shuffle=True, random_state=0) if folds else check_cv(self.cv)
        pairs = splitter.split(rows.X, rows.Y if rows.task is None else rows.task, groups)
        splits = [(np.setdiff1d(places[a], [-1]), np.setdiff1d(places[b], [-1])) for a, b in pairs]
        splits = [(train, test) for train, test in splits if len(train) and len(test)]
        if not splits:
            raise ValueError("cv has no split with observed targets on both sides.")
        # A copy of a training row tests nothing.
        splits = [(train, np.setdiff1d(test, train)) for train, test in splits]
        return [(train, test) for train, test in splits if len(test)] or None

    def _edges(self) -> np.ndarray | None:
        if self.task_graph is None:
            return None
        edges = edge_weights(self.task_graph, self.tasks_)
        return np.asarray(OutputKernel.from_graph(edges, 1.0).parameters["edge_weights"])

    def _standardize(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """The rows in standard units, and which tasks are not constant."""
        self.x_mean_, deviation = moments(rows.X, rows.weights)
        # Nothing is known of an input that never varied, so it has no effect when it does.
        self.x_scale_ = np.where(deviation > 0, deviation, np.inf)
        self._pooled = rows.task is not None and bool(
            plan(rows, None).sample.total(np.ones(1)).min() < _OWN_SCALE
            or not target_moments(rows, pooled=False)[1].all()
        )
        self.y_mean_, deviation = target_moments(rows, self._pooled)
        self.y_scale_ = np.where(deviation > 0, deviation, 1)
        Y = (rows.Y - rows.spread(self.y_mean_)) / rows.spread(self.y_scale_)
        return rows._replace(X=self._inputs(rows.X), Y=Y), deviation > 0

    def _inputs(self, X: np.ndarray) -> np.ndarray:
        X = (X - self.x_mean_) / self.x_scale_
        return np.c_[X, np.ones(len(X))] if self._pooled else X

    def _evaluate(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        tasks = np.arange(len(self.tasks_))[None] if task is None else task[:, None]
        values = evaluate(self.model_, self._inputs(X), task, checked=True)
        return values * self.y_scale_[tasks] + self.y_mean_[tasks]

    def _select(
        self, rows: Rows, varies: np.ndarray, edges: np.ndarray | None, splits: Pairs | None
    ) -> None:
        # A constant output has unbounded evidence, which would drown the others'.
        live = rows
        if not varies.all():
            live = rows._replace(Y=rows.Y[:, varies], num_tasks=int(varies.sum()))
        graph = None if edges is None else _spectrum(edges[np.ix_(varies, varies)])
        family = Family(graph, len(self.x_mean_), live.num_tasks, self._pooled)
        trials = plan(live, splits)
        choice = search(family, trials, try_linear=not is_direct(rows))
        final = finish(family, choice.params, rows, splits=splits, varies=varies, thorough=True)
        if final.relearned is not None:
            choice = _with_relearned(choice, *final.relearned)

        linear = choice.winner.input == "linear"
        self.y_scale_ = self.y_scale_ * final.scales
        self.lengthscale_ = self.x_scale_ * (
            np.inf if linear else family.lengthscales(final.params)
        )
        self.coupling_ = choice.winner.coupling.replace("relearned", "learned")
        self.lam_ = float(final.model.lam)
        self.candidates_, self.errors_ = list(choice.errors), np.array([*choice.errors.values()])
        self.summary_ = _summary(choice, final, trials, rows.size)
        self._keep(final.model)
        rows = rows._replace(Y=rows.Y / rows.spread(final.scales))
        self._training = record(rows, family.intercept, final.route.solver, self.y_scale_ * varies)

    def _fit_constants(self, rows: Rows) -> None:
        self.lengthscale_ = np.full(len(self.x_mean_), np.inf)
        self.coupling_, self.lam_ = "independent", 1.0
        self.candidates_, self.errors_ = [], np.zeros(0)
        self.summary_ = "Chose a constant for each task, since y does not vary."
        kernel = Separable(Linear(), OutputKernel.identity(rows.num_tasks))
        self._keep(fit(kernel, rows._replace(Y=0 * rows.Y).dataset(), self.lam_))
        self._training = record(rows, False, None, np.zeros(rows.num_tasks))


def _spectrum(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the graph's Laplacian, scaled to a mean eigenvalue of one."""
    values, vectors = np.linalg.eigh(np.diag(edges.sum(1)) - edges)
    return np.maximum(values, 0) / (values.mean() or 1), vectors


def _with_relearned(choice: Choice, wins: bool, ratio: float) -> Choice:
    candidate = choice.winner._replace(coupling="relearned")
    errors = choice.errors | {candidate.name: choice.errors[choice.winner.name] * ratio}
    return choice._replace(winner=candidate if wins else choice.winner, errors=errors)


def _summary(choice: Choice, final: Final, trials: Plan, n: int) -> str:
    lines = [f"Chose {choice.winner.name}, tuned on {trials.sample.size} of {n} rows."]
    if len(choice.errors) > 1:
        lines.append(f"Relative error on {trials.description}:")
        for name, error in choice.errors.items():
            lines.append(f"  {'*' if name == choice.winner.name else ' '} {error:.3f}  {name}")
    elif not trials.trials:
        lines.append("There are too few rows to validate anything else.")
    lam = float(final.model.lam)
    return "\n".join([*lines, f"λ = {lam:.3g} {final.route.description}."])
