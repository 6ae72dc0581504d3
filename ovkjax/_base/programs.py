"""`jax.jit` for the library's entry points: for the arrays' device, and not kept for ever.

On a CPU each program takes hundreds of memory mappings, and Linux allows a process 65,530 by
default. JAX keeps thousands of programs, so a few dozen sweeps of different shapes would abort the
interpreter. Before that, the library drops its own programs, and no one else's.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax
import jax.extend

from . import devices, sharding
from .checks import is_traced

# XLA's older code generator takes a third less time on a CPU, and our programs run as fast. JAX
# 0.11 no longer has it.
_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# The operations that kept programs may hold in all. Each takes up to half a mapping.
_MOST_OPERATIONS = 80_000

_programs: list[Any] = []
_operations, _traces = 0, 0
# A program's result is traced if, and only if, another program is being traced.
_nothing = jax.jit(lambda: False)
with jax.ensure_compile_time_eval():
    _OUTERMOST = jax.extend.core.get_opaque_trace_state()


def _transformed() -> bool:
    """Under an eager `grad` or `vmap`, a user's function may close over a tracer unseen."""
    return bool(jax.extend.core.get_opaque_trace_state() != _OUTERMOST)


def is_eager(*trees: Any) -> bool:
    """Whether a call on these would run at once, and give concrete results."""
    return not is_traced(trees) and not _transformed()


def program(
    function: Callable[..., Any], *, optimize: bool = True, static_argnames: Any = ()
) -> Callable[..., Any]:
    """Leave `optimize` off for a program that is small, or spends its time in LAPACK."""

    @wraps(function)
    def trace(*arguments: Any, **keywords: Any) -> Any:
        global _traces
        _traces += 1
        return sharding.on_any_mesh(function, arguments, keywords)

    @cache
    def compiled(tuned: bool) -> Any:
        options = _CPU_OPTIONS | ({} if optimize else {"xla_backend_optimization_level": 0})
        jitted = jax.jit(
            trace, static_argnames=static_argnames, compiler_options=options if tuned else None
        )
        _programs.append(jitted)
        return jitted

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        nested, before = is_traced(_nothing()), _traces
        arguments = arguments if nested else sharding.pinned(sharding.colocated(arguments))
        device = devices.current(arguments)
        on_cpu = device.platform == "cpu" and not nested
        # JAX takes compiler options only for the outermost program.
        jitted = compiled(on_cpu and is_eager(arguments, keywords))
        with devices.assume(device):
            result = jitted(*arguments, **keywords)
            if on_cpu and _traces > before:
                _keep(jitted.trace(*arguments, **keywords).jaxpr.jaxpr)
        return result

    return call


def _keep(jaxpr: Any) -> None:
    global _operations
    _operations += _size(jaxpr)
    if _operations > _MOST_OPERATIONS:
        _operations = 0
        for jitted in _programs:
            jitted.clear_cache()


def _size(jaxpr: Any) -> int:
    return len(jaxpr.eqns) + sum(map(_size, jax.extend.core.subjaxprs(jaxpr)))
