"""Each picture holds the result's own numbers, and shows what failed."""

import io

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import ovkjax as ovk
from ovkjax import plot
from ovkjax._learning.output import Learned
from ovkjax._solvers.route import SolveInfo
from ovkjax._sweep import Path
from ovkjax._tuning.tune import Tuned

X = np.linspace(0, 3, 12)
DATA = ovk.dataset(X, np.c_[np.sin(X), np.cos(X)])
B = np.array([[4.0, -1.0], [-1.0, 1.0]])
KERNEL = ovk.Separable(ovk.Matern(1.0, nu=0.5), ovk.OutputKernel(B))

# An unsorted grid, on which one solve stalled and one broke down.
ERRORS = np.array([[3.0, 1.0], [np.nan, np.nan], [1.0, 2.0], [np.nan, np.nan]])
INFO = SolveInfo(
    np.isfinite(ERRORS[:, 0]), np.array([0, 0.1, 1e-9, np.nan]), np.array([2, 50, 9, 1])
)
LAMS = np.array([1.0, 1e-4, 1e-2, 1e-6])
PATH = Path(LAMS, ERRORS.mean(1), ERRORS, np.array(1e-2), np.False_, INFO, None)


@pytest.fixture
def ax():
    figure = Figure(layout="constrained")
    yield figure.subplots()
    figure.savefig(io.BytesIO(), dpi=20)  # drawing must not warn either


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_lam_path(ax):
    assert plot.lam_path(PATH, ax=ax) is ax
    drawn = lines(ax)
    np.testing.assert_array_equal(drawn["all tasks"].T, [np.sort(LAMS), [np.nan, np.nan, 1.5, 2]])
    assert drawn["λ = 0.01"][0, 0] == 0.01
    assert set(drawn["did not converge"][:, 0]) == {1e-4, 1e-6}
    assert ax.get_xlim()[0] < 1e-6


def test_lam_path_for_each_task(ax):
    plot.lam_path(PATH._replace(lam=np.array([1e-2, 1]), at_edge=np.True_), names=["a", "b"], ax=ax)
    np.testing.assert_array_equal(lines(ax)["b"][2:, 1], [2, 1])
    dots = [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "o"]
    assert dots == [[[1e-2, 1]], [[1, 1]]]
    assert "edge" in ax.get_legend().get_title().get_text()


def test_convergence(ax):
    drawn = lines(plot.convergence(PATH, ax=ax))
    np.testing.assert_allclose(drawn["residual"][:, 1], [np.nan, 0.1, 1e-9, np.finfo(float).eps])
    assert drawn["did not converge"].tolist() == [[1e-4, 0.1]]
    assert drawn["not finite"][:, 0].tolist() == [1e-6]
    assert lines(ax.figure.axes[1])["iterations"][:, 1].tolist() == [1, 50, 9, 2]


def test_task_correlation(ax):
    output = ovk.OutputKernel(np.pad(B, (0, 1)))
    plot.task_correlation(output, names=["a", "b", "idle"], ax=ax)
    expected = np.pad([[1, -0.5], [-0.5, 1]], (0, 1), constant_values=np.nan)
    np.testing.assert_allclose(ax.images[0].get_array().filled(np.nan), expected)
    assert ax.images[0].get_clim() == (-1, 1)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b", "idle"]
    assert [text.get_text() for text in ax.texts] == ["1.00", "-0.50", "-0.50", "1.00"]


def test_many_tasks_keep_their_own_names(ax):
    plot.task_correlation(ovk.OutputKernel.identity(45), names=range(100, 145), ax=ax)
    labels = [int(label.get_text()) for label in ax.get_xticklabels()]
    assert labels == list(100 + ax.get_xticks())
    assert len(labels) <= 10
    assert not ax.texts


def test_history(ax):
    padded, steps = np.array([3.0, 2.0, np.nan]), np.array(2)
    learned = Learned(KERNEL, None, np.array(2.0), np.array(0.5), np.True_, padded, steps)
    plot.history(learned, ax=ax)
    plot.history(Tuned(KERNEL, 1.0, None, 4.0, np.False_, 2 * padded, steps), ax=ax)
    assert lines(ax)["converged"].tolist() == [[1, 3], [2, 2]]
    assert lines(ax)["lower bound"][0, 1] == 1.5
    assert lines(ax)["did not converge"].tolist() == [[1, 6], [2, 4]]


def test_spectrum(ax):
    plot.spectrum(KERNEL, DATA, 0.05, ax=ax)
    values = np.linalg.eigvalsh(np.kron(np.exp(-abs(X[:, None] - X[None])), B) / 12)[::-1]
    curve, level, dimension = lines(ax).values()
    np.testing.assert_allclose(curve[:, 1], values)
    assert level[0, 1] == 0.05
    assert dimension[0, 0] == pytest.approx(np.sum(values / (values + 0.05)))


def test_certificate_terms(ax):
    values = map(np.array, (0.6, 0.1, 0.2, 0.3, 0.0, 1.0, 2.0, False, True))
    plot.bound_terms(ovk.bounds.Certificate(*values), ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [0.1, 0.2, 0.3, 0.6]
    assert "vacuous" in ax.get_title()


def test_excess_risk_terms(ax):
    risk = ovk.bounds.excess_risk(KERNEL, DATA, 0.05, source_norm=1.0, squared_noise_bound=0.1)
    plot.bound_terms(risk, ax=ax)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [*risk.terms, risk.value])
    assert "not guaranteed" in ax.get_title()


