"""Scoring far more outputs than held-out rows, when every output has the same smoother.

The map from training targets to held-out predictions is then cheaper to solve for than the
coefficients are: one solve for each held-out row, and not one for each output.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.linalg import mm
from .._base.tiles import fill_blocks, strip_height
from .._data.dataset import Dataset
from .._data.layouts import Shared
from .._data.weights import Weights
from .._gram.build import build
from .._kernels.forms import Identity
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._ridge.arguments import Settings
from .._solvers.route import SolveInfo

# Mixtures of the real outputs are solved too, since they can fail where smooth columns do not.
_PROBES = 8


def by_smoother(
    kernel: Kernel, train: Dataset, test: Dataset, lams: Array, settings: Settings
) -> bool:
    alike = isinstance(kernel, Separable) and isinstance(kernel.output._form, Identity)
    alike = alike and settings.loss._is_squared and lams.ndim == 1 and train._task_weights is None
    if not alike or test.layout != "complete":
        return False
    gram = settings.gram(kernel, train)  # only described, so XLA drops it
    return settings.route(gram, train._weights, held_out=len(test.X)).smoother


def smoother_losses(
    kernel: Kernel, train: Dataset, test: Dataset, n: Array, lams: Array, settings: Settings
) -> tuple[Array, SolveInfo]:
    """Each output's weighted sum of squared errors, (L, m)."""
    assert isinstance(kernel, Separable)
    width, dtype = len(test.X) + _PROBES, train.X.dtype
    kernel = kernel._replace(output=OutputKernel.identity(width))
    gram = build(kernel, train.X, Shared(width), settings.memory, settings.shards)
    problem = settings.pose(gram, Weights(train.weights), n * lams.min(), solves=len(lams))
    K, share = gram.parts()[0], train.weights / train.weights.sum()
    share = share * float(settings.intercept.per_task)
    cross = K.kernel._block(K.rows, K.kernel._embed(test.X)) - K.matmul(share[:, None])
    mixing = jax.random.normal(jax.random.key(0), (train.num_tasks, _PROBES), dtype)
    columns = jnp.hstack([cross, lax.stop_gradient(mm(train.Y, mixing))])

    def score(lam: Array) -> tuple[Array, SolveInfo]:
        solution = problem.solve(columns, n * lam)
        smoother = solution.coef[:, :-_PROBES].T

        def losses(ys: tuple[Array, Array]) -> tuple[Array, None]:
            level = mm(share, ys[0])[None]
            return mm(test.weights, (mm(smoother, ys[0] - level) + level - ys[1]) ** 2), None

        sums, _ = fill_blocks(losses, (train.Y, test.Y), strip_height(len(train.X)), -1)
        return sums, solution.info

    return lax.map(score, lams)
