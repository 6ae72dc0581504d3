"""What must not matter: units, offsets, order, padding, repeats, the route, and `jit` or `vmap`.

Each change maps a seeded problem to an equivalent one, and says how to bring the answers back.
"""

from functools import cache

import jax
import numpy as np
import pytest
from reference import linear, make, rbf

import ovkjax as ovk

ROWS, SPARE, TASKS, CENTERS, SEEDS = 48, 8, 3, 12, range(12)
TOLERANCES = {np.float32: 5e-3, np.float64: 1e-6}
SETTINGS = [
    ("complete", rbf, "default", np.float32),
    ("masked", rbf, "cg", np.float64),
    ("per-task", linear, "default", np.float32),
    *(
        pytest.param(setting, marks=pytest.mark.slow)
        for setting in [
            ("masked", rbf, "nystrom", np.float32),
            ("few-missing", rbf, "default", np.float64),
            ("complete", linear, "cg", np.float64),
            ("per-task", rbf, "cg", np.float32),
        ]
    ),
]
every_setting = pytest.mark.parametrize("setting", SETTINGS, ids=lambda s: f"{s[0]}-{s[2]}")


def draw(setting, seed):
    """The last rows are spare, with no weight."""
    case, rng = make(setting[0], n=ROWS, m=TASKS, seed=seed), np.random.default_rng(seed)
    case.w[-SPARE:] = 0
    lam = 10 ** rng.uniform(-4, -1) * rng.uniform(0.5, 2, TASKS)
    # Under a long lengthscale, float32 cannot tell the centers apart, and the fit says so.
    lengthscale = rng.uniform(0.5, 2, 2) / (2 if setting[2] == "nystrom" else 1)
    case = case.but(k=setting[1], lam=lam, lengthscale=lengthscale)
    return case, case.X[:CENTERS], rng


def arguments(setting, case, centers):
    return case.kernel(), case.data(setting[3]), case.lam, case.new, centers


def solve(solver, kernel, data, lam, new, centers):
    solvers = {
        "default": None,
        "direct": ovk.Direct(),
        "cg": ovk.CG(rank=8),
        "tiled": ovk.CG(rank=4, memory=0),
        "nystrom": ovk.Nystrom(centers),
    }
    model = ovk.fit(kernel, data, lam, solver=solvers[solver], intercept=True)
    return model.info.converged, model.predict(new)


@cache
def fitter(solver):
    return jax.jit(lambda *given: solve(solver, *given))


def assert_alike(pairs, dtype):
    """Each task on its own scale, wherever both solves converged, and nearly all must."""
    both = [(a, b) for (good, a), (also, b) in pairs if good and also]
    assert len(both) >= 0.9 * len(pairs)
    for a, b in both:
        assert np.all(np.abs(a - b).max(0) <= TOLERANCES[dtype] * np.abs(a).max(0))


def output_units(case, centers, rng):
    units = 10 ** rng.uniform(-5, 5, (1, TASKS))
    changed = case.but(Y=case.Y * units, B=case.B * units * units.T, lam=case.lam * units[0] ** 2)
    return changed, centers, lambda values: values / units


def input_units(case, centers, rng):
    units = 10 ** rng.uniform(-6, 6, (1, 2))
    changes = {"X": case.X * units, "new": case.new * units}
    return case.but(**changes, lengthscale=case.lengthscale * units[0]), centers * units, None


def offset(case, centers, rng):
    levels = 100 * rng.normal(size=(1, TASKS))
    return case.but(Y=case.Y + levels), centers, lambda values: values - levels


def rows_of(case, rows):
    changes = {name: getattr(case, name)[rows] for name in ("X", "Y", "mask", "w")}
    return case.but(**changes, task=None if case.task is None else case.task[rows])


