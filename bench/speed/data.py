"""The arrays of each workload. NumPy only, so that a peer's process never loads JAX."""

import gzip
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace as Data
from typing import Any

import numpy as np
from scipy.io import netcdf_file
from sklearn.model_selection import KFold


def _loaders() -> Any:
    """`ovkjax.datasets`, without the package around it."""
    package: Any = importlib.util.find_spec("ovkjax")
    spec: Any = importlib.util.spec_from_file_location(
        "loaders", Path(package.origin).with_name("datasets.py")
    )
    module = sys.modules["loaders"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _file(name: str) -> Path:
    path = Path(os.environ.get("OVKJAX_DATA", "")) / name
    if not path.exists():
        raise FileNotFoundError(f"{name} is not under OVKJAX_DATA")
    return path


def _folds(n: int) -> list[Any]:
    return list(KFold(5, shuffle=True, random_state=0).split(np.empty(n)))


def sarcos() -> Data:
    table = _loaders().sarcos()
    X = (table.X - table.X.mean(0)) / table.X.std(0)
    return Data(
        X=X, Y=table.Y, scale=6.0, lam=1e-6, lams=np.logspace(-7, -1, 32), cv=_folds(len(X))
    )


def sarcos_standard(held_out: float = 0) -> Data:
    """Inputs and outputs are standardised on the training rows. The others are drawn at random."""
    table = _loaders().sarcos()
    order = np.random.default_rng(0).permutation(len(table.X))
    test, train = np.split(order, [int(held_out * len(order))])
    X, Y = ((A - A[train].mean(0)) / A[train].std(0) for A in (table.X, table.Y))
    return Data(X=X[train], Y=Y[train], new=X[test], new_Y=Y[test])


def magnetic() -> Data:
    """Runs 1 to 4 train, and run 5 validates. The outputs are centred."""
    table = _loaders().magnetic()
    train = table.groups < 5
    X, Y = table.X.astype(np.float32), (table.Y - table.Y[train].mean(0)).astype(np.float32)
    fields = {"scale": 0.3, "lam": 1e-5, "lams": np.logspace(-5, -1, 32), "tol": 1e-3}
    return Data(X=X[train], Y=Y[train], new=X[~train], new_Y=Y[~train], **fields)


def for_variances(name: str, weighted: bool) -> Data:
    """The magnetic rows with 10,000 queries along run 5, or SARCOS with a fifth held out."""
    if name == "magnetic":
        d = magnetic()
        extra = 10_000 - len(d.new)
        d.new = np.r_[d.new, (d.new[:extra] + d.new[1 : extra + 1]) / 2]
    else:
        d = sarcos_standard(0.2)
        d.scale, d.lam, d.tol = 5.0, 1e-4, 1e-3
    d.weights = np.random.default_rng(0).lognormal(size=len(d.X)) if weighted else None
    return d


def fashion() -> Data:
    """B is the outputs' covariance, scaled to a mean diagonal of one."""
    with gzip.open(_file("fashion_mnist/t10k-images-idx3-ubyte.gz")) as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 784)[:2000] / 255
    X, Y = images[:, :392], images[:, 392:504] - images[:, 392:504].mean(0)
    mask = np.random.default_rng(0).random(Y.shape) < 0.3
    return Data(X=X, Y=Y, B=np.cov(Y.T) / Y.var(0).mean(), mask=mask, scale=7.0, lam=1e-4, tol=1e-4)


