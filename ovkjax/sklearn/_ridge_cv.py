"""Regression that chooses its own settings."""

from typing import Any, Self

import numpy as np

from .._auto.cleaning import tamed_targets
from .._auto.growth import grown
from .._auto.rows import Rows
from ._regressor import Regressor
from ._tuned import SelfTuning


class OVKRidgeCV(SelfTuning, Regressor):
    """Multi-task kernel ridge regression that chooses its kernel, its coupling and λ.

    X may hold gaps, categories, text that spells numbers or dates, and durations. A warning names
    any column that is ignored, or has wild values. It starts from a Matérn-3/2 plus a linear kernel
    on standardised data, with independent tasks. It then tries couplings, transforms of skewed
    columns, other kernels, and a lengthscale for each input. Each candidate is tuned by evidence,
    and judged on held-out rows, or on held-out entries if y has gaps. Last, λ is validated on all
    the rows.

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
        lengthscale_: one for each input, in its own units, or seconds for a time. It is inf for a
            constant input, and for all if the linear kernel won, and NaN for categories. The task
            column has none.
        lam_: λ, for the standardised data.
        candidates_, errors_: the names of the candidates, and their held-out squared errors
            relative to the first's.
        model_: the `ovk.Model` from (x - x_mean_)/x_scale_ to (y - y_mean_)/y_scale_. If
            `summary_` names an asinh, x or y is the transformed one, as are the lengthscales. If X
            has categories or telling gaps, x ends in their indicators.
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
        self._tune(self._tamed(self._read(X, y, sample_weight)), groups)
        return self

    def _tamed(self, rows: Rows) -> Rows:
        columns = self.tasks_ if rows.task is None else self._targets
        names = ["y" if self._flat else f"Column {name} of y" for name in columns]
        if rows.task is not None:
            names = [f"{name}, in the task {task}," for task in self.tasks_ for name in names]
        return tamed_targets(rows, names)

    def _grow(self, more: Rows, was: np.ndarray) -> None:
        parts = self.model_, self._units(), self._training, self._tamed(more), was
        model, units, self._training = grown(*parts, len(self._targets))
        self._set_units(units)
        self._keep(model)
        self.lam_ = float(model.lam)
