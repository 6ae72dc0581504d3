"""An H100 that is not there: programs compile for it, and show their memory and fusions."""

import re
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import topologies

from ovkjax._base import devices

MEMORY = 84_942_979_072
# JAX allocates three quarters of a card.
H100 = devices.gpu(MEMORY * 3 // 4)

_HARDWARE = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
    **dict.fromkeys(["threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"], 1024),
    **dict.fromkeys(["block_dim_limit_y", "block_dim_limit_z"], 2**16 - 1),
    **dict.fromkeys(["registers_per_core_limit", "registers_per_block_limit"], 2**16),
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}


def mesh(count):
    hardware = " ".join(f"{key}: {value}" for key, value in _HARDWARE.items())
    target = f'platform_name: "CUDA" gpu_device_info {{{hardware}}}'
    target += " dnn_version_info {major: 9 minor: 10}"
    cards = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{count}")
    return jax.sharding.Mesh(cards.devices, "rows")


@dataclass
class Compiled:
    text: str
    scratch: int  # bytes on each card
    total: int  # with the arguments and results

    def count(self, operation):
        return len(re.findall(rf" {operation}\(", self.text))


def compiled(function, *shapes, cards=1, device=H100):
    """`function` of arrays whose rows are split over the cards. A shape may end in a dtype."""
    placed = jax.NamedSharding(mesh(cards), jax.P("rows"))

    def abstract(shape):
        *sides, dtype = shape if isinstance(shape[-1], type) else (*shape, np.float32)
        return jax.ShapeDtypeStruct(sides, dtype, sharding=placed)

    with devices.assume(device), jax.enable_x64(False):
        lowered = jax.jit(function).lower(*map(abstract, shapes))
    # To size that sort's scratch space, XLA would ask a real card.
    program = lowered.compile({"xla_gpu_enable_cub_radix_sort": False})
    memory = program.memory_analysis()
    ends = memory.argument_size_in_bytes + memory.output_size_in_bytes
    print(f"{cards} cards, {shapes}: {memory.temp_size_in_bytes / 1e6:,.0f} MB of scratch on each")
    return Compiled(program.as_text(), memory.temp_size_in_bytes, memory.temp_size_in_bytes + ends)
