"""What the estimators that choose their own settings share."""

import numbers
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, check_cv

from .._auto.choose import choose
from .._auto.cleaning import Filling, tamed, usable_ranges
from .._auto.rows import Rows, evaluate
from .._auto.scaling import canonical
from .._auto.trials import Pairs
from .._auto.units import Units
from .._kernels.output import OutputKernel
from ._base import Estimator
from ._context import as_estimator
from ._inputs import input_names
from ._tasks import edge_weights


class SelfTuning(Estimator):
    cv: Any
    verbose: bool
    _reads_any_table = True
    # A model of release 0.1.0 has none of these.
    _cleaning: dict[str, Any] | None = None
    _warps: tuple[Any, Any] = None, None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _tune(self, given: Rows, groups: Any, *, labels: bool = False) -> None:
        given = given._replace(X=given.X.astype(float), Y=given.Y.astype(float))
        names = input_names(self, given.X.shape[1])
        ranges = usable_ranges(given.X[given.useful], names)
        rows, places = canonical(given._replace(X=tamed(given.X, ranges)))
        filling, splits = Filling.of(rows), self._splits(given, groups, places)
        self._cleaning = {"ranges": ranges, "filling": tuple(filling)}
        rows = rows._replace(X=filling.filled(rows.X))
        with as_estimator():
            chosen = choose(rows, splits, self._edges(), len(self._targets), labels=labels)
        self._training = chosen.training | {"weight": given.weights[given.useful].sum() / rows.size}
        self._set_units(chosen.units)
        inputs = self.n_features_in_ - (self.task_column is not None)
        self.lengthscale_, self.coupling_ = chosen.lengthscales[:inputs], chosen.coupling
        self.lengthscale_[[j for j, known in enumerate(self._levels_in or []) if known]] = np.nan
        self.candidates_, self.errors_ = list(chosen.errors), np.array([*chosen.errors.values()])
        self.lam_, self.summary_ = float(chosen.model.lam), chosen.summary
        if splits is None and self.cv is not None:
            self.summary_ += "\ncv was not used: it holds out only copies of its training rows."
        self._keep(chosen.model)
        if self.verbose:
            print(self.summary_)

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
        folds, q = isinstance(self.cv, numbers.Integral), len(self._targets)
        splitter = KFold(self.cv, shuffle=True, random_state=0) if folds else check_cv(self.cv)
        rows, places = rows.take(slice(None, None, q)), places.reshape(-1, q)
        pairs = splitter.split(rows.X, rows.Y if rows.task is None else rows.task, groups)
        splits = [(np.setdiff1d(places[a], [-1]), np.setdiff1d(places[b], [-1])) for a, b in pairs]
        splits = [(train, test) for train, test in splits if len(train) and len(test)]
        if not splits:
            raise ValueError(
                "cv has no split with observed targets on both sides. A generator of splits is "
                "used up by one fit: pass a list."
            )
        # A copy of a training row tests nothing.
        splits = [(train, np.setdiff1d(test, train)) for train, test in splits]
        return [(train, test) for train, test in splits if len(test)] or None

    def _edges(self) -> np.ndarray | None:
        if self.task_graph is None:
            return None
        edges = edge_weights(self.task_graph, self.tasks_)
        return np.asarray(OutputKernel.from_graph(edges, 1.0).parameters["edge_weights"])

    def _set_units(self, units: Units) -> None:
        self.x_mean_, self.x_scale_, self.y_mean_, self.y_scale_ = units[:4]
        self._warps, self._pooled = (units.x_warp, units.y_warp), units.ones

    def _units(self) -> Units:
        moments = self.x_mean_, self.x_scale_, self.y_mean_, self.y_scale_
        return Units(*moments, *self._warps, self._pooled)

    def _cleaned(self, X: np.ndarray) -> np.ndarray:
        if self._cleaning is None:
            return X
        filling = Filling(*self._cleaning["filling"])
        X = tamed(X.astype(float), self._cleaning["ranges"])
        filling.report_far(X, input_names(self, X.shape[1]))
        return filling.filled(X)

    def _inputs(self, X: np.ndarray) -> np.ndarray:
        return self._units().inputs(X)

    def _warp_of(self, task: np.ndarray | None) -> np.ndarray | None:
        return self._units().warp_of(task)

    def _evaluate(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        values = evaluate(self.model_, self._inputs(X), task, checked=True)
        return self._units().targets(values, task)
