"""Random problems, and a dense float64 solve that shares no code with the library."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

import ovkjax as ovk

LAYOUTS = ["complete", "few-missing", "masked", "per-task"]


def rbf(X, Z, lengthscale):
    xp = jnp if any(isinstance(a, jax.Array) for a in (X, Z, lengthscale)) else np
    scale = xp.reshape(xp.asarray(lengthscale), (1, 1, -1))
    return xp.exp(-0.5 * (((X[:, None] - Z[None]) / scale) ** 2).sum(-1))


def linear(X, Z, lengthscale):
    return X @ Z.T / lengthscale**2


KERNELS = {rbf: ovk.RBF, linear: ovk.Linear}


@dataclass(frozen=True)
class Case:
    """Every layout as an (n, m) table with a mask. The per-task one observes one entry a row."""

    X: np.ndarray
    Y: np.ndarray
    mask: np.ndarray
    task: np.ndarray | None
    w: np.ndarray
    B: np.ndarray
    new: np.ndarray
    lengthscale: float = 1.3
    lam: float = 1e-2
    k: object = rbf

    def but(self, **changes):
        return replace(self, **changes)

    def arrays(self):
        return {name: getattr(self, name) for name in ("X", "Y", "w", "B", "lengthscale", "lam")}

    def data(self, dtype=float):
        X, Y, m = self.X.astype(dtype), self.Y.astype(dtype), self.Y.shape[1]
        if self.task is None:
            return ovk.dataset(X, Y, mask=self.mask, weights=self.w, num_tasks=m)
        y = Y[np.arange(len(Y)), self.task]
        return ovk.dataset(X, y, task=self.task, weights=self.w, num_tasks=m)

    def kernel(self, output=None):
        return ovk.Separable(KERNELS[self.k](self.lengthscale), output or ovk.OutputKernel(self.B))

    def between(self, at, xp):
        return xp.kron(self.k(at, self.X, self.lengthscale), (self.B + self.B.T) / 2)

    def system(self, intercept=False):
        """G, the entries' weights and shifts, and the intercept's columns."""
        xp = jnp if any(isinstance(a, jax.Array) for a in jax.tree.leaves(self.arrays())) else np
        n, m = self.Y.shape
        G = self.between(self.X, xp)
        W = (self.w[:, None] * self.mask).ravel()
        shift = xp.tile(self.w.sum() * self.lam * xp.ones(m), n)
        levels = {False: np.zeros((m, 0)), "shared": np.ones((m, 1)), True: np.eye(m)}[intercept]
        if intercept is True:
            levels = levels[:, self.mask.any(0)]
            levels[~self.mask.any(0)] = 1 / levels.shape[1]
        return xp, G, W, shift, levels

    def solve(self, intercept=False):
        """C and the intercepts."""
        xp, G, W, shift, levels = self.system(intercept)
        E, g = np.tile(levels, (len(self.X), 1)), levels.shape[1]
        top = xp.hstack([W[:, None] * G + xp.diag(shift), W[:, None] * E])
        matrix = xp.vstack([top, np.hstack([E.T, np.zeros((g, g))])])
        rhs, size = xp.concatenate([W * self.Y.ravel(), np.zeros(g)]), xp.abs(matrix).max(1)
        size = size if xp is np else jax.lax.stop_gradient(size)
        x = xp.linalg.solve(matrix / size[:, None], rhs / size)  # an absent entry's row is tiny
        return x[: len(W)].reshape(self.Y.shape), levels @ x[len(W) :]

    def predict(self, intercept=False, at=None):
        C, level = self.solve(intercept)
        K = self.k(self.new if at is None else at, self.X, self.lengthscale)
        return K @ C @ (self.B + self.B.T) / 2 + level[None]

    def held_out(self, splits, intercept=False):
        """Each task's weighted squared error, and weight, from real refits on masks of entries."""
        squares = weights = 0
        for train, test in splits:
            fitted = self.but(mask=self.mask & train).predict(intercept, at=self.X)
            w = self.w[:, None] * (self.mask & test)
            squares, weights = squares + (w * (fitted - self.Y) ** 2).sum(0), weights + w.sum(0)
        return squares, weights

    def rows(self, index):
        return np.isin(np.arange(len(self.X)), index)[:, None]

    def loo(self, intercept=False):
        splits = []
        for i in range(len(self.X)):
            others = (self.mask & ~self.rows(i)).any(0, keepdims=True)
            splits.append((~self.rows(i), self.rows(i) & (others | (intercept is not True))))
        return self.held_out(splits, intercept)


