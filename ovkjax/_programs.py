"""`jax.jit` for the library's entry points, whose compiled programs must not pile up for ever.

On a CPU each program takes hundreds of memory mappings, and Linux allows a process 65,530 by
default. JAX keeps thousands of programs, so a few dozen sweeps of different shapes would abort the
interpreter. Before that, the library drops its own programs, and no one else's.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

import jax

# Shares of the limit: to start dropping at, and to grow by between two drops.
_FULL, _GROWTH = 0.6, 0.1
_programs: list[Any] = []
_running = ContextVar("running", default=False)
_grown, _left = False, 0.0


def program(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    @wraps(function)
    def trace(*arguments: Any, **keywords: Any) -> Any:
        global _grown
        _grown = True
        return function(*arguments, **keywords)

    compiled = jax.jit(trace, **options)
    _programs.append(compiled)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        global _grown
        nested = _running.set(True)
        try:
            result = compiled(*arguments, **keywords)
        finally:
            _running.reset(nested)
        if _grown and not _running.get():
            _grown = False
            _make_room()
        return result

    return call


def _make_room() -> None:
    global _left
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
