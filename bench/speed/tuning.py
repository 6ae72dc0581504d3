"""Tuning from no start, and what it is set beside. As in `ours`, each returns the timed call."""

from collections.abc import Callable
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


def satellite(d: Any) -> Call:
    def call() -> dict[str, Any]:
        terms = 1.0 * ovk.Matern(np.ones(2), nu=1.5) + 1.0 * ovk.Matern(np.ones(2), nu=0.5)
        kernel, data = ovk.Separable(terms, ovk.OutputKernel.identity(1)), ovk.dataset(d.X, d.Y)
        tuned = ovk.tune(kernel, data, intercept=True, progress=False)
        assert tuned.converged
        post = ovk.posterior(tuned.kernel, data, tuned.lam, intercept=True)
        return {
            "predicted": post.model.predict(d.new),
            "variance": post.variance(d.new, noise=True),
        }

    return call


def _of_winds(months: float = 1, degrees: float = 1) -> ovk.Separable:
    time = 1.0 * ovk.Matern(months, nu=0.5) + 1.0 * ovk.Periodic(1.0, 12.0)
    place = ovk.Columns(ovk.Matern(degrees), [1]) * ovk.Columns(ovk.Matern(degrees), [2])
    return ovk.Separable(ovk.Columns(time, [0]) * place, ovk.OutputKernel(np.eye(2)))


def _on_wind_fields(d: Any, fit: Callable[[ovk.Dataset], ovk.Model]) -> Call:
    def call() -> dict[str, Any]:
        X = ovk.cartesian(*d.axes)
        model = fit(ovk.dataset(X, d.Y))
        assert model.info.converged
        return {"error": np.mean((np.asarray(model.predict(X))[d.test] - d.new_Y) ** 2)}

    return call


def wind_fields(d: Any) -> Call:
    def fit(data: ovk.Dataset) -> ovk.Model:
        tuned = ovk.tune(_of_winds(), data, intercept=True, progress=False)
        assert tuned.converged
        return tuned.model

    return _on_wind_fields(d, fit)


def wind_fields_fit(d: Any) -> Call:
    kernel = _of_winds(months=3, degrees=10)
    return _on_wind_fields(d, lambda data: ovk.fit(kernel, data, 0.01 / len(d.Y), intercept=True))
