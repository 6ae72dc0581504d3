"""What the estimators that choose their own settings share."""

import numbers
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from .._auto.choose import choose
from .._auto.cleaning import Filling, report_empty, tamed, usable_ranges
from .._auto.members import Member
from .._auto.rows import Pairs, Rows
from .._auto.scaling import canonical
from .._auto.spread import Training
from .._auto.units import Units
from .._kernels.output import OutputKernel
from ._base import Estimator
from ._columns import word_of
from ._context import as_estimator
from ._inputs import input_names
from ._tasks import edge_weights


class SelfTuning(Estimator):
    cv: Any
    verbose: bool
    _reads_any_table = True
    # What older releases stored lacks these. `_others` are the members after the heaviest.
    _cleaning: dict[str, Any] | None = None
    _warps: tuple[Any, Any] = None, None
    _others: tuple[tuple[float, tuple[Any, ...], Any], ...] = ()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def get_metadata_routing(self) -> Any:
        """As in scikit-learn. `groups` are requested if `cv` uses them, unless that was set."""
        routing = super().get_metadata_routing()
        wanted = get_routing_for_object(self.cv).consumes("split", ["groups"])
        if wanted and routing.fit.requests.get("groups") is None:
            routing = get_routing_for_object(routing)  # a copy
            routing.fit.add_request(param="groups", alias=True)
        return routing

    def _tune(self, given: Rows, cv: Any, groups: Any, *, labels: bool = False) -> None:
        given = given._replace(X=given.X.astype(float), Y=given.Y.astype(float))
        ranges = usable_ranges(given.X[given.useful], input_names(self, given.X.shape[1]))
        rows, places = canonical(given._replace(X=tamed(given.X, ranges)))
        filling, splits = Filling.of(rows), self._splits(given, cv, groups, places)
        gaps = np.isnan(rows.X).mean(0)
        self._cleaning = {"ranges": ranges, "filling": tuple(filling), "gaps": gaps}
        rows = rows._replace(X=filling.filled(rows.X))
        with as_estimator():
            chosen = choose(rows, splits, self._edges(), len(self._targets), labels=labels)
        self._training = {"given": tuple(given), "intercept": chosen.intercept, "splits": splits}
        self._training |= {"tuned": int(rows.observed.sum()), "groups": words_of(groups)}
        self._keep_members(chosen.members)
        inputs = self.n_features_in_ - (self.task_column is not None)
        self.lengthscale_, self.coupling_ = chosen.lengthscales[:inputs], chosen.coupling
        self.lengthscale_[[j for j, known in enumerate(self._levels_in or []) if known]] = np.nan
        self.candidates_, self.errors_ = list(chosen.errors), np.array([*chosen.errors.values()])
        self.summary_ = chosen.summary
        if splits is None and cv is not None:
            self.summary_ += "\ncv was not used: it holds out only copies of its training rows."
        if self.verbose:
            print(self.summary_)

    def _on_empty(self, message: str) -> None:
        raise ValueError(f"{message}, so nothing says how to predict it. Drop that column.")

    def _splits(self, rows: Rows, cv: Any, groups: Any, places: np.ndarray) -> Pairs | None:
        if cv is None:
            if groups is not None:
                raise ValueError("groups needs a splitter that uses them, such as cv=GroupKFold().")
            return None
        if isinstance(cv, str):
            raise ValueError(
                f"cv must be a number of folds, a splitter or pairs of rows; got {cv!r}. "
                "With cv=None, rows are left out one at a time."
            )
        folds, q = isinstance(cv, numbers.Integral), len(self._targets)
        splitter = KFold(cv, shuffle=True, random_state=0) if folds else check_cv(cv)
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

    def _keep_members(self, members: list[Member]) -> None:
        (_, units, self.model_), *others = members
        self.x_mean_, self.x_scale_, self.y_mean_, self.y_scale_ = units[:4]
        self._warps, self._pooled = (units.x_warp, units.y_warp), units.ones
        self._others = tuple((weight, tuple(units), model) for weight, units, model in others)
        self.lam_ = float(self.model_.lam)

    def _members(self) -> list[Member]:
        moments = self.x_mean_, self.x_scale_, self.y_mean_, self.y_scale_
        others = [Member(weight, Units(*units), model) for weight, units, model in self._others]
        weight = 1 - sum(member.weight for member in others)
        return [Member(weight, Units(*moments, *self._warps, self._pooled), self.model_), *others]

    def _prepared(self, given: Rows) -> tuple[Rows, np.ndarray]:
        """As the members were fitted to them, and where each row went."""
        assert self._cleaning is not None
        rows, places = canonical(given._replace(X=tamed(given.X, self._cleaning["ranges"])))
        return rows._replace(X=Filling(*self._cleaning["filling"]).filled(rows.X)), places

    def _trained(self) -> Training:
        members, kept = self._members(), self._training
        if "given" not in kept:  # release 0.2.0 kept the rows in its model's units
            return Training(
                members, members[0].units.original(Rows(*kept["rows"])), kept["intercept"]
            )
        return Training(
            members, self._prepared(Rows(*kept["given"]))[0], kept["intercept"], kept["splits"]
        )

    def _tamed_inputs(self, X: np.ndarray) -> np.ndarray:
        """New ones, with NaN for codes."""
        assert self._cleaning is not None
        X, names = X.astype(float), input_names(self, X.shape[1])
        own, kept = len(self._levels_in), self._cleaning
        report_empty(X[:, :own], kept.get("gaps", np.ones(own))[:own], names)
        known = np.where(np.isnan(tamed(X, kept["ranges"])), np.nan, X)
        return Filling(*kept["filling"]).within_reach(known, names)

    def _cleaned(self, X: np.ndarray) -> np.ndarray:
        if (kept := self._cleaning) is None:
            return X
        return Filling(*kept["filling"]).filled(tamed(self._tamed_inputs(X), kept["ranges"]))


def words_of(groups: Any) -> np.ndarray | None:
    """Groups as text, which a file can hold."""
    return None if groups is None else np.array([*map(word_of, np.asarray(groups, object).ravel())])
