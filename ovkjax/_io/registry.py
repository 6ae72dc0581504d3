"""The names that files and pickles use for classes and their fields.

Tags and keys are permanent. A key is its field's name unless the entry says otherwise, so renaming
a field means giving its old name here.
"""

from functools import cache
from typing import Any, NamedTuple

from .. import bounds, losses, penalties
from .._base.pytree import fields_of
from .._base.sharding import Shards
from .._data import layouts
from .._data.cartesian import Cartesian
from .._data.dataset import Dataset
from .._data.grid import Cells, Grid
from .._data.weights import Counts
from .._gram import operators
from .._gram.blocks import BlockGram
from .._gram.build import GramOperator
from .._gram.gridded import GridMatrix
from .._gram.matrix import KernelMatrix
from .._gram.toeplitz import Toeplitz
from .._kernels import blocks, custom, dot, fields, forms, networks, operator, scalar, stationary
from .._kernels.columns import Columns
from .._kernels.gradient import WithGradient
from .._kernels.output import OutputKernel
from .._kernels.pieces import One
from .._kernels.task_matrix import TaskMatrix
from .._kernels.waves import Waves
from .._learning.output import Learned
from .._ridge.model import Model
from .._solvers import options
from .._solvers.nearest import Catalog
from .._solvers.route import SolveInfo
from .._sweep import Path
from .._tuning.tune import Tuned
from .._uncertainty.conformal import Band
from .._uncertainty.dual import JointVariances, KroneckerVariances
from .._uncertainty.functions import Draws, PriorDraw
from .._uncertainty.gridded import GridVariances
from .._uncertainty.mixed import MixedVariances
from .._uncertainty.nearby import NearVariances
from .._uncertainty.posterior import Posterior
from .._uncertainty.primal import FeatureVariances
from .._uncertainty.solved import Design


class Entry(NamedTuple):
    """`keys` maps each key in a file to an attribute. A file may lack those in `optional`."""

    cls: Any
    keys: dict[str, str]
    optional: tuple[str, ...] = ()


def _entry(cls: type, optional: tuple[str, ...] = (), **renamed: str | None) -> Entry:
    """`renamed` gives a field another key, or None if it is not stored."""
    names = [field.name for field in fields_of(cls)]
    keys = {renamed.get(name, name.lstrip("_")): name for name in names}
    return Entry(cls, {key: name for key, name in keys.items() if key}, optional)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_OF_INPUTS = "rest", "origin", "input_names", "output_names", "grid"
# What files hold. The optional keys came after version 1.
NODES = {
    "model": _entry(
        Model,
        ("float64", "times_in_seconds", "targets", *_OF_INPUTS),
        X="inputs",
        _flat="vector_output",
    ),
    "grid": _entry(Grid),
    "posterior": _entry(Posterior, ("design",), _source=None),
    "design": _entry(Design),
    "counts": _entry(Counts),
    "draws": _entry(Draws),
    "draws.prior": _entry(PriorDraw),
    "draws.waves": _entry(Waves),
    "band": _entry(Band),
    "variances.kronecker": _entry(KroneckerVariances),
    "variances.grid": _entry(GridVariances),
    "variances.joint": _entry(JointVariances),
    "variances.mixed": _entry(MixedVariances),
    "variances.near": _entry(NearVariances),
    "catalog": _entry(Catalog),
    "variances.features": _entry(FeatureVariances),
    "solve_info": _entry(SolveInfo, ("route",)),
    "kernel.separable": _entry(operator.Separable),
    "kernel.sum": _entry(operator.KernelSum),
    "kernel.scaled": _entry(blocks.ScaledBlocks),
    "kernel.curl_free": _entry(fields.CurlFree),
    "kernel.div_free": _entry(fields.DivFree),
    "kernel.with_gradient": _entry(WithGradient),
    "kernel.custom": _entry(blocks.CustomMatrix),
    "scalar.rbf": _entry(stationary.RBF),
    "scalar.matern": _entry(stationary.Matern),
    "scalar.rational_quadratic": _entry(stationary.RationalQuadratic),
    "scalar.laplacian": _entry(stationary.Laplacian),
    "scalar.periodic": _entry(stationary.Periodic),
    "scalar.linear": _entry(dot.Linear),
    "scalar.polynomial": _entry(dot.Polynomial),
    "scalar.sum": _entry(scalar.Sum),
    "scalar.product": _entry(scalar.Product),
    "scalar.scaled": _entry(scalar.Scaled),
    "scalar.columns": _entry(Columns),
    "scalar.precomputed": _entry(custom.Precomputed),
    "scalar.custom": _entry(custom.Custom),
    "scalar.features": _entry(custom.Features, ("shape",), apply="function"),
    "scalar.categorical": _entry(custom.Categorical),
    # In a file, each of these stands for an `OutputKernel` of that form.
    "output.identity": _entry(forms.Identity, m="num_tasks"),
    "output.diagonal": _entry(forms.Diagonal),
    "output.matrix": _entry(forms.Full),
    "output.coupling": _entry(forms.Coupling),
    "output.factor": _entry(forms.Factored),
    "output.graph": _entry(forms.Graph),
    "output.mean_coupled": _entry(forms.Mean, m="num_tasks"),
    "output.kernel": _entry(forms.Sampled, ("rest",)),
    "output.kron": _entry(forms.Kron),
    # The rest occur as the settings of estimators.
    "penalty.schatten": _entry(penalties.Schatten),
    "penalty.trace_inverse": _entry(penalties.TraceInverse),
    "penalty.rank": _entry(penalties.Rank, d="rank"),
    "solver.direct": _entry(options.Direct),
    "solver.cg": _entry(options.CG),
    "solver.nystrom": _entry(options.Nystrom, ("names",), _points="centers", _iteration="cg"),
}
TAGS = {entry.cls: tag for tag, entry in NODES.items()}

