"""`jax.jit` for the library's entry points: quick to compile, and not kept for ever.

On a CPU each program takes hundreds of memory mappings, and Linux allows a process 65,530 by
default. JAX keeps thousands of programs, so a few dozen sweeps of different shapes would abort the
interpreter. Before that, the library drops its own programs, and no one else's.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax

from .checks import is_traced
from .devices import on_cpu

# On a CPU this saves a third of the compile time, and our programs run as fast.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False}
_UNOPTIMIZED = _OPTIONS | {"xla_backend_optimization_level": 0}
# Shares of the limit on mappings: to start dropping at, and to grow by between two drops.
_FULL, _GROWTH = 0.6, 0.1

_programs: list[Any] = []
_running = ContextVar("running", default=False)
_grown, _left = False, 0.0
_probe = jax.jit(lambda: False)


def program(
    function: Callable[..., Any], *, optimize: bool = True, static_argnames: Any = ()
) -> Callable[..., Any]:
    """Leave `optimize` off for a program that is small, or spends its time in LAPACK."""

    @wraps(function)
    def trace(*arguments: Any, **keywords: Any) -> Any:
        global _grown
        _grown = True
        return function(*arguments, **keywords)

    @cache
    def compiled(outermost: bool) -> Any:
        # JAX takes compiler options only for the outermost program.
        options = (_OPTIONS if optimize else _UNOPTIMIZED) if outermost else {}
        known = {name: value for name, value in options.items() if _is_known(name, value)}
        jitted = jax.jit(trace, static_argnames=static_argnames, compiler_options=known)
        _programs.append(jitted)
        return jitted

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        nested = _running.get()
        outermost = not (nested or is_traced(arguments, keywords) or is_traced(_probe()))
        token = _running.set(True)
        try:
            result = compiled(outermost)(*arguments, **keywords)
        finally:
            _running.reset(token)
        if _grown and not nested:
            _make_room()
        return result

    return call


@cache
def _is_known(name: str, value: Any) -> bool:
    """Options come and go between versions of XLA, and change no result beyond rounding."""
    if not on_cpu():
        return False
    try:
        jax.jit(lambda: (), compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _make_room() -> None:
    global _grown, _left
    _grown = False
    # If other code holds most mappings, dropping ours at every call would only recompile them.
    if _share_of_mappings() > max(_FULL, _left + _GROWTH):
        for compiled in _programs:
            compiled.clear_cache()
        _left = _share_of_mappings()


def _share_of_mappings() -> float:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except (OSError, ValueError):
        return 0
