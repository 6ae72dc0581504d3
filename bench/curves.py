"""A function-valued fit, and its effective dimension, as the output grid is refined.

    python bench/curves.py

The curves are y(t) = sin(2πt + x) + x·t² on [0, 1], sampled at t = u² for evenly spaced u.
Each change is from the grid before, at 11 fixed positions and 7 new inputs.
"""

import jax
import numpy as np

import ovkjax as ovk

LAM = 1e-3


def solve(m: int, weighted: bool) -> tuple[np.ndarray, float]:
    x, t = np.linspace(-1, 1, 30)[:, None], np.linspace(0, 1, m) ** 2
    weights = ovk.quadrature(t) if weighted else None
    data = ovk.dataset(x, np.sin(2 * np.pi * t + x) + x * t**2, task_weights=weights)
    kernel = ovk.Separable(ovk.RBF(0.7), ovk.OutputKernel.from_kernel(ovk.RBF(0.2), t))
    model = ovk.fit(kernel, data, LAM)
    values = model.predict(np.linspace(-0.9, 0.9, 7), grid=np.linspace(0, 1, 11))
    return np.asarray(values), float(ovk.bounds.effective_dimension(kernel, data, LAM))


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print("positions  largest change  effective dimension  without quadrature")
    before = None
    for m in (9, 17, 33, 65, 129, 257):
        values, dimension = solve(m, weighted=True)
        change = "" if before is None else f"{abs(values - before).max():.1e}"
        print(f"{m:9}  {change:>14}  {dimension:19.4f}  {solve(m, weighted=False)[1]:18.1f}")
        before = values


if __name__ == "__main__":
    main()
