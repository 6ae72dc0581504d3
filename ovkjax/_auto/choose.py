"""From clean rows to an average of fitted models, and an account of how it was chosen.

Every kernel is tuned by evidence, and judged by its errors on held-out entries. The first one
decides how the tasks are coupled and whether targets are transformed, and the others follow it.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from .._base.checks import ConvergenceWarning
from .._kernels.dot import Linear
from .._kernels.operator import Separable
from .._kernels.output import OutputKernel
from .._solvers.limits import FEW_INPUTS
from .candidates import SHAPES, Candidate, curve_of
from .members import Member, fitted, with_outputs
from .rows import Pairs, Rows
from .units import PLAIN, Units, Views, own_moments, unwarped
from .validation import Trials

# Tasks have their own noise levels and intercepts if most have this many rows in the sample, and
# all have the second number.
_OWN, _LEAST = 20, 5
# A free B needs this many entries for each task. So many tasks may each have a term of their own.
_ENTRIES_A_TASK, _FEW_TASKS = 10, 8
# So many entries take no longer to factor than their programs do to compile.
_DENSE = 1536
# The share of the error that a change must gain.
_GAIN = 0.01
# An output that is predicted to within this share of its deviation gains little by doing better.
_CLOSE = 0.03
# The average's weights are drawn this far towards equal ones, among kernels whose loss is within
# this factor of the least. A lighter kernel is not worth a tuning on more rows than the sample.
_EVENED, _RIVAL, _LIGHT = 0.2, 1.5, 0.2
# Given splits may ask for so many times the evidence's λ, which takes the rows as independent.
_FACTORS = 10.0 ** np.arange(-1, 5)

_COUPLINGS = {
    "independent": "independent tasks",
    "mean": "tasks coupled to their mean",
    "graph": "tasks coupled by the graph",
    "learned": "a learned coupling",
}


class Chosen(NamedTuple):
    """`members` has the heaviest first. The `lengthscales` are its own, in the inputs' units."""

    members: list[Member]
    intercept: bool | str
    lengthscales: np.ndarray
    coupling: str
    errors: dict[str, float]
    summary: str


class _Tried(NamedTuple):
    """`values` are the held-out ones, in the units of the transformed targets, at `factor` times
    the candidate's noise."""

    candidate: Candidate
    bent: bool
    values: np.ndarray
    factor: float

    @property
    def name(self) -> str:
        traits = ["a term for each task"] * (len(self.candidate.kernel.terms) > 1)
        traits += ["asinh of targets"] * self.bent
        return ", ".join([self.candidate.shape, _COUPLINGS[self.candidate.coupling], *traits])


