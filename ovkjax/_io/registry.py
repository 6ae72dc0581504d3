"""The names that files use for classes and their fields.

Tags and keys are permanent. When a class or a field is renamed, only the right-hand side changes.
"""

from functools import cache
from typing import Any, NamedTuple

from .. import penalties
from .._inference.conformal import Band
from .._inference.posterior import Posterior
from .._inference.variances.dual import JointVariances, KroneckerVariances
from .._inference.variances.primal import FeatureVariances
from .._kernels import (
    blocks,
    columns,
    custom,
    dot,
    fields,
    forms,
    gradient,
    operator,
    scalar,
    stationary,
)
from .._ridge.model import Model
from .._solvers import options
from .._solvers.route import SolveInfo


class Entry(NamedTuple):
    """`keys` maps each key in a file to an attribute. A file may lack those in `optional`."""

    cls: Any
    keys: dict[str, str]
    optional: tuple[str, ...] = ()


def _entry(cls: type, **keys: str) -> Entry:
    return Entry(cls, keys)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


NODES = {
    "model": Entry(
        Model,
        {
            "kernel": "kernel",
            "lam": "lam",
            "inputs": "X",
            "task": "task",
            "coef": "coef",
            "intercept": "intercept",
            "info": "info",
            "loss": "loss",
            "feature_weights": "_primal",
            "center_weights": "_expansion",
            "vector_output": "_flat",
            "float64": "_float64",
            "times_in_seconds": "_times_in_seconds",
            "targets": "_targets",
        },
        optional=("float64", "times_in_seconds", "targets"),  # since version 2
    ),
    "posterior": _entry(
        Posterior,
        **_same("model", "amplitude", "looseness"),
        noise="_noise",
        variances="_variances",
        level="_level",
    ),
    "band": _entry(Band, **_same("model", "coverage", "radius")),
    "variances.kronecker": _entry(
        KroneckerVariances, **_same("directions", "values", "constant", "b", "Q", "d", "error")
    ),
    "variances.joint": _entry(
        JointVariances,
        **_same("index", "root", "basis", "cholesky", "levels", "level_cholesky", "unseen"),
    ),
    "variances.features": _entry(
        FeatureVariances, **_same("centers", "mean", "spread", "Q", "d", "levels")
    ),
    "solve_info": Entry(
        SolveInfo,
        {name: name for name in ("converged", "residual", "iterations")} | {"route": "_route"},
        optional=("route",),  # since version 2
    ),
    "kernel.separable": _entry(operator.Separable, input="input", output="output"),
    "kernel.sum": _entry(operator.KernelSum, terms="_terms"),
    "kernel.scaled": _entry(blocks.ScaledBlocks, base="base", scale="scale"),
    "kernel.curl_free": _entry(fields.CurlFree, input="input"),
    "kernel.div_free": _entry(fields.DivFree, input="input"),
    "kernel.with_gradient": _entry(gradient.WithGradient, input="input"),
    "kernel.custom": _entry(blocks.CustomMatrix, function="function", params="params"),
    "scalar.rbf": _entry(stationary.RBF, lengthscale="lengthscale"),
    "scalar.matern": _entry(stationary.Matern, lengthscale="lengthscale", nu="nu"),
    "scalar.rational_quadratic": _entry(
        stationary.RationalQuadratic, lengthscale="lengthscale", alpha="alpha"
    ),
    "scalar.periodic": _entry(stationary.Periodic, lengthscale="lengthscale", period="period"),
    "scalar.linear": _entry(dot.Linear, lengthscale="lengthscale"),
    "scalar.polynomial": _entry(
        dot.Polynomial, degree="degree", offset="offset", lengthscale="lengthscale"
    ),
    "scalar.sum": _entry(scalar.Sum, left="left", right="right"),
    "scalar.product": _entry(scalar.Product, left="left", right="right"),
    "scalar.scaled": _entry(scalar.Scaled, base="base", scale="scale"),
    "scalar.columns": _entry(columns.Columns, base="base", positions="_positions", slice="_slice"),
    "scalar.precomputed": _entry(custom.Precomputed, matrix="matrix"),
    "scalar.custom": _entry(custom.Custom, function="function", params="params"),
    "scalar.features": Entry(
        custom.Features,
        {"base": "base", "function": "apply", "params": "params", "shape": "shape"},
        optional=("shape",),  # since version 2
    ),
    "scalar.categorical": _entry(custom.Categorical, lengthscale="lengthscale"),
    # Each of these stands for an `OutputKernel` of that form.
    "output.identity": _entry(forms.Identity, num_tasks="m"),
    "output.diagonal": _entry(forms.Diagonal, diagonal="diagonal"),
    "output.matrix": _entry(forms.Full, matrix="matrix"),
    "output.coupling": _entry(forms.Coupling, coupling="coupling"),
    "output.factor": _entry(forms.Factor, factor="factor", diagonal="diagonal"),
    "output.graph": _entry(forms.Graph, edge_weights="edge_weights", eta="eta"),
    "output.mean_coupled": _entry(forms.Mean, num_tasks="m", c="c", eta="eta"),
    "output.kernel": _entry(forms.Sampled, kernel="kernel", grid="grid"),
    "output.kron": _entry(forms.Kron, tasks="tasks", targets="targets"),
    # The rest occur as the settings of estimators.
    "penalty.schatten": _entry(penalties.Schatten, q="q"),
    "penalty.trace_inverse": _entry(penalties.TraceInverse, q="q"),
    "penalty.rank": _entry(penalties.Rank, rank="d"),
    "solver.direct": _entry(options.Direct),
    "solver.cg": _entry(
        options.CG,
        tol="tol",
        max_iter="max_iter",
        memory="memory",
        rank="rank",
        basis="basis",
        mesh="mesh",
    ),
    "solver.nystrom": _entry(options.Nystrom, centers="_points", count="_count", cg="_iteration"),
}
TAGS = {entry.cls: tag for tag, entry in NODES.items()}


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
    chosen |= {"times": "_times_in"}
    chosen |= shared | _same("cv", "verbose")
    classes = fitted("classes") | {"multilabel": "_multilabel", "label_levels": "_levels"}
    classes |= _same("class_weight")
    calibrated = fitted("thresholds") | {"calibration": "_calibration"}
    optional: tuple[str, ...] = ("fitted_feature_names_in", "label_levels", "times_in_seconds")
    optional += ("training", "targets", "times")
    optional += ("categories", "cleaning", "warps", "class_weight", "fitted_thresholds")
    return {
        "estimator.ridge": Entry(OVKRidge, given | regressor, optional),
        "estimator.ridge_cv": Entry(OVKRidgeCV, chosen | regressor, optional),
        "estimator.classifier": Entry(OVKClassifier, given | _same("loss") | classes, optional),
        "estimator.classifier_cv": Entry(OVKClassifierCV, chosen | classes | calibrated, optional),
    }
