"""Regression with given settings."""

from typing import Any, Self

import numpy as np

from .._auto.rows import Rows
from .._auto.spread import Training
from ._base import all_or_nothing
from ._context import as_estimator
from ._given import fit_given
from ._regressor import Regressor


class OVKRidge(Regressor):
    """Multi-task kernel ridge regression: `ovk.fit` as an estimator.

    It minimises (1/n) Σᵢ wᵢ‖f(xᵢ) - yᵢ‖² + λ‖f‖² over the observed entries of y, and rescales
    nothing. It computes in float32 if X and y are both float32, and otherwise in float64.

    Args:
        kernel: a scalar kernel such as `ovk.Matern(2.0)`, or a whole operator-valued one. The
            default is an RBF whose lengthscale is the root of the inputs' total variance.
        lam: λ, a scalar or one for each of `tasks_`. A Series or a dictionary is matched by name.
            scikit-learn's `alpha` is nλ.
        output: None or "independent"; "mean", to draw each task to the mean of all; an
            `ovk.OutputKernel` in the order of `tasks_`; or a penalty from `ovk.penalties`, under
            which the coupling is learned. "learned" is `TraceInverse()`.
        task_graph: edge weights between tasks, in place of `output`. A DataFrame is matched to
            the tasks by name, and with `task_column` may name tasks that have no rows. An array
            is in the order of `tasks_`.
        eta: η in A = L + ηI, for "mean" and `task_graph`. A smaller one couples more strongly.
        intercept: True for one unpenalised constant a task, "shared" for one in all, or False.
        solver: as in `ovk.fit`.
        task_column: the name or position of the column of X that holds each row's task, as a
            label of any type. If y has several targets, each is coupled across the tasks.
        unseen_task: "error", or "average" to predict a new task as the mean of the known ones.

    Attributes:
        model_: the `ovk.Model`, with NumPy leaves.
        tasks_: the sorted labels of `task_column`, or the names or positions of y's columns.

    Example:
        >>> from ovkjax.sklearn import OVKRidge
        >>> X = [[0.0, "a"], [1.0, "a"], [0.0, "b"], [1.0, "b"]]
        >>> ridge = OVKRidge(ovk.Linear(), lam=1e-6, task_column=1).fit(X, [0, 1, 5, 3])
        >>> print(ridge.predict([[2.0, "a"], [2.0, "b"]]).round(2))
        [2. 1.]
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        lam: Any = 1e-3,
        output: Any = None,
        task_graph: Any = None,
        eta: float = 0.1,
        intercept: bool | str = True,
        solver: Any = None,
        task_column: int | str | None = None,
        unseen_task: str = "error",
    ) -> None:
        self.kernel = kernel
        self.lam = lam
        self.output = output
        self.task_graph = task_graph
        self.eta = eta
        self.intercept = intercept
        self.solver = solver
        self.task_column = task_column
        self.unseen_task = unseen_task

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to y of shape (n,) or (n, m), in which NaN means "not observed"."""
        self._fit(self._read(X, y, sample_weight))
        return self

    def _grow(self, more: Rows, was: np.ndarray, groups: Any) -> None:
        self._fit(Rows(*self._training["rows"]).renumbered(was).joined(more.take(more.useful)))

    def _fit(self, rows: Rows) -> None:
        dtype = np.result_type(rows.X, rows.Y)
        with as_estimator():
            self._keep(fit_given(self, rows._replace(X=rows.X.astype(dtype)), "squared"))
        rows = rows.take(np.arange(rows.size))  # a copy, since the arrays may be the caller's
        self._training = {"rows": tuple(rows), "intercept": self.intercept}

    def _trained(self) -> Training:
        kept = self._training
        return Training(self._members(), Rows(*kept["rows"]), kept["intercept"])
