"""Multi-task and vector-valued kernel regression in JAX."""

from ._checks import ConvergenceWarning
from ._data import Dataset, dataset
from ._gram.build import gram
from ._kernels.custom import Custom, Features, Precomputed
from ._kernels.dot import Linear, Polynomial
from ._kernels.operator import Kernel, Separable
from ._kernels.output import OutputKernel
from ._kernels.scalar import ScalarKernel
from ._kernels.stationary import RBF, Matern, Periodic, RationalQuadratic
from ._ridge.fit import fit
from ._ridge.model import Model
from ._solvers.choice import CG, Direct
