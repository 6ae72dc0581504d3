"""What is compared. Each kind compiles a setting, and gives a function that judges one seed."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from problems import (
    CENTERS,
    LEVELS,
    NEW,
    ROWS,
    TASKS,
    TOLERANCES,
    Problem,
    Setting,
    arguments,
    dense,
    design,
    draw,
    error,
    settings,
)

import ovkjax as ovk

# A gradient may be off by this share of its largest part, or of the floor if it is smaller.
SLOPE_SHARE, SLOPE_FLOOR = 0.05, 0.02
# A posterior warns beyond the first. A deviation may be off by the second, beyond its looseness.
TOO_LOOSE, DEVIATION = 0.05, 0.01
TAU, DELTA = 0.713, 0.2


class Verdict(NamedTuple):
    flagged: bool
    off: float  # in tolerances
    traits: list[str]


Judge = Callable[[int], list[Verdict]]


def fits(setting: Setting) -> Judge:
    @jax.jit
    def ours(p: Problem) -> Any:
        kernel, data, options = arguments(setting, p)
        model = ovk.fit(kernel, data, p.lam, **options)
        return model.predict(p.new), model.info.converged

    def judge(seed: int) -> list[Verdict]:
        problem, traits = draw(setting, seed)
        got, converged = jax.device_get(ours(problem))
        off = error(problem, got, dense(setting, problem)[0]) / TOLERANCES[setting.dtype]
        return [Verdict(not converged, off, traits)]

    return judge


def variances(setting: Setting) -> Judge:
    @jax.jit
    def ours(p: Problem) -> Any:
        kernel, data, options = arguments(setting, p)
        post = ovk.posterior(kernel, data, p.lam, amplitude=1.0, **options)
        return post.variance(p.new), post.looseness, post.model.info.converged

    def judge(seed: int) -> list[Verdict]:
        problem, traits = draw(setting, seed)
        got, looseness, converged = jax.device_get(ours(problem))
        excess = np.sqrt(got / np.maximum(dense(setting, problem)[1], 1e-300)) - 1
        off = max(-excess.min(), excess.max() - min(looseness, TOO_LOOSE)) / DEVIATION
        return [Verdict(not (converged and looseness <= TOO_LOOSE), off, traits)]

    return judge


def _moved(p: Problem, logs: jax.Array) -> Problem:
    return p._replace(lengthscale=p.lengthscale * jnp.exp(logs[0]), lam=p.lam * jnp.exp(logs[1]))


def _between(name: str, X: jax.Array, Z: jax.Array) -> jax.Array:
    squares = jnp.sum((X[:, None] - Z[None]) ** 2, 2)
    s = jnp.sqrt(3 * squares + 1e-300)
    each = {"rbf": jnp.exp(-squares / 2), "matern": (1 + s) * jnp.exp(-s), "linear": X @ Z.T}
    return each["rbf"] + each["linear"] if name == "sum" else each[name]


def _dense_scalars(setting: Setting, logs: jax.Array, p: Problem, mix: jax.Array) -> jax.Array:
    """A mix of the predictions, the evidence, and the logarithm of the leave-one-out error."""
    p = _moved(p, logs)
    Z = jnp.vstack([p.X, p.new]) / p.lengthscale
    K = _between(setting.kernel, Z, Z[:ROWS])
    if setting.solver == "nystrom":
        inner = K[:CENTERS, :CENTERS] + 1e-13 * jnp.eye(CENTERS)
        K = K[:, :CENTERS] @ jnp.linalg.solve(inner, K[:ROWS, :CENTERS].T)
    G, size = jnp.kron(K, p.B), ROWS * TASKS
    d = (p.mask * jnp.sqrt(p.w[:, None] / (p.w.sum() * p.lam[None]))).ravel()
    levels = d[:, None] * np.tile(LEVELS[setting.intercept], (ROWS, 1))
    M, y = jnp.eye(size) + d[:, None] * G[:size] * d[None], d * p.Y.ravel()
    inverse = jnp.linalg.inv(M)
    precision = levels.T @ inverse @ levels
    fitting = jnp.linalg.inv(precision) @ levels.T @ inverse if levels.size else levels.T
    y, level = y - levels @ fitting @ y, fitting @ y
    H = inverse - inverse @ levels @ fitting
    z, count = H @ y, p.mask.sum() - levels.shape[1]

    predicted = (G[size:] @ (d * z)).reshape(NEW, TASKS) + (LEVELS[setting.intercept] @ level)[None]
    volume = jnp.linalg.slogdet(M)[1] - 2 * jnp.sum(jnp.log(jnp.where(d > 0, d, 1)))
    volume += jnp.linalg.slogdet(precision)[1] if levels.size else 0
    blocks = jnp.einsum("isit->ist", H.reshape(ROWS, TASKS, ROWS, TASKS))
    left_out = jnp.linalg.solve(blocks, z.reshape(ROWS, TASKS, 1)).ravel() / jnp.where(d > 0, d, 1)
    squares = p.mask * p.w[:, None] * left_out.reshape(ROWS, TASKS) ** 2
    return jnp.stack(
        [jnp.sum(mix * predicted), (jnp.log(y @ z) + volume / count) / 2, jnp.log(squares.sum())]
    )


def gradients(setting: Setting) -> Judge:
    """In the logarithms of the lengthscale and of λ. NaN is a derivative's flag."""

    def predictions(logs: jax.Array, p: Problem, mix: jax.Array) -> jax.Array:
        kernel, data, options = arguments(setting, p := _moved(p, logs))
        return jnp.sum(mix * ovk.fit(kernel, data, p.lam, **options).predict(p.new))

    def evidence(logs: jax.Array, p: Problem, _: Any) -> jax.Array:
        kernel, data, _ = arguments(setting, p := _moved(p, logs))
        return ovk.objectives.evidence(kernel, data, p.lam, intercept=setting.intercept)

    def loo(logs: jax.Array, p: Problem, _: Any) -> jax.Array:
        kernel, data, _ = arguments(setting, p := _moved(p, logs))
        return jnp.log(ovk.objectives.loo(kernel, data, p.lam, intercept=setting.intercept))

    scalars = [predictions, evidence, loo] if setting.solver == "default" else [predictions]
    ours = {scalar.__name__: jax.jit(jax.grad(scalar)) for scalar in scalars}
    exact = jax.jit(jax.jacfwd(_dense_scalars, 1), static_argnums=0)

    def judge(seed: int) -> list[Verdict]:
        problem, traits = draw(setting, seed)
        wide = Problem(*(np.asarray(a, float) for a in problem[:-1]), problem.mask)
        spread = np.maximum(np.std(wide.Y, 0, where=wide.mask), dense(setting, problem)[0].std(0))
        mix = np.random.default_rng(seed).normal(size=(NEW, TASKS)) / spread[None] / NEW**0.5
        verdicts, at = [], np.zeros(2, setting.dtype)
        for name, want in zip(
            ours, np.asarray(exact(setting, np.zeros(2), wide, mix)), strict=False
        ):
            got = np.asarray(ours[name](at, problem, mix.astype(setting.dtype)))
            off = np.abs(got - want).max() / max(np.abs(want).max(), SLOPE_FLOOR) / SLOPE_SHARE
            verdicts.append(Verdict(bool(np.isnan(got).any()), off, [name, *traits]))
        return verdicts

    return judge