def choose(
    rows: Rows, splits: Pairs | None, edges: np.ndarray | None, targets: int, *, labels: bool
) -> Chosen:
    """`edges` are between tasks, and `targets` is as in `Views`. `labels` says that Y is ±1."""
    trials = Trials.of(rows, splits)
    pooled = rows.task is not None and (labels or _are_small(rows, trials.sample))
    views = Views(rows, pooled, targets)
    if not views.varies.any():
        return _constants(rows, views.units())
    judge = _Judge(views, trials, validates_lam=splits is not None)
    if edges is not None and rows.task is None:
        edges = edges[np.ix_(views.varies, views.varies)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        best = judge.structure(edges, labels)  # a candidate whose solve fails is never chosen
        tried = [best]
        for shape in best.candidate.other_shapes if trials.masks != [] else ():
            candidate = best.candidate.in_shape(shape, views.width)
            tried.append(judge.tried(candidate, best.bent))
    weights, whole = judge.weights(tried), trials.sample.size == rows.size
    kept = np.argsort(-weights)[: max(np.sum(weights > (0 if whole else _LIGHT)), 1)]
    shares = weights[kept] / weights[kept].sum()
    members = [judge.member(tried[i], share, whole) for i, share in zip(kept, shares, strict=True)]

    names = [tried[i].name for i in kept]
    each = [curve_of(term).lengthscale for term in members[0].model.kernel.terms]
    lengths = np.broadcast_to(np.min(each, 0), views.width)
    return Chosen(
        members,
        best.candidate.intercept,
        members[0].units.x_scale * lengths[: rows.X.shape[1]],
        best.candidate.coupling,
        judge.errors,
        _summary(
            dict(zip(names, members, strict=True)),
            judge.errors,
            trials,
            rows,
            best.candidate.has_neighbors,
        ),
    )


class _Judge:
    def __init__(self, views: Views, trials: Trials, validates_lam: bool) -> None:
        self.views, self.trials = views, trials
        self.factors = _FACTORS if validates_lam else np.ones(1)
        self.errors: dict[str, float] = {}
        self._first: _Tried | None = None

    def _standard(self, rows: Rows, units: Units) -> Rows:
        """Without the constant tasks, whose evidence has no bound."""
        rows, varies = units.standard(rows), self.views.varies
        return (
            rows
            if varies.all()
            else rows._replace(Y=rows.Y[:, varies], num_tasks=int(varies.sum()))
        )

    def structure(self, edges: np.ndarray | None, labels: bool) -> _Tried:
        """The first shape, with each change that pays."""
        views, rows = self.views, self.views.rows
        sample = self._standard(self.trials.sample, views.units())
        candidate, m = (
            Candidate.first(sample, views.pooled, views.targets, labels),
            sample.num_tasks,
        )
        unlike = rows.task is None and 1 < m <= _FEW_TASKS
        unlike = unlike and (rows.X.shape[1] <= FEW_INPUTS or not rows.observed.all())
        candidate = candidate._replace(
            dense=unlike and not rows.observed.all() and sample.observed.sum() <= _DENSE
        )
        # Small tasks lose little by sharing a mean. Only a coupling fills gaps in long data, and a
        # sample shows too little of them to doubt it.
        small = views.pooled and m > views.targets
        long = sample.size < rows.size and not rows.observed.all() and m > 1
        if small or long:
            candidate = candidate.coupled("mean" if small else "learned", sample, edges)
        base = best = self.tried(candidate, afresh=True)
        if self.trials.masks == []:
            return best
        shared = views.targets > 1 or (labels and rows.observed.all())
        applies = {
            "graph": edges is not None,
            "mean": rows.task is not None,
            # Between a row's targets or labels it would learn their shared noise.
            "learned": not shared and sample.observed.sum() >= _ENTRIES_A_TASK * m,
        }
        for coupling in applies if m > views.targets else ():
            if applies[coupling] and coupling != candidate.coupling:
                other = self.tried(base.candidate.coupled(coupling, sample, edges))
                best = other if self._wins(other, best, deviations=1) else best
        if unlike:
            other = self.tried(best.candidate.with_own_terms(), afresh=True)
            best = other if long or self._wins(other, best) else best
        if views.has_skewed_targets:
            # A skewed target's squared errors are those of a few rows, so they have only a veto.
            other = self.tried(best.candidate, bent=True)
            closer = self._wins(other, best, 2 * _GAIN, power=1)
            best = other if closer and self._wins(other, best, 0, -2) else best
        return best

    def tried(self, candidate: Candidate, bent: bool = False, afresh: bool = False) -> _Tried:
        units, trials = self.views.units(SHAPES[candidate.shape].view, bent), self.trials
        sample = self._standard(trials.sample, units)
        candidate = candidate.tuned(sample, afresh)
        if trials.masks == []:
            return _Tried(candidate, bent, np.empty(0), 1.0)

        def at(factor: float) -> _Tried:
            test = trials.judged
            values, columns = (
                np.zeros_like(test.Y),
                self.views.varies if test.task is None else [True],
            )
            problem = candidate.general, factor * candidate.noise, candidate.intercept
            values[:, columns] = trials.values(sample, *problem, columns)
            return _Tried(candidate, bent, units.unscaled(values, test.task), factor)

        best = at(1.0)
        for factor in self.factors[self.factors != 1]:
            other = at(factor)
            best = other if self._wins(other, best) else best
        self._first = self._first or best
        ours, theirs = (losses.sum() for losses in self._losses(best, self._first))
        self.errors[best.name] = float(ours / theirs) if theirs else 1.0
        return best

    def _residuals(self, tried: _Tried) -> np.ndarray:
        """In y's own units, over each task's deviation."""
        test, units = self.trials.judged, self.views.units(PLAIN, tried.bent)
        errors = unwarped(tried.values, units.warp_of(test.task)) - test.Y
        return np.where(test.observed, errors / test.spread(self.views.units().y_scale), 0)

    def _shares(self, residuals: list[np.ndarray], power: int) -> np.ndarray:
        """The weight of each held-out entry. Complete outputs count by the shares of their own
        errors, or the noisiest would decide for all."""
        sizes = np.nan_to_num(np.mean(np.abs(residuals) ** power, (0, 1))) + _CLOSE**power
        Y = self.views.rows.Y
        apart = not np.isnan(Y).any() and not (abs(Y) == 1).all()
        return self.trials.judged.weights[:, None] / (sizes if apart else np.ones_like(sizes))

    def _losses(self, ours: _Tried, theirs: _Tried, power: int = 2) -> list[np.ndarray]:
        """Each held-out row's, for both. They are NaN if a solve failed."""
        both = [self._residuals(ours), self._residuals(theirs)]
        return [np.sum(self._shares(both, power) * abs(errors) ** power, 1) for errors in both]

    def _wins(
        self, ours: _Tried, theirs: _Tried, gain: float = _GAIN, deviations: int = 0, power: int = 2
    ) -> bool:
        """Whether it gains this share of the loss, and so many standard errors of the difference.
        One of the two may be negative, if the other is zero."""
        new, old = self._losses(ours, theirs, power)
        if np.isnan(new.sum() + old.sum()):
            return not np.isnan(new.sum())
        bars = gain * old.sum(), deviations * np.std(old - new) * len(new) ** 0.5
        return bool(np.sum(old - new) > max(bars, key=abs))

    def weights(self, tried: list[_Tried]) -> np.ndarray:
        """The shares that best fit the held-out entries, a little evened. One kernel alone is kept
        if it does as well."""
        weights, solved = np.zeros(len(tried)), [np.isfinite(one.values).all() for one in tried]
        if sum(solved) < 2:
            return np.eye(len(tried))[np.argmax(solved)]
        each = [self._residuals(one) for one, good in zip(tried, solved, strict=True) if good]
        R = np.stack([(errors * self._shares(each, 2) ** 0.5).ravel() for errors in each], 1)
        R /= np.linalg.norm(R) or 1
        # Over shares of any size, these least squares are those on the simplex, rescaled.
        found = nnls(np.vstack([R, np.ones(len(each))]), np.append(np.zeros(len(R)), 1))[0]
        alone = np.sum(R**2, 0)
        rivals = alone <= _RIVAL * alone.min()
        found = (1 - _EVENED) * found / found.sum() + _EVENED * rivals / rivals.sum()
        weights[solved] = (
            found if np.sum((R @ found) ** 2) < alone.min() else np.eye(len(each))[alone.argmin()]
        )
        return weights

    def member(self, tried: _Tried, weight: float, is_tuned: bool) -> Member:
        """A fit to all the rows. A model has one λ, so each task is rescaled to the same noise."""
        rows, varies, candidate = self.views.rows, self.views.varies, tried.candidate
        units = self.views.units(SHAPES[candidate.shape].view, tried.bent)
        if not is_tuned and candidate.has_neighbors:
            candidate = candidate.tuned(self._standard(rows, units), once=True)
        kernel, level = (
            candidate.general if is_tuned else candidate.kernel,
            np.exp(np.log(candidate.noise).mean()),
        )
        if candidate.noise.ndim or not varies.all():
            scales = np.ones(rows.num_tasks)
            scales[varies] = np.sqrt(candidate.noise / level)
            mix = np.eye(rows.num_tasks)[:, varies] / scales[:, None]
            kernel = with_outputs(kernel, lambda B: mix @ B @ mix.T + np.diag(1.0 * ~varies))
            units = units._replace(y_scale=units.y_scale * scales)
        model = fitted(kernel, units.standard(rows), tried.factor * level, candidate.intercept)
        return Member(
            float(weight), units, model._replace(kernel=candidate.particular(model.kernel))
        )


def _are_small(rows: Rows, sample: Rows) -> bool:
    counts = sample.total(np.ones(1))
    return bool(np.median(counts) < _OWN or counts.min() < _LEAST or not own_moments(rows)[1].all())


def _constants(rows: Rows, units: Units) -> Chosen:
    rows = units.standard(rows)._replace(Y=0 * rows.Y)
    model = fitted(Separable(Linear(), OutputKernel.identity(rows.num_tasks)), rows, 1.0, False)
    summary = "Chose a constant for each task, since y does not vary."
    return Chosen(
        [Member(1, units, model)], False, units.x_scale * np.inf, "independent", {}, summary
    )


def _summary(
    members: dict[str, Member], errors: dict[str, float], trials: Trials, rows: Rows, retuned: bool
) -> str:
    (name, heaviest), count = next(iter(members.items())), len(members)
    seen = rows.size if retuned else trials.sample.size
    company = f", the heaviest of {count} kernels" * (count > 1)
    lines = [f"Chose {name}{company}, tuned on {seen} of {rows.size} rows."]
    if errors:
        sampled = f", among {trials.sample.size} rows" * (trials.sample.size < rows.size)
        lines.append(f"Weight, and relative error on {trials.description}{sampled}:")
    else:
        lines.append("There are too few rows to validate anything else.")
    for name, error in errors.items():
        weight = f"{members[name].weight:.2f}" if name in members else "    "
        lines.append(f"  {weight}  {error:.3f}  {name}")
    model = heaviest.model
    return "\n".join([*lines, f"λ = {model.lam:.3g}. Fitted by the route {model.info.route}."])
