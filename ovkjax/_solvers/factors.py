"""The factor that each route begins with."""

from jax import Array, lax

from .exact.dense import DenseGram
from .exact.eigen import Spectrum
from .exact.features import FeatureCholesky, FeatureEach
from .exact.mixed import Mixed
from .exact.tasks import TaskCholesky, TaskSpectra
from .exact.thin import ThinSpectrum
from .precondition.features import FeatureEigen
from .precondition.woodbury import JointLowRank, LowRank
from .route import Route
from .system import Factor, System

_FACTORS: dict[str, type[Factor]] = {
    "eigen": Spectrum,
    "cholesky": DenseGram,
    "task-cholesky": TaskCholesky,
    "task-eigen": TaskSpectra,
    "thin": ThinSpectrum,
    "each-cholesky": Mixed,
    "each-thin": Mixed,
    "cg": LowRank,
    "cg-joint": JointLowRank,
    "feature-cholesky": FeatureCholesky,
    "feature-each": FeatureEach,
    "feature-cg": FeatureEigen,
    "nystrom": FeatureEigen,
}


def factor_for(system: System, route: Route, key: Array | None) -> Factor:
    return _FACTORS[route.name].of(lax.stop_gradient(system), route, key)
