"""The demo: predict the lower half of a digit from its upper half, with most outputs missing."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.metrics import r2_score

import ovkjax as ovk

TRAINING_ROWS, OBSERVED = 1200, 0.3


def timed(label: str, work: Callable[[], Any]) -> Any:
    print(f"{label} ...", flush=True)
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    print(f"  {time.perf_counter() - start:.1f} s", flush=True)
    return result


def main() -> None:
    rng = np.random.default_rng(0)
    images = rng.permutation(load_digits().data.astype(np.float32) / 16)
    train, test = images[:TRAINING_ROWS], images[TRAINING_ROWS:]
    X, Y = train[:, :32], train[:, 32:]
    data = ovk.dataset(X, np.where(rng.random(Y.shape) < OBSERVED, Y, np.nan))
    lengthscale = np.sqrt(np.median(pdist(X, "sqeuclidean")) / 2)
    kernel = ovk.Separable(ovk.RBF(lengthscale), ovk.OutputKernel.identity(32))
    shared: dict[str, Any] = {"solver": ovk.CG(), "intercept": True}
    print(f"Digits: {len(X)} training rows, 32 outputs, {OBSERVED:.0%} of them observed.")
    print(f"RBF lengthscale {lengthscale:.2f}, from the median distance. Times include compiling.")

    lams = np.logspace(-5, -2, 10)
    plain = timed(
        f"Independent outputs: {len(lams)} values of λ by 3 folds",
        lambda: ovk.sweep(kernel, data, lams, cv=3, **shared),
    )
    penalty, lams = ovk.penalties.TraceInverse(), float(plain.lam) * np.array([0.5, 1, 2, 4, 8])
    path = timed(
        f"Learned outputs: {len(lams)} values of λ by 3 folds, learning A in each",
        lambda: ovk.sweep(kernel, data, lams, cv=3, penalty=penalty, refit=False, **shared),
    )
    learned = timed(
        "Learning A on all training rows",
        lambda: ovk.learn_output_kernel(kernel, data, path.lam, penalty=penalty, **shared),
    )
    print(f"  {learned.steps} steps, relative duality gap {learned.gap / learned.objective:.1e}")

    print(f"\n{'outputs':<12}{'λ':>9}{'test R²':>9}{'CG iterations':>15}{'residual':>10}")
    scores = []
    for name, model in (("independent", plain.model), ("learned", learned.model)):
        predicted, info = model.predict(test[:, :32]), model.info
        scores.append(
            r2_score(test[:, 32:], np.asarray(predicted), multioutput="variance_weighted")
        )
        print(
            f"{name:<12}{model.lam:9.1e}{scores[-1]:9.3f}{info.iterations:15}{info.residual:10.1e}"
        )
    print(f"\nLearning A changes the test R² by {scores[1] - scores[0]:+.3f}.")


if __name__ == "__main__":
    main()
