"""The evidence of the Gaussian process whose posterior mean is the fit.

It is the marginal likelihood of Rasmussen and Williams (2006, section 5.4.1), with the amplitude at
its best value. With an intercept it is Patterson and Thompson's (1971) restricted likelihood.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import magnitude
from .._solvers.system import DualSystem


def negative_log_evidence(
    quadratic: Array, log_det: Array, count: Array, profiled: bool = True
) -> Array:
    """½[log(yᵀHy/N) + (log det H⁻¹)/N], where H inverts the covariance G + nλ/W.

    With an intercept, H ignores the constants E, the determinant gains det EᵀHE, and N loses one
    for each constant. If the amplitude is not `profiled` but is one, the logarithm falls away.
    """
    misfit = quadratic / count
    return ((jnp.log(misfit) if profiled else misfit) + log_det / count) / 2


def standardized(
    system: DualSystem, y: Float[Array, "n k"], amplitude: Array | None = None
) -> tuple[Array, Array]:
    """y without its intercept and absent entries, in a unit that keeps its squares in range, and
    that unit. Its logarithm is what the evidence of y has beyond that of the result. In
    that unit a given amplitude is one."""
    present = system.root > 0
    y = jnp.where(present, system.center(jnp.where(present, y, 0)), 0)
    unit = magnitude(y) if amplitude is None else jnp.sqrt(amplitude)
    return y / unit, unit
