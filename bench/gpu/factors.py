"""Time the card's factorisations, alone and in batches, and find the largest that `eigh` takes."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from child import Emit, result
from jax import Array, lax
from worker import median_time, timed

FACTORS = {"cholesky": jnp.linalg.cholesky, "eigh": lambda matrix: jnp.linalg.eigh(matrix)[0]}
# The orders at which a batch is factored at once, and one member at a time.
BATCHED = {"cholesky": (64, 256, 512, 1024, 2048, 4096), "eigh": (32, 128, 512)}
MEMBERS = 4, 32
ALONE = 1024, 4096, 8192, 16_384
# Reports put the limit of cuSOLVER's workspace near the first two, and LAPACK's is near the last.
LARGEST = 23_200, 26_800, 32_800


@partial(jax.jit, static_argnums=(0, 1))
def matrices(count: int, order: int) -> Array:
    """Positive definite, with the trace 2·order."""
    x = jax.random.uniform(jax.random.key(0), (count, order, 1), jnp.float32)
    return jnp.exp(-20 * jnp.abs(x - x.mT)) + jnp.eye(order, dtype=jnp.float32)


def seconds(function: Callable[[Array], Array], argument: Array, fill: float) -> float:
    compiled = jax.jit(function)

    def call() -> dict[str, Array]:
        return {"factor": compiled(argument)}

    assert jnp.isfinite(timed(call)[1]["factor"]).all(), "the factor is not finite"
    return median_time(call, fill)


def run(emit: Emit, rehearse: bool) -> None:
    fill = 0 if rehearse else 0.05
    for name, factor in FACTORS.items():
        for order in BATCHED[name][: 1 if rehearse else None]:
            for count in MEMBERS[: 1 if rehearse else None]:
                with result(emit, f"{count} × {name}, n={order}") as row:
                    batch = matrices(count, order)
                    row["at_once"] = seconds(factor, batch, fill)
                    row["in_turn"] = seconds(partial(lax.map, factor), batch, fill)
    for order in (64,) if rehearse else ALONE:
        with result(emit, f"alone, n={order}") as row:
            matrix = matrices(1, order)[0]
            row |= {name: seconds(factor, matrix, fill) for name, factor in FACTORS.items()}
    for order in (100,) if rehearse else LARGEST:
        with result(emit, f"eigh, n={order}") as row:
            try:
                values = jax.jit(FACTORS["eigh"])(matrices(1, order)[0]).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                row["remark"] = f"refused: {str(error)[:200]}"
                continue
            assert abs(values.sum() / (2 * order) - 1) < 1e-3, "the eigenvalues miss the trace"
