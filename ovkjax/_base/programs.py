"""`jax.jit` for the library's entry points: for the arrays' device, and not kept for ever.

On a CPU each program takes hundreds of memory mappings, and Linux allows a process 65,530 by
default. JAX keeps thousands of programs, so a few dozen sweeps of different shapes would abort the
interpreter. Before that, the library drops its own programs, and no one else's.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax
import jax.extend

from . import devices, sharding
from .checks import is_traced

# XLA's older code generator takes a third less time on a CPU, and our programs run as fast. JAX
# 0.11 no longer has it.
_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_UNOPTIMIZED = _CPU_OPTIONS | {"xla_backend_optimization_level": 0}
_MAPS, _MOST_MAPPINGS, _LEAST_ROOM = Path("/proc/self/maps"), 65_530, 256

_programs: list[Any] = []
_most = _MOST_MAPPINGS // 2  # with more mappings than this, our programs are dropped
# A program's result is traced if, and only if, another program is being traced.
_nothing = jax.jit(lambda: False)
with jax.ensure_compile_time_eval():
    _OUTERMOST = jax.extend.core.get_opaque_trace_state()


class _CrowdedError(Exception):
    """Ends a tracing, so that room is made outside it. JAX would forget the new program too."""


def is_eager(*trees: Any) -> bool:
    """Whether a call on these would run at once, and give concrete results."""
    # Under an eager `grad` or `vmap`, a user's function may close over a tracer unseen.
    transformed = jax.extend.core.get_opaque_trace_state() != _OUTERMOST
    return not transformed and not is_traced(trees)


def program(
    function: Callable[..., Any], *, optimize_from: float = 0, static_argnames: Any = ()
) -> Callable[..., Any]:
    """On a CPU, a program whose arguments hold fewer numbers than `optimize_from` skips LLVM's
    optimiser. It then compiles in a third of the time, and its loops take ten times as long."""

    @cache
    def compiled(nested: bool, options: tuple[tuple[str, Any], ...]) -> Any:
        @wraps(function)
        def trace(*arguments: Any, **keywords: Any) -> Any:
            if not nested and _mappings() > _most:
                raise _CrowdedError
            return sharding.on_any_mesh(function, arguments, keywords)

        chosen = dict(options) or None
        jitted = jax.jit(trace, static_argnames=static_argnames, compiler_options=chosen)
        _programs.append(jitted)
        return jitted

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        nested = is_traced(_nothing())
        if not nested:
            arguments = sharding.pinned(sharding.colocated(arguments))
        leaves = jax.tree.leaves((arguments, keywords))
        device = devices.current(leaves)
        options: dict[str, Any] = {}
        # JAX takes compiler options only for the outermost program.
        if device.platform == "cpu" and not nested and is_eager(leaves):
            small = sum(getattr(leaf, "size", 1) for leaf in leaves) < optimize_from
            options = _UNOPTIMIZED if small else _CPU_OPTIONS
        jitted = compiled(nested, tuple(options.items()))
        with devices.assume(device):
            with suppress(_CrowdedError):
                return jitted(*arguments, **keywords)
            _make_room()
            return jitted(*arguments, **keywords)

    return call


def light(function: Callable[..., Any], static_argnames: Any = ()) -> Callable[..., Any]:
    """A program that runs once in a job and makes a few passes, or spends its time in LAPACK."""
    return program(function, optimize_from=2**20, static_argnames=static_argnames)


def tiny(function: Callable[..., Any]) -> Callable[..., Any]:
    """A program that works on a kernel matrix. Up to some 150 rows, its time is that of starting
    its loops and not of running them."""
    return program(function, optimize_from=1280)


def _mappings() -> int:
    return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


def _make_room() -> None:
    """Drop our programs. The next may take half of the room that others leave, and a little
    even if they leave none, since some systems allow more."""
    global _most
    for jitted in _programs:
        jitted.clear_cache()
    others = _mappings()
    _most = others + max((_MOST_MAPPINGS - others) // 2, _LEAST_ROOM)
