"""Regression that chooses its own settings."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from .._auto.cleaning import tamed_targets
from .._auto.growth import grown, wakes
from .._auto.rows import Rows
from ._base import all_or_nothing
from ._context import as_estimator
from ._regressor import Regressor
from ._tuned import SelfTuning, words_of

# `partial_fit` tunes again at this many times the targets, so all tunings cost a few of the last.
_OUTGROWN = 1.5


class OVKRidgeCV(SelfTuning, Regressor):
    """Multi-task kernel ridge regression that chooses its kernel, its coupling and λ.

    X may hold gaps, categories, text that spells numbers or dates, and durations. A warning names
    any column that is ignored, or holds a code such as -9999. It averages Matérn, RBF and
    Laplacian kernels, each with a linear term, a lengthscale for each input, and a view of its
    own. Each is tuned by evidence, as `ovk.tune` would. Their weights, the coupling of the tasks
    and a transform of skewed targets are chosen on held-out rows, or on held-out entries if y has
    gaps. It is deterministic, and always computes in float64.

    Args:
        cv: None, a number of shuffled folds, a scikit-learn splitter, or (train, test) pairs of
            row indices. The default takes the rows as exchangeable: give a splitter for time
            series, or for groups of rows. It then governs λ and the bands too.
        task_graph: as in `OVKRidge`. It is one more candidate, whose strength is tuned.
        task_column, unseen_task: as in `OVKRidge`.
        verbose: whether to print `summary_` after fitting.

    Attributes:
        summary_: what was chosen and why, in a few lines.
        coupling_: "independent", "mean", "graph" or "learned".
        lengthscale_: the heaviest kernel's, one for each input, in its own units, or seconds for a
            time. It is inf for a constant input, and NaN for categories. The task column has none.
        lam_: its λ, for the standardised data.
        candidates_, errors_: the names of the candidates, and their held-out squared errors
            relative to the first's.
        model_: its `ovk.Model`, from (x - x_mean_)/x_scale_ to (y - y_mean_)/y_scale_. If
            `summary_` names an asinh or ranks, x or y is the transformed one, as are the
            lengthscales. If X has categories or telling gaps, x ends in their indicators.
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

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to y of shape (n,) or (n, m), in which NaN means "not observed".

        `groups` is passed to the splitter `cv`. If this fails, the estimator is as it was.
        """
        self._tune(self._tamed(self._read(X, y, sample_weight)), self.cv, groups)
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit again with these rows added, as `OVKRidge.partial_fit` does.

        What was tuned is kept, until the observed targets have grown by half since then, or an
        input or a target that was constant varies. X's categories are always kept: a new one warns.
        If `fit` had `groups` and this has none, its rows are one new group.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, y, sample_weight, groups)
        return self._add(X, y, sample_weight, groups)

    def _tamed(self, rows: Rows) -> Rows:
        columns = self.tasks_ if rows.task is None else self._targets
        names = ["y" if self._flat else f"Column {name} of y" for name in columns]
        return tamed_targets(rows, names, self.tasks_.tolist())

    def _without_codes(self, Y: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        if "given" not in getattr(self, "_training", ()):  # an older release fitted it
            return Y
        old = self._given()
        targets = Y.reshape(-1, old.Y.shape[1])
        new = Rows(np.empty((len(targets), 0)), targets, task, np.ones(len(targets)), old.num_tasks)
        both = self._tamed(old._replace(X=old.X[:, :0]).joined(new))
        return both.Y[old.size :].reshape(Y.shape)

    def _given(self) -> Rows:
        """Of release 0.2.0's there are only those that it had cleaned."""
        if "given" in self._training:
            return Rows(*self._training["given"])
        assert self._cleaning is not None
        rows, width = self._trained().rows, self._cleaning["ranges"].shape[1]
        return rows._replace(X=rows.X[:, :width], weights=rows.weights * self._training["weight"])

    def _grow(self, more: Rows, was: np.ndarray, groups: Any) -> None:
        kept, old, members = self._training, self._given(), self._members()
        before, went = self._prepared(old)
        cv = self.cv
        if isinstance(cv, Iterator):  # `fit` used it up
            went = went.reshape(-1, len(self._targets))
            pairs = kept.get("splits") or []
            cv = [[np.flatnonzero(np.isin(went, part).any(1)) for part in p] for p in pairs] or None
        given = self._tamed(old.renumbered(was).joined(more._replace(X=self._tamed_inputs(more.X))))
        if (known := kept.get("groups")) is not None:
            batch = np.full(more.size // len(self._targets), f"after {old.size} rows")
            groups = np.r_[known, words_of(batch if groups is None else groups)]
        rows, places = self._prepared(given)
        tuned = kept.get("tuned", int(before.observed.sum()))
        if rows.observed.sum() >= _OUTGROWN * tuned or wakes(before, rows, was):
            return self._tune(given, cv, groups)
        # Each row keeps its weight beside nλ, though the weights are brought to a mean of one.
        n = rows.size * old.weights[old.useful].sum() / given.weights[given.useful].sum()
        with as_estimator():
            parts = was, len(self._targets)
            self._keep_members(
                [grown(one, rows, *parts, one.model.lam * n, kept["intercept"]) for one in members]
            )
        splits = kept.get("splits") and self._splits(given, cv, groups, places)
        self._training = {"given": tuple(given), "intercept": kept["intercept"], "splits": splits}
        self._training |= {"tuned": tuned, "groups": words_of(groups)}
