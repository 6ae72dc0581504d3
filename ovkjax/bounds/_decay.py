"""The spectrum's decay, and the rate that Theorem 5 of De Vito and Caponnetto (2005) gives."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.autodiff import forbid_derivative
from .._base.linalg import epsilon
from .._base.programs import program
from .._data.dataset import Dataset
from .._gram.build import centered_for, check_pair
from .._kernels.operator import Kernel
from ._arguments import read_scalar, source_exponent
from ._report import Report, Row
from ._spectrum import operator_spectrum

_FEWEST = 8


class SpectralDecay(Report):
    """A power law tᵢ ∝ i⁻ᵇ fitted to the eigenvalues of T. It is an estimate, not a bound.

    Attributes:
        exponent: b.
        rate: bc/(bc + 1). The excess risk falls as n to minus this power,
        lam_rate: b/(bc + 1), if λ falls as n to minus this one.
        power_law: whether b > 1, and the two halves of the fitted range have slopes within 30% of
            b of each other. If not, the rates do not follow.
        first: the first eigenvalue fitted, counting from 1.
        last: the last.
    """

    exponent: Float[Array, ""]
    rate: Float[Array, ""]
    lam_rate: Float[Array, ""]
    power_law: Bool[Array, ""]
    first: Int[Array, ""]
    last: Int[Array, ""]

    def _rows(self) -> Iterator[Row]:
        yield "exponent", self.exponent, f"fitted to eigenvalues {self.first} to {self.last}"
        yield "rate", self.rate, "the excess risk falls as n^-rate"
        yield "lam_rate", self.lam_rate, "if lam falls as n^-lam_rate"
        yield "power_law", self.power_law, "the rates follow only if so"


def spectral_decay(kernel: Kernel, data: Dataset, *, smoothness: Any = 1.0) -> SpectralDecay:
    """Fit the decay of the eigenvalues, and give the rate that balances the bound (28).

    A sample resolves only its leading eigenvalues, so the fit ends at an eighth of the number of
    observed entries, or where rounding begins. It starts a sixteenth of the way there. It has no
    derivative.

    Args:
        kernel: an operator-valued kernel.
        data: from `dataset`, in any layout and with any weights.
        smoothness: c, from 1 to 2, as in `excess_risk`.

    Example:
        >>> kernel = ovk.Separable(ovk.Matern(1.0, nu=0.5), ovk.OutputKernel.identity(1))
        >>> data = ovk.dataset(np.linspace(0, 1, 400), np.zeros(400))
        >>> print(f"{ovk.bounds.spectral_decay(kernel, data).rate:.1f}")
        0.7
    """
    check_pair(kernel, data)
    data = centered_for(kernel, data)
    decay = _fit(kernel, data, read_scalar(smoothness, "smoothness", source_exponent, data.X.dtype))
    message = (
        f"A decay needs {_FEWEST} eigenvalues that the sample resolves, and there are fewer: data "
        f"has under {8 * _FEWEST} observed entries, or the kernel has almost finite rank."
    )
    checks.require([(decay.last >= _FEWEST, message)])
    return decay


@program
def _fit(kernel: Kernel, data: Dataset, c: Array) -> SpectralDecay:
    kernel, data = forbid_derivative((kernel, data), "spectral_decay has no derivative.")
    t = jnp.sort(operator_spectrum(kernel, data))[::-1]
    entries = jnp.sum(data._entry_weights > 0)
    last = jnp.minimum(jnp.sum(t > 30 * epsilon(t) * t[0]), entries // 8)
    first = jnp.maximum(last // 16, 2)
    i = jnp.arange(1, len(t) + 1, dtype=t.dtype)
    x, y = jnp.log(i), -jnp.log(jnp.where(t > 0, t, 1))

    def slope(start: Array, stop: Array) -> Array:
        w = jnp.where((i >= start) & (i <= stop), 1 / i, 0)  # each octave counts alike
        centered = x - jnp.sum(w * x) / jnp.sum(w)
        return jnp.sum(w * centered * y) / jnp.sum(w * centered**2)

    start, stop = first.astype(t.dtype), last.astype(t.dtype)
    middle = jnp.sqrt(start * stop)
    b = checks.poison(slope(start, stop), [(last >= _FEWEST, "")])
    straight = jnp.abs(slope(middle, stop) - slope(start, middle)) <= 0.3 * b
    return SpectralDecay(b, b * c / (b * c + 1), b / (b * c + 1), straight & (b > 1), first, last)