def row_order(case, centers, rng):
    """Even rows stay even, so that they stay in their fold."""
    rows = 2 * np.stack([rng.permutation(ROWS // 2) for _ in range(2)], 1) + np.array([[0, 1]])
    return rows_of(case, rows.ravel()), centers, None


def task_order(case, centers, rng):
    order = rng.permutation(TASKS)
    back = np.argsort(order)
    changes = {"Y": case.Y[:, order], "mask": case.mask[:, order], "lam": case.lam[order]}
    task = None if case.task is None else back[case.task]
    changed = case.but(**changes, B=case.B[np.ix_(order, order)], task=task)
    return changed, centers, lambda values: values[:, back]


def padding(case, centers, rng):
    changed = rows_of(case, np.arange(ROWS + 2 * SPARE) % ROWS)
    changed.w[ROWS - SPARE :] = 0
    changed.X[ROWS - SPARE :] *= 1e3
    changed.Y[ROWS - SPARE :] *= 1e6
    return changed, centers, None


def repeats(case, centers, rng):
    changed = rows_of(case, np.r_[: ROWS - SPARE, :SPARE])
    shares = rng.uniform(size=SPARE)
    changed.w[:SPARE] *= shares
    changed.w[-SPARE:] *= 1 - shares
    return changed, centers, None


def before_and_after(run, setting, change):
    pairs = []
    for seed in SEEDS:
        case, centers, rng = draw(setting, seed)
        changed, moved, back = change(case, centers, rng)
        good, after = run(*arguments(setting, changed, moved))
        after = (back or np.asarray)(np.asarray(after, float))
        pairs.append((jax.device_get(run(*arguments(setting, case, centers))), (good, after)))
    return pairs


@pytest.mark.slow
@every_setting
@pytest.mark.parametrize(
    "change", [output_units, input_units, offset, row_order, task_order, padding, repeats]
)
def test_a_fit(setting, change):
    assert_alike(before_and_after(fitter(setting[2]), setting, change), setting[3])


@jax.jit
def scores(kernel, data, lam, new, centers):
    """Each task's error on two folds and by leave-one-out, and what the evidence says of λ."""
    rows, options = np.arange(len(data.X)), {"intercept": True, "refit": False}
    folds = [(rows[1::2], rows[::2]), (rows[::2], rows[1::2])]
    paths = [ovk.sweep(kernel, data, [1e-2, 1], cv=cv, **options) for cv in (folds, "loo")]
    near, far = jax.vmap(lambda lam: ovk.objectives.evidence(kernel, data, lam, intercept=True))(
        jax.numpy.stack([lam, 30 * lam])
    )
    errors = [path.task_errors for path in paths]
    good = paths[0].info.converged.all() & paths[1].info.converged.all() & (near == near)
    return good, jax.numpy.vstack([*errors, jax.numpy.full((1, TASKS), far - near)])


@pytest.mark.slow
@pytest.mark.parametrize("setting", [SETTINGS[1], SETTINGS[-1]], ids=lambda s: f"{s[0]}-{s[2]}")
@pytest.mark.parametrize("change", [input_units, offset, row_order, task_order, padding])
def test_validation_and_the_evidence(setting, change):
    def scoring(*given):
        changed, centers, back = change(*given)
        return changed, centers, None if change is offset else back

    assert_alike(before_and_after(scores, setting, scoring), setting[3])


@every_setting
@pytest.mark.parametrize("other", ["direct", "tiled"])
@pytest.mark.grid(5)
def test_the_route(setting, other):
    usual = setting[2].replace("nystrom", "cg")  # Nyström's is another model
    given = [arguments(setting, *draw(setting, seed)[:2]) for seed in SEEDS]
    assert_alike([(fitter(usual)(*one), fitter(other)(*one)) for one in given], setting[3])


@every_setting
@pytest.mark.grid(4)
def test_a_batch_against_an_eager_loop(setting):
    given = [arguments(setting, *draw(setting, seed)[:2]) for seed in SEEDS]
    batch = jax.vmap(fitter(setting[2]))(*jax.tree.map(lambda *leaves: np.stack(leaves), *given))
    loop = [solve(setting[2], *one) for one in given]
    assert_alike(list(zip(loop, zip(*batch, strict=True), strict=True)), setting[3])
