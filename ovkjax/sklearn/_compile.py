"""Compilation for programs that are small, or spend their time in LAPACK."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax

from .._device import on_cpu
from .._programs import program

# Together these compile such a program five times faster on a CPU, and it runs about as fast.
_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


@cache
def _options() -> dict[str, Any]:
    """Those that this XLA knows: they come and go between versions, and change no result."""

    def known(name: str) -> bool:
        try:
            jax.jit(lambda: (), compiler_options={name: _OPTIONS[name]}).lower().compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _OPTIONS.items() if on_cpu() and known(name)}


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` with little optimisation. It touches no device before the first call."""
    compiled = cache(lambda: program(function, compiler_options=_options()))
    return wraps(function)(lambda *arguments: compiled()(*arguments))
