"""What the library needs to know of a device, and refusals of what cannot fit on it.

A description is plain data, so programs can be traced for a device that is not present.
"""

import math
import numbers
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from . import checks
from .memory import usable

GIB = 2**30
# The share of the memory that one array and its copies may claim before it is refused.
_USABLE = 0.7
# A card's memory, if its allocator does not tell. Few that are used for such work have less.
_UNKNOWN_CARD = 16 * GIB


@dataclass(frozen=True)
class Device:
    """
    Attributes:
        platform: "cpu" or "gpu". A TPU takes a GPU's forms.
        memory: bytes on one device.
        budget: the most bytes for one stored matrix, or one batch of solves.
        tile: the side of a kernel tile.
        alignment: what the sides of tiles are multiples of.
        differences: the most inputs for which distances are sums of differences, which fuse with
            the kernel's profile. Beyond, they come from a matrix product.
        fused_columns: the most columns for which a tile's product is a sum, which fuses with the
            tile, so that it never reaches memory.
        products: the `jax.lax.DotAlgorithmPreset` for a kernel matrix's float32 products, or None
            for plain float32.
        symmetric: whether a tiled product computes half of K, and uses each tile twice.
        most_eigen: the largest matrix that its `eigh` takes.
        most_batched: the largest order at which Cholesky factors are found faster together than
            one at a time.
    """

    platform: str
    memory: int
    budget: int
    tile: int
    alignment: int
    differences: int
    fused_columns: int
    products: str | None
    symmetric: bool
    most_eigen: int
    most_batched: int


@cache
def cpu(memory: int) -> Device:
    return Device(
        "cpu",
        memory,
        budget=min(GIB, memory // 8),  # beyond, reading K is hardly faster than computing it
        tile=1024,  # stays in the cache
        alignment=1,
        differences=12,  # about as fast as a product, and compiled in a third of the time
        fused_columns=0,
        products=None,
        symmetric=True,
        most_eigen=32_766,  # the workspace outgrows LAPACK's 32-bit integers
        most_batched=0,  # one alone stays in the cache
    )


def gpu(memory: int) -> Device:
    """From an H100 and an H200. `python bench/gpu` times the alternatives."""
    return Device(
        "gpu",
        memory,
        budget=memory // 8,
        tile=8192,  # enough work to hide a kernel's launch
        alignment=128,  # or XLA pads the operands of each product
        differences=8,  # on an H200 each costs a seventh of what a product does
        fused_columns=4,  # each pair of columns computes the tile anew
        products=None,
        symmetric=False,  # a tile that is used twice must be stored
        most_eigen=23_000,  # cuSOLVER has been reported to fail from 23,100 rows in float32
        most_batched=1024,  # beyond, a batch must have dozens of members to gain
    )


def describe(device: Any) -> Device:
    """Of one of `jax.devices()`."""
    return cpu(usable()) if device.platform == "cpu" else _of_card(device)


@cache
def _of_card(device: Any) -> Device:
    if device.platform.lower() == "metal":
        raise ValueError(
            "ovkjax cannot run on Apple's Metal, which has no Cholesky factorisation. Use the CPU: "
            'set JAX_PLATFORMS=cpu, or call jax.config.update("jax_platforms", "cpu") first.'
        )
    card = gpu(int((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_CARD)))
    # A fused product takes its columns as complex numbers, of which a TPU has only the narrow kind.
    return replace(card, fused_columns=0) if device.platform == "tpu" else card


# `with assume(device):` traces for that device. It is a part of the key of jit's cache.
assume = jax.make_user_context(None)


def is_committed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed


def current(*trees: Any) -> Device:
    """The device that is assumed, else the one that holds these arrays, else JAX's default."""
    if assume.value is not None:
        return assume.value
    for leaf in jax.tree.leaves(trees):
        if is_committed(leaf):
            return describe(next(iter(leaf.sharding.addressable_devices)))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    named = default is None or isinstance(default, str)
    return describe(jax.local_devices(backend=default)[0] if named else default)


def read_memory(memory: Any) -> int | None:
    checks.fixed(memory, "memory")
    if memory is not None and not (isinstance(memory, numbers.Real) and float(memory) >= 0):
        raise ValueError(f"memory must be a number of bytes; got {memory!r}.")
    return None if memory is None else int(min(float(memory), 2**62))


def budget(memory: int | None = None, device: Device | None = None) -> int:
    """The bytes that a user allows, within half of the device's."""
    device = device or current()
    return device.budget if memory is None else min(memory, device.memory // 2)


def shortfall(needed: int, device: Device) -> str | None:
    """Why this many bytes cannot be had, if they cannot."""
    if needed <= _USABLE * device.memory:
        return None
    return f"about {needed / GIB:,.1f} GiB, of the device's {device.memory / GIB:,.1f}"


def factoring_shortfall(
    order: int, itemsize: int, device: Device, *, eigen: bool, extra: int = 0
) -> str | None:
    """The same for factoring a square matrix, in five copies, beside `extra` other numbers."""
    reason = shortfall((5 * order**2 + extra) * itemsize, device)
    if not reason and eigen and order > device.most_eigen:
        where = f"on a {device.platform.upper()} stops at {device.most_eigen:,} rows"
        return f"an eigendecomposition, which {where}"
    return reason


def require_room(
    what: str, shape: tuple[int, ...], dtype: DTypeLike, copies: float, remedy: str
) -> None:
    """Refuse arrays that cannot fit. Shapes are known while tracing, so none is allocated yet."""
    if reason := shortfall(int(copies * math.prod(shape) * np.dtype(dtype).itemsize), current()):
        size = " × ".join(f"{side:,}" for side in shape)
        raise ValueError(f"{what} is {size} here. That needs {reason}. {remedy}")
