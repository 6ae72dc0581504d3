"""Time a tiled product under each setting of the device's description that needs a card."""

import dataclasses
import itertools
from typing import Any

import data
import jax.numpy as jnp
import numpy as np
from checks import fitted
from child import Emit, result
from jobs import spread_rows
from ours import independent
from worker import median_time, timed

import ovkjax as ovk
from ovkjax._base import devices

# Each field's values, and the pairs of inputs d and columns at which they could matter.
OPTIONS = {
    "tile": ((2048, 4096, 8192, 16384), [(3, 4), (21, 64)]),
    "fused_columns": ((0, 4, 8), [(3, 4), (3, 8)]),
    "differences": ((6, 32), [(8, 4), (12, 4), (21, 4)]),
    "products": ((None, "BF16_BF16_F32_X6", "TF32_TF32_F32_X3"), [(21, 64)]),
    "symmetric": ((False, True), [(3, 4), (21, 64)]),
}
ROWS = 65_536
SHRINK = 32  # a rehearsal divides rows and tiles alike, so that it has as many tiles
WRONG = 1e-3  # a smaller error is a figure to weigh against the time, and no failure


def measure(d: Any, option: dict[str, Any], seconds: float) -> dict[str, float]:
    with devices.assume(dataclasses.replace(devices.current(), **option)):
        gram, V = ovk.gram(independent(d), ovk.dataset(d.X, d.Y), memory=0), jnp.asarray(d.Y)

        def call() -> dict[str, Any]:
            return {"product": gram.matvec(V)}

        (first, answer), steady = timed(call), median_time(call, seconds)
    rows = spread_rows(len(d.X))
    exact = fitted(d, d.Y, d.X[rows])
    error = np.abs(np.asarray(answer["product"])[rows] - exact).max() / np.abs(exact).max()
    return {"first": first, "steady": steady, "error": float(error)}


def run(emit: Emit, rehearse: bool) -> None:
    emit({"name": "defaults", "status": "ok", "remark": repr(devices.current())})
    shrink, seconds = (SHRINK, 0) if rehearse else (1, 0.2)
    for field, (values, shapes) in OPTIONS.items():
        for (inputs, columns), value in itertools.product(
            shapes[: 1 if rehearse else None], values
        ):
            d = data.synthetic(ROWS // shrink, columns, inputs)
            setting = value // shrink if field == "tile" else value
            with result(emit, f"{field}={setting}, n={len(d.X)}, d={inputs}, m={columns}") as row:
                if rehearse and field == "products" and value:
                    row |= {"status": "skipped", "remark": "only a GPU has this algorithm"}
                    continue
                row |= measure(d, {field: setting}, seconds)
                assert row["error"] <= WRONG, "the product differs from float64's"
