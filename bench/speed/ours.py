"""Each workload in ovkjax. A function takes the data and returns the call that is timed."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jitted import batched

import ovkjax as ovk

Call = Callable[[], dict[str, Any]]
jax.config.update("jax_enable_x64", True)  # float32 data are still computed in float32
jax.devices()


def independent(d: Any) -> ovk.Separable:
    return ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel.identity(d.Y.shape[1]))


def sarcos_sweep(d: Any) -> Call:
    def call() -> dict[str, Any]:
        path = ovk.sweep(independent(d), ovk.dataset(d.X, d.Y), d.lams, cv=d.cv)
        return {"lam": path.lam, "error": np.min(np.asarray(path.errors))}

    return call


def one_fit(d: Any) -> Call:
    solver = ovk.CG(tol=d.tol) if hasattr(d, "tol") else None

    def call() -> dict[str, Any]:
        model = ovk.fit(independent(d), ovk.dataset(d.X, d.Y), d.lam, solver=solver)
        return {"coef": model.coef, "iterations": model.info.iterations}

    return call


def magnetic_sweep(d: Any) -> Call:
    X, Y, n = np.r_[d.X, d.new], np.r_[d.Y, d.new_Y], len(d.X)
    options = {"cv": [(np.arange(n), np.arange(n, len(X)))], "solver": ovk.CG(tol=d.tol)}

    def call() -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The best λ is at an edge")
            lams = d.lams * n / len(X)  # the same shifts as a fit to runs 1 to 4 alone
            path = ovk.sweep(independent(d), ovk.dataset(X, Y), lams, refit=False, **options)
        return {
            "error": np.asarray(path.errors)[0],
            "residual": np.max(np.asarray(path.info.residual)),
        }

    return call


def magnetic_gradient(d: Any) -> Call:
    def loss(scale: jax.Array, data: ovk.Dataset) -> jax.Array:
        kernel = ovk.Separable(ovk.RBF(scale), ovk.OutputKernel.identity(3))
        return jnp.mean((ovk.fit(kernel, data, d.lam).predict(d.new) - d.new_Y) ** 2)

    both = jax.jit(jax.value_and_grad(loss))
    return lambda: dict(zip(("error", "slope"), both(d.scale, ovk.dataset(d.X, d.Y)), strict=True))


def evidence_steps(d: Any) -> Call:
    kernel, adam = ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel(np.eye(112))), optax.adam(0.02)
    options = {
        "fixed": "input",
        "optimizer": adam,
        "max_steps": 100,
        "tol": 1e-12,
        "progress": False,
    }

    def call() -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore", category=ovk.ConvergenceWarning):
            tuned = ovk.tune(kernel, ovk.dataset(d.X, d.Y), d.lam, **options)
        assert tuned.steps == 100
        return {"start": np.asarray(tuned.history)[0] + (1 + np.log(2 * np.pi)) / 2}

    return call


def masked_fit(d: Any) -> Call:
    kernel = ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel(d.B))

    def call() -> dict[str, Any]:
        model = ovk.fit(kernel, ovk.dataset(d.X, d.Y, mask=d.mask), d.lam, solver=ovk.CG(tol=d.tol))
        return {"coef": model.coef, "iterations": model.info.iterations}

    return call


def learning_grid(d: Any, solver: Any = None) -> Call:
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(32))

    def one(X: Any, y: Any, q: Any, lam: Any) -> dict[str, Any]:
        data, penalty = ovk.dataset(X, y, task=d.task), ovk.penalties.Schatten(q)
        learned = ovk.learn_output_kernel(kernel, data, lam, penalty=penalty, solver=solver)
        return {"objective": jnp.where(learned.converged, learned.objective, jnp.nan)}

    over_lams = jax.vmap(one, (None, None, None, 0))
    grid = jax.jit(jax.vmap(jax.vmap(over_lams, (None, None, 0, None)), (0, 0, None, None)))
    return lambda: grid(d.X, d.Y, d.qs, d.lams)


def learning_grid_by_cg(d: Any) -> Call:
    return learning_grid(d, ovk.CG())


def wide_sweep(d: Any) -> Call:
    kernel, data = independent(d), ovk.dataset(d.X, vars(d).pop("Y"))

    def call() -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The best λ is at an edge")
            path = ovk.sweep(kernel, data, d.lams, cv=d.cv, per_task=True)
        return {"errors": np.min(np.asarray(path.task_errors), 0)}

    return call


def school_fit(d: Any) -> Call:
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.mean_coupled(139, d.c, d.eta))

    def call() -> dict[str, Any]:
        model = ovk.fit(kernel, ovk.dataset(d.X, d.Y, task=d.task), d.lam)
        return {"predicted": model.predict(d.new, d.new_task), "iterations": model.info.iterations}

    return call


def winds_fit(d: Any) -> Call:
    def call() -> dict[str, Any]:
        solver = ovk.Nystrom(2500, tol=1e-2)
        model = ovk.fit(independent(d), ovk.dataset(d.X, d.Y), d.lam, solver=solver, intercept=True)
        error = np.mean((np.asarray(model.predict(d.new)) - d.new_Y) ** 2)
        return {"error": error, "iterations": model.info.iterations}

    return call


def banded_ridge(d: Any) -> Call:
    def call() -> dict[str, Any]:
        mix = ovk.OutputKernel.from_diagonal(np.ones(d.Y.shape[1]))
        kernel = sum(ovk.Separable(ovk.Columns(ovk.Linear(), band), mix) for band in d.bands)
        tuned = ovk.tune(kernel, ovk.dataset(d.X, d.Y), progress=False)
        assert tuned.converged
        return {"predicted": tuned.model.predict(d.new), "iterations": tuned.steps}

    return call


def fifty_fits(d: Any) -> Call:
    """Every size compiles its own programs. Half of the fits have missing outputs."""

    def call() -> dict[str, Any]:
        last = {}
        for i, n in enumerate(np.linspace(300, len(d.X), 50).astype(int)):
            data = ovk.dataset(d.X[:n], d.Y[:n], mask=d.Y[:n] > 0 if i % 2 else None)
            model = ovk.fit(independent(d), data, d.lam, intercept=True)
            last["masked" if i % 2 else "complete"] = model.predict(d.X[:n])
        return last

    return call


def _fit_and_predict(X: Any, Y: Any, mask: Any, new: Any, scale: Any, lam: Any) -> dict[str, Any]:
    """The status is returned, or XLA would drop the residual that it rests on."""
    kernel = ovk.Separable(ovk.RBF(scale), ovk.OutputKernel.identity(Y.shape[1]))
    model = ovk.fit(kernel, ovk.dataset(X, Y, mask=mask), lam)
    return {"predicted": model.predict(new), "converged": model.info.converged}


def jitted_fit(d: Any) -> Call:
    return batched(_fit_and_predict, d, getattr(d, "mask", None))


def jitted_complete(d: Any) -> Call:
    return batched(_fit_and_predict, d)


def tiled_product(d: Any) -> Call:
    gram, V = ovk.gram(independent(d), ovk.dataset(d.X, d.Y), memory=0), jnp.asarray(d.Y)
    flops = 2 * len(d.X) ** 2 * (d.X.shape[1] + d.Y.shape[1])
    return lambda: {"flops": flops, "rows": gram.matvec(V)[:50]}


def large_matmul(d: Any) -> Call:
    A = jnp.ones((len(d.X) // 8,) * 2, np.float32)
    product = jax.jit(lambda A: jnp.matmul(A, A, precision="highest"))
    return lambda: {"flops": 2 * len(A) ** 3, "corner": product(A)[0, 0]}


def wind_grid(d: Any) -> Call:
    kernel = ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel.identity(1))

    def call() -> dict[str, Any]:
        X = ovk.cartesian(*d.axes)
        model = ovk.fit(kernel, ovk.dataset(X, d.Y, mask=d.seen), d.lam, solver=ovk.CG(tol=d.tol))
        return {"predicted": model.predict(X), "iterations": model.info.iterations}

    return call


def series(d: Any, share: int = 1) -> Call:
    kernel = ovk.Separable(ovk.Matern(50.0), ovk.OutputKernel(d.B))
    n = len(d.time) // share

    def call() -> dict[str, Any]:
        X = ovk.cartesian(d.time[:n])
        model = ovk.fit(kernel, ovk.dataset(X, d.Y[:n]), d.noise / n)
        error = np.mean((np.asarray(model.predict(X)) - d.F[:n]) ** 2)
        return {"error": error, "iterations": model.info.iterations}

    return call


def tenth_of_series(d: Any) -> Call:
    return series(d, 10)