def wide() -> Data:
    """Smooth signals, each output with a noise level of its own."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 20), np.float32)
    signals = np.sin(X @ rng.standard_normal((20, 30), np.float32) / 5)
    Y = rng.standard_normal((3000, 20_000), np.float32)
    Y *= np.exp(rng.uniform(-1, 2, 20_000)).astype(np.float32)
    for block in np.split(Y, 20, axis=1):
        block += signals @ rng.standard_normal((30, 1000), np.float32) / 3
    return Data(X=X, Y=Y, scale=5.0, lams=np.logspace(-5, -0.5, 10), cv=_folds(3000))


def school() -> Data:
    """The first split, with the tasks coupled to their mean."""
    table = _loaders().school()
    train, test = table.splits[0]
    X = table.X[:, :-1]
    X = np.c_[(X - X[train].mean(0)) / X[train].std(0), np.ones(len(X))]
    new = {"new": X[test], "new_task": table.task[test]}
    return Data(
        X=X[train], Y=table.Y[train], task=table.task[train], c=1.0, eta=0.01, lam=1e-2, **new
    )


def winds() -> Data:
    """Inputs are the place on the sphere and the season on a circle, over their lengthscales."""
    with netcdf_file(_file("navy_winds/monthly_navy_winds.cdf"), mmap=False) as file:
        Y = np.stack([file.variables[name][:].ravel() for name in ("UWND", "VWND")], 1)
        degrees = 30.0 * np.arange(132), file.variables["FNOCY"][:], file.variables["FNOCX"][:]
    season, lat, lon = (np.radians(a).ravel() for a in np.meshgrid(*degrees, indexing="ij"))
    place = np.c_[np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)] / 0.2
    X = np.c_[place, np.cos(season) / 1.5, np.sin(season) / 1.5].astype(np.float32)
    test = np.random.default_rng(0).random(len(X)) < 0.01
    Y = Y.astype(np.float32)
    return Data(X=X[~test], Y=Y[~test], new=X[test], new_Y=Y[test], scale=1.0, lam=1e-6)


def known_process() -> Data:
    """Three coupled outputs on the unit square. The RBF kernel is a product over the inputs, so a
    draw is a product of their eigenfunctions. `new_Y` has no noise."""
    rng, scale = np.random.default_rng(0), np.array([0.03, 0.1])
    X, grid, functions = rng.random((35_000, 2)), np.linspace(0, 1, 200), []
    for x, length in zip(X.T, scale, strict=True):
        K = np.exp(-0.5 * ((np.r_[grid, x][:, None] - grid) / length) ** 2)
        values, vectors = np.linalg.eigh(K[:200])
        functions.append(K[200:] @ vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9]))
    draws = rng.standard_normal((3, *(f.shape[1] for f in functions)))
    B, noise = np.array([[1, 0.8, -0.3], [0.8, 1, 0], [-0.3, 0, 1]]), np.array([0.2, 0.5, 1.0])
    F = np.sum(functions[0] @ draws * functions[1], 2).T @ np.linalg.cholesky(B).T
    X, Y = X.astype(np.float32), (F + noise * rng.standard_normal(F.shape)).astype(np.float32)
    truth = {"scale": scale, "B": B, "lam": noise**2 / 30_000}
    return Data(X=X[:30_000], Y=Y[:30_000], new=X[30_000:], new_Y=F[30_000:], **truth)


def banded(*widths: int) -> Data:
    """Each of 100 outputs has its own mix of the bands, and as much noise as signal. Every band's
    kernel has a diagonal near one, so himalaya's default `alpha` of 1 is the true one."""
    rng, ends = np.random.default_rng(0), np.cumsum(widths)
    X = rng.standard_normal((3000, ends[-1])) / np.repeat(np.sqrt(widths), widths)
    mixes = np.repeat(rng.dirichlet(np.full(len(widths), 0.5), 100).T, widths, 0)
    Y = X @ (np.sqrt(mixes) * rng.standard_normal(mixes.shape)) + rng.standard_normal((3000, 100))
    X, Y = X.astype(np.float32), Y.astype(np.float32)
    bands = [slice(int(end - width), int(end)) for end, width in zip(ends, widths, strict=True)]
    return Data(X=X[:1000], Y=Y[:1000], new=X[1000:], new_Y=Y[1000:], bands=bands)


def synthetic(n: int, m: int, d: int) -> Data:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), np.float32)
    Y = np.sin(X @ rng.standard_normal((d, m), np.float32) / d**0.5)
    return Data(X=X, Y=Y + 0.1 * rng.standard_normal((n, m), np.float32), scale=d**0.5, lam=1e-4)


def batch(n: int, sets: int = 0, scales: int = 0, lams: int = 0, missing: float = 0) -> Data:
    """Small float32 problems with d = 8, m = 4 and 200 new points. A count of 0 means no axis."""
    rng, axis = np.random.default_rng(0), (sets,) if sets else ()
    X, new = (rng.standard_normal((*axis, rows, 8), np.float32) for rows in (n, 200))
    Y = np.sin(X @ rng.standard_normal((*axis, 8, 4), np.float32) / 8**0.5)
    Y += 0.1 * rng.standard_normal(Y.shape, np.float32)
    scale = np.array(np.geomspace(1, 6, scales) if scales else 8**0.5, np.float32)
    lam = np.array(np.logspace(-4, -1, lams) if lams else 1e-3, np.float32)
    mask = {"mask": rng.random(Y.shape) >= missing} if missing else {}
    return Data(X=X, Y=Y, new=new, scale=scale, lam=lam, **mask)