@dataclass(frozen=True)
class SumCase(Case):
    """A sum of separable kernels. Each input is the library's kernel, as a function of the
    lengthscale, and the dense one. A B that is a vector is a diagonal."""

    inputs: tuple = ()
    Bs: tuple = ()

    def arrays(self):
        return {name: getattr(self, name) for name in ("X", "Y", "w", "Bs", "lengthscale", "lam")}

    def kernel(self):
        forms = {1: ovk.OutputKernel.from_diagonal, 2: ovk.OutputKernel}
        terms = zip(self.inputs, self.Bs, strict=True)
        return sum(ovk.Separable(k(self.lengthscale), forms[B.ndim](B)) for (k, _), B in terms)

    def between(self, at, xp):
        Bs = (xp.diag(B) if B.ndim == 1 else (B + B.T) / 2 for B in self.Bs)
        terms = zip(self.inputs, Bs, strict=True)
        return sum(xp.kron(k(at, self.X, self.lengthscale), B) for (_, k), B in terms)

    def predict(self, intercept=False, at=None):
        C, level = self.solve(intercept)
        G = self.between(self.new if at is None else at, C.__array_namespace__())
        return (G @ C.ravel()).reshape(-1, len(level)) + level[None]


def dense_evidence(case, intercept, used):
    _, G, W, shift, levels = case.system(intercept)
    E, y = np.tile(levels, (len(case.X), 1))[used], case.Y.ravel()[used]
    covariance = G[used][:, used] + jnp.diag(shift[used] / W[used])
    H = jnp.linalg.inv(covariance)
    log_det = jnp.linalg.slogdet(covariance)[1] + jnp.linalg.slogdet(E.T @ H @ E)[1]
    if E.shape[1]:
        H -= H @ E @ jnp.linalg.solve(E.T @ H @ E, E.T @ H)
    N = len(y) - E.shape[1]
    return (jnp.log(y @ H @ y / N) + log_det / N) / 2


def dense_posterior(case, intercept=False, centers=None):
    """The covariance at `case.new` per unit amplitude, by a bordered system, and the amplitude."""
    xp, _, W, shift, levels = case.system(intercept)
    (n, m), k = case.Y.shape, len(case.new)
    used, points = np.flatnonzero(case.mask.ravel()), xp.vstack([case.X, case.new])
    K = Q = case.but(X=points).between(points, xp)
    if centers is not None:
        parts = [case]
        if isinstance(case, SumCase):
            parts = [case.but(inputs=(i,), Bs=(B,)) for i, B in zip(case.inputs, case.Bs)]  # noqa: B905
        crosses = [
            [part.but(X=centers).between(at, xp) for at in (points, centers)] for part in parts
        ]
        Q = sum(cross @ xp.linalg.solve(inner, cross.T) for cross, inner in crosses)
    E, g = np.tile(levels, (n, 1))[used], levels.shape[1]
    top = xp.hstack([Q[used][:, used] + xp.diag(shift[used] / W[used]), E])
    matrix = xp.vstack([top, np.hstack([E.T, np.zeros((g, g))])])
    cross = xp.vstack([Q[used][:, n * m :], np.tile(levels, (k, 1)).T])
    y = xp.concatenate([case.Y.ravel()[used], np.zeros(g)])
    covariance = K[n * m :, n * m :] - cross.T @ xp.linalg.solve(matrix, cross)
    return covariance.reshape(k, m, k, m), y @ xp.linalg.solve(matrix, y) / (len(used) - g)


def dense_loo(case, intercept):
    def without(i):
        w = jnp.asarray(case.w)
        rest = case.but(w=w.at[i].set(0), lam=case.lam * w.sum() / (w.sum() - w[i]))
        return rest.predict(intercept, at=case.X)[i]

    W = case.w[:, None] * case.mask
    return jnp.sum(W * (jax.vmap(without)(jnp.arange(len(case.X))) - case.Y) ** 2) / W.sum()


def make(layout, n=24, m=3, d=2, seed=0, weighted=True):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    Y = np.sin(X @ rng.normal(size=(d, 2))) @ rng.normal(size=(2, m))
    Y += 0.1 * rng.normal(size=(n, m)) + 0.5
    task = rng.permutation(np.arange(n) % m) if layout == "per-task" else None
    if task is None:
        missing = {"complete": 0, "few-missing": 5, "masked": n * m // 2}[layout]
        mask = rng.permutation(np.arange(n * m) >= missing).reshape(n, m)
    else:
        mask = np.eye(m, dtype=bool)[task]
    F = rng.normal(size=(m, m))
    w = rng.uniform(0.5, 2, n) if weighted else np.ones(n)
    return Case(X, Y, mask, task, w, F @ F.T / m + 0.1 * np.eye(m), rng.normal(size=(5, d)))


def assert_close(actual, expected, tol=1e-7):
    """Every leaf agrees, relative to its own largest value."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        assert np.isfinite(e).all()
        np.testing.assert_allclose(a, e, rtol=0, atol=tol * max(np.abs(e).max(), 1e-300))
