"""Tuning from no start, and what it is set beside. As in `ours`, each returns the timed call."""

from typing import Any

import numpy as np
from ours import Call

import ovkjax as ovk


def _free(d: Any, each_input: bool = True) -> ovk.Separable:
    scale = np.ones(d.X.shape[1]) if each_input else 1.0
    return ovk.Separable(ovk.RBF(scale), ovk.OutputKernel(np.eye(d.Y.shape[1])))


def _error(model: ovk.Model, d: Any) -> dict[str, Any]:
    assert model.info.converged
    return (
        {"error": np.mean((np.asarray(model.predict(d.new)) - d.new_Y) ** 2)} if len(d.new) else {}
    )


def _tuned(d: Any, kernel: ovk.Separable, **options: Any) -> Call:
    def call() -> dict[str, Any]:
        tuned = ovk.tune(kernel, ovk.dataset(d.X, d.Y), progress=False, **options)
        assert tuned.converged
        found = {"scale": tuned.kernel.input.lengthscale, "objective": tuned.objective}
        return _error(tuned.model, d) | found | {"iterations": tuned.steps}

    return call


def all_rows(d: Any) -> Call:
    return _tuned(d, _free(d))


def one_lengthscale(d: Any) -> Call:
    return _tuned(d, _free(d, each_input=False))


def with_intercept(d: Any) -> Call:
    return _tuned(d, _free(d), intercept=True)


def some_rows(d: Any) -> Call:
    """Exact tuning on 1,200 rows, and a fit to all of them with the noise that it found."""

    def call() -> dict[str, Any]:
        part = ovk.dataset(d.X[:1200], d.Y[:1200])
        tuned = ovk.tune(_free(d), part, solver=ovk.Direct(), progress=False)
        return _error(ovk.fit(tuned.kernel, ovk.dataset(d.X, d.Y), tuned.lam * 1200 / len(d.X)), d)

    return call


def true_kernel(d: Any) -> Call:
    kernel = ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel(d.B))
    return lambda: _error(ovk.fit(kernel, ovk.dataset(d.X, d.Y), d.lam), d)


def _band(X: np.ndarray, Y: np.ndarray) -> dict[str, Any]:
    data = ovk.dataset(X.astype(np.float32), Y.astype(np.float32))  # as with 64-bit types off
    tuned = ovk.tune(ovk.Separable(ovk.RBF(), ovk.OutputKernel(np.eye(2))), data)
    post = ovk.posterior(tuned.kernel, data, tuned.lam)
    return {"mean": post.model.predict([8.0]), "deviation": post.variance([8.0]) ** 0.5}


def readme(d: Any) -> Call:
    return lambda: _band(*d.first)


def readme_again(d: Any) -> Call:
    """In a process that has run the example once."""
    _band(*d.first)
    return lambda: _band(*d.fewer)