@pytest.mark.slow
def test_models_on_new_figures():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    models = jax.vmap(lambda lam: ovk.fit(KERNEL, DATA, lam))(LAMS)
    one = jax.tree.map(lambda leaf: leaf[0], models)
    assert len(lines(plot.convergence(models))["residual"]) == 4
    assert len(lines(plot.convergence(one))["residual"]) == 1
    assert plot.task_correlation(one).images[0].get_array()[0, 1] == -0.5
    assert len(pyplot.get_fignums()) == 3
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.lam_path(PATH, names="ab"), "each of the 2 tasks"),
        (lambda: plot.task_correlation(KERNEL, names=["a"]), "each of the 2 tasks"),
        (lambda: plot.task_correlation(KERNEL + KERNEL), r"kernel\.terms"),
        (lambda: plot.task_correlation(B), "OutputKernel"),
        (lambda: plot.task_correlation(jax.tree.map(lambda a: np.stack([a, a]), KERNEL)), "batch"),
        (lambda: plot.lam_path(jax.tree.map(lambda a: a[None], PATH)), "batch"),
        (lambda: plot.convergence(jax.tree.map(lambda a: a[None], PATH)), "one scalar λ"),
        (lambda: plot.history(PATH), "tune"),
        (lambda: plot.bound_terms(0.3), "certify"),
        (lambda: plot.spectrum(KERNEL, DATA, [0.1, 0.2]), "lam"),
        (lambda: jax.jit(plot.lam_path)(PATH), "outside jit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("names", [["a_$ / b_$", "_x"], [r"\$5 $\frac$", ""]])
def test_names_stay_text(ax, names):
    legend = plot.lam_path(PATH, names=names, ax=ax).get_legend().get_texts()[1:3]
    other = plot.task_correlation(
        KERNEL, names=names, ax=ax.figure.add_subplot(ax.get_subplotspec())
    )
    ax.figure.savefig(io.BytesIO(), dpi=20)
    for texts in legend, other.get_xticklabels(), other.get_yticklabels():
        assert [(text.get_text(), text.get_parse_math()) for text in texts] == [
            (name, False) for name in names
        ]
    assert len(ax.legend().get_texts()) == 5  # a legend of the user's own must draw too


@pytest.fixture(scope="module")
def post():
    return ovk.posterior(KERNEL, DATA, 1e-2)


def test_bands(post):
    figure, grid = Figure(), np.linspace(4, 0, 9)
    masked = ovk.dataset(X, np.where(X[:, None] > [9, 1], np.nan, DATA.Y))
    names = ["$a$", r"cost in $ \over $"]
    panels = plot.bands(post, grid, data=masked, names=names, axes=figure.subplots(2))
    figure.savefig(io.BytesIO(), dpi=20)
    mean, deviation = post.model.predict(grid), post.variance(grid, noise=True) ** 0.5
    for t, panel in enumerate(panels):
        assert panel.get_title() == names[t]
        np.testing.assert_allclose(lines(panel)["prediction"].T, [grid[::-1], mean[::-1, t]])
        outline = panel.collections[0].get_paths()[0].vertices
        ends = np.unique(outline[outline[:, 0] == 4, 1])
        np.testing.assert_allclose(ends, mean[0, t] + deviation[0, t] * np.r_[-1, 1] * 1.64485363)
    assert [len(lines(panel)["observed"]) for panel in panels] == [12, 4]


def test_a_conformal_band_of_one_task(post, ax):
    band = ovk.conformal(post.model, DATA._replace(X=DATA.X + 0.1), 0.8)
    assert plot.bands(band, X, tasks=[1], axes=[ax]) == [ax]
    outline = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.ptp(outline[outline[:, 0] == 0, 1]), 2 * band.radius[1])
    with pytest.raises(ValueError, match="its own coverage"):
        plot.bands(band, X, coverage=0.5)
    with pytest.raises(ValueError, match="positions from 0 to 1"):
        plot.bands(band, X, tasks=[2])


def test_field(ax):
    points = np.random.default_rng(0).normal(size=(30, 2))
    data = ovk.dataset(points[:20], points[:20])
    post = ovk.posterior(ovk.CurlFree(ovk.RBF(2.0)), data, 1e-3)
    shade, arrows = plot.field(post, points, data=data, ax=ax).collections
    np.testing.assert_allclose(shade.get_array(), post.variance(points).sum(1) ** 0.5)
    np.testing.assert_allclose(np.c_[arrows.U, arrows.V], post.model.predict(points))


def test_coverage_follows_the_diagonal_when_the_model_is_true(post, ax):
    rng = np.random.default_rng(0)
    at = rng.uniform(0, 4, 3000)
    Y = post.model.predict(at) + post.variance(at, noise=True) ** 0.5 * rng.normal(size=(3000, 2))
    task = np.arange(2000) % 2
    test = ovk.dataset(at[:2000], Y[np.arange(2000), task], task=task)
    drawn = lines(plot.coverage(post, test, held_out=ovk.dataset(at[2000:], Y[2000:]), ax=ax))
    for name in ("Gaussian", "conformal"):
        assert len(drawn[name]) == 20
        assert np.abs(np.diff(drawn[name], axis=1)).max() < 0.05