def _convex(setting: Setting, p: Problem, quantile: bool) -> Any:
    import cvxpy as cp

    (features, penalised), seen = design(setting, p), p.mask.ravel()
    u, values, _ = np.linalg.svd(features[:, :penalised], full_matrices=False)
    kept = values > 1e-6 * values[0]
    features = np.hstack([u[:, kept] * values[kept][None], features[:, penalised:]])
    weights = cp.Variable(features.shape[1])
    r = p.Y.ravel()[seen].astype(float) - features[: p.Y.size][seen] @ weights
    losses = cp.maximum(TAU * r, (TAU - 1) * r) if quantile else cp.huber(r, DELTA)
    penalty = ROWS * float(p.lam[0]) * cp.sum_squares(weights[: kept.sum()])
    cp.Problem(cp.Minimize(cp.sum(losses) + penalty)).solve(cp.CLARABEL)
    return (features[p.Y.size :] @ weights.value).reshape(NEW, TASKS)


def losses(setting: Setting) -> Judge:
    """A wild target, and for the quantile outputs in their own units. Neither changes the exact
    fit, so a convex solver finds it from the tame problem."""
    quantile = setting.layout != "masked"
    loss = ovk.losses.Quantile(TAU) if quantile else ovk.losses.Huber(DELTA)

    @jax.jit
    def ours(p: Problem) -> Any:
        kernel, data, options = arguments(setting, p)
        model = ovk.fit(kernel, data, p.lam, loss=loss, **options)
        return model.predict(p.new), model.info.converged

    def judge(seed: int) -> list[Verdict]:
        (tame, traits), rng = (
            draw(setting, seed, ["repeats", "collinear", "singular"]),
            np.random.default_rng(seed),
        )
        tame = tame._replace(lam=np.full(TASKS, 10 ** rng.uniform(-4, -1), setting.dtype))
        apart = quantile and setting.intercept != "shared"
        units = 10 ** rng.uniform(-3, 3, TASKS) if apart and rng.random() < 0.5 else np.ones(TASKS)
        Y, wild = tame.Y.copy(), np.unravel_index(tame.mask.argmax(), tame.Y.shape)
        Y[wild] = 1e3
        want = _convex(setting, tame._replace(Y=Y), quantile)
        Y[wild] = 10 ** rng.uniform(3, 9)
        changed = Y * units[None], tame.B * np.outer(units, units), tame.lam * units
        Y, B, lam = (array.astype(setting.dtype) for array in changed)
        got, converged = jax.device_get(ours(tame._replace(Y=Y, B=B, lam=lam)))
        off = error(tame, got / units[None], want) / (2e-2 if setting.dtype == "float32" else 1e-3)
        return [Verdict(not converged, off, traits + ["units"] * bool(np.ptp(units)))]

    return judge


KINDS = {"fit": fits, "gradient": gradients, "loss": losses, "variance": variances}


def search(
    kind: str, chosen: list[Setting], count: int, seed: int = 0, verbose: bool = False
) -> Counter:
    """How many results of each precision had each outcome."""
    counts: Counter = Counter()
    for setting in chosen:
        if kind == "gradient" and setting.dtype != "float32":  # no reference would be more exact
            continue
        judge, first = KINDS[kind](setting), seed + 1000 * settings().index(setting)
        for number in range(first, first + count):
            for flagged, off, traits in judge(number):
                outcomes = "silently wrong", "right", "flagged", "flagged, though right"
                outcome = outcomes[2 * flagged + bool(off <= 1)]
                counts[setting.dtype, outcome] += 1
                if verbose or outcome == "silently wrong":
                    print(
                        f"{outcome}: {kind} {number}",
                        *setting,
                        f"{off:.2g} tolerances",
                        *traits,
                        flush=True,
                    )
        jax.clear_caches()
    return counts
