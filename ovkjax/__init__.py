"""Multi-task and vector-valued kernel regression in JAX."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from . import bounds, losses, objectives, penalties
from ._base.checks import ConvergenceWarning
from ._base.pytree import parameter
from ._data.cartesian import Cartesian, cartesian
from ._data.dataset import Dataset
from ._data.reading import dataset
from ._data.stack import stack
from ._gram.build import GramOperator, gram
from ._gram.validity import check_kernel
from ._io.files import load, save
from ._io.pickles import install as _install_pickling
from ._kernels.blocks import CustomMatrix
from ._kernels.columns import Columns
from ._kernels.curves import quadrature
from ._kernels.custom import Categorical, Custom, Features, Precomputed
from ._kernels.dot import Linear, Polynomial
from ._kernels.fields import CurlFree, DivFree
from ._kernels.gradient import WithGradient
from ._kernels.operator import Kernel, Separable
from ._kernels.output import OutputKernel
from ._kernels.scalar import ScalarKernel
from ._kernels.stationary import RBF, Laplacian, Matern, Periodic, RationalQuadratic
from ._learning.output import Learned, learn_output_kernel
from ._ridge.fit import fit
from ._ridge.model import Model
from ._solvers.options import CG, Direct, Nystrom
from ._solvers.route import SolveInfo
from ._sweep import Path, sweep
from ._tuning.transforms import unconstrain
from ._tuning.tune import Tuned, tune
from ._uncertainty.condition import posterior
from ._uncertainty.conformal import Band, conformal
from ._uncertainty.functions import Draws
from ._uncertainty.posterior import Posterior

__all__ = [
    "CG",
    "RBF",
    "Band",
    "Cartesian",
    "Categorical",
    "Columns",
    "ConvergenceWarning",
    "CurlFree",
    "Custom",
    "CustomMatrix",
    "Dataset",
    "Direct",
    "DivFree",
    "Draws",
    "Features",
    "GramOperator",
    "Kernel",
    "Laplacian",
    "Learned",
    "Linear",
    "Matern",
    "Model",
    "Nystrom",
    "OutputKernel",
    "Path",
    "Periodic",
    "Polynomial",
    "Posterior",
    "Precomputed",
    "RationalQuadratic",
    "ScalarKernel",
    "Separable",
    "SolveInfo",
    "Tuned",
    "WithGradient",
    "bounds",
    "cartesian",
    "check_kernel",
    "conformal",
    "dataset",
    "fit",
    "gram",
    "learn_output_kernel",
    "load",
    "losses",
    "objectives",
    "parameter",
    "penalties",
    "posterior",
    "quadrature",
    "save",
    "stack",
    "sweep",
    "tune",
    "unconstrain",
]
__version__ = "0.3.0"

_install_pickling()


def __getattr__(name: str) -> _ModuleType:
    """The modules that need other libraries are imported on first use."""
    if name in ("datasets", "plot", "sklearn"):
        return _import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
