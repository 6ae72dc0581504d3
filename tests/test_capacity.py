"""What cannot fit is refused before it is allocated, and memory grows as documented."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import assert_close, make

import ovkjax as ovk
from ovkjax._base import programs

MANY = 2_000_000
VAST_BASIS = ovk.CG(basis=MANY, max_iter=MANY)


def independent(m, k=None):
    return ovk.Separable(k or ovk.RBF(), ovk.OutputKernel.identity(m))


def tall(m=1):
    scattered = np.random.default_rng(0).random(MANY)
    return independent(m), ovk.dataset(scattered, np.zeros((MANY, m)))


def wide(output=None):
    kernel = ovk.Separable(ovk.RBF(), output or ovk.OutputKernel.identity(MANY))
    return kernel, ovk.dataset(np.zeros(2), np.zeros((2, MANY)))


def one_row_a_task():
    data = ovk.dataset(np.zeros(MANY), np.zeros(MANY), task=np.arange(MANY))
    return independent(MANY, ovk.Linear()), data


def traced(function, *arguments):
    return jax.eval_shape(lambda *a: function(*a), *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: ovk.fit(*tall(), 1.0, solver=ovk.Direct()), "ovk.CG"),
        (lambda: ovk.fit(*tall(), 1.0, solver=ovk.CG(rank=MANY)), "Lower CG's rank"),
        (lambda: ovk.fit(*tall(), 1.0, solver=ovk.Nystrom(MANY)), "fewer centers"),
        (lambda: ovk.sweep(*tall(), [1, 2], cv=2, solver=VAST_BASIS), "Lower CG's basis"),
        (lambda: ovk.sweep(*tall(), [1, 2], cv="loo"), "folds"),
        (lambda: ovk.sweep(*tall(), [1, 2], cv=MANY), "fewer folds"),
        (lambda: ovk.tune(*tall(), 1.0, objective="loo"), "hold-out"),
        (lambda: ovk.tune(*tall(), solver=ovk.Direct()), "ovk.CG"),
        (lambda: ovk.objectives.evidence(*tall(), 1.0), "estimates the evidence"),
        (lambda: ovk.bounds.effective_dimension(*tall(), 1.0), "estimate_effective_dimension"),
        (lambda: ovk.bounds.rademacher_schatten(*tall(), 1.0, q=1), "q = 4/3"),
        (lambda: ovk.gram(*tall()).dense(), "matvec"),
        (lambda: ovk.RBF()(np.zeros(MANY)), "ovk.gram"),
        (lambda: ovk.OutputKernel.identity(MANY).matrix, "independent"),
        (lambda: ovk.OutputKernel.mean_coupled(MANY, 1, 1).coupling, "independent"),
        (lambda: ovk.fit(*wide(ovk.OutputKernel.from_factor(np.ones((MANY, 1)))), 1), "identity"),
        (lambda: ovk.learn_output_kernel(*wide(), 1.0), "fewer tasks"),
        (lambda: traced(lambda *a: ovk.fit(*a, 1).predict(np.zeros(MANY)), *wide()), "fewer rows"),
        (lambda: traced(lambda *a: ovk.fit(*a, 1).singular_values, *wide()), "independent"),
        (lambda: ovk.bounds.estimate_rademacher(*one_row_a_task(), 1.0, q=1), "fewer tasks"),
    ],
)
def test_what_cannot_fit_is_refused(call, remedy):
    with pytest.raises(ValueError, match="GiB") as refusal:
        call()
    assert remedy in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [ovk.objectives.evidence, ovk.objectives.loo])
@pytest.mark.parametrize(("layout", "n"), [("complete", 1500), ("masked", 1000)])
def test_a_guard_counts_what_the_gradient_holds(objective, layout, n, device):
    case = make(layout, n=n)

    def lowered():
        def value(lengthscale, data):
            return objective(case.but(lengthscale=lengthscale).kernel(), data, case.lam)

        return jax.jit(jax.grad(value)).lower(1.3, case.data())

    peak = lowered().compile().memory_analysis().temp_size_in_bytes
    device(memory=int(3 * peak))
    lowered()
    device(memory=int(1.2 * peak))  # an array and its copies may claim 70% of it
    with pytest.raises(ValueError, match="GiB"):
        lowered()


def test_labels_mistaken_for_task_ids_warn_without_a_table_of_them():
    with pytest.warns(UserWarning, match="1999999999 of the 2000000001 tasks have no rows"):
        ovk.dataset([0.0, 1.0], [0.0, 1.0], task=[7, 2_000_000_000])


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux limits mappings")
@pytest.mark.parametrize("batched", [False, True])
def test_programs_of_many_shapes_do_not_use_up_the_memory_mappings(batched, monkeypatch, compiled):
    def after_a_fit(m):
        case = make("complete", m=m)
        fit = partial(ovk.fit, case.kernel(), case.data())
        coef = jax.vmap(fit)(np.full(2, case.lam)).coef if batched else fit(case.lam).coef
        assert_close(np.asarray(coef).reshape(-1, *case.Y.shape)[0], case.solve()[0])
        return Path("/proc/self/maps").read_text().count("\n")

    jax.clear_caches()
    first, second = after_a_fit(2), after_a_fit(3)
    limit = second + 5 * (second - first)
    monkeypatch.setattr(programs, "_MOST_MAPPINGS", limit)
    monkeypatch.setattr(programs, "_most", (second + limit) // 2)
    for m in range(4, 14):
        assert after_a_fit(m) < limit
        assert compiled(partial(after_a_fit, m)) == [], "the newest program was dropped"


def temporary_bytes(layout, k, solver, n, m):
    def fit(X, Y, mask, task):
        extra = {"complete": {}, "masked": {"mask": mask}, "per-task": {"task": task}}[layout]
        data = ovk.dataset(X, Y[:, 0] if layout == "per-task" else Y, num_tasks=m, **extra)
        kernel = ovk.Separable(k, ovk.OutputKernel.mean_coupled(m, 1.0, 0.1))
        return ovk.fit(kernel, data, 1e-3, solver=solver, intercept=True).coef

    shapes = ((n, 4), np.float32), ((n, m), np.float32), ((n, m), bool), ((n,), np.int32)
    program = jax.jit(fit).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    return program.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
@pytest.mark.parametrize(
    ("k", "solver"), [(ovk.RBF(), None), (ovk.Linear(), ovk.CG()), (ovk.RBF(), ovk.Nystrom(500))]
)
@pytest.mark.grid(2)
def test_a_fits_arrays_grow_no_faster_than_the_data(layout, k, solver):
    usual = temporary_bytes(layout, k, solver, 30_000, 20)
    assert temporary_bytes(layout, k, solver, 300_000, 20) <= 10.5 * usual
    assert temporary_bytes(layout, k, solver, 30_000, 200) <= 10.5 * usual