# What pickles hold: all of those, and the other results with their parts.
PICKLED = NODES | {
    "output": _entry(OutputKernel),
    "dataset": _entry(Dataset, _noise=None),
    "cartesian": _entry(Cartesian),
    "cells": _entry(Cells),
    "path": _entry(Path),
    "learned": _entry(Learned),
    "tuned": _entry(Tuned),
    "setting": _entry(networks._Fixed),
    "loss.huber": _entry(losses.Huber),
    "loss.quantile": _entry(losses.Quantile),
    "loss.custom": _entry(losses.Custom),
    "penalty.swept": _entry(penalties._Swept),
    "bounds.certificate": _entry(bounds.Certificate),
    "bounds.decay": _entry(bounds.SpectralDecay),
    "bounds.estimate": _entry(bounds.Estimate),
    "bounds.excess_risk": _entry(bounds.ExcessRisk),
    "bounds.pac_bayes": _entry(bounds.PACBayes),
    "bounds.rank": _entry(bounds.RankBound),
    "gram": _entry(GramOperator),
    "gram.separable": _entry(operators.SeparableGram),
    "gram.per_task": _entry(operators.PerTaskGram),
    "gram.sum": _entry(operators.SumGram),
    "gram.blocks": _entry(BlockGram),
    "gram.entry_kernel": _entry(operators._EntryKernel),
    "gram.input": _entry(KernelMatrix),
    "gram.grid": _entry(GridMatrix),
    "gram.toeplitz": _entry(Toeplitz),
    "gram.one": _entry(One),
    "gram.output": _entry(TaskMatrix),
    "gram.shards": _entry(Shards),
    "layout.shared": _entry(layouts.Shared),
    "layout.per_task": _entry(layouts.PerTask),
}


@cache
def estimators() -> dict[str, Entry]:
    """Apart from the others, because these import scikit-learn."""
    from ..sklearn import OVKClassifier, OVKClassifierCV, OVKRidge, OVKRidgeCV

    def fitted(*names: str) -> dict[str, str]:
        return {f"fitted_{name}": f"{name}_" for name in names}

    shared = _same("task_graph", "task_column", "unseen_task") | fitted("model", "tasks")
    shared |= fitted("n_features_in", "feature_names_in") | {"named_outputs": "_named"}
    shared |= {"times_in_seconds": "_times_in_seconds", "targets": "_targets"}
    given = shared | _same("kernel", "lam", "output", "eta", "intercept", "solver")
    regressor = {"vector_output": "_flat", "training": "_training"}
    chosen = fitted("x_mean", "x_scale", "y_mean", "y_scale", "lengthscale", "coupling", "lam")
    chosen |= fitted("candidates", "errors", "summary") | {"constant_input": "_pooled"}
    chosen |= {"categories": "_levels_in", "cleaning": "_cleaning", "warps": "_warps"}
    chosen |= {"times": "_times_in", "members": "_others"}
    chosen |= shared | _same("cv", "verbose")
    classes = fitted("classes") | {"multilabel": "_multilabel", "label_levels": "_levels"}
    classes |= _same("class_weight")
    calibrated = fitted("thresholds") | {"calibration": "_calibration"}
    optional: tuple[str, ...] = ("fitted_feature_names_in", "label_levels", "times_in_seconds")
    optional += ("training", "targets", "times", "members")
    optional += ("categories", "cleaning", "warps", "class_weight", "fitted_thresholds")
    return {
        "estimator.ridge": Entry(OVKRidge, given | regressor, optional),
        "estimator.ridge_cv": Entry(OVKRidgeCV, chosen | regressor, optional),
        "estimator.classifier": Entry(OVKClassifier, given | _same("loss") | classes, optional),
        "estimator.classifier_cv": Entry(OVKClassifierCV, chosen | classes | calibrated, optional),
    }
