"""The large workloads in ovkjax. As for the peers, the data wait on the device."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jitted import Jitted
from ours import Call, independent

import ovkjax as ovk


def fit(d: Any, solver: Any) -> Call:
    kernel, data = independent(d), ovk.dataset(d.X, d.Y)

    def call() -> dict[str, Any]:
        model = ovk.fit(kernel, data, d.lam, solver=solver)
        return {"coef": model.coef, "iterations": model.info.iterations}

    return call


def stored_fit(d: Any) -> Call:
    """The budget has room for a padded K and a copy of it."""
    return fit(d, ovk.CG(tol=d.tol, memory=3 * len(d.X) ** 2 * d.X.itemsize))


def tiled_fit(d: Any) -> Call:
    return fit(d, ovk.CG(tol=d.tol, memory=0))


def sweep(d: Any, solver: Any = None) -> Call:
    kernel, data = independent(d), ovk.dataset(np.r_[d.X, d.new], np.r_[d.Y, d.new_Y])
    n, total = len(d.X), len(d.X) + len(d.new)
    lams = d.lams * n / total  # the same shifts as a fit to the training rows alone
    options = {"cv": [(np.arange(n), np.arange(n, total))], "refit": False, "solver": solver}

    def call() -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The best λ is at an edge")
            return {"errors": ovk.sweep(kernel, data, lams, **options).errors}

    return call


def predict(d: Any) -> Call:
    model = ovk.fit(independent(d), ovk.dataset(d.X, d.Y), d.lam)
    model, new = jax.block_until_ready((model, jnp.asarray(d.new)))
    return lambda: {"predicted": model.predict(new)}


def gradient(d: Any) -> Call:
    def loss(scale: Array, X: Array, Y: Array, new: Array, new_Y: Array) -> Array:
        kernel = ovk.Separable(ovk.RBF(scale), ovk.OutputKernel.identity(Y.shape[1]))
        return jnp.mean((ovk.fit(kernel, ovk.dataset(X, Y), d.lam).predict(new) - new_Y) ** 2)

    def both(*arrays: Array) -> dict[str, Array]:
        error, slope = jax.value_and_grad(loss)(*arrays)
        return {"error": error, "slope": slope}

    return Jitted(both, np.float32(d.scale), d.X, d.Y, d.new, d.new_Y)


def nystrom(d: Any) -> Call:
    kernel, data = independent(d), ovk.dataset(d.X, d.Y)
    solver, new = ovk.Nystrom(d.centers, tol=d.tol), jnp.asarray(d.new)

    def call() -> dict[str, Any]:
        model = ovk.fit(kernel, data, d.lam, solver=solver)
        error = np.mean((np.asarray(model.predict(new)) - d.new_Y) ** 2)
        return {"error": error, "iterations": model.info.iterations}

    return call