def readme() -> Data:
    """The README's rows, and the same job on three rows fewer."""

    def rows(n: int) -> tuple[np.ndarray, np.ndarray]:
        X = np.linspace(0, 10, n)
        noise = np.random.default_rng(0).normal(size=(n, 2))
        Y = np.c_[np.sin(X), -2 * np.sin(X)] + 0.1 * noise
        Y[50:, 1] = np.nan
        return X, Y

    return Data(first=rows(100), fewer=rows(97))


def linear_tasks() -> Data:
    """Four seeds of 32 tasks with 30 rows each, whose weights span three of 20 directions."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(32), 30)
    X = rng.standard_normal((4, len(task), 20))
    W = rng.standard_normal((4, 32, 3)) @ rng.standard_normal((4, 3, 20)) / 60**0.5
    y = np.sum(X * W[:, task], 2) + 0.5 * rng.standard_normal(X.shape[:2])
    return Data(X=X, Y=y, task=task, qs=np.array([1, 1.5, 1.9]), lams=np.logspace(-3, -1, 5))


def wind_grid() -> Data:
    """The eastward wind on its three axes, with a tenth of the cells hidden."""
    with netcdf_file(_file("navy_winds/monthly_navy_winds.cdf"), mmap=False) as file:
        field = file.variables["UWND"][:].astype(np.float32)
    axes = [np.arange(size, dtype=np.float32) for size in field.shape]
    y = field.ravel() - field.mean()
    seen = np.random.default_rng(0).random(len(y)) >= 0.1
    scale = np.array([2, 2, 3], np.float32)
    return Data(axes=axes, Y=y, seen=seen, scale=scale, lam=0.1 / len(y), tol=1e-4)


def series(n: int = 10**6) -> Data:
    """Four mixtures of two signals at n even times, with a tenth of the entries missing."""
    rng, time = np.random.default_rng(0), np.arange(n, dtype=np.float32)
    mix = np.array([[1.0, 0.8, -0.5, 0.2], [0.0, 0.6, 0.9, -1.0]])
    F = np.c_[np.sin(time / 40), np.cos(time / 130)] @ mix
    Y = np.where(rng.random(F.shape) < 0.1, np.nan, F + 0.1 * rng.standard_normal(F.shape))
    B = mix.T @ mix + 0.1 * np.eye(4)
    return Data(time=time, Y=Y.astype(np.float32), F=F.astype(np.float32), B=B, noise=0.01)


def satellite() -> Data:
    """Land temperatures as plain rows: the cells that were seen, and those under clouds."""
    file = np.load(_file("satellite/satellite.npz"))
    X = np.stack(np.meshgrid(file["lat"], file["lon"], indexing="ij"), -1).reshape(-1, 2)
    train, truth = (file[name].ravel() for name in ("train", "truth"))
    seen, test = np.isfinite(train), np.isnan(train) & np.isfinite(truth)
    return Data(X=X[seen], Y=train[seen], new=X[test], new_Y=truth[test])


def wind_fields() -> Data:
    """Both components on their three axes, with a hundredth of the cells hidden."""
    with netcdf_file(_file("navy_winds/monthly_navy_winds.cdf"), mmap=False) as file:
        Y = np.stack([file.variables[name][:].ravel() for name in ("UWND", "VWND")], 1)
        axes = np.arange(132), file.variables["FNOCY"][:], file.variables["FNOCX"][:]
    test, Y = np.random.default_rng(0).random(len(Y)) < 0.01, Y.astype(np.float32)
    axes = tuple(axis.astype(np.float32) for axis in axes)
    return Data(axes=axes, Y=np.where(test[:, None], np.nan, Y), test=test, new_Y=Y[test])


def sparse_table() -> Data:
    """2,000 rows by 250 outputs of rank five, with 4% observed, and a thousand entries to ask."""
    rng = np.random.default_rng(0)
    X, W = rng.standard_normal((2000, 3), np.float32), rng.standard_normal((250, 5)) / 5**0.5
    Y = np.sin(X @ rng.standard_normal((3, 5))) @ W.T + 0.2 * rng.standard_normal((2000, 250))
    Y = np.where(rng.random(Y.shape) < 0.04, Y, np.nan).astype(np.float32)
    new = {"new": rng.standard_normal((1000, 3), np.float32), "task": rng.integers(250, size=1000)}
    return Data(X=X, Y=Y, W=W, scale=1.0, lam=0.1 / 2000, **new)
