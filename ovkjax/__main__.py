"""The demo: predict the lower half of a digit from its upper half, with most outputs missing."""

import time

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.metrics import r2_score

import ovkjax as ovk

TRAINING_ROWS, VALIDATION_ROWS, OBSERVED = 1200, 300, 0.3
LAMS = 1e-4 * 2.0 ** np.arange(4)


def main() -> None:
    start, rng = time.perf_counter(), np.random.default_rng(0)
    images = rng.permutation(load_digits().data.astype(np.float32) / 16)
    upper, lower = np.hsplit(images, 2)
    X, Y = upper[:TRAINING_ROWS], lower[:TRAINING_ROWS]
    Y = np.where(rng.random(Y.shape) < OBSERVED, Y, np.nan)
    lengthscale = np.sqrt(np.median(pdist(X, "sqeuclidean")) / 2)
    kernel = ovk.Separable(ovk.RBF(lengthscale), ovk.OutputKernel.identity(32))
    print(f"Digits: {len(X)} training rows, 32 outputs, {OBSERVED:.0%} of them observed.")
    print(f"λ is chosen on {VALIDATION_ROWS} of those rows. Compiling ...", flush=True)

    def fit(outputs: str, lam: float, rows: np.ndarray) -> ovk.Model:
        """Other rows get no weight, so that every fit has one shape, and compiles once."""
        data = ovk.dataset(X, Y, weights=1.0 * rows)
        lam *= len(X) / rows.sum()  # for the same shift nλ
        if outputs == "independent":
            return ovk.fit(kernel, data, lam, intercept=True)
        return ovk.learn_output_kernel(
            kernel, data, lam, penalty=ovk.penalties.TraceInverse(), tol=1e-2, intercept=True
        ).model

    held_out, scores, lams = np.arange(len(X)) < VALIDATION_ROWS, [], LAMS
    for name in ("independent", "learned"):
        trials = np.array([fit(name, lam, ~held_out).predict(upper) for lam in lams])[:, : len(X)]
        lam = lams[np.nanmean((Y - trials)[:, held_out] ** 2, (1, 2)).argmin()]
        model = fit(name, lam, np.ones(len(X), bool))
        predicted = np.asarray(model.predict(upper))[len(X) :]
        scores.append(r2_score(lower[len(X) :], predicted, multioutput="variance_weighted"))
        print(
            f"{name:>11} outputs: test R² {scores[-1]:.3f} at λ = {lam:.0e}, with a residual of "
            f"{model.info.residual:.0e}, after {time.perf_counter() - start:.1f} s",
            flush=True,
        )
        lams = lams[lams >= lam]  # a learned coupling wants no smaller a λ
    print(f"Learning A changes the test R² by {scores[1] - scores[0]:+.3f}.")


if __name__ == "__main__":
    main()
