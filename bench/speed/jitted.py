"""Jitted calls, batched in the same way for ovkjax and for plain JAX."""

from collections.abc import Callable
from typing import Any

import jax


def device_peak() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


class Jitted:
    """A call whose arguments wait on the device. As constants, XLA could fold the work away."""

    def __init__(self, function: Callable[..., dict[str, Any]], *arguments: Any) -> None:
        self.function = jax.jit(function)
        self.arguments = jax.block_until_ready(jax.device_put(arguments))

    def __call__(self) -> dict[str, Any]:
        return self.function(*self.arguments)

    def scratch(self) -> int:
        """The compiled program's temporary bytes, which a process's peak would hide."""
        return self.function.lower(*self.arguments).compile().memory_analysis().temp_size_in_bytes


def batched(one: Callable[..., dict[str, Any]], d: Any, mask: Any = None) -> Jitted:
    """Map `one(X, Y, mask, new, scale, lam)` over the data's sets, lengthscales and λ, if any."""
    if d.lam.ndim:
        one = jax.vmap(one, (None, None, None, None, None, 0))
    if d.scale.ndim:
        one = jax.vmap(one, (None, None, None, None, 0, None))
    if d.X.ndim == 3:
        one = jax.vmap(one, (0, 0, 0, 0, None, None))
    return Jitted(one, d.X, d.Y, mask, d.new, d.scale, d.lam)
