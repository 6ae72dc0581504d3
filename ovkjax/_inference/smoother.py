"""Scoring far more outputs than held-out rows, when every output has the same smoother.

The map from training targets to held-out predictions is then cheaper to solve for than the
coefficients are: one solve for each held-out row, and not one for each output.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.linalg import mm
from .._base.tiles import map_columns
from .._data.dataset import Dataset
from .._data.layouts import Tasks, Weights
from .._gram.build import build
from .._kernels.forms import Identity
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._ridge.arguments import Settings, shift_of
from .._ridge.problem import feature_space
from .._solvers.cg import SolveInfo
from .._solvers.options import Nystrom

# Mixtures of the real outputs are solved too, since they can fail where smooth columns do not.
_PROBES = 8


def is_wide(kernel: Kernel, train: Dataset, test: Dataset, lams: Array, settings: Settings) -> bool:
    alike = isinstance(kernel, Separable) and isinstance(kernel.output._form, Identity)
    plain = settings.loss == "squared" and settings.intercept != "shared" and lams.ndim == 1
    whole = train.layout == test.layout == "complete" and train._task_weights is None
    if not (alike and plain and whole) or isinstance(settings.solver, Nystrom):
        return False
    # In feature space the coefficients cancel at small λ, and the usual route is cheap anyway.
    gram = build(kernel, train.X, train._tasks, memory=0)
    return train.num_tasks > 2 * len(test.X) and feature_space(gram, train._weights) is None


def wide_losses(
    kernel: Kernel, train: Dataset, test: Dataset, n: Array, lams: Array, settings: Settings
) -> tuple[Array, SolveInfo]:
    """Each output's weighted sum of squared errors, (L, m)."""
    assert isinstance(kernel, Separable)
    width, dtype = len(test.X) + _PROBES, train.X.dtype
    kernel = kernel._replace(output=OutputKernel.identity(width))
    gram = build(
        kernel, train.X, Tasks(None, width), settings.solver._memory, settings.solver._mesh
    )
    problem = settings.pose(gram, Weights(train.weights), n, solves=len(lams))
    assert gram.separable is not None
    K, share = gram.separable.input, train.weights / train.weights.sum()
    share = share * float(settings.intercept == "task")
    cross = K.kernel._block(K.rows, K.kernel._embed(test.X)) - K.matmul(share[:, None])
    mixing = jax.random.normal(jax.random.key(0), (train.num_tasks, _PROBES), dtype)
    columns = jnp.hstack([cross, lax.stop_gradient(mm(train.Y, mixing))])

    def score(lam: Array) -> tuple[Array, SolveInfo]:
        solution = problem.solve(columns, shift_of(n, lam))
        smoother = solution.coef[:, :-_PROBES].T

        def losses(ys: tuple[Array, Array]) -> tuple[Array, None]:
            level = mm(share, ys[0])[None]
            return mm(test.weights, (mm(smoother, ys[0] - level) + level - ys[1]) ** 2), None

        return map_columns(losses, (train.Y, test.Y), len(train.X))[0], solution.info

    return lax.map(score, lams)
